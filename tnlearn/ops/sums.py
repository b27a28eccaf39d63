"""Sums over rows. Programs write partial sums, which are added in a fixed order, so runs repeat bit for bit."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tnlearn.compiler.backends.triton import render
from tnlearn.locks import compiled_once
from tnlearn.runtime.kernels import Kernels
from tnlearn.runtime.launcher import Launcher
from tnlearn.runtime.tiles import cdiv

_LARGE = 1 << 21  # elements; below this, a quicker sum is not worth a second launch
_MOST_SUMS = 16  # in one launch


class Parts:
    """`count` partial sums of `weights` numbers, each followed by `biases` more."""

    def __init__(self, kernels: Kernels, itemsize: int, count: int, weights: int, biases: int = 0) -> None:
        size = weights + biases
        self.shape, self.dtype = (count, size), torch.float64 if itemsize == 8 else torch.float32
        rows, cols = (128, 16) if size < 1 << 15 else (8, 256)
        self.add = Launcher(
            kernels, "sum_parts", (cdiv(size, cols),), count, count, weights, biases, rows, cols
        )
        """add(parts, dw, db) fills the totals; db may be None."""

    def empty(self, like: Tensor) -> Tensor:
        return like.new_empty(self.shape, dtype=self.dtype)

    def finish(self, later: "list[Sum] | None", parts: Tensor, dw: Tensor, db: Tensor | None) -> None:
        """`add` now, or leave that to `Totals` if there is a list `later`."""
        if later is None:
            self.add(parts, dw, db)
        else:
            later.append((self, parts, dw, db))


Sum = tuple[Parts, Tensor, Tensor, Tensor | None]
"""A sum that is still to be made: its `Parts`, and the arguments of their `add`."""


class _TotalKernels(Kernels):
    def __init__(self, count: int) -> None:
        self.count = count

    @compiled_once
    def source(self) -> str:
        return render(["totals"], f"The Triton kernel that adds up {self.count} sums.", count=self.count)


total_kernels = lru_cache(maxsize=_MOST_SUMS)(_TotalKernels)


class Totals:
    """Makes the sums of several layers in one launch. Each gets the result that it would get alone."""

    def __init__(self) -> None:
        self._launchers: dict[tuple[Parts, ...], Launcher] = {}

    def __call__(self, sums: Sequence[Sum]) -> None:
        for start in range(0, len(sums), _MOST_SUMS):
            some: Any = sums[start : start + _MOST_SUMS]
            key = tuple([found[0] for found in some])
            if key not in self._launchers:
                grid = (max(parts.add.grid[0] for parts in key), 1, len(key))
                numbers = [number for parts in key for number in parts.add.numbers[1:]]
                self._launchers[key] = Launcher(total_kernels(len(key)), "sum_all_parts", grid, *numbers)
            self._launchers[key](*[tensor for found in some for tensor in found[1:]])


class ColumnSums:
    """The sum of each column of a contiguous (rows, width) matrix, which is a bias's gradient."""

    def __init__(self, kernels: Kernels, itemsize: int, rows: int, width: int) -> None:
        self.is_large, each = rows * width >= _LARGE, 32 * cdiv(rows, 32 * 128)
        self.parts = Parts(kernels, itemsize, cdiv(rows, each), width)
        grid = (cdiv(width, 128), cdiv(rows, each))
        self.fill = Launcher(kernels, "sum_parts", grid, rows, each, width, 0, 32, 128)

    def __call__(self, matrix: Tensor) -> Tensor:
        if not self.is_large:
            return matrix.sum(0, dtype=matrix.dtype)
        parts, total = self.parts.empty(matrix), matrix.new_empty(matrix.shape[1])
        self.fill(matrix, parts, None)
        self.parts.add(parts, total, None)
        return total
