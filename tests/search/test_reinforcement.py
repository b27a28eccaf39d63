"""RLRegressor: its rewards are those of ridge regression, its gradient is REINFORCE's, and it learns."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from tests.support import DEVICE
from tnlearn import RLRegressor
from tnlearn.compiler.reading.parser import parse
from tnlearn.search.engine.data import Data
from tnlearn.search.engine.finalists import Finalists
from tnlearn.search.reinforcement import policy
from tnlearn.search.reinforcement.arrays import Arrays
from tnlearn.search.reinforcement.holdout import Holdout

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def example(seed, reach=4):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-reach, reach, (350, 3))
    return X, (2 * X**2 + 3 * X + 0.5 * np.sin(X)).sum(1) + 0.1 * rng.normal(size=350)


@pytest.mark.parametrize("seed", range(5))
def test_it_returns_exactly_the_planted_terms(seed):
    found = RLRegressor(max_terms=4, max_episodes=150, random_state=seed, verbose=False).fit(*example(seed))
    assert found.formula_.terms == ("x**2", "x", "sin(x)")
    assert found.formula_.coefficients == pytest.approx((2, 3, 0.5), abs=0.02)
    assert found.best_expr == found.neuron == found.get_neuron()
    assert 0.9999 < found.best_score <= found.history_[-1]["r2"] + 1e-12


def test_the_basis_follows_the_mode():
    X = example(0)[0]
    y = (np.exp(X) + 5 * np.log(np.abs(X) + 1e-8)).sum(1)
    assert RLRegressor("all", verbose=False).fit(X, y).formula_.terms == ("exp(x)", "log(abs(x) + 1e-8)")
    assert RLRegressor("polynomial", 9, 2, verbose=False).fit(X, y).formula_.terms == ("x**2", "x")
    assert RLRegressor("all", verbose=False).fit(1e3 * X, X.sum(1)).formula_.terms == ("x",)  # exp overflows
    with pytest.raises(ValueError, match="polynomial, trigonometric, all"):
        RLRegressor("trig").fit(X, y)


def test_rewards_and_coefficients_are_those_of_ridge():
    X, y = example(0)
    columns = np.column_stack([(X**2).sum(1), X.sum(1), np.sin(X).sum(1)])
    data = Data.of(X, y, torch.device(DEVICE))
    held = np.arange(350) % 5 == 0
    split = [data.take(np.flatnonzero(rows)) for rows in (~held, held)]
    finalists = Finalists(map(parse, ["x**2", "x", "sin(x)"]), data, split)
    holdout = Holdout(finalists.factor, 3, 30.0)
    expected = [
        Ridge(30).fit(columns[~held][:, part], y[~held]).score(columns[held][:, part], y[held])
        for part in ([0], [2, 1], [1, 0, 2])
    ]
    subsets = holdout.arrays(np.array([[1, 0, 0], [3, 2, 0], [2, 1, 3]]).T)
    np.testing.assert_allclose(holdout.r2(subsets).tolist(), expected, rtol=1e-10)

    formula, ridge = finalists.formula((0, 1, 2), 30.0), Ridge(30).fit(columns, y)
    np.testing.assert_allclose(
        [*formula.coefficients, formula.intercept], [*ridge.coef_, ridge.intercept_], atol=2e-3
    )


def test_the_gradient_is_that_of_autograd():
    rng = np.random.default_rng(0)
    agent = policy.Policy(6, 5, 1e-3, 0.9, rng, Arrays(np, "cpu"))
    agent.optimizer.parameters += 0.3 * rng.normal(size=agent.ends[-1])
    rollouts = agent.sample(16, 4)
    advantages = agent.advantages(rollouts, rng.random(16))

    w1, w2, b2, w3, b3 = weights = [torch.tensor(part, requires_grad=True) for part in agent.weights]
    loss = 0
    for rollout, actions in enumerate(rollouts.actions.T):
        picked = []
        for step, action in enumerate(actions):
            options = [a for a in range(step == 0, 7) if a not in picked]
            logs = (torch.tanh(torch.tanh(w1[[0, *picked]].sum(0)) @ w2 + b2) @ w3 + b3)[options].log_softmax(
                0
            )
            loss -= (
                advantages[step, rollout] * logs[options.index(action)] - policy._ENTROPY * logs.exp() @ logs
            )
            if not action:
                break
            picked.append(action)
    expected = torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, weights)])
    np.testing.assert_allclose(agent.gradient(rollouts, advantages), expected, atol=1e-12)


def test_it_beats_random_sampling_on_a_large_basis():
    def errors(rate):
        for seed in range(8):
            X = np.random.default_rng(seed).uniform(-2, 2, (400, 3))
            y = (X**2 + 6 * np.sin(X) + np.log(np.abs(X) + 1e-8) + 0.1 * X**5).sum(1)
            agent = RLRegressor("all", 4, 40, 0, seed, lr_rl=rate, verbose=False).fit(X, y)
            yield 1 - agent.history_[-1]["r2"]

    # At a vanishing rate the policy stays uniform. Both score 3,200 of the 150,000 subsets.
    ratios = np.array(list(errors(1e-3))) / list(errors(1e-30))
    assert (ratios < 1).sum() >= 7 and np.median(ratios) < 0.5


@pytest.mark.parametrize("coefficients", ["shared", "per_feature"])
def test_the_loop_in_tensors_is_the_loop_in_numpy(monkeypatch, coefficients):
    def fit(arrays):
        monkeypatch.setattr(Arrays, "on", lambda _: arrays)
        return RLRegressor(max_episodes=10, verbose=False, coefficients=coefficients).fit(*example(0))

    ours, theirs = fit(Arrays(torch, DEVICE)), fit(Arrays(np, "cpu"))
    assert ours.neuron == theirs.neuron and ours.best_score == pytest.approx(theirs.best_score)
    assert ours.history_[-1] == pytest.approx(theirs.history_[-1])


def test_gamma_rate_and_width_matter():
    def reward(**options):
        return RLRegressor(max_terms=4, verbose=False, **options).fit(*example(0)).history_[-1]["mean_reward"]

    usual = reward()
    assert usual > max(reward(gamma=0.1), reward(lr_rl=1e-5), reward(hidden_dim=1)) + 1
