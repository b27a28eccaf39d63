"""The routes "torch" and "expand" of a recurrence: one product a step, and as few other calls as can be.

Steps go in chunks: runs of steps with one batch size that fit in the cache. Whatever does not wait for
another step is done for a whole chunk at once.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tnlearn.ops.expand import TritonExpansion
from tnlearn.ops.op import widen
from tnlearn.ops.recurrent.scan import Scan
from tnlearn.ops.recurrent.unrolled import CELL_CODE
from tnlearn.runtime.basis import Basis

_CPU_CHUNK = 1 << 18  # gate values
_OTHER_CHUNK = 1 << 24  # off the CPU, chunks only bound the memory


class SteppedRecurrence(NamedTuple):
    """The two passes. Rows may be on one axis or two; `sizes` lists the batches of a packed sequence."""

    scan: Scan
    route: str

    # Inference mode makes each call and view cheaper. Both passes write to tensors that were made outside it.
    @torch.inference_mode()
    def forward(
        self, sizes: Any, gates: Tensor, w: Tensor, bias: Any, starts: Any, y: Tensor, finals: Any, kept: Any
    ) -> None:
        """Fill `y`, (rows, D * H), the `finals`, (D, batch, H), and `kept`, (D, 1 or 2, rows, H), if given.

        `gates`, (rows, D * G * H), holds the input's projection, and is left with what backward needs.
        """
        cell = self.scan.cell
        by_gate = (self.scan.directions, cell.gates, self.scan.width)
        gates = gates.unflatten(-1, by_gate)
        bias = widen(w.new_zeros(by_gate) if bias is None else bias.reshape(by_gate))[:, :, None]
        for direction, weight in enumerate(w.unflatten(0, by_gate).mT.unbind()):
            states, order = self._states(starts, direction, y), _order(reverse=direction == 1)
            for cut, batch in self._chunks(sizes, y)[order]:
                stored = cut(gates.select(-3, direction)).transpose(1, 2)
                chunk = torch.add(stored, bias[direction], out=bias.new_empty(stored.shape))
                last_gate = None
                if cell.splits_last:  # the input's part of that gate is kept apart
                    chunk[:, -1], last_gate = bias[direction, -1], widen(stored[:, -1])
                hs, cs = [states[0][:batch]], [states[-1][:batch]]
                self._advance(order, chunk, last_gate, weight, hs, cs, keep=kept is not None)
                torch.stack(hs[1:][order], out=cut(self._own(y, direction)))
                if kept is not None:
                    stored.copy_(chunk)
                    needed = (hs[:-1], cs[:-1] if cell.has_memory else cs[1:])
                    for values, out in zip(needed, kept[direction].unbind()):
                        torch.stack(values[order], out=cut(out))
                for values in (hs, cs)[: len(states)]:
                    values[0].copy_(values[-1])
            _store(states, direction, finals)

    def _advance(
        self, order: slice, chunk: Tensor, last_gate: Any, weight: Tensor, hs: Any, cs: Any, keep: bool
    ) -> None:
        """Append each step's h and c. `chunk`, (steps, G, batch, H), has the input's sums."""
        inputs, product = chunk.unbind()[order], self._product(weight, chunk.shape[2])
        places: Iterator[tuple[Tensor, Sequence[Tensor]]]
        # All steps reuse one buffer, unless backward needs the gates, or a cell's only gate becomes its h.
        if keep or chunk.shape[1] == 1:
            places = zip(inputs, _steps(order, *chunk.unbind(1)))
        else:
            places = itertools.repeat((sums := torch.empty_like(inputs[0]), sums.unbind()))
        h, c, step = hs[0], cs[0], CELL_CODE[self.scan.cell.mode].step
        for p, (sums, gates), (p_last,) in zip(inputs, places, _steps(order, last_gate)):
            product(p, h, sums)
            h, c = step(gates, h, c if p_last is None else p_last)
            hs.append(h)
            cs.append(c)

    @torch.inference_mode()
    def backward(
        self, sizes: Any, gates: Tensor, w: Tensor, kept: Tensor, dy: Tensor, dfinals: Any, *grads: Any
    ) -> None:
        """Fill `grads`, those of `gates`, of the state's sums, (D, rows, G * H), and of the first h and c.

        The second is None where it equals the first, and the last two where they are not needed.
        """
        scan, (dp, dq, *dstarts) = self.scan, grads
        for direction, weight in enumerate(w.chunk(scan.directions)):
            states, order = self._states(dfinals, direction, dy), _order(reverse=direction == 0)
            own = [*(self._own(tensor, direction) for tensor in (dp, dy, gates)), *kept[direction].unbind()]
            for cut, batch in self._chunks(sizes, dy)[order]:
                dp_chunk, *saved = map(cut, own)
                target = dp_chunk if dq is None else cut(dq[direction])
                dsums = target if target.dtype == kept.dtype else kept.new_empty(target.shape)
                dlast = self._back(order, dsums, weight, states[0][:batch], states[-1][:batch], *saved)
                target.copy_(dsums)
                dp_chunk.copy_(target)
                if scan.cell.splits_last:
                    dp_chunk[..., -scan.width :] = dlast
            _store(states, direction, dstarts)

    def _back(self, order: slice, dsums: Tensor, weight: Tensor, dh: Tensor, dc: Tensor, *saved: Any) -> Any:
        """Fill `dsums`, (steps, batch, G * H), and update `dh` and `dc`. Returns the gradient of `last_gate`.

        `saved` is the chunk's dy, its gates, its old h, and with several gates the cell's second value.
        """
        dys, gates, hs = saved[:3]
        cell, dh_before = self.scan.cell, dh
        out = dsums.unflatten(-1, (cell.gates, -1))
        product, dsums = self._product_back(weight, dsums)
        factors, by_gate = out.unbind(2), out.transpose(1, 2)
        rest = CELL_CODE[cell.mode].slopes(factors, widen(gates).chunk(cell.gates, -1), hs, saved[-1])
        # `rest` has the slopes of h to the new c, and those to the old c and the old h.
        # Each gate's factor is multiplied by dh or dc. With a memory, all gates but the last act through it.
        grouped = (by_gate[:, :-1], factors[-1]) if cell.has_memory else (None, by_gate.squeeze(1))
        for dsum, h, dy, by_dc, by_dh, to_new_c, to_c, to_h in _steps(order, dsums, hs, dys, *grouped, *rest):
            dh.add_(dy)
            if cell.mode == "RNN_RELU":  # a mask: where a unit is off, sqrt(x) hands back an infinite dh
                torch.ops.aten.threshold_backward.grad_input(dh, by_dh, 0, grad_input=by_dh)
            else:
                by_dh.mul_(dh)
            if by_dc is not None:
                by_dc.mul_(dc.addcmul_(dh, to_new_c))
                dc.mul_(to_c)
            elif to_c is not None:
                to_c.mul_(dh)
            dh = product(dsum, h) if to_h is None else dh.mul_(to_h).add_(product(dsum, h))
        dh_before.copy_(dh)
        return rest[1]

    def _own(self, tensor: Tensor, direction: int) -> Tensor:
        """One direction's part of the last axis."""
        return tensor if self.scan.directions == 1 else tensor.chunk(2, -1)[direction]

    def _states(self, given: Any, direction: int, like: Tensor) -> Sequence[Tensor]:
        """Working copies of one direction's states."""
        scan, wide = self.scan, torch.promote_types(like.dtype, torch.float32)
        states = like.new_zeros((scan.cell.states, scan.batch, scan.width), dtype=wide).unbind()
        for state, start in zip(states, given):
            if start is not None:
                state.copy_(start.reshape(-1, *state.shape)[direction])
        return states

    def _chunks(self, sizes: Tensor | None, like: Tensor) -> list[tuple[Callable[[Tensor], Tensor], int]]:
        """For each chunk, a function from rows like those of `like` to its (steps, batch, ...), and its batch."""
        scan, chunks, start = self.scan, [], 0
        runs = [(scan.batch, scan.steps)]
        if sizes is not None:
            runs = [(batch, len(list(same))) for batch, same in itertools.groupby(sizes.tolist())]
        rows = (_CPU_CHUNK if like.is_cpu else _OTHER_CHUNK) // (scan.cell.gates * scan.width)
        for batch, count in runs:
            most = max(4, rows // batch)
            for first in range(0, count, most):
                steps = min(most, count - first)
                whole_steps = itemgetter(slice(first, first + steps))
                chunks.append((whole_steps if like.dim() == 3 else _cutter(start, steps, batch), batch))
                start += steps * batch
        return chunks

    def _product(self, weight: Tensor, batch: int) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """A function that writes p, (G, batch, H), plus a state's terms times `weight`, (G, K * H, H).

        It makes a product for each gate, since a CPU spreads those over its cores better than one large product.
        """
        scan, e = self.scan, weight.new_empty((batch, weight.shape[1]))
        by_gate, terms, is_wide = e.expand(len(weight), -1, -1), scan.basis.torch.terms, e.itemsize > 2
        kernels = _expansion(self.route, scan.basis, batch, scan.width, e.itemsize, scan.fast)

        def product(p: Tensor, h: Tensor, out: Tensor) -> Tensor:
            if kernels:
                kernels.forward(h, None, e)
            else:
                torch.cat(terms(h), 1, out=e)
            if is_wide:
                return torch.baddbmm(p, by_gate, weight, out=out)
            return torch.add(p, by_gate @ weight, out=out)

        return product

    def _product_back(
        self, weight: Tensor, dsums: Tensor
    ) -> tuple[Callable[[Tensor, Tensor], Tensor], Tensor]:
        """A function to the gradient of a state h, from h and one step of the second result, a view of `dsums`.

        The caller may overwrite what the function returns, and so may its next call.
        """
        scan, basis, batch = self.scan, self.scan.basis, dsums.shape[1]
        parts = basis.size if basis.is_elementary and self.route == "torch" else 1
        blocks = weight.unflatten(1, (parts, -1)).transpose(0, 1)
        g = weight.new_empty((parts, batch, blocks.shape[2]))
        by_term, is_wide = g.unbind() if parts > 1 else basis.split(g[0]), g.itemsize > 2
        kernels = _expansion(self.route, basis, batch, scan.width, g.itemsize, scan.fast)

        def product(dsum: Tensor, h: Tensor) -> Tensor:
            torch.bmm(dsum if is_wide else dsum.to(g.dtype), blocks, out=g)
            if kernels:
                return kernels.backward(h, None, g)[0]
            return basis.torch.backward(h, *(by_term if is_wide else map(widen, by_term)))

        return product, dsums[:, None].expand(-1, parts, -1, -1)


@lru_cache(maxsize=1024)
def _expansion(route: str, basis: Basis, batch: int, width: int, itemsize: int, fast: bool) -> Any:
    """The kernels that compute the terms of one step's states, or None on the "torch" route."""
    return None if route == "torch" else TritonExpansion(basis, batch, width, itemsize, fast)


def _store(states: Sequence[Tensor], direction: int, targets: Any) -> None:
    for state, target in zip(states, targets):
        if target is not None:
            target.view(-1, *state.shape)[direction] = state


def _order(reverse: bool) -> slice:
    return slice(None, None, -1 if reverse else 1)


def _cutter(start: int, steps: int, batch: int) -> Callable[[Tensor], Tensor]:
    return lambda rows: rows[start : start + steps * batch].unflatten(0, (steps, batch))


def _steps(order: slice, *chunks: Tensor | None) -> Iterator[tuple[Any, ...]]:
    return zip(*(itertools.repeat(None) if chunk is None else chunk.unbind()[order] for chunk in chunks))
