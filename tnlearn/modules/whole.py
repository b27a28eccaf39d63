"""From a list of modules to a network that runs as one operation, where nobody could tell the difference."""

from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tnlearn.compiler.network import Prologue
from tnlearn.compiler.reading.parser import parse
from tnlearn.modules.linear import own_parameters
from tnlearn.modules.tracing import plain_forward
from tnlearn.ops.network.op import apply_prologue, may_be_whole, whole
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.native.tuning import is_too_wide
from tnlearn.runtime.network import CompiledNetwork, network_of
from tnlearn.runtime.private_torch import has_global_hooks
from tnlearn.runtime.router import forced_route

_NONE = Prologue()


class FunctionModule(nn.Module):
    """An activation that was given as a function."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, input: Tensor) -> Tensor:
        return self.function(input)

    def extra_repr(self) -> str:
        return getattr(self.function, "__name__", repr(self.function))


class PrologueModule(nn.Module):
    """An activation that can say what it does: its `prologue` is a `Prologue`, or None if none would do."""

    prologue: Any

    def forward(self, input: Tensor) -> Tensor:
        return apply_prologue(self.prologue, input)


_MODULES: dict[Any, tuple[str, ...]] = {
    nn.Identity.forward: ("",),
    nn.ReLU.forward: ("relu",),
    nn.LeakyReLU.forward: ("leaky_relu", "negative_slope"),
    nn.Sigmoid.forward: ("sigmoid",),
    nn.Tanh.forward: ("tanh",),
    nn.GELU.forward: ("gelu", "approximate"),
    nn.SiLU.forward: ("silu",),
    nn.Mish.forward: ("mish",),
    nn.ELU.forward: ("elu", "alpha"),
    nn.SELU.forward: ("selu",),
    nn.Softplus.forward: ("softplus", "beta", "threshold"),
}
"""By its `forward`, the function that a module applies, and the attributes that hold its settings."""

_FUNCTIONS = {
    getattr(space, name): name
    for space, names in [
        (torch, "relu sigmoid tanh sin cos"),
        (F, "relu leaky_relu gelu silu mish elu softplus"),
    ]
    for name in names.split()
}


@lru_cache(maxsize=256)
def _prologue(name: str, *settings: Any) -> Prologue | None:
    if settings in (("none",), ("tanh",)):
        return Prologue(parse("gelu(x)" if settings == ("none",) else "gelu_tanh(x)"))
    if not all(type(setting) in (int, float) and 0 < abs(setting) < 1e30 for setting in settings):
        return None
    return Prologue(parse(f"{name}({', '.join(['x', *map(repr, settings)])})"))


def prologue_of(activation: Any) -> Prologue | None:
    """The prologue that does what a call of `activation` does, or None if there is none."""
    if not isinstance(activation, nn.Module):
        return _function_prologue(activation)
    if (forward := plain_forward(activation)) is None:
        return None
    if isinstance(activation, PrologueModule):
        return activation.prologue
    if forward is FunctionModule.forward:
        return _function_prologue(activation.function)
    if forward not in _MODULES:
        return None
    name, *settings = _MODULES[forward]
    return _prologue(name, *map(vars(activation).get, settings))


def _function_prologue(function: Any) -> Prologue | None:
    name = next((name for known, name in _FUNCTIONS.items() if known is function), None)
    return _prologue(name) if name else None


def as_network(layers: Iterable[Any], activations: Iterable[Any]) -> tuple[CompiledNetwork, list[Any]] | None:
    """`TNLinear` layers with an activation between each two, and each one's weight, bias and `inner` in turn.

    It is None if a hook, a parametrization or another kind of module needs them to be called one by one.
    """
    if has_global_hooks():
        return None
    prologues, layers = [_NONE, *map(prologue_of, activations)], list(layers)
    if len(prologues) != len(layers):
        return None
    stages: list[tuple[Prologue, Basis]] = []
    tensors: list[Any] = []
    for prologue, layer in zip(prologues, layers):
        own = own_parameters(layer)
        if prologue is None or own is None or plain_forward(layer) is None:
            return None
        neuron, inner = layer.neuron, None
        if neuron.learned:
            inner = neuron.basis.join_learned([layer.inner[name] for name in neuron.learned])
        stages.append((prologue, neuron.basis))
        tensors += *own, inner
    return network_of(tuple(stages)), tensors


def run_whole(layers: Collection[Any], activations: Iterable[Any], x: Any) -> Tensor | None:
    """What the modules give for `x`, from one operation; or None if the caller must call them one by one."""
    if not may_be_whole(x, forced := forced_route()):
        return None
    if x.is_cpu and forced == "auto":
        for layer in layers:
            own = own_parameters(layer)
            if own is None or is_too_wide(own[0], layer.neuron.basis.is_elementary):
                return None
    found = as_network(layers, activations)
    return whole(found[0], forced, [x, *found[1]]) if found else None


def feed_forward(first: Any, activation: Any, dropout: Any, second: Any, x: Tensor) -> Tensor:
    """second(dropout(activation(first(x)))), as one operation if the dropout does nothing."""
    may_fold = not torch.compiler.is_compiling() and _is_idle(dropout)
    y = run_whole((first, second), (activation,), x) if may_fold else None
    return second(dropout(activation(first(x)))) if y is None else y


def _is_idle(dropout: Any) -> bool:
    if type(dropout) not in (nn.Dropout, nn.Identity) or plain_forward(dropout) is None:
        return False
    return type(dropout) is nn.Identity or not dropout.training or dropout.p == 0
