"""Multi-head attention with task-based projections."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from tnlearn.errors import InputError
from tnlearn.modules.base import NeuronModule, TaskModule, learned_parameters, restart_learned
from tnlearn.modules.linear import TNLinear
from tnlearn.modules.starts import Weight, start_, starts_as_twin
from tnlearn.modules.tracing import fx_call
from tnlearn.neuron import CompiledNeuron, compile
from tnlearn.ops.linear.op import route


class _Attention(TaskModule):
    """The call of `nn.MultiheadAttention`, for a module with its attributes. `_linear` projects the inputs."""

    embed_dim: int
    kdim: int
    vdim: int
    num_heads: int
    head_dim: int
    dropout: float
    in_proj_weight: Any
    in_proj_bias: Any
    bias_k: Any
    bias_v: Any
    out_proj: Any

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, role: int) -> Tensor:
        """`role` is 0 for the query, 1 for the key and 2 for the value."""
        return F.linear(x, weight, bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, in the query's shape, and the attention weights, (batch, L, S).

        Args:
            query: (L, batch, embed_dim); (batch, L, embed_dim) with `batch_first`; or (L, embed_dim).
            key, value: the same, with the length S, and `kdim` and `vdim` features.
            key_padding_mask: (batch, S). True hides a key, and a float is added to its score.
            need_weights: False is faster, and returns None for the weights.
            attn_mask: (L, S) or (batch * heads, L, S), read as `key_padding_mask` is.
            average_attn_weights: False returns each head's weights, (batch, heads, L, S), and not their mean.
            is_causal: hide the keys after each query. It needs no `attn_mask`; one that is given must be causal.
        """
        if isinstance(query, Proxy):
            options = (key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
            return fx_call(self, query, key, value, *options)
        q, k, v = self._heads(query, key, value)
        dropout, weights = self.dropout if self.training else 0.0, None
        # torch's own `is_causal` would hide the extra keys too.
        needs_mask = key_padding_mask is not None or (
            self._extra_keys if is_causal else attn_mask is not None
        )
        if not needs_mask and not need_weights:
            context = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=bool(is_causal))
        else:
            mask = self._mask(q, k, query.dim() == 3, key_padding_mask, attn_mask, is_causal)
            if need_weights:
                weights = F.dropout(_weights(q, k, mask), dropout)
                context = weights @ v
                weights = weights.mean(1) if average_attn_weights else weights
            else:
                context = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        if query.dim() == 2:
            output = self.out_proj(context[0].transpose(0, 1).flatten(1))
            return output, None if weights is None else weights[0]
        context = context.transpose(1, 2) if self.batch_first else context.permute(2, 0, 1, 3)
        return self.out_proj(context.flatten(2)), weights

    def attention_maps(
        self,
        query: Tensor,
        key: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """Each head's attention weights, (batch, heads, L, S), with no dropout.

        `query`, `key`, `key_padding_mask`, `attn_mask` and `is_causal` are as in `forward`. The default `key` is
        the query.
        """
        q, k = self._heads(query, query if key is None else key)
        maps = _weights(q, k, self._mask(q, k, query.dim() == 3, key_padding_mask, attn_mask, is_causal))
        return maps if query.dim() == 3 else maps[0]

    @property
    def _extra_keys(self) -> int:
        """How many keys `add_bias_kv` and `add_zero_attn` append."""
        return int(self.bias_k is not None) + int(bool(self.add_zero_attn))

    def _heads(self, *inputs: Tensor) -> list[Tensor]:
        """The projections of a query, a key and perhaps a value, each as (batch, heads, length, head_dim)."""
        self._check(inputs)
        heads = self._project(inputs)
        if inputs[0].dim() == 2:
            heads = [x.transpose(0, 1)[None] for x in heads]
        else:
            heads = [x.transpose(1, 2) if self.batch_first else x.permute(1, 2, 0, 3) for x in heads]
        for i, extra in zip(range(1, len(heads)), (self.bias_k, self.bias_v)):
            if extra is not None:
                extra = extra.to(heads[i].dtype).view(self.num_heads, 1, self.head_dim)
                heads[i] = torch.cat([heads[i], extra.expand(heads[i].shape[0], -1, -1, -1)], 2)
            if self.add_zero_attn:
                heads[i] = F.pad(heads[i], (0, 0, 0, 1))
        return heads

    def _project(self, inputs: tuple[Tensor, ...]) -> list[Tensor]:
        """Each input as (..., heads, head_dim). Neighbours that are one tensor share an expansion and a product."""
        packed, biases = self.in_proj_weight, self.in_proj_bias
        projected: list[Tensor] = []
        starts = [i for i in range(len(inputs)) if i == 0 or packed is None or inputs[i] is not inputs[i - 1]]
        for start, stop in zip(starts, [*starts[1:], len(inputs)]):
            count, rows = stop - start, slice(start * self.embed_dim, stop * self.embed_dim)
            weight, bias = packed, biases
            if count < 3:
                weight = getattr(self, f"{'qkv'[start]}_proj_weight") if packed is None else packed[rows]
                bias = None if biases is None else biases[rows]
            y = torch.unflatten(self._linear(inputs[start], weight, bias, start), -1, (-1, self.head_dim))
            projected += y.chunk(count, -2) if count > 1 else [y]
        return projected

    def _check(self, inputs: tuple[Tensor, ...]) -> None:
        shapes: list[torch.Size] = []
        for name, x, width in zip(("query", "key", "value"), inputs, (self.embed_dim, self.kdim, self.vdim)):
            if x.is_nested:
                raise InputError(
                    "nested tensors are not supported; pad them, and pass key_padding_mask "
                    "(an nn.TransformerEncoder makes them unless it is built with enable_nested_tensor=False)"
                )
            shapes.append(shape := x.shape)
            if len(shape) not in (2, 3) or len(shape) != len(shapes[0]) or shape[-1] != width:
                raise InputError(
                    f"the {name} must have {width} features, and 2 or 3 axes like the others; it is {tuple(shape)}"
                )
        query, key = shapes[:2]
        batch = 0 if self.batch_first else 1
        if key[:-1] != shapes[-1][:-1] or (len(key) == 3 and key[batch] != query[batch]):
            listed = ", ".join(str(tuple(shape)) for shape in shapes)
            raise InputError(
                f"the inputs must have one batch size, and the key and value one length: {listed}"
            )

    def _mask(
        self,
        q: Tensor,
        k: Tensor,
        batched: bool,
        padding: Tensor | None,
        mask: Tensor | None,
        is_causal: bool,
    ) -> Tensor | None:
        """What is added to the scores, broadcast to (batch, heads, L, S)."""
        batch, heads, length = q.shape[:3]
        keys = k.shape[2] - self._extra_keys
        if mask is None and is_causal:
            mask = q.new_ones((length, keys), dtype=torch.bool).triu(1)
        if mask is not None:
            shape = (batch * heads, length, keys) if mask.dim() == 3 else (length, keys)
            mask = _additive(mask, "attn_mask", shape, q.dtype)
            mask = mask.unflatten(0, (batch, heads)) if mask.dim() == 3 else mask
        if padding is not None:
            padding = _additive(padding, "key_padding_mask", (batch, keys) if batched else (keys,), q.dtype)
            padding = padding.reshape(batch, 1, 1, keys)
            mask = padding if mask is None else mask + padding
        return F.pad(mask, (0, self._extra_keys)) if mask is not None and self._extra_keys else mask


class PlainAttention(_Attention, nn.MultiheadAttention):
    """`nn.MultiheadAttention`, but faster: it avoids the copies that torch makes of the query, key and value."""

    def forward(self, query: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
        kind = nn.MultiheadAttention if isinstance(query, Tensor) and query.is_nested else _Attention
        return kind.forward(self, query, *args, **options)


class TNMultiheadAttention(NeuronModule, _Attention):
    """`nn.MultiheadAttention` whose query, key, value and output projections are task-based.

    The call and the parameters' names are torch's. With K terms, each weight is K times as wide.
    Sequences are (length, batch, features), (batch, length, features) with `batch_first`, or unbatched.
    `is_causal=True` needs no mask. If every key is hidden from a query, its weights are zero, not NaN.
    The query, key and value share the learned parameters in `inner`. If `kdim` or `vdim` is not `embed_dim`,
    the key's are in `k_inner` and the value's in `v_inner`.

    Args:
        embed_dim, num_heads: the features of the query and the output, and the heads that divide them.
        dropout, bias, add_bias_kv, add_zero_attn, kdim, vdim, batch_first, device, dtype: as in the twin.
        symbolic_expression: the terms, as text such as "x + sin(x)" or as a `CompiledNeuron`.

    >>> x = torch.randn(10, 4, 16)
    >>> output, weights = TNMultiheadAttention(16, 2, symbolic_expression="x + sin(x)")(x, x, x)
    >>> output.shape, weights.shape
    (torch.Size([10, 4, 16]), torch.Size([4, 10, 10]))
    """

    # `nn.TransformerEncoderLayer` reads this of its `self_attn`. If true, it would run its kernel for plain weights.
    _qkv_same_embed_dim = False

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        symbolic_expression: str | CompiledNeuron = "x",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(
                f"embed_dim must be a positive multiple of num_heads, not {embed_dim} for {num_heads}"
            )
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be between 0 and 1, not {dropout}")
        self.neuron = compile(symbolic_expression)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = embed_dim if kdim is None else kdim, embed_dim if vdim is None else vdim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first

        def parameter(wanted: bool, *shape: int) -> nn.Parameter | None:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if wanted else None

        packed, blocks = self.kdim == self.vdim == embed_dim, self.neuron.blocks
        self.in_proj_weight = parameter(packed, 3 * embed_dim, blocks * embed_dim)
        self.q_proj_weight = parameter(not packed, embed_dim, blocks * embed_dim)
        self.k_proj_weight = parameter(not packed, embed_dim, blocks * self.kdim)
        self.v_proj_weight = parameter(not packed, embed_dim, blocks * self.vdim)
        self.in_proj_bias = parameter(bias, 3 * embed_dim)
        self.bias_k, self.bias_v = (parameter(add_bias_kv, 1, 1, embed_dim) for _ in range(2))
        self._add_inner(embed_dim, device=device, dtype=dtype)
        if self.neuron.learned and not packed:
            self.k_inner = learned_parameters(self.neuron, self.kdim, device=device, dtype=dtype)
            self.v_inner = learned_parameters(self.neuron, self.vdim, device=device, dtype=dtype)
        self.out_proj = TNLinear(embed_dim, embed_dim, self.neuron, bias, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start the input projections and the biases as torch does; `out_proj` has started its own weight."""
        for weight in self._weights_with_terms():
            if starts_as_twin(self.neuron):
                nn.init.xavier_uniform_(weight.tensor)
            else:
                start_(weight, self.neuron)
        for role in range(3):
            restart_learned(self.neuron, self._inner_of(role))
        for bias in (self.in_proj_bias, self.out_proj.bias):
            if bias is not None:
                nn.init.zeros_(bias)
        for extra in (self.bias_k, self.bias_v):
            if extra is not None:
                nn.init.xavier_normal_(extra)

    def route(self, x: Tensor) -> str:
        """The route of the projection of the query `x`, in self-attention."""
        return route(self.neuron.basis, x, self._weights_with_terms()[0].tensor)

    def _weights_with_terms(self) -> list[Weight]:
        weights = (self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        widths = (self.embed_dim, self.embed_dim, self.kdim, self.vdim)
        return [
            Weight(weight, 1, width, math.sqrt(6 / (len(weight) + width)))
            for weight, width in zip(weights, widths)
            if weight is not None
        ]

    def _inner_of(self, role: int) -> Any:
        return self._modules.get(("inner", "k_inner", "v_inner")[role], self.inner)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, role: int) -> Tensor:
        return self.neuron.linear(x, weight, bias, self._inner_of(role) if self.neuron.learned else None)

    def extra_repr(self) -> str:
        sizes = f"embed_dim={self.embed_dim}, num_heads={self.num_heads}"
        return f"{sizes}, symbolic_expression={self.symbolic_expression!r}"


def _additive(mask: Tensor, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if mask.shape != shape:
        raise InputError(f"{name} must be {shape}, not {tuple(mask.shape)}")
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)
    if not mask.is_floating_point():
        raise InputError(f"{name} must be boolean (True hides a key) or floating point, not {mask.dtype}")
    return mask.to(dtype)


def _weights(q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if mask is None:
        return scores.softmax(-1)
    # The softmax of a row with no key is NaN; `scaled_dot_product_attention` gives zeros there.
    no_keys = (mask == -math.inf).all(-1, keepdim=True)
    return (scores + mask.masked_fill(no_keys, 0)).softmax(-1).masked_fill(no_keys, 0)
