"""A recurrent layer as a loop under plain autograd, around any linear operation."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tnlearn.compiler.cells import CELLS, Cell
from tnlearn.ops.op import cast, widen
from tnlearn.runtime.loader import load

CELL_CODE = {cell.mode: load(cell.torch_source()) for cell in CELLS}
"""Each cell's generated torch. It is loaded here, since `torch.compile` cannot trace the loading."""


def unrolled(
    cell: Cell,
    linear: Callable[..., Tensor],
    x: Tensor,
    sizes: Tensor | None,
    starts: Sequence[Tensor],
    weights: Sequence[Sequence[Any]],
) -> Sequence[Tensor]:
    """The output, (..., D * H), then each final state, (D, batch, H). For one step, the new states alone.

    D is the number of directions, and H the width.

    Args:
        linear: the projection of the input or the state, called with that tensor and its half of one of `weights`.
        x: (steps, batch, in); the rows of a packed sequence, (rows, in); or one step, (batch, in).
        sizes: a packed sequence's batch at each step, on the CPU.
        starts: the first h and c, each (D, batch, H), or for one step (batch, H). Without them, zeros.
        weights: for each direction, the input's weight, bias and list of learned parameters, and then the state's.
    """
    if sizes is None and x.dim() == 2:
        p = linear(x, *weights[0][:3])
        results = _step(cell, p, linear, weights[0][3:], starts or _zeros(cell, p))
        return [cast(state, p.dtype) for state in results]
    runs = []
    for direction, own in enumerate(weights):
        inputs = linear(x, *own[:3])
        steps = inputs.unbind() if sizes is None else inputs.split(sizes.tolist())
        states, outputs = [start[direction] for start in starts] or _zeros(cell, steps[0]), []
        for p in steps[::-1] if direction else steps:
            if sizes is None or len(p) == len(states[0]):
                new = states = _step(cell, p, linear, own[3:], states)
            else:  # the shorter sequences wait
                new = _step(cell, p, linear, own[3:], [state[: len(p)] for state in states])
                states = [torch.cat([moved, state[len(p) :]]) for moved, state in zip(new, states)]
            outputs.append(new[0])
        y = (torch.stack if sizes is None else torch.cat)(outputs[::-1] if direction else outputs)
        runs.append([y, *states])
    ys, *finals = zip(*runs)
    results = [torch.cat(ys, -1) if len(ys) > 1 else y, *map(torch.stack, finals)]
    return [cast(result, inputs.dtype) for result in results]


def _zeros(cell: Cell, p: Tensor) -> list[Tensor]:
    """States for the sums `p`."""
    return [p.new_zeros((p.shape[0], p.shape[1] // cell.gates))] * cell.states


def _step(cell: Cell, p: Tensor, linear: Callable[..., Tensor], weights: Any, states: Any) -> list[Tensor]:
    """The next states, in float32 at least, from the input's sums `p` and the state's `weights`."""
    q = linear(cast(states[0], p.dtype), *weights)
    if p.itemsize == 2:
        p, q, states = p.float(), q.float(), [widen(state) for state in states]
    if cell.splits_last:
        (pr, pz, c), (qr, qz, last) = p.chunk(3, 1), q.chunk(3, 1)
        gates: Sequence[Tensor] = (pr + qr, pz + qz, last)
    else:
        # The gates are overwritten, so they must not be part of q: selective checkpointing reads q again.
        gates, c = (p + q).unsafe_chunk(cell.gates, 1) if cell.gates > 1 else [p + q], states[-1]
    h, c = CELL_CODE[cell.mode].step(gates, states[0], c)
    return [h, c] if cell.has_memory else [h]
