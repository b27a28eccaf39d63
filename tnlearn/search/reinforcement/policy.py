"""A policy that picks terms one at a time, trained by REINFORCE.

It is written in NumPy: at this size, autograd's overhead would be most of a search.
"""

from typing import NamedTuple

import numpy as np

from tnlearn.compiler.backends.bytecode import Floats, Integers
from tnlearn.search.engine.adam import Adam

_ENTROPY = 0.02  # the reward for keeping its options open


class Rollouts(NamedTuple):
    """A batch of episodes. Each field starts with the axes (step, rollout). Action 0 stops, and i picks term i."""

    actions: Integers
    running: np.ndarray  # whether the rollout had not stopped before this step
    states: Floats  # 1, then a flag for each term that was picked before this step
    first: Floats  # the hidden layers
    second: Floats
    chances: Floats


class Policy:
    """A network with two hidden layers, from the terms picked so far to the chance of each action."""

    def __init__(self, terms: int, hidden: int, rate: float, gamma: float, rng: np.random.Generator) -> None:
        self.gamma, self.rng, self.actions = gamma, rng, terms + 1
        self.shapes = [
            (self.actions, hidden),
            (hidden, hidden),
            (hidden,),
            (hidden, self.actions),
            (self.actions,),
        ]
        self.ends = np.cumsum([np.prod(shape) for shape in self.shapes]).tolist()
        self.optimizer = Adam(np.zeros(self.ends[-1]), rate)
        self.weights = self.views(self.optimizer.parameters)
        # The last layer starts at zero, so that the first episodes sample evenly.
        self.weights[0][:] = rng.normal(size=self.shapes[0]) * np.r_[1, [0.5] * terms][:, None]
        self.weights[1][:] = rng.normal(size=self.shapes[1]) * (2 / hidden) ** 0.5

    def views(self, flat: Floats) -> list[Floats]:
        return [flat[a:b].reshape(shape) for a, b, shape in zip([0, *self.ends], self.ends, self.shapes)]

    def sample(self, count: int, steps: int) -> Rollouts:
        """`count` rollouts, each of which picks from one to `steps` different terms."""
        w1, w2, b2, w3, b3 = self.weights
        state, running, rows = np.zeros((count, self.actions)), np.ones(count, dtype=bool), np.arange(count)
        state[:, 0] = 1
        records = []
        for step in range(steps):
            first = np.tanh(state @ w1)
            second = np.tanh(first @ w2 + b2)
            closed = state > 0
            closed[:, 0] = step == 0
            logits = np.where(closed, -np.inf, second @ w3 + b3)
            chances = np.exp(logits - logits.max(1, keepdims=True))
            totals = chances.cumsum(1)
            actions = (totals > self.rng.random((count, 1)) * totals[:, -1:]).argmax(1) * running
            records.append((actions, running, state.copy(), first, second, chances / totals[:, -1:]))
            state[rows, actions], running = 1, actions > 0
        return Rollouts(*map(np.array, zip(*records)))

    def advantages(self, rollouts: Rollouts, rewards: Floats) -> Floats:
        """Each step's discounted return, less the mean at that step. The reward comes at a rollout's end."""
        running = rollouts.running
        later = np.maximum(running.sum(0) - 1 - np.arange(len(running))[:, None], 0)
        returns = rewards * self.gamma**later * running
        baselines = returns.sum(1, keepdims=True) / np.maximum(running.sum(1, keepdims=True), 1)
        advantages = (returns - baselines) * running
        return advantages / (np.sqrt(np.square(advantages).sum() / running.sum()) + 1e-8)

    def gradient(self, rollouts: Rollouts, advantages: Floats) -> Floats:
        """Of `-Σ (advantage * log chance(action) + _ENTROPY * entropy)` over the steps that were taken."""
        actions, _, states, first, second, chances = (field[rollouts.running] for field in rollouts)
        advantages, logs = advantages[rollouts.running], np.log(chances + 1e-300)
        d_logits = chances * (
            advantages[:, None] + _ENTROPY * (logs - (chances * logs).sum(1, keepdims=True))
        )
        d_logits[np.arange(len(actions)), actions] -= advantages
        d_second = (d_logits @ self.weights[3].T) * (1 - second * second)
        d_first = (d_second @ self.weights[1].T) * (1 - first * first)
        parts = states.T @ d_first, first.T @ d_second, d_second.sum(0), second.T @ d_logits, d_logits.sum(0)
        return np.concatenate(parts, axis=None)

    def learn(self, rollouts: Rollouts, rewards: Floats) -> None:
        self.optimizer.descend(self.gradient(rollouts, self.advantages(rollouts, rewards)))
