"""The convolution of any rank, plain or transposed, y = sum_k conv(f_k(x), W_k) + b, on its three routes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tnlearn.errors import InputError
from tnlearn.ops import conv_blocks, conv_expand, conv_fused, linear, op
from tnlearn.ops import conv_native as native
from tnlearn.ops.op import Call, Grads, Op, match_parameters, takes_autograd
from tnlearn.runtime import conv_routes
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.conv_geometry import Geometry
from tnlearn.runtime.conv_layer import Layer
from tnlearn.runtime.dispatch import forced_route, linear_route, resolve

_ROUTES = {"fused": conv_fused, "expand": conv_expand, "torch": conv_blocks}


def _options(geometry: Geometry, last: bool) -> tuple[int, ...]:
    stride, dilation, padding, extra, groups, transposed = geometry
    return int(last), groups, int(transposed), *stride, *dilation, *padding, *extra


def _read(options: tuple[int, ...]) -> tuple[Geometry, bool]:
    """The inverse of `_options`: the geometry, and whether the output and the gradients are channels-last."""
    n, axes = len(options) // 4, options[3:]
    stride, dilation, padding, extra = axes[:n], axes[n : 2 * n], axes[2 * n : 3 * n], axes[3 * n :]
    return Geometry(stride, dilation, padding, extra, options[1], bool(options[2])), bool(options[0])


def describe(basis: Basis, geometry: Geometry, last: bool, x: Tensor, weight: Tensor) -> Layer:
    """What the routes need to know of a call."""
    return _layer(basis, geometry, last, *_traits(x, weight))


def _traits(x: Tensor, weight: Tensor) -> tuple[torch.device, torch.Size, int, torch.Size, torch.dtype, bool]:
    dtype = weight.dtype
    # torch has a setting of its own for convolutions, and unlike that for products it allows TF32 by default.
    cudnn: Any = torch.backends.cudnn
    fast = cudnn.conv.fp32_precision == "tf32" if dtype == torch.float32 else dtype.itemsize == 2
    return x.device, x.shape, x.itemsize, weight.shape, dtype, fast


def _layer(basis: Basis, geometry: Geometry, last: bool, *traits: Any) -> Layer:
    device, x_shape, x_itemsize, shape, dtype, fast = traits
    n_in, n_out = (channels // geometry.groups for channels in geometry.channels(shape, basis.size))
    sizes = (tuple(shape[2:]), tuple(x_shape[2:]), n_in, n_out, basis.size)
    return Layer(basis.gpu(device), geometry, *sizes, last, dtype.itemsize, x_itemsize, fast)


def _settle(call: Call, x: Tensor, weight: Tensor, backward: bool) -> tuple[str, Layer]:
    return _choose(call, backward, *_traits(x, weight))


@lru_cache(maxsize=1024)
def _choose(call: Call, backward: bool, *traits: Any) -> tuple[str, Layer]:
    device, x_shape, *_, dtype, fast = traits
    layer = _layer(call.basis, *_read(call.options), *traits)
    route = resolve(call.route, device, call.basis.missing)
    if not x_shape.numel():
        return "torch", layer
    if route != "auto":
        return route, layer
    if layer.is_linear:
        return linear_route(
            dtype, fast, x_shape.numel() // layer.n_in, layer.n_in, layer.n_out, layer.terms
        ), layer
    return conv_routes.route(layer, call.basis.nodes, backward), layer


def forward(basis: Basis, route: str, layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if route == "expand" or not layer.is_linear:
        return _ROUTES[route].forward(basis, layer, x, weight, bias)
    y = linear.forward(basis, route, layer.fast, x.movedim(1, -1), weight.flatten(1), bias)
    return y.movedim(-1, 1).detach()  # autograd forbids a write to an output that is a view


def backward(
    basis: Basis, route: str, layer: Layer, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor
) -> Grads:
    if route == "expand" or not layer.is_linear:
        return _ROUTES[route].backward(basis, layer, needs, dy, x, weight)
    rows = (dy.movedim(1, -1), x.movedim(1, -1), weight.flatten(1))
    dx, dw, db = linear.backward(basis, route, layer.fast, needs, *rows)
    return None if dx is None else dx.movedim(-1, 1), None if dw is None else dw.view(weight.shape), db


class Conv(Op):
    def reference(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        return [native.reference(call.basis, *_read(call.options), *tensors)]

    def forward(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        return [forward(call.basis, *_settle(call, tensors[0], tensors[1], False), *tensors)]

    def backward(self, call: Call, needs: Sequence[bool], grads: Sequence[Tensor], *saved: Any) -> Grads:
        return backward(call.basis, *_settle(call, saved[0], saved[1], True), needs, grads[0], *saved[:2])

    def empty_outputs(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        (x, weight, _), (geometry, last) = tensors, _read(call.options)
        return [native.empty(weight, geometry.output_shape(x.shape, weight.shape), last)]

    def empty_grad(self, call: Call, tensor: Tensor) -> Tensor:
        return native.empty(tensor, tensor.shape, _read(call.options)[1])


_CONV = Conv("conv", inputs=3)


def conv(basis: Basis, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """(batch, in, *size) to (batch, out, *output size). Padding is zero after the terms are taken.

    The weight is (out, K * in / groups, *kernel), or (K * in, out / groups, *kernel) if transposed.
    """
    route = forced_route()
    if basis.is_identity and route in ("auto", "torch"):
        return native.convolve(geometry, x, weight, bias)
    _check_shapes(basis.size, geometry, x, weight, bias)
    last = native.is_channels_last(x) or native.is_channels_last(weight)
    weight, bias = match_parameters(x, weight, bias)
    if takes_autograd(basis, route, x, weight) or (route == "auto" and _is_middling(basis, x)):
        return native.reference(basis, geometry, last, x, weight, bias)
    return _CONV(Call(basis, route, _options(geometry, last)), x, weight, bias)[0]


def _is_middling(basis: Basis, x: Tensor) -> bool:
    """Whether blocks would save less on a CPU than it costs to compute the terms twice. Few channels gain sooner."""
    return x.is_cpu and x.shape[1] >= 8 and x.numel() * basis.size < 4 * op.SMALL


def _check_shapes(terms: int, geometry: Geometry, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    dims, shape = len(geometry.stride) + 2, weight.shape
    if len(shape) != dims or shape[0 if geometry.transposed else 1] % terms:
        raise InputError(f"the weight must have {dims} axes and {terms} equal blocks; it is {tuple(shape)}")
    n_in, n_out = geometry.channels(shape, terms)
    if n_in % geometry.groups or n_out % geometry.groups:
        raise InputError(f"a weight of {tuple(shape)} does not divide into {geometry.groups} groups")
    if x.dim() != dims or x.shape[1] != n_in:
        raise InputError(f"the input must have {n_in} channels, then {dims - 2} axes; it is {tuple(x.shape)}")
    if bias is not None and (bias.dim() != 1 or bias.shape[0] != n_out):
        raise InputError(f"the bias must be ({n_out},), not {tuple(bias.shape)}")
    size = x.shape[2:]
    if any(n < 1 for n in geometry.output_size(size, shape[2:])) or (x.numel() == 0 and x.shape[0] != 0):
        raise InputError(
            f"an input of size {tuple(size)} is too small for a kernel of {tuple(shape[2:])} "
            f"with dilation {geometry.dilation} and padding {geometry.padding}"
        )
