"""Scalings that sentinels, outliers and heavy tails do not flatten. They are chosen on a sample of rows."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtri

from tnlearn.estimators.data.scaling import Scaling, magnitude

_GAP = 5.0  # a value is an outlier past an empty stretch so many times as wide as all that lies before it
_SHARES = np.linspace(0.01, 0.99, 50)
_NORMAL = ndtri(_SHARES)[:, None]
_UNITS = 4.0 ** -np.arange(8)  # of a warp, in interquartile ranges, mildest first
_WORTHWHILE, _AS_GOOD = 0.08, 0.01  # in the R² of a column's quantiles against normal ones


class _Choice(NamedTuple):
    """The scaling of one column. A `unit` of 0 means that it is not warped."""

    mean: float
    std: float
    origin: float = 0.0
    unit: float = 0.0


def edges(values: np.ndarray) -> tuple[float, float]:
    """The least and the greatest of `values` that are not outliers.

    Each value counts once, so a sentinel such as -999 is an outlier however many rows have it.
    """
    distinct = np.unique(values)
    quarter = len(distinct) // 4
    first, last = quarter, len(distinct) - 1 - quarter
    gaps = np.diff(distinct)
    if last > first:
        above = np.flatnonzero(gaps[last:] > _GAP * (distinct[last:-1] - distinct[first]))
        last = last + above[0] if len(above) else len(distinct) - 1
        below = np.flatnonzero(gaps[:first] > _GAP * (distinct[last] - distinct[1 : first + 1]))
        first = below[-1] + 1 if len(below) else 0
    return distinct[first], distinct[last]


def _r2(columns: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The squared correlation of each of `columns` with the one of `others` that it follows best."""
    a, b = columns - columns.mean(0), others - others.mean(0)
    norms = np.outer((a * a).sum(0), (b * b).sum(0))
    return (np.einsum("ra,rb->ab", a, b) ** 2 / np.maximum(norms, 1e-300)).max(1)


def _warp(values: np.ndarray) -> tuple[float, float] | None:
    """The origin and unit of the mildest asinh that makes `values` about as normal as any does, if one helps."""
    ordered = np.sort(values)
    quantiles = ordered[(_SHARES * len(ordered)).astype(int), None]
    plain = _r2(quantiles, _NORMAL)[0]
    if plain > 1 - _WORTHWHILE:
        return None
    distinct = np.unique(ordered)
    spread = distinct[len(distinct) * 3 // 4] - distinct[len(distinct) // 4]
    origins = np.tile([ordered[len(ordered) // 2], ordered[0], ordered[-1]], len(_UNITS))
    units = np.repeat(_UNITS * spread, 3)
    fits = _r2(np.arcsinh((quantiles - origins) / units), _NORMAL)
    best = np.argmax(fits >= fits.max() - _AS_GOOD)
    return (origins[best], units[best]) if fits[best] > plain + _WORTHWHILE else None


def _choose(values: np.ndarray, targets: np.ndarray) -> _Choice:
    size = float(magnitude(values))
    values = values / size
    low, high = edges(values)
    inside = (values >= low) & (values <= high)
    values = values[inside]
    if high - low <= 1e-15 * abs(low):  # constant, but for rounding error
        return _Choice(low * size, 0.0)
    if ((values == low) | (values == high)).all():  # an indicator
        return _Choice(low * size, (high - low) * size)
    if warp := _warp(values):
        warped = np.arcsinh((values - warp[0]) / warp[1])
        plain_fit, warped_fit = _r2(np.c_[values, warped], targets[inside])
        if plain_fit < warped_fit + 4 / len(values):  # a target that is linear in the column keeps it so
            return _Choice(warped.mean(), warped.std(), warp[0] * size, warp[1] * size)
    return _Choice(values.mean() * size, values.std() * size)


def robust_scaling(sample: np.ndarray, targets: np.ndarray) -> Scaling:
    """Gives each column of `sample` a mean of 0 and a deviation of 1, outliers aside. Two values become 0 and 1."""
    mean, std, origin, unit = torch.tensor(
        [_choose(values, targets) for values in sample.T.copy()], dtype=torch.float64
    ).T.contiguous()
    warped = unit.nonzero()[:, 0]
    if not len(warped):
        return Scaling(mean, std, compress=True)
    return Scaling(mean, std, compress=True, warped=warped, warps=torch.stack([origin, unit])[:, warped])


def given_scaling(sample: np.ndarray) -> Scaling:
    """Leaves each column as it is, up to one range past its edges. A constant one becomes 0."""
    low, high = torch.tensor([edges(values) for values in sample.T], dtype=torch.float64).T
    varies = high > low
    reach = torch.where(varies, high - low, torch.inf)
    return Scaling(low * ~varies, varies.double(), limits=torch.stack([low - reach, high + reach]))


def robust_moments(sample: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """The median of each column, and the deviation of a normal column that lies as close to it."""
    median = np.median(sample, 0)
    distances = np.abs(sample - median)
    spread = [1.4826 * np.median(each[each > 0]) if each.any() else 0.0 for each in distances.T]
    return torch.from_numpy(median), torch.tensor(spread, dtype=torch.float64)
