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
    by_step: bool = False,
) -> Sequence[Tensor]:
    """The output, (..., D * H), then each final state, (D, batch, H). For one step, the new states alone.

    D is the number of directions, and H the width.

    Args:
        linear: the projection of the input or the state, called with that tensor and its half of `weights`.
        x: (steps, batch, in); the rows of a packed sequence, (rows, in); or one step, (batch, in).
        sizes: a packed sequence's batch at each step, on the CPU.
        starts: the first h and c, each (D, batch, H), or for one step (batch, H). Without them, zeros.
        weights: for each direction, the input's weight, bias and list of learned parameters, and then the state's.
        by_step: whether to project the input step by step, and not all at once.
    """
    if sizes is None and x.dim() == 2:
        p = linear(x, *weights[0][:3])
        new = _step(cell, p, linear, weights[0][3:], starts or _zeros(cell, p))
        return new if p.itemsize > 2 else [state.to(p.dtype) for state in new]
    runs = []
    for direction, own in enumerate(weights):
        inputs = x if by_step else linear(x, *own[:3])
        steps = inputs.unbind() if sizes is None else inputs.split(sizes.tolist())
        states, outputs, of_state = [start[direction] for start in starts], [], own[3:]
        for p in steps[::-1] if direction else steps:
            p = linear(p, *own[:3]) if by_step else p
            states = states or _zeros(cell, p, steps[0])
            if sizes is None or len(p) == len(states[0]):
                new = states = _step(cell, p, linear, of_state, states)
            else:  # the shorter sequences wait
                new = _step(cell, p, linear, of_state, [state[: len(p)] for state in states])
                states = [torch.cat([moved, state[len(p) :]]) for moved, state in zip(new, states)]
            outputs.append(new[0])
        y = (torch.stack if sizes is None else torch.cat)(outputs[::-1] if direction else outputs)
        runs.append([y, *states])
    ys, *finals = zip(*runs)
    results = [torch.cat(ys, -1) if len(ys) > 1 else y, *map(torch.stack, finals)]
    return results if p.itemsize > 2 else [result.to(p.dtype) for result in results]


def _zeros(cell: Cell, p: Tensor, widest: Tensor | None = None) -> list[Tensor]:
    """States for the sums `p`, with as many rows as `widest` if it is given."""
    batch = (p if widest is None else widest).shape[0]
    return [p.new_zeros((batch, p.shape[1] // cell.gates))] * (1 + cell.has_memory)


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
