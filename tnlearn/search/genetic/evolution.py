"""Genetic programming on arrays: a candidate is a rising column of term numbers, and all vary at once."""

import numpy as np

from tnlearn.compiler.backends.bytecode import Floats, Integers, Operation
from tnlearn.compiler.ir import Node
from tnlearn.search.engine.design import Design
from tnlearn.search.engine.least_squares import criterion, rounded
from tnlearn.search.engine.scoring import Scorer
from tnlearn.search.engine.terms import NODE_COST
from tnlearn.search.genetic.library import TermLibrary
from tnlearn.search.genetic.numbering import Numbering
from tnlearn.search.genetic.trees import TreeMaker

_CONSTANTS = (-3, -2, -1, -0.5, 0.1, 0.25, 0.5, 1, 1.5, 2, 3, 5)
_MUTATIONS = {"replace": 0.12, "wrap": 0.15, "alter": 0.08, "hoist": 0.05, "borrow": 0.45, "drop": 0.15}
_RETRIES = 4  # further mutations for a child that repeats an earlier candidate
_ELITE = 0.01  # the share of a generation that passes on unchanged


class Evolution:
    """A population of `size` candidates, each of up to `width` terms, and their fitness in `design`.

    Attributes:
        population: (width, size), the fittest first. 0 is an empty place.
        fitness: lower is better.
        seen: every distinct candidate so far.
    """

    def __init__(
        self,
        design: Design,
        operations: tuple[Operation, ...],
        size: int,
        width: int,
        x_share: float,
        rng: np.random.Generator,
    ) -> None:
        self.rng, self.design = rng, design
        inputs = np.sort(rng.choice(design.x.cpu().numpy().ravel(), 256))
        self.maker = TreeMaker(operations, _constants(inputs), x_share, rng)
        self.library = TermLibrary(self.maker, inputs[[5, 64, 128, 192, 250]])
        self.scorer = Scorer(design, self.library.programs, short=not design.of_curves)
        self.seen = Numbering(width)
        self.seen(np.zeros((1, width), dtype=np.int32))  # the candidate with no terms
        self.grafts = self.maker.random(1024, 2)
        self.library.number(self.maker.random(max(size, 256), 7))
        first: Integers = np.zeros((width, size), dtype=np.int32)
        counts = rng.integers(width, size=size)
        for place in range(width):
            first = _put(first, np.zeros_like(counts), self._borrow(size) * (place <= counts))
        self._score(self._novel(first))

    def step(self, tournament: int, crossover_share: float) -> None:
        """Replace the population by its offspring."""
        size = len(self.fitness)
        elite = min(size - 1, 1 + int(_ELITE * size))
        parents = self._select(size - elite, tournament)
        places = self._places(parents)
        children = _put(parents, places, self._vary(_at(parents, places), tournament, crossover_share))
        self._score(np.hstack([self.population[:, :elite], self._novel(children)]))

    def leaders(self, count: int) -> list[list[Node]]:
        """The terms of the fittest `count` distinct candidates."""
        fittest = self.population.T[: 64 * count]
        rows = fittest[np.sort(Numbering(fittest.shape[1])(fittest)[1])[:count]]
        programs = (self.library.programs(row[row > 0]) for row in rows)
        return [list(map(each.decode, range(len(each)))) for each in programs]

    def _select(self, count: int, tournament: int) -> Integers:
        """The winners of `count` tournaments. The population is in order, so the lowest index wins."""
        # The least of k uniform draws has the distribution 1 - (1 - u)**k, which one draw inverts.
        ranks = (1 - self.rng.random(count) ** (1 / tournament)) * len(self.fitness)
        return self.population.take(ranks.astype(np.int64), axis=1, mode="clip")

    def _places(self, candidates: Integers, empty: int = 1) -> Integers:
        """For each candidate, the place of one of its terms, or one of `empty` free places."""
        choices = np.minimum(_counts(candidates) + empty, len(candidates))
        return len(candidates) - 1 - (self.rng.random(len(choices)) * choices).astype(np.int8)

    def _borrow(self, count: int) -> Integers:
        """Terms from the library, the short ones most often."""
        draws, by_size = self.rng.random(count), self.library.by_size
        return by_size.take(1 + (draws * draws * draws * (len(by_size) - 1)).astype(np.int64), mode="clip")

    def _novel(self, children: Integers) -> Integers:
        """`children`, with the repeats mutated again: selection soon fills a population with copies."""
        settled = []
        for _ in range(_RETRIES):
            new = self.seen(children.T)[1]
            settled.append(children.take(new, axis=1))
            repeats = children.take(np.delete(np.arange(children.shape[1]), new), axis=1)
            children = _put(repeats, self._places(repeats), self._borrow(repeats.shape[1]))
        self.seen(children.T)
        return np.hstack([*settled, children])

    def _vary(self, terms: Integers, tournament: int, crossover_share: float) -> Integers:
        """Cross or mutate each term. Half of the crosses take a whole term of a mate, and half a subtree."""
        rng, maker, trees = self.rng, self.maker, self.library.trees
        shares = np.r_[[crossover_share / 2] * 2, (1 - crossover_share) * np.array(list(_MUTATIONS.values()))]
        # The children are in no order, so each kind of variation can take a run of them.
        ends = np.cumsum(rng.multinomial(len(terms), shares))
        whole, crossed, replace, wrap, alter, hoist, borrow, drop = np.split(terms, ends[:-1])
        mates = self._select(ends[1], tournament)
        given = _at(mates, self._places(mates, empty=0))
        picked = self.grafts.take(rng.integers(self.grafts.shape[1], size=len(replace)), axis=1)
        grafts = np.hstack([maker.subtrees(trees(given[len(whole) :])), picked])
        grown = [
            maker.replace(trees(np.concatenate([crossed, replace])), grafts),
            maker.wrap(trees(wrap)),
            maker.alter(trees(alter)),
            maker.subtrees(trees(hoist)),
        ]
        numbers = self.library.number(np.hstack(grown))
        return np.concatenate([given[: len(whole)], numbers, self._borrow(len(borrow)), np.zeros_like(drop)])

    def _score(self, population: Integers) -> None:
        unexplained = self.scorer.unexplained(population)
        nodes = self.library.sizes.take(population).sum(0)
        costs = self.design.term_cost * _counts(population) + NODE_COST * nodes
        fitness = criterion(unexplained, costs, self.design.rows)
        order = np.argsort(fitness)
        self.population = population.take(order, axis=1)
        self.fitness, self.unexplained = fitness[order], unexplained[order]


def _counts(candidates: Integers) -> Integers:
    return (candidates > 0).sum(0, dtype=np.int8)


def _at(candidates: Integers, places: Integers) -> Integers:
    return candidates[places, np.arange(len(places))]


def _put(candidates: Integers, places: Integers, terms: Integers) -> Integers:
    """Each candidate with its term put at its place, and in order again. A term that it has counts as none."""
    before = np.arange(len(candidates) - 1, dtype=np.int8)[:, None] < places
    rest, result = np.where(before, candidates[:-1], candidates[1:]), np.empty_like(candidates)
    result[-1] = terms * (rest != terms).all(0)
    np.minimum(rest, result[-1], out=result[:-1])
    np.maximum(rest, result[1:], out=result[1:])
    return result


def _constants(inputs: Floats) -> Floats:
    """Round numbers; and, for data far from unit size, some that bring it there."""
    spread = float(inputs[-8]) - float(inputs[8])
    if 0.5 < spread < 20 or not 1e-100 < spread < 1e100:
        return np.array(_CONSTANTS, dtype=np.float64)
    fitting = (1 / spread, 4 / spread, -4 / spread, 12 / spread, spread / 4, inputs[len(inputs) // 2])
    return np.array([*_CONSTANTS, *(rounded(value, 3) for value in fitting)])
