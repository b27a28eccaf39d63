"""Launchers of the fused linear kernels. Every tensor is contiguous, and `x` and `dy` count as matrices."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from tnlearn.compiler.emit import GROUP
from tnlearn.ops.op import Grads
from tnlearn.runtime import tiles
from tnlearn.runtime.basis import Basis, Kernels
from tnlearn.runtime.tiles import Shape, Tile, cdiv


class _Pass(NamedTuple):
    """A launch, but for its tensors."""

    kernel: str
    grid: tuple[int, ...]
    numbers: tuple[int, ...]
    tile: Tile

    def run(self, basis: Basis, *tensors: Tensor | None) -> None:
        basis.launch(
            self.kernel, self.grid, *tensors, *self.numbers, warps=self.tile.warps, stages=self.tile.stages
        )


class _Plan(NamedTuple):
    forward: _Pass
    grad_input: _Pass
    grad_weight: _Pass
    parts: int  # partial sums of the weight gradient
    shared: bool  # whether grad_weight also writes the input gradient


@lru_cache(maxsize=1024)
def plan(
    basis: Basis,
    device: torch.device,
    itemsize: int,
    x_itemsize: int,
    fast: bool,
    size: int,
    n_out: int,
    width: int,
) -> _Plan:
    """The launches for an x of `size` elements and a weight of (n_out, width). Most layers are host-bound."""
    n_in = width // basis.size
    rows, shape = size // n_in, Shape(basis.gpu(device), itemsize, x_itemsize, fast, basis.size, n_in, n_out)

    def make(kernel: str, tile: Tile, grid: tuple[int, ...], *steps: int) -> _Pass:
        return _Pass(kernel, grid, (rows, *steps, n_in, n_out, fast, tile.rows, tile.cols, tile.outs), tile)

    y, dx, dw = tiles.forward(shape), tiles.grad_input(shape), tiles.grad_weight(shape)
    groups, blocks = cdiv(basis.size, GROUP), cdiv(n_in, dw.cols) * cdiv(n_out, dw.outs)
    steps = tiles.steps(shape.gpu, cdiv(rows, dw.rows), blocks * groups, dw.warps)
    parts = cdiv(rows, steps * dw.rows)
    return _Plan(
        make("linear_forward", y, (cdiv(rows, y.rows) * cdiv(n_out, y.outs),)),
        make("linear_grad_input", dx, (cdiv(rows, dx.rows) * cdiv(n_in, dx.cols),)),
        make("linear_grad_weight", dw, (parts * blocks, groups), steps),
        parts,
        tiles.shares_pass(shape, dw),
    )


def _plan_for(basis: Basis, x: Tensor, weight: Tensor, fast: bool) -> _Plan:
    return plan(basis, x.device, weight.itemsize, x.itemsize, fast, x.numel(), *weight.shape)


def forward(basis: Basis, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, fast: bool) -> None:
    _plan_for(basis, x, weight, fast).forward.run(basis, x, weight, bias, y)


def backward(basis: Basis, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor, fast: bool) -> Grads:
    passes = _plan_for(basis, x, weight, fast)
    dx = torch.empty_like(x) if needs[0] else None
    dw = db = None
    if needs[1] or needs[2]:
        parts = empty_parts(weight, passes.parts, dy.shape[-1])
        passes.grad_weight.run(basis, x, weight, dy, dx if passes.shared else None, parts)
        dw, db = torch.empty_like(weight), weight.new_empty(dy.shape[-1]) if needs[2] else None
        sum_parts(basis, parts, dw, db)
    if needs[0] and (dw is None or not passes.shared):
        passes.grad_input.run(basis, x, weight, dy, dx)
    return dx, dw if needs[1] else None, db


def empty_parts(weight: Tensor, count: int, biases: int) -> Tensor:
    """Room for `count` partial sums of a weight gradient, each followed by its bias gradient."""
    dtype = torch.float64 if weight.dtype == torch.float64 else torch.float32
    return weight.new_empty((count, weight.numel() + biases), dtype=dtype)


def sum_parts(kernels: Kernels, parts: Tensor, dw: Tensor, db: Tensor | None) -> None:
    (count, size), weights = parts.shape, dw.numel()
    block_parts, block = (128, 16) if size < 1 << 15 else (8, 256)
    args = (parts, dw, db, count, weights, size - weights, block_parts, block)
    kernels.launch("sum_parts", (cdiv(size, block),), *args)
