"""Losses, class weights, validation rows of one's own, and fits that go on with other rows."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import norm
from sklearn import metrics
from sklearn.base import clone

from tnlearn import MLPClassifier, MLPRegressor
from tnlearn.estimators.data.losses import Loss
from tnlearn.estimators.training.fitting import Fit

RNG = np.random.default_rng(0)
X, NOISE = RNG.normal(size=(2000, 4)), RNG.normal(size=2000)
Y = 2 * X[:, 0] + X[:, 1] ** 2


@pytest.mark.parametrize(
    ("name", "link", "reference"),
    [
        ("mse", "softmax", lambda o, y, q: (o.softmax(1) - y) ** 2),
        ("l1", "sigmoid", lambda o, y, q: (o.sigmoid() - y).abs()),
        ("huber", "identity", lambda o, y, q: F.huber_loss(o, y, reduction="none")),
        ("quantile", "identity", lambda o, y, q: torch.maximum(q * (y - o), (q - 1) * (y - o))),
        ("poisson", "exp", lambda o, y, q: y * (y / o.exp()).log() - y + o.exp()),
        ("crossentropy", "softmax", lambda o, y, q: -3 * y * o.log_softmax(1)),
        ("bce", "sigmoid", lambda o, y, q: F.binary_cross_entropy_with_logits(o, y, reduction="none")),
    ],
)
def test_each_loss_and_its_slope(name, link, reference):
    o, y, q = (2 * torch.randn(50, 3)).requires_grad_(), torch.randn(50, 3).softmax(1), torch.rand(3)
    loss, expected = Loss(name, link), reference(o, y, q)
    torch.testing.assert_close(loss.elements(o, y, q), expected)
    _, slopes = loss.in_torch().both((x := loss.argument(o)).detach(), y, q, 3, torch.ones(50, 1))
    torch.testing.assert_close(torch.autograd.grad(x, o, slopes), torch.autograd.grad(expected.sum(), o))


@pytest.mark.parametrize(
    ("params", "metric"),
    [
        ({"loss_function": "poisson"}, lambda y, found: metrics.mean_poisson_deviance(y, found) / 2),
        ({"quantile": 0.8}, lambda y, found: metrics.mean_pinball_loss(y, found, alpha=0.8)),
    ],
)
def test_the_losses_are_scikit_learns(params, metric):
    y = np.maximum(Y, 0).round()
    model = MLPRegressor(max_iter=1, lr=1e-30, valid_size=0, standardize=False, **params).fit(X, y)
    assert model.loss_curve_[0] == pytest.approx(metric(y, model.predict(X)), rel=1e-4)


@pytest.mark.parametrize("name", ["huber", "l1", "quantile"])
def test_a_robust_loss_ignores_wild_targets(name):
    wild = np.where(np.arange(2000) % 20, Y, 1e4)
    assert MLPRegressor(loss_function=name, max_iter=25).fit(X, wild).score(X, Y) > 0.97


def test_a_far_quantile_of_a_heavy_tail_is_reached():
    x, noise = np.random.default_rng(0).normal(size=(2, 6000))
    y, levels = np.exp(x + 2 * noise), np.array([0.99, 0.9])
    model = MLPRegressor(max_iter=20, quantile=levels).fit(x[:2000, None], y[:2000])
    below = (y[2000:, None] <= model.predict(x[2000:, None])).mean(0)
    assert (np.abs(below - levels) < [0.01, 0.03]).all()


def test_poisson_finds_the_rate():
    rate = 500 * np.exp(X[:, 0] / 2 - X[:, 1] ** 2)
    model = MLPRegressor(loss_function="poisson", max_iter=25).fit(X, RNG.poisson(rate))
    assert model.score(X, rate) > 0.97 and model.predict(100 * X).min() > 0
    with pytest.raises(ValueError, match="not negative"):
        model.fit(X, Y)


@pytest.mark.parametrize("neurons", ["x", ["x", "x + x**2"]], ids=str)
def test_quantiles_are_calibrated_and_never_cross(neurons, tmp_path):
    levels, spread = [0.9, 0.1, 0.5, 0.51], np.exp(X[:, 1] / 2)
    y = X[:, 0] + spread * NOISE
    model = MLPRegressor(neurons, loss_function="quantile", quantile=levels, max_iter=20).fit(X, y)
    assert np.abs(model.predict(X) - X[:, :1] - np.outer(spread, norm.ppf(levels))).mean() < 0.2
    assert (np.diff(model.predict(np.r_[X, 30 * X])[:, np.argsort(levels)]) >= 0).all()
    assert 0.1 < model.score(X, y) < 1
    model.save(tmp_path / "model.pth")
    loaded = MLPRegressor(max_iter=1).load(tmp_path / "model.pth")
    assert loaded.quantile == levels and (loaded.predict(X) == model.predict(X)).all()
    assert loaded.fit(X, y).n_iter_ == 21


@pytest.mark.parametrize(("quantile", "shape"), [(0.3, (9,)), ([0.3], (9, 1)), (np.r_[0.3, 0.6], (9, 2))])
def test_a_list_of_quantiles_gives_columns(quantile, shape):
    assert MLPRegressor(quantile=quantile, max_iter=1).fit(X[:9], Y[:9]).predict(X[:9]).shape == shape


@pytest.mark.parametrize("quantile", [0, 1, 90, [], [0.5, 0.5], "0.5", [0.1, np.nan]], ids=str)
def test_a_bad_quantile_is_named(quantile):
    with pytest.raises(ValueError, match="quantile"):
        MLPRegressor(quantile=quantile).fit(X, Y)


@pytest.mark.parametrize(
    ("names", "key"),
    [(("rare", "usual"), "rare"), (("1", "0"), "1"), (("1", "0"), 1), (("07", "7"), "07"), ((1.0, 2.0), "1")],
)
def test_class_weights_are_weights_on_rows(names, key):
    rare = Y + NOISE > 5
    labels = np.where(rare, *names)
    for given, weights in [
        ({key: 3}, 1 + 2 * rare),
        ("balanced", np.where(rare, (~rare).sum(), rare.sum())),
    ]:
        model = MLPClassifier(class_weight=given, max_iter=1).fit(X, labels)
        expected = MLPClassifier(max_iter=1).fit(X, labels, weights)
        np.testing.assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-5)
    for bad in ("even", {key: -1}, {"Rare": 2}):
        with pytest.raises(ValueError, match="class_weight"):
            MLPClassifier(class_weight=bad).fit(X, labels)


def test_validation_rows_of_ones_own():
    own = {"X_val": X[300:], "y_val": Y[300:], "sample_weight_val": NOISE[300:] ** 2}
    model = MLPRegressor(max_iter=3).fit(X[:300], Y[:300], **own)
    assert model.best_validation_score_ == pytest.approx(model.score(*own.values()))
    assert model.loss_curve_ == MLPRegressor(max_iter=3, valid_size=0).fit(X[:300], Y[:300]).loss_curve_
    for bad, cause in [
        ({"X_val": X}, "together"),
        ({"X_val": X[:, :3], "y_val": Y}, "3 features"),
        ({"X_val": X, "y_val": Y[1:]}, "inconsistent numbers"),
        ({"X_val": X, "y_val": X}, "y_val is"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.fit(X, Y, **bad)
    with pytest.raises(ValueError, match=r"y_val has labels that y lacks: \[2\]"):
        MLPClassifier().fit(X, (Y > 0) * 1, X_val=X, y_val=(Y > 0) * 2)


@pytest.mark.parametrize(("cls", "y"), [(MLPRegressor, Y), (MLPClassifier, np.where(Y > 1, "a", "b"))])
def test_a_row_never_moves_from_training_to_validation(cls, y, monkeypatch, tmp_path):
    parts, run = [], Fit.run

    def record(fit, memory):
        parts.append([set(fit.X[part.rows, 0]) for part in (fit.train, fit.valid)])
        return run(fit, memory)

    monkeypatch.setattr(Fit, "run", record)
    model = cls(max_iter=1, warm_start=True).fit(X[:1000], y[:1000]).fit(X[:1100], y[:1100])
    model.fit(X[1500:], y[1500:]).save(tmp_path / "model.pth")
    clone(model).load(tmp_path / "model.pth").fit(X[::-1], y[::-1])
    trained = set()
    for train, valid in parts:
        assert not valid & trained and len(valid) == pytest.approx(len(train) / 4, abs=2)
        trained |= train


@pytest.mark.parametrize(
    ("table", "y", "named"),
    [
        (50 * X + 1000, Y, "feature 0, feature 1"),
        (X + np.r_[0, 0, 20, 0], Y, "of feature 2 are"),
        (X / 1000, Y, "feature 0"),
        (X / np.r_[1, 1000, 1, 1], Y, "of feature 1 are"),
        (X, Y + 1000, "of y are"),
    ],
)
def test_going_on_in_other_units_is_refused_by_name(table, y, named, tmp_path):
    MLPRegressor(max_iter=1).fit(X, Y).save(tmp_path / "model.pth")
    with pytest.raises(ValueError, match=named):
        MLPRegressor().load(tmp_path / "model.pth").fit(table, y)


@pytest.mark.parametrize(
    ("neurons", "column"),
    [("x", 170 + 60 * NOISE), ("x", np.exp(2 * NOISE)), ("sin(x)", 3 * NOISE)],
    ids=["heights", "incomes", "as given"],
)
def test_going_on_with_one_feature_in_a_larger_unit_is_refused(neurons, column):
    table, y = np.c_[np.arange(2000), column], np.sin(3 * NOISE)
    model = MLPRegressor(neurons, max_iter=1, warm_start=True).fit(table, y)
    with pytest.raises(ValueError, match="the values of feature 1 are far"):
        model.fit(table / [1, 1000], y)
    table[:, 0] = 2000 + table[:, 0] / 1000  # a later, shorter stretch of time
    assert model.fit(table, y).n_iter_ == 2


def test_one_small_value_in_a_column_of_zeros_is_no_change_of_unit():
    table = np.c_[NOISE, np.where(np.arange(2000) % 30, 0, np.exp(2 * NOISE[::-1]))]
    model = MLPRegressor(max_iter=1, warm_start=True, valid_size=0).fit(table, NOISE)
    rows = np.r_[np.flatnonzero(table[:, 1] == 0)[:50], np.flatnonzero(table[:, 1])[table[::30, 1].argmin()]]
    assert model.fit(table[rows], NOISE[rows]).n_iter_ == 2


def test_going_on_with_targets_in_a_larger_unit_is_refused():
    table = np.random.default_rng(0).normal(size=(200, 2))
    model = MLPRegressor(max_iter=1, warm_start=True).fit(table, table[:, 0])
    with pytest.raises(ValueError, match="the values of y are far"):
        model.fit(table, table[:, 0] / 1000)


def test_a_column_that_starts_to_vary_is_learned():
    model = MLPRegressor(max_iter=15, warm_start=True).fit(X * [0, 1, 1, 1], X[:, 1])
    assert model.fit(X, X[:, 1] + X[:, 0]).score(X, X[:, 1] + X[:, 0]) > 0.95
