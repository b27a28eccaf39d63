"""Launchers of the fused linear kernels. Every tensor is contiguous, and `x` and `dy` count as matrices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tnlearn.compiler.emit import GROUP
from tnlearn.ops.op import Grads
from tnlearn.runtime import tiles
from tnlearn.runtime.basis import Basis, Kernels
from tnlearn.runtime.tiles import Shape, Tile, cdiv


def shape_of(basis: Basis, x: Tensor, weight: Tensor, fast: bool) -> Shape:
    return Shape(basis.gpu(x.device), weight.itemsize, x.itemsize, fast, basis.size, x.shape[-1], weight.shape[0])


def forward(basis: Basis, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, fast: bool) -> None:
    shape = shape_of(basis, x, weight, fast)
    rows, tile = x.numel() // shape.n_in, tiles.forward(shape)
    grid = (cdiv(rows, tile.rows) * cdiv(shape.n_out, tile.outs),)
    _launch(basis, "linear_forward", grid, (x, weight, bias, y, rows), shape, tile)


def backward(basis: Basis, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor, fast: bool) -> Grads:
    shape = shape_of(basis, x, weight, fast)
    rows, tile = x.numel() // shape.n_in, tiles.grad_weight(shape)
    dx = torch.empty_like(x) if needs[0] else None
    dw = db = None
    shared = (needs[1] or needs[2]) and tiles.shares_pass(shape, tile)
    if needs[1] or needs[2]:
        dw, db = torch.empty_like(weight), weight.new_empty(shape.n_out) if needs[2] else None
        groups, blocks = cdiv(basis.size, GROUP), cdiv(shape.n_in, tile.cols) * cdiv(shape.n_out, tile.outs)
        steps = tiles.steps(shape.gpu, cdiv(rows, tile.rows), blocks * groups)
        parts = empty_parts(weight, cdiv(rows, steps * tile.rows), shape.n_out)
        tensors = (x, weight, dy, dx if shared else None, parts, rows, steps)
        _launch(basis, "linear_grad_weight", (parts.shape[0] * blocks, groups), tensors, shape, tile)
        sum_parts(basis, parts, dw, db)
    if needs[0] and not shared:
        tile = tiles.grad_input(shape)
        grid = (cdiv(rows, tile.rows) * cdiv(shape.n_in, tile.cols),)
        _launch(basis, "linear_grad_input", grid, (x, weight, dy, dx, rows), shape, tile)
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


def _launch(
    basis: Basis, kernel: str, grid: tuple[int, ...], args: tuple[object, ...], shape: Shape, tile: Tile
) -> None:
    sizes = (shape.n_in, shape.n_out, shape.fast, tile.rows, tile.cols, tile.outs)
    basis.launch(kernel, grid, *args, *sizes, warps=tile.warps, stages=tile.stages)
