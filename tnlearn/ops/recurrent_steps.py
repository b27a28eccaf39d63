"""The "torch" and "expand" routes of a recurrence: one product a step, and as few other calls as can be.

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
    """What is fixed about a run over a sequence of any length."""

    basis: Basis
    route: str
    fast: bool
    cell: Cell
    directions: int
    width: int
    batch: int
    tile: Any  # that of the fused route


# Inference mode makes each call and view cheaper. Both passes write to tensors that were made outside it.
@torch.inference_mode()
def forward(
    scan: Scan,
    sizes: Any,
    gates: Tensor,
    weight: Tensor,
    bias: Any,
    starts: Any,
    y: Tensor,
    finals: Any,
    kept: Any,
) -> None:
    """Fill `y`, (rows, D * H), the `finals`, (D, batch, H), and `kept`, (D, 1 or 2, rows, H), if given.

    `gates`, (rows, D * G * H), holds the input's projection, and is left with what backward needs.
    The rows, on one axis or two, are the steps' batches; `sizes` lists those of a packed sequence.
    """
    gates, y, kept = gates.flatten(0, -2), y.flatten(0, -2), None if kept is None else kept.flatten(2, -2)
    cell, by_gate = scan.cell, (scan.directions, scan.cell.gates, scan.width)
    bias = widen(weight.new_zeros(by_gate) if bias is None else bias.reshape(by_gate))[:, :, None]
    for direction, w in enumerate(weight.unflatten(0, by_gate).mT):
        states, order = _states(scan, starts, direction, y), _order(reverse=direction == 1)
        for cut, batch in _blocks(scan, sizes, gates)[order]:
            stored = cut(gates.unflatten(1, by_gate)[:, direction]).transpose(1, 2)
            block, extras = torch.add(stored, bias[direction], out=bias.new_empty(stored.shape)), None
            if cell.splits_last:
                block[:, -1], extras = bias[direction, -1], widen(stored[:, -1])
            hs, cs, add_product = [states[0][:batch]], [states[-1][:batch]], _product(scan, w, batch)
            for sums, extra, *parts in _steps(order, block, extras, *block.unbind(1)):
                add_product(sums, hs[-1])
                h, extra = cell.step(parts, hs[-1], cs[-1] if extra is None else extra)
                hs.append(h)
                cs.append(extra)
            torch.stack(hs[1:][order], out=cut(y.chunk(scan.directions, 1)[direction]))
            if kept is not None:
                stored.copy_(block)
                for values, out in zip((hs[:-1], cs[:-1] if cell.has_memory else cs[1:]), kept[direction]):
                    torch.stack(values[order], out=cut(out))
            for state, values in zip(states, (hs, cs)):
                state[:batch] = values[-1]
        _store(states, direction, finals)


@torch.inference_mode()
def backward(
    scan: Scan,
    sizes: Tensor | None,
    gates: Tensor,
    kept: Tensor,
    weight: Tensor,
    dy: Tensor,
    dfinals: Any,
    dp: Tensor,
    dq: Tensor | None,
    dstarts: Any,
) -> None:
    """Fill `dp`, the gradient of `gates`, the `dstarts`, and `dq`, (D, rows, G * H), where it is not `dp`."""
    cell, kept, dq = scan.cell, kept.flatten(2, -2), None if dq is None else dq.flatten(1, -2)
    for direction, w in enumerate(weight.chunk(scan.directions)):
        states, order = _states(scan, dfinals, direction, dy), _order(reverse=direction == 0)
        own = [tensor.flatten(0, -2).chunk(scan.directions, 1)[direction] for tensor in (gates, dy, dp)]
        for cut, batch in _blocks(scan, sizes, own[0])[order]:
            block, dy_block, dp_block, before, extra = map(
                cut, (*own, kept[direction, 0], kept[direction, -1])
            )
            target = dp_block if dq is None else cut(dq[direction])
            sums = target if target.dtype == kept.dtype else kept.new_empty(target.shape)
            slopes = sums.unflatten(-1, (cell.gates, -1))
            parts = cell.slopes(slopes, widen(block).chunk(cell.gates, -1), before, extra)
            dh, dc, product_back = states[0][:batch], states[-1][:batch], _product_back(scan, w, batch)
            by_term = sums[:, None].expand(-1, scan.basis.size, -1, -1)
            for dsums, h, dh_out, *step in _steps(order, by_term, before, dy_block, *parts):
                direct, dc = cell.back(dh + dh_out, dc, *step)
                dh = product_back(dsums, h)
                if direct is not None:
                    dh = direct.add_(dh)
            states[0][:batch] = dh  # dc was changed in place
            target.copy_(sums)
            dp_block.copy_(target)
            if cell.splits_last:
                dp_block[..., -scan.width :] = parts[-1]
        _store(states, direction, dstarts)


def _states(scan: Scan, given: Any, direction: int, like: Tensor) -> list[Tensor]:
    """Working copies of one direction's states."""
    wide = torch.promote_types(like.dtype, torch.float32)
    states = like.new_zeros((1 + scan.cell.has_memory, scan.batch, scan.width), dtype=wide)
    return [
        state if start is None else state.copy_(start.reshape(-1, *state.shape)[direction])
        for state, start in zip(states, given)
    ]


def _store(states: list[Tensor], direction: int, targets: Any) -> None:
    for state, target in zip(states, targets):
        if target is not None:
            target.view(-1, *state.shape)[direction] = state


def _order(reverse: bool) -> slice:
    return slice(None, None, -1 if reverse else 1)


def _blocks(scan: Scan, sizes: Tensor | None, gates: Tensor) -> list[tuple[Callable[[Tensor], Tensor], int]]:
    """For each block, a function from (rows, ...) to its (steps, batch, ...), and its batch size."""
    runs = [(scan.batch, len(gates) // scan.batch)]
    if sizes is not None:
        runs = [(batch, len(list(same))) for batch, same in itertools.groupby(sizes.tolist())]
    blocks, start = [], 0
    for batch, count in runs:
        most = max(
            4, (_CPU_BLOCK if gates.is_cpu else _OTHER_BLOCK) // (batch * scan.cell.gates * scan.width)
        )
        for first in range(0, count, most):
            steps = min(most, count - first)
            blocks.append((_cutter(start, steps, batch), batch))
            start += steps * batch
    return blocks


def _cutter(start: int, steps: int, batch: int) -> Callable[[Tensor], Tensor]:
    return lambda rows: rows[start : start + steps * batch].unflatten(0, (steps, batch))


def _steps(order: slice, *blocks: Any) -> Iterator[tuple[Any, ...]]:
    return zip(*(itertools.repeat(None) if block is None else block.unbind()[order] for block in blocks))


def _product(scan: Scan, weight: Tensor, batch: int) -> Callable[[Tensor, Tensor], Tensor]:
    """A function that adds a state's terms times `weight`, (G, K * H, H), to `sums`, (G, batch, H).

    A CPU shares a batch of small products among its cores better than one that is as large as all of them.
    """
    basis, e = scan.basis, weight.new_empty((batch, weight.shape[1]))
    by_gate = e.expand(len(weight), -1, -1)

    def add_product(sums: Tensor, h: Tensor) -> Tensor:
        if scan.route == "torch":
            torch.cat(basis.torch.terms(h), 1, out=e)
        else:
            expand.launchers(basis, len(h), scan.width, scan.fast)[0](h, e)
        return sums.baddbmm_(by_gate, weight) if sums.dtype == e.dtype else sums.add_(by_gate @ weight)

    return add_product


def _product_back(scan: Scan, weight: Tensor, batch: int) -> Callable[[Tensor, Tensor], Tensor]:
    """A function from the gradient of the sums, once for each term, to that of the state.

    Its next call may overwrite the result.
    """
    basis, g = scan.basis, weight.new_empty((scan.basis.size, batch, scan.width))
    blocks, by_term = weight.unflatten(1, (basis.size, -1)).transpose(0, 1), g.unbind()

    def in_torch(dsums: Tensor, h: Tensor) -> Tensor:
        torch.bmm(cast(dsums, g.dtype), blocks, out=g)
        return basis.torch.backward(h, *(by_term if g.dtype == h.dtype else widen(g)))

    def in_triton(dsums: Tensor, h: Tensor) -> Tensor:
        torch.mm(cast(dsums[0], g.dtype), weight, out=g.view(batch, -1))
        expand.launchers(basis, len(h), scan.width, scan.fast)[1](h, g, dh := torch.empty_like(h), None)
        return dh

    return in_torch if scan.route == "torch" else in_triton
