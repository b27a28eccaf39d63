"""Several neurons trained as one batched model, and blended."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

from tests.estimators.tables import classification, regression
from tnlearn import TNMLP, MLPClassifier, MLPRegressor
from tnlearn.estimators.data.losses import Loss
from tnlearn.estimators.model.portfolio import blend_weights

X, Y = regression()


@pytest.mark.parametrize("params", [{}, {"activation_funcs": "tanh", "l2_reg": 0.01}], ids=str)
def test_a_member_trains_as_it_would_alone(params):
    alone, together = (
        MLPRegressor(neurons, max_iter=3, **params).fit(X, Y)
        for neurons in (["x"], ["x", "x + x**2 + sin(x)"])
    )
    pairs = zip(
        alone.network_.members[0].parameters(), together.network_.members[0].parameters(), strict=True
    )
    for own, batched in pairs:
        np.testing.assert_allclose(batched.detach(), own.detach(), atol=1e-4)


def test_a_member_that_diverges_harms_no_other():
    expected = MLPRegressor(["x", "x + x**2"], max_iter=5).fit(X, Y)
    with pytest.warns(RuntimeWarning, match=r"the term 'log\(x\)'.*left out"):
        model = MLPRegressor(["x", "x + x**2", "x + log(x)"], max_iter=5).fit(X, Y)
    assert model.neurons_[2].weight == 0 and np.isnan(model.neurons_[2].score)
    np.testing.assert_allclose(model.predict(X), expected.predict(X), rtol=1e-4)
    np.testing.assert_allclose(model.loss_curve_, expected.loss_curve_, rtol=1e-4)
    with pytest.raises(ValueError, match=r"(?s)'log\(x\)'.*'sqrt\(x\)'"):
        MLPRegressor(["log(x)", "sqrt(x)"]).fit(X, Y)


def test_the_blend_is_the_weighted_sum_of_public_networks():
    X, y = classification()
    model = MLPClassifier(["x", "x + x**2", "x + sin(2*x)"], max_iter=10).fit(X, y)
    inputs = model.scaling_(torch.tensor(X)).float()
    assert all(isinstance(network, TNMLP) for network in model.network_.members)
    logits = sum(m.weight * network(inputs) for m, network in zip(model.neurons_, model.network_.members))
    for found in (logits, model.network_(inputs)):
        np.testing.assert_allclose(found.softmax(1).detach(), model.predict_proba(X), atol=1e-5)


def test_blend_weights_find_a_planted_mixture():
    outputs = torch.randn(3, 500, 1)
    targets = 0.75 * outputs[0] + 0.25 * outputs[2]
    weights = blend_weights(outputs, targets, torch.ones(500), Loss("mse", "identity"))
    assert weights == pytest.approx([0.75, 0, 0.25], abs=0.03)


def test_without_validation_rows_the_weights_are_equal():
    model = MLPRegressor(["x", "sin(x)"], max_iter=1, valid_size=0).fit(X, Y)
    assert [member.weight for member in model.neurons_] == [0.5, 0.5]


def test_the_plot_shows_each_member():
    model = MLPRegressor(["x", "x + x**2"], max_iter=3).fit(X, Y)
    ax = model.plot_neurons()
    assert [label.get_text() for label in ax.get_yticklabels()] == ["x", "x + x**2"]
    assert [bar.get_width() for bar in ax.patches] == [member.weight for member in model.neurons_]
    assert [text.get_text() for text in ax.texts] == [
        f"score {member.score:.3f}" for member in model.neurons_
    ]
    plt.close(ax.figure)
