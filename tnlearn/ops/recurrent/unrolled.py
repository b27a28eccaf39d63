"""A recurrent layer as a loop under plain autograd, around any linear operation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tnlearn.compiler.cells import CELLS, Cell
from tnlearn.ops.op import cast, widen
from tnlearn.runtime.loader import load

Projection = Callable[[Tensor, Tensor, Tensor | None], Tensor]

CELL_CODE = {cell.mode: load(cell.torch_source()) for cell in CELLS}
"""Each cell's generated torch. It is loaded here, since `torch.compile` cannot trace the loading."""


class RecurrentTensors(NamedTuple):
    """The tensors of one call. D is the number of directions, G of gates, K of terms, and H the width."""

    x: Tensor  # (steps, batch, in); the rows of a packed sequence, (rows, in); or one step, (batch, in)
    sizes: Tensor | None  # a packed sequence's batch at each step, on the CPU
    h: Tensor | None  # (D, batch, H), or for one step (batch, H); None is zeros
    c: Tensor | None
    w_ih: Tensor  # (D * G * H, K * in)
    w_hh: Tensor  # (D * G * H, K * H)
    b_ih: Tensor | None = None
    b_hh: Tensor | None = None

    @property
    def is_step(self) -> bool:
        return self.sizes is None and self.x.dim() == 2

    @property
    def steps(self) -> int:
        return 1 if self.is_step else (self.x if self.sizes is None else self.sizes).shape[0]


def unrolled(
    cell: Cell, linear: Projection, directions: int, layer: RecurrentTensors, by_step: bool = False
) -> list[Tensor]:
    """The output, (..., D * H), then each final state, (D, batch, H). For one step, the new states alone.

    The input of all steps is projected first, unless `by_step`.
    """
    inputs, runs = layer.x if by_step else linear(layer.x, layer.w_ih, layer.b_ih), []

    def own(tensor: Any, direction: int, dim: int = 0) -> Any:
        return tensor if tensor is None or directions == 1 else tensor.chunk(directions, dim)[direction]

    def start(state: Tensor | None, direction: int, first: Tensor) -> Tensor:
        if state is None:
            return widen(first.new_zeros((first.shape[0], layer.w_hh.shape[0] // (directions * cell.gates))))
        return widen(state if layer.is_step else state[direction])

    def advance(p: Tensor, states: Sequence[Tensor], weight: Tensor, bias: Any) -> Sequence[Tensor]:
        return _step(cell, widen(p), widen(linear(cast(states[0], p.dtype), weight, bias)), states)

    starts = (layer.h, layer.c)[: 1 + cell.has_memory]
    if layer.is_step:
        new = advance(inputs, [start(state, 0, inputs) for state in starts], layer.w_hh, layer.b_hh)
        return [cast(state, inputs.dtype) for state in new]
    for direction in range(directions):
        w_ih, w_hh, b_ih, b_hh = (own(tensor, direction) for tensor in layer[4:])
        p, weights = inputs if by_step else own(inputs, direction, -1), (w_hh, b_hh)
        steps = p.unbind() if layer.sizes is None else p.split(layer.sizes.tolist())
        states: Sequence[Tensor] = [start(state, direction, steps[0]) for state in starts]
        outputs = []
        for step in steps[::-1] if direction else steps:
            step = linear(step, w_ih, b_ih) if by_step else step
            if layer.sizes is None or len(step) == len(states[0]):
                new = states = advance(step, states, *weights)
            else:  # the shorter sequences wait
                new = advance(step, [state[: len(step)] for state in states], *weights)
                states = [torch.cat([moved, state[len(step) :]]) for moved, state in zip(new, states)]
            outputs.append(new[0])
        join = torch.stack if layer.sizes is None else torch.cat
        runs.append([join(outputs[::-1] if direction else outputs), *states])
    y, *finals = zip(*runs)
    results = [torch.cat(y, -1) if directions > 1 else y[0], *(torch.stack(final) for final in finals)]
    return [cast(result, step.dtype) for result in results]


def _step(cell: Cell, p: Tensor, q: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
    """The next states, from the input's sums `p` and the state's, `q`."""
    if cell.splits_last:
        (pr, pz, extra), (qr, qz, last) = p.chunk(3, 1), q.chunk(3, 1)
        return CELL_CODE[cell.mode].step((pr + qr, pz + qz, last), states[0], extra)[:1]
    sums = p + q  # a new tensor: selective checkpointing keeps the result of a product, and reads it again
    gates = sums.unsafe_chunk(cell.gates, 1) if cell.gates > 1 else [sums]  # these parts may be overwritten
    return CELL_CODE[cell.mode].step(gates, states[0], states[-1])[: len(states)]
