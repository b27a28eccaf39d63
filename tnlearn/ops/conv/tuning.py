"""The tile of each convolution kernel, and how far its loop is unrolled: pure functions, set from an H100."""

import math

from tnlearn.compiler.backends.triton import GROUP
from tnlearn.ops.conv.shape import ConvShape
from tnlearn.ops.conv.windows import Window
from tnlearn.runtime.tiles import Tile, cdiv, cover, fit

ROWS = 128
"""The pixels of one image that a forward or input-gradient program takes. Each thread then has one of its own."""


def forward(layer: ConvShape, x: Window, y: Window) -> tuple[Tile, int]:
    if layer.fast:
        cols = 16 if 32 < x.columns <= 48 else cover(x.columns, 32)
        outs = cover(y.columns, 128 if layer.itemsize == 2 and not x.flat else 64)
        tile = Tile(ROWS, cols, outs, 8 if outs > 64 else 4, 3)
    else:
        tile = Tile(64, 16, cover(y.columns, 32), 4, 2)

    def shared(t: Tile) -> int:
        terms = min(layer.terms, GROUP)
        loads = t.stages * t.cols * (t.rows * layer.x_itemsize + terms * t.outs * layer.itemsize)
        return max(
            loads + t.cols * (t.rows + terms * t.outs) * _staged(layer), t.rows * t.outs * layer.itemsize
        )

    tile = fit(tile, layer.gpu, shared)
    return tile, _unrolled(layer, x, tile.cols)


def grad_input(layer: ConvShape, x: Window, y: Window) -> tuple[Tile, int]:
    slots = cover(layer.terms, GROUP, least=1)
    cols = cover(x.columns, min(32, (64 if layer.fast else 32) // slots), least=16 // slots)
    tile = Tile(ROWS, cols, cover(y.columns, 32), 4, 3) if layer.fast else Tile(64, cols, 16, 4, 2)

    def shared(t: Tile) -> int:
        operands = (t.rows + slots * t.cols) * t.outs
        return operands * (t.stages * layer.itemsize + _staged(layer)) + t.rows * t.cols * 8

    tile = fit(tile, layer.gpu, shared)
    return tile, _unrolled(layer, y, tile.outs)


def sums_over_x(layer: ConvShape) -> bool:
    """Whether the weight's gradient walks x, and gathers dy. Taps then widen a product that has few outputs."""
    geometry = layer.geometry
    few_outputs = layer.n_out < min(layer.n_in, 16) and max(geometry.stride) == 1 and not layer.is_pointwise
    return layer.is_depthwise or geometry.transposed or few_outputs


def grad_weight(layer: ConvShape, x: Window, y: Window) -> tuple[Tile, int]:
    # A warp takes 16 columns of x. Its registers hold one accumulator for each term, and any spill is ruinous.
    cols = cover(x.columns, 32 if x.flat and x.columns > 64 else 64)
    roomy = layer.fast and layer.terms < GROUP and not y.flat
    outs = cover(y.columns, 16 if layer.itemsize == 8 else 64 if roomy else 32)
    rows = 32 if layer.fast else 16
    if layer.fast and layer.itemsize == 2 and outs == 16 and not (x.flat and cols == 64):
        rows = 64

    def shared(t: Tile) -> int:
        loads = t.stages * t.rows * (t.cols * layer.x_itemsize + t.outs * layer.itemsize)
        return max(
            loads + t.rows * (t.cols + t.outs) * _staged(layer), t.cols * t.outs * max(layer.itemsize, 4)
        )

    return fit(Tile(rows, cols, outs, max(cols // 16, outs // 32), 3), layer.gpu, shared), 1


def cells(layer: ConvShape, job: str) -> list[bool]:
    """For each axis, whether a kernel that walks the wide side takes it in the cells of `windows.spread`.

    Unless the stride divides the kernel, cells pad it with zero weights. Those would turn an infinite pixel
    into NaN in outputs that it does not reach, so forward does without. Backward keeps their speed: an
    infinite gradient spoils the step in any case.
    """
    axes = zip(layer.kernel, layer.geometry.stride, layer.geometry.dilation)
    return [not layer.is_depthwise and d == 1 and (k % s == 0 or job != "forward") for k, s, d in axes]


def strip_rows(layer: ConvShape, job: str) -> int:
    """The rows of the narrow side in a depthwise kernel's strip; 0 where a strip would be long, or share nothing."""
    stride, kernel = layer.geometry.stride[0], layer.kernel[0]
    suits = len(layer.kernel) > 1 and layer.geometry.dilation[0] == 1 and stride < kernel <= 9 and stride <= 2
    return 4 // stride if layer.is_depthwise and suits else 0


def depthwise(layer: ConvShape, job: str, pixels: int, along: int) -> tuple[Tile, int]:
    """`along` is the taps along a strip. For the weight's gradient, the tile's `cols` are taps across it."""
    across = math.prod(layer.kernel) // along
    channels = layer.geometry.groups * (1 if job == "grad_input" else layer.n_out)
    elements = 256 if job == "grad_weight" or along > 3 or not layer.fast else 512
    if layer.channels_last:
        cols = cover(channels, 64 if channels % 64 == 0 else 32, least=1)
    else:
        elements = 256 if along > 1 else elements
        cols = cover(channels, elements // cover(pixels, 128, least=32), least=1)
    tile = Tile(elements // cols, cols, cols, 4, 1)
    if job == "grad_weight":
        most = max(1, 32 // (min(layer.terms, GROUP) * along))
        return tile._replace(cols=cdiv(across, cdiv(across, most))), 1
    return tile, across if layer.fast and across * along <= 9 else 1


def copy(channels: int, pixels: int, elements: int) -> Tile:
    """The tile of a pass that may change a tensor's layout."""
    cols = cover(channels, max(32, elements // cover(pixels, elements // 32)), least=1)
    return Tile(elements // cols, cols, cols, 4, 1)


def _unrolled(layer: ConvShape, side: Window, width: int) -> int:
    """Unrolled, a short loop of single loads finds its taps and channels at compile time."""
    steps = cdiv(side.columns, width)
    return steps if layer.fast and layer.terms <= GROUP and side.flat and steps <= 5 else 1


def _staged(layer: ConvShape) -> int:
    """The bytes of shared memory that one element of a product's operand passes through."""
    return 6 if layer.itemsize == 4 and not layer.fast else layer.itemsize
