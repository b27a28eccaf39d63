"""Sums over rows. Programs write partial sums, which are added in a fixed order, so runs repeat bit for bit."""

import torch
from torch import Tensor

from tnlearn.runtime.kernels import Kernels
from tnlearn.runtime.launcher import Launcher
from tnlearn.runtime.tiles import cdiv

_LARGE = 1 << 21  # elements; below this, a quicker sum is not worth a second launch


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
