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
from tnlearn.search.engine.interpolation import RowSums

_CHUNK = {"cpu": 1 << 18, "cuda": 1 << 23}  # values in a chunk of rows


@dataclass(frozen=True)
class Data:
    """X as it was given, and the targets `(y - centre) / scale`, whose squares cannot overflow.

    `rows` picks some of the rows without copying them.
    """

    X: np.ndarray
    y: Floats
    centre: float
    scale: float
    device: torch.device
    rows: Integers | None = None

    @classmethod
    def of(cls, X: np.ndarray, y: Floats, device: torch.device) -> Data:
        centre = float(y[0]) if y.min() == y.max() else float((y / len(y)).sum())
        spread = max(float(y.max()) - centre, centre - float(y.min()))
        # A power of two divides exactly.
        return cls(X, y, centre, math.ldexp(0.5, math.frexp(spread)[1]), device)

    def __len__(self) -> int:
        return len(self.X if self.rows is None else self.rows)

    def take(self, rows: Integers) -> Data:
        return replace(self, rows=np.sort(rows))

    def sample(self, size: int, rng: np.random.Generator) -> Data:
        """At most `size` of the rows."""
        return self if len(self) <= size else self.take(rng.choice(len(self), size, replace=False))

    def tensors(self, part: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """x as (features, rows) and the scaled targets, in float64 on the device."""
        rows = part if self.rows is None else self.rows[part]
        targets = (self.y[rows] - self.centre) / self.scale
        return transposed(self.X[rows], self.device), torch.from_numpy(targets).to(self.device)

    @cached_property
    def row_sums(self) -> RowSums:
        """On all rows at once, which it holds."""
        return RowSums(self.tensors()[0])

    def chunks(self, columns: int) -> Iterator[tuple[Tensor, Tensor]]:
        """`tensors` for one chunk after another, with room for `columns` more values in each row."""
        return map(self.tensors, slices(len(self), self.X.shape[1] + columns, self.device))


def slices(rows: int, width: int, device: torch.device) -> Iterator[slice]:
    step = max(256, _CHUNK[device.type] // width)
    return (slice(start, start + step) for start in range(0, rows, step))


def transposed(X: np.ndarray, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.from_numpy(np.array(X.T, dtype=np.float64, order="C"))
    return torch.from_numpy(np.array(X, order="C")).to(device).double().T.contiguous()


def choose_device(device: str | torch.device | None) -> torch.device:
    """The device that a searcher's `device` means. None is CUDA if there is one."""
    usual = "cuda" if torch.cuda.is_available() else "cpu"
    return read_device("device", usual if device is None else device)
