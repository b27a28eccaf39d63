"""The fits that are refused before they start: one too large for the memory, and one that goes on in other units."""

import math
import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tnlearn.estimators.data.scaling import Scaling
from tnlearn.estimators.model.effects import Effect
from tnlearn.estimators.model.fitted import FittedModel
from tnlearn.estimators.model.trend import Trend
from tnlearn.estimators.training.flat import FlatNetworks
from tnlearn.estimators.training.preparing import Prepared
from tnlearn.runtime.router import backend

_COPIES = 12  # of the weights: the start, the best, the average, the gradient, the moments, the rates...
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_SAMPLE, _ENOUGH, _ENOUGH_NONZERO = 4096, 30, 15  # rows
_FAR, _FAR_SCALED = 6.0, 4.4  # deviations, and the same once their tails are compressed
_POINT = 0.02  # deviations
_DWARFS, _SHRUNK = 20.0, 10.0  # ratios of sizes


def _capacity(device: torch.device) -> float:
    """The bytes of memory that a device has, used or not."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    if not hasattr(os, "sysconf"):  # Windows, which refuses an allocation at once
        return math.inf
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return min(
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), math.inf if limit == "max" else int(limit)
    )


def check_memory(flat: FlatNetworks, rows: int, batch_size: int, device: torch.device) -> None:
    weights, sizes = flat.members * flat.size, flat.architecture.sizes
    activations = 3 * min(rows, batch_size) * (flat.prepared_width + flat.members * sum(sizes[1:]))
    training, table = _COPIES * weights + activations, rows * sizes[0]
    host = training if device.type == "cpu" else 4 * weights
    for place, numbers in ((device, training), (torch.device("cpu"), host + table)):
        if 4 * numbers > (room := _capacity(place)):
            raise ValueError(
                f"training {weights:,} weights on {rows:,} rows takes about {4 * numbers / 1e9:,.1f} GB, and "
                f"{place} has {room / 1e9:,.1f} GB; use a smaller layers_list or batch_size, or fewer rows"
            )


def _pressed(x: Tensor, scaling: Scaling) -> Tensor:
    """Marks the inputs that the scaling presses into its tails; or all, if it presses them into a point."""
    spread = x.std(0, correction=0)
    if scaling.limits is not None:
        low, high = scaling.limits.float()
        far, spread = ((x <= low) | (x >= high)).float().mean(0) > 0.5, 12 * spread / (high - low)
    else:
        far = (x if scaling.lift is None else x - scaling.lift).abs().median(0).values > _FAR_SCALED
    return far | (spread > 0) if spread.max() < _POINT else far


def _has_shrunk(values: np.ndarray, before: Effect) -> bool:
    """Whether a column's larger values are far smaller than its smaller values were.

    A narrow spread alone would not tell, since a short stretch of time has one too. Nor would a few values
    among zeros, which may be small by chance.
    """
    new, old = (np.unique(sizes[sizes > 0]) for sizes in (np.abs(values), np.abs(before.values)))
    is_enough = np.count_nonzero(np.abs(values) > 0) >= _ENOUGH_NONZERO
    return bool(is_enough and len(old) and _SHRUNK * new[len(new) * 9 // 10] < old[len(old) // 4])


@backend("torch")
def _dwarfs(trend: Trend, x: Tensor, y: Tensor) -> bool:
    """Whether the trend varies far more over the rows `x` than their targets do."""
    spread = y[: len(x)].std(0)
    return bool(((spread > 0) & (trend(x).std(0) > _DWARFS * spread)).any())


def check_units(start: FittedModel, prepared: Prepared, X: np.ndarray, rows: np.ndarray, y: Tensor) -> None:
    """`prepared` and the encoded targets `y` are those of the training `rows` of X."""
    features, x = prepared.features, prepared.x[:_SAMPLE]
    columns, is_enough = features.columns.each, len(x) >= _ENOUGH
    places = {features.encoding.sources[place] for place in _pressed(x, features.scaling).nonzero()[:, 0]}
    if is_enough and start.effects:
        each = enumerate(zip(columns, X[rows[:_SAMPLE]].T, start.effects))
        places |= {
            i
            for i, (column, values, before) in each
            if column.kind == "number" and _has_shrunk(values, before)
        }
    names = [f"feature {columns[place].name!r}" for place in sorted(places)[:5]]
    is_far = torch.is_floating_point(y) and y.abs().median() > _FAR
    if is_far or (not names and is_enough and prepared.trend and _dwarfs(prepared.trend, x, y)):
        names.append("y")
    if names:
        raise ValueError(
            f"this fit goes on from fitted or loaded weights, but the values of {', '.join(names)} are far from "
            "those that they were trained on; to start afresh, fit sklearn.clone(estimator)"
        )
