"""The "native" route of a recurrent layer: one call of machine code for each pass, with both projections in it."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tnlearn.compiler.backends.native import shared_source, terms_source
from tnlearn.compiler.cells import CELLS
from tnlearn.errors import InputError
from tnlearn.ops.op import Grads
from tnlearn.ops.recurrent.scan import Outputs, Scan, first_rows
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.native import library, records, threads
from tnlearn.runtime.native.program import tiling_of
from tnlearn.runtime.native.tuning import suits
from tnlearn.runtime.router import DTYPES, choose

# Weights of one direction. Past these they leave the cache, and torch, whose threads each take a part of them, wins.
_MOST_WEIGHTS, _MOST_WITH_FAMILIES = 1 << 19, 1 << 21
_GROUP, _MOST_HELD = 48, 96  # rows
_FEWEST = 4  # sequences of a thread, since each thread reads all of the weights in every step
_PART = 1 << 19  # multiply-adds; a thread that gets fewer gains nothing
_CALL = 1 << 30  # multiply-adds of each thread between two chances for Ctrl-C
_FORWARD_JOB = struct.Struct(f"16x{len(records.Steps._fields) - 2 + 6}q").pack
_BACKWARD_JOB = struct.Struct(f"16x{len(records.Steps._fields) - 2 + 12}q").pack


@lru_cache(maxsize=1024)
def takes_native(basis: Basis, forced: str, device: torch.device, dtype: torch.dtype, weights: int) -> bool:
    """Whether a sum of terms takes the route. `weights` counts those of one direction."""
    if dtype not in DTYPES:
        return False
    wins = suits(basis.nodes, dtype) and weights <= (
        _MOST_WEIGHTS if basis.is_elementary else _MOST_WITH_FAMILIES
    )
    return choose(forced, device, basis.nodes, native=lambda: "native" if wins else None) == "native"


class NativeRecurrent:
    """The passes of `Recurrent`, in float32 or float64, for an input with `n_in` features."""

    route = "native"

    def __init__(self, scan: Scan, outputs: Outputs, n_in: int, dtype: torch.dtype) -> None:
        basis, cell, directions, width = scan.basis, scan.cell, scan.directions, scan.width
        tiling, learned, sums = tiling_of(dtype), basis.description.learned_rows[-1], cell.gates * width
        sources = shared_source("recurrent", tiling), terms_source(basis.description, tiling, dense=True)
        self._libraries = shared, terms = library.load(*sources)
        self._forward, self._backward = (
            threads.Entry(shared.address(name)) for name in ("forward", "backward")
        )

        def padded(count: int) -> int:
            return -(-count // tiling.wide) * tiling.wide

        tile, sides = max(n_in, width) * tiling.pitch, (n_in, width)
        areas = [tile, tile, basis.size * tile]
        areas += [_MOST_HELD * padded(count) for n in sides for count in (basis.size * n, sums)]
        areas += [directions * count for n in sides for count in (sums * basis.size * n, sums, learned * n)]
        *at, work = accumulate(map(padded, areas), initial=0)
        self._projections = records.packed(
            [records.Projection(n_in, *at[3:5], *at[7:10]), records.Projection(width, *at[5:7], *at[10:])]
        )
        layer = records.Recurrence(
            *(CELLS.index(cell), cell.gates, len(cell.updates), directions, width, scan.steps, scan.batch),
            *(scan.rows, _GROUP, _MOST_HELD, basis.size, learned, terms.address("expand")),
            *(terms.address("contract"), records.address(self._projections), *at[:3], work),
        )
        self._layer = records.packed([layer])
        self._address, self._work = records.address(self._layer), work * tiling.itemsize
        step = scan.batch * directions * (sums + 8) * basis.size * (n_in + width)  # multiply-adds
        self._most_parts = max(1, min(scan.batch // _FEWEST, scan.steps * step // _PART))
        self._call_steps = max(1, _CALL // step)
        self.scan, self._outputs, self._dtype = scan, outputs, dtype

    def forward(self, x: Tensor, sizes: Tensor | None, h: Any, c: Any, *parameters: Any) -> Sequence[Tensor]:
        new, (shown, gates, kept) = x.new_empty, self._outputs
        outputs = [new(*shape) for shape in shown]
        finals = outputs[-2:] if self.scan.cell.has_memory else (outputs[-1], None)
        hidden = (None, None) if gates is None or kept is None else (new(*gates), new(*kept))
        self._run(
            self._forward,
            _FORWARD_JOB,
            sizes,
            False,
            x,
            None,
            outputs[0],
            *hidden,
            h,
            c,
            *finals,
            *parameters,
        )
        return outputs if kept is None else [*outputs, *hidden]

    def backward(self, needs: Sequence[bool], dy: Any, dh_last: Any, dc_last: Any, *saved: Any) -> Grads:
        x, sizes, _, _, *parameters, gates, kept = saved
        dh = gates.new_empty(self._outputs.shown[-1], dtype=self._dtype)
        dc = torch.empty_like(dh) if self.scan.cell.has_memory else None
        dx = dh.new_zeros(x.shape) if needs[0] else None
        grads = [dh.new_empty(tensor.shape) if need else None for tensor, need in zip(parameters, needs[4:])]
        tensors = x, dx, dy, gates, kept, dh_last, dc_last, dh, dc, *parameters, *grads
        self._run(self._backward, _BACKWARD_JOB, sizes, True in needs[4:], *tensors)
        return dx, None, dh if needs[2] else None, dc if needs[3] else None, *grads

    def _run(self, entry: Any, job: Any, sizes: Tensor | None, learns: bool, *tensors: Any) -> None:
        dtype, steps, starts = self._dtype, self.scan.steps, None if sizes is None else first_rows(sizes)
        ready = [
            t if t is None or (t.dtype is dtype and t.is_contiguous()) else t.to(dtype).contiguous()
            for t in tensors
        ]
        fields = [0 if t is None else t.data_ptr() or _freed() for t in (starts, *ready)]
        parts = min(torch.get_num_threads(), self._most_parts)
        work, each = threads.working_memory(parts * self._work), parts * self._call_steps
        for start in range(0, steps, each):
            stop = min(steps, start + each)
            threads.run(entry, job(start, stop, parts, self._address, work.address, learns, *fields), parts)


def _freed() -> int:
    raise InputError("the memory of the input, a state or a parameter has been freed")
