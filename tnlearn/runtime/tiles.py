"""The tile that each linear and expansion kernel runs with: a pure function, so nothing is tuned at run time."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from tnlearn.compiler.emit import GROUP
from tnlearn.runtime.gpus import Gpu


class Tile(NamedTuple):
    rows: int
    cols: int
    outs: int
    warps: int
    stages: int


class Shape(NamedTuple):
    """All that a linear tile depends on. The row count is not here, so a new batch size compiles nothing."""

    gpu: Gpu
    itemsize: int  # of the weight
    x_itemsize: int
    fast: bool
    terms: int
    n_in: int
    n_out: int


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


@cache
def forward(shape: Shape) -> Tile:
    if shape.fast:
        tile = Tile(128, cover(shape.n_in, 32), cover(shape.n_out, 128), 8 if shape.n_out > 64 else 4, 3)
    else:
        tile = Tile(64, 16, cover(shape.n_out, 32), 4, 2)

    def shared(t: Tile) -> int:
        weights = min(shape.terms, GROUP) * t.outs * t.cols * shape.itemsize
        loop = t.stages * (t.rows * t.cols * shape.x_itemsize + weights) + 2 * t.rows * t.cols * shape.itemsize
        return max(loop, t.rows * t.outs * shape.itemsize)

    return fit(tile, shape.gpu, shared)


@cache
def grad_input(shape: Shape) -> Tile:
    if shape.fast:
        tile = Tile(64, cover(shape.n_in, 32), cover(shape.n_out, 64), 4, 3)
    else:
        tile = Tile(64, cover(shape.n_in, 32), 16, 4, 2)

    def shared(t: Tile) -> int:
        return ((t.stages + 1) * (t.rows + t.cols) * t.outs + 2 * t.rows * t.cols) * shape.itemsize

    return fit(tile, shape.gpu, shared)


@cache
def grad_weight(shape: Shape) -> Tile:
    if shape.fast:
        tile = Tile(64, cover(shape.n_in, 32), cover(shape.n_out, 32), 4, 3)
    else:
        tile = Tile(32, cover(shape.n_in, 32), cover(shape.n_out, 32), 4, 2)

    def shared(t: Tile) -> int:
        loads = (t.stages + 1) * t.rows * (t.cols * shape.x_itemsize + t.outs * shape.itemsize)
        return loads + min(shape.terms, GROUP) * t.cols * (t.outs + t.rows) * shape.itemsize

    return fit(tile, shape.gpu, shared)


def shares_pass(shape: Shape, tile: Tile) -> bool:
    """Whether the weight-gradient kernel also writes the input gradient."""
    return shape.terms <= GROUP and shape.n_out <= tile.outs


def steps(gpu: Gpu, row_blocks: int, tiles: int) -> int:
    """The row blocks that one program of a weight gradient sums: a power of two, to bound the compiles."""
    parts = max(1, 8 * gpu.processors // tiles)
    return cover(cdiv(row_blocks, parts), most=1 << 30, least=1)


@cache
def expand(width: int) -> Tile:
    cols = cover(width, 1024, least=1)
    while cols > 64 and -width % cols > width // 8:  # too much of the last block would be idle
        cols //= 2
    return Tile(1024 // cols, cols, 0, 4, 1)
