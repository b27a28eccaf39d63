"""The convolution of any rank, plain or transposed, y = sum_k conv(f_k(x), W_k) + b, on each of its routes."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tnlearn.compiler.loops import is_family
from tnlearn.errors import InputError
from tnlearn.ops import expand, op
from tnlearn.ops.conv import builtin, composed, routes, torch_route
from tnlearn.ops.conv.expand_route import ExpandedConv
from tnlearn.ops.conv.fused_route import FusedConv
from tnlearn.ops.conv.geometry import Geometry
from tnlearn.ops.conv.native_route import NativeConv, takes_native
from tnlearn.ops.conv.shape import ConvShape
from tnlearn.ops.linear import op as linear_op
from tnlearn.ops.linear.tuning import LinearShape
from tnlearn.ops.op import (
    Call,
    Grads,
    Passes,
    Traits,
    WeightedOp,
    match_parameters,
    needs_plain_torch,
    takes_autograd,
)
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.router import allows_torch, choose, forced_route

_SMALL_1X1 = 1 << 15  # values of terms; for fewer, the native route saves less than its views and checks cost


def _options(geometry: Geometry, channels_last: bool) -> tuple[int, ...]:
    stride, dilation, padding, extra, groups, transposed = geometry
    return int(channels_last), groups, int(transposed), *stride, *dilation, *padding, *extra


def _read(options: tuple[int, ...]) -> tuple[Geometry, bool]:
    """The inverse of `_options`: the geometry, and whether the output and the gradients are channels-last."""
    n, axes = len(options) // 4, options[3:]
    stride, dilation, padding, extra = axes[:n], axes[n : 2 * n], axes[2 * n : 3 * n], axes[3 * n :]
    return Geometry(stride, dilation, padding, extra, options[1], bool(options[2])), bool(options[0])


class _Pair(NamedTuple):
    """Passes that are put together from two functions. `route` is that of forward."""

    route: str
    forward: Any
    backward: Any


class _AsLinear(NamedTuple):
    """A channels-last 1x1 convolution, as the linear layer that it is."""

    route: str
    rows: Passes

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = self.rows.forward(x.movedim(1, -1), weight.flatten(1), bias)
        return y.movedim(-1, 1).detach()  # autograd forbids a write to an output that is a view

    def backward(self, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor) -> Grads:
        dx, dw, db = self.rows.backward(needs, dy.movedim(1, -1), x.movedim(1, -1), weight.flatten(1))
        return None if dx is None else dx.movedim(-1, 1), None if dw is None else dw.view(weight.shape), db


def _as_linear(layer: ConvShape, batch: int) -> tuple[LinearShape, torch.Size]:
    sizes = (layer.itemsize, layer.x_itemsize, layer.fast, layer.terms, layer.n_in, layer.n_out)
    return LinearShape(layer.gpu, *sizes), torch.Size([batch, *layer.size])


def _choose_route(
    basis: Basis, forced: str, device: torch.device, layer: ConvShape, batch: int, backward: bool
) -> str:
    if layer.is_linear:
        shape, pixels = _as_linear(layer, batch)
        return linear_op.choose_route(basis, forced, device, shape, pixels.numel())
    return choose(forced, device, basis.nodes, triton=lambda: routes.route(layer, basis.nodes, backward))


def passes(basis: Basis, forward: str, backward: str, layer: ConvShape, batch: int) -> Passes:
    """The passes over `batch` images, each on its route, for a sum of elementary terms."""
    forward = forward if batch else "torch"
    if layer.is_linear and forward != "expand":
        return _AsLinear(forward, linear_op.passes(basis, forward, *_as_linear(layer, batch)))
    if forward == "torch":
        return _Pair(
            forward, partial(torch_route.forward, basis, layer), partial(torch_route.backward, basis, layer)
        )
    made = {
        name: (FusedConv if name == "fused" else ExpandedConv)(basis, layer, batch)
        for name in {forward, backward}
    }
    return _Pair(forward, made[forward].forward, made[backward].backward)


class Conv(WeightedOp):
    """Its tensors are x, the weight, the bias and `inner`. Only the native route takes families and `inner`."""

    is_convolution = True

    def reference(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        basis, (geometry, channels_last), (x, weight, bias, inner) = call.basis, _read(call.options), tensors
        if basis.is_elementary:
            return [builtin.reference(basis, geometry, channels_last, x, weight, bias)]
        return [composed.of_expansion(basis, x, weight, bias, geometry, basis.split_learned(inner))]

    def passes(self, call: Call, traits: Traits) -> Any:
        basis, (geometry, channels_last), (device, x, weight) = call.basis, _read(call.options), traits[:3]
        n_in, n_out = (channels // geometry.groups for channels in geometry.channels(weight, basis.size))
        sizes, batch = (tuple(weight[2:]), tuple(x[2:]), n_in, n_out, basis.size), x[0]
        layer = ConvShape(basis.gpu(device), geometry, *sizes, channels_last, *traits[3:])
        if takes_native(basis, call.route, device, layer, batch):
            return NativeConv(basis, layer, batch)
        forward, backward = (
            _choose_route(basis, call.route, device, layer, batch, back) for back in (False, True)
        )
        return passes(basis, forward, backward, layer, batch)

    def forward(self, plan: Any, *tensors: Any) -> Sequence[Tensor]:
        return (plan.forward(*(tensors[:3] if tensors[3] is None else tensors)),)

    def backward(self, plan: Any, needs: Sequence[bool], grads: Sequence[Tensor], *saved: Any) -> Grads:
        x, weight, _, inner = saved
        if inner is None:
            return *plan.backward(needs[:3], grads[0], x, weight), None
        return plan.backward(needs, grads[0], x, weight, inner)

    def empty_outputs(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        (x, weight), (geometry, channels_last) = tensors[:2], _read(call.options)
        return [builtin.empty(weight, geometry.output_shape(x.shape, weight.shape), channels_last)]

    def empty_grad(self, call: Call, tensor: Tensor) -> Tensor:
        return builtin.empty(tensor, tensor.shape, _read(call.options)[1])


CONV = Conv("conv", inputs=4)


def conv(
    basis: Basis,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    learned: Sequence[Tensor] = (),
) -> Tensor:
    """(batch, in, *size) to (batch, out, *output size). Padding is zero after the terms are taken.

    The weight is (out, blocks * in / groups, *kernel), or (blocks * in, out / groups, *kernel) if transposed.
    The `learned` parameters have a value for each input channel.
    """
    forced = forced_route()
    if basis.is_identity and allows_torch(forced):
        return builtin.convolve(geometry, x, weight, bias)
    if basis.blocks:
        _check_shapes(basis.blocks, geometry, x, weight, bias)
    channels_last = builtin.has_channels_last(x, weight)
    if _is_native_linear(basis, geometry, x, weight):
        rows = builtin.rearranged(x, channels_last=True).movedim(1, -1)
        y = linear_op.linear(basis, rows, weight.flatten(1), bias, learned)
        return builtin.as_output(y.movedim(-1, 1), channels_last)
    if basis.is_elementary and not basis.is_sum:
        return composed.of_products(
            basis, x, weight, bias, geometry, lambda terms, w: conv(terms, x, w, None, geometry)
        )
    weight, bias = match_parameters(x, weight, bias)
    call = Call(basis, forced, _options(geometry, channels_last))
    if not _is_native(call, x, weight):
        if _takes_reference(basis, forced, geometry, x, weight):
            return builtin.reference(basis, geometry, channels_last, x, weight, bias, learned)
        if not basis.is_elementary:
            return composed.of_expansion(basis, x, weight, bias, geometry, learned)
    return CONV(call, x, weight, bias, basis.join_learned(learned))[0]


def route(basis: Basis, x: Tensor, weight: Tensor, geometry: Geometry) -> str:
    """The route that the forward pass of `conv` would take; with products, that of their first convolution."""
    forced, channels_last = forced_route(), builtin.has_channels_last(x, weight)
    if basis.blocks:
        _check_shapes(basis.blocks, geometry, x, weight, None)
    if _is_native_linear(basis, geometry, x, weight):
        return "native"
    if basis.is_elementary and not basis.is_sum:
        basis, weight = composed.calls_of(basis, x, weight, geometry)[0]
    weight, _ = match_parameters(x, weight, None)
    call = Call(basis, forced, _options(geometry, channels_last))
    if basis.is_identity and allows_torch(forced):
        return "torch"
    if _is_native(call, x, weight):
        return "native"
    if _takes_reference(basis, forced, geometry, x, weight):
        return "torch"
    return CONV.plan(call, x, weight).route if basis.is_elementary else expand.route(basis, x)


def _is_native_linear(basis: Basis, geometry: Geometry, x: Tensor, weight: Tensor) -> bool:
    """Whether a 1x1 layer runs as a native linear one, which is the quickest even if x and y must be transposed."""
    if not x.is_cpu or basis.size == 1 or torch.compiler.is_compiling() or needs_plain_torch(x, weight):
        return False
    if x.numel() * basis.size < _SMALL_1X1 or not geometry.is_linear(weight.shape[2:]):
        return False
    return linear_op.route(basis, x.movedim(1, -1), weight.flatten(1)) == "native"


def _is_native(call: Call, x: Tensor, weight: Tensor) -> bool:
    """Where a call is compiled, that is left to the operation's plan."""
    if not x.is_cpu or not call.basis.is_sum or call.route not in ("auto", "native"):
        return False
    if torch.compiler.is_compiling() or needs_plain_torch(x, weight):
        return False
    return CONV.plan(call, x, weight).route == "native"


def _takes_reference(basis: Basis, forced: str, geometry: Geometry, x: Tensor, weight: Tensor) -> bool:
    """Whether the layer runs under plain autograd."""
    if not basis.is_sum:
        return False
    if not basis.is_elementary:
        # torch computes terms that only learn as fast, and needs no transpose for them.
        return allows_torch(forced) and not any(map(is_family, basis.nodes))
    # Chunks must save more than it costs to compute the terms twice. With few channels they do so sooner.
    gains_late = forced == "auto" and x.is_cpu and (x.shape[1] >= 8 or geometry.transposed)
    return (gains_late and x.numel() * basis.size < 4 * op.SMALL) or takes_autograd(basis, forced, x, weight)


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
