"""The convolution of any rank, plain or transposed, y = sum_k conv(f_k(x), W_k) + b, on its three routes."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tnlearn.errors import InputError
from tnlearn.ops import op
from tnlearn.ops.conv import builtin, routes, torch_route
from tnlearn.ops.conv.expand_route import ExpandedConv
from tnlearn.ops.conv.fused_route import FusedConv
from tnlearn.ops.conv.geometry import Geometry
from tnlearn.ops.conv.shape import ConvShape
from tnlearn.ops.linear import op as linear_op
from tnlearn.ops.op import Call, Grads, Passes, Traits, WeightedOp, match_parameters, takes_autograd
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.router import forced_route, linear_route, resolve
from tnlearn.runtime.tiles import Shape


def _options(geometry: Geometry, channels_last: bool) -> tuple[int, ...]:
    stride, dilation, padding, extra, groups, transposed = geometry
    return int(channels_last), groups, int(transposed), *stride, *dilation, *padding, *extra


def _read(options: tuple[int, ...]) -> tuple[Geometry, bool]:
    """The inverse of `_options`: the geometry, and whether the output and the gradients are channels-last."""
    n, axes = len(options) // 4, options[3:]
    stride, dilation, padding, extra = axes[:n], axes[n : 2 * n], axes[2 * n : 3 * n], axes[3 * n :]
    return Geometry(stride, dilation, padding, extra, options[1], bool(options[2])), bool(options[0])


class _Pair(NamedTuple):
    """Passes that are put together from two functions."""

    forward: Any
    backward: Any


class _AsLinear(NamedTuple):
    """A channels-last 1x1 convolution, as the linear layer that it is."""

    rows: Passes

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = self.rows.forward(x.movedim(1, -1), weight.flatten(1), bias)
        return y.movedim(-1, 1).detach()  # autograd forbids a write to an output that is a view

    def backward(self, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor) -> Grads:
        dx, dw, db = self.rows.backward(needs, dy.movedim(1, -1), x.movedim(1, -1), weight.flatten(1))
        return None if dx is None else dx.movedim(-1, 1), None if dw is None else dw.view(weight.shape), db


def passes(basis: Basis, route: str, layer: ConvShape, batch: int) -> Passes:
    """The passes over `batch` images on `route`, which may be "auto" if Triton can run."""
    route = route if batch else "torch"
    if layer.is_linear:
        sizes = (layer.itemsize, layer.x_itemsize, layer.fast, layer.terms, layer.n_in, layer.n_out)
        shape, pixels = Shape(layer.gpu, *sizes), torch.Size([batch, *layer.size])
        route = linear_route(shape, pixels.numel()) if route == "auto" else route
        if route != "expand":
            return _AsLinear(linear_op.passes(basis, route, shape, pixels))
    if route == "torch":
        return _Pair(partial(torch_route.forward, basis, layer), partial(torch_route.backward, basis, layer))
    forward, backward = (
        routes.route(layer, basis.nodes, back) if route == "auto" else route for back in (False, True)
    )
    made = {
        name: (FusedConv if name == "fused" else ExpandedConv)(basis, layer, batch)
        for name in {forward, backward}
    }
    return _Pair(made[forward].forward, made[backward].backward)


class Conv(WeightedOp):
    is_convolution = True

    def reference(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        return [builtin.reference(call.basis, *_read(call.options), *tensors)]

    def passes(self, call: Call, traits: Traits) -> Passes:
        basis, (geometry, channels_last), (device, x, weight) = call.basis, _read(call.options), traits[:3]
        n_in, n_out = (channels // geometry.groups for channels in geometry.channels(weight, basis.size))
        sizes = (tuple(weight[2:]), tuple(x[2:]), n_in, n_out, basis.size)
        layer = ConvShape(basis.gpu(device), geometry, *sizes, channels_last, *traits[3:])
        return passes(basis, resolve(call.route, device, basis.missing), layer, x[0])

    def empty_outputs(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        (x, weight, _), (geometry, channels_last) = tensors, _read(call.options)
        return [builtin.empty(weight, geometry.output_shape(x.shape, weight.shape), channels_last)]

    def empty_grad(self, call: Call, tensor: Tensor) -> Tensor:
        return builtin.empty(tensor, tensor.shape, _read(call.options)[1])


CONV = Conv("conv")


def conv(basis: Basis, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """(batch, in, *size) to (batch, out, *output size). Padding is zero after the terms are taken.

    The weight is (out, K * in / groups, *kernel), or (K * in, out / groups, *kernel) if transposed.
    """
    route = forced_route()
    if basis.is_identity and route in ("auto", "torch"):
        return builtin.convolve(geometry, x, weight, bias)
    _check_shapes(basis.size, geometry, x, weight, bias)
    channels_last = builtin.is_channels_last(x) or builtin.is_channels_last(weight)
    weight, bias = match_parameters(x, weight, bias)
    if takes_autograd(basis, route, x, weight) or (
        route == "auto" and _is_too_small_for_chunks(basis, geometry, x)
    ):
        return builtin.reference(basis, geometry, channels_last, x, weight, bias)
    return CONV(Call(basis, route, _options(geometry, channels_last)), x, weight, bias)[0]


def _is_too_small_for_chunks(basis: Basis, geometry: Geometry, x: Tensor) -> bool:
    """Whether chunks would save less on a CPU than it costs to compute the terms twice. Few channels gain sooner."""
    return x.is_cpu and (x.shape[1] >= 8 or geometry.transposed) and x.numel() * basis.size < 4 * op.SMALL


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
