"""Scores for many candidates at once: row sums cached by term, and least squares on their Gram matrices.

A candidate is a column of term numbers, in which 0 is an empty place.
"""

import warnings
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from tnlearn.compiler.backends.bytecode import Floats, Integers, Programs
from tnlearn.search.engine.data import Data
from tnlearn.search.engine.interpolation import Interpolation
from tnlearn.search.engine.least_squares import RESOLUTION, eliminate, standardise, triangle
from tnlearn.search.engine.threads import one_blas_thread

_NODES = 24  # of the interpolation that gives short columns
_CACHED = 1 << 23  # values in the cache of columns, unless one call needs more


class Scorer:
    """Fits candidates to `data`, all of which it holds. `programs` gives the programs for term numbers.

    While a few nodes interpolate every term, as they do polynomials, all columns lie in one small space.
    A column is then kept as its coordinates there, and no term is ever evaluated on the rows.

    Attributes:
        coordinates: (nodes, directions), from a term's values to its short column; or None.
    """

    def __init__(self, data: Data, programs: Callable[[Integers], Programs]) -> None:
        x, y = data.tensors()
        self.data, self.programs, self.targets = data, programs, standardise(y[None])[0]
        self.interpolation = Interpolation(x, _NODES)
        weights = self.interpolation.weights
        spanning = torch.vstack([weights - weights.mean(1, True), self.targets]).cpu().numpy()
        # torch's QR rounds differently for each number of threads, and so would break a seed's ties differently.
        with one_blas_thread():
            factor = x.new_tensor(triangle(spanning.T)).T
        self.coordinates: Tensor | None = factor[:-1]
        self.y = factor[-1]
        self.columns = x.new_zeros((1, len(self.y)))
        self.used = 1
        self.places = np.zeros(1, dtype=np.int64)  # each term's column, or -1
        self.moments = np.zeros((2, 1))  # each term's product with itself, and with y

    def unexplained(self, terms: Integers) -> Floats:
        """1 - R² for each candidate of (places, candidates). Its terms must be in order."""
        k, count = terms.shape
        self._load(np.flatnonzero(np.bincount(terms.ravel())))
        gram = np.empty((k + 1, k + 1, count))
        own, (first, second) = np.arange(k), np.triu_indices(k, 1)
        gram[own, own], gram[own, k] = self.moments.take(terms, axis=1)
        places = self.places.take(terms)
        gram[first, second] = self._products(places[first], places[second])
        gram[k, k] = 1
        eliminate(gram)
        # Well below zero, it is rounding that has won; such a candidate must not look exact.
        return np.maximum(np.abs(gram[k, k]), 100 * RESOLUTION)

    def _products(self, first: Integers, second: Integers) -> Floats:
        """The dot products of pairs of columns. Relatives share most of their pairs, so each is taken once."""
        products, filled, used = np.zeros(first.shape), np.flatnonzero(first > 0), self.used
        keys = first.take(filled) * used + second.take(filled)
        if len(keys):
            pairs, which = np.unique(keys, return_inverse=True)
            starts = np.searchsorted(pairs, used * np.arange(used + 1))
            # Only these entries of the whole Gram matrix are computed, and no column is copied for it.
            columns, wanted = self.columns[:used], _pattern(starts, pairs % used, self.y)
            dots = torch.sparse.sampled_addmm(wanted, columns, columns.T).values()
            products.ravel()[filled] = dots.cpu().numpy()[which]
        return products

    def _load(self, terms: Integers) -> None:
        """Make sure that the cache holds the columns of these distinct terms."""
        if (more := terms[-1] + 1 - len(self.places)) > 0:
            self.places = np.pad(self.places, (0, more), constant_values=-1)
            self.moments = np.pad(self.moments, ((0, 0), (0, more)))
        new = terms[self.places[terms] < 0]
        if self.used + len(new) > len(self.columns):
            self._make_room(terms, len(new))
        step = max(1, _CACHED // 8 // len(self.y))
        for start in range(0, len(new), step):
            part = new[start : start + step]
            if (columns := self._columns(self.programs(part))) is None:  # start again, with whole columns
                self.coordinates, self.y, self.used = None, self.targets, 1
                self.columns = self.y.new_zeros((1, len(self.y)))
                self.places[1:] = -1
                return self._load(terms)
            self.columns[self.used : self.used + len(part)] = columns
            self.places[part] = self.used + np.arange(len(part))
            self.moments[0, part] = torch.linalg.vector_norm(columns, dim=1).square().cpu().numpy()
            self.moments[1, part] = (columns @ self.y).cpu().numpy()
            self.used += len(part)

    def _columns(self, programs: Programs) -> Tensor | None:
        """Their columns as they are kept; None if these are short, and one does not fit."""
        if self.coordinates is None:
            return standardise(self.data.row_sums(programs))
        columns, smooth = self.interpolation.apply(programs, self.coordinates)
        return standardise(columns, centre=False) if smooth.all() else None

    def _make_room(self, needed: Integers, more: int) -> None:
        """A new cache, with the columns that are still `needed` and room for `more`."""
        limit, terms = _CACHED // len(self.y), np.union1d(0, needed[self.places[needed] >= 0])
        kept = self.columns[torch.from_numpy(self.places[terms]).to(self.y.device)]
        self.columns = self.y.new_empty((max(len(terms) + more, limit), kept.shape[1]))
        self.columns[: len(terms)] = kept
        self.places[:] = -1
        self.places[terms], self.used = np.arange(len(terms)), len(terms)


def _pattern(starts: Integers, columns: Integers, like: Tensor) -> Tensor:
    """A square CSR matrix of explicit zeros."""
    _hush_beta_notice()
    pointers, indices = (torch.from_numpy(part).to(like.device) for part in (starts, columns))
    shape = (len(starts) - 1,) * 2
    return torch.sparse_csr_tensor(
        pointers, indices, like.new_zeros(len(columns)), shape, check_invariants=False
    )


@cache
def _hush_beta_notice() -> None:
    """torch warns of the first CSR tensor in a process, which is nothing that a user of a search can act on."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        torch.sparse_csr_tensor([0, 1], [0], [0.0], (1, 1), check_invariants=False)
