"""Scores for many candidates at once: row sums cached by term, and least squares on their Gram matrices.

A candidate is a row of term numbers, in which 0 is an empty place.
"""

import math
import warnings
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from tnlearn.compiler.bytecode import Floats, Integers, Programs
from tnlearn.ops.population import row_sums
from tnlearn.search.data import Data

NODE_COST = 0.05
"""What one node of a term costs, where its coefficient costs 1."""

_MOST_DIRECTIONS = 32
_RESOLUTION = 1e-12  # the least share of a variance that a Gram matrix can tell from rounding
_CACHED = 1 << 23  # values in the cache of columns, unless one call needs more


def criterion(unexplained: Floats, cost: Floats, rows: int) -> Floats:
    """Lower is better. This is BIC at twice its price, since the best of many terms fits noise well."""
    return rows * np.log(unexplained) + 2 * math.log(rows + 1) * cost


def eliminate(gram: Floats) -> Floats:
    """Gaussian elimination, in place, on (k + 1, k + 1, candidates) Gram matrices whose last column is y.

    The columns have unit norm. It returns their inverse pivots: 0 for a column that the earlier ones explain.
    Only the upper triangles are used, and gram[k, k] ends as the residual sum of squares.
    """
    inverses = np.zeros_like(gram[0, 1:])
    for k, inverse in enumerate(inverses):
        np.divide(1, gram[k, k], out=inverse, where=gram[k, k] > _RESOLUTION)
        for row in range(k + 1, len(gram)):
            gram[row, row:] -= (gram[k, row] * inverse) * gram[k, row:]
    return inverses


def solve(gram: Floats) -> Floats:
    """The (k, candidates) coefficients for Gram matrices as in `eliminate`, which overwrites them."""
    solution = eliminate(gram)
    for k in reversed(range(len(solution))):
        solution[k] *= gram[k, -1] - (gram[k, k + 1 : -1] * solution[k + 1 :]).sum(0)
    return solution


def standardise(columns: Tensor) -> Tensor:
    """Give each of (columns, rows) mean 0 and norm 1, in place; or zeros, if it is constant or not finite."""
    columns /= torch.maximum(columns.amax(1, True), -columns.amin(1, True))  # so that no square overflows
    columns -= columns.mean(1, True)
    norms = torch.linalg.vector_norm(columns, dim=1)
    columns /= norms[:, None]
    return columns.index_fill_(0, (~(norms > _RESOLUTION)).nonzero()[:, 0], 0)


class Scorer:
    """Fits candidates to `data`, all of which it holds. `programs` gives the programs for term numbers.

    Thousands of terms often span few directions: all polynomials of degree 8 span eight. While they do,
    a column is kept as its coordinates in an orthonormal basis, where a dot product is a few numbers long.
    """

    def __init__(self, data: Data, programs: Callable[[Integers], Programs]) -> None:
        self.x, y = data.tensors()
        self.y = standardise(y[None])[0]
        self.programs = programs
        self.basis: Tensor | None = self.y[None]
        self.columns = self.x.new_zeros((1, 1))
        self.used = 1
        self.places = np.zeros(1, dtype=np.int64)  # each term's column, or -1
        self.moments = np.zeros((2, 1))  # each term's product with itself, and with y

    def unexplained(self, candidates: Integers) -> Floats:
        """1 - R² for each candidate. Its terms must be in order."""
        terms, k = candidates.T, candidates.shape[1]
        self._load(np.flatnonzero(np.bincount(terms.ravel())))
        gram = np.empty((k + 1, k + 1, len(candidates)))
        own, (first, second) = np.arange(k), np.triu_indices(k, 1)
        gram[own, own], gram[own, k] = self.moments[:, terms]
        gram[first, second] = self._products(terms[first], terms[second])
        gram[k, k] = 1
        eliminate(gram)
        # Well below zero, it is rounding that has won; such a candidate must not look exact.
        return np.maximum(np.abs(gram[k, k]), 100 * _RESOLUTION)

    def _products(self, first: Integers, second: Integers) -> Floats:
        """The dot products of pairs of terms. Relatives share most of their pairs, so each is taken once."""
        products, filled, used = np.zeros(first.shape), (first > 0) & (second > 0), self.used
        keys = self.places[first[filled]] * used + self.places[second[filled]]
        if len(keys):
            pairs, which = np.unique(keys, return_inverse=True)
            starts = np.searchsorted(pairs, used * np.arange(used + 1))
            # Only these entries of the whole Gram matrix are computed, and no column is copied for it.
            columns, wanted = self.columns[:used], _pattern(starts, pairs % used, self.x)
            dots = torch.sparse.sampled_addmm(wanted, columns, columns.T).values()
            products[filled] = dots.cpu().numpy()[which]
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
            columns = standardise(row_sums(self.programs(part), self.x))
            if (stored := self._coordinates(columns)) is None:  # start again, with whole columns
                self.basis, self.columns, self.used = None, self.x.new_zeros((1, len(self.y))), 1
                self.places[1:] = -1
                return self._load(terms)
            self.columns[self.used : self.used + len(part)] = stored
            self.places[part] = self.used + np.arange(len(part))
            self.moments[0, part] = torch.linalg.vector_norm(columns, dim=1).square().cpu().numpy()
            self.moments[1, part] = (columns @ self.y).cpu().numpy()
            self.used += len(part)

    def _coordinates(self, columns: Tensor) -> Tensor | None:
        """`columns` as they are kept; None if the basis cannot grow to hold them."""
        if self.basis is None:
            return columns
        rest = torch.addmm(columns, columns @ self.basis.T, self.basis, alpha=-1)
        while (worst := torch.linalg.vector_norm(rest, dim=1).max(0)).values > 1e-10:
            if len(self.basis) == _MOST_DIRECTIONS:
                return None
            direction = rest[worst.indices] - (self.basis @ rest[worst.indices]) @ self.basis
            direction /= direction.norm()
            self.basis = torch.cat([self.basis, direction[None]])
            rest.addr_(rest @ direction, direction, alpha=-1)
        if (more := len(self.basis) - self.columns.shape[1]) > 0:
            self.columns = torch.nn.functional.pad(self.columns, (0, more))
        return columns @ self.basis.T

    def _make_room(self, needed: Integers, more: int) -> None:
        """Enlarge the cache for `more` columns. Past its limit, it forgets those that are not `needed`."""
        limit = _CACHED // self.columns.shape[1]
        terms = np.flatnonzero(self.places >= 0)
        if self.used + more > limit:
            terms = np.union1d(0, np.intersect1d(terms, needed))
        kept = self.columns[torch.from_numpy(self.places[terms]).to(self.x.device)]
        least = len(terms) + more
        self.columns = self.x.new_empty((max(least, min(2 * least, limit)), kept.shape[1]))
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
