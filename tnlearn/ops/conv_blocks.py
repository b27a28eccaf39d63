"""The torch route of the convolutions: blocks of the batch small enough that the terms stay in the cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tnlearn.ops import conv_native as native
from tnlearn.ops.op import Grads, cast, widen
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.conv_tiles import Layer

_CPU_BLOCK = 1 << 20  # elements of the expansion, or of the output
_OTHER_BLOCK = 1 << 26  # off the CPU, blocks only bound the memory
_FEW = 32  # below this many channels, oneDNN is quicker in channels-last by more than the transposes cost


def _count(layer: Layer, x: Tensor, weight: Tensor, y_shape: Sequence[int]) -> int:
    """How many blocks the batch is cut into."""
    # Each block reorders the whole weight, so a wide layer needs enough images to pay for that.
    elements = max(_CPU_BLOCK if x.is_cpu else _OTHER_BLOCK, 16 * weight.numel())
    blocks = max(layer.terms * x.numel(), torch.Size(y_shape).numel()) // elements
    # A lone volume would miss oneDNN, and take many times as long.
    return max(1, min(blocks, x.shape[0] // (2 if x.dim() == 5 else 1)))


def _computes_last(layer: Layer, x: Tensor) -> bool:
    few = layer.geometry.groups == 1 and layer.n_in < _FEW and not layer.geometry.is_pointwise(layer.kernel)
    return layer.last or (x.is_cpu and x.dtype != torch.float64 and few)


def _apart(layer: Layer) -> bool:
    """Whether each term has a convolution of its own. Joined, depthwise ones would be grouped, and far slower."""
    return layer.n_in == 1 and layer.geometry.groups > 1


def _operands(basis: Basis, layer: Layer, last: bool, x: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
    terms = basis.torch.terms(x)
    if not _apart(layer):
        terms = [native.join(terms, layer.geometry.groups, layer.last)]
    return [native.dense(cast(term, dtype), last) for term in terms]


def _weights(layer: Layer, last: bool, weight: Tensor) -> Sequence[Tensor]:
    if _apart(layer):
        blocks = weight.tensor_split(layer.terms, 0 if layer.geometry.transposed else 1)
    else:
        blocks = (native.by_group(weight, layer.terms, layer.geometry),)
    return [native.dense(block, last) for block in blocks]


def forward(basis: Basis, layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    geometry, last = layer.geometry, _computes_last(layer, x)
    shape, weights = geometry.output_shape(x.shape, weight.shape), _weights(layer, last, weight)

    def convolved(x_block: Tensor) -> Tensor:
        first, *rest = _operands(basis, layer, last, widen(x_block), weight.dtype)
        total = native.convolve(geometry, first, weights[0], bias, last)
        for term, w in zip(rest, weights[1:]):
            total += native.convolve(geometry, term, w, None, last)
        return total

    count = _count(layer, x, weight, shape)
    if count == 1 and last == layer.last:
        return native.dense(convolved(x), last)
    y = native.empty(weight, shape, layer.last)
    for x_block, y_block in zip(x.tensor_split(count), y.tensor_split(count)):
        y_block.copy_(convolved(x_block))
    return y


def backward(
    basis: Basis, layer: Layer, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor
) -> Grads:
    geometry, last, count = layer.geometry, _computes_last(layer, x), _count(layer, x, weight, dy.shape)
    weights, split = _weights(layer, last, weight), (geometry.groups, layer.n_in)
    dx = native.empty(x, x.shape, layer.last) if needs[0] else None
    sums: list[Tensor] = []  # the gradient of each of `weights`, then the bias's
    for x_block, dy_block, dx_block in zip(
        *(t.tensor_split(count) for t in (x, dy, x if dx is None else dx))
    ):
        x_block, dy_block = widen(x_block), native.dense(dy_block, last)
        found = [
            native.gradients(geometry, (*needs[:2], needs[2] and w is weights[0]), dy_block, e, w, last)
            for e, w in zip(_operands(basis, layer, last, x_block, weight.dtype), weights)
        ]
        if dx is not None:
            grads = [
                native.dense(widen(g), layer.last).unflatten(1, (geometry.groups, -1)) for g, _, _ in found
            ]
            slopes = grads if _apart(layer) else grads[0].tensor_split(layer.terms, 2)
            dx_block.unflatten(1, split).copy_(basis.torch.backward(x_block.unflatten(1, split), *slopes))
        parts = [dw for _, dw, _ in found if needs[1]] + found[0][2:] * needs[2]
        sums = [total.add_(part) for total, part in zip(sums, parts)] if sums else list(map(widen, parts))
    db = cast(sums.pop(), weight.dtype) if needs[2] else None
    if not needs[1]:
        return dx, None, db
    dw = (
        torch.cat(sums, 0 if geometry.transposed else 1)
        if _apart(layer)
        else native.by_term(sums[0], layer.terms, geometry)
    )
    return dx, native.dense(cast(dw, weight.dtype), layer.last), db
