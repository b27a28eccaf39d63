"""The network operation: layers and what lies between them, as one node of autograd with one plan.

It serves eager calls only, and does not build on `Op`, whose generality would double a small call's Python.
What compiles, traces or transforms a call sees the network layer by layer.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from tnlearn.compiler.ir import X
from tnlearn.compiler.network import Prologue
from tnlearn.ops.expand import torch_expand
from tnlearn.ops.network.native_route import native_passes
from tnlearn.ops.op import Grads, addressable, needs_plain_torch, reference_backward
from tnlearn.runtime.basis import basis_of
from tnlearn.runtime.network import CompiledNetwork
from tnlearn.runtime.private_torch import count_dispatch_modes, is_transforming, matcher_of, unchecked_apply


class NetworkPasses(Protocol):
    """A network's two passes on one route, for one shape of input.

    `tensors` are x and the parameters that are not None, all contiguous. The forward pass fills `saved`, a vector
    of that many numbers, if backward may run.
    """

    route: str
    saved: int

    def forward(self, tensors: Sequence[Tensor], saved: Tensor | None = None) -> Tensor: ...

    def backward(
        self, needs: Sequence[bool], dy: Tensor, tensors: Sequence[Tensor], saved: Tensor | None = None
    ) -> Grads: ...


def normalised(x: Tensor, width: int, norm: str, epsilon: float) -> Tensor:
    """A prologue's normalisation, over a last axis of that width."""
    return (F.layer_norm if norm == "layer" else F.rms_norm)(x, (width,), eps=epsilon) if norm else x


def apply_prologue(prologue: Prologue, x: Tensor) -> Tensor:
    """A prologue in differentiable torch."""
    x = normalised(x, x.shape[-1], prologue.norm, prologue.epsilon)
    return x if prologue.activation is X else basis_of((prologue.activation,)).torch.terms(x)[0]


def reference(network: CompiledNetwork, present: Sequence[bool], *tensors: Tensor) -> list[Tensor]:
    """The network in differentiable torch."""
    given = iter(tensors)
    x, *parameters = (next(given) if there else None for there in present)
    for (prologue, basis), weight, bias, inner in zip(network.layers, *(parameters[i::3] for i in range(3))):
        assert x is not None and weight is not None
        terms = torch_expand(basis, apply_prologue(prologue, x), weight.dtype, basis.split_learned(inner))
        x = F.linear(terms, weight, bias)
    return [x]  # type: ignore[list-item]


class _Plan(NamedTuple):
    matches: Callable[..., bool]  # whether other tensors, in the present state of torch, have this plan too
    passes: NetworkPasses | None  # None where the network runs layer by layer
    reference: Callable[..., Sequence[Tensor]]
    is_dense: bool
    needs_grad: bool


_plans: dict[Any, list[_Plan]] = {}
_MOST_KEYS, _MOST_PLANS = 1024, 8


def _plan(network: CompiledNetwork, forced: str, tensors: Sequence[Any], given: list[Tensor]) -> _Plan:
    plain = addressable(given)
    readable = plain is not None and all(a is b for a, b in zip(plain, given))
    hidden = count_dispatch_modes() or torch.is_autocast_enabled("cpu")
    passes = native_passes(network, forced, tensors) if readable and not hidden else None
    return _Plan(
        matcher_of(given),
        passes,
        partial(reference, network, [tensor is not None for tensor in tensors]),
        all(tensor.is_contiguous() for tensor in given),
        any(tensor.requires_grad for tensor in given),
    )


def plan_of(
    network: CompiledNetwork, forced: str, tensors: Sequence[Any], given: list[Tensor]
) -> _Plan | None:
    """`given` is `tensors` without the Nones."""
    x = given[0]
    if (
        type(x) not in (Tensor, torch.nn.Parameter)
        or x.is_nested
        or is_transforming()
        or torch.jit.is_tracing()
    ):
        return None
    key = network, forced, x.shape, len(given)
    for plan in _plans.get(key, ()):
        if plan.matches(*given):
            return plan
    if needs_plain_torch(*given) or any(tensor.layout != torch.strided for tensor in given):
        return None
    if len(_plans) >= _MOST_KEYS:
        _plans.clear()
    plan = _plan(network, forced, tensors, given)
    _plans[key] = [plan, *_plans.get(key, ())][:_MOST_PLANS]
    return plan


def whole(network: CompiledNetwork, forced: str, tensors: Sequence[Any]) -> Tensor | None:
    """The output for x and then each layer's weight, bias and `inner`; or None if it must run layer by layer."""
    given = [tensor for tensor in tensors if tensor is not None]
    plan = plan_of(network, forced, tensors, given)
    if plan is None or plan.passes is None:
        return None
    if not plan.is_dense:
        given = [tensor.contiguous() for tensor in given]
    if plan.needs_grad and torch.is_grad_enabled():
        return _apply(plan, *given)
    return plan.passes.forward(given)


class TNNetwork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Any, *tensors: Tensor) -> Tensor:
        ctx.plan, passes = plan, plan.passes
        saved = tensors[0].new_empty(passes.saved) if passes.saved else None
        ctx.save_for_backward(*tensors, saved)
        return passes.forward(tensors, saved)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        plan, needs, (*tensors, saved) = ctx.plan, ctx.needs_input_grad[1:], ctx.saved_tensors
        # A hook may have unpacked the saved tensors as anything.
        unchanged = plan.is_dense and plan.matches(*tensors)
        plain = addressable([*grads, saved] if unchanged else [*grads, saved, *tensors])
        if plain is None or torch.is_grad_enabled() or is_transforming():
            return None, *reference_backward(plan.reference, needs, grads, tensors)
        dy, saved = plain[0].contiguous(), None if saved is None else plain[1].contiguous()
        if not unchanged:
            tensors = [tensor.contiguous() for tensor in plain[2:]]
        return None, *plan.passes.backward(needs, dy, tensors, saved)


_apply = unchecked_apply(TNNetwork)
