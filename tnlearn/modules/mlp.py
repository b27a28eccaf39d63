"""The multilayer perceptron."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from tnlearn.modules.base import TaskModule
from tnlearn.modules.linear import TNLinear
from tnlearn.modules.whole import FunctionModule, as_network, run_whole
from tnlearn.neuron import CompiledNeuron

Activation = str | Callable[[Tensor], Tensor]
Expression = str | CompiledNeuron

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "leakyrelu": nn.LeakyReLU,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "softmax": partial(nn.Softmax, dim=-1),
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "softplus": nn.Softplus,
    "identity": nn.Identity,
}

_Function = FunctionModule  # its name in the pickles of 1.0.0 and 1.1.0


def activation_module(activation: Activation) -> nn.Module:
    """A module for a name, a function or a module. "leaky_relu" and "LeakyReLU" are "leakyrelu"."""
    if isinstance(activation, nn.Module):
        return activation
    if isinstance(activation, type):
        return activation()
    if callable(activation):
        return FunctionModule(activation)
    name = re.sub(r"[\s_-]", "", str(activation).lower())
    if name not in ACTIVATIONS:
        raise ValueError(f"unknown activation {activation!r}; choose from {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]()


def _each(value: Any, count: int, what: str) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(
            f"these layer sizes take one {what} or a list of {count}, not a list of {len(value)}"
        )
    return list(value)


class TNMLP(TaskModule):
    """`TNLinear` layers with an activation between them, and none after the last.

    It maps (..., layer_sizes[0]) to (..., layer_sizes[-1]). On the native route, and on a Triton route that is
    forced, all its layers run as one operation, unless one has a hook or a parametrization, or an activation is
    not one of torch's common ones.

    Args:
        layer_sizes: every width, from the input's to the output's.
        activation: a name, a function or a module; or a list with one for each hidden layer.
        symbolic_expression: the neuron of every layer, or a list with one for each layer.
        bias, device, dtype: those of every layer, as in `nn.Linear`.

    >>> TNMLP((2, 32, 32, 1), "tanh", "x + x**2")(torch.randn(5, 2)).shape
    torch.Size([5, 1])
    """

    def __init__(
        self,
        layer_sizes: Sequence[int],
        activation: Activation | Sequence[Activation] = "relu",
        symbolic_expression: Expression | Sequence[Expression] = "x",
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if len(layer_sizes) < 2 or not all(isinstance(size, Integral) and size > 0 for size in layer_sizes):
            raise ValueError(
                f"layer_sizes is two or more positive integers, input first; got {layer_sizes!r}"
            )
        sizes = self.layer_sizes = tuple(map(int, layer_sizes))
        expressions = _each(symbolic_expression, len(sizes) - 1, "expression")
        self.layers = nn.ModuleList(
            TNLinear(n_in, n_out, expression, bias, device, dtype)
            for n_in, n_out, expression in zip(sizes, sizes[1:], expressions)
        )
        activations = map(activation_module, _each(activation, len(sizes) - 2, "activation"))
        self.activations = nn.ModuleList(activations).to(device=device, dtype=dtype)

    @property
    def source(self) -> str:
        """The Triton modules that the network runs on the "fused" route, one after another. It needs no GPU.

        The first is the forward pass of a narrow network. Then come each layer's kernels, with its activation.

        >>> "def network_forward(" in TNMLP((2, 32, 32, 1), "tanh", "x + x**2").source
        True
        """
        layers: Any = self.layers
        if (found := as_network(layers, self.activations)) is None:
            own = (layer.neuron.source_of("linear") for layer in layers if isinstance(layer, TNLinear))
            return "\n\n".join(dict.fromkeys(own))
        return found[0].all_sources()

    def forward(self, input: Tensor) -> Tensor:
        """`input` is (..., layer_sizes[0]), and the output is (..., layer_sizes[-1])."""
        modules: Any = self._modules  # an attribute costs a microsecond
        layers, activations = [*modules["layers"]], modules["activations"]
        if (output := run_whole(layers, activations, input)) is not None:
            return output
        for layer, activation in zip(layers, activations):
            input = activation(layer(input))
        return layers[-1](input)
