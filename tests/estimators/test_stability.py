"""Any neuron trains on unscaled data, or the fit names the term that stops it."""

import numpy as np
import pytest
from sklearn.datasets import load_diabetes

from tests.estimators.tables import regression
from tnlearn import MLPRegressor
from tnlearn.estimators.model import inference

TRAIN, TEST = regression(rows=800), regression(seed=1)
PRODUCT = "<w1, x**2> + <w2, x>*<w3, x> + x"
QUINTIC, LOG = "x + x**2 + x**3 + x**4 + x**5", "log(abs(x) + 1e-8)"


@pytest.mark.parametrize(
    ("neurons", "layers", "least"),
    [
        *[(neurons, None, 0.9) for neurons in ("x", QUINTIC, "x + exp(x)", f"x + {LOG}")],
        ("silu(x) + bspline(x, 5)", None, 0.9),
        *[(neurons, None, 0.9) for neurons in (PRODUCT, "x + <w, x>**3 + <x, x>*<w, x**2>", (PRODUCT, "x"))],
        ("<w1, x>*<w2, x>", None, 0.75),
        *[(neurons, None, 0.75) for neurons in ("x**2", "x**3", "exp(x)", LOG, "tanh(x)")],
        *[(QUINTIC, layers, 0.75) for layers in ([16], [4, 2], [2], [1], [])],
    ],
    ids=str,
)
def test_it_learns_and_outliers_stay_sane(neurons, layers, least):
    X, y = TRAIN
    model = MLPRegressor(neurons, layers, max_iter=40, batch_size=64).fit(X, y)
    assert model.score(*TEST) > least
    outliers = X.mean(0) + 10 * X.std(0) * np.r_[np.eye(4), -np.eye(4)]
    assert np.abs(model.predict(outliers) - y.mean()).max() < (30 if layers == [] else 10) * y.std()
    assert np.isfinite(model.predict(outliers * 1e300 / 2e4)).all()


@pytest.mark.parametrize("neurons", ["sign(x)", "x + floor(x)", "where(x > 0, 1, 0)"])
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_terms_without_a_slope(neurons, activation):
    model = MLPRegressor(neurons, activation_funcs=activation, max_iter=10).fit(*TRAIN)
    assert model.loss_curve_[-1] < model.loss_curve_[0]


def test_a_cubic_ties_plain_x_on_real_data():
    X, y = load_diabetes(return_X_y=True, scaled=False)
    plain, cubic = (MLPRegressor(n, max_iter=60).fit(X[:330], y[:330]) for n in ("x", "x + x**2 + x**3"))
    assert cubic.score(X[330:], y[330:]) > plain.score(X[330:], y[330:]) - 0.05 > 0.3


def test_units_do_not_matter():
    X, y = TRAIN
    expected = MLPRegressor(QUINTIC, max_iter=3).fit(X, y).predict(X)
    other = X * [2.0**600, 2.0**-600, 1, 1]
    found = MLPRegressor(QUINTIC, max_iter=3).fit(other, y * 2.0**-40).predict(other)
    np.testing.assert_array_equal(found * 2.0**40, expected)


@pytest.mark.parametrize("term", ["log(x)", "1/x", "sqrt(x)", "log(abs(x))", "exp(exp(exp(x)))"])
@pytest.mark.parametrize("valid_size", [0, 0.2])
def test_a_term_outside_its_domain_is_named(term, valid_size):
    model = MLPRegressor(f"x + sin(x) + {term}", valid_size=valid_size)
    with pytest.raises(ValueError, match="did not stay finite") as error:
        model.fit(*TRAIN)
    assert f"the term '{term}' is not finite" in str(error.value) and not hasattr(model, "network_")


def test_a_product_outside_its_domain_is_named():
    with pytest.raises(ValueError, match=r"the term '<w1, ?log\(x\)>.*' is not finite"):
        MLPRegressor("<x, x> + x + <w1, log(x)>*<w2, x>").fit(*TRAIN)


def test_one_layer_of_products_learns_an_interaction():
    X = np.random.default_rng(0).normal(size=(600, 3))
    y = X[:, 0] * (X[:, 1] - X[:, 2])
    assert MLPRegressor("x + <w1, x>*<w2, x>", [], max_iter=60).fit(X, y).score(X, y) > 0.99


def test_overflow_in_the_plain_network_is_named():
    with pytest.raises(ValueError, match=r"term 'x\*\*5'|'x\*\*5' is the largest"):
        MLPRegressor("x + x**5", stabilize=False, optimizer_name="sgd", lr=1.0).fit(*TRAIN)


def test_a_prediction_is_never_nan():
    X = np.random.default_rng(0).uniform(1, 2, (50, 1))
    model = MLPRegressor("log(x)", [4], max_iter=2, standardize=False).fit(X, X[:, 0])
    with pytest.raises(ValueError, match=r"row 1 of X .* the term 'log\(x\)' is not finite at x = -3"):
        model.predict([[1.5], [-3]])


@pytest.mark.parametrize("neurons", ["x", QUINTIC, "x**2", PRODUCT, ["x", "x + sin(x)"]], ids=str)
def test_predictions_do_not_depend_on_the_blocks(neurons, monkeypatch):
    model = MLPRegressor(neurons, [12, 9, 4], ["relu", "sigmoid", "relu"], max_iter=1).fit(*TRAIN)
    X = regression(rows=1100)[0]
    expected = model.predict(X)
    monkeypatch.setitem(inference.CHUNK, "cpu", 1)
    np.testing.assert_allclose(model.predict(X), expected, rtol=1e-12)


def test_a_feature_that_never_varied_is_ignored():
    X, y = TRAIN
    model = MLPRegressor("x + x**2", max_iter=2).fit(np.c_[X, np.full(len(X), 2024)], y)
    np.testing.assert_array_equal(*(model.predict([[*X[0], year]]) for year in (2024, 2030)))


WAVE = "x + sin(a*x + b); a=2, b=0"


@pytest.mark.parametrize("neurons", [WAVE, ["x", WAVE, "x + fourier(x, 2, learn=True)"]], ids=str)
def test_learned_parameters_train_go_on_and_are_saved(neurons, tmp_path):
    X = np.random.default_rng(0).uniform(-1, 1, size=(600, 2)) * 3**0.5
    y = np.sin(3 * X[:, 0]) + np.sin(X[:, 1])
    model = MLPRegressor(neurons, [8, 8], max_iter=15, warm_start=True).fit(X, y).fit(X, y)
    assert model.score(X, y) > 0.95
    assert model.loss_curve_ == MLPRegressor(neurons, [8, 8], max_iter=30).fit(X, y).loss_curve_
    network = model.network_ if neurons == WAVE else model.network_.members[1]
    assert (network.layers[0].inner["a"] != 2).all() and len(network.layers[0].inner["a"]) == 2
    outputs = model.network_(model.scaling_(X).float()).detach()[:, 0]
    assert np.corrcoef(outputs, model.predict(X))[0, 1] > 1 - 1e-9
    model.save(tmp_path / "model.pth")
    np.testing.assert_array_equal(MLPRegressor().load(tmp_path / "model.pth").predict(X), model.predict(X))
