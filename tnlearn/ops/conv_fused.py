"""Launchers of the fused convolution kernels."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tnlearn.compiler.emit import GROUP
from tnlearn.ops import conv_native as native
from tnlearn.ops import linear_fused
from tnlearn.ops.op import Grads
from tnlearn.runtime import conv_tiles, conv_windows, tiles
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.conv_geometry import Sizes
from tnlearn.runtime.conv_tiles import Layer
from tnlearn.runtime.tiles import Tile, cdiv


class _Plan(NamedTuple):
    """One kernel's launch, but for its tensors and the batch."""

    kernel: str
    args: tuple[Any, ...]
    tile: Tile
    row_blocks: int  # in one image
    tiles: int  # for each block of rows
    sums_bias: bool

    def launch(self, basis: Basis, grid: tuple[int, ...], *first: Any) -> None:
        basis.launch(self.kernel, grid, *first, *self.args, warps=self.tile.warps, stages=self.tile.stages)


def _order(layer: Layer) -> str:
    """The order in which the kernels hold the weight: channels that load as vectors go last."""
    if layer.depthwise:
        return "mitgo" if layer.last else "gomit"
    return "gotmi" if layer.n_in % 8 == 0 and (layer.n_out % 8 or not layer.geometry.transposed) else "gmito"


def _counts(layer: Layer) -> dict[str, int]:
    return {"g": layer.geometry.groups, "m": layer.terms, "i": layer.n_in, "o": layer.n_out}


@lru_cache(maxsize=4096)
def plan_of(layer: Layer, job: str) -> _Plan:
    geometry, kernel, rank = layer.geometry, layer.kernel, len(layer.kernel)
    x_size, y_size = layer.size, geometry.output_size(layer.size, kernel)
    wide, narrow = (y_size, x_size) if geometry.transposed else (x_size, y_size)
    # Walk the side that is written. A weight gradient could take either.
    on_x = job == "grad_input" or (job == "grad_weight" and (layer.depthwise or geometry.transposed))
    if on_x == geometry.transposed:
        walk = conv_windows.gather(geometry, kernel, narrow)
    else:
        walk = conv_windows.spread(geometry, kernel, wide, cells=not layer.depthwise)
    x_axes, y_axes = (walk.narrow, walk.wide) if geometry.transposed else (walk.wide, walk.narrow)
    sizes = [(math.prod(size), *size) for size in (walk.grid, x_size, y_size)]
    w = conv_windows.weights(_order(layer), _counts(layer), kernel)
    huge = (
        max(w.size, geometry.groups * max(layer.n_in * sizes[1][0], layer.n_out * sizes[2][0]))
        >= conv_windows.HUGE
    )
    groups, merged = (1, geometry.groups) if layer.depthwise else (geometry.groups, 1)
    x = conv_windows.window(x_axes, rank, groups, merged * layer.n_in, layer.last, huge)
    y = conv_windows.window(y_axes, rank, groups, merged * layer.n_out, layer.last, huge)
    tile, unroll = getattr(conv_tiles, job)(layer, x, y, sizes[0][0])
    x_blocks, y_blocks = cdiv(x.columns, tile.cols), cdiv(y.columns, tile.outs)
    if job != "grad_weight":
        count = x_blocks if on_x else y_blocks
    else:
        count = (
            cdiv(y.taps, tile.cols) * cdiv(y.channels, tile.outs) if layer.depthwise else x_blocks * y_blocks
        )
    args = (*sizes, x, y, w, layer.fast, tile.rows, tile.cols, tile.outs, unroll)
    name = f"{'depthwise' if layer.depthwise else 'conv'}_{job}"
    return _Plan(name, args, tile, cdiv(sizes[0][0], tile.rows), groups * count, not on_x)


@lru_cache(maxsize=4096)
def _view(layer: Layer, strides: Sizes) -> tuple[Sizes, Sizes]:
    """The sizes and strides that show a weight with `strides` in the kernels' order."""
    counts, (rows, cols) = _counts(layer), strides[:2]
    if layer.geometry.transposed:
        steps = {"m": rows * counts["g"] * layer.n_in, "g": rows * layer.n_in, "i": rows, "o": cols}
    else:
        steps = {"g": rows * layer.n_out, "o": rows, "m": cols * layer.n_in, "i": cols}
    axes = {name: [(counts[name], steps[name])] for name in counts} | {
        "t": list(zip(layer.kernel, strides[2:]))
    }
    sizes, steps_in_order = zip(*(axis for name in _order(layer) for axis in axes[name]))
    return sizes, steps_in_order


def _ordered(layer: Layer, weight: Tensor) -> Tensor:
    return weight.as_strided(*_view(layer, weight.stride()))


def forward(basis: Basis, layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    x, bias = native.dense(x, layer.last), None if bias is None else bias.contiguous()
    y = native.empty(weight, layer.geometry.output_shape(x.shape, weight.shape), layer.last)
    plan = plan_of(layer, "forward")
    plan.launch(
        basis, (x.shape[0] * plan.row_blocks * plan.tiles,), x, _ordered(layer, weight).contiguous(), bias, y
    )
    return y


def backward(
    basis: Basis, layer: Layer, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor
) -> Grads:
    x, dy = native.dense(x, layer.last), native.dense(dy, layer.last)
    dx = dw = db = None
    if needs[0]:
        dx, plan = native.empty(x, x.shape, layer.last), plan_of(layer, "grad_input")
        grid = (x.shape[0] * plan.row_blocks * plan.tiles,)
        plan.launch(basis, grid, x, _ordered(layer, weight).contiguous(), dy, dx)
    if needs[1]:
        dw, db = _grad_weight(basis, layer, needs[2], dy, x, weight)
    if needs[2] and db is None:
        db = native.grad_bias(dy)
    return dx, dw, db


def _grad_weight(
    basis: Basis, layer: Layer, biased: bool, dy: Tensor, x: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor | None]:
    """The weight's gradient; and the bias's, if it is wanted and the kernel meets each pixel of `dy` once."""
    plan, batch, term_groups = plan_of(layer, "grad_weight"), x.shape[0], cdiv(basis.size, GROUP)
    biases = dy.shape[1] if biased and plan.sums_bias else 0
    steps = tiles.steps(layer.gpu, batch * plan.row_blocks, plan.tiles * term_groups, plan.tile.warps)
    parts = linear_fused.empty_parts(weight, cdiv(batch * plan.row_blocks, steps), biases)
    plan.launch(basis, (parts.shape[0] * plan.tiles, term_groups), x, dy, parts, batch, steps, biases)
    dw, db = native.empty(weight, weight.shape, layer.last), weight.new_empty(biases) if biases else None
    ordered = _ordered(layer, dw)
    sums = ordered if ordered.is_contiguous() else weight.new_empty(ordered.shape)
    linear_fused.sum_parts(basis, parts, sums, db)
    if sums is not ordered:
        ordered.copy_(sums)
    return dw, db
