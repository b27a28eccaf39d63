"""The "torch" and "expand" routes of a recurrence: one product for each step, and as few other calls as can be.

Steps go in blocks of one batch size that fit in the cache. Whatever does not wait for the step before
is done for a whole block at once.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tnlearn.ops import expand
from tnlearn.ops.op import cast, widen
from tnlearn.ops.recurrent_cells import Cell
from tnlearn.runtime.basis import Basis

_CPU_BLOCK = 1 << 18  # gate values
_OTHER_BLOCK = 1 << 24  # off the CPU, blocks only bound the memory


class Scan(NamedTuple):
    """What is fixed about one run over a sequence. Its rows are the steps' batches, one after another."""

    basis: Basis
    route: str
    fast: bool
    cell: Cell
    directions: int
    width: int
    steps: int
    batch: int
    sizes: Tensor | None


# Inference mode makes each call and view cheaper. Both functions write to buffers that were made outside it.
@torch.inference_mode()
def forward(
    scan: Scan, gates: Tensor, weight: Tensor, bias: Any, starts: Any, y: Tensor, finals: Any, kept: Any
) -> None:
    """Fill `y`, (rows, D * H), the two `finals`, (D, batch, H), and `kept`, (D, 1 or 2, rows, H), if given.

    `gates`, (rows, D * G * H), holds the input's projection, and is left with what backward needs.
    """
    cell, width = scan.cell, scan.width
    for direction, w in enumerate(weight.chunk(scan.directions)):
        states = _states(scan, starts, direction, y)
        add_product = _product(scan, w)
        for cut, batch in _blocks(scan, gates, reverse=direction == 1):
            stored = cut(gates.chunk(scan.directions, 1)[direction])
            block = widen(stored)
            parts, extras = block.chunk(cell.gates, -1), None
            if cell.splits_last:
                extras = parts[-1].clone()
                parts[-1].zero_()
            if bias is not None:
                block += bias.chunk(scan.directions)[direction]
            hs, cs = [states[0][:batch]], [states[-1][:batch]]
            for sums, extra, *step in _steps(direction == 1, block, extras, *parts):
                add_product(sums, hs[-1])
                h, extra = cell.step(step, hs[-1], cs[-1] if extra is None else extra)
                hs.append(h)
                cs.append(extra)
            order = slice(None, None, -1 if direction else 1)
            torch.stack(hs[1:][order], out=cut(y.chunk(scan.directions, 1)[direction]))
            if kept is not None:
                stored.copy_(block)
                for values, out in zip((hs[:-1], cs[:-1] if cell.has_memory else cs[1:]), kept[direction]):
                    torch.stack(values[order], out=cut(out))
            for state, values in zip(states, (hs, cs)):
                state[:batch] = values[-1]
        for final, state in zip(finals, states):
            final[direction] = state


@torch.inference_mode()
def backward(
    scan: Scan,
    gates: Tensor,
    kept: Tensor,
    weight: Tensor,
    dy: Tensor,
    dfinals: Any,
    dp: Tensor,
    dq: Any,
    dstarts: Any,
) -> None:
    """Fill `dp`, like `gates`, and `dstarts`; and `dq`, (D, rows, G * H), unless it is None and so equals `dp`."""
    cell = scan.cell
    for direction, w in enumerate(weight.chunk(scan.directions)):
        states = _states(scan, dfinals, direction, dy)
        for cut, batch in _blocks(scan, gates, reverse=direction == 0):
            block, dy_block, dp_block = (cut(t.chunk(scan.directions, 1)[direction]) for t in (gates, dy, dp))
            before, extra = cut(kept[direction, 0]), cut(kept[direction, -1])
            target = dp_block if dq is None else cut(dq[direction])
            sums = target if target.dtype == kept.dtype else kept.new_empty(target.shape)
            slopes = sums.unflatten(-1, (cell.gates, -1))
            parts = cell.slopes(slopes, widen(block).chunk(cell.gates, -1), before, extra)
            dh, dc, product_back = states[0][:batch], states[-1][:batch], _product_back(scan, w, batch)
            for dsums, h, dh_out, *step in _steps(direction == 0, sums, before, dy_block, *parts):
                direct, dc = cell.back(dh + dh_out, dc, *step)
                dh = product_back(dsums, h)
                if direct is not None:
                    dh = direct.add_(dh)
            states[0][:batch] = dh  # dc was changed in place
            target.copy_(sums)
            dp_block.copy_(target)
            if cell.splits_last:
                dp_block[..., -scan.width :] = parts[-1]
        for dstart, state in zip(dstarts, states):
            if dstart is not None:
                dstart[direction] = state


def _states(scan: Scan, given: Any, direction: int, like: Tensor) -> list[Tensor]:
    """Working copies of one direction's states."""
    return [
        widen(like.new_zeros((scan.batch, scan.width)) if state is None else state[direction].clone())
        for state in given[: 1 + scan.cell.has_memory]
    ]


def _blocks(scan: Scan, gates: Tensor, reverse: bool) -> list[tuple[Callable[[Tensor], Tensor], int]]:
    """For each block, a function from (rows, n) to its (steps, batch, n), and its batch size."""
    runs = [(scan.batch, scan.steps)]
    if scan.sizes is not None:
        runs = [(batch, len(list(same))) for batch, same in itertools.groupby(scan.sizes.tolist())]
    blocks, start = [], 0
    for batch, count in runs:
        most = max(
            8, (_CPU_BLOCK if gates.is_cpu else _OTHER_BLOCK) // (batch * scan.cell.gates * scan.width)
        )
        for first in range(0, count, most):
            steps = min(most, count - first)
            blocks.append((_cutter(start, steps, batch), batch))
            start += steps * batch
    return blocks[::-1] if reverse else blocks


def _cutter(start: int, steps: int, batch: int) -> Callable[[Tensor], Tensor]:
    return lambda rows: rows[start : start + steps * batch].unflatten(0, (steps, batch))


def _steps(reverse: bool, *blocks: Any) -> Iterator[tuple[Any, ...]]:
    order = slice(None, None, -1 if reverse else 1)
    return zip(*(itertools.repeat(None) if block is None else block.unbind()[order] for block in blocks))


def _product(scan: Scan, weight: Tensor) -> Callable[[Tensor, Tensor], object]:
    """A function that adds the product of a state's terms with `weight` to `sums`."""
    basis = scan.basis
    weight = weight.T.contiguous() if weight.is_cpu else weight.T
    blocks = weight.chunk(basis.size)

    def by_term(sums: Tensor, h: Tensor) -> None:
        for term, block in zip(basis.torch.terms(h), blocks):
            sums.addmm_(term, block)

    def joined(sums: Tensor, h: Tensor) -> Tensor:
        if scan.route == "torch":
            e = expand.torch_expand(basis, h, weight.dtype)
        else:
            e = weight.new_empty((len(h), len(weight)))
            expand.launch_forward(basis, h.contiguous(), e, scan.width, scan.fast)
        return sums.addmm_(e, weight) if sums.dtype == e.dtype else sums.add_(e @ weight)

    return by_term if scan.route == "torch" and weight.itemsize > 2 else joined


def _product_back(scan: Scan, weight: Tensor, batch: int) -> Callable[[Tensor, Tensor], Tensor]:
    """A function from the gradient of that product to the gradient of the state. Its next call may overwrite it."""
    basis, g = scan.basis, weight.new_empty((batch, weight.shape[1]))
    by_term, dh = g.chunk(basis.size, 1), widen(weight.new_empty((batch, scan.width)))

    def product_back(dsums: Tensor, h: Tensor) -> Tensor:
        torch.mm(cast(dsums, g.dtype), weight, out=g)
        if scan.route == "torch":
            return basis.torch.backward(h, *map(widen, by_term))
        expand.launch_backward(basis, h, g, dh, None, scan.width, scan.fast)
        return dh

    return product_back
