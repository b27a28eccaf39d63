"""Under `torch.fx.symbolic_trace`, each layer is one call in the graph, as the layers of `torch.nn` are."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import nn
from torch.fx import Proxy
from torch.fx.proxy import TraceError

from tnlearn.runtime.private_torch import hooks_of


def foreign_hooks(layer: nn.Module) -> list[Any]:
    """The hooks that run when `layer` is called, but for our own."""
    return [hook for hook in hooks_of(layer) if getattr(hook, "__module__", "") != "tnlearn.modules.linear"]


def fx_call(layer: nn.Module, input: Any, *args: Any, **options: Any) -> Any:
    """Record a call of `layer`. A `forward` returns this when its `input` is a `torch.fx.Proxy`."""
    path = input.tracer.path_of_module(layer)
    if foreign_hooks(layer):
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
