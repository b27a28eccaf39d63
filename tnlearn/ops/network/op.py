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

from tnlearn.compiler.backends import BACKENDS
from tnlearn.compiler.ir import X
from tnlearn.compiler.network import Prologue
from tnlearn.ops.linear.projections import reference as linear_reference
from tnlearn.ops.network import tuning
from tnlearn.ops.network.fused_route import triton_passes
from tnlearn.ops.network.native_route import native_passes
from tnlearn.ops.op import (
    Grads,
    addressable,
    is_recording,
    match_parameters,
    needs_plain_torch,
    reference_backward,
    widen,
)
from tnlearn.runtime.ahead import compile_ahead, this_thread
from tnlearn.runtime.basis import basis_of
from tnlearn.runtime.network import CompiledNetwork
from tnlearn.runtime.private_torch import (
    is_transforming,
    is_watched,
    matcher_of,
    never_compiled,
    unchecked_apply,
)
from tnlearn.runtime.router import is_fast


class NetworkPasses(Protocol):
    """A network's two passes on one route, for one shape of input.

    `tensors` are x and the parameters that are not None, all contiguous. If backward may run, the forward pass
    is given a list `kept`, and adds to it what backward needs besides.
    """

    route: str

    def forward(self, tensors: Sequence[Tensor], kept: list[Tensor] | None = None) -> Tensor: ...

    def backward(
        self, needs: Sequence[bool], dy: Tensor, tensors: Sequence[Tensor], *kept: Tensor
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
    x, given = tensors[0], iter(tensors[1:])
    parameters: list[Any] = [next(given) if there else None for there in present[1:]]
    for (prologue, basis), weight, bias, inner in zip(network.layers, *(parameters[i::3] for i in range(3))):
        x = linear_reference(
            basis, apply_prologue(prologue, widen(x)), weight, bias, basis.split_learned(inner)
        )
    return [x]


class _Plan(NamedTuple):
    matches: Callable[..., bool]  # whether other tensors, in the present state of torch, have this plan too
    tf32: bool | None  # a setting that `matches` does not see, or None if the passes do not depend on it
    passes: NetworkPasses | None  # None where the network runs layer by layer
    reference: Callable[..., Sequence[Tensor]]
    kinds: list[Any]
    is_dense: bool
    needs_grad: bool


_plans: dict[Any, list[_Plan]] = {}
_MOST_KEYS, _MOST_PLANS = 1024, 8
_TRITON_ROUTES = BACKENDS["triton"].routes


def _new_plan(network: CompiledNetwork, forced: str, tensors: Sequence[Any], given: list[Tensor]) -> _Plan:
    plain, x, known = addressable(given), given[0], this_thread.new_kernels
    passes: Any = None
    tf32 = None
    if plain is not None and all(a is b for a, b in zip(plain, given)):
        if x.is_cpu and forced not in _TRITON_ROUTES:
            passes = None if torch.is_autocast_enabled("cpu") else native_passes(network, forced, tensors)
        elif (passes := triton_passes(network, forced, tensors)) and given[1].dtype == torch.float32:
            tf32 = is_fast(torch.float32)
    if this_thread.new_kernels != known:
        compile_ahead(x.device, partial(_both_passes, passes, given, torch.is_grad_enabled()))
    return _Plan(
        matcher_of(given),
        tf32,
        passes,
        partial(reference, network, [tensor is not None for tensor in tensors]),
        _kinds(given),
        all(tensor.is_contiguous() for tensor in given),
        any(tensor.requires_grad for tensor in given),
    )


def _kinds(tensors: Sequence[Tensor]) -> list[Any]:
    """What passes take on trust, since they read and write through addresses."""
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]


def _both_passes(passes: NetworkPasses, given: list[Tensor], trains: bool) -> None:
    tensors, needs = [tensor.contiguous() for tensor in given], [tensor.requires_grad for tensor in given]
    kept: list[Tensor] = []
    if trains and any(needs):
        passes.backward(needs, passes.forward(tensors, kept), tensors, *kept)
    else:
        passes.forward(tensors)


def _plan(network: CompiledNetwork, forced: str, tensors: Sequence[Any], given: list[Tensor]) -> _Plan | None:
    """`given` is `tensors` without the Nones."""
    x = given[0]
    if (
        type(x) not in (Tensor, torch.nn.Parameter)
        or x.is_nested
        or is_transforming()
        or is_watched()  # `matches` does not see the modes of torch's own tracers
        or torch.jit.is_tracing()
    ):
        return None
    key = network, forced, x.shape, given[1].shape, x.get_device(), len(given)
    for plan in _plans.get(key, ()):
        if plan.matches(*given) and (plan.tf32 is None or plan.tf32 == is_fast(torch.float32)):
            return plan
    if needs_plain_torch(*given) or any(tensor.layout != torch.strided for tensor in given):
        return None
    if len(_plans) >= _MOST_KEYS:
        _plans.clear()
    plan = _new_plan(network, forced, tensors, given)
    _plans[key] = [plan, *_plans.get(key, ())][:_MOST_PLANS]
    return plan


def may_be_whole(x: Any, forced: str) -> bool:
    """A quick test, before a caller gathers the arguments of `whole`."""
    if not isinstance(x, Tensor) or forced == "torch" or torch.compiler.is_compiling():
        return False
    return x.is_cpu or (x.is_cuda and (forced != "auto" or tuning.AUTOMATIC))


def whole(network: CompiledNetwork, forced: str, tensors: Sequence[Any]) -> Tensor | None:
    """The output for x and then each layer's weight, bias and `inner`; or None if it must run layer by layer."""
    x = tensors[0]
    if (x.is_cuda or forced in _TRITON_ROUTES) and torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
        tensors = _under_autocast(*tensors)
    given = [tensor for tensor in tensors if tensor is not None]
    plan = _plan(network, forced, tensors, given)
    if plan is None or plan.passes is None:
        return None
    if not plan.is_dense:
        given = [tensor.contiguous() for tensor in given]
    if plan.needs_grad and is_recording():
        return _apply(plan, *given)
    return plan.passes.forward(given)


def _under_autocast(x: Tensor, *parameters: Any) -> list[Any]:
    """Backward then keeps the copies, as that of `nn.Linear` does, so an optimiser may step before it runs."""
    tensors: list[Any] = [x]
    for at in range(0, len(parameters), 3):
        weight, bias, inner = parameters[at : at + 3]
        tensors += *match_parameters(x, weight, bias), inner
    return tensors


class TNNetwork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Any, *tensors: Tensor) -> Tensor:
        ctx.plan = plan
        kept: list[Tensor] = []
        y = plan.passes.forward(tensors, kept)
        ctx.save_for_backward(*tensors, *kept)
        return y

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        plan, needs, saved = ctx.plan, ctx.needs_input_grad[1:], ctx.saved_tensors
        tensors, kept = saved[: len(needs)], saved[len(needs) :]
        # A hook may have unpacked the saved tensors as anything, and `module.half()` replaces a weight's memory.
        unchanged = plan.is_dense and plan.matches(*tensors)
        plain = addressable(grads + kept if unchanged else grads + kept + tensors)
        fits = unchanged or _kinds(tensors) == plan.kinds
        if plain is None or not fits or torch.is_grad_enabled() or is_transforming() or is_watched():
            return None, *reference_backward(plan.reference, needs, grads, tensors)
        dy, *dense = map(Tensor.contiguous, plain)
        if not unchanged:
            dense, tensors = dense[: len(kept)], dense[len(kept) :]
        return None, *plan.passes.backward(needs, dy, tensors, *dense)


_apply = unchecked_apply(TNNetwork)
