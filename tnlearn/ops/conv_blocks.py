"""The torch route of the convolutions: blocks of the batch small enough that the terms stay in the cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tnlearn.ops import conv_native as native
from tnlearn.ops.op import Grads, cast, widen
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.conv_layer import Layer
from tnlearn.runtime.tiles import cdiv

_CPU_BLOCK = 1 << 22  # elements of the expansion or the output; smaller blocks lose to the cost of each call
_FEW_BLOCK = 1 << 20  # with few channels, when memory is the cost and the cache counts for more
_OTHER_BLOCK = 1 << 26  # off the CPU, blocks only bound the memory
_FEW = 8  # below this many channels, oneDNN is quicker in channels-last by more than the transposes cost


def _count(layer: Layer, x: Tensor, weight: Tensor, y_shape: Sequence[int]) -> int:
    """How many blocks the batch is cut into."""
    cpu_block = _FEW_BLOCK if x.shape[1] < _FEW else _CPU_BLOCK
    # Each block reorders the whole weight, so a wide layer needs enough images to pay for that.
    elements = max(cpu_block if x.is_cpu else _OTHER_BLOCK, 16 * weight.numel())
    blocks = cdiv(max(layer.terms * x.numel(), torch.Size(y_shape).numel()), elements)
    # A lone volume would miss oneDNN, and take many times as long.
    return max(1, min(blocks, x.shape[0] // (2 if x.dim() == 5 else 1)))


def _computes_last(layer: Layer, x: Tensor) -> bool:
    few = layer.geometry.groups == 1 and layer.n_in < _FEW and not layer.is_pointwise
    return layer.last or (x.is_cpu and x.dtype != torch.float64 and few and x.dim() > 3)


def _operands(basis: Basis, layer: Layer, last: bool, x: Tensor, weights: list[Tensor]) -> list[Tensor]:
    return [native.dense(e, last) for e in native.operands(basis, layer.geometry, layer.last, x, weights)]


def _filters(layer: Layer, last: bool, weight: Tensor) -> list[Tensor]:
    return [native.dense(w, last) for w in native.filters(layer.terms, layer.geometry, layer.last, weight)]


def forward(basis: Basis, layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    geometry, last = layer.geometry, _computes_last(layer, x)
    shape, weights = geometry.output_shape(x.shape, weight.shape), _filters(layer, last, weight)
    count = _count(layer, x, weight, shape)
    outputs = (
        native.total(geometry, _operands(basis, layer, last, block, weights), weights, bias)
        for block in x.tensor_split(count)
    )
    if count == 1:
        return native.dense(next(outputs), layer.last)
    y = native.empty(weight, shape, layer.last)
    for y_block in y.tensor_split(count):
        y_block.copy_(next(outputs))
    return y


def backward(
    basis: Basis, layer: Layer, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor
) -> Grads:
    geometry, last, count = layer.geometry, _computes_last(layer, x), _count(layer, x, weight, dy.shape)
    weights = _filters(layer, last, weight)
    dx = native.empty(x, x.shape, layer.last) if needs[0] else None
    sums: list[Tensor] = []  # the gradient of each of `weights`, then the bias's
    blocks = [t.tensor_split(count) for t in (x, dy, x if dx is None else dx)]
    for x_block, dy_block, dx_block in zip(*blocks):
        dy_block = native.dense(dy_block, last)
        found = [
            native.gradients(geometry, (*needs[:2], needs[2] and w is weights[0]), dy_block, e, w)
            for e, w in zip(_operands(basis, layer, last, x_block, weights), weights)
        ]
        if needs[0]:
            _fill_grad_input(basis, layer, x_block, [g for g, _, _ in found], dx_block)
        parts = [dw for _, dw, _ in found if needs[1]] + found[0][2:] * needs[2]
        sums = [total.add_(part) for total, part in zip(sums, parts)] if sums else list(map(widen, parts))
    db = cast(sums.pop(), weight.dtype) if needs[2] else None
    if not needs[1]:
        return dx, None, db
    if len(sums) > 1:
        dw = torch.cat(sums, 0 if geometry.transposed else 1)
    else:
        dw = native.by_term(sums[0], layer.terms, geometry)
    return dx, native.dense(cast(dw, weight.dtype), layer.last), db


def _fill_grad_input(basis: Basis, layer: Layer, x: Tensor, grads: Sequence[Tensor], dx: Tensor) -> None:
    """Fill `dx` from the gradients of the operands."""
    grads = [native.dense(widen(g), layer.last) for g in grads]
    if len(grads) < layer.terms:
        x, dx, joined = (t.unflatten(1, (layer.geometry.groups, -1)) for t in (x, dx, grads[0]))
        grads = joined.chunk(layer.terms, 2)
    dx.copy_(basis.torch.backward(widen(x), *grads))
