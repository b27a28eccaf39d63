"""The terms that an evolution has met, numbered so that trees of the same function share one number."""

import numpy as np
import torch

from tnlearn.compiler.backends.bytecode import Floats, Integers, Programs
from tnlearn.ops.population import host_row_sums
from tnlearn.search.engine.guards import LARGEST
from tnlearn.search.genetic.numbering import Numbering
from tnlearn.search.genetic.trees import END, MAX_NODES, TreeMaker, lengths

# A layer's inputs: zero, both signs, and enough digits that different functions differ.
_PROBES = (0.0, 1e-4, -1e-4, 0.3719, -0.6143, 1.1827, -1.7351, 2.9413, -3.8779, 7.9193, -7.9531)
_DIGITS = 2.0**32


class TermLibrary:
    """Term 0 is no term: it stands for constants, and for trees that a layer could not train with.

    Two trees are one term if they agree, but for scale and shift, at a few points. Then x*(x*x) and
    -(x*x)*(x + x) cost one column, and the population holds the shorter.

    Args:
        inputs: some values of the data, which join those points.

    Attributes:
        by_size: the terms, the shortest first.
    """

    def __init__(self, maker: TreeMaker, inputs: Floats) -> None:
        self.maker = maker
        self.probes = torch.from_numpy(np.r_[_PROBES, inputs])[None]
        self.codes = np.full((MAX_NODES, 1), END, dtype=np.int16)
        self.codes[0, 0] = 0  # variation of an empty place starts from x
        self.sizes, self.by_size = np.zeros(1, dtype=np.int8), np.zeros(1, dtype=np.int32)
        self.by_codes, self.by_values = Numbering(MAX_NODES), Numbering(self.probes.numel())
        self.by_values(np.zeros(self.probes.shape, dtype=np.int64))
        self.terms = np.zeros(0, dtype=np.int32)  # for each number of `by_codes`

    def __len__(self) -> int:
        return len(self.sizes)

    def trees(self, terms: Integers) -> Integers:
        return self.codes.take(terms, axis=1)

    def programs(self, terms: Integers) -> Programs:
        return self.maker.programs(self.trees(terms))

    def number(self, trees: Integers) -> Integers:
        """The term of each tree."""
        trees = self.maker.as_terms(trees)
        numbers, new = self.by_codes(trees.T)
        if len(new):
            self.terms = np.concatenate([self.terms, self._add(trees.take(new, axis=1))])
        return self.terms[numbers]

    def _add(self, trees: Integers) -> Integers:
        terms, new = self.by_values(self._signatures(trees))
        more, sizes = len(new), lengths(trees)
        self.codes = np.hstack([self.codes, np.empty((MAX_NODES, more), dtype=np.int16)])
        self.sizes = np.concatenate([self.sizes, np.full(more, MAX_NODES + 1, dtype=np.int8)])
        before = self.sizes[terms]
        np.minimum.at(self.sizes, terms, sizes)
        better = np.flatnonzero((sizes < before) & (sizes == self.sizes[terms]))
        self.codes[:, terms[better]] = trees[:, better]
        self.by_size = np.argsort(self.sizes, kind="stable").astype(np.int32)
        return terms

    def _signatures(self, trees: Integers) -> Integers:
        values = np.ascontiguousarray(host_row_sums(self.maker.programs(trees), self.probes).numpy().T)
        with np.errstate(all="ignore"):
            sizes = np.abs(values)
            values -= values[0].copy()
            spreads = values[np.abs(values).argmax(0), np.arange(trees.shape[1])]
            rounding = 1e-12 * sizes.max(0) + 1e-10  # all that is left of x + x + x - 3*x
            usable = (sizes[: len(_PROBES)].max(0) < LARGEST) & (np.abs(spreads) > rounding)
            return np.where(usable, np.rint(values / spreads * _DIGITS), 0).astype(np.int64).T
