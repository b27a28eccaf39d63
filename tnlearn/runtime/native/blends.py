"""Prediction in native code, in float64: rows are scaled and go through several networks, all in one call."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

from tnlearn.compiler.backends.native import terms_source
from tnlearn.compiler.description import Description
from tnlearn.compiler.network import Network
from tnlearn.runtime.native import library, records, threads
from tnlearn.runtime.native.program import Program, sources_of, tiling_of

_PART = 1 << 18  # multiply-adds; a thread that gets fewer gains nothing


class Blend:
    """The sum of shares[i] * networks[i](scale(x)), where `scale` has one term and `sizes[i]` are the widths.

    Attributes:
        parameters: to be filled before a call: what `scale` learns, and then each network's parameters in turn.
    """

    def __init__(
        self,
        scale: Description,
        networks: Sequence[Network],
        sizes: Sequence[Sequence[int]],
        shares: Sequence[float],
    ) -> None:
        tiling = tiling_of(torch.float64)
        others = [text for network in networks for text in sources_of(network, torch.float64, "blend")]
        scaling = terms_source(scale, tiling, gradients=False)
        self._libraries = library.load(scaling, *others)  # so that all compile together
        self._programs = programs = [Program(*pair, torch.float64, "blend") for pair in zip(networks, sizes)]
        self._entry = programs[0].entry("blend", "blend")
        self._widths = n_in, n_out = sizes[0][0], sizes[0][-1]
        if any((own[0], own[-1]) != self._widths for own in sizes):
            raise ValueError(f"the networks of a blend must have the same inputs and outputs, not {sizes}")
        *starts, size = accumulate([scale.learned_rows[-1] * n_in, *(own.record.size for own in programs)])
        self.parameters = np.empty(size)
        first = self.parameters.ctypes.data
        self._tensors = [program.tensors_in(first + 8 * start) for program, start in zip(programs, starts)]
        *places, work = accumulate([0, *(program.record.work for program in programs)])
        self._shares = records.packed(
            records.Share(program.address, records.address(tensors), place, share)
            for program, tensors, place, share in zip(programs, self._tensors, places, shares)
        )
        self._work = work + (n_in + n_out) * tiling.pitch
        self._part_rows = max(tiling.rows, _PART // sum(program.cost for program in programs))
        self._fields = [n_in, n_out, self._libraries[0].address("expand"), first]
        self._fields += [records.address(self._shares), len(programs), self._work]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """(rows, in) to (rows, out)."""
        x, (n_in, n_out) = np.ascontiguousarray(x, np.float64), self._widths
        if x.shape[1:] != (n_in,):
            raise ValueError(f"the networks take (rows, {n_in}), not {x.shape}")
        y, parts = np.empty((len(x), n_out)), max(1, min(torch.get_num_threads(), len(x) // self._part_rows))
        work = threads.working_memory(8 * parts * self._work)
        job = records.layout(records.Blend).pack(
            0, 0, len(x), x.ctypes.data, y.ctypes.data, work.address, *self._fields
        )
        threads.run(self._entry, job, parts)
        return y
