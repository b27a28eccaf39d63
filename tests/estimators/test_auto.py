"""`neurons="auto"`: its folds, its choices, and what it gains."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import r2_score

from tests.estimators.tables import classification, regression
from tnlearn import MLPClassifier, MLPRegressor
from tnlearn.estimators.training import distributed, loop
from tnlearn.estimators.training.loop import Plateaus

X, Y = regression()
SMALL = {"layers_list": [8], "max_iter": 2}


@pytest.fixture
def jobs(monkeypatch):
    """The job of each fit from now on."""
    found, run = [], distributed.run
    monkeypatch.setattr(distributed, "run", lambda job, devices: found.append(job) or run(job, devices))
    return found


def held_out(job):
    """For each member, the scaled rows that it validates on."""
    return [{tuple(row) for row in job.train.x[fold].tolist()} for fold in job.folds]


def test_it_learns_waves_and_steps_that_plain_x_misses():
    X = np.random.default_rng(0).normal(size=(800, 4))
    y = X[:, 0] + np.sin(4 * X[:, 1]) + (X[:, 2] > 0.33)
    auto, plain = (
        MLPRegressor(neurons, layers_list=[32], max_iter=15).fit(X[:400], y[:400]).score(X[400:], y[400:])
        for neurons in ("auto", "x")
    )
    assert auto > 0.9 and auto > plain + 0.1


def test_each_row_is_held_out_once_and_scored_by_members_that_never_saw_it(jobs):
    model = MLPRegressor("auto", stabilize=False, **SMALL).fit(X, Y)
    (job,) = jobs
    assert sorted(np.concatenate(job.folds[:5])) == list(range(len(X)))
    inputs = model.scaling_(X).float()
    for rows, member, network in zip(held_out(job), model.neurons_, model.network_.members, strict=True):
        own = [tuple(row) in rows for row in inputs.tolist()]
        predicted = network(inputs[own]).detach()[:, 0] * Y.std() + Y.mean()
        assert member.score == pytest.approx(r2_score(Y[own], predicted), abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"loss_function": "quantile", "quantile": [0.2, 0.8]}])
def test_the_validation_score_owes_nothing_to_a_trend_that_saw_the_folds(options):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1100, 60))
    y = X @ rng.normal(size=60) / 60**0.5 + rng.normal(size=1100)
    model = MLPRegressor("auto", **SMALL, **options).fit(X[:100], y[:100])
    assert model.best_validation_score_ == pytest.approx(model.score(X[100:], y[100:]), abs=0.2)


def test_a_member_does_not_train_on_its_fold(jobs):
    MLPRegressor("auto", **SMALL).fit(X, Y)
    job = jobs[0]._replace(settings=replace(jobs[0].settings, epochs=1))
    spoilt = job.train.y.clone()
    spoilt[job.folds[0]] += 5
    before, after = (
        list(distributed.run(own, [torch.device("cpu")]))[-1].best
        for own in (job, job._replace(train=job.train._replace(y=spoilt)))
    )
    assert torch.equal(before[0], after[0]) and not torch.allclose(before[1], after[1])


def test_a_continued_fit_holds_out_the_same_rows_from_the_same_members(jobs):
    model = MLPRegressor("auto", warm_start=True, **SMALL).fit(X[:300], Y[:300])
    pickle.loads(pickle.dumps(model)).fit(X[::-1], Y[::-1])
    first, second = map(held_out, jobs)
    old = set().union(*first)
    assert [rows & old for rows in second] == first and len(set().union(*second)) == len(X)


def test_rows_that_every_member_trained_on_never_validate(jobs):
    model = MLPRegressor("auto", warm_start=True, valid_size=0, **SMALL).fit(X[:300], Y[:300])
    model.set_params(valid_size=0.2).fit(X, Y)
    assert not jobs[0].folds and sum(map(len, jobs[1].folds[:5])) == 100


def test_equal_rows_are_spread_over_the_folds(jobs):
    corners = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (25, 1))
    MLPClassifier("auto", **SMALL).fit(corners, corners.sum(1) % 2)
    assert [len(rows) for rows in held_out(jobs[0])] == [4] * 10


@pytest.mark.parametrize("sizes", [(3, 2), (5, 5, 10), (385, 10, 5)], ids=str)
def test_every_fold_has_its_share_of_each_class(sizes, jobs):
    y = np.repeat(range(len(sizes)), sizes)
    model = MLPClassifier("auto", **SMALL).fit(X[: len(y)], y)
    labels = jobs[0].train.y.flatten().long()
    counts = np.array([np.bincount(labels[fold], minlength=len(sizes)) for fold in jobs[0].folds])
    assert (np.abs(counts - np.divide(sizes, 5)) < 1).all() and counts.sum(1).min() == len(y) // 5
    assert model.best_validation_score_ is not None


@pytest.mark.parametrize("share", [0.05, 0.5])
def test_each_member_holds_out_the_share_that_is_asked_for(share, jobs):
    MLPRegressor("auto", valid_size=share, **SMALL).fit(X, Y)
    assert [len(fold) for fold in jobs[0].folds] == pytest.approx([share * len(X)] * 10, abs=1)


def test_rows_of_your_own_replace_the_folds(jobs):
    model = MLPRegressor("auto", **SMALL).fit(X[:300], Y[:300], X_val=X[300:], y_val=Y[300:])
    assert not jobs[0].folds and len(jobs[0].train.x) == 300
    assert model.best_validation_score_ == pytest.approx(model.score(X[300:], Y[300:]))
    assert len({member.weight for member in model.neurons_[:5]}) == 1


def test_an_indicator_has_no_curves():
    X, y = classification()
    X[:, 1] = X[:, 1] > np.median(X[:, 1])
    layer = MLPClassifier("auto", **SMALL).fit(X, y).network_.members[0].layers[0]
    used = layer.weight.unflatten(1, (-1, X.shape[1])).any(0)
    assert used[0].all() and used[:, 0].all() and not used[1:, 1].any()


def test_a_parameter_that_is_set_is_kept(jobs):
    own = {"optimizer_name": "sgd", "batch_size": 50, "scheduler": "cosine", "activation_funcs": "tanh"}
    MLPRegressor("auto", max_iter=1).fit(X, Y)
    MLPRegressor("auto", **SMALL, **own).fit(X, Y)
    chosen, given = jobs
    assert chosen.architecture.activations[0] == "silu" and chosen.settings.rates == "plateaus"
    assert given.architecture.sizes[1:-1] == (8,) and given.architecture.activations == ("tanh",)
    assert (given.batch_size, given.settings.rates, given.optimizer.rule.adaptive) == (50, "cosine", 0)


def test_it_stops_soon_on_noise(monkeypatch):
    monkeypatch.setattr(loop, "_LEAST_STEPS", 15)
    noise = np.random.default_rng(1).normal(size=len(X))
    model = MLPRegressor("auto", layers_list=[8], batch_size=64).fit(X, noise)
    assert model.n_iter_ < 25 and model.best_validation_score_ < 0.05


def test_a_plateau_grows_with_the_epochs_so_far():
    plateaus, counts = Plateaus(steps=50), []
    for epoch in range(1, 64):
        plateaus.update(epoch, 1 / min(epoch, 40))
        counts.append(plateaus.count)
    assert (counts.index(1) + 1, counts.index(2) + 1) == (50, 63)


def test_a_trend_goes_on():
    x = np.linspace(0, 1, 200)[:, None]
    model = MLPRegressor("auto", max_iter=5).fit(x, 2 * x[:, 0] + 1)
    np.testing.assert_allclose(model.predict([[1.2], [2]]), [3.4, 5], rtol=0.02)
