"""Standardised columns, computed in float64 and in row blocks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_BLOCK = 1 << 17  # elements
_KNEE, _LIMIT = 3.0, 10.0  # in standard deviations: tails grow as a logarithm from the one to the other


def _blocks(rows: int, width: int) -> Iterator[slice]:
    step = max(1, _BLOCK // width)
    return (slice(start, start + step) for start in range(0, rows, step))


def moments(data: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> tuple[Tensor, Tensor]:
    """The weighted mean and standard deviation of each column of `data[rows]`. A constant column's is 0."""
    # Measured from the first row, in units of the largest value, no column cancels or overflows.
    unit = np.maximum(np.abs(data.max(0).astype(np.float64)), np.abs(data.min(0).astype(np.float64)))
    unit = np.ldexp(0.5, np.frexp(unit)[1])
    origin, shares = data[rows[0]] / unit, weights / weights.sum()
    first, second = np.zeros_like(unit), np.zeros_like(unit)
    for block in _blocks(len(rows), data.shape[1]):
        values = data[rows[block]] / unit - origin
        first += np.einsum("r,rc->c", shares[block], values)  # `@` would leave BLAS threads spinning
        second += np.einsum("r,rc,rc->c", shares[block], values, values)
    spread = np.sqrt(np.maximum(second - first**2, 0))
    spread[spread < 1e-15 * np.abs(origin)] = 0  # rounding error, not variation
    return torch.from_numpy((origin + first) * unit), torch.from_numpy(spread * unit)


@dataclass(frozen=True)
class Scaling:
    """(x - mean) / std for each column; then, if they are set, compressed tails and an added `lift`."""

    mean: Tensor
    std: Tensor
    compress: bool = False
    lift: Tensor | None = None

    @classmethod
    def none(cls, width: int) -> Scaling:
        zeros = torch.zeros(width, dtype=torch.float64)
        return cls(zeros, zeros + 1)

    def __call__(self, x: Tensor) -> Tensor:
        """Scale (..., columns), on the device of `x`, to float64."""
        z = (x - self.mean.to(x.device)).div_(torch.where(self.std > 0, self.std, 1).to(x.device))
        if self.compress:
            inner = z.clamp(-_KNEE, _KNEE)
            tail = z.abs().sub_(_KNEE - 1).clamp_(1, math.exp(_LIMIT - _KNEE)).log_()  # log1p is slower
            z = inner.add_(tail.copysign_(inner))
        return z if self.lift is None else z.add_(self.lift.to(x.device))

    def invert(self, z: Tensor) -> Tensor:
        """Undo the mean and the standard deviation."""
        return torch.addcmul(self.mean, z, self.std)

    def table(self, data: np.ndarray, rows: np.ndarray) -> Tensor:
        """`data[rows]` scaled, in float32."""
        table = torch.empty((len(rows), data.shape[1]), dtype=torch.float32)
        for block in _blocks(*table.shape):
            table[block] = self(torch.from_numpy(data[rows[block]]))
        return table
