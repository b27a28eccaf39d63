"""gMLP for time series: gated blocks that mix positions with a learned projection, in place of attention."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from tnlearn.errors import InputError
from tnlearn.modules.base import TaskModule
from tnlearn.modules.linear import TNLinear
from tnlearn.modules.tracing import fx_call
from tnlearn.neuron import CompiledNeuron, compile

_MakeLinear = Callable[[int, int], TNLinear]
_MakeNorm = Callable[[int], nn.LayerNorm]


class SpatialGatingUnit(nn.Module):
    """(batch, length, width) to (batch, length, width / 2): one half, gated by the other's mix over time."""

    def __init__(self, width: int, seq_len: int, linear: _MakeLinear, norm: _MakeNorm) -> None:
        super().__init__()
        self.norm, self.proj = norm(width // 2), linear(seq_len, seq_len)

    def forward(self, x: Tensor) -> Tensor:
        u, v = x.chunk(2, -1)
        return u * self.proj(self.norm(v).mT.contiguous()).mT


class GMLPBlock(nn.Module):
    """x + dropout(proj_out(sgu(gelu(proj_in(norm(x)))))), on (batch, length, d_model)."""

    def __init__(
        self, d_model: int, width: int, seq_len: int, dropout: float, linear: _MakeLinear, norm: _MakeNorm
    ) -> None:
        super().__init__()
        self.norm, self.proj_in = norm(d_model), linear(d_model, width)
        self.sgu = SpatialGatingUnit(width, seq_len, linear, norm)
        self.proj_out, self.dropout = linear(width // 2, d_model), nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.dropout(self.proj_out(self.sgu(F.gelu(self.proj_in(self.norm(x))))))


class TNGMLP(TaskModule):
    """A classifier of series, from (batch, n_vars, seq_len) to logits of (batch, n_classes).

    It is the gMLP of Liu et al., "Pay Attention to MLPs" (2021), with every projection a `TNLinear`. It projects
    each time step, runs the gated blocks, and classifies the mean over time.

    Args:
        n_vars, seq_len: the variables of a series, and its steps. The length is fixed.
        n_classes: the number of logits.
        d_model: the features of a step, between blocks.
        ff_mult: how many times wider a step is inside a block. `d_model * ff_mult` must be even.
        n_layers: the number of blocks.
        dropout: the probability of dropping a value of a block's output, in training.
        symbolic_expression: the terms of every projection, as text such as "x + x**2" or as a `CompiledNeuron`.
        device, dtype: those of the parameters.

    >>> TNGMLP(3, 50, 5, d_model=16, symbolic_expression="x + sin(x)")(torch.randn(8, 3, 50)).shape
    torch.Size([8, 5])
    """

    def __init__(
        self,
        n_vars: int,
        seq_len: int,
        n_classes: int,
        d_model: int = 128,
        ff_mult: int = 4,
        n_layers: int = 4,
        dropout: float = 0.1,
        symbolic_expression: str | CompiledNeuron = "x",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if min(n_vars, seq_len, n_classes, d_model, ff_mult) < 1 or n_layers < 0:
            raise ValueError(
                "n_vars, seq_len, n_classes, d_model and ff_mult must be positive, n_layers not negative"
            )
        width = d_model * ff_mult
        if width % 2:
            raise ValueError(f"the gating unit halves d_model * ff_mult, so that must be even, not {width}")
        neuron = compile(symbolic_expression)
        linear = partial(TNLinear, symbolic_expression=neuron, device=device, dtype=dtype)
        norm = partial(nn.LayerNorm, device=device, dtype=dtype)
        self.n_vars, self.seq_len, self.n_classes, self.d_model = n_vars, seq_len, n_classes, d_model
        self.symbolic_expression = neuron.expression
        self.input_proj = linear(n_vars, d_model)
        self.blocks = nn.Sequential(
            *(GMLPBlock(d_model, width, seq_len, dropout, linear, norm) for _ in range(n_layers))
        )
        self.final_norm, self.head = norm(d_model), linear(d_model, n_classes)

    def forward(self, x: Tensor) -> Tensor:
        """The logits, (batch, n_classes), for `x` of (batch, n_vars, seq_len). Both may lack the batch axis."""
        if isinstance(x, Proxy):
            return fx_call(self, x)
        if x.dim() not in (2, 3) or x.shape[-2:] != (self.n_vars, self.seq_len):
            expected = f"(batch, n_vars, seq_len) = (batch, {self.n_vars}, {self.seq_len})"
            raise InputError(f"the input must be {expected}, or one such series; it is {tuple(x.shape)}")
        return self.head(self.final_norm(self.blocks(self.input_proj(x.mT))).mean(-2))

    def route(self, x: Tensor) -> str:
        return self.input_proj.route(x.mT)

    def forward_probs(self, x: Tensor) -> Tensor:
        """The probability of each class, (batch, n_classes), for `x` of (batch, n_vars, seq_len)."""
        return self(x).softmax(-1)
