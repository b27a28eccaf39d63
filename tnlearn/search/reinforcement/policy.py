"""A policy that picks terms one at a time, trained by REINFORCE.

Its gradient is written out: at this size, autograd's overhead would be most of a search.
"""

from typing import Any, NamedTuple

import numpy as np

from tnlearn.search.engine.adam import Adam
from tnlearn.search.reinforcement.arrays import Arrays

_ENTROPY = 0.02  # the reward for keeping its options open


class Rollouts(NamedTuple):
    """A batch of episodes. Each field starts with the axes (step, rollout). Action 0 stops, and i picks term i."""

    actions: Any
    running: Any  # whether the rollout had not stopped before this step
    states: Any  # 1, then a flag for each term that was picked before this step
    first: Any  # the hidden layers
    second: Any
    chances: Any


class Policy:
    """A network with two hidden layers, from the terms picked so far to the chance of each action."""

    def __init__(
        self, terms: int, hidden: int, rate: float, gamma: float, rng: np.random.Generator, arrays: Arrays
    ) -> None:
        self.arrays = arrays
        self.gamma, self.rng, self.actions = gamma, rng, terms + 1
        actions = self.actions
        self.shapes = [(actions, hidden), (hidden, hidden), (hidden,), (hidden, actions), (actions,)]
        self.ends = np.cumsum([np.prod(shape) for shape in self.shapes]).tolist()
        self.optimizer = Adam(arrays(np.zeros(self.ends[-1])), rate)
        self.weights = self._views(self.optimizer.parameters)
        # The last layer starts at zero, so that the first episodes sample evenly.
        self.weights[0][:] = arrays(rng.normal(size=self.shapes[0]) * np.r_[1, [0.5] * terms][:, None])
        self.weights[1][:] = arrays(rng.normal(size=self.shapes[1]) * (2 / hidden) ** 0.5)

    def _views(self, flat: Any) -> list[Any]:
        return [flat[a:b].reshape(shape) for a, b, shape in zip([0, *self.ends], self.ends, self.shapes)]

    def sample(self, count: int, steps: int) -> Rollouts:
        """`count` rollouts, each of which picks from one to `steps` different terms."""
        (w1, w2, b2, w3, b3), arrays, xp = self.weights, self.arrays, self.arrays.xp
        widths = (self.actions, len(b2), len(b2), self.actions)
        states, first, second, chances = (arrays.zeros(steps, count, width) for width in widths)
        rows, actions = arrays(np.arange(count)), arrays(np.zeros((steps, count), dtype=np.int64))
        states[..., 0], running = 1, actions == 0
        for step, draws in enumerate(arrays(self.rng.random((steps, count, 1)))):
            state = states[step, : count if step else 1]  # all start alike
            first[step] = hidden = xp.tanh(state @ w1)
            second[step] = hidden = xp.tanh(hidden @ w2 + b2)
            closed = state > 0
            closed[:, 0] = step == 0
            logits = xp.where(closed, -np.inf, hidden @ w3 + b3)
            odds = xp.exp(logits - xp.amax(logits, 1)[:, None])
            totals = odds.cumsum(1)
            chances[step] = odds / totals[:, -1:]
            actions[step] = (totals <= draws * totals[:, -1:]).sum(1) * running[step]
            states[step + 1 :, rows, actions[step]], running[step + 1 :] = 1, actions[step] > 0
        return Rollouts(actions, running, states, first, second, chances)

    def advantages(self, rollouts: Rollouts, rewards: Any) -> Any:
        """Each step's discounted return, less the mean at that step. The reward comes at a rollout's end."""
        running = rollouts.states[..., 0] * rollouts.running
        returns = rewards * self.gamma ** (running.sum(0) - running.cumsum(0)) * running
        baselines = returns.sum(1) / self.arrays.xp.where(running.any(1), running.sum(1), 1)
        advantages = (returns - baselines[:, None]) * running
        return advantages / (((advantages * advantages).sum() / running.sum()) ** 0.5 + 1e-8)

    def gradient(self, rollouts: Rollouts, advantages: Any) -> Any:
        """Of `-Σ (advantage * log chance(action) + _ENTROPY * entropy)` over the steps that were taken."""
        actions, _, states, first, second, chances = (field[rollouts.running] for field in rollouts)
        xp, advantages = self.arrays.xp, advantages[rollouts.running]
        logs = xp.log(chances + 1e-300)
        d_logits = chances * (advantages[:, None] + _ENTROPY * (logs - (chances * logs).sum(1)[:, None]))
        d_logits[xp.arange(len(actions), device=self.arrays.device), actions] -= advantages
        d_second = (d_logits @ self.weights[3].T) * (1 - second * second)
        d_first = (d_second @ self.weights[1].T) * (1 - first * first)
        parts = states.T @ d_first, first.T @ d_second, d_second.sum(0), second.T @ d_logits, d_logits.sum(0)
        return xp.concatenate([part.ravel() for part in parts])

    def learn(self, rollouts: Rollouts, rewards: Any) -> None:
        self.optimizer.descend(self.gradient(rollouts, self.advantages(rollouts, rewards)))
