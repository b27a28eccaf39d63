"""Transformers whose feed-forward layers are task-based. Attention keeps torch's plain weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tnlearn.modules.attention import PlainAttention
from tnlearn.modules.base import NeuronModule, TaskModule
from tnlearn.modules.linear import TNLinear
from tnlearn.modules.starts import starts_as_twin
from tnlearn.modules.tracing import as_one_fx_call
from tnlearn.modules.whole import feed_forward
from tnlearn.neuron import CompiledNeuron, compile
from tnlearn.runtime.router import allows_torch, forced_route

Activation = str | Callable[[Tensor], Tensor]


class _TransformerLayer(TaskModule):
    """Builds the `torch.nn` layer that follows it among the bases, and replaces its feed-forward."""

    linear1: Any
    linear2: Any

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        symbolic_expression: str | CompiledNeuron = "x",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = (dropout, activation, layer_norm_eps, batch_first, norm_first, bias, device, dtype)
        super().__init__(d_model, nhead, 1, *options)  # a feed-forward of width 1 costs nothing to discard
        self.linear1 = TNLinear(d_model, dim_feedforward, symbolic_expression, bias, device, dtype)
        self.linear2 = TNLinear(dim_feedforward, d_model, symbolic_expression, bias, device, dtype)
        for child in self.children():
            if isinstance(child, nn.MultiheadAttention) and self.symbolic_expression != "x":
                child.__class__ = PlainAttention

    @property
    def symbolic_expression(self) -> str:
        return self.linear1.symbolic_expression

    def _feed_forward(self, x: Tensor) -> Tensor:
        return feed_forward(self.linear1, self.activation, self.dropout, self.linear2, x)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # In a copy, torch's decoder layer would replace an activation such as nn.GELU() with ReLU.
        nn.Module.__setstate__(self, state)


class TNTransformerEncoderLayer(_TransformerLayer, nn.TransformerEncoderLayer):
    """`nn.TransformerEncoderLayer` whose `linear1` and `linear2` are `TNLinear`.

    The input and output are (length, batch, d_model), or (batch, length, d_model) with `batch_first`.
    `symbolic_expression` gives the terms of those two layers, as text such as "x + sin(x)" or as a
    `CompiledNeuron`. The other arguments are those of `nn.TransformerEncoderLayer`.

    >>> TNTransformerEncoderLayer(16, 2, 32, symbolic_expression="x + sin(x)")(torch.randn(10, 4, 16)).shape
    torch.Size([10, 4, 16])
    """

    forward = as_one_fx_call(nn.TransformerEncoderLayer.forward)

    @property
    def activation_relu_or_gelu(self) -> int:
        """torch runs its inference kernel only if this is not 0. That kernel knows only plain linear layers."""
        for child in (self.linear1, self.linear2):
            plain = (
                child.neuron.expression == "x" if isinstance(child, TNLinear) else type(child) is nn.Linear
            )
            if not plain:
                return 0
        return self.__dict__["activation_relu_or_gelu"] if allows_torch(forced_route()) else 0

    @activation_relu_or_gelu.setter
    def activation_relu_or_gelu(self, kind: int) -> None:
        self.__dict__["activation_relu_or_gelu"] = kind

    def _ff_block(self, x: Tensor) -> Tensor:
        if not x.is_nested:
            return self.dropout2(self._feed_forward(x))
        # nn.TransformerEncoder turns padded sequences into a nested tensor, which lacks most functions.
        sequences = x.unbind()
        rows = self.dropout2(self._feed_forward(torch.cat(sequences)))
        return torch.nested.as_nested_tensor(list(rows.split([len(s) for s in sequences])), layout=x.layout)


class TNTransformerDecoderLayer(_TransformerLayer, nn.TransformerDecoderLayer):
    """`nn.TransformerDecoderLayer` whose `linear1` and `linear2` are `TNLinear`.

    It takes a target of (length, batch, d_model) and a memory of any length, and returns the target's shape.
    `symbolic_expression` gives the terms of those two layers, as text such as "x + sin(x)" or as a
    `CompiledNeuron`. The other arguments are those of `nn.TransformerDecoderLayer`.

    >>> layer = TNTransformerDecoderLayer(16, 2, 32, symbolic_expression="x + sin(x)")
    >>> layer(torch.randn(20, 4, 16), torch.randn(10, 4, 16)).shape
    torch.Size([20, 4, 16])
    """

    forward = as_one_fx_call(nn.TransformerDecoderLayer.forward)

    def _ff_block(self, x: Tensor) -> Tensor:
        return self.dropout3(self._feed_forward(x))


class TNTransformerEncoder(TaskModule, nn.TransformerEncoder):
    """`num_layers` copies of `encoder_layer`, which start with the same weights, and then `norm`.

    Its arguments are those of `nn.TransformerEncoder`. The input and output have the shapes of the layer's.

    `enable_nested_tensor` lets inference skip padded positions, which then come out as zeros. As in torch,
    it takes effect only where torch's inference kernel runs, and so only for the expression "x".

    >>> layer = TNTransformerEncoderLayer(16, 2, 32, symbolic_expression="x + sin(x)")
    >>> TNTransformerEncoder(layer, num_layers=2)(torch.randn(10, 4, 16)).shape
    torch.Size([10, 4, 16])
    """

    forward = as_one_fx_call(nn.TransformerEncoder.forward)

    def __init__(
        self,
        encoder_layer: nn.TransformerEncoderLayer,
        num_layers: int,
        norm: nn.Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        # torch would warn that it cannot use nested tensors with these layers.
        can_nest = (
            getattr(encoder_layer, "activation_relu_or_gelu", 0) and encoder_layer.self_attn.batch_first
        )
        super().__init__(encoder_layer, num_layers, norm, bool(enable_nested_tensor and can_nest), mask_check)
        self.enable_nested_tensor = enable_nested_tensor


class TNTransformerDecoder(TaskModule, nn.TransformerDecoder):
    """`num_layers` copies of `decoder_layer`, which start with the same weights, and then `norm`.

    The target, the memory and the output have the shapes of the layer's.

    >>> layer = TNTransformerDecoderLayer(16, 2, 32, symbolic_expression="x + sin(x)")
    >>> TNTransformerDecoder(layer, num_layers=2)(torch.randn(20, 4, 16), torch.randn(10, 4, 16)).shape
    torch.Size([20, 4, 16])
    """

    forward = as_one_fx_call(nn.TransformerDecoder.forward)


class TNTransformer(TaskModule, nn.Transformer):
    """`nn.Transformer` whose feed-forward layers are `TNLinear`.

    It takes a source and a target of (length, batch, d_model), and returns the target's shape.
    `symbolic_expression` gives the terms of those layers, as text such as "x + tanh(x)" or as a `CompiledNeuron`.
    The other arguments are those of `nn.Transformer`.

    Every matrix starts Xavier-uniform, in a custom encoder or decoder too. The exception is a layer with families
    or products, which starts near a linear one.

    >>> model = TNTransformer(16, 2, 1, 1, 32, symbolic_expression="x + tanh(x)")
    >>> model(torch.randn(10, 4, 16), torch.randn(20, 4, 16)).shape
    torch.Size([20, 4, 16])
    """

    forward = as_one_fx_call(nn.Transformer.forward)

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = "relu",
        custom_encoder: nn.Module | None = None,
        custom_decoder: nn.Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        symbolic_expression: str | CompiledNeuron = "x",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        neuron = compile(symbolic_expression)
        options = (dropout, activation, layer_norm_eps, batch_first, norm_first, bias, neuron, device, dtype)
        arguments: Any = (d_model, nhead, dim_feedforward, *options)

        def norm() -> nn.LayerNorm:
            return nn.LayerNorm(d_model, layer_norm_eps, bias=bias, device=device, dtype=dtype)

        encoder, decoder = custom_encoder, custom_decoder
        if encoder is None:
            encoder = TNTransformerEncoder(TNTransformerEncoderLayer(*arguments), num_encoder_layers, norm())
        if decoder is None:
            decoder = TNTransformerDecoder(TNTransformerDecoderLayer(*arguments), num_decoder_layers, norm())
        super().__init__(
            d_model, nhead, custom_encoder=encoder, custom_decoder=decoder, batch_first=batch_first
        )
        self.symbolic_expression = neuron.expression

    def _reset_parameters(self) -> None:
        super()._reset_parameters()
        for layer in self.modules():
            if isinstance(layer, NeuronModule) and not starts_as_twin(layer.neuron):
                layer.reset_parameters()
