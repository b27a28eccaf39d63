"""Calls of a layer: whether a hook adds to one, and how `torch.fx.symbolic_trace` records each as one node."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import nn
from torch.fx import Proxy
from torch.fx.proxy import TraceError

from tnlearn.runtime.private_torch import hooks_of


def _foreign_hooks(layer: nn.Module) -> list[Any]:
    """The hooks that run when `layer` is called, but for our own."""
    return [hook for hook in hooks_of(layer) if getattr(hook, "__module__", "") != "tnlearn.modules.linear"]


def is_changed(module: nn.Module) -> bool:
    """Whether a call of `module` is more than its class's `forward`, as pruning or a profiler's hook makes it."""
    own = vars(module)
    before = own["_forward_pre_hooks"] or own["_backward_pre_hooks"]
    hooked = before or own["_forward_hooks"] or own["_backward_hooks"]  # quicker than listing them
    return "forward" in own or bool(hooked and _foreign_hooks(module))


def fx_call(layer: nn.Module, input: Any, *args: Any, **options: Any) -> Any:
    """Record a call of `layer`. A `forward` returns this when its `input` is a `torch.fx.Proxy`."""
    path = input.tracer.path_of_module(layer)
    if _foreign_hooks(layer):
        raise TraceError(
            f"the hooks of {path or type(layer).__name__} would run twice, in the graph and in the layer; "
            "add them after tracing, or trace with a Tracer whose is_leaf_module accepts this layer"
        )
    return input.tracer.create_proxy("call_module", path or "whole", (input, *args), options)


def as_one_fx_call(forward: Callable[..., Any]) -> Any:
    """`forward` of a class of `torch.nn`, for our subclass of it, which `torch.fx` would trace into."""

    @wraps(forward)
    def call(self: nn.Module, *args: Any, **options: Any) -> Any:
        if not isinstance(args[0] if args else options.get(first), Proxy):
            return forward(self, *args, **options)
        return fx_call(self, *(args or [options.pop(first)]), **options)

    first = forward.__code__.co_varnames[1]
    return call
