"""Columns of numbers brought to a common size, in float64."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from torch import Tensor

from tnlearn.estimators.data.columnwise import Columnwise
from tnlearn.estimators.formats import UNRELEASED, check_version

_CHUNK = 1 << 17  # elements
KNEE, _LIMIT = 3.0, 10.0  # in standard deviations: tails grow as a logarithm from the one to the other


def chunks(rows: int, width: int) -> Iterator[slice]:
    step = max(1, _CHUNK // width)
    return (slice(start, start + step) for start in range(0, rows, step))


def spaced(rows: Any, most: int) -> Any:
    """At most so many of `rows`, an array or a tensor, at even steps."""
    return rows[:: math.ceil(len(rows) / most)]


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


@cache
def _standardizing(limited: bool, warped: bool, compress: bool) -> Columnwise:
    return Columnwise(
        f"clamp(z, {-KNEE}, {KNEE}) + {_TAIL} + lift" if compress else "z + lift",
        held="minimum(maximum(x, low), high)" if limited else "x",
        even="where(warp > 0, asinh((held - origin)/unit), held)" if warped else "held",
        z="(even - mean)/std",
    )


DECOMPRESSED = {
    "inner": f"clamp(x - lift, {-KNEE}, {KNEE})",
    "excess": "x - lift - inner",
    "z": "inner + sign(excess)*(exp(abs(excess)) - 1)",
}
"""The parts of a `Columnwise` that give z, the standardised value, from a compressed x, up to the limit."""


@dataclass(frozen=True)
class Scaling:
    """(x - mean) / std for each column. A `std` of infinity makes a column 0, and one of 0 stands for 1.

    Before that, x is held within `limits`, which are (low, high), and becomes asinh((x - origin) / unit), where
    `warps` is (origin, unit) and the unit is not 0. After it come compressed tails and `lift`.
    """

    mean: Tensor
    std: Tensor
    compress: bool = False
    lift: Tensor | None = None
    limits: Tensor | None = None
    warps: Tensor | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "warped" in state:  # its `warps` would be applied to the wrong columns
            check_version("this pickle", UNRELEASED)
        vars(self).update(state)

    @classmethod
    def none(cls, width: int) -> Scaling:
        zeros = torch.zeros(width, dtype=torch.float64)
        return cls(zeros, zeros + 1)

    @property
    def standardizing(self) -> Columnwise:
        """The whole formula, which takes the `settings`."""
        return _standardizing(self.limits is not None, self.warps is not None, self.compress)

    @property
    def settings(self) -> dict[str, Tensor]:
        lift = torch.zeros_like(self.mean) if self.lift is None else self.lift
        settings = {"mean": self.mean, "std": torch.where(self.std > 0, self.std, 1), "lift": lift}
        if self.limits is not None:
            settings.update(low=self.limits[0], high=self.limits[1])
        if self.warps is not None:
            origin, unit = self.warps
            settings.update(origin=origin, unit=torch.where(unit > 0, unit, 1), warp=unit)
        return settings

    def __call__(self, x: Tensor) -> Tensor:
        """Scale (..., columns), on the device of `x`, to float64."""
        return self.standardizing(x.double(), self.settings)

    def part(self, start: int, count: int) -> Scaling:
        """The scaling of so many columns from `start`."""
        own = slice(start, start + count)
        lift, limits, warps = (
            None if each is None else each[..., own] for each in (self.lift, self.limits, self.warps)
        )
        warps = warps if warps is not None and warps.any() else None
        return Scaling(self.mean[own], self.std[own], self.compress, lift, limits, warps)

    @cached_property
    def _in_numpy(self) -> tuple[np.ndarray, np.ndarray]:
        return self.mean.numpy(), self.std.numpy()

    def invert(self, z: Tensor) -> np.ndarray:
        """Undo the mean and the standard deviation."""
        mean, std = self._in_numpy
        return z.numpy() * std + mean
