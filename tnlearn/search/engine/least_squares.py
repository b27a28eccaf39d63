"""Least squares, and the criteria that weigh a fit against its size."""

import math
from contextlib import AbstractContextManager
from functools import cache
from itertools import compress
from typing import Any

import numpy as np
import torch
from scipy.linalg import solve_triangular
from threadpoolctl import ThreadpoolController
from torch import Tensor

from tnlearn.compiler.backends.bytecode import Floats

RESOLUTION = 1e-12
"""The least share of a variance that a Gram matrix can tell from rounding."""

EXACT = 1e-10
"""The unexplained share below which a fit from a Gram matrix counts as exact."""

_ALL_STEPS = 128  # of a forward selection, after which it stops once it only fits noise

_controller = cache(ThreadpoolController)  # finding the libraries takes milliseconds


def one_blas_thread() -> AbstractContextManager[object]:
    """Keeps NumPy's and SciPy's BLAS in the calling thread: its idle threads spin on the cores that torch needs."""
    return _controller().limit(limits=1, user_api="blas")


def criterion(unexplained: Any, cost: Any, rows: float) -> Any:
    """Lower is better. This is BIC at twice its price, since the best of many terms fits noise well."""
    return rows * np.log(unexplained) + 2 * math.log(rows + 1) * cost


def cost_of_weights(weights: Any, features: int, rows: float) -> Any:
    """The cost in `criterion` of weights that were picked among the features: the extended BIC, as in AICc."""
    each = 0.5 + math.log(features) / math.log(rows + 1)
    return each * weights * rows / np.maximum(rows - weights - 1, 1e-6)


def residual_squares(rows: list[Tensor]) -> Tensor:
    """Gaussian elimination on many Gram matrices at once, whose columns have norm 1 or 0, and the last is y.

    `rows[i]` is row i from the diagonal on, and the axes of the batch follow. They are overwritten.
    """
    for k, top in enumerate(rows[:-1]):
        # A column that the earlier ones explain is passed over.
        ratios = top[1:] / torch.nn.functional.threshold(top[0], RESOLUTION, math.inf)
        for i, row in enumerate(rows[k + 1 :]):
            row.addcmul_(ratios[i], top[1 + i :], value=-1)
    return rows[-1][0]


def stepwise(gram: Floats, outputs: int, features: int, rows: float) -> list[int]:
    """The columns that pay for their weights, by forward selection and then backward elimination.

    Of columns that gain alike, the first is taken. The result has at least one, unless all are zero.

    Args:
        gram: of centred columns of norm 1 or 0, and then of `outputs` targets whose squares sum to 1.
    """

    def score(unexplained: float, size: int) -> float:
        return float(criterion(max(unexplained, EXACT), cost_of_weights(size, features, rows), rows))

    width = len(gram) - outputs
    factor = np.zeros((min(width, max(1, int(0.6 * rows))), len(gram)))  # of Cholesky, for the chosen columns
    pivots, shares = gram.diagonal()[:width].copy(), gram[:width, width:].copy()
    favour, left, chosen = 1 - 1e-6 * np.arange(width) / width, [1.0], []
    for step, row in enumerate(factor):
        gains = np.square(shares).sum(1) / np.maximum(pivots, EXACT)
        best = int(np.where(pivots > EXACT, gains * favour, -1).argmax())
        only_noise = step > _ALL_STEPS and gains[best] * rows < 2 * left[-1]
        if pivots[best] <= EXACT or left[-1] <= EXACT or only_noise:
            break
        row[:] = (gram[best] - factor[:step, best] @ factor[:step]) / math.sqrt(pivots[best])
        pivots -= np.square(row[:width])
        shares -= np.outer(row[:width], row[width:])
        pivots[best] = 0
        chosen.append(best)
        left.append(left[-1] - gains[best])
    if not chosen:
        return []
    size = min(range(1, len(left)), key=lambda size: score(left[size], size))
    unexplained, kept = left[size], np.ones(size, dtype=bool)
    root = solve_triangular(factor[:size, chosen[:size]], np.eye(size))
    inverse, weights = root @ root.T, root @ factor[:size, width:]
    while size > 1:
        losses = np.where(kept, np.square(weights).sum(1) / np.where(kept, inverse.diagonal(), 1), np.inf)
        worst = int(losses.argmin())
        if score(unexplained + losses[worst], size - 1) > score(unexplained, size):
            break
        ratios = inverse[:, worst] / inverse[worst, worst]
        weights -= np.outer(ratios, weights[worst])
        inverse -= np.outer(ratios, inverse[worst])
        unexplained, size, kept[worst] = unexplained + losses[worst], size - 1, False
    return sorted(compress(chosen, kept))


def cross_validated_ridge(columns: Tensor, y: Tensor) -> tuple[Tensor, float]:
    """The (outputs, columns) weights at the penalty that GCV prefers, and its estimate of the unexplained share.

    `columns` is (columns, rows) and `y` is (outputs, rows). Both are centred, and the squares of `y` sum to 1.
    """
    sizes, directions = torch.linalg.eigh(columns @ columns.T)
    shares, sizes = y @ columns.T @ directions, sizes.clamp(min=0)
    penalties = torch.logspace(-10, 3, 27).to(y)[:, None]
    inverses = 1 / (sizes + penalties)
    left = 1 - (inverses * (2 - sizes * inverses)) @ shares.square().sum(0)
    free = (1 - (1 + (sizes * inverses).sum(1)) / y.shape[1]).clamp(min=1e-3)
    least, best = (left.clamp(min=EXACT) / free.square()).min(0)
    return shares * inverses[best] @ directions.T, min(least.item(), 1.0)


def centre(values: Tensor, roots: Tensor) -> Tensor:
    """Take the weighted mean from the last axis, and multiply by `roots`, in place. Their squares sum to 1."""
    return values.sub_((values * roots.square()).sum(-1, True)).mul_(roots)


def standardise(columns: Tensor, roots: Tensor | None) -> Tensor:
    """Give the columns norm 1 in place, once they are centred with `roots`, if any. It returns each one's factor.

    A column that is constant or not finite becomes zeros.
    """
    sizes = torch.maximum(columns.amax(-1, True), -columns.amin(-1, True))  # so that no square overflows
    columns /= sizes
    norms = torch.linalg.vector_norm(
        columns if roots is None else centre(columns, roots), dim=-1, keepdim=True
    )
    norms = torch.where(norms > RESOLUTION, norms, math.inf)
    columns.div_(norms).nan_to_num_(0, 0, 0)
    return (1 / (sizes * norms)).nan_to_num_(0, 0, 0)


def triangle(matrix: Floats) -> Floats:
    """R of the QR factors. It stands for `matrix` in any least-squares problem among its columns."""
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def rounded(values: Any, digits: int) -> Any:
    """A number or an array, to so many significant digits."""
    if isinstance(values, np.ndarray):
        return np.reshape([rounded(value, digits) for value in values.flat], values.shape)
    return float(f"{values:.{digits}g}") + 0.0  # which is never -0
