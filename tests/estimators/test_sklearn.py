"""The estimators as scikit-learn sees them."""

import pickle
import random

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import DataConversionWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks
from sklearn.utils.validation import check_is_fitted

import tnlearn
from tests.estimators.tables import classification, regression
from tnlearn import TNMLP, DataPreprocessor, MLPClassifier, MLPRegressor
from tnlearn.estimators.data.split import split

FULL_BATCH = {"layers_list": [8], "max_iter": 25, "lr": 0.05, "valid_size": 0, "batch_size": 1000}


@pytest.mark.parametrize(
    ("cls", "neurons"),
    [
        (MLPRegressor, "x + x**2"),
        (MLPClassifier, "x + x**2"),
        (MLPRegressor, ("x", "x + sin(x)")),
        pytest.param(MLPRegressor, "auto", marks=pytest.mark.optin),
        pytest.param(MLPClassifier, "auto", marks=pytest.mark.optin),
    ],
)
def test_check_estimator(cls, neurons):
    estimator = cls(neurons, **FULL_BATCH)
    results = estimator_checks.check_estimator(estimator, on_skip=None)
    passed = {result["check_name"] for result in results if result["status"] == "passed"}
    assert "check_sample_weight_equivalence_on_dense_data" in passed
    assert {result["check_name"] for result in results} - passed <= {
        "check_array_api_input",
        "check_classifiers_multilabel_output_format_decision_function",  # there is no such method
    }
    estimator_checks.check_dataframe_column_names_consistency(cls.__name__, estimator)


@pytest.mark.parametrize(
    "neurons", [None, *(pytest.param(n, marks=pytest.mark.optin) for n in ("x + x**2", "auto"))]
)
@pytest.mark.parametrize("cls", [MLPRegressor, MLPClassifier])
def test_check_estimator_with_validation_rows_and_batches(cls, neurons):
    reason = "a repeated row can fall on both sides of the split"
    estimator_checks.check_estimator(
        cls(neurons) if neurons else cls(layers_list=[8], max_iter=12, lr=0.05, batch_size=64),
        expected_failed_checks={"check_sample_weight_equivalence_on_dense_data": reason},
        on_skip=None,
    )


def test_a_quadratic_neuron_passes_the_check_of_training_at_the_defaults():
    estimator_checks.check_regressors_train("MLPRegressor", MLPRegressor("x + x**2"))


class Searcher(BaseEstimator):
    def fit(self):
        self.found_ = "6@x**2 + 1.46@x - 0.1316"
        return self

    def get_neuron(self):
        check_is_fitted(self)
        return self.found_


@pytest.mark.parametrize(
    "neurons", ["x**2 + x", tnlearn.compile("x**2 + x"), Searcher().fit(), [Searcher().fit()]]
)
def test_each_form_of_neurons_survives_clone_and_pickle(neurons):
    model = pickle.loads(pickle.dumps(clone(MLPRegressor(neurons, max_iter=1)))).fit(*regression())
    assert [member.expression for member in model.neurons_] == ["x**2 + x"]


@pytest.mark.parametrize("neurons", [Searcher(), ["x", tnlearn.VecSymRegressor()]])
def test_an_unfitted_searcher_that_cannot_search_inside_fit(neurons):
    with pytest.raises(NotFittedError, match="that is not fitted; fit it first"):
        MLPRegressor(neurons).fit(*regression())


def test_save_is_a_parameter_and_a_method():
    model = clone(MLPRegressor(save=True))
    assert model.get_params()["save"] is True and repr(model) == "MLPRegressor(save=True)"
    assert pickle.loads(pickle.dumps(model.set_params(save=False))).get_params()["save"] is False
    with pytest.raises(NotFittedError):
        model.save("unused")


def test_a_pipeline_in_a_parallel_grid_search():
    X, y = regression()
    frame = pd.DataFrame(X, columns=list("abcd")).assign(kind=np.resize(["u", "v"], len(X)))
    pipeline = make_pipeline(
        DataPreprocessor(list("abcd"), ["kind"]), MLPRegressor(Searcher().fit(), max_iter=15)
    )
    grid = GridSearchCV(pipeline, {"mlpregressor__lr": [1e-6, 1e-2]}, cv=2, n_jobs=2, error_score="raise")
    with joblib.parallel_config(backend="threading"):
        grid.fit(frame, y + 200 * (frame.kind == "u"))
    assert grid.best_params_ == {"mlpregressor__lr": 1e-2} and grid.best_score_ > 0.7


@pytest.mark.parametrize(
    "labels",
    [["a", "b"], [1, 2], [-1, 1], [False, True], [-2.0, 5.0, 7.0], pd.Categorical(["z", "m", "a"])],
    ids=str,
)
def test_any_labels(labels):
    X, numbers = classification(len(labels))
    y = pd.Series(labels).iloc[numbers]
    model = MLPClassifier(max_iter=20).fit(X[::-1], y[::-1])
    probabilities = model.predict_proba(X)
    assert model.classes_.tolist() == sorted(labels) and model.score(X, y) > 0.8
    assert (model.classes_[probabilities.argmax(1)] == model.predict(X)).all()
    np.testing.assert_allclose(probabilities.sum(1), 1)


@pytest.mark.parametrize(("other", "kind"), [(None, "NoneType"), (1, "int")])
def test_labels_of_mixed_kinds_are_refused(other, kind):
    X, numbers = classification(2)
    with pytest.raises(ValueError, match=f"objects of {kind}, str; make them all strings"):
        MLPClassifier().fit(X, np.array(["a", other], dtype=object)[numbers])


def test_any_view_of_an_array_is_predicted():
    X, y = regression()
    model = MLPRegressor(max_iter=1).fit(X, y)
    records = np.zeros(1, dtype=[("features", "f8", 4), ("flag", "i1")])
    records["features"] = X[-1]
    for view in (X[::-1][:1], records["features"], np.broadcast_to(X[-1], (1, 4))):
        assert model.predict(view) == model.predict([X[-1].tolist()])


def test_the_split_keeps_each_class_in_proportion_and_a_row_of_the_rarest():
    y = np.repeat([0, 1, 2], [100, 10, 1])
    train, valid = split(y, np.ones(111), 0.6, stratify=True, seed=0)
    assert np.bincount(y[train.rows]).tolist() == [40, 4, 1]
    assert sorted([*train.rows, *valid.rows]) == list(range(111))


def test_several_targets():
    X, y = regression()
    Y = np.c_[y * 1e-9, 1e9 + X[:, 0], np.full(len(y), 1e-7)]
    model = MLPRegressor(max_iter=40).fit(X, Y)
    errors = (model.predict(X) - Y).std(0)
    assert (errors[:2] < 0.35 * Y.std(0)[:2]).all() and (model.predict(X)[:, 2] == 1e-7).all()
    labels = np.c_[X[:, 0] > 0, X[:, 3] > 1013].astype(int)
    assert MLPClassifier(max_iter=20).fit(X, labels).score(X, labels) > 0.9
    with pytest.raises(ValueError, match="only 0 and 1"):
        MLPClassifier().fit(X, labels + 1)


def test_a_column_of_targets():
    X, y = classification()
    assert MLPRegressor(max_iter=1).fit(X, y[:, None]).predict(X).shape == (len(X), 1)
    with pytest.warns(DataConversionWarning):
        assert MLPClassifier(max_iter=1).fit(X, y[:, None]).predict(X).shape == (len(X),)


def test_weights_pull_the_prediction_to_the_weighted_mean():
    X, y = np.zeros((600, 1)), np.resize([0.0, 1.0, 1e6], 600)
    model = MLPRegressor(max_iter=20, valid_size=0).fit(X, y, sample_weight=np.resize([1, 3, 0], 600))
    assert model.predict([[0]]) == pytest.approx(0.75, abs=0.02)


def test_the_network_is_a_public_module():
    X, y = classification()
    model = MLPClassifier("x + x**2", max_iter=3).fit(X, y)
    assert isinstance(model.network_, TNMLP) and model.network_.layer_sizes == (4, 50, 30, 10, 3)
    assert [layer.symbolic_expression for layer in model.network_.layers] == ["x + x**2"] * 3 + ["x"]
    logits = model.network_(model.scaling_(torch.tensor(X)).float())
    np.testing.assert_allclose(logits.softmax(1).detach(), model.predict_proba(X), atol=1e-5)


def test_predictions_follow_the_public_network_and_so_do_slopes():
    X, y = regression()
    model = MLPRegressor("x + x**2", max_iter=2).fit(X, y)
    point = torch.tensor(X[:1] + np.r_[5, 0, 0, 0], requires_grad=True)  # in the compressed tail
    network = model.network_.double()
    assert torch.autograd.gradcheck(lambda x: network(model.scaling_(x)), point, eps=1e-8, atol=1e-4)
    torch.nn.init.zeros_(network.layers[-1].weight)
    assert model.predict(X).std() > 0
    torch.nn.init.zeros_(network.trend.weight)
    assert np.ptp(model.predict(X)) == 0


def test_the_seed_decides_the_model_and_no_global_state_changes():
    X, y = regression()

    def states():
        return (
            torch.get_rng_state().tolist(),
            str(np.random.get_state()),
            random.getstate(),
            torch.get_num_threads(),
        )

    def predictions(seed):
        return MLPRegressor("x + x**2", max_iter=2, random_state=seed).fit(X, y).predict(X).tolist()

    before = states()
    assert predictions(3) == predictions(3) != predictions(4)
    assert predictions(np.random.RandomState(0)) == predictions(np.random.RandomState(0))
    assert predictions(None) != predictions(None)
    assert states() == before and torch.is_grad_enabled()


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_the_callers_torch_modes_change_nothing(mode):
    X, y = regression()
    model = MLPRegressor("x**2", activation_funcs="tanh", max_iter=2)
    expected = model.fit(X, y).predict(X)
    with mode():
        np.testing.assert_array_equal(model.fit(X, y).predict(X), expected)


def test_a_default_dtype_of_float64_changes_nothing():
    X, y = classification()
    model = MLPClassifier(["x", "x**2"], max_iter=2)
    expected = model.fit(X, y).predict_proba(X)
    torch.set_default_dtype(torch.float64)
    try:
        np.testing.assert_array_equal(model.fit(X, y).predict_proba(X), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_bad_data_is_refused_and_the_model_is_kept(bad):
    X, y = regression()
    model = MLPRegressor(max_iter=1).fit(X, y)
    expected, spoiled = model.predict(X), X.copy()
    spoiled[7, 1] = bad
    for call in (
        lambda: model.fit(X[:, :2], spoiled[:, 1]),
        lambda: model.fit(X[:, :2], y, sample_weight=spoiled[:, 1]),
        lambda: model.fit(np.nan_to_num(spoiled[:, :2], nan=-np.inf, posinf=np.inf), y),
        lambda: model.predict(np.nan_to_num(spoiled, nan=-np.inf, posinf=np.inf)),
    ):
        with pytest.raises(ValueError, match=r"NaN|infinity"):
            call()
    with pytest.raises(ValueError, match="X has 3 features"):
        model.predict(X[:, :3])
    np.testing.assert_array_equal(model.predict(X), expected)
