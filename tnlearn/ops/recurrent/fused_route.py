"""The "fused" route of a recurrence: one launch for the whole sequence."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tnlearn.ops.recurrent.scan import Scan, first_rows
from tnlearn.ops.recurrent.tuning import RecurrentTile
from tnlearn.runtime.launcher import Launcher
from tnlearn.runtime.tiles import cdiv


class FusedRecurrence:
    """The two passes, on a chip with that many `processors`. See `SteppedRecurrence` for their arguments."""

    def __init__(self, scan: Scan, tile: RecurrentTile, processors: int) -> None:
        basis, fast, cell, directions, width, steps, batch, rows = scan
        groups, parts = cdiv(batch, tile.rows), cdiv(width, tile.units)
        # Programs that share a group of sequences wait for each other, so all of a launch must fit on the chip.
        at_once = processors // (parts * directions) if parts > 1 else groups
        numbers = (steps, batch, rows, cell.mode, cell.gates, directions, width, fast, *tile[:3])
        options = {"warps": tile.warps, "stages": tile.stages, "together": parts > 1}
        grids = {i: (min(at_once, groups - i), parts, directions) for i in range(0, groups, at_once)}
        self.forwards, self.backwards = (
            [Launcher(basis, kernel, grid, first, *numbers, **options) for first, grid in grids.items()]
            for kernel in ("recurrent_forward", "recurrent_backward")
        )
        self.counts = groups * directions if parts > 1 else 0
        self.terms_shape = (2, directions, batch, basis.size * width) if tile.rows > 1 else None

    def forward(
        self, sizes: Any, gates: Tensor, w: Tensor, bias: Any, starts: Any, y: Tensor, finals: Any, kept: Any
    ) -> None:
        terms = None if self.terms_shape is None else w.new_empty(self.terms_shape)
        h, c = (*finals, None)[:2]
        self._run(self.forwards, sizes, gates, *_dense(w, bias, *starts), y, h, c, kept, terms)

    def backward(
        self, sizes: Any, gates: Tensor, w: Tensor, kept: Tensor, dy: Tensor, dfinals: Any, *grads: Any
    ) -> None:
        self._run(self.backwards, sizes, *_dense(gates, w, kept, dy, *dfinals), *grads)

    def _run(self, launchers: Sequence[Launcher], sizes: Tensor | None, gates: Any, *tensors: Any) -> None:
        starts = None if sizes is None else first_rows(sizes).to(gates.device, non_blocking=True)
        counts = gates.new_zeros(self.counts, dtype=torch.int64) if self.counts else None
        for launch in launchers:
            launch(gates, *tensors, starts, counts)


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [tensor if tensor is None else tensor.contiguous() for tensor in tensors]
