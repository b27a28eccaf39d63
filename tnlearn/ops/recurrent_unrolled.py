"""A recurrent layer as a loop under plain autograd, around any linear operation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tnlearn.ops.op import cast, widen
from tnlearn.ops.recurrent_cells import Cell

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class Layer(NamedTuple):
    """The tensors of one call. D is the number of directions, G of gates, K of terms, and H the width."""

    x: Tensor  # (steps, batch, in), or the rows of a packed sequence, (rows, in)
    sizes: Tensor | None  # a packed sequence's batch at each step, on the CPU
    h: Tensor | None  # (D, batch, H); None is zeros
    c: Tensor | None
    w_ih: Tensor  # (D * G * H, K * in)
    w_hh: Tensor  # (D * G * H, K * H)
    b_ih: Tensor | None
    b_hh: Tensor | None


def unrolled(cell: Cell, linear: Linear, directions: int, layer: Layer) -> list[Tensor]:
    """The output, (..., D * H), then each final state, (D, batch, H)."""
    inputs = linear(layer.x, layer.w_ih, layer.b_ih)
    runs = []
    for direction, p in enumerate(_parts(inputs, directions, -1)):
        steps = p.unbind() if layer.sizes is None else p.split(layer.sizes.tolist())
        states = [
            widen(p.new_zeros((steps[0].shape[0], p.shape[-1] // cell.gates)) if s is None else s[direction])
            for s in (layer.h, layer.c)[: 1 + cell.has_memory]
        ]
        weight, bias = (
            t if t is None else _parts(t, directions, 0)[direction] for t in (layer.w_hh, layer.b_hh)
        )
        outputs = []
        for step in steps[::-1] if direction else steps:
            if layer.sizes is None or len(step) == len(states[0]):
                states = one_step(cell, linear, step, states, weight, bias)
                outputs.append(states[0])
            else:  # the shorter sequences wait
                new = one_step(cell, linear, step, [state[: len(step)] for state in states], weight, bias)
                states = [torch.cat([moved, state[len(step) :]]) for moved, state in zip(new, states)]
                outputs.append(new[0])
        join = torch.stack if layer.sizes is None else torch.cat
        runs.append([join(outputs[::-1] if direction else outputs), *states])
    y, *finals = zip(*runs)
    results = [torch.cat(y, -1) if directions > 1 else y[0], *(torch.stack(final) for final in finals)]
    return [cast(result, inputs.dtype) for result in results]


def _parts(tensor: Tensor, count: int, dim: int) -> Sequence[Tensor]:
    return tensor.chunk(count, dim) if count > 1 else [tensor]


def one_step(
    cell: Cell, linear: Linear, p: Tensor, states: list[Tensor], weight: Any, bias: Any
) -> list[Tensor]:
    """The next states, from the input's projection `p`. States are in float32 at least."""
    p, q = widen(p), widen(linear(cast(states[0], p.dtype), weight, bias))
    if cell.splits_last:
        (*ps, extra), (*qs, last) = p.chunk(cell.gates, -1), q.chunk(cell.gates, -1)
        gates = [*(a + b for a, b in zip(ps, qs)), last]
    else:  # unlike those of `chunk`, these parts may be overwritten
        gates, extra = list((p + q).unsafe_chunk(cell.gates, -1)) if cell.gates > 1 else [p + q], states[-1]
    return list(cell.step(gates, states[0], extra))[: len(states)]
