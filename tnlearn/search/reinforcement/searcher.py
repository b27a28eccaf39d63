"""`RLRegressor`: the search for a neuron by a policy-gradient agent."""

import math
from collections import defaultdict
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted

from tnlearn.compiler.backends.bytecode import Floats, Integers
from tnlearn.compiler.ir import Node, X
from tnlearn.compiler.reading.parser import rule
from tnlearn.inputs.arrays import from_torch
from tnlearn.inputs.parameters import count, number
from tnlearn.search.additive import AdditiveSearcher
from tnlearn.search.base import Found, History, Limits
from tnlearn.search.engine.curves import FeatureCurves
from tnlearn.search.engine.data import Data
from tnlearn.search.engine.finalists import Finalists
from tnlearn.search.engine.per_feature import fit_projections, pair_factor, ranked, with_x
from tnlearn.search.engine.terms import in_order, power
from tnlearn.search.reinforcement.holdout import Holdout
from tnlearn.search.reinforcement.policy import Policy

_MODES = {
    "polynomial": (),
    "trigonometric": ("sin(x)", "cos(x)"),
    "all": ("sin(x)", "cos(x)", "exp(x)", "log(abs(x) + 1e-8)"),
}

_LEADERS = 3  # subsets of each size that are pruned


class RLRegressor(AdditiveSearcher, kind="RLRegressor"):
    """An agent learns which few terms of a basis give `y = b + Σ_k Σ_j c_kj f_k(x_j)` the best validation R².

    Terms that do not pay for themselves are then pruned, and ridge regression on all rows gives b and the c_kj.

    Args:
        basis_mode: "polynomial" is x to x**max_power; "trigonometric" adds sin(x) and cos(x); and "all" also
            adds exp(x) and log(abs(x) + 1e-8).
        max_terms: the most terms in a formula.
        max_power: the highest power of x.
        alpha: the ridge penalty.
        random_state: the seed.
        max_episodes: updates of the policy. Each scores `batch_size` subsets.
        val_split: the share of the rows that give the reward.
        lr_rl: the policy's learning rate.
        gamma: the discount of the reward for each later choice. A low one favours short formulas.
        hidden_dim: the width of the policy's two hidden layers.
        verbose: whether to show a progress bar.
        batch_size: subsets in an episode.
        coefficients: "shared" by all features, "per_feature", or "auto" for the latter where it pays.
        task: "regression", "classification", or "auto", which takes text and categories for class labels.
        device: where terms are evaluated. None is CUDA if there is one, and otherwise the CPU.

    >>> X = np.random.default_rng(0).uniform(-4, 4, (500, 3))
    >>> y = (2 * X**2 + 3 * X + 0.5 * np.sin(X)).sum(1)
    >>> RLRegressor(max_terms=4, verbose=False).fit(X, y).formula_.terms
    ('x**2', 'x', 'sin(x)')
    """

    _limits: ClassVar[Limits] = {
        **dict.fromkeys(("max_terms", "max_episodes", "hidden_dim"), count),
        "max_power": partial(count, most=100),
        "alpha": number,
        "val_split": partial(number, positive=True, below=1),
        "lr_rl": partial(number, positive=True),
        "gamma": partial(number, most=1),
        "batch_size": partial(count, least=2),
    }

    def __init__(
        self,
        basis_mode: str = "trigonometric",
        max_terms: int = 3,
        max_power: int = 5,
        alpha: float = 0.1,
        random_state: Any = 42,
        max_episodes: int = 100,
        val_split: float = 0.2,
        lr_rl: float = 1e-3,
        gamma: float = 0.99,
        hidden_dim: int = 64,
        verbose: bool = True,
        *,
        batch_size: int = 32,
        coefficients: str = "auto",
        task: str = "auto",
        device: str | torch.device | None = None,
    ) -> None:
        self.basis_mode = basis_mode
        self.max_terms = max_terms
        self.max_power = max_power
        self.alpha = alpha
        self.random_state = random_state
        self.max_episodes = max_episodes
        self.val_split = val_split
        self.lr_rl = lr_rl
        self.gamma = gamma
        self.hidden_dim = hidden_dim
        self.verbose = verbose
        self.batch_size = batch_size
        self.coefficients = coefficients
        self.task = task
        self.device = device

    @property
    def best_expr(self) -> str:
        """The same as `neuron`."""
        return self.neuron

    @property
    def best_score(self) -> float:
        """The validation R² of the terms of `neuron`."""
        check_is_fitted(self)
        return self.best_score_

    def _basis(self) -> list[Node]:
        mode = str(self.basis_mode).strip().lower()
        if mode not in _MODES:
            raise ValueError(f"unknown basis_mode {self.basis_mode!r}; choose from {', '.join(_MODES)}")
        return [*map(power, range(1, self.max_power + 1)), *map(rule, _MODES[mode])]

    def _split(self, data: Data, rng: np.random.Generator) -> list[Data]:
        """The rows that are fitted, and those that give the reward."""
        held = min(math.ceil(self.val_split * len(data)), len(data) - 1)
        rows = rng.permutation(len(data))
        return [data.take(rows[held:]), data.take(rows[:held])]

    def _search_shared(self, data: Data, rng: np.random.Generator) -> Found:
        finalists = Finalists(self._basis(), data, self._split(data, rng))
        holdout = Holdout(finalists.factor, len(finalists.terms), self.alpha)
        leaders, history = self._train(holdout, rng)
        for subset in leaders:
            finalists.explore(len(subset), among=subset)
        finalists.prefer_x_to_noise()
        formulas = finalists.ranked(self.alpha)
        score = holdout.r2_of([finalists.terms.index(term) for term in formulas[0].nodes])
        return Found(formulas, history, {"best_score_": score})

    def _search_per_feature(self, data: Data, curves: FeatureCurves, rng: np.random.Generator) -> Found:
        basis = in_order(self._basis())
        pairs = [(term, j) for term in basis for j in curves.features.tolist()]
        factor = pair_factor(pairs, curves.data, self._split(curves.data, rng))
        leaders, history = self._train(Holdout(factor, len(basis), self.alpha), rng)
        subsets = with_x(([basis[term] for term in subset] for subset in leaders), self.max_terms)
        formulas = ranked(fit_projections(subsets, data, curves, rng, self.alpha), data, curves)
        # The reward saw only the features that bend most. The score is that of the winner's own weights.
        factor = pair_factor(formulas[0].pairs or [(X, 0)], data, self._split(data, rng))
        return Found(formulas, history, {"best_score_": Holdout(factor, 1, self.alpha).r2_of([0])})

    def _train(self, holdout: Holdout, rng: np.random.Generator) -> tuple[list[list[int]], History]:
        """The best subsets that the agent meets, and the figures of each episode."""
        policy = Policy(holdout.terms, self.hidden_dim, self.lr_rl, self.gamma, rng, holdout.arrays)
        xp, best, tried, scores = holdout.arrays.xp, -np.inf, [], []
        with History("episode", self.max_episodes, self.verbose) as history:
            for _ in range(self.max_episodes):
                rollouts = policy.sample(self.batch_size, min(self.max_terms, holdout.terms))
                r2 = holdout.r2(rollouts.actions)
                # On this scale, the step from 0.99 to 0.999 is worth as much as that from 0.9 to 0.99.
                rewards = -xp.log((1 - r2).clip(1e-12, 1))
                policy.learn(rollouts, rewards)
                tried.append(rollouts.actions.T)
                scores.append(r2)
                best = max(best, float(r2.max()))
                history.add(best, mean_reward=float(rewards.mean()))
        return _leaders(*(from_torch(xp.concatenate(parts)) for parts in (tried, scores))), history


def _leaders(tried: Integers, scores: Floats) -> list[list[int]]:
    """The few distinct subsets of each size that scored best."""
    distinct = dict.fromkeys(map(tuple, np.sort(tried[np.argsort(-scores, kind="stable")], 1).tolist()))
    by_size = defaultdict(list)
    for actions in distinct:
        subset = [action - 1 for action in actions if action]
        by_size[len(subset)].append(subset)
    return [subset for size in sorted(by_size) for subset in by_size[size][:_LEADERS]]
