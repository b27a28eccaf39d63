"""Expression trees as rows of postfix codes, varied thousands at a time.

A batch of trees is an array of (trees, MAX_NODES) codes, each row padded with END.
"""

import numpy as np

from tnlearn.compiler.bytecode import OPERANDS, Floats, Integers, Operation, Programs, arities
from tnlearn.compiler.canonical import summands

MAX_NODES = 16
END = -1

_PLACES = np.arange(MAX_NODES, dtype=np.int8)


def lengths(trees: Integers) -> Integers:
    return np.count_nonzero(trees != END, axis=1)


def splice(trees: Integers, start: Integers, stop: Integers, grafts: Integers) -> Integers:
    """Each tree with its codes from `start` to `stop` replaced by its graft, unless that is too long."""
    length = lengths(grafts)
    fits = lengths(trees) - (stop - start) + length <= MAX_NODES
    start, stop, length = (
        np.where(fits, value, 0).astype(np.int8)[:, None] for value in (start, stop, length)
    )
    after = np.minimum(_PLACES - length + (stop - start), MAX_NODES)
    inside = MAX_NODES + 1 + _PLACES - start
    sources = np.where(start > _PLACES, _PLACES, np.where(start + length > _PLACES, inside, after))
    return _take(np.hstack([trees, np.full_like(trees[:, :1], END), grafts]), sources)


def _take(rows: Integers, places: Integers) -> Integers:
    return rows.ravel().take(places + rows.shape[1] * np.arange(len(rows))[:, None])


class Nursery:
    """Grows and varies trees of these `operations` and `constants`. A leaf is x with the chance `x_share`."""

    def __init__(
        self, operations: tuple[Operation, ...], constants: Floats, x_share: float, rng: np.random.Generator
    ) -> None:
        self.operations, self.constants, self.x_share, self.rng = operations, constants, x_share, rng
        self.arities = np.r_[arities(operations, len(constants)), 0].astype(
            np.int8
        )  # the last is that of END
        sums = [set(summands(operation.node)) <= set(OPERANDS) for operation in operations]
        self.is_sum = np.array([False, *sums, *[False] * len(constants), True])

    def programs(self, trees: Integers) -> Programs:
        return Programs(
            self.operations, self.constants, trees[trees != END], np.r_[0, lengths(trees).cumsum()]
        )

    def random(self, count: int, most_operations: int) -> Integers:
        """Trees with each number of operations up to `most_operations` about equally often."""
        trees = np.full((count, MAX_NODES), END, dtype=np.int16)
        trees[:, 0] = self._leaves(count)
        steps = self.rng.integers(most_operations + 1, size=count)
        for step in range(most_operations):
            trees[steps > step] = self.wrap(trees[steps > step])
        return trees

    def wrap(self, trees: Integers) -> Integers:
        """A random subtree becomes the first operand of a random operation, whose others are leaves."""
        codes = 1 + self.rng.integers(len(self.operations), size=(len(trees), 1))
        leaves, width = self.arities[codes] - 1, int(self.arities.max())
        others = np.where(_PLACES[:width] < leaves, self._leaves((len(trees), width)), END)
        grafts = np.where(_PLACES[:width] == leaves, codes, others).astype(np.int16)
        after = self._points(trees) + 1
        return splice(trees, after, after, grafts)

    def replace(self, trees: Integers, grafts: Integers) -> Integers:
        """A random subtree gives way to the graft."""
        roots = self._points(trees)
        return splice(trees, self._starts(trees, roots), roots + 1, grafts)

    def subtrees(self, trees: Integers, roots: Integers | None = None) -> Integers:
        """The subtree that ends at each of `roots`, or a random one."""
        roots = self._points(trees) if roots is None else roots
        places = self._starts(trees, roots)[:, None] + _PLACES
        return np.where(places <= roots[:, None], _take(trees, np.minimum(places, MAX_NODES - 1)), END)

    def alter(self, trees: Integers) -> Integers:
        """One random node becomes another of the same arity."""
        trees, nodes = trees.copy(), (np.arange(len(trees)), self._points(trees))
        arity, own = self.arities[trees[nodes]], self.arities[1 : 1 + len(self.operations)]
        codes = 1 + (self.rng.random((len(trees), len(own))) + (own == arity[:, None])).argmax(1)
        trees[nodes] = np.where(arity > 0, codes, self._leaves(len(trees)))
        return trees

    def as_terms(self, trees: Integers) -> Integers:
        """Trees without the sums and signs at their roots, which are the job of the fitted coefficients."""
        return self.subtrees(trees, MAX_NODES - 1 - (~self.is_sum[trees[:, ::-1]]).argmax(1))

    def _leaves(self, shape: int | tuple[int, int]) -> Integers:
        constants = 1 + len(self.operations) + self.rng.integers(len(self.constants), size=shape)
        return np.where(self.rng.random(shape) < self.x_share, 0, constants)

    def _points(self, trees: Integers) -> Integers:
        return (self.rng.random(len(trees)) * lengths(trees)).astype(np.int64)

    def _starts(self, trees: Integers, roots: Integers) -> Integers:
        """A subtree starts just after the last place before its root at which the stack was lower."""
        heights = np.cumsum(1 - self.arities.take(trees), axis=1, dtype=np.int8)
        lower = (heights < _take(heights, roots[:, None])) & (roots[:, None] > _PLACES)
        return (lower * (_PLACES + 1)).max(1).astype(np.int64)
