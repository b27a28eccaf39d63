"""The expand route of the convolutions: a kernel writes every term in one pass, and cuDNN does the rest."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tnlearn.ops import conv_native as native
from tnlearn.ops import expand
from tnlearn.ops.op import Grads
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.conv_geometry import Geometry
from tnlearn.runtime.conv_tiles import Layer


def _width(geometry: Geometry, last: bool, x: Tensor) -> int:
    return x.shape[1] // geometry.groups * (1 if last else x.shape[2:].numel())


def _room(basis: Basis, last: bool, x: Tensor, weight: Tensor) -> Tensor:
    return native.empty(weight, (len(x), basis.size * x.shape[1], *x.shape[2:]), last)


def forward(basis: Basis, layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    geometry, last = layer.geometry, layer.last
    x, e = native.dense(x, last), _room(basis, last, x, weight)
    expand.launch_forward(basis, x, e, _width(geometry, last, x), False)
    return native.dense(
        native.convolve(geometry, e, native.by_group(weight, basis.size, geometry), bias), last
    )


def backward(
    basis: Basis, layer: Layer, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor
) -> Grads:
    geometry, last = layer.geometry, layer.last
    x, dy, e = native.dense(x, last), native.dense(dy, last), _room(basis, last, x, weight)
    weight, width = native.by_group(weight, basis.size, geometry), _width(geometry, last, x)
    dx = dw = db = None
    if needs[0]:
        dx, g = torch.empty_like(x), native.gradients(geometry, (True, False, False), dy, e, weight)[0]
        expand.launch_backward(basis, x, native.dense(g, last), dx, e if needs[1] else None, width, False)
    elif needs[1]:
        expand.launch_forward(basis, x, e, width, False)
    if needs[1]:
        dw = native.gradients(geometry, (False, True, False), dy, e, weight)[1]
        dw = native.dense(native.by_term(dw, basis.size, geometry), last)
    if needs[2]:
        db = dy.sum((0, *range(2, dy.dim())), dtype=dy.dtype)
    return dx, dw, db
