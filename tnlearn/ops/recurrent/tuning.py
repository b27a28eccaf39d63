"""The route and tile of a recurrent layer: pure functions of its shape, and never of its length.

The choices come from bench/tune_recurrent.py on an H100.
"""

from functools import lru_cache
from typing import NamedTuple

from tnlearn.runtime.gpus import Gpu
from tnlearn.runtime.tiles import cdiv, cover

_HELD = 192 * 1024  # bytes of weight that fit in a processor's 256 KB of registers, beside a step's work
_WIDEST = 64  # the most units of a program that shares its sequences


class RecurrentShape(NamedTuple):
    gpu: Gpu
    itemsize: int
    fast: bool
    terms: int
    gates: int
    width: int
    directions: int
    batch: int


class RecurrentTile(NamedTuple):
    """A program runs `units` hidden units of `rows` sequences.

    With one row, `split` threads share each unit's sum. With more, each dot adds up `split` values of it.
    """

    rows: int
    units: int
    split: int
    warps: int
    stages: int


def held(units: int, warps: int) -> RecurrentTile:
    """The tile of a program that runs one sequence, with the whole weight in its registers."""
    return RecurrentTile(1, units, max(1, 32 * warps // units), warps, 1)


@lru_cache(maxsize=4096)
def tile(shape: RecurrentShape) -> RecurrentTile | None:
    """The tile of both whole-sequence kernels, or None if the layer is too wide for the chip."""
    units, processors = cover(shape.width, 1 << 30), shape.gpu.processors
    size = shape.gates * shape.terms * units**2 * max(shape.itemsize, 4)
    small = size <= _HELD // 3  # then a processor runs several programs at once
    # One sequence for each program gives the quickest step. With many for each processor, tensor cores win.
    if size <= _HELD and shape.batch * shape.directions <= (8 if small else 4) * processors:
        return held(units, min(4, units // 8) if small else 8)

    def programs(units: int) -> int:
        return cdiv(shape.width, units) * shape.directions

    # A step's time is mostly latency, so take the smallest tile that runs the batch in one launch.
    rows, units = 16, 16
    while units < shape.width and programs(units) > processors:
        units *= 2
    if units > _WIDEST or shape.gates * shape.terms * shape.width**2 >= 1 << 31:  # offsets have 32 bits
        return None
    most_rows = 16 if shape.itemsize == 8 or units == _WIDEST else 64
    while rows < most_rows and programs(units) * cdiv(shape.batch, rows) > processors:
        rows *= 2
    if shape.fast and units == 16 < shape.width and programs(units) * cdiv(shape.batch, rows) > processors:
        units = 32
    side = rows + 4 * units  # the rows of a dot's left operand plus the columns of its right
    # The longest dot, in bytes, that spills no registers. Rows that are not aligned load value by value.
    longest = 256 if (side < 128 if shape.fast else rows == units == 16) else 128
    most = min(longest // shape.itemsize, 32 if shape.width * shape.itemsize % 16 else 128)
    split = cover(max(shape.gates, shape.terms) * shape.width, most)
    stages = 3 if 4 * side * split * shape.itemsize <= shape.gpu.shared else 2
    return RecurrentTile(rows, units, split, 4 if rows * units < 1024 or units == 16 else 8, stages)


def route(shape: RecurrentShape) -> str:
    """The faster Triton route. "expand" makes a dozen launches a step, so it wins only where cuBLAS saves more."""
    # A small batch counts as 64 rows, since reading the weight then takes longer than multiplying by it.
    products = max(shape.batch, 64) * shape.gates * shape.terms * shape.width**2
    most = {2: 1 << 26, 4: 1 << (25 if shape.fast else 24), 8: 1 << 23}[shape.itemsize]
    return "fused" if products <= most * shape.gpu.processors and tile(shape) else "expand"
