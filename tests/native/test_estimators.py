"""The estimators on the native route, against the same fits in torch."""

import pickle

import numpy as np
import pytest
import torch

import tnlearn
from tests.estimators.tables import classification, regression
from tests.modules.contract import EXPRESSION
from tnlearn import MLPClassifier, MLPRegressor
from tnlearn.compiler.reading.parser import rule
from tnlearn.estimators.model import inference
from tnlearn.estimators.model.trend import Trend
from tnlearn.estimators.training import loop
from tnlearn.modules.whole import as_network
from tnlearn.runtime.native import blends, epochs, library
from tnlearn.runtime.native.records import Rule

X, Y = regression()
LEARNED = "x + sin(a*x) + bspline(x, 10); a=1.5"


class Proposing(tnlearn.VecSymRegressor):
    def _propose(self, *rows):
        return [EXPRESSION, "x + sin(a*x); a=1.5", LEARNED]


@pytest.fixture
def routes(monkeypatch):
    """Whether each fit from now on was native."""
    found, native = [], loop.native_epochs
    monkeypatch.setattr(loop, "native_epochs", lambda *args: found.append(native(*args)) or found[-1])
    return found


@pytest.mark.parametrize(
    ("cls", "y", "params"),
    [
        (MLPRegressor, Y, {"neurons": EXPRESSION, "l1_reg": 1e-3, "l2_reg": 1e-2}),
        (MLPRegressor, Y, {"neurons": ["x", EXPRESSION, LEARNED], "batch_size": 300}),
        (MLPRegressor, Y, {"optimizer_name": "adamw", "lr": 1e-3, "scheduler": "cosine"}),
        (MLPRegressor, np.c_[Y, -Y, X[:, 0]], {"optimizer_name": "rmsprop", "lr": 1e-4, "stabilize": False}),
        (MLPRegressor, Y, {"quantile": [0.1, 0.7], "layers_list": [9, 4]}),
        (MLPClassifier, classification(2)[1], {"valid_size": 0}),
        (MLPClassifier, classification(5)[1], {"batch_size": 33}),
        (MLPRegressor, Y, {"neurons": "auto", "layers_list": [9, 8], "l1_reg": 1e-3, "batch_size": 100}),
        (MLPRegressor, Y, {"neurons": Proposing()}),
        (MLPRegressor, Y, {"neurons": "<a, x>*<b, x> - <a, x>**3", "lr": 1e-3}),
    ],
)
def test_a_fit_and_its_continuation_are_those_of_torch(cls, y, params, routes, threads):
    threads(2)
    params = {
        "neurons": "x",
        "optimizer_name": "sgd",
        "lr": 0.03,
        "max_iter": 2,
        "warm_start": True,
        **params,
    }
    ours, theirs, weights = cls(**params), cls(**params), np.arange(400) % 3
    table = np.c_[X[:, :1] > X[0, 0], X]  # "auto" and a race give an indicator no curves
    for route, model in [("native", ours), ("native", ours), ("torch", theirs), ("torch", theirs)]:
        with tnlearn.backend(route):
            model.fit(table, y, weights)
    assert [bool(route) for route in routes] == [True, True, False, False]
    np.testing.assert_allclose(ours.loss_curve_, theirs.loss_curve_, rtol=2e-4)
    np.testing.assert_allclose(ours.validation_loss_curve_, theirs.validation_loss_curve_, rtol=2e-4)
    for mine, expected in zip(ours.network_.parameters(), theirs.network_.parameters(), strict=True):
        np.testing.assert_allclose(mine.detach(), expected.detach(), atol=1e-4)
    predict = getattr(ours, "predict_proba", ours.predict)
    np.testing.assert_allclose(
        *(tnlearn.backend(route)(predict)(table) for route in ("native", "torch")), rtol=1e-10
    )


def test_a_fit_repeats_bit_for_bit_on_any_number_of_threads(routes, threads):
    weights = []
    for count in (1, 3):
        threads(count)
        model = MLPClassifier(["x", EXPRESSION], max_iter=20, batch_size=16).fit(*classification())
        weights.append(torch.nn.utils.parameters_to_vector(model.network_.parameters()))
    assert all(routes) and torch.equal(*weights) and model.score(*classification(seed=1)) > 0.75


def test_a_small_fit_and_its_predictions_compile_nothing(monkeypatch, routes):
    monkeypatch.setattr(library, "_compile", lambda sources: pytest.fail("compiled") if sources else {})
    for neurons in ("x + sin(1.234*x)", "x + chebyshev(tanh(a*x), 3); a=0.987", ["x", "x + rbf(x, 7)"]):
        model = MLPRegressor(neurons, max_iter=2).fit(X, np.sin(1.234 * X[:, 0]))
        assert model.predict(X).shape == (400,) and not any(routes)


@pytest.mark.parametrize("neurons", ["x", "x + sin(x)", ["x", LEARNED]], ids=str)
def test_predictions_of_a_raw_table_are_those_of_torch(neurons, monkeypatch, threads):
    threads(2)
    monkeypatch.setitem(inference.CHUNK, "cpu", 3100)
    rng, calls, call = np.random.default_rng(0), [], blends.Blend.__call__
    monkeypatch.setattr(blends.Blend, "__call__", lambda *args: calls.append(1) or call(*args))
    plain = 3 * rng.normal(size=(1500, 3))
    skewed = np.c_[plain, np.exp(plain[:, 0]), np.where(plain[:, 1] > 5, np.nan, plain[:, 1])]
    for table in (plain, skewed):
        model = MLPRegressor(neurons, max_iter=1).fit(table, np.sin(plain).sum(1))
        table = np.asfortranarray(np.r_[table, 30 * table[:9], np.full_like(table[:1], np.nan)], np.float32)
        before = len(calls)
        native, expected = (tnlearn.backend(route)(model.predict)(table) for route in ("native", "torch"))
        np.testing.assert_allclose(native, expected, rtol=1e-10, atol=1e-12)
        assert len(calls) > before + 1


@pytest.mark.parametrize(("neurons", "is_native"), [("x + x**2 + sin(x)", True), (LEARNED, False)])
def test_a_trend_with_terms_predicts_as_in_torch_also_far_from_the_data(neurons, is_native, monkeypatch):
    table = np.random.default_rng(0).normal([0, 1, -2], [1, 2, 0.5], (600, 3))
    model = MLPRegressor(neurons, [8], max_iter=1).fit(
        table, np.c_[table**2 @ [1, -2, 3], np.sin(table[:, 1])]
    )
    assert model.network_.trend.neuron
    rows = np.r_[table, 3 * table[:50], 30 * table[:9]]
    expected = tnlearn.backend("torch")(model.predict)(rows)
    if is_native:
        monkeypatch.setattr(Trend, "forward", lambda *_: pytest.fail("the trend ran in torch"))
    np.testing.assert_allclose(tnlearn.backend("native")(model.predict)(rows), expected, 1e-10, 1e-12)


def test_the_route_of_a_small_prediction_depends_on_the_model_alone(monkeypatch):
    calls, call = [], blends.Blend.__call__
    monkeypatch.setattr(blends.Blend, "__call__", lambda *args: calls.append(1) or call(*args))
    for max_iter, is_native in [(20, True), (2, False)]:  # the second finds the first's code loaded
        model = MLPRegressor(max_iter=max_iter).fit(X, Y)
        for own in (model, pickle.loads(pickle.dumps(model))):
            calls.clear()
            own.predict(X[:1])
            assert bool(calls) == is_native
    released = model.__getstate__()  # as release 1.1 recorded a fit of 300 epochs
    released["_model"]["history"].update(was_long=False, train_loss=[1.0] * 300)
    model.__setstate__(released)
    model.predict(X[:1])
    assert calls


class Doubled(torch.nn.Module):
    def forward(self, weight):
        return 2 * weight


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.layers[-1].bias.data.add_(1),
        lambda net: setattr(net.layers[-1], "bias", torch.nn.Parameter(net.layers[-1].bias + 1)),
        lambda net: setattr(net.layers[1].weight, "data", net.layers[1].weight.data.T),
        lambda net: net.double().trend.weight.zero_(),
        lambda net: setattr(net.activations[0], "activation", torch.nn.Identity()),
        lambda net: net.activations[1].register_forward_hook(lambda module, x, y: -y),
        lambda net: torch.nn.utils.parametrize.register_parametrization(net.layers[0], "weight", Doubled()),
    ],
)
def test_a_prediction_follows_a_change_to_the_network(change):
    model = MLPRegressor("x", [8, 8], max_iter=1).fit(X, Y)
    native, expected = (tnlearn.backend(route)(model.predict) for route in ("native", "torch"))
    before = native(X)
    change(model.network_)
    assert not np.allclose(native(X), before)
    np.testing.assert_allclose(native(X), expected(X), rtol=1e-10)


def test_a_member_that_diverges_is_left_out():
    with tnlearn.backend("native"), pytest.warns(RuntimeWarning, match="did not stay finite"):
        model = MLPRegressor(["x", "log(x) + 1/x"], max_iter=2).fit(X, Y)
    assert [member.weight for member in model.neurons_] == [1, 0]


def trainee(model, **settings):
    network, _ = as_network(model.layers, model.activations)
    weights = torch.nn.utils.parameters_to_vector(model.parameters())
    return epochs.Trainee(network.description, model.layer_sizes, weights, **settings)


def test_members_with_their_own_rows_rates_and_decays_follow_adamw():
    models = [tnlearn.TNMLP((4, 9, 2), "relu", [expression, "x"]) for expression in (EXPRESSION, "x")]
    table = epochs.Table(torch.randn(300, 4), torch.randn(300, 2), torch.rand(300))
    orders, rate = [np.arange(250)[::-1].copy(), np.arange(100, 300)], 0.02
    factors = [[1.0, 2.0, 0.5, 0.0], [1.0] * 4]

    def each(model, values):
        return torch.cat([torch.full((p.numel(),), value) for p, value in zip(model.parameters(), values)])

    trainees = [trainee(m, rates=each(m, own), decays=each(m, own[::-1])) for m, own in zip(models, factors)]
    trainer = epochs.Trainer(
        trainees, epochs.Objective(rule("(x - y)**2")), Rule(first_decay=0.9, second_decay=0.95)
    )
    trainer.train(table, orders, 50, rate)
    for model, order, own, got in zip(models, orders, factors, trainer.weights):
        groups = [{"params": [p], "weight_decay": decay} for p, decay in zip(model.parameters(), own[::-1])]
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
        for rows in order.reshape(-1, 50):
            for group, factor in zip(optimizer.param_groups, own):
                group["lr"] = rate * factor
            optimizer.zero_grad()
            with tnlearn.backend("torch"):
                ((model(table.x[rows]) - table.y[rows]) ** 2 * table.weights[rows, None]).mean().backward()
            optimizer.step()
        want = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        torch.testing.assert_close(got[: len(want)], want, atol=1e-5, rtol=1e-4)
    with pytest.raises(ValueError, match="from 0 to 299"):
        trainer.train(table, [orders[0], np.array([-1])], 50, 0.1)
