"""The recurrent layers."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from tnlearn.errors import InputError
from tnlearn.modules.base import NeuronModule, restart_learned
from tnlearn.modules.starts import Weight, start_, starts_as_twin
from tnlearn.modules.tracing import fx_call, stored_parameters
from tnlearn.neuron import CompiledNeuron, compile
from tnlearn.ops.op import needs_plain_torch
from tnlearn.ops.recurrent.op import recurrent, route
from tnlearn.ops.recurrent.projected import joined
from tnlearn.runtime.private_torch import is_transforming
from tnlearn.runtime.router import allows_torch, forced_route

Device = torch.device | str | None


def elman_mode(nonlinearity: str) -> str:
    """torch's name for the cell of a plain RNN with that nonlinearity."""
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
    return f"RNN_{nonlinearity.upper()}"


class Recurrence(NeuronModule):
    """What layers and cells share. Their parameters have the names that the `torch.nn` twins give them."""

    mode: str
    input_size: int
    hidden_size: int
    bias: bool
    _widened: tuple[str, ...] = ()

    def _allocate(self, widened: Sequence[str], device: Device, dtype: torch.dtype | None) -> None:
        """Replace the twin's meta parameters. Those in `widened` get a block for each term, and learned parameters."""
        self._widened, self._shapes, learned = tuple(widened), {}, []
        for name, twin in list(self.named_parameters()):
            shape = tuple(twin.shape)
            if name in widened:
                shape = (shape[0], self.neuron.blocks * shape[1])
                starts = self.neuron.starting_values(twin.shape[1], device, dtype)
                learned += [(key + name.removeprefix("weight"), start) for key, start in starts.items()]
            self._shapes[name] = shape
            setattr(self, name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        if learned:
            self._modules["inner"] = nn.ParameterDict(learned)

    def reset_parameters(self) -> None:
        """Start the weights as the twin does, or with families or products, near a plain layer."""
        super().reset_parameters()
        for name, weight in zip(self._widened, self._weights_with_terms()):
            restart_learned(self.neuron, self._learned(name))
            if not starts_as_twin(self.neuron):  # the twin's start would make a family's gradients overflow
                start_(weight, self.neuron)

    def _weights_with_terms(self) -> list[Weight]:
        weights, bound = [getattr(self, name) for name in self._widened], self.hidden_size**-0.5
        return [Weight(weight, 1, weight.shape[1] / (self.neuron.blocks or 1), bound) for weight in weights]

    def _learned(self, name: str) -> dict[str, Tensor]:
        """The learned parameters of the terms that the weight `name` multiplies: `a_hh_l0` for `weight_hh_l0`."""
        return {key: self.inner[key + name.removeprefix("weight")] for key in self.neuron.learned}

    def term_weights(self, name: str | None = None) -> tuple[Tensor, ...]:
        """Each term's block of the weight `name` (by default the first), as a view in the twin's shape."""
        if name is not None and name not in self._widened:
            raise ValueError(f"{name!r} has no terms; choose from {', '.join(self._widened)}")
        weight, blocks = getattr(self, name or self._widened[0]), self.neuron.blocks
        return weight.tensor_split(blocks, 1) if blocks else ()

    def _is_twin(self) -> bool:
        return self.neuron.terms == ("x",) and allows_torch(forced_route())

    def _weights(self) -> list[Tensor]:
        """The parameters in the twin's order. The kernels rely on their shapes."""
        weights, own = [], stored_parameters(self)
        for name, shape in self._shapes.items():
            weight: Any = own[name] if name in own else getattr(self, name)  # getattr is slow on a module
            if weight.shape != shape:
                raise InputError(f"{name} must be {shape}, not {tuple(weight.shape)}")
            weights.append(weight)
        return weights

    def _check_input(self, x: Tensor, dims: tuple[int, ...], form: str) -> None:
        if not isinstance(x, Tensor):
            raise TypeError(f"the input must be a tensor, not {type(x).__name__}")
        if x.dim() not in dims or x.shape[-1] != self.input_size:
            raise InputError(f"the input must be {form.format(self.input_size)}, not {tuple(x.shape)}")

    def _states(self, hx: Any, shape: tuple[int, ...], x: Tensor) -> Sequence[Tensor]:
        """`hx` as a sequence of tensors, each checked to be of `shape`. It is empty for None."""
        if hx is None:
            return []
        pair = self.mode == "LSTM"
        states = hx if pair and isinstance(hx, (tuple, list)) else (hx,)
        if len(states) != 1 + pair or not (isinstance(states[0], Tensor) and isinstance(states[-1], Tensor)):
            raise InputError(f"hx must be {'a pair of tensors, (h, c)' if pair else 'one tensor'}, or None")
        for name, state in zip("hc", states):
            if state.shape != shape:
                raise InputError(
                    f"for this input, the state {name} must be {shape}, not {tuple(state.shape)}"
                )
            if state.device != x.device:
                raise InputError(f"the input is on {x.device}, but the state {name} is on {state.device}")
            mixed = state.dtype != x.dtype
            if mixed and not (state.is_floating_point() and torch.is_autocast_enabled(x.device.type)):
                raise InputError(f"the input has dtype {x.dtype}, but the state {name} has {state.dtype}")
        return states

    def _layer(
        self, neuron: CompiledNeuron, x: Tensor, sizes: Any, states: Any, weights: Any, first: int = 0
    ) -> Sequence[Tensor]:
        """One layer's output and final states, or one step's new states.

        `weights` has a list for each direction. `first` counts the directions of the layers before.
        """
        sides = []
        for k, own in enumerate(weights, first):
            w_ih, w_hh, b_ih, b_hh = own if self.bias else (*own, None, None)
            learned_ih = learned_hh = []
            if neuron.learned:
                state = x.new_empty((0, self.hidden_size))  # only its shape and device are checked
                learned_ih = neuron.parameters(self._learned(self._widened[2 * k]), x)
                learned_hh = neuron.parameters(self._learned(self._widened[2 * k + 1]), state)
            sides.append((w_ih, b_ih, learned_ih, w_hh, b_hh, learned_hh))
        return recurrent(neuron.basis, self.mode, x, sizes, states, sides)

    def _route(self, neuron: CompiledNeuron, x: Tensor, directions: int) -> str:
        """The route of `_layer`, for a sequence whose first step is `x`."""
        w_ih, w_hh = self._weights()[:2]
        return "torch" if self._is_twin() else route(neuron.basis, self.mode, directions, x, w_ih, w_hh)


class TNRNNBase(Recurrence, nn.RNNBase):
    """A stack of recurrent layers. Subclasses choose the cell."""

    def __init__(
        self,
        mode: str,
        twin: tuple[Any, ...],
        expression: str | CompiledNeuron,
        device: Device,
        dtype: torch.dtype | None,
        basis_on: str,
    ) -> None:
        neuron = compile(expression)
        if basis_on not in ("both", "input"):
            raise ValueError(f"basis_on must be 'both' or 'input', not {basis_on!r}")
        if basis_on == "input" and neuron.has_products:
            raise ValueError("torch's kernel cannot form products of projections; use basis_on='both'")
        self.neuron, self.basis_on = neuron, basis_on
        self._inner = neuron if basis_on == "both" else compile("x")  # the neuron inside the recurrence
        super().__init__(mode, *twin, device="meta")  # type: ignore[misc]
        weights = [name for name in self._flat_weights_names if name.startswith("weight")]
        first_inputs = [name for name in weights if name.startswith("weight_ih_l0")]
        self._allocate(weights if basis_on == "both" else first_inputs, device, dtype)
        self._init_flat_weights()
        self.reset_parameters()

    def flatten_parameters(self) -> None:
        """Lay the weights out for cuDNN, if it runs this layer. The generated kernels need no such layout."""
        if self.basis_on == "input" or self.neuron.terms == ("x",):
            # cuDNN sees the expanded input, so torch lays the weights out for a stand-in of that width.
            as_cudnn_sees_it: Any = SimpleNamespace(**vars(self))
            as_cudnn_sees_it.input_size *= self.neuron.blocks
            nn.RNNBase.flatten_parameters(as_cudnn_sees_it)

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        """The last layer's output at every step, and every layer's final state. D is the number of directions.

        Args:
            input: (steps, batch, input_size), (batch, steps, input_size) with `batch_first`, (steps, input_size),
                or a `PackedSequence`. The output has the same form, with D * hidden_size features.
            hx: the first state, zeros by default. A state is (D * num_layers, batch, hidden_size); for an LSTM,
                it is a pair of those, (h, c).
        """
        if isinstance(input, Proxy):
            return fx_call(self, input, hx)
        count = self.num_layers * (1 + self.bidirectional)
        output: Tensor | PackedSequence
        if isinstance(input, PackedSequence):
            x, sizes, order, back = input
            self._check_input(x, (2,), "a packed sequence of (rows, {0})")
            _check_packing(input)
            states = self._states(hx, (count, int(sizes[0]), self.hidden_size), x)
            states = [state if order is None else state.index_select(1, order) for state in states]
            y, *finals = self._run(x, sizes, states)
            output = PackedSequence(y, sizes, order, back)
            finals = [final if back is None else final.index_select(1, back) for final in finals]
        else:
            axes = "batch, steps" if self.batch_first else "steps, batch"
            self._check_input(input, (2, 3), f"({axes}, {{0}}) or (steps, {{0}})")
            if input.dim() == 2:
                states = self._states(hx, (count, self.hidden_size), input)
                results = self._run(input.unsqueeze(1), None, [state.unsqueeze(1) for state in states])
                output, *finals = [result.squeeze(1) for result in results]
            else:
                x = input.transpose(0, 1) if self.batch_first else input
                y, *finals = self._run(x, None, self._states(hx, (count, x.shape[1], self.hidden_size), x))
                output = y.transpose(0, 1) if self.batch_first else y
        return output, tuple(finals) if self.mode == "LSTM" else finals[0]

    def route(self, input: Tensor | PackedSequence) -> str:
        """The route that the steps of a call on `input` would take. It is "torch" where torch's own kernel runs."""
        if isinstance(input, PackedSequence):
            x = input.data[: int(input.batch_sizes[0])]
        else:
            self._check_input(input, (2, 3), "a sequence with {0} features")
            x = input[:1] if input.dim() == 2 else input.select(int(self.batch_first), 0)
        if self.basis_on == "input" and _twin_kernel_serves():
            return "torch"
        return self._route(self._inner, x, 1 + self.bidirectional)

    def _run(self, x: Tensor, sizes: Tensor | None, states: Sequence[Tensor]) -> Sequence[Tensor]:
        """The output and final states for `x`, which is (steps, batch, in) or packed."""
        if x.shape[0] == 0:
            raise InputError("the sequence must have at least one step")
        twin, on_input = self._is_twin(), self.basis_on == "input"
        weights, directions, each = self._weights(), 1 + self.bidirectional, 4 if self.bias else 2
        if on_input and self.neuron.learned and self.bidirectional:
            # The kernel takes one input. It gets both directions' terms, and zero weights for the other's.
            x = torch.cat([self.neuron.expand(x, self._learned(name)) for name in self._widened], -1)
            weights[0], weights[each] = torch.block_diag(weights[0], weights[each]).chunk(2)
        elif on_input and not twin:
            x = self.neuron.expand(x, self._learned("weight_ih_l0"))
        if (on_input or twin) and _twin_kernel_serves():
            return self._run_twin_kernel(x, sizes, states, weights)
        if torch.jit.is_tracing():
            x = _with_traced_steps(x, sizes, [int(x.shape[0])] if sizes is None else sizes.tolist())
        finals = []
        for first in range(0, self.num_layers * directions, directions):
            if first and self.dropout:
                x = F.dropout(x, self.dropout, self.training)
            own = [weights[k * each : (k + 1) * each] for k in range(first, first + directions)]
            starts = [s[first : first + directions] for s in states] if self.num_layers > 1 else states
            x, *final = self._layer(self._inner, x, sizes, starts, own, first)
            finals.append(final)
        return [x, *joined(finals)]

    def _run_twin_kernel(
        self, x: Tensor, sizes: Tensor | None, states: Any, weights: Any
    ) -> Sequence[Tensor]:
        if not torch.compiler.is_compiling():
            self._update_flat_weights()
        if x.dtype != weights[0].dtype and not torch.is_autocast_enabled(x.device.type):
            raise InputError(f"the input has dtype {x.dtype}, but the weights have {weights[0].dtype}")
        if not states:
            batch = x.shape[1] if sizes is None else sizes[0]  # a trace would fix an int
            shape: Any = (self.num_layers * (1 + self.bidirectional), batch, self.hidden_size)
            states = [x.new_zeros(shape) for _ in range(1 + (self.mode == "LSTM"))]
        hx = states if self.mode == "LSTM" else states[0]
        options = (weights, self.bias, self.num_layers, self.dropout, self.training, self.bidirectional)
        kernel = getattr(torch, self.mode.lower())
        return kernel(x, hx, *options, False) if sizes is None else kernel(x, sizes, hx, *options)

    def extra_repr(self) -> str:
        parts = [super().extra_repr(), f"symbolic_expression={self.symbolic_expression!r}"]
        if self.mode == "RNN_RELU":
            parts.append("nonlinearity='relu'")
        if self.basis_on == "input":
            parts.append("basis_on='input'")
        return ", ".join(parts)


def _twin_kernel_serves() -> bool:
    """Whether torch's own recurrent kernel may run.

    It has no rule for `vmap`, and `torch.compile` unrolls it or fails. `torch.export` keeps it as one call.
    """
    if is_transforming():
        return False
    return not torch.compiler.is_compiling() or needs_plain_torch()


@torch.jit.script_if_tracing
def _with_traced_steps(x: Tensor, sizes: Tensor | None, traced: list[int]) -> Tensor:
    """`x`, checked each time that a trace runs. `traced` is the length, or a packed sequence's batch sizes."""
    steps = [x.shape[0]] if sizes is None else [int(size) for size in sizes]
    if steps != traced:
        raise ValueError(
            "torch.jit.trace unrolled this tnlearn recurrent layer for sequences of other lengths; "
            "trace it again, or use torch.compile, which takes any length"
        )
    return x


def _check_packing(packed: PackedSequence) -> None:
    """A PackedSequence can be put together by hand, and the kernels find their rows by its sizes."""
    counts, rows, order = packed.batch_sizes.tolist(), packed.data.shape[0], packed.sorted_indices
    if not counts or counts[-1] < 1 or sum(counts) != rows or counts != sorted(counts, reverse=True):
        raise InputError(f"batch_sizes must be positive, never rise, and add up to the {rows} packed rows")
    if order is not None and order.numel() != counts[0]:
        raise InputError(f"sorted_indices must list all {counts[0]} sequences, not {order.numel()}")


class TNRNN(TNRNNBase):
    """`nn.RNN` with h' = act(sum_k W_ih_k f_k(x) + b_ih + sum_k W_hh_k f_k(h) + b_hh) in every layer.

    Each weight has the terms' blocks side by side, and starts uniform within 1 / sqrt(hidden_size); with families
    or products it starts near a plain layer. `inner` has the learned parameters, as `a_ih_l0`, `a_hh_l0` and so on.

    Args:
        input_size, hidden_size: the number of features of the input, and of the state.
        num_layers, nonlinearity, bias, batch_first, dropout, bidirectional, device, dtype: as in `nn.RNN`.
        symbolic_expression: the terms f_k, as text such as "x + sin(x)" or as a `CompiledNeuron`.
        basis_on: "both" applies the terms to the input and the state of every layer. "input" applies them only to
            the first layer's input, and runs torch's own kernel.

    Shape:
        The input is (steps, batch, input_size), (steps, input_size) or a `PackedSequence`. With D directions,
        the output is (steps, batch, D * hidden_size), and a state is (D * num_layers, batch, hidden_size).
        `batch_first` swaps the first two axes of the input and the output.

    >>> output, h = TNRNN(10, 20, 2, symbolic_expression="x + sin(x)")(torch.randn(5, 3, 10))
    >>> output.shape, h.shape
    (torch.Size([5, 3, 20]), torch.Size([2, 3, 20]))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        symbolic_expression: str | CompiledNeuron = "x",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        basis_on: str = "both",
    ) -> None:
        twin = (input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__(elman_mode(nonlinearity), twin, symbolic_expression, device, dtype, basis_on)
        self.nonlinearity = nonlinearity


class _Gated(TNRNNBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        symbolic_expression: str | CompiledNeuron = "x",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        basis_on: str = "both",
    ) -> None:
        twin = (input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__(self.mode, twin, symbolic_expression, device, dtype, basis_on)


class TNLSTM(_Gated):
    """`nn.LSTM` with sum_k W_k f_k(.) in place of each product with the input or with h.

    Arguments and shapes are those of `TNRNN`, without `nonlinearity`. The state is a pair, (h, c).

    >>> output, (h, c) = TNLSTM(10, 20, 2, symbolic_expression="x + x**2")(torch.randn(5, 3, 10))
    >>> output.shape, c.shape
    (torch.Size([5, 3, 20]), torch.Size([2, 3, 20]))
    """

    mode = "LSTM"


class TNGRU(_Gated):
    """`nn.GRU` with sum_k W_k f_k(.) in place of each product with the input or with h.

    Arguments and shapes are those of `TNRNN`, without `nonlinearity`.

    >>> output, h = TNGRU(10, 20, bidirectional=True, symbolic_expression="x + sin(x)")(torch.randn(5, 3, 10))
    >>> output.shape, h.shape
    (torch.Size([5, 3, 40]), torch.Size([2, 3, 20]))
    """

    mode = "GRU"
