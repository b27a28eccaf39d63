"""The tile that each linear and expansion kernel runs with: a pure function, so nothing is tuned at run time."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from tnlearn.compiler.backends.triton import GROUP
from tnlearn.runtime.gpus import Gpu

WARPS, SHARED_WARPS = 16, 12
"""The warps of a weight gradient for each processor: enough to hide latency, with few partial sums.

One that also writes the input gradient takes more registers, so fewer fit at once.
"""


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
    outs = cover(shape.n_out, 128 if shape.fast else 64)
    if not shape.fast:
        tile = (
            Tile(64, cover(shape.n_in, 32), outs, 4, 2) if shape.itemsize == 4 else Tile(64, 16, outs, 4, 3)
        )
    else:
        cols = cover(shape.n_in, 64 if shape.n_in <= 64 and shape.n_in % 32 and outs <= 32 else 32)
        tile = Tile(128, cols, outs, 4 if max(cols, outs) <= 32 and shape.itemsize == 2 else 8, 3)

    def shared(t: Tile) -> int:
        weights = min(shape.terms, GROUP) * t.outs * t.cols
        loads = t.stages * (t.rows * t.cols * shape.x_itemsize + weights * shape.itemsize)
        return max(loads + (t.rows * t.cols + weights) * _staged(shape), t.rows * t.outs * shape.itemsize)

    return fit(tile, shape.gpu, shared)


@cache
def grad_input(shape: Shape) -> Tile:
    outs = 64 if shape.gpu.capability == 90 and shape.itemsize < 8 else 32
    crowded = shape.n_out > outs and (shape.terms >= GROUP or shape.gpu.capability != 90)
    cols = {2: 32 if crowded else 64, 4: 32, 8: 16}[shape.itemsize]

    def shared(t: Tile) -> int:
        operands = (t.rows + t.cols) * t.outs
        return operands * (t.stages * shape.itemsize + _staged(shape)) + t.rows * t.cols * 8

    stages = 2 if shape.itemsize == 8 else 3
    return fit(Tile(64, cover(shape.n_in, cols), cover(shape.n_out, outs), 4, stages), shape.gpu, shared)


@cache
def grad_weight(shape: Shape) -> Tile:
    # A warp takes 16 inputs. Its registers hold one accumulator for each term, and any spill is ruinous.
    roomy = shape.terms < GROUP and (shape.fast or shape.n_in > 32)
    outs = 64 if roomy else 32
    if shape.itemsize == 8:
        outs = 32 if shape.terms < GROUP and shape.n_in > 16 and shape.gpu.capability == 90 else 16
    outs = cover(shape.n_out, outs)
    cols = cover(shape.n_in, 64)
    crowded = (cols, outs) == (32, 64) or shape.gpu.capability > 90
    rows = 32 if shape.itemsize == 2 and not crowded else 16

    def shared(t: Tile) -> int:
        loads = t.stages * t.rows * (t.cols * shape.x_itemsize + t.outs * shape.itemsize)
        operands = (min(shape.terms, GROUP) * t.cols + t.rows) * t.outs + t.rows * (t.cols + t.outs)
        return loads + operands * _staged(shape)

    return fit(Tile(rows, cols, outs, max(cols // 16, outs // 32), 3), shape.gpu, shared)


@cache
def products(shape: Shape, projections: int, kept: int) -> tuple[Tile, Tile, Tile]:
    """The three tiles with products. Registers hold every projection, and backward loads the `kept` ones with dy."""

    def narrowed(most: int) -> Shape:
        return shape._replace(n_out=min(shape.n_out, most), terms=max(shape.terms, 1))

    def shallow(tile: Tile) -> Tile:
        return tile._replace(stages=1 if kept > 4 else 2 if kept > 2 else tile.stages)

    roomy = shape.fast or shape.gpu.capability == 90
    outs = cover((128 if roomy else 64) // cover(projections, 8, least=2), 64)
    back = narrowed(32 if shape.itemsize < 8 else 16)
    return forward(narrowed(outs)), shallow(grad_input(back)), shallow(grad_weight(back))


def _staged(shape: Shape) -> int:
    """The bytes of shared memory that one element of a product's operand passes through."""
    return 6 if shape.itemsize == 4 and not shape.fast else shape.itemsize


def shares_pass(shape: Shape, tile: Tile) -> bool:
    """Whether the weight-gradient kernel also writes the input gradient."""
    return shape.terms <= GROUP and shape.n_out <= tile.outs and shape.fast


def steps(gpu: Gpu, row_blocks: int, tiles: int, warps: int, shared: bool = False) -> int:
    """The row blocks that one program of a weight gradient sums: a power of two, to bound the compiles."""
    parts = max(1, (SHARED_WARPS if shared else WARPS) * gpu.processors // (tiles * warps))
    return cover(cdiv(row_blocks, parts), most=1 << 30, least=1)


@cache
def expand(width: int) -> Tile:
    cols = cover(width, 1024, least=1)
    while cols > 64 and -width % cols > width // 8:  # too much of the last block would be idle
        cols //= 2
    return Tile(1024 // cols, cols, 0, 4, 1)
