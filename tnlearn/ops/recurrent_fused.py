"""Launchers of the whole-sequence kernels. They take what those of `recurrent_steps` take."""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tnlearn.ops.recurrent_steps import Scan
from tnlearn.runtime.launcher import Launcher
from tnlearn.runtime.tiles import cdiv

_launcher = lru_cache(maxsize=1024)(Launcher)


def forward(
    scan: Scan,
    sizes: Any,
    gates: Tensor,
    w: Tensor,
    bias: Any,
    starts: Any,
    y: Tensor,
    finals: Any,
    kept: Any,
) -> None:
    terms = w.new_empty((2, scan.directions, scan.batch, w.shape[1])) if scan.tile.rows > 1 else None
    tensors = (gates, *_dense(w, bias, *starts), y, *(*finals, None)[:2], kept, terms)
    _launch(scan, "recurrent_forward", sizes, tensors)


def backward(
    scan: Scan,
    sizes: Tensor | None,
    gates: Tensor,
    kept: Tensor,
    w: Tensor,
    dy: Tensor,
    dfinals: Any,
    dp: Tensor,
    dq: Tensor | None,
    dstarts: Any,
) -> None:
    tensors = (*_dense(gates, w, kept, dy, *(*dfinals, None)[:2]), dp, dq, *dstarts)
    _launch(scan, "recurrent_backward", sizes, tensors)


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [tensor if tensor is None else tensor.contiguous() for tensor in tensors]


def _launch(scan: Scan, kernel: str, sizes: Tensor | None, tensors: tuple[Any, ...]) -> None:
    basis, _, fast, cell, directions, width, batch, tile = scan
    gates, blocks, parts = tensors[0], cdiv(batch, tile.rows), cdiv(width, tile.units)
    rows = gates.numel() // gates.shape[-1]
    steps, starts, counts, at_once = rows // batch, None, None, blocks
    if sizes is not None:
        steps, starts = sizes.shape[0], F.pad(sizes.cumsum(0), (1, 0)).to(gates.device, non_blocking=True)
    if parts > 1:  # these programs wait for each other, so a launch has no more of them than run at once
        counts = gates.new_zeros(blocks * directions, dtype=torch.int64)
        at_once = basis.gpu(gates.device).processors // (parts * directions)
    numbers = (steps, batch, rows, cell.mode, cell.gates, directions, width, fast, *tile[:3])
    for first in range(0, blocks, at_once):
        grid = (min(at_once, blocks - first), parts, directions)
        launch = _launcher(
            basis, kernel, grid, first, *numbers, warps=tile.warps, stages=tile.stages, together=parts > 1
        )
        launch(*tensors, starts, counts)
