"""All rows reduced to one QR factor, on which any subset of the columns is fitted exactly.

A Gram matrix squares the condition number, which is too much for powers of features that lie far from zero.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import solve_triangular
from torch import Tensor

from tnlearn.compiler.backends.bytecode import Floats
from tnlearn.search.engine.data import Data
from tnlearn.search.engine.least_squares import rounded, triangle

_ROUNDING = 2e-15  # relative to the size of a column


class Solution(NamedTuple):
    """In the units of the data: (outputs, columns) coefficients and (outputs,) intercepts, and how they fit."""

    coefficients: Floats
    intercepts: Floats
    r2: float
    mse: float


class Factor:
    """Least squares among `width` columns, in memory that does not grow with the rows.

    Args:
        columns: from x to its (width, rows) columns.
        split: the rows of `data` in parts, for a caller that needs a factor of each.

    Attributes:
        matrix: R for [1, columns, targets], each of them shifted and scaled.
        parts: the same for each part.
        finite: whether each column is finite on all rows. One that is not is zero in `matrix`.
        spreads: the norm of each column and target about its mean.
        noise: what is left of each of them below this norm is rounding.
    """

    def __init__(
        self, columns: Callable[[Tensor], Tensor], width: int, data: Data, split: Sequence[Data] = ()
    ) -> None:
        self.data, self.width, size = data, width, 1 + width + data.outputs
        factors = torch.zeros((len(split) or 1, size, size), dtype=torch.float64, device=data.device)
        finite = torch.ones(width, dtype=torch.bool, device=data.device)
        scales = shifts = None
        for factor, part in zip(factors, split or [data]):
            for rows in part.chunks(size):
                x, y = part.inputs(rows), part.targets(rows)
                values = columns(x)
                if scales is None or shifts is None:  # the first chunk sets the units of all
                    sizes = values.abs().amax(1, keepdim=True).nan_to_num(0, 0)
                    scales = torch.where(sizes > 1e-300, sizes.log2().floor().exp2(), 1)
                    shifts = (values / scales).mean(1, keepdim=True).nan_to_num(0, 0, 0)
                stacked = x.new_empty((size, size + x.shape[1]))
                stacked[:, :size], stacked[0, size:], stacked[1 + width :, size:] = factor.T, 1, y
                finite &= torch.linalg.vector_norm(values.div_(scales).sub_(shifts), dim=1) < 1e100
                stacked[1 : 1 + width, size:] = values.index_fill_(0, (~finite).nonzero()[:, 0], 0)
                if (roots := part.roots(rows)) is not None:
                    stacked[:, size:] *= roots
                factor.copy_(torch.linalg.qr(stacked.T, mode="r").R)
        assert scales is not None and shifts is not None
        self.scales, self.shifts, self.finite = (t.flatten().cpu().numpy() for t in (scales, shifts, finite))
        self.parts = factors.cpu().numpy() * np.r_[1, self.finite, [1] * data.outputs]
        self.matrix = triangle(np.vstack(self.parts)) if split else self.parts[0]
        self.mass = float(self.matrix[0, 0]) ** 2  # the rows, or the sum of their weights
        levels = np.r_[self.shifts, [data.centre / data.scale] * data.outputs] * math.sqrt(self.mass)
        self.noise = _ROUNDING * np.hypot(np.linalg.norm(self.matrix[:, 1:], axis=0), levels) + 1e-150
        self.spreads = np.linalg.norm(self.matrix[1:, 1:], axis=0)
        self.total = float(np.square(self.spreads[width:]).sum())

    def penalties(self, alpha: float) -> Floats:
        """Ridge regression's, for each column as it is scaled here."""
        # A column of less than unit variance is penalised as if scaled up to it, or small units would erase it.
        deviations = self.spreads[: self.width] / math.sqrt(self.mass)
        return alpha * self.mass / len(self.data) * np.minimum(1 / self.scales, deviations) ** 2

    def solve(self, chosen: Sequence[int], alpha: float = 0.0) -> Solution | None:
        """The fit of these columns with the ridge penalty `alpha`, if its coefficients are finite."""
        chosen, data, size = list(chosen), self.data, 1 + len(chosen)
        design, y = self.matrix[:, [0, *(1 + column for column in chosen)]], self.matrix[:, 1 + self.width :]
        system = np.hstack([design, y])
        if alpha:
            ridge = np.diag(np.sqrt(self.penalties(alpha)[chosen]))
            system = np.vstack([system, np.pad(ridge, ((0, 0), (1, data.outputs)))])
        reduced = triangle(system)
        exact = solve_triangular(reduced[:size, :size], reduced[:size, size:])
        scales, shifts, noise = self.scales[chosen, None], self.shifts[chosen], self.noise[-1]

        def squares(weights: Floats) -> float:
            return float(np.square(design @ weights - y).sum())

        # Take the fewest digits that move the fit by under a tenth of its standard error. Where the only noise
        # is that of data saved in float32, a few standard errors give back the round numbers that made it.
        is_exact = squares(exact) < 1e-12 * self.total
        slack = squares(exact) / max(len(data), 100) * (30 if is_exact else 0.01) + (30 * noise) ** 2
        with np.errstate(all="ignore"):
            for digits in range(4, 18):
                coefficients = rounded(exact[1:] * data.scale / scales, digits)
                weights = coefficients * scales / data.scale
                level = exact[0] + design[0, 1:] @ (exact[1:] - weights) / design[0, 0]
                offsets = data.centre + data.scale * (level - shifts @ weights)
                errors = np.abs(offsets / data.scale) * math.sqrt(self.mass)
                negligible = (errors <= 1e-7 * math.sqrt(self.total) + 10 * noise) & (errors**2 <= slack)
                intercepts = np.where(negligible, 0.0, rounded(offsets, digits))
                weights = np.vstack([level + (intercepts - offsets) / data.scale, weights])
                if np.square(design @ (weights - exact)).sum() <= slack:
                    break
        if not np.isfinite(weights).all():
            return None
        left = squares(weights)
        mse = left / self.mass * data.scale * data.scale
        return Solution(coefficients.T, intercepts, 1 - left / self.total if self.total else 1.0, mse)
