"""The torch route of the convolutions: blocks of the batch small enough that the terms stay in the cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tnlearn.ops import conv_native as native
from tnlearn.ops.op import Grads, cast, widen
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.conv_geometry import Geometry
from tnlearn.runtime.conv_tiles import Layer


def _block(x: Tensor, weight: Tensor, terms: int) -> int:
    return max(1, (1 << 21 if x.is_cpu else 1 << 26) // max(terms * x.shape[1:].numel(), 1))


def forward(basis: Basis, layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    geometry, last = layer.geometry, layer.last
    y = native.empty(weight, geometry.output_shape(x.shape, weight.shape), last)
    size = _block(x, weight, basis.size)
    for x_block, y_block in zip(x.split(size), y.split(size)):
        y_block.copy_(native.reference(basis, geometry, last, x_block, weight, bias))
    return y


def backward(
    basis: Basis, layer: Layer, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor
) -> Grads:
    geometry, last = layer.geometry, layer.last
    size, wide = _block(x, weight, basis.size), torch.promote_types(weight.dtype, torch.float32)
    dx = native.empty(x, x.shape, last) if needs[0] else None
    dw, db = weight.new_zeros(weight.shape, dtype=wide), weight.new_zeros(dy.shape[1], dtype=wide)
    grouped = native.by_group(weight, basis.size, geometry)
    for start in range(0, len(x), size):
        x_block = widen(x[start : start + size])
        e = cast(native.join(basis.torch.terms(x_block), geometry.groups, last), weight.dtype)
        g, dw_block, db_block = native.gradients(geometry, needs, dy[start : start + size], e, grouped)
        if dx is not None:
            split = (geometry.groups, -1)
            slopes = widen(g).unflatten(1, split).tensor_split(basis.size, 2)
            dx[start : start + size].unflatten(1, split).copy_(
                basis.torch.backward(x_block.unflatten(1, split), *slopes)
            )
        if needs[1]:
            dw += dw_block
        if needs[2]:
            db += db_block
    dw = native.dense(cast(native.by_term(dw, basis.size, geometry), weight.dtype), last)
    return dx, dw if needs[1] else None, cast(db, weight.dtype) if needs[2] else None
