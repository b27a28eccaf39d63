"""The rows that a search fits, handed to its device a chunk at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tnlearn.compiler.backends.bytecode import Floats, Integers
from tnlearn.inputs.devices import read_device

_CHUNK = {"cpu": 1 << 18, "cuda": 1 << 23}  # values in a chunk of rows
_FEW_ROWS = 30


@dataclass(frozen=True)
class Data:
    """X as it was given, and the targets `(y - centre) / scale`, whose squares cannot overflow.

    Attributes:
        weights: one for each row of X, or None.
        outputs: 1, or the number of classes if there are three or more. y then holds their places.
        rows: picks some of the rows without copying them.
    """

    X: np.ndarray
    y: Floats
    centre: float
    scale: float
    device: torch.device
    weights: Floats | None = None
    outputs: int = 1
    rows: Integers | None = None

    @classmethod
    def of(
        cls, X: np.ndarray, y: Floats, device: torch.device, weights: Floats | None = None, classes: int = 0
    ) -> Data:
        rows = None if weights is None or weights.all() else np.flatnonzero(weights)
        seen = slice(None) if rows is None else rows
        weights = None if weights is None or not np.ptp(weights[seen]) else weights / weights.max()
        if classes > 2:
            return cls(X, y, 0.0, 1.0, device, weights, classes, rows)
        low, high = float(y[seen].min()), float(y[seen].max())
        centre = low if low == high else float((y[seen] / len(y[seen])).sum())
        # A power of two divides exactly.
        scale = math.ldexp(0.5, math.frexp(max(high - centre, centre - low))[1])
        return cls(X, y, centre, scale, device, weights, 1, rows)

    @property
    def features(self) -> int:
        return int(self.X.shape[1])

    @cached_property
    def effective_rows(self) -> float:
        """How many rows of equal weight would tell as much.

        By Kish's count, one heavy row makes all others worth nothing, and no term could pay. So up to `_FEW_ROWS`
        rows, the count for the weights' square roots is taken.
        """
        if self.weights is None:
            return len(self)
        weights = self.weights[self._rows(slice(None))]
        milder = float(np.sqrt(weights).sum() ** 2 / weights.sum())
        return max(float(weights.sum() ** 2 / (weights @ weights)), min(milder, _FEW_ROWS))

    def __len__(self) -> int:
        return len(self.X if self.rows is None else self.rows)

    def take(self, rows: Integers) -> Data:
        return replace(self, rows=np.sort(rows if self.rows is None else self.rows[rows]))

    def sample(self, size: int, rng: np.random.Generator) -> Data:
        """At most `size` of the rows."""
        return self if len(self) <= size else self.take(rng.choice(len(self), size, replace=False))

    def inputs(self, part: slice = slice(None)) -> Tensor:
        """(features, rows), in float64 on the device."""
        return transposed(self.X[self._rows(part)], self.device)

    def targets(self, part: slice = slice(None)) -> Tensor:
        """(outputs, rows): y as it is scaled, or for each class whether the row has it."""
        y = self.y[self._rows(part)][None]
        values = (
            (y - self.centre) / self.scale if self.outputs == 1 else y == np.arange(self.outputs)[:, None]
        )
        return torch.from_numpy(values).to(self.device, torch.float64)

    def roots(self, part: slice = slice(None)) -> Tensor | None:
        """The square roots of these rows' weights."""
        if self.weights is None:
            return None
        return torch.from_numpy(self.weights[self._rows(part)] ** 0.5).to(self.device)

    def unit_roots(self) -> Tensor:
        """The square roots of weights that sum to 1."""
        if (roots := self.roots()) is None:
            return torch.full((len(self),), len(self) ** -0.5, dtype=torch.float64, device=self.device)
        return roots / roots.norm()

    def chunks(self, columns: int) -> Iterator[slice]:
        """Parts of the rows, with room for `columns` more values in each."""
        return slices(len(self), self.features + columns, self.device, 2 * columns)

    def _rows(self, part: slice) -> slice | Integers:
        return part if self.rows is None else self.rows[part]


def slices(rows: int, width: int, device: torch.device, least: int = 0) -> Iterator[slice]:
    step = max(256, least, _CHUNK[device.type] // width)
    return (slice(start, start + step) for start in range(0, rows, step))


def transposed(X: np.ndarray, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.from_numpy(np.array(X.T, dtype=np.float64, order="C"))
    return torch.from_numpy(np.array(X, order="C")).to(device).double().T.contiguous()


def choose_device(device: str | torch.device | None) -> torch.device:
    """The device that a searcher's `device` means. None is CUDA if there is one."""
    usual = "cuda" if torch.cuda.is_available() else "cpu"
    return read_device("device", usual if device is None else device)
