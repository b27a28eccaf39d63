"""From a table's columns, with their gaps, dates and levels, to the numbers that are then scaled."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tnlearn.inputs.columns import FEW_LEVELS, Columns

_PERIODS = (365.2425, 7.0, 1.0)  # days
# Among many levels, one has an indicator if it has so many rows, or fewer if the levels predict the target.
_COMMON, _COMMON_IF_USEFUL = 200, 25
_LEAST_SHARE = 0.01  # of the rows, besides
_SMOOTHING = 10.0  # a level's mean target counts the mean of all rows as so many more of its own
_FOLDS = 5
_SIGNIFICANT = 2.0  # standard errors of a correlation
_SAMPLE = 1 << 14


@dataclass(frozen=True)
class Encoding:
    """The inputs, in the order of these fields. Each refers to columns by their places.

    Attributes:
        numbers: the columns of numbers and dates, whose gaps become `fills`.
        flagged: those that had gaps in training, for an indicator each.
        cycles: (column, period), for the sine and the cosine of a date.
        lookups: (column, table), where the table has a row of inputs for each level, and then one for a gap.
        means: (input, column, target) for each of those inputs that is a level's mean target.
    """

    numbers: list[int]
    fills: Tensor
    flagged: list[int]
    cycles: list[tuple[int, float]]
    lookups: list[tuple[int, Tensor]]
    means: list[tuple[int, int, int]]

    @classmethod
    def of_numbers(cls, fills: Tensor) -> Encoding:
        return cls(list(range(len(fills))), fills, [], [], [], [])

    @cached_property
    def sources(self) -> list[int]:
        """The column that each input comes from."""
        cycles = [column for column, _ in self.cycles for _ in range(2)]
        return [*self.numbers, *self.flagged, *cycles, *(c for c, table in self.lookups for _ in table.T)]

    @property
    def only_fills(self) -> bool:
        """Whether a table without gaps comes out as it went in."""
        return not (self.flagged or self.cycles or self.lookups)

    def __call__(self, x: Tensor) -> Tensor:
        """(..., columns) to (..., inputs) in float64."""
        numbers = x[..., self.numbers] if len(self.numbers) < x.shape[-1] else x
        parts = [torch.where(numbers.isnan(), self.fills.to(x.device), numbers)]
        if self.flagged:
            parts.append(x[..., self.flagged].isnan())
        for column, period in self.cycles:
            angle = x[..., column] % period * (2 * math.pi / period)
            parts.append(torch.stack([angle.sin(), angle.cos()], -1).nan_to_num(0.0))
        for column, table in self.lookups:
            parts.append(looked_up(table.to(x.device), x[..., column]))
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]

    def held_out_means(self, X: np.ndarray, rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The inputs `means` of `X[rows]`, as (rows, means), each from other rows than its own.

        A level with an indicator keeps its one mean. A network that knew both the level and the mean of the
        other folds could work out the targets of the row's own fold.
        """
        found, tables = np.empty((len(rows), len(self.means))), dict(self.lookups)
        for own, (place, column, target) in zip(found.T, self.means):
            table, count = tables[column].numpy(), sum(column == other for _, other, _ in self.means)
            places = _places(X[rows, column], len(table))
            own[:] = np.where(
                table[:, count:].sum(1)[places] > 0,
                table[places, place - self.sources.index(column)],
                _held_out_means(places, len(table), targets[:, target]),
            )
        return found


def looked_up(table: Tensor, places: Tensor) -> Tensor:
    return torch.embedding(table, places.nan_to_num(len(table) - 1).long())


def fit_encoding(
    columns: Columns, X: np.ndarray, rows: np.ndarray, targets: np.ndarray
) -> tuple[Encoding, np.ndarray]:
    """The encoding for the training `rows` of X, whose `targets` are (rows, any), and its `held_out_means`."""
    numbers = [place for place, column in enumerate(columns.each) if column.kind != "category"]
    gaps, sample = np.isnan(X)[rows].any(0), X[rows[:_SAMPLE]].T.astype(np.float64)
    fills, cycles = [], []
    for place in numbers:
        values = X[rows, place] if gaps[place] else sample[place]
        known = values[~np.isnan(values)]
        fills.append(float(np.partition(known, len(known) // 2)[len(known) // 2]) if len(known) else 0.0)
        if columns.each[place].kind != "number" and len(known):
            cycles += [(place, period) for period in _PERIODS if _goes_round(known, period)]
    flagged = [place for place in numbers if gaps[place]]
    width, lookups, means = len(numbers) + len(flagged) + 2 * len(cycles), [], []
    for place, column in enumerate(columns.each):
        if column.kind != "category":
            continue
        size = len(column.levels) + 1
        places = _places(X[rows, place], size)
        counts = np.bincount(places, minlength=size)
        is_many, useful = len(column.levels) > FEW_LEVELS, {}
        for target, values in enumerate(targets.T if is_many else ()):
            if np.ptp(values) and _predicts(_held_out_means(places, size, values), values):
                useful[target] = _means(np.bincount(places, values, size), counts)
        means += [(width + offset, place, target) for offset, target in enumerate(useful)]
        least = max(_COMMON_IF_USEFUL if useful else _COMMON, _LEAST_SHARE * len(rows)) if is_many else 1
        table = np.column_stack([*useful.values(), _indicators(counts, least)]).astype(np.float64)
        table[counts == 0] = table[-1]  # a level that no training row has is a gap
        lookups.append((place, torch.from_numpy(table)))
        width += table.shape[1]
    encoding = Encoding(numbers, torch.tensor(fills, dtype=torch.float64), flagged, cycles, lookups, means)
    return encoding, encoding.held_out_means(X, rows, targets)


def _goes_round(days: np.ndarray, period: float) -> bool:
    return bool(np.ptp(days) >= 0.95 * period and np.ptp(days % period) > 1e-6)


def _places(values: np.ndarray, size: int) -> np.ndarray:
    return np.where(np.isnan(values), size - 1, values).astype(np.intp)


def _indicators(counts: np.ndarray, least: float) -> np.ndarray:
    """(levels, indicators), for the levels with `least` rows or more. Without any, it is one column of zeros."""
    chosen = np.flatnonzero(counts >= least)
    return np.arange(len(counts))[:, None] == chosen if len(chosen) else np.zeros((len(counts), 1))


def _means(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The smoothed mean of each level, from its targets' sum and count, along the last axis.

    These are the values of scikit-learn's `TargetEncoder`, which takes twenty times as long to check and code
    the levels again, and whose folds are seeded differently in each version.
    """
    overall = sums.sum(-1, keepdims=True) / np.maximum(counts.sum(-1, keepdims=True), 1)
    return (sums + _SMOOTHING * overall) / (counts + _SMOOTHING)


def _held_out_means(places: np.ndarray, size: int, target: np.ndarray) -> np.ndarray:
    """For each row, its level's mean in the other folds. The rows are in a random order."""
    keys = np.arange(len(places)) % _FOLDS * size + places
    sums, counts = (np.bincount(keys, each, _FOLDS * size).reshape(_FOLDS, size) for each in (target, None))
    return _means(sums.sum(0) - sums, counts.sum(0) - counts).ravel()[keys]


def _predicts(means: np.ndarray, target: np.ndarray) -> bool:
    """Whether held-out means follow the target more closely than chance would. Those of noise are left out."""
    covariance = np.mean((means - means.mean()) * (target - target.mean()))
    return bool(covariance * math.sqrt(len(target)) > _SIGNIFICANT * means.std() * target.std() > 0)
