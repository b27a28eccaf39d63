"""Calls of a layer: whether a hook adds to one, and how `torch.fx.symbolic_trace` records each as one node."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.fx import Proxy
from torch.fx.proxy import TraceError

from tnlearn.runtime.private_torch import hooks_of

_GETATTR = nn.Module.__getattr__


def _foreign_hooks(layer: nn.Module) -> list[Any]:
    """The hooks that run when `layer` is called, but for our own."""
    return [hook for hook in hooks_of(layer) if getattr(hook, "__module__", "") != "tnlearn.modules.linear"]


def plain_forward(module: nn.Module) -> Any:
    """The `forward` of the module's class, if a call runs only that.

    It is None if pruning or a profiler's hook adds to the call, and for a module of TorchScript.
    """
    before = module._forward_pre_hooks or module._backward_pre_hooks
    hooked = before or module._forward_hooks or module._backward_hooks  # quicker than listing them
    if "forward" in module.__dict__ or (hooked and _foreign_hooks(module)):
        return None
    return getattr(type(module), "forward", None)


def stored_parameters(module: nn.Module) -> Mapping[str, Any]:
    """The module's own parameters, which are five times as quick to read here as through its attributes.

    It is empty for a tracer. `torch.fx` replaces `__getattr__`, and takes what is read past that for a constant.
    """
    is_traced = torch.compiler.is_compiling() or nn.Module.__getattr__ is not _GETATTR
    return {} if is_traced else module._parameters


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
