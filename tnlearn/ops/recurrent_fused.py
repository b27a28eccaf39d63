"""Launchers of the whole-sequence kernels. They take what those of `recurrent_steps` take."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tnlearn.errors import BackendError
from tnlearn.ops.recurrent_steps import Scan
from tnlearn.runtime import recurrent
from tnlearn.runtime.recurrent import Shape, Tile
from tnlearn.runtime.tiles import cdiv


def shape_of(scan: Scan, weight: Tensor) -> Shape:
    sizes = (scan.basis.size, scan.cell.gates, scan.width, scan.directions, scan.batch)
    return Shape(scan.basis.gpu(weight.device), weight.itemsize, scan.fast, *sizes)


def forward(
    scan: Scan, gates: Tensor, weight: Tensor, bias: Any, starts: Any, y: Tensor, finals: Any, kept: Any
) -> None:
    tile = _tile(scan, weight)
    terms = weight.new_empty((2, scan.directions, scan.batch, weight.shape[1])) if tile.rows > 1 else None
    tensors = (gates, weight, bias, *starts, y, *(*finals, None)[:2], kept, terms)
    _launch(scan, "recurrent_forward", tile, tensors)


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
    tensors = (gates, weight, kept, dy, *(*dfinals, None)[:2], dp, dq, *dstarts)
    _launch(scan, "recurrent_backward", _tile(scan, weight), tensors)


def _tile(scan: Scan, weight: Tensor) -> Tile:
    tile = recurrent.tile(shape_of(scan, weight))
    if tile is None:
        raise BackendError(f"the 'fused' route cannot run: {scan.width} hidden units do not fit on this GPU")
    return tile


def _launch(scan: Scan, kernel: str, tile: Tile, tensors: tuple[Tensor | None, ...]) -> None:
    gates: Any = tensors[0]
    blocks, parts = cdiv(scan.batch, tile.rows), cdiv(scan.width, tile.units)
    starts = counts = None
    if scan.sizes is not None:
        starts = F.pad(scan.sizes.cumsum(0), (1, 0)).to(gates.device, non_blocking=True)
    at_once = blocks
    if parts > 1:  # these programs wait for each other, so a launch has no more of them than run at once
        counts = gates.new_zeros(blocks * scan.directions, dtype=torch.int64)
        at_once = scan.basis.gpu(gates.device).processors // (parts * scan.directions)
    pointers = [tensor if tensor is None else tensor.contiguous() for tensor in (*tensors, starts, counts)]
    sizes = (scan.steps, scan.batch, len(gates), scan.cell.mode, scan.cell.gates, scan.directions, scan.width)
    for first in range(0, blocks, at_once):
        grid = (min(at_once, blocks - first), parts, scan.directions)
        args = (*pointers, first, *sizes, scan.fast, tile.rows, tile.units, tile.block)
        scan.basis.launch(kernel, grid, *args, warps=tile.warps, stages=tile.stages, together=parts > 1)
