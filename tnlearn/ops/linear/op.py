"""The linear operation, y = sum_k f_k(x) @ W_k.T + b or a formula of such sums, on each of its routes."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from tnlearn.errors import InputError
from tnlearn.ops import expand
from tnlearn.ops.linear import tuning
from tnlearn.ops.linear.expand_route import ExpandedLinear
from tnlearn.ops.linear.fused_route import FusedLinear
from tnlearn.ops.linear.native_route import NativeLinear, takes_native
from tnlearn.ops.linear.projections import project, reference
from tnlearn.ops.linear.torch_route import TorchLinear
from tnlearn.ops.linear.tuning import LinearShape
from tnlearn.ops.network.native_route import is_native
from tnlearn.ops.network.op import whole
from tnlearn.ops.op import (
    Call,
    Grads,
    Traits,
    WeightedOp,
    cast,
    match_parameters,
    needs_plain_torch,
    takes_autograd,
)
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.native.tuning import is_too_wide
from tnlearn.runtime.network import lone_layer
from tnlearn.runtime.router import allows_torch, choose, forced_route


class LinearPasses(Protocol):
    """A layer's two passes on one route, for one shape of input. `inner` is the matrix of learned parameters."""

    route: str

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        inner: Tensor | None = None,
        kept: list[Tensor] | None = None,
    ) -> Tensor:
        """The output. If a list `kept` is given, the projections that backward reads are added to it."""

    def backward(
        self,
        needs: Sequence[bool],
        dy: Tensor,
        x: Tensor,
        weight: Tensor,
        inner: Tensor | None = None,
        *kept: Tensor,
    ) -> Grads:
        """The gradients of x, the weight and the bias; and of `inner`, if there is one."""


def passes(basis: Basis, route: str, shape: LinearShape, batch: torch.Size) -> LinearPasses:
    """The passes on a route that `choose_route` gave. `batch` is the input's axes before the last."""
    if route == "torch" or 0 in (batch.numel(), shape.n_in, shape.n_out):
        return TorchLinear(basis)
    return (FusedLinear if route == "fused" else ExpandedLinear)(basis, shape, batch)


def choose_route(basis: Basis, forced: str, device: torch.device, shape: LinearShape, rows: int) -> str:
    return choose(forced, device, basis.nodes, triton=lambda: tuning.route(basis.description, shape, rows))


class Linear(WeightedOp):
    """Its tensors are x, the weight, the bias and `inner`. Its one option says whether projections are kept."""

    def hidden(self, call: Call) -> int:
        return len(call.basis.description.kept) if call.options else 0

    def reference(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        x, weight, bias, inner = tensors
        return [reference(call.basis, x, weight, bias, call.basis.split_learned(inner))]

    def empty_outputs(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        description, x, weight = call.basis.description, tensors[0], tensors[1]
        kept = [
            1 if p in description.unweighted else weight.shape[0] for p in description.kept if call.options
        ]
        return [weight.new_empty((*x.shape[:-1], width)) for width in [weight.shape[0], *kept]]

    def passes(self, call: Call, traits: Traits) -> tuple[LinearPasses, bool]:
        basis, (device, x, weight) = call.basis, traits[:3]
        if takes_native(basis, call.route, traits):
            return NativeLinear(basis, traits), False
        shape = LinearShape(basis.gpu(device), *traits[3:], basis.blocks, x[-1], weight[0])
        route = choose_route(basis, call.route, device, shape, x[:-1].numel())
        return passes(basis, route, shape, x[:-1]), bool(call.options)

    def forward(self, plan: Any, *tensors: Any) -> Sequence[Tensor]:
        passes, keeps = plan
        if not keeps:
            return (passes.forward(*tensors),)
        kept: list[Tensor] = []
        return (passes.forward(*tensors, kept), *kept)

    def backward(self, plan: Any, needs: Sequence[bool], grads: Sequence[Tensor], *saved: Any) -> Grads:
        found = plan[0].backward(needs, grads[0], saved[0], saved[1], *saved[3:])
        return (*found, None) if saved[3] is None else found


LINEAR = Linear("linear", inputs=4)


def linear(
    basis: Basis, x: Tensor, weight: Tensor, bias: Tensor | None, learned: Sequence[Tensor] = ()
) -> Tensor:
    """(..., in) to (..., out), for a weight of (out, blocks * in) and a bias of (out,)."""
    forced = forced_route()
    if basis.is_identity and allows_torch(forced):
        return F.linear(x, weight, bias)
    if _may_be_whole(basis, forced, x, weight):
        y = whole(lone_layer(basis), forced, (x, weight, bias, basis.join_learned(learned)))
        if y is not None:
            return y
    check_shapes(basis.blocks, x, weight, bias)
    is_plain = basis.is_sum and not learned and (basis.is_elementary or forced == "torch")
    if (
        is_plain
        and x.is_cpu
        and x.dtype is weight.dtype is torch.float32
        and takes_autograd(basis, forced, x, weight)
    ):
        # The commonest small call, in the least Python: F.linear follows autocast and checks the rest.
        terms = basis.torch.terms(x)
        return F.linear(torch.cat(terms, -1) if len(terms) > 1 else terms[0], weight, bias)
    weight, bias = match_parameters(x, weight, bias)
    if _takes_native_terms(basis, forced, x, weight):
        e = cast(expand.expand(basis, x, learned), weight.dtype)
        return F.linear(e, weight, bias) if basis.is_sum else project(basis, basis.split(e), weight, bias)
    if _takes_reference(basis, forced, x, weight):
        return reference(basis, x, weight, bias, learned)
    options = () if basis.is_sum or not torch.is_grad_enabled() else (1,)
    return LINEAR(Call(basis, forced, options), x, weight, bias, basis.join_learned(learned))[0]


def route(basis: Basis, x: Tensor, weight: Tensor) -> str:
    """The route that `linear` would take."""
    forced = forced_route()
    check_shapes(basis.blocks, x, weight, None)
    given, (weight, _) = weight, match_parameters(x, weight, None)
    if basis.is_identity and allows_torch(forced):
        return "torch"
    sizes, is_eager = (x.shape[-1], weight.shape[0]), weight is given and not needs_plain_torch(x, weight)
    if is_eager and is_native(lone_layer(basis), forced, x.device, x.shape[:-1].numel(), sizes, x.dtype):
        return "native"
    if _takes_native_terms(basis, forced, x, weight):
        return "native"
    if _takes_reference(basis, forced, x, weight):
        return "torch"
    plan: Any = LINEAR.plan(Call(basis, forced), x, weight)
    return plan[0].route


def _may_be_whole(basis: Basis, forced: str, x: Tensor, weight: Tensor) -> bool:
    """Whether to try the layer as a network, which checks a repeated call in one step."""
    if forced == "torch" or not isinstance(x, Tensor) or torch.compiler.is_compiling():
        return False
    if x.is_cpu and forced == "auto":
        return not is_too_wide(weight, basis.is_elementary)
    return basis.is_elementary or (x.is_cpu and forced == "native")


def _takes_native_terms(basis: Basis, forced: str, x: Tensor, weight: Tensor) -> bool:
    """Whether only the terms are native, and torch multiplies: with products, or in a family's wide layer."""
    if forced == "native":
        return not basis.is_sum or 0 in weight.shape
    is_eager = x.is_cpu and not torch.compiler.is_compiling()
    return is_eager and not basis.is_elementary and expand.route(basis, x) == "native"


def _takes_reference(basis: Basis, forced: str, x: Tensor, weight: Tensor) -> bool:
    if takes_autograd(basis, forced, x, weight):
        return True
    # The torch route has a backward pass of its own only for a sum of fixed terms.
    has_backward = basis.is_sum and not basis.learns
    return not has_backward and (weight.shape[0] == 0 or expand.has_no_kernel(basis, forced, x))


def check_shapes(blocks: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"the input must be a tensor, not {type(x).__name__}")
    shape = weight.shape
    if len(shape) != 2 or (shape[1] % blocks if blocks else shape[1]):
        raise InputError(f"the weight must be (out, {blocks} * in), not {tuple(shape)}")
    if x.dim() == 0 or x.size(-1) * blocks != shape[1]:
        raise InputError(f"the input must be (..., {shape[1] // max(blocks, 1)}), not {tuple(x.shape)}")
    if bias is not None and (bias.dim() != 1 or bias.shape[0] != shape[0]):
        raise InputError(f"the bias must be ({shape[0]},), not {tuple(bias.shape)}")
