"""Least squares, and the criteria that weigh a fit against its size."""

import math

import numpy as np
import torch
from torch import Tensor

from tnlearn.compiler.backends.bytecode import Floats

RESOLUTION = 1e-12
"""The least share of a variance that a Gram matrix can tell from rounding."""


def criterion(unexplained: Floats, cost: Floats, rows: int) -> Floats:
    """Lower is better. This is BIC at twice its price, since the best of many terms fits noise well."""
    return rows * np.log(unexplained) + 2 * math.log(rows + 1) * cost


def price(weights: int, rows: int) -> float:
    """What BIC charges for so many weights, for each row, and AICc's correction as they near the rows."""
    correction = 2 * (weights + 1) / max(rows - weights - 1, 1e-6)
    return weights * (math.log(rows + 1) + correction) / rows


def eliminate(gram: Floats) -> Floats:
    """Gaussian elimination, in place, on (k + 1, k + 1, candidates) Gram matrices whose last column is y.

    The columns have unit norm. It returns their inverse pivots: 0 for a column that the earlier ones explain.
    Only the upper triangles are used, and gram[k, k] ends as the residual sum of squares.
    """
    inverses = np.zeros_like(gram[0, 1:])
    for k, inverse in enumerate(inverses):
        np.divide(1, gram[k, k], out=inverse, where=gram[k, k] > RESOLUTION)
        for row in range(k + 1, len(gram)):
            gram[row, row:] -= (gram[k, row] * inverse) * gram[k, row:]
    return inverses


def solve(gram: Floats) -> Floats:
    """The (k, candidates) coefficients for Gram matrices as in `eliminate`, which overwrites them."""
    solution = eliminate(gram)
    for k in reversed(range(len(solution))):
        solution[k] *= gram[k, -1] - (gram[k, k + 1 : -1] * solution[k + 1 :]).sum(0)
    return solution


def standardise(columns: Tensor, centre: bool = True) -> Tensor:
    """Give each of (columns, rows) mean 0 and norm 1, in place; or zeros, if it is constant or not finite."""
    columns /= torch.maximum(columns.amax(1, True), -columns.amin(1, True))  # so that no square overflows
    if centre:
        columns -= columns.mean(1, True)
    norms = torch.linalg.vector_norm(columns, dim=1)
    columns /= norms[:, None]
    return columns.index_fill_(0, (~(norms > RESOLUTION)).nonzero()[:, 0], 0)


def triangle(matrix: Floats) -> Floats:
    """R of the QR factors. It stands for `matrix` in any least-squares problem among its columns."""
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def span(columns: Tensor) -> tuple[Tensor, Tensor]:
    """Orthonormal rows that span (columns, rows) of unit variance, and the map from their coordinates to weights."""
    basis, sizes, directions = torch.linalg.svd(columns.T, full_matrices=False)
    kept = sizes > 1e-11 * math.sqrt(columns.shape[1])
    return basis.T[kept].contiguous(), directions[kept].T / sizes[kept]
