"""The terms that an evolution has met, numbered so that trees of the same function share one number."""

import numpy as np
import torch

from tnlearn.compiler.bytecode import Floats, Integers, Programs
from tnlearn.ops.population import torch_row_sums
from tnlearn.search.terms import LARGEST
from tnlearn.search.trees import END, MAX_NODES, Nursery, lengths

# A layer's inputs: zero, both signs, and enough digits that different functions differ.
_PROBES = (0.0, 1e-4, -1e-4, 0.3719, -0.6143, 1.1827, -1.7351, 2.9413, -3.8779, 7.9193, -7.9531)
_DIGITS = 2.0**32


class Library:
    """Term 0 is no term: it stands for constants, and for trees that a layer could not train with.

    Two trees are one term if they agree, but for scale and shift, at a few points. Then x*(x*x) and
    -(x*x)*(x + x) cost one column, and the population holds the shorter.

    Args:
        inputs: some values of the data, which join those points.
    """

    def __init__(self, nursery: Nursery, inputs: Floats) -> None:
        self.nursery = nursery
        self.probes = torch.from_numpy(np.r_[_PROBES, inputs])[None]
        self.trees = np.full((1, MAX_NODES), END, dtype=np.int16)
        self.trees[0, 0] = 0  # variation of an empty place starts from x
        self.sizes = np.zeros(1, dtype=np.int64)
        self.by_codes: dict[bytes, int] = {}
        self.by_values: dict[bytes, int] = {bytes(8 * self.probes.numel()): 0}

    def __len__(self) -> int:
        return len(self.trees)

    def programs(self, terms: Integers) -> Programs:
        return self.nursery.programs(self.trees[terms])

    def number(self, trees: Integers) -> Integers:
        """The term of each tree."""
        trees = self.nursery.as_terms(trees)
        keys = row_keys(trees)
        if new := {key: row for row, key in enumerate(keys) if key not in self.by_codes}:
            self.by_codes.update(zip(new, self._add(trees[list(new.values())]).tolist()))
        return np.fromiter(map(self.by_codes.__getitem__, keys), np.int64, len(keys))

    def _add(self, trees: Integers) -> Integers:
        known = self.by_values
        terms = np.array([known.setdefault(key, len(known)) for key in row_keys(self._signatures(trees))])
        more, sizes = len(known) - len(self), lengths(trees)
        self.trees = np.concatenate([self.trees, np.empty((more, MAX_NODES), dtype=np.int16)])
        self.sizes = np.concatenate([self.sizes, np.full(more, MAX_NODES + 1)])
        order = np.argsort(sizes, kind="stable")
        shortest = order[np.unique(terms[order], return_index=True)[1]]
        better = shortest[sizes[shortest] < self.sizes[terms[shortest]]]
        self.trees[terms[better]], self.sizes[terms[better]] = trees[better], sizes[better]
        return terms

    def _signatures(self, trees: Integers) -> Integers:
        values = np.ascontiguousarray(torch_row_sums(self.nursery.programs(trees), self.probes).numpy().T)
        with np.errstate(all="ignore"):
            sizes = np.abs(values)
            values -= values[0].copy()
            spreads = values[np.abs(values).argmax(0), np.arange(len(trees))]
            usable = (sizes[: len(_PROBES)].max(0) < LARGEST) & (np.abs(spreads) > 1e-12 * sizes.max(0))
            return np.where(usable, np.rint(values / spreads * _DIGITS), 0).astype(np.int64).T


def row_keys(rows: np.ndarray) -> list[bytes]:
    """Each row as a key for a dict."""
    return np.ascontiguousarray(rows).view(f"V{rows.shape[1] * rows.itemsize}").ravel().tolist()
