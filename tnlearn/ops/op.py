"""The one wrapper that makes a forward and a backward pass a full torch operation."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tnlearn.errors import InputError
from tnlearn.runtime.ahead import compile_ahead, this_thread
from tnlearn.runtime.basis import Basis, basis_named
from tnlearn.runtime.private_torch import (
    has_storage,
    is_counting_flops,
    is_exporting,
    is_transforming,
    is_watched,
    is_zero_tensor,
    never_compiled,
    unchecked_apply,
    unwrap_if_dead,
)
from tnlearn.runtime.router import DTYPES, allows_torch, is_fast

Grads = Sequence[Tensor | None]

SMALL = 1 << 20
"""Below this many expanded elements, plain autograd is the fastest way on a CPU, and keeps little."""

_PLAIN = (Tensor, torch.nn.Parameter)


class Call(NamedTuple):
    """All of a call but its tensors. The plan settles `route`, which may still be "auto"."""

    basis: Any  # a Basis, or whatever else the operation's `named` gives for its `.expression`
    route: str
    options: tuple[int, ...] = ()


def widen(x: Tensor) -> Tensor:
    """Terms are computed in float32 at least: in float16, abs(x) + 1e-8 is 0 at 0."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)  # the test is cheaper than a call that does nothing


def as_matrix(x: Tensor) -> Tensor:
    axes = x.dim()
    return x if axes == 2 else x.flatten(0, -2) if axes > 2 else x[None]


def is_recording() -> bool:
    """Whether autograd records a call. In inference mode it does not, even under `enable_grad`."""
    if not torch.is_grad_enabled():
        return False
    return torch.compiler.is_compiling() or not torch.is_inference_mode_enabled()  # Dynamo cannot ask


def needs_plain_torch(*tensors: Tensor) -> bool:
    """Whether something is transforming or tracing this call that can see only torch's own operations."""
    if is_transforming() or is_exporting() or torch.jit.is_tracing():
        return True
    for tensor in tensors:  # noqa: SIM110, since any() would double the time
        if type(tensor) not in _PLAIN or tensor.is_meta or tensor.is_nested:
            return True
    return False


def addressable(tensors: Sequence[Any]) -> Sequence[Any] | None:
    """`tensors` (or Nones) with their values at their addresses, as a kernel reads them; None if some cannot be.

    A subclass, such as the result of a collective that is still running, may have no memory of its own.
    """
    try:
        for tensor in tensors:
            if tensor is not None and (
                type(tensor) not in _PLAIN or not tensor.data_ptr() or tensor.is_neg()
            ):
                return _resolved(tensors)
    except RuntimeError:  # it has no storage
        return _resolved(tensors)
    return tensors


def _resolved(tensors: Sequence[Any]) -> list[Any] | None:
    found = []
    for tensor in tensors:
        if tensor is not None:
            tensor = unwrap_if_dead(tensor)
            if type(tensor) not in _PLAIN or not has_storage(tensor):
                return None
            if tensor.is_neg() or is_zero_tensor(tensor):  # torch has put off negating or filling it
                tensor = tensor.clone()
        found.append(tensor)
    return found


def takes_autograd(basis: Basis, route: str, x: Tensor, weight: Tensor) -> bool:
    """Whether a call skips the planned passes, and runs the generated torch under plain autograd."""
    if needs_plain_torch(x, weight):
        return True
    limit = SMALL if basis.size > 1 else 4 * SMALL  # one term leaves blocks no expansion to avoid
    if not basis.is_elementary:  # the planned backward computes the terms again, which is costly for a family
        limit = 8 * SMALL
    return x.is_cpu and allows_torch(route) and x.numel() * basis.size < limit


def match_parameters(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Check devices and types, and give the parameters autocast's type. The output has the weight's.

    `x` keeps its own type, so that its terms are rounded once, after they are computed.
    """
    dtype, device = weight.dtype, x.device
    if weight.device != device or (bias is not None and bias.device != device):
        raise InputError(f"the input is on {device}, but the weight and bias are not both there")
    if dtype not in DTYPES or x.dtype not in DTYPES:
        raise InputError(f"the input and weight must be real floating point, not {x.dtype} and {dtype}")
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else device.type  # the tests are cheaper than the name
    if kind != "meta" and torch.is_autocast_enabled(kind) and torch.float64 not in (dtype, x.dtype):
        dtype = torch.get_autocast_dtype(kind)
        return weight.to(dtype), None if bias is None else bias.to(dtype)
    if x.dtype != dtype or (bias is not None and bias.dtype != dtype):
        raise InputError(
            f"the input, weight and bias must have the same dtype; the first two are {x.dtype}, {dtype}"
        )
    return weight, bias


class Op:
    """A subclass gives `reference`, `forward` and `backward`; an instance is called as `op(call, *tensors)`.

    It returns a sequence of new tensors. Backward keeps only the inputs, and any `hidden` outputs.
    Eager calls go through an `autograd.Function`, which costs half as much as the registered operator
    that `torch.compile` sees. `reference` serves higher derivatives, FLOP counters, and tensors that a
    kernel cannot read.
    """

    named: Any = staticmethod(basis_named)
    takes_none = False  # whether `backward` takes None, not zeros, for the gradient of an unused output

    def hidden(self, call: Call) -> int:
        """How many of the last outputs of `forward` are only for `backward`, which gets them after the inputs."""
        return 0

    def reference(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        """The outputs in differentiable torch."""
        raise NotImplementedError

    def plan(self, call: Call, *tensors: Any) -> Any:
        """What `forward` and `backward` are given: the place for all that depends only on shapes and types."""
        return call

    def forward(self, plan: Any, *tensors: Any) -> Sequence[Tensor]:
        raise NotImplementedError

    def backward(self, plan: Any, needs: Sequence[bool], grads: Sequence[Tensor], *saved: Any) -> Grads:
        """A gradient for each input; one that `needs` does not ask for may be None."""
        raise NotImplementedError

    def empty_outputs(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        """Tensors with the shapes, types and strides of what `forward` returns."""
        return [output.new_empty(output.shape) for output in self.reference(call, *tensors)]

    def empty_grad(self, call: Call, tensor: Tensor) -> Tensor:
        """A tensor with the strides of the gradient that `backward` returns for `tensor`."""
        return tensor.new_empty(tensor.shape)

    def __init__(self, name: str, inputs: int) -> None:
        function: Any = type(f"TN{name.title().replace('_', '')}", (_Function,), {})
        self._apply = unchecked_apply(function)  # calls under torch.func never come here
        static = "str expression, str route, SymInt[] options"
        self._operator = torch.library.custom_op(
            f"tnlearn::{name}",
            lambda *args: list(self.forward(self.plan(self._call(*args[:3]), *args[3:]), *args[3:])),
            mutates_args=(),
            schema=f"({static}, {', '.join(f'Tensor? t{i}' for i in range(inputs))}) -> Tensor[]",
        )
        self._operator.register_fake(lambda *args: list(self.empty_outputs(self._call(*args[:3]), *args[3:])))
        self._operator.register_autograd(self._traced_backward, setup_context=self._traced_context)
        self._backward_operator = torch.library.custom_op(
            f"tnlearn::{name}_backward",
            lambda e, r, o, *rest: self._operator_backward(self._call(e, r, o), *rest),
            mutates_args=(),
            schema=f"({static}, bool[] needs, Tensor[] grads, Tensor?[] saved) -> Tensor[]",
        )
        self._backward_operator.register_fake(
            lambda e, r, o, needs, grads, saved: [
                self.empty_grad(self._call(e, r, o), t) for t in _needed(saved, needs)
            ]
        )

    def __call__(self, call: Call, *tensors: Tensor | None) -> Sequence[Tensor]:
        if torch.compiler.is_compiling() or is_watched():
            if not torch.compiler.is_compiling() and is_counting_flops():
                return self.reference(call, *tensors)
            return self._operator(call.basis.expression, call.route, list(call.options), *tensors)
        if (plain := addressable(tensors)) is None:
            return self.reference(call, *tensors)
        known, plan = this_thread.new_kernels, self.plan(call, *plain)
        if this_thread.new_kernels != known:
            compile_ahead(
                plain[0].device, partial(self._both_passes, call, plan, plain, torch.is_grad_enabled())
            )
        if not is_recording():
            return self.forward(plan, *plain)
        return self._apply((self, call, plan), *plain)

    def _both_passes(self, call: Call, plan: Any, tensors: Sequence[Any], trains: bool) -> None:
        outputs, needs = self.forward(plan, *tensors), [t is not None and t.requires_grad for t in tensors]
        shown = len(outputs) - self.hidden(call)
        if trains and any(needs):
            # Most losses read only the first output.
            grads: Any = [outputs[0], *[None] * (shown - 1)] if self.takes_none else outputs[:shown]
            self.backward(plan, needs, grads, *tensors, *outputs[shown:])

    def _call(self, expression: str, route: str, options: Sequence[int]) -> Call:
        return Call(self.named(expression), route, tuple(options))

    def _operator_backward(self, call: Call, needs: Sequence[bool], grads: Any, saved: Any) -> list[Tensor]:
        # The dispatcher resolves lazy tensors, but not those in a list that may hold None.
        saved = addressable(saved)
        return _needed(self.backward(self.plan(call, *saved[: len(needs)]), needs, grads, *saved), needs)

    def _traced_context(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        ctx.static = inputs[:3]
        ctx.needs = [tensor is not None and tensor.requires_grad for tensor in inputs[3:]]
        ctx.shown = len(output) - self.hidden(self._call(*ctx.static))
        ctx.save_for_backward(*inputs[3:], *output[ctx.shown :])

    def _traced_backward(self, ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
        grads = grads[: ctx.shown]
        if torch.is_grad_enabled():
            reference = partial(self.reference, self._call(*ctx.static))
            found = reference_backward(reference, ctx.needs, grads, ctx.saved_tensors)
        else:
            needed = self._backward_operator(*ctx.static, ctx.needs, grads, list(ctx.saved_tensors))
            found = _placed(needed, ctx.needs)
        # torch takes an empty list for a list of tensors, and wants one back.
        return None, None, None if ctx.static[2] else [], *found


class Passes(Protocol):
    """A layer's two passes, planned for one shape and type of input."""

    @property
    def route(self) -> str: ...

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    def backward(self, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor) -> Grads: ...


class Traits(NamedTuple):
    """All that the plan of a layer depends on, besides its call."""

    device: torch.device
    x: torch.Size
    weight: torch.Size
    itemsize: int  # of the weight
    x_itemsize: int
    fast: bool


class WeightedOp(Op):
    """An operation on x, a weight, a bias and perhaps more. A subclass gives `reference` and `passes`."""

    is_convolution = False

    def __init__(self, name: str, inputs: int = 3) -> None:
        super().__init__(name, inputs)
        self.plans = lru_cache(maxsize=1024)(lambda call, *traits: self.passes(call, Traits(*traits)))

    def passes(self, call: Call, traits: Traits) -> Any:
        raise NotImplementedError

    def plan(self, call: Call, *tensors: Any) -> Passes:
        x, weight = tensors[0], tensors[1]
        fast = is_fast(dtype := weight.dtype, self.is_convolution)
        return self.plans(call, x.device, x.shape, weight.shape, dtype.itemsize, x.itemsize, fast)

    def forward(self, plan: Passes, *tensors: Any) -> Sequence[Tensor]:
        return (plan.forward(*tensors),)

    def backward(self, plan: Passes, needs: Sequence[bool], grads: Sequence[Tensor], *saved: Any) -> Grads:
        return plan.backward(needs, grads[0], saved[0], saved[1])


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: tuple[Op, Call, Any], *tensors: Tensor | None) -> tuple[Tensor, ...]:
        op, call, plan = ctx.job = job
        outputs = tuple(op.forward(plan, *tensors))
        if op.takes_none:
            ctx.set_materialize_grads(False)
        shown = len(outputs) - op.hidden(call)
        ctx.save_for_backward(*tensors, *outputs[shown:])
        ctx.sizes = _sizes(tensors)
        return outputs[:shown]

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (op, call, plan), needs = ctx.job, ctx.needs_input_grad[1:]
        saved = ctx.saved_tensors  # a hook may have unpacked these as anything
        fits = _sizes(saved[: len(needs)]) == ctx.sizes  # `weight.data = ...` may have changed one since
        plain = addressable(grads + saved) if fits else None
        if plain is None or torch.is_grad_enabled() or needs_plain_torch():
            return None, *reference_backward(partial(op.reference, call), needs, grads, saved)
        return None, *op.backward(plan, needs, plain[: len(grads)], *plain[len(grads) :])


def _sizes(tensors: Sequence[Tensor | None]) -> list[int]:
    return [tensor.numel() for tensor in tensors if tensor is not None]


def reference_backward(
    reference: Callable[..., Sequence[Tensor]], needs: Sequence[bool], grads: Any, saved: Any
) -> Grads:
    """The gradient of each input that `needs` one, by autograd through `reference`. It can be differentiated."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases give partial derivatives, even where one input was computed from another.
        inputs = [t.view_as(t) if need else t for t, need in zip(saved, needs)]
        outputs = reference(*inputs)
    pairs = [
        (output, grad) for output, grad in zip(outputs, grads) if output.requires_grad and grad is not None
    ]
    found = torch.autograd.grad(
        [output for output, _ in pairs],
        _needed(inputs, needs),
        [grad for _, grad in pairs],
        create_graph=create_graph,
        materialize_grads=True,
    )
    return _placed(found, needs)


def _needed(items: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    return [item for item, need in zip(items, needs) if need]


def _placed(needed: Grads, needs: Sequence[bool]) -> Grads:
    found = iter(needed)
    return [next(found) if need else None for need in needs]
