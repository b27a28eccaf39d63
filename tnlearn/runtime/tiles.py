"""What the tiles of all kernels share. Each tile is a pure function of a shape, so nothing is tuned at run time."""

from collections.abc import Callable
from typing import NamedTuple

from tnlearn.runtime.gpus import Gpu

WARPS, SHARED_WARPS = 16, 12
"""The warps of a weight gradient for each processor: enough to hide latency, with few partial sums.

One that also writes the input gradient takes more registers, so fewer fit at once.
"""

WIDEST_ROW = 1024


class Tile(NamedTuple):
    rows: int
    cols: int
    outs: int
    warps: int
    stages: int


def cdiv(size: int, step: int) -> int:
    return -(-size // step)


def cover(size: int, most: int, least: int = 16) -> int:
    """The power of two that covers `size`, within bounds. A dot needs at least 16 on each side."""
    return max(least, min(most, 1 << max(size - 1, 0).bit_length()))


def fit(tile: Tile, gpu: Gpu, shared: Callable[[Tile], int]) -> Tile:
    """`tile`, shrunk until `shared(tile)` bytes fit on `gpu`."""
    while shared(tile) > gpu.shared:
        side = max(("rows", "outs", "cols"), key=lambda name: getattr(tile, name))
        size = getattr(tile, side)
        if tile.stages > 2 or (size == 16 and tile.stages > 1):
            tile = tile._replace(stages=tile.stages - 1)
        elif size > 16:
            tile = tile._replace(warps=min(tile.warps, 4), **{side: size // 2})
        else:
            break
    return tile


def steps(gpu: Gpu, row_blocks: int, tiles: int, warps: int, shared: bool = False) -> int:
    """The row blocks that one program of a weight gradient sums: a power of two, to bound the compiles."""
    parts = max(1, (SHARED_WARPS if shared else WARPS) * gpu.processors // (tiles * warps))
    return cover(cdiv(row_blocks, parts), most=1 << 30, least=1)


def expand(width: int, sums_rows: bool = False) -> Tile:
    """The tile of a pass over a matrix. One that `sums_rows` takes 16 or more, so that its partial sums are few."""
    cols = cover(width, 64 if sums_rows else 1024, least=1)
    while cols > 64 and -width % cols > width // 8:  # too much of the last block would be idle
        cols //= 2
    return Tile(1024 // cols, cols, 0, 4, 1)


def whole_rows(width: int) -> Tile:
    """The tile of a pass that normalises rows, of at most WIDEST_ROW numbers."""
    cols = cover(width, WIDEST_ROW, least=1)
    return Tile(WIDEST_ROW // cols, cols, 0, 4, 1)
