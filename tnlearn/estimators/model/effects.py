"""How much each column of X moves a fitted model's predictions, and along which curve."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnlearn.estimators.data.scaling import chunks, spaced
from tnlearn.estimators.model.fitted import FittedModel
from tnlearn.inputs.columns import Column
from tnlearn.runtime.router import backend

_POINTS = 16  # values of each column
_SAMPLE = 2048
_ROWS, _FEW_ROWS, _BUDGET = 32, 4, 1 << 8  # the budget of rows is shared among columns and networks


class Effect(NamedTuple):
    """What the predictions do as one column is set to each of `values`.

    Attributes:
        curve: the mean prediction, before any scaling is undone, as (values, outputs).
        variance: that of a row's prediction, with the values as frequent as they are in the training rows.
    """

    values: np.ndarray
    curve: Tensor
    variance: float


def _grid(column: Column, sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Values that stand for a column, with any gap last, and the share of the rows that each stands for."""
    values, counts = np.unique(sample, return_counts=True)
    if len(values) <= _POINTS:
        return values, counts / len(sample)
    if column.kind == "category":
        commonest = np.sort(np.argsort(-counts, kind="stable")[:_POINTS])
        return values[commonest], counts[commonest] / counts[commonest].sum()
    known = np.sort(sample[~np.isnan(sample)])
    # Quantiles of the rows and of the different values, since most rows may have one value.
    shares = np.linspace(0.01, 0.99, _POINTS // 2)
    middles = (shares[1:] + shares[:-1]) / 2
    different = values[~np.isnan(values)]
    values = np.union1d(
        known[(shares * len(known)).astype(int)], different[(middles * len(different)).astype(int)]
    )
    counts = np.diff(np.r_[0, np.searchsorted(known, values[1:] / 2 + values[:-1] / 2), len(known)])
    if len(known) < len(sample):
        values, counts = np.r_[values, np.nan], np.r_[counts, len(sample) - len(known)]
    return values, counts / len(sample)


@backend("torch")
@torch.no_grad()
def measure_effects(model: FittedModel, X: np.ndarray, rows: np.ndarray) -> list[Effect]:
    """The effect of each column of X, with the other columns as in a few of `rows`."""
    sample = X[spaced(rows, _SAMPLE)].astype(np.float64)
    networks = sum(member.weight > 0 for member in model.members)
    count = int(np.clip(_BUDGET // (X.shape[1] * networks), _FEW_ROWS, _ROWS))
    around, network, effects = spaced(sample, count), model.module(), []
    grids = [_grid(column, values) for column, values in zip(model.features.columns.each, sample.T)]
    for chunk in chunks(len(grids), _POINTS * len(around) * max(model.architecture.sizes)):
        places = range(len(grids))[chunk]
        varied = np.concatenate([_varied(around, place, grids[place][0]) for place in places])
        outputs = network(model.features(torch.from_numpy(varied)).float())
        found = model.loss.predictions(outputs).unflatten(0, (-1, len(around)))
        usual = found.nan_to_num(0.0, 0.0, 0.0).mean((0, 1))
        found = torch.where(found.isfinite(), found, usual)  # a value may be outside a term's domain
        for (values, shares), own in zip(grids[chunk], found.split([len(grid) for grid, _ in grids[chunk]])):
            moved = (own - own[:1]).double().numpy()
            variance = np.einsum("v,vro->", shares, (moved - np.einsum("v,vro->ro", shares, moved)) ** 2)
            effects.append(Effect(values, own.mean(1), float(variance) / len(around)))
    return effects


def _varied(around: np.ndarray, place: int, values: np.ndarray) -> np.ndarray:
    rows = np.tile(around, (len(values), 1))
    rows[:, place] = values.repeat(len(around))
    return rows


def importances(effects: Sequence[Effect]) -> np.ndarray:
    """Each column's share of the summed variances."""
    variances = np.array([effect.variance for effect in effects])
    return variances / (variances.sum() or 1)
