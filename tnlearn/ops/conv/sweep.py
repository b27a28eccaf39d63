"""One pass of the native convolution: its memory, its taps, and its share of work for each thread.

A pass copies a span of its source to planes, and makes each tile of its target from shifts of those planes.
Forward, the source is the terms of x and the target is y. Backward, they are the gradients of y and of the terms.
"""

import math
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from tnlearn.compiler.backends.native import Tiling, shared_source, terms_source
from tnlearn.ops.conv.grid import Grid
from tnlearn.ops.conv.shape import ConvShape
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.native import library, records, threads
from tnlearn.runtime.tiles import cdiv

_BUNDLE = 8  # groups of one input channel each, which are copied together
_PLANES = 1 << 17  # bytes, so that they stay in the processor's second cache
_PART = 1 << 19  # multiply-adds; a thread that gets fewer gains nothing
_CALL = 1 << 29  # multiply-adds of each thread between two chances for Ctrl-C
_TERM = 16  # multiply-adds that take as long as a term
_JOB = records.layout(records.Sweep)


class Sweep:
    """The pass `name`, which is "forward" or "backward".

    Its weights are (groups, features of the target, features of the source * taps), with the last axis in `order`.

    Attributes:
        unsorted: the order that undoes `order`.
        sums: how many numbers a thread has for the gradients of those weights, of the bias and of `inner`.
    """

    def __init__(self, name: str, basis: Basis, layer: ConvShape, grid: Grid, tiling: Tiling) -> None:
        sources = shared_source("conv", tiling), terms_source(basis.description, tiling, dense=True)
        self._libraries = shared, terms = library.load(*sources)
        self._entry = threads.Entry(shared.address(name))
        groups, n_in, n_out = layer.geometry.groups, layer.n_in, layer.n_out
        if name == "forward":
            source, target, shifts = grid.x, grid.y, grid.shifts
            size, channels, outputs = basis.size, n_in, n_out
        else:
            source, target, shifts = grid.y, grid.x, -grid.shifts
            size, channels, outputs = 1, n_out, basis.size * n_in

        bundle = min(groups, _BUNDLE) if n_in == 1 else 1
        in_phase = size * bundle * channels + 1  # planes; the last one marks the pixels
        planes = math.prod(source.stride) * in_phase
        lead = cdiv(-int(shifts.min(initial=0)), tiling.wide) * tiling.wide
        halo, tiles = cdiv(lead + int(shifts.max(initial=0)), tiling.rows), cdiv(grid.points, tiling.rows)
        span = min(tiles, max(1, 4 * halo, _PLANES // (planes * tiling.rows * tiling.itemsize) - halo))
        pitch = (span + halo - 1) * tiling.rows + tiling.pitch

        # The kernel has a tap for each feature of the source and each tap of the layer, sorted by the target's phase.
        term, channel, tap = np.indices((size, channels, len(shifts))).reshape(3, -1)
        plane = source.tap_phases[tap] * in_phase + term * bundle * channels + channel
        order = np.argsort(target.tap_phases[tap], kind="stable")
        counts = np.bincount(target.tap_phases[tap], minlength=math.prod(target.stride)).tolist()
        self.order, self.unsorted = order, order.argsort()
        self._offsets = (plane * pitch + lead + shifts[tap])[order]
        self._sources = records.packed(source.phases())
        self._targets = records.packed(
            phase._replace(first_tap=stop - count, taps=count)
            for phase, stop, count in zip(target.phases(), accumulate(counts), counts)
        )

        learned = basis.description.learned_rows[-1]
        self.sums = groups * outputs * len(order), groups * n_out, groups * learned * n_in
        features = 2, 2 * bundle * n_in, bundle * max(basis.size * n_in, n_out)
        inputs_at, terms_at, planes_at = accumulate(count * tiling.pitch for count in features)
        record = records.Convolution(
            expand=terms.address("expand"),
            contract=terms.address("contract"),
            null=0,
            size=basis.size,
            groups=groups,
            bundle=bundle,
            n_in=n_in,
            n_out=n_out,
            x_pitch=grid.x.steps[1],
            y_pitch=grid.y.steps[1],
            batch=grid.batch,
            depth=grid.size[0],
            height=grid.size[1],
            width=grid.size[2],
            tiles=tiles,
            span=span,
            lead=lead,
            halo=halo * tiling.rows,
            sources=records.address(self._sources),
            source_count=math.prod(source.stride),
            targets=records.address(self._targets),
            target_count=len(counts),
            outputs=outputs,
            taps=len(order),
            offsets=self._offsets.ctypes.data,
            pitch=pitch,
            term_pitch=bundle * channels * pitch,
            phase_pitch=in_phase * pitch,
            marks_at=(in_phase - 1) * pitch,
            inputs_at=inputs_at,
            terms_at=terms_at,
            planes_at=planes_at,
            work=planes_at + planes * pitch,
            bias_at=self.sums[0],
            inner_at=sum(self.sums[:2]),
            sums=sum(self.sums),
        )
        self._record, self._work = records.packed([record]), record.work * tiling.itemsize

        self._tiles = cdiv(groups, bundle) * tiles
        cost = bundle * tiling.rows * (outputs * len(order) + _TERM * basis.size * n_in * len(counts))
        # Each thread holds a halo of its own, so a thin volume is not cut into many slices.
        self._most_parts = max(1, min(self._tiles * cost // _PART, 2 * self._tiles // max(halo, 2)))
        self._call_tiles = max(span, _CALL // cost)

    def parts(self) -> int:
        return min(torch.get_num_threads(), self._most_parts)

    def run(self, parts: int, *tensors: Tensor | None, contracts: bool = False, learns: bool = False) -> None:
        """`tensors` are dense, and in the order of `records.Sweep`."""
        work, each = threads.working_memory(parts * self._work), parts * self._call_tiles
        fields = parts, records.address(self._record), work.address, contracts, learns
        addresses = threads.addresses(tensors)
        for start in range(0, self._tiles, each):
            job = _JOB.pack(0, start, min(self._tiles, start + each), *fields, *addresses)
            threads.run(self._entry, job, parts)
