"""What the releases pickled and saved opens, and predicts as it did. `released/write.py` stored it."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone

from tests.estimators.released.write import TEST, TRAIN, Y, inputs, outputs
from tnlearn import MLPClassifier, MLPRegressor

NETWORKS = ["regressor", "lifted", "classifier", "blend", "auto", "searcher"]


@pytest.fixture(params=["1.0.0", "1.1.0"])
def folder(request):
    return Path(__file__).with_name("released") / request.param


def unpickled(folder, name):
    return pickle.loads((folder / f"{name}.pkl").read_bytes())


def expected(folder, name):
    return json.loads((folder / "expected.json").read_text())[name]


@pytest.mark.parametrize("name", [*NETWORKS, "preprocessor", "minmax", "pipeline"])
def test_a_pickle_predicts_as_it_did_and_pickles_again(folder, name):
    model = unpickled(folder, name)
    for each in (model, pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(outputs(name, each), expected(folder, name), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_model_file_predicts_as_it_did_and_saves_again(folder, name, tmp_path):
    model = MLPClassifier() if name in ("classifier", "blend") else MLPRegressor()
    model.load(folder / f"{name}.pth").save(tmp_path / "again.pth")
    for each in (model, clone(model).load(tmp_path / "again.pth")):
        np.testing.assert_allclose(outputs(name, each), expected(folder, name), rtol=1e-9)


def test_a_pickled_preprocessor_keeps_its_names(folder):
    assert unpickled(folder, "preprocessor").get_feature_names_out().tolist() == expected(folder, "names")


def test_a_pickled_fit_goes_on(folder):
    model = unpickled(folder, "regressor")
    curve = model.loss_curve_
    assert model.fit(inputs("regressor", TRAIN), Y).loss_curve_[:3] == curve
    assert model.n_iter_ == 6 and model.loss_curve_[-1] < curve[-1]


def test_the_auto_of_a_release_goes_on_as_a_blend_of_its_neurons(folder):
    for model in (unpickled(folder, "auto"), MLPRegressor(max_iter=3).load(folder / "auto.pth")):
        expressions = [member.expression for member in model.neurons_]
        assert model.fit(inputs("auto", TRAIN), Y).n_iter_ == 6
        assert [member.expression for member in model.neurons_] == expressions and len(expressions) == 8


def test_unfitted_pickles_keep_their_parameters(folder):
    regressor, classifier, preprocessor = unpickled(folder, "unfitted")
    assert regressor.get_params() == MLPRegressor("x + x**2", save="curves.png", lr=0.02).get_params()
    assert classifier.get_params() == MLPClassifier().get_params()
    assert preprocessor.fit_transform(TRAIN).shape == (60, 1)


def test_a_pickled_network_and_its_scaling(folder):
    network, scaling = torch.load(folder / "network.pt", weights_only=False)
    logits = network(scaling(torch.tensor(inputs("blend", TEST))).float()).detach()
    np.testing.assert_allclose(logits.sigmoid()[:, 0], np.array(expected(folder, "blend"))[:, 1], rtol=1e-5)


def test_a_preprocessor_with_a_date_among_its_numbers(folder):
    """It was fitted on 1 and 3 January 2020, so the 5th is three deviations from their mean."""
    preprocessor = unpickled(folder, "dates")
    frame = pd.DataFrame({"day": pd.to_datetime(["2020-01-05", None])})
    for each in (preprocessor, pickle.loads(pickle.dumps(preprocessor))):
        np.testing.assert_allclose(each.transform(frame), [[3], [0]], atol=1e-9)
