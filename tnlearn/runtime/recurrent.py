"""The route and tile of a recurrent layer: pure functions of its shape, and never of its length."""

from typing import NamedTuple

from tnlearn.runtime.gpus import Gpu
from tnlearn.runtime.tiles import cdiv, cover

_HELD = 192 * 1024  # bytes of weight that fit in a processor's 256 KB of registers, beside a step's work


class Shape(NamedTuple):
    gpu: Gpu
    itemsize: int
    fast: bool
    terms: int
    gates: int
    width: int
    directions: int
    batch: int


class Tile(NamedTuple):
    """With one row, `block` threads share each sum; with more, it is how much of a sum one product takes."""

    rows: int
    units: int
    block: int
    warps: int
    stages: int


def tile(shape: Shape, backward: bool) -> Tile | None:
    """The tile of the whole-sequence kernel, or None if the layer is too wide for the chip."""
    units = cover(shape.width, 1 << 30)
    held = shape.gates * shape.terms * units**2 * max(shape.itemsize, 4)
    if held <= _HELD and shape.batch * shape.directions <= 4 * shape.gpu.processors:
        return Tile(1, units, 0, min(8, units // 8), 1)
    units = 16
    while units < shape.width and cdiv(shape.width, units) * shape.directions > shape.gpu.processors:
        units *= 2
    return Tile(16, units, 64 if shape.itemsize < 8 else 32, 4, 3) if units <= 128 else None


def route(shape: Shape) -> str:
    return "fused" if tile(shape, False) else "expand"
