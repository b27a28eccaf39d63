"""Expression trees as columns of postfix codes, varied thousands at a time.

A batch of trees is an array of (MAX_NODES, trees) codes, each column padded with END. NumPy is slow along
a short last axis.
"""

from itertools import pairwise

import numpy as np

from tnlearn.compiler.backends.bytecode import OPERANDS, Floats, Integers, Operation, Programs, arities
from tnlearn.compiler.canonical import summands

MAX_NODES = 16
END = -1

_PLACES = np.arange(MAX_NODES, dtype=np.int8)[:, None]


def lengths(trees: Integers) -> Integers:
    return (trees != END).sum(0, dtype=np.int8)


def splice(trees: Integers, start: Integers, stop: Integers, grafts: Integers) -> Integers:
    """Each tree with its codes from `start` to `stop` replaced by its graft, unless that is too long."""
    length = lengths(grafts)
    fits = lengths(trees) - (stop - start) + length <= MAX_NODES
    start, stop, length = start * fits, stop * fits, length * fits
    inside = (start <= _PLACES) & (start + length > _PLACES)
    sources = np.minimum(_PLACES + (stop - start - length) * (start <= _PLACES), MAX_NODES)
    sources += inside * (MAX_NODES + 1 + _PLACES - start - sources)
    return _take(np.vstack([trees, np.full_like(trees[:1], END), grafts]), sources)


def _take(trees: Integers, places: Integers) -> Integers:
    count = trees.shape[1]
    return trees.ravel().take(np.multiply(places, count, dtype=np.intp) + np.arange(count))


class TreeMaker:
    """Grows and varies trees of these `operations` and `constants`. A leaf is x with the chance `x_share`."""

    def __init__(
        self, operations: tuple[Operation, ...], constants: Floats, x_share: float, rng: np.random.Generator
    ) -> None:
        self.operations, self.constants, self.x_share, self.rng = operations, constants, x_share, rng
        # The last entry of each is that of END.
        self.arities = np.r_[arities(operations, len(constants)), 0].astype(np.int8)
        sums = [set(summands(operation.node)) <= set(OPERANDS) for operation in operations]
        self.is_sum = np.array([False, *sums, *[False] * len(constants), True])

    def programs(self, trees: Integers) -> Programs:
        offsets = np.concatenate([[0], lengths(trees).cumsum()])
        return Programs(self.operations, self.constants, trees.T[trees.T != END], offsets)

    def random(self, count: int, most_operations: int) -> Integers:
        """Trees with each number of operations up to `most_operations` about equally often."""
        trees = np.full((MAX_NODES, count), END, dtype=np.int16)
        trees[0] = self._leaves(count)
        for step in range(most_operations):
            growing = trees[:, count * (step + 1) // (most_operations + 1) :]
            growing[:] = self.wrap(growing)
        return trees

    def wrap(self, trees: Integers) -> Integers:
        """A random subtree becomes the first operand of a random operation, whose others are leaves."""
        count, places = trees.shape[1], _PLACES[: self.arities.max()]
        codes = 1 + self.rng.integers(len(self.operations), size=count)
        leaves = self.arities[codes] - 1
        others = np.where(places < leaves, self._leaves((len(places), count)), END)
        after = self._points(trees) + 1
        return splice(trees, after, after, np.where(places == leaves, codes, others).astype(np.int16))

    def replace(self, trees: Integers, grafts: Integers) -> Integers:
        """A random subtree gives way to the graft."""
        roots = self._points(trees)
        return splice(trees, self._starts(trees, roots), roots + 1, grafts)

    def subtrees(self, trees: Integers, roots: Integers | None = None) -> Integers:
        """The subtree that ends at each of `roots`, or a random one."""
        roots = self._points(trees) if roots is None else roots
        places = self._starts(trees, roots) + _PLACES
        return _take(trees, np.minimum(places, roots)) | END * (places > roots).view(np.int8)

    def alter(self, trees: Integers) -> Integers:
        """One random node becomes another of the same arity."""
        count = trees.shape[1]
        trees, nodes = trees.copy(), (self._points(trees), np.arange(count))
        arity, own = self.arities[trees[nodes]], self.arities[1 : 1 + len(self.operations)]
        codes = 1 + (self.rng.random((count, len(own))) + (own == arity[:, None])).argmax(1)
        trees[nodes] = np.where(arity > 0, codes, self._leaves(count))
        return trees

    def as_terms(self, trees: Integers) -> Integers:
        """Trees without the sums and signs at their roots, which are the job of the fitted coefficients."""
        return self.subtrees(trees, (_PLACES * ~self.is_sum.take(trees)).max(0))

    def _leaves(self, shape: int | tuple[int, int]) -> Integers:
        constants = 1 + len(self.operations) + self.rng.integers(len(self.constants), size=shape)
        return constants * (self.rng.random(shape) >= self.x_share)

    def _points(self, trees: Integers) -> Integers:
        return (self.rng.random(trees.shape[1]) * lengths(trees)).astype(np.int8)

    def _starts(self, trees: Integers, roots: Integers) -> Integers:
        """A subtree starts just after the last place before its root at which the stack was lower."""
        heights = 1 - self.arities.take(trees)
        for below, above in pairwise(heights):  # cumsum would go tree by tree
            above += below
        return (((heights < _take(heights, roots)) & (roots > _PLACES)) * (_PLACES + 1)).max(0)
