"""Scalings that sentinels, outliers and heavy tails do not flatten. They are chosen on a sample of rows."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtri

from tnlearn.estimators.data.scaling import Scaling, magnitude

_GAP = 5.0  # a value is an outlier past an empty stretch so many times as wide as all that lies before it
_FEW_CODES, _CODE_GAP = 8, 30.0  # among fewer whole numbers, the stretch is measured from the commonest two
_TELLING = 12.0  # rows times R², which chance seldom reaches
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


@np.errstate(over="ignore")
def edges(values: np.ndarray) -> tuple[float, float]:
    """The least and the greatest of `values` that are not outliers.

    Each value counts once, so a sentinel such as -999 is an outlier however many rows have it.
    """
    distinct, counts = np.unique(values, return_counts=True)
    if 2 < len(distinct) < _FEW_CODES and not (distinct % 1).any():  # their middle half may hold a sentinel
        pair = int(np.argmax((counts[1:] + counts[:-1]) / np.diff(distinct)))
        distinct = _up_to_gaps(distinct, pair, pair + 1, _CODE_GAP)
    quarter = len(distinct) // 4
    distinct = _up_to_gaps(distinct, quarter, len(distinct) - 1 - quarter, _GAP)
    return distinct[0], distinct[-1]


def _up_to_gaps(distinct: np.ndarray, first: int, last: int, factor: float) -> np.ndarray:
    """The sorted values from `first` to `last`, and on either side up to the first wide stretch."""
    gaps = np.diff(distinct)
    above = np.flatnonzero(gaps[last:] > factor * (distinct[last:-1] - distinct[first]))
    last = last + above[0] if len(above) else len(distinct) - 1
    below = np.flatnonzero(gaps[:first] > factor * (distinct[last] - distinct[1 : first + 1]))
    return distinct[below[-1] + 1 if len(below) else 0 : last + 1]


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


def _warped(values: np.ndarray, origin: float, unit: float, size: float) -> _Choice:
    warped = np.arcsinh((values - origin) / unit)
    return _Choice(warped.mean(), warped.std(), origin * size, unit * size)


def _is_telling(values: np.ndarray, targets: np.ndarray) -> bool:
    """Whether the targets rise or fall along these values. Outliers of which that holds are real."""
    distinct, ranks = np.unique(values, return_inverse=True)
    return len(distinct) > 2 and _r2(ranks[:, None], targets)[0] * len(values) > _TELLING


def _choose(values: np.ndarray, targets: np.ndarray) -> _Choice:
    least, most = edges(values)
    inside = (values >= least) & (values <= most)
    groups = [side for side in (values < least, values > most) if _is_telling(values[side], targets[side])]
    kept = np.any([inside, *groups], 0)
    size = float(magnitude(values[kept]))
    values, low, high = values[kept] / size, least / size, most / size
    if groups:
        # Unless the targets are linear throughout, each group that they follow keeps some of the scale.
        inside, targets = inside[kept], targets[kept]
        if _is_telling(values[inside], targets[inside]) and _r2(values[:, None], targets)[0] < 1 - _AS_GOOD:
            return _warped(values, (low + high) / 2, (high - low) / 2, size)
    elif high - low <= 1e-15 * abs(low):  # constant, but for rounding error
        return _Choice(least, 0.0)
    elif ((values == low) | (values == high)).all():  # an indicator
        return _Choice(least, (high - low) * size)
    elif warp := _warp(values):
        warped = np.arcsinh((values - warp[0]) / warp[1])
        plain_fit, warped_fit = _r2(np.c_[values, warped], targets[kept])
        if plain_fit < warped_fit + 4 / len(values):  # a target that is linear in the column keeps it so
            return _warped(values, *warp, size)
    return _Choice(values.mean() * size, values.std() * size)


def robust_scaling(sample: np.ndarray, targets: np.ndarray) -> Scaling:
    """Gives each column of `sample` a mean of 0 and a deviation of 1, outliers aside. Two values become 0 and 1."""
    mean, std, origin, unit = torch.tensor(
        [_choose(values, targets) for values in sample.T.copy()], dtype=torch.float64
    ).T.contiguous()
    return Scaling(mean, std, compress=True, warps=torch.stack([origin, unit]) if unit.any() else None)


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


def quantiles(columns: torch.Tensor, weights: torch.Tensor, levels: tuple[float, ...]) -> torch.Tensor:
    """The weighted quantile of each of `columns`, at one level for all or at a level for each."""
    ordered, order = columns.sort(0)
    places = (weights[order].cumsum(0)[:-1] < weights.new_tensor(levels) * weights.sum()).sum(0)
    return ordered.gather(0, places[None])[0]
