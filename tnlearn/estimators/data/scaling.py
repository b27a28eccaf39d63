"""Columns of numbers brought to a common size, in float64."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from torch import Tensor

from tnlearn.estimators.data.columnwise import Columnwise

_CHUNK = 1 << 17  # elements
KNEE, _LIMIT = 3.0, 10.0  # in standard deviations: tails grow as a logarithm from the one to the other


def chunks(rows: int, width: int) -> Iterator[slice]:
    step = max(1, _CHUNK // width)
    return (slice(start, start + step) for start in range(0, rows, step))


def is_indicator(x: Tensor) -> Tensor:
    """Marks the columns of `x` that have two values or one. A straight line is every curve that they can have."""
    low, high = x.aminmax(dim=0)
    return ((x == low) | (x == high)).all(0)


def magnitude(data: np.ndarray) -> np.ndarray:
    """A power of two near each column's largest value. Dividing by it is exact, and no square then overflows."""
    largest = np.maximum(np.abs(data.max(0).astype(np.float64)), np.abs(data.min(0).astype(np.float64)))
    return np.ldexp(0.5, np.frexp(largest)[1])


def moments(data: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> tuple[Tensor, Tensor]:
    """The weighted mean and standard deviation of each column of `data[rows]`. A constant column's is 0."""
    unit = magnitude(data)
    origin, shares = data[rows[0]] / unit, weights / weights.sum()  # measured from a row, no column cancels
    first, second = np.zeros_like(unit), np.zeros_like(unit)
    for chunk in chunks(len(rows), data.shape[1]):
        values = data[rows[chunk]] / unit - origin
        first += np.einsum("r,rc->c", shares[chunk], values)  # `@` would leave BLAS threads spinning
        second += np.einsum("r,rc,rc->c", shares[chunk], values, values)
    spread = np.sqrt(np.maximum(second - first**2, 0))
    spread[spread < 1e-15 * np.abs(origin)] = 0  # rounding error, not variation
    return torch.from_numpy((origin + first) * unit), torch.from_numpy(spread * unit)


def plain_scaling(imputer: SimpleImputer, scaler: StandardScaler | MinMaxScaler) -> list[list[float]]:
    """For each column of a fitted pair, its fill, and the numbers of (x - centre) * factor + offset."""
    zeros = np.zeros_like(scaler.scale_)
    if isinstance(scaler, StandardScaler):
        return np.c_[imputer.statistics_, scaler.mean_, 1 / scaler.scale_, zeros].tolist()
    return np.c_[imputer.statistics_, zeros, scaler.scale_, scaler.min_].tolist()


_TAIL = f"copysign(log(clamp(abs(z) - {KNEE - 1}, 1, {math.exp(_LIMIT - KNEE)})), z)"  # log1p is slower
_STANDARD = Columnwise("(x - mean)/std + lift")
_COMPRESSED = Columnwise(f"clamp(z, {-KNEE}, {KNEE}) + {_TAIL} + lift", z="(x - mean)/std")

DECOMPRESSED = {
    "inner": f"clamp(x - lift, {-KNEE}, {KNEE})",
    "excess": "x - lift - inner",
    "z": "inner + sign(excess)*(exp(abs(excess)) - 1)",
}
"""The parts of a `Columnwise` that give z, the standardised value, from a compressed x, up to the limit."""


@dataclass(frozen=True)
class Scaling:
    """(x - mean) / std for each column. A `std` of infinity makes a column 0, and one of 0 stands for 1.

    Before that, if they are set, x is held within `limits`, of (2, columns), and the columns `warped` become
    asinh((x - origin) / unit), where `warps` is (origin, unit). After it come compressed tails and `lift`.
    """

    mean: Tensor
    std: Tensor
    compress: bool = False
    lift: Tensor | None = None
    limits: Tensor | None = None
    warped: Tensor | None = None
    warps: Tensor | None = None

    @classmethod
    def none(cls, width: int) -> Scaling:
        zeros = torch.zeros(width, dtype=torch.float64)
        return cls(zeros, zeros + 1)

    @property
    def is_standard(self) -> bool:
        """Whether `shaped` changes nothing."""
        return self.limits is None and self.warped is None

    @property
    def standardizing(self) -> Columnwise:
        """All that comes after `shaped`, given the `settings`."""
        return _COMPRESSED if self.compress else _STANDARD

    @property
    def settings(self) -> dict[str, Tensor]:
        lift = torch.zeros_like(self.mean) if self.lift is None else self.lift
        return {"mean": self.mean, "std": torch.where(self.std > 0, self.std, 1), "lift": lift}

    def shaped(self, x: Tensor) -> Tensor:
        """x within its limits and warped, in float64."""
        x, device = x.double(), x.device
        if self.limits is not None:
            x = x.clamp(*self.limits.to(device))
        if self.warped is not None and self.warps is not None:
            columns, (origin, unit) = self.warped.to(device), self.warps.to(device)
            x = x.index_copy(-1, columns, ((x.index_select(-1, columns) - origin) / unit).asinh())
        return x

    def __call__(self, x: Tensor) -> Tensor:
        """Scale (..., columns), on the device of `x`, to float64."""
        return self.standardizing(self.shaped(x), self.settings)

    def part(self, start: int, count: int) -> Scaling:
        """The scaling of so many columns from `start`."""
        own = slice(start, start + count)
        lift, limits = (None if each is None else each[..., own] for each in (self.lift, self.limits))
        if self.warped is None or self.warps is None:
            return Scaling(self.mean[own], self.std[own], self.compress, lift, limits)
        inside = (self.warped >= start) & (self.warped < start + count)
        warps = self.warped[inside] - start, self.warps[:, inside]
        return Scaling(self.mean[own], self.std[own], self.compress, lift, limits, *warps)

    def invert(self, z: Tensor) -> Tensor:
        """Undo the mean and the standard deviation."""
        return torch.addcmul(self.mean, z, self.std)
