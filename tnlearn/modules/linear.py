"""The fully connected layer."""

import math
from abc import ABC
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from tnlearn.errors import InputError
from tnlearn.modules.curves.edges import EdgeModule
from tnlearn.modules.starts import Weight
from tnlearn.modules.tracing import fx_call, stored_parameters
from tnlearn.neuron import CompiledNeuron, compile
from tnlearn.ops.linear.op import linear, route


def _must_be_called(layer: nn.Module, args: object) -> None:
    """A hook that does nothing, but keeps `nn.TransformerEncoderLayer` from its inference kernel.

    That kernel reads the weights of the feed-forward layers and never calls them, unless one has a hook. With
    several terms it fails on the weight's shape. With one, it would take the layer for a plain one.
    """


class _Linear(EdgeModule):
    """All that `TNLinear` does, without `nn.Linear` among the bases."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        symbolic_expression: str | CompiledNeuron = "x",
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)  # the twin's constructor would make a weight of its own
        self.neuron = compile(symbolic_expression)
        self.in_features, self.out_features = in_features, out_features
        width = self.neuron.blocks * in_features
        self.weight = nn.Parameter(torch.empty(out_features, width, device=device, dtype=dtype))
        offsets = nn.Parameter(torch.empty(out_features, device=device, dtype=dtype)) if bias else None
        self.register_parameter("bias", offsets)
        self._add_inner(in_features, device=device, dtype=dtype)
        self.reset_parameters()
        if self.neuron.blocks == 1 and self.neuron.expression != "x":
            self.register_forward_pre_hook(_must_be_called)
        self._choose_class()

    def _choose_class(self) -> None:
        """Stop being an `nn.Linear`, if a tool that took the weight for a plain one would not fail.

        Tools such as peft find layers with `isinstance`. To merge a plain weight into ours fails on the shapes
        if there are several terms. With one term, one input (it broadcasts over the blocks) or products, the
        result would be wrong without an error.
        """
        neuron = self.neuron
        fails_on_shapes = neuron.blocks > 1 and self.in_features != 1 and not neuron.has_products
        if type(self) is TNLinear and neuron.expression != "x" and not fails_on_shapes:
            self.__class__ = _NoTwinLinear  # type: ignore[assignment]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._choose_class()

    def term_weights(self) -> tuple[Tensor, ...]:
        """A view of `weight` for each term, or member of a family, as (out_features, in_features)."""
        return tuple(
            self.weight.narrow(1, k * self.in_features, self.in_features) for k in range(self.neuron.blocks)
        )

    def forward(self, input: Tensor) -> Tensor:
        """`input` is (..., in_features), and the output is (..., out_features)."""
        if isinstance(input, Proxy):
            return fx_call(self, input)
        neuron = self.neuron
        weight, bias = own_parameters(self) or (self.weight, self.bias)
        if neuron.blocks > 1 and weight.shape[-1] != neuron.blocks * self.in_features:
            # Half of the weight's columns would fit half of the input, but they are other terms' columns.
            raise InputError(
                f"the weight must have {neuron.blocks} blocks of {self.in_features} columns, not "
                f"{weight.shape[-1]} columns in all; a layer cannot run on a slice of them, as a rowwise plan "
                "of Hugging Face makes it do in inference"
            )
        learned = neuron.parameters(self.inner, input) if neuron.learned else ()
        return linear(neuron.basis, input, weight, bias, learned)

    def route(self, x: Tensor) -> str:
        return route(self.neuron.basis, x, self.weight)

    def _weights_with_terms(self) -> list[Weight]:
        bound = 1 / math.sqrt(self.in_features) if self.in_features else 0
        return [Weight(self.weight, 1, self.in_features, bound)]

    def _by_input(self, blocks: Tensor) -> Tensor:
        return blocks.mT

    def _as_twins(self, by_input: Tensor) -> Tensor:
        return by_input.mT

    def _inputs_last(self, input: Tensor) -> Tensor:
        if input.dim() == 0 or input.shape[-1] != self.in_features:
            raise InputError(f"the input must be (..., {self.in_features}), not {tuple(input.shape)}")
        return input

    def _with_neuron(self, neuron: CompiledNeuron) -> EdgeModule:
        has_bias = self.bias is not None
        return TNLinear(self.in_features, self.out_features, neuron, has_bias, "meta", self.weight.dtype)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, symbolic_expression={self.symbolic_expression!r}, bias={self.bias is not None}"


class TNLinear(_Linear, nn.Linear, ABC):
    """`nn.Linear` with task-based neurons: y = sum_k W_k f_k(x) + b, from (..., in_features) to (..., out_features).

    Args:
        in_features, out_features: the size of the last axis of the input, and of the output.
        symbolic_expression: the terms f_k, as text such as "x + sin(x)" or as a `CompiledNeuron`. With "x" this
            is `nn.Linear`.
        bias, device, dtype: as in `nn.Linear`.

    Attributes:
        weight: (out_features, K * in_features), a block for each of the K terms, side by side. It starts uniform
            within 1 / sqrt(in_features); with families or products, the layer starts near a linear one.
        bias: (out_features,), or None.
        inner: the parameters inside the terms, by name, such as the "a" of "sin(a*x); a=2".
        neuron: the compiled expression.

    >>> TNLinear(20, 30, "x + sin(x)")(torch.randn(128, 20)).shape
    torch.Size([128, 30])
    """


@TNLinear.register
class _NoTwinLinear(_Linear):
    """A `TNLinear` that is no `nn.Linear`. Pickles name this class."""


_NoTwinLinear.__name__ = "TNLinear"


def own_parameters(layer: nn.Module) -> tuple[Any, Any] | None:
    """The weight and bias of a `TNLinear`, if they can be read from `stored_parameters`.

    It is None for any other class, whose attributes may be properties, and if pruning or the like replaces one.
    """
    if type(layer) is not TNLinear and type(layer) is not _NoTwinLinear:
        return None
    own = stored_parameters(layer)
    if "weight" not in own or "bias" not in own or "weight" in layer.__dict__ or "bias" in layer.__dict__:
        return None
    return own["weight"], own["bias"]
