"""Scores for many candidates at once: columns cached by term, and least squares on their Gram matrices.

A candidate is a column of term numbers, in which 0 is an empty place.
"""

import warnings
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from tnlearn.compiler.backends.bytecode import Floats, Integers, Programs
from tnlearn.search.engine.design import Design
from tnlearn.search.engine.least_squares import EXACT, residual_squares, standardise
from tnlearn.search.engine.short_columns import EstimatedColumns, PolynomialColumns

_CACHED = 1 << 23  # values in the cache of columns, unless one call needs more
_BATCH = 1024  # terms that are evaluated at once


class Scorer:
    """Fits candidates in a `design` with one column for a term. `programs` gives the programs for term numbers.

    With `short`, the design's columns must be row sums, and short columns stand for them.
    """

    def __init__(self, design: Design, programs: Callable[[Integers], Programs], short: bool = False) -> None:
        self.design, self.programs = design, programs
        self.short: PolynomialColumns | EstimatedColumns | None = PolynomialColumns(design) if short else None
        self.places = np.zeros(1, dtype=np.int64)  # each term's column, or -1
        self._start(self.short.y if self.short else design.y[0])

    def _start(self, y: Tensor, terms: int = 0) -> None:
        """An empty cache with room for at least so many `terms`, in the shape of y: (groups, points)."""
        size = max(1 + terms, _CACHED // y.numel())
        self.y, self.used, self.places[1:] = y, 1, -1
        self.columns = y.new_empty((len(y), size, y.shape[1]))
        self.moments = y.new_empty((2, size, len(y)))  # each column's product with itself, and with y
        self.columns[:, 0] = self.moments[:, 0] = 0

    def unexplained(self, terms: Integers) -> Floats:
        """1 - R² for each candidate of (places, candidates). Its terms must be in order."""
        k, count = terms.shape
        self._load(np.flatnonzero(np.bincount(terms.ravel())))
        places, used, (first, second) = self.places.take(terms), self.used, np.triu_indices(k + 1)
        pairs = (first < second) & (second < k)
        products, which = self._products(places[first[pairs]], places[second[pairs]])
        # Each entry of a Gram matrix is a row of this table.
        table = torch.cat([*self.moments[:, :used], self.y.square().sum(1)[None], products])
        entries = np.empty((len(first), count), dtype=np.int64)
        entries[np.flatnonzero(first == second)[:-1]] = places
        entries[np.flatnonzero(second == k)[:-1]] = used + places
        entries[-1], entries[pairs] = 2 * used, 2 * used + 1 + which
        rows = torch.from_numpy(entries.ravel()).to(table.device)
        gram = table.squeeze(1).index_select(0, rows).view(len(first), count, -1)
        # Well below zero, it is rounding that has won; such a candidate must not look exact.
        left = residual_squares(list(gram.split(list(range(k + 1, 0, -1))))).abs().sum(1).cpu().numpy()
        return np.maximum(left + self.design.floor, EXACT if self.y.any() else 1)

    def _products(self, first: Integers, second: Integers) -> tuple[Tensor, Integers]:
        """The (pairs, groups) dot products of the distinct pairs of columns, and the place of each pair there."""
        which, filled, used = np.zeros(first.shape, dtype=np.int64), np.flatnonzero(first > 0), self.used
        keys = np.append(0, first.take(filled) * used + second.take(filled))  # the first pair is an empty one
        pairs, places = _unique(keys)
        which.ravel()[filled] = places[1:]
        # Only these entries of the whole Gram matrix are computed, and no column is copied for it.
        wanted = _pattern(np.searchsorted(pairs, used * np.arange(used + 1)), pairs % used, self.y)
        groups = self.columns[:, :used]
        return torch.stack([torch.sparse.sampled_addmm(wanted, it, it.T).values() for it in groups], 1), which

    def _load(self, terms: Integers) -> None:
        """Make sure that the cache holds the columns of these distinct terms."""
        if (more := terms[-1] + 1 - len(self.places)) > 0:
            self.places = np.concatenate([self.places, np.full(more, -1)])
        new = terms[self.places[terms] < 0]
        if self.used + len(new) > self.columns.shape[1]:
            self._start(self.y, 2 * len(terms))
            new = terms[terms > 0]
        for start in range(0, len(new), _BATCH):
            part = new[start : start + _BATCH]
            if (columns := self._columns(self.programs(part))) is None:
                self.short = EstimatedColumns(self.design)
                self._start(self.short.y)
                return self._load(terms)
            room = slice(self.used, self.used + len(part))
            self.columns[:, room] = columns.transpose(0, 1)
            self.moments[0, room] = torch.linalg.vector_norm(columns, dim=2).square()
            self.moments[1, room] = (self.columns[:, room] @ self.y[..., None])[..., 0].T
            self.places[part], self.used = np.arange(room.start, room.stop), room.stop

    def _columns(self, programs: Programs) -> Tensor | None:
        """Their (programs, groups, points) columns as they are kept; None if polynomial ones no longer serve."""
        if not self.short:
            whole = self.design.evaluate(programs)[:, :, 0]
            standardise(whole, self.design.roots[0])
            return whole
        if (columns := self.short(programs)) is None:
            return None
        standardise(columns, None)
        return columns[:, None]


def _unique(keys: Integers) -> tuple[Integers, Integers]:
    """`np.unique` with its inverse. Sorting each key with its place in its low bits is several times as fast."""
    bits, inverse = len(keys).bit_length(), np.empty_like(keys)
    ordered = np.sort((keys << bits) | np.arange(len(keys)))
    keys, places = ordered >> bits, ordered & ((1 << bits) - 1)
    is_new = np.diff(keys, prepend=-1) > 0
    inverse[places] = is_new.cumsum() - 1
    return keys[is_new], inverse


def _pattern(starts: Integers, columns: Integers, like: Tensor) -> Tensor:
    """A square CSR matrix of explicit zeros."""
    _hush_beta_notice()
    pointers, indices = (torch.from_numpy(part).to(like.device) for part in (starts, columns))
    shape = (len(starts) - 1,) * 2
    zeros = like.new_zeros(len(columns))
    return torch.sparse_csr_tensor(pointers, indices, zeros, shape, check_invariants=False)


@cache
def _hush_beta_notice() -> None:
    """torch warns of the first CSR tensor in a process, which is nothing that a user of a search can act on."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        torch.sparse_csr_tensor([0, 1], [0], [0.0], (1, 1), check_invariants=False)
