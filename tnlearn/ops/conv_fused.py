"""Launchers of the fused convolution kernels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tnlearn.compiler.emit import GROUP
from tnlearn.ops import conv_expand, linear_fused
from tnlearn.ops import conv_native as native
from tnlearn.ops.op import Grads
from tnlearn.runtime import tiles
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.conv_layer import Layer
from tnlearn.runtime.conv_plans import Plan, plan_of, view_of
from tnlearn.runtime.tiles import cdiv


def forward(basis: Basis, layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    x, bias = native.dense(x, layer.last), None if bias is None else bias.contiguous()
    y = native.empty(weight, layer.geometry.output_shape(x.shape, weight.shape), layer.last)
    plan = plan_of(layer, "forward")
    grid = (x.shape[0] * plan.row_blocks * plan.tiles,)
    _launch(basis, plan, grid, x, _ordered(layer, plan, weight).contiguous(), bias, y)
    return y


def backward(
    basis: Basis, layer: Layer, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor
) -> Grads:
    x, dy = native.dense(x, layer.last), native.dense(dy, layer.last)
    dx = dw = db = None
    if needs[0]:
        dx, plan = native.empty(x, x.shape, layer.last), plan_of(layer, "grad_input")
        grid = (x.shape[0] * plan.row_blocks * plan.tiles,)
        _launch(basis, plan, grid, x, _ordered(layer, plan, weight).contiguous(), dy, dx)
    if needs[1]:
        dw, db = _grad_weight(basis, layer, needs[2], dy, x, weight)
    if needs[2] and db is None:
        db = conv_expand.grad_bias(basis, layer, dy)
    return dx, dw, db


def _grad_weight(
    basis: Basis, layer: Layer, biased: bool, dy: Tensor, x: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor | None]:
    """The weight's gradient; and the bias's, if it is wanted and the kernel meets each pixel of `dy` once."""
    plan, batch, term_groups = plan_of(layer, "grad_weight"), x.shape[0], cdiv(basis.size, GROUP)
    biases = dy.shape[1] if biased and not plan.on_x else 0
    steps = tiles.steps(layer.gpu, batch * plan.row_blocks, plan.tiles * term_groups, plan.tile.warps)
    count = cdiv(batch * plan.row_blocks, steps)
    parts = linear_fused.empty_parts(weight, count, biases)
    _launch(basis, plan, (count * plan.tiles, term_groups), x, dy, parts, batch, steps, biases)
    dw, db = native.empty(weight, weight.shape, layer.last), weight.new_empty(biases) if biases else None
    ordered = _ordered(layer, plan, dw)
    sums = ordered if ordered.is_contiguous() else weight.new_empty(ordered.shape)
    linear_fused.sum_parts(basis, parts, sums, db)
    if sums is not ordered:
        ordered.copy_(sums)
    return dw, db


def _ordered(layer: Layer, plan: Plan, weight: Tensor) -> Tensor:
    return weight.as_strided(*view_of(layer, plan.order, weight.stride()))


def _launch(basis: Basis, plan: Plan, grid: tuple[int, ...], *first: Any) -> None:
    basis.launch(plan.kernel, grid, *first, *plan.args, warps=plan.tile.warps, stages=plan.tile.stages)
