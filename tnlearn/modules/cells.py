"""The recurrent cells: each is one step of its layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from tnlearn.compiler.cells import CELLS, MODES
from tnlearn.modules.recurrent import Device, Recurrence, elman_mode
from tnlearn.modules.tracing import fx_call
from tnlearn.neuron import CompiledNeuron, compile


class TNRNNCellBase(Recurrence, nn.RNNCellBase):
    """A cell. Subclasses set `mode`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        symbolic_expression: str | CompiledNeuron = "x",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(bias, int):  # an expression in this place would pass for True
            raise TypeError(f"bias must be a bool, not {bias!r}")
        if min(input_size, hidden_size) < 1:
            raise ValueError(
                f"input_size and hidden_size must be positive, not {input_size} and {hidden_size}"
            )
        super().__init__(input_size, hidden_size, bias, CELLS[MODES.index(self.mode)].gates, device="meta")
        self.neuron = compile(symbolic_expression)
        self._allocate(["weight_ih", "weight_hh"], device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """The next state, from `input`, (batch, input_size), and the state `hx`, which is zeros by default.

        A state is (batch, hidden_size); for an LSTM, it is a pair of those, (h, c). All may lack the batch axis.
        """
        if isinstance(input, Proxy):
            return fx_call(self, input, hx)
        self._check_input(input, (1, 2), "(batch, {0}) or ({0},)")
        if input.dim() == 2:
            new = self._step(input, self._states(hx, (input.shape[0], self.hidden_size), input))
        else:
            states = [state[None] for state in self._states(hx, (self.hidden_size,), input)]
            new = [state[0] for state in self._step(input[None], states)]
        return tuple(new) if self.mode == "LSTM" else new[0]

    def route(self, input: Tensor) -> str:
        """The route that a call on `input` would take. It is "torch" where torch's own kernel runs."""
        self._check_input(input, (1, 2), "(batch, {0}) or ({0},)")
        return self._route(self.neuron, torch.atleast_2d(input), 1)

    def _step(self, x: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
        weights = self._weights()
        if not self._is_twin():
            return self._layer(self.neuron, x, None, states, [weights])
        pair, kernel = self.mode == "LSTM", getattr(torch, f"{self.mode.lower()}_cell")
        states = states or [x.new_zeros((x.shape[0], self.hidden_size))] * (1 + pair)
        return kernel(x, states, *weights) if pair else [kernel(x, *states, *weights)]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, symbolic_expression={self.symbolic_expression!r}"


class TNRNNCell(TNRNNCellBase):
    """One step of `TNRNN`, called as `nn.RNNCell` is.

    Args:
        input_size, hidden_size: the number of features of the input, and of the state.
        bias, nonlinearity, device, dtype: as in `nn.RNNCell`.
        symbolic_expression: the terms, which apply to both the input and the state.

    Shape:
        The input is (batch, input_size), and the state is (batch, hidden_size). Both may lack the batch axis.

    >>> TNRNNCell(10, 20, symbolic_expression="x + sin(x)")(torch.randn(3, 10), torch.randn(3, 20)).shape
    torch.Size([3, 20])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        symbolic_expression: str | CompiledNeuron = "x",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.mode, self.nonlinearity = elman_mode(nonlinearity), nonlinearity
        super().__init__(input_size, hidden_size, bias, symbolic_expression, device, dtype)


class TNLSTMCell(TNRNNCellBase):
    """One step of `TNLSTM`, called as `nn.LSTMCell` is.

    Arguments and shapes are those of `TNRNNCell`, without `nonlinearity`. The state is a pair, (h, c).

    >>> h, c = TNLSTMCell(10, 20, symbolic_expression="x + x**2")(torch.randn(3, 10))
    >>> c.shape
    torch.Size([3, 20])
    """

    mode = "LSTM"


class TNGRUCell(TNRNNCellBase):
    """One step of `TNGRU`, called as `nn.GRUCell` is.

    Arguments and shapes are those of `TNRNNCell`, without `nonlinearity`.

    >>> TNGRUCell(10, 20, symbolic_expression="x + cos(x)")(torch.randn(3, 10)).shape
    torch.Size([3, 20])
    """

    mode = "GRU"
