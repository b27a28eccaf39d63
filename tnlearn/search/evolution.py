"""Genetic programming on arrays: a candidate is a rising row of term numbers, and a generation varies at once."""

import numpy as np

from tnlearn.compiler.bytecode import Floats, Integers, Operation
from tnlearn.compiler.ir import Node
from tnlearn.search.data import Data
from tnlearn.search.library import Library
from tnlearn.search.scoring import NODE_COST, Scorer, criterion
from tnlearn.search.trees import Nursery

_CONSTANTS = (-3, -2, -1, -0.5, 0.1, 0.25, 0.5, 1, 1.5, 2, 3, 5)
_MUTATIONS = {"replace": 0.12, "wrap": 0.15, "alter": 0.08, "hoist": 0.05, "borrow": 0.45, "drop": 0.15}
_RETRIES = 3  # further mutations for a child that repeats an earlier candidate
_ELITE = 0.01  # the share of a generation that passes on unchanged


class Evolution:
    """A population of `size` candidates, each of up to `width` terms, and their fitness on `data`.

    Attributes:
        fitness: lower is better.
        seen: a hash of every distinct candidate so far.
    """

    def __init__(
        self,
        data: Data,
        operations: tuple[Operation, ...],
        size: int,
        width: int,
        x_share: float,
        rng: np.random.Generator,
    ) -> None:
        self.rng, self.rows = rng, len(data)
        inputs = np.sort(rng.choice(data.tensors()[0].cpu().numpy().ravel(), 256))
        self.nursery = Nursery(operations, _constants(inputs), x_share, rng)
        self.library = Library(self.nursery, inputs[[5, 64, 128, 192, 250]])
        self.scorer = Scorer(data, self.library.programs)
        self.seen = {0}  # the candidate with no terms
        self.hashing = rng.integers(2**63, size=width) | 1
        self.grafts = self.nursery.random(1024, 2)
        self.library.number(self.nursery.random(max(size, 256), 7))
        filled = np.arange(width) <= rng.integers(width, size=(size, 1))
        self._score(self._novel(self._borrow(size * width).reshape(size, width) * filled))

    def step(self, tournament: int, crossover_share: float) -> None:
        """Replace the population by its offspring."""
        size = len(self.population)
        elite = min(size - 1, 1 + int(_ELITE * size))
        children = self._select(size - elite, tournament)
        places = self._places(children)
        children[places] = self._vary(children[places], tournament, crossover_share)
        self._score(np.concatenate([self.population[:elite], self._novel(children)]))

    def leaders(self, count: int) -> list[list[Node]]:
        """The terms of the fittest `count` distinct candidates."""
        rows = dict.fromkeys(map(tuple, self.population[: 64 * count].tolist()))
        return [self.decode([term for term in row if term]) for row in list(rows)[:count]]

    def decode(self, terms: list[int]) -> list[Node]:
        programs = self.library.programs(np.array(terms, dtype=np.int64))
        return [programs.decode(index) for index in range(len(terms))]

    def _select(self, count: int, tournament: int) -> Integers:
        """The winners of `count` tournaments. The population is in order, so the lowest index wins."""
        # The least of k uniform draws has the distribution 1 - (1 - u)**k, which one draw inverts.
        ranks = (1 - self.rng.random(count) ** (1 / tournament)) * len(self.population)
        return self.population[np.minimum(ranks.astype(np.int64), len(self.population) - 1)]

    def _places(self, candidates: Integers, empty: int = 1) -> tuple[Integers, Integers]:
        """For each candidate, the place of one of its terms, or one of `empty` free places."""
        width = candidates.shape[1]
        choices = np.clip(np.count_nonzero(candidates, axis=1) + empty, 1, width)
        return np.arange(len(candidates)), width - 1 - (self.rng.random(len(choices)) * choices).astype(
            np.int64
        )

    def _borrow(self, count: int) -> Integers:
        """Terms from the library, the short ones most often."""
        by_size = np.argsort(self.library.sizes.astype(np.int8), kind="stable")
        ranks = 1 + (self.rng.random(count) ** 3 * (len(by_size) - 1)).astype(np.int64)
        return by_size[np.minimum(ranks, len(by_size) - 1)]

    def _novel(self, children: Integers) -> Integers:
        """`children`, with the repeats mutated again: selection soon fills a population with copies."""
        waiting = np.arange(len(children))
        for attempt in range(1 + _RETRIES):
            rows = children[waiting]
            if attempt:
                rows[self._places(rows)] = self._borrow(len(rows))
            rows.sort(axis=1)
            rows[:, :-1][rows[:, :-1] == rows[:, 1:]] = 0
            children[waiting] = rows = np.sort(rows, axis=1)
            hashes, first = np.unique(rows @ self.hashing, return_index=True)
            new = ~np.fromiter(map(self.seen.__contains__, hashes.tolist()), bool, len(hashes))
            self.seen.update(hashes[new].tolist())
            waiting = np.delete(waiting, first[new])
        return children

    def _vary(self, terms: Integers, tournament: int, crossover_share: float) -> Integers:
        """Cross or mutate each term. Half of the crosses take a whole term of a mate, and half a subtree."""
        rng, nursery, trees = self.rng, self.nursery, self.library.trees
        shares = np.r_[[crossover_share / 2] * 2, (1 - crossover_share) * np.array(list(_MUTATIONS.values()))]
        # The children are in no order, so each kind of variation can take a run of them.
        ends = np.cumsum(rng.multinomial(len(terms), shares))
        whole, crossed, replace, wrap, alter, hoist, borrow, drop = np.split(terms, ends[:-1])
        mates = self._select(ends[1], tournament)
        given = mates[self._places(mates, empty=0)]
        grafts = [nursery.subtrees(trees[given[len(whole) :]]), rng.choice(self.grafts, len(replace))]
        grown = [
            nursery.replace(trees[np.r_[crossed, replace]], np.concatenate(grafts)),
            nursery.wrap(trees[wrap]),
            nursery.alter(trees[alter]),
            nursery.subtrees(trees[hoist]),
        ]
        numbers = self.library.number(np.concatenate(grown))
        return np.concatenate([given[: len(whole)], numbers, self._borrow(len(borrow)), np.zeros_like(drop)])

    def _score(self, population: Integers) -> None:
        unexplained = self.scorer.unexplained(population)
        costs = np.count_nonzero(population, axis=1) + NODE_COST * self.library.sizes[population].sum(1)
        fitness = criterion(unexplained, costs, self.rows)
        order = np.argsort(fitness)
        self.population, self.fitness, self.unexplained = (
            population[order],
            fitness[order],
            unexplained[order],
        )


def _constants(inputs: Floats) -> Floats:
    """Round numbers; and, for data far from unit size, some that bring it there."""
    spread = float(inputs[-8]) - float(inputs[8])
    if 0.5 < spread < 20 or not 1e-100 < spread < 1e100:
        return np.array(_CONSTANTS, dtype=np.float64)
    fitting = (1 / spread, 4 / spread, -4 / spread, 12 / spread, spread / 4, inputs[len(inputs) // 2])
    return np.array([*_CONSTANTS, *(float(f"{value:.3g}") for value in fitting)])
