"""Each parameter does what it says: training is compared with a loop written in plain torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.base import clone
from torch import nn, optim

from tests.estimators.tables import classification, regression
from tnlearn import MLPClassifier, MLPRegressor
from tnlearn.estimators.data.split import split

EPOCHS = 6
PLAIN = {"layers_list": [6, 5], "standardize": False, "stabilize": False, "valid_size": 0, "max_iter": EPOCHS}
X = np.random.default_rng(0).normal(size=(60, 3))
VALUES, CLASSES = X @ [[1, 0], [-1, 2], [0.5, 1]], np.arange(60) % 3
ONE_HOT = F.one_hot(torch.tensor(CLASSES)).double()


def assert_trains_like(
    model,
    y=VALUES,
    activations=(F.relu, F.relu),
    loss=lambda out: F.mse_loss(out, torch.tensor(VALUES)),
    optimizer=optim.Adam,
    scheduler=lambda optimizer: optim.lr_scheduler.StepLR(optimizer, 1, 1),
    penalty=lambda weight: 0,
):
    model.set_params(neurons="x + sin(x)", **PLAIN)
    start = clone(model).set_params(lr=1e-30, max_iter=1).fit(X, y).network_
    parameters = [nn.Parameter(p.detach().double()) for p in start.parameters()]
    optimizer, curve = optimizer(parameters, lr=model.lr), []
    scheduler = scheduler(optimizer)
    for _ in range(EPOCHS):
        hidden = torch.tensor(X)
        for activation, weight, bias in zip(activations, parameters[::2], parameters[1::2]):
            hidden = activation(F.linear(torch.cat([hidden, hidden.sin()], 1), weight, bias))
        value = loss(F.linear(hidden, *parameters[-2:]))
        curve.append(value.item())
        optimizer.zero_grad()
        (value + sum(map(penalty, parameters[::2]))).backward()
        optimizer.step()
        scheduler.step()
    model.fit(X, y)
    np.testing.assert_allclose(model.loss_curve_, curve, rtol=1e-4)
    for ours, theirs in zip(model.network_.parameters(), parameters, strict=True):
        np.testing.assert_allclose(ours.detach(), theirs.detach(), atol=5e-5)


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        ("adam", optim.Adam),
        ("AdamW", optim.AdamW),
        ("rmsprop", optim.RMSprop),
        ("sgd", lambda parameters, lr: optim.SGD(parameters, lr, momentum=0.9)),
    ],
)
def test_optimizers(name, optimizer):
    assert_trains_like(MLPRegressor(optimizer_name=name, lr=0.03), optimizer=optimizer)


@pytest.mark.parametrize(
    ("names", "functions"),
    [
        ("leaky_relu", [F.leaky_relu] * 2),
        (["Sigmoid"], [torch.sigmoid] * 2),
        (["tanh", "softmax"], [torch.tanh, lambda x: x.softmax(1)]),
    ],
)
def test_activations(names, functions):
    assert_trains_like(MLPRegressor(activation_funcs=names), activations=functions)


@pytest.mark.parametrize(
    ("cls", "name", "y", "loss"),
    [
        (MLPRegressor, "l1", VALUES, lambda out: F.l1_loss(out, torch.tensor(VALUES))),
        (MLPRegressor, "bce", ONE_HOT / 2, lambda out: F.binary_cross_entropy(out.sigmoid(), ONE_HOT / 2)),
        (MLPRegressor, "crossentropy", ONE_HOT, lambda out: F.cross_entropy(out, ONE_HOT)),
        (MLPClassifier, None, CLASSES, lambda out: F.cross_entropy(out, torch.tensor(CLASSES))),
        (MLPClassifier, None, CLASSES < 1, lambda out: F.binary_cross_entropy(out.sigmoid(), ONE_HOT[:, :1])),
        (MLPClassifier, "bce", CLASSES, lambda out: F.binary_cross_entropy(out.sigmoid(), ONE_HOT)),
        (MLPClassifier, "mse", CLASSES, lambda out: F.mse_loss(out.softmax(1), ONE_HOT)),
        (MLPClassifier, "l1", CLASSES < 1, lambda out: F.l1_loss(out.sigmoid(), ONE_HOT[:, :1])),
    ],
)
def test_losses(cls, name, y, loss):
    assert_trains_like(cls(loss_function=name), np.asarray(y), loss=loss)


@pytest.mark.parametrize(
    ("given", "scheduler"),
    [
        ({"step_size": 2, "gamma": 0.2}, lambda optimizer: optim.lr_scheduler.StepLR(optimizer, 2, 0.2)),
        ("cosine", lambda optimizer: optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)),
    ],
)
def test_schedulers(given, scheduler):
    assert_trains_like(MLPRegressor(scheduler=given), scheduler=scheduler)


@pytest.mark.parametrize(
    ("params", "penalty"),
    [
        ({"l1_reg": 0.01}, lambda w: 0.01 * w.abs().sum()),
        ({"l2_reg": 0.02}, lambda w: 0.02 * w.square().sum()),
        ({"l1_reg": True, "l2_reg": True}, lambda w: 1e-5 * w.abs().sum() + 1e-4 * w.square().sum()),
    ],
)
def test_penalties(params, penalty):
    assert_trains_like(MLPRegressor(**params), penalty=penalty)


@pytest.mark.parametrize(
    "params",
    [
        *({"activation_funcs": name} for name in ("leakyrelu", "sigmoid", "tanh", "softmax")),
        *({"optimizer_name": name} for name in ("sgd", "rmsprop", "adamw")),
        *({"loss_function": name} for name in ("mse", "l1", "bce")),
        {"l1_reg": True, "l2_reg": True},
        {"mixed_precision": True},
    ],
    ids=str,
)
def test_each_option_learns_with_the_stabilizers(params):
    model = MLPClassifier("x + x**2", max_iter=25, batch_size=64, **params).fit(*classification())
    assert model.score(*classification(seed=1)) > 0.75


def test_a_short_last_batch_counts_each_row_once():
    X, y = regression(rows=101)
    model = MLPRegressor(max_iter=1, lr=1e-30, valid_size=0, batch_size=20).fit(X, y)
    assert model.loss_curve_[0] == pytest.approx(np.mean((model.predict(X) - y) ** 2) / y.var(), rel=1e-5)
    assert model.validation_loss_curve_ == [] and model.best_validation_score_ is None


def noisy():
    X, y = regression(rows=200)
    return X, y + np.random.default_rng(1).normal(0, 80, len(y))


def test_the_best_validation_weights_are_kept():
    X, y = noisy()
    model = MLPRegressor(max_iter=80, valid_size=0.7).fit(X, y)
    train, valid = (part.rows for part in split(y, np.ones(200), 0.7, False, seed=1))
    curve = model.validation_loss_curve_
    assert len(valid) == 140 and model.n_iter_ == 80 and curve[-1] > 1.1 * min(curve)
    assert model.best_iter_ == np.argmin(curve) + 1
    assert np.mean((model.predict(X[valid]) - y[valid]) ** 2) / y[train].var() == pytest.approx(
        min(curve), 1e-4
    )
    assert model.best_validation_score_ == pytest.approx(model.score(X[valid], y[valid]))


def test_early_stopping():
    model = MLPRegressor(n_iter_no_change=5, tol=0).fit(*noisy())
    assert model.n_iter_ == len(model.loss_curve_) == model.best_iter_ + 5 < 300
    assert MLPRegressor(n_iter_no_change=3, tol=10, valid_size=0).fit(*noisy()).n_iter_ == 4


@pytest.mark.parametrize("neurons", ["x + x**2", ["x", "sin(x)"]], ids=str)
def test_warm_starts_add_up_to_one_fit(neurons):
    X, y = regression()
    whole, parts = (
        MLPRegressor(neurons, max_iter=6).fit(X, y),
        MLPRegressor(neurons, max_iter=2, warm_start=True),
    )
    for _ in range(3):
        parts.fit(X, y)
    assert parts.loss_curve_ == whole.loss_curve_
    np.testing.assert_array_equal(parts.predict(X), whole.predict(X))


def test_a_warm_start_that_does_worse_keeps_the_weights():
    X, y = regression()
    model = MLPRegressor(max_iter=20, warm_start=True).fit(X, y)
    expected, best_iter = model.predict(X), model.best_iter_
    model.set_params(lr=50, max_iter=2).fit(X, y)
    assert (model.predict(X) == expected).all() and (model.best_iter_, model.n_iter_) == (best_iter, 22)


def test_a_warm_start_refuses_another_network():
    X, y = classification()
    model = MLPClassifier(max_iter=1, warm_start=True).fit(X, y)
    assert model.fit(X[y > 0], y[y > 0]).classes_.tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match=r"labels that the fitted network lacks: \[3\]"):
        model.fit(X, y + 1)
    with pytest.raises(ValueError, match="layers_list changed"):
        model.set_params(layers_list=[9]).fit(X, y)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("neurons", value) for value in (None, 3, [], "<x, x>")],
        *[("layers_list", value) for value in ([10, 0], [2.5], "50, 30")],
        *[("activation_funcs", value) for value in ("rleu", ["relu", "tanh"], nn.ReLU())],
        *[("loss_function", value) for value in ("hinge", "bce", "crossentropy")],
        *[
            ("scheduler", value)
            for value in ("step", {"gamma": 0.2}, {"step_size": 0}, {"step_size": 1, "g": 1})
        ],
        *[("gpu", value) for value in (99, -1, 1.5, [], ["cuda:99"], "tpu", ["meta"])],
        *[("lr", value) for value in (0, -1, np.nan, np.inf, "0.01")],
        *[("valid_size", value) for value in (1, 20, -0.1)],
        *[("max_iter", value) for value in (0, 2.5, np.inf, np.nan, None)],
        *[
            ("save", "model.pth"),
            ("optimizer_name", "lbfgs"),
            ("batch_size", 0),
            ("l1_reg", -1),
            ("l2_reg", "yes"),
        ],
        *[("random_state", -1), ("n_iter_no_change", 0), ("interval", -1), ("visual_interval", 0)],
        *[(name, "no") for name in ("visual", "standardize", "stabilize", "warm_start", "mixed_precision")],
    ],
    ids=str,
)
def test_a_bad_parameter_is_named(name, value):
    model = MLPRegressor(**{"max_iter": 1, name: value})
    with pytest.raises(ValueError, match=name):
        model.fit(*regression(rows=20))
    assert not hasattr(model, "n_features_in_")
