"""The "native" route of a recurrent layer: one call of machine code for each pass, with both projections in it."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tnlearn.compiler.backends.native import shared_source, terms_source
from tnlearn.compiler.cells import CELLS
from tnlearn.ops.op import Grads
from tnlearn.ops.recurrent.scan import Outputs, Scan, first_rows
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.native import library, records, threads
from tnlearn.runtime.native.program import tiling_of
from tnlearn.runtime.native.tuning import suits
from tnlearn.runtime.router import DTYPES, choose
from tnlearn.runtime.tiles import cdiv

# Of one direction. More leave the cache, and then torch wins, whose threads each read only a part of them.
_MOST_WEIGHTS, _MOST_WITH_FAMILIES = 1 << 19, 1 << 21
_GROUP = 48  # sequences that take a step together
_MOST_HELD = 96  # rows that are added to the weights' gradients together
_FEWEST = 4  # sequences of a thread, since each thread reads all of the weights in every step
_PART = 1 << 19  # multiply-adds; a thread that gets fewer gains nothing
_CALL = 1 << 30  # multiply-adds of each thread between two chances for Ctrl-C
_STEPS, _TENSORS = records.layout(records.Steps).format, records.layout(records.Tensors).format
_FORWARD_JOB, _BACKWARD_JOB = struct.Struct(_STEPS + 2 * _TENSORS), struct.Struct(_STEPS + 4 * _TENSORS)


@lru_cache(maxsize=1024)
def takes_native(basis: Basis, forced: str, device: torch.device, dtype: torch.dtype, weights: int) -> bool:
    """Whether a sum of terms takes the route. `weights` counts those of one direction."""
    most = _MOST_WEIGHTS if basis.is_elementary else _MOST_WITH_FAMILIES
    fastest = "native" if weights <= most and suits(basis.nodes, dtype) else None
    return dtype in DTYPES and choose(forced, device, basis.nodes, native=lambda: fastest) == "native"


class NativeRecurrent:
    """The passes of `Recurrent`, in float32 or float64, for an input with `n_in` features."""

    route = "native"

    def __init__(self, scan: Scan, outputs: Outputs, n_in: int, dtype: torch.dtype) -> None:
        self.scan, self._outputs, self._dtype = scan, outputs, dtype
        basis, _, cell, directions, width, steps, batch, rows = scan
        tiling, learned, sums = tiling_of(dtype), basis.description.learned_rows[-1], cell.gates * width
        sources = shared_source("recurrent", tiling), terms_source(basis.description, tiling, dense=True)
        self._libraries = shared, terms = library.load(*sources)
        self._forward = threads.Entry(shared.address("forward"))
        self._backward = threads.Entry(shared.address("backward"))
        end = 0

        def area(count: int, times: int = 1) -> int:
            """The start of the next part of a thread's memory, with `times` rows of whole vectors."""
            nonlocal end
            start, end = end, end + times * cdiv(count, tiling.wide) * tiling.wide
            return start

        tile, sides = max(n_in, width) * tiling.pitch, (n_in, width)
        inputs_at, spare_at, tile_at = area(tile), area(tile), area(basis.size * tile)
        held = [(area(basis.size * n, _MOST_HELD), area(sums, _MOST_HELD)) for n in sides]
        self._projections = records.packed(
            records.Projection(
                n,
                terms_at,
                sums_at,
                dw_at=area(directions * sums * basis.size * n),
                db_at=area(directions * sums),
                d_inner_at=area(directions * learned * n),
            )
            for n, (terms_at, sums_at) in zip(sides, held)
        )
        of_cell = CELLS.index(cell), cell.gates, len(cell.updates)
        sizes = directions, width, steps, batch, rows, _GROUP, _MOST_HELD
        of_terms = basis.size, learned, terms.address("expand"), terms.address("contract")
        memory = records.address(self._projections), inputs_at, spare_at, tile_at, end
        self._layer = records.packed([records.Recurrence(*of_cell, *sizes, *of_terms, *memory)])
        self._address, self._work = records.address(self._layer), end * tiling.itemsize
        cost = batch * directions * (sums + 8) * basis.size * (n_in + width)  # a step's multiply-adds
        self._most_parts = max(1, min(batch // _FEWEST, steps * cost // _PART))
        self._call_steps = max(1, _CALL // cost)

    def forward(self, x: Tensor, sizes: Tensor | None, h: Any, c: Any, *parameters: Any) -> Sequence[Tensor]:
        outputs = [x.new_empty(*shape) for shape in self._outputs.shown]
        finals = outputs[-2:] if self.scan.cell.has_memory else (outputs[-1], None)
        gates = kept = None
        if self._outputs.gates and self._outputs.kept:
            gates, kept = x.new_empty(*self._outputs.gates), x.new_empty(*self._outputs.kept)
        tensors = x, None, outputs[0], gates, kept, h, c, *finals, *parameters
        self._run(self._forward, _FORWARD_JOB, sizes, False, tensors)
        return outputs if gates is None or kept is None else [*outputs, gates, kept]

    def backward(self, needs: Sequence[bool], dy: Any, dh_last: Any, dc_last: Any, *saved: Any) -> Grads:
        x, sizes, _, _, *parameters, gates, kept = saved
        dh = gates.new_empty(self._outputs.shown[-1], dtype=self._dtype)
        dc = torch.empty_like(dh) if self.scan.cell.has_memory else None
        dx = dh.new_zeros(x.shape) if needs[0] else None
        grads = [dh.new_empty(tensor.shape) if need else None for tensor, need in zip(parameters, needs[4:])]
        tensors = x, dx, dy, gates, kept, dh_last, dc_last, dh, dc, *parameters, *grads
        self._run(self._backward, _BACKWARD_JOB, sizes, True in needs[4:], tensors)
        return dx, None, dh if needs[2] else None, dc if needs[3] else None, *grads

    def _run(self, entry: Any, job: struct.Struct, sizes: Any, learns: bool, tensors: Sequence[Any]) -> None:
        """`tensors` are in the order of `records.Steps`."""
        dtype, steps, starts = self._dtype, self.scan.steps, None if sizes is None else first_rows(sizes)
        ready = [  # an input may have any strides, and a hook may unpack a saved tensor in any type
            t if t is None or (t.dtype is dtype and t.is_contiguous()) else t.to(dtype).contiguous()
            for t in tensors
        ]
        addresses = threads.addresses((starts, *ready))
        parts = min(torch.get_num_threads(), self._most_parts)
        work, each = threads.working_memory(parts * self._work), parts * self._call_steps
        for start in range(0, steps, each):
            head = 0, 0, start, min(steps, start + each), parts, self._address, work.address, learns
            threads.run(entry, job.pack(*head, *addresses), parts)
