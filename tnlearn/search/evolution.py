"""Genetic programming on arrays: a candidate is a row of term numbers, and a generation is varied at once."""

import numpy as np

from tnlearn.compiler.bytecode import Floats, Integers, Operation
from tnlearn.compiler.ir import Node
from tnlearn.search.data import Data
from tnlearn.search.library import Library, row_keys
from tnlearn.search.scoring import NODE_COST, Scorer, criterion
from tnlearn.search.trees import Nursery

_CONSTANTS = (-3, -2, -1, -0.5, 0.1, 0.25, 0.5, 1, 1.5, 2, 3, 5)
_MUTATIONS = {"borrow": 0.4, "drop": 0.1, "wrap": 0.2, "replace": 0.15, "alter": 0.1, "hoist": 0.05}
_ELITE = 0.01  # the share of a generation that passes on unchanged


class Evolution:
    """A population of `size` candidates, each of up to `width` terms, and their fitness on `data`.

    Attributes:
        fitness: lower is better.
        seen: every distinct candidate so far.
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
        self.seen: set[bytes] = set()
        self.grafts = self.nursery.random(1024, 2)
        self.founders = self.library.number(self.nursery.random(max(2 * size, 64), 6))
        terms = rng.choice(self.founders, (size, width))
        self._score(np.where(np.arange(width) <= rng.integers(width, size=(size, 1)), terms, 0))

    def step(self, tournament: int, crossover_share: float) -> None:
        """Replace the population by its offspring."""
        rng, (size, width) = self.rng, self.population.shape
        elite = min(size - 1, 1 + int(_ELITE * size))
        children = self._select(size - elite, tournament)
        # Terms are in rising order, so the place that varies holds a term, or is the one empty place before them.
        choices = np.minimum(np.count_nonzero(children, axis=1) + 1, width)
        places = np.arange(len(children)), width - 1 - rng.integers(choices)
        terms, crossed = children[places], rng.random(len(children)) < crossover_share
        terms[crossed] = self._cross(terms[crossed], self._select(int(crossed.sum()), tournament))
        terms[~crossed] = self._mutate(terms[~crossed])
        children[places] = terms
        self._score(np.concatenate([self.population[:elite], children]))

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

    def _cross(self, terms: Integers, mates: Integers) -> Integers:
        """Half take a whole term of their mate, and half a subtree of it."""
        filled = np.maximum(np.count_nonzero(mates, axis=1), 1)
        given = mates[np.arange(len(mates)), mates.shape[1] - 1 - self.rng.integers(filled)]
        deep, trees = self.rng.random(len(terms)) < 0.5, self.library.trees
        grafts = self.nursery.subtrees(trees[given[deep]])
        given[deep] = self.library.number(self.nursery.replace(trees[terms[deep]], grafts))
        return given

    def _mutate(self, terms: Integers) -> Integers:
        rng, nursery = self.rng, self.nursery
        order = rng.permutation(len(terms))
        ends = np.cumsum(rng.multinomial(len(terms), list(_MUTATIONS.values())))
        borrow, drop, *varied = np.split(order, ends[:-1])
        wrap, replace, alter, hoist = (self.library.trees[terms[part]] for part in varied)
        grafts = self.grafts[rng.integers(len(self.grafts), size=len(replace))]
        trees = [nursery.wrap(wrap), nursery.replace(replace, grafts), nursery.alter(alter), nursery.subtrees(hoist)]
        terms[np.concatenate(varied)] = self.library.number(np.concatenate(trees))
        terms[borrow], terms[drop] = rng.choice(self.founders, len(borrow)), 0
        return terms

    def _score(self, population: Integers) -> None:
        population.sort(axis=1)
        population[:, :-1][population[:, :-1] == population[:, 1:]] = 0
        population.sort(axis=1)
        self.seen.update(row_keys(population))
        unexplained = self.scorer.unexplained(population)
        costs = np.count_nonzero(population, axis=1) + NODE_COST * self.library.sizes[population].sum(1)
        fitness = criterion(unexplained, costs, self.rows)
        order = np.argsort(fitness)
        self.population, self.fitness, self.unexplained = population[order], fitness[order], unexplained[order]


def _constants(inputs: Floats) -> Floats:
    """Round numbers; and, for data far from unit size, some that bring it there."""
    spread = float(inputs[-8]) - float(inputs[8])
    if 0.5 < spread < 20 or not 1e-100 < spread < 1e100:
        return np.array(_CONSTANTS, dtype=np.float64)
    fitting = (1 / spread, 4 / spread, -4 / spread, 12 / spread, spread / 4, inputs[len(inputs) // 2])
    return np.array([*_CONSTANTS, *(float(f"{value:.3g}") for value in fitting)])
