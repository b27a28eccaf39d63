"""The fully connected layer."""

import math

import torch
from torch import Tensor, nn

from tnlearn.modules.base import NeuronModule
from tnlearn.neuron import CompiledNeuron, compile


def _must_be_called(layer: nn.Module, args: object) -> None:
    """Unless a submodule has a hook, nn.TransformerEncoderLayer infers from its weights and skips its forward.

    With several terms the weight's shape stops that; with one, the result would be wrong without a word.
    """


class TNLinear(NeuronModule):
    """y = sum_k W_k f_k(x) + b, from (..., in_features) to (..., out_features).

    `weight` is (out_features, K * in_features), the terms' blocks side by side. It and `bias` start
    uniform within 1 / sqrt(in_features). With the expression "x" this is `nn.Linear`.

    >>> TNLinear(20, 30, "x + sin(x)")(torch.randn(128, 20)).shape
    torch.Size([128, 30])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        symbolic_expression: str | CompiledNeuron = "x",
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.neuron = compile(symbolic_expression)
        self.in_features, self.out_features = in_features, out_features
        width = self.neuron.blocks * in_features
        self.weight = nn.Parameter(torch.empty(out_features, width, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        offsets = nn.Parameter(torch.empty(out_features, device=device, dtype=dtype)) if bias else None
        self.register_parameter("bias", offsets)
        self.reset_parameters()
        if self.neuron.blocks == 1 and self.neuron.terms != ("x",):
            self.register_forward_pre_hook(_must_be_called)

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_features) if self.in_features else 0
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def term_weights(self) -> tuple[Tensor, ...]:
        """Each term's (out_features, in_features) block, as a view of `weight`."""
        return tuple(
            self.weight.narrow(1, k * self.in_features, self.in_features) for k in range(self.neuron.blocks)
        )

    def forward(self, input: Tensor) -> Tensor:
        return self.neuron.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, symbolic_expression={self.symbolic_expression!r}, bias={self.bias is not None}"
