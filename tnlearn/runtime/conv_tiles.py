"""The route and the tiles of a convolution: pure functions, so nothing is tuned at run time."""

import math
from typing import NamedTuple

from tnlearn.compiler.emit import GROUP
from tnlearn.runtime.conv_geometry import Geometry, Sizes
from tnlearn.runtime.conv_windows import Window
from tnlearn.runtime.gpus import Gpu
from tnlearn.runtime.tiles import Tile, cdiv, cover, fit


class Layer(NamedTuple):
    """All that a route or a tile depends on. The batch is not here, so a new batch size compiles next to nothing."""

    gpu: Gpu
    geometry: Geometry
    kernel: Sizes
    size: Sizes  # of x
    n_in: int  # in one group
    n_out: int
    terms: int
    last: bool  # whether tensors are channels-last
    itemsize: int  # of the weight
    x_itemsize: int
    fast: bool

    @property
    def depthwise(self) -> bool:
        return self.n_in == 1 and self.n_out <= 4

    @property
    def is_linear(self) -> bool:
        """Whether the tensors are those of a linear layer, with a row for each pixel."""
        geometry = self.geometry
        return (
            self.last
            and geometry.groups == 1
            and not geometry.transposed
            and geometry.is_pointwise(self.kernel)
        )


def route(layer: Layer, batch: int) -> str:
    return "fused" if layer.depthwise else "expand"


def transposes(layer: Layer, batch: int) -> bool:
    """Whether the expand route gives cuDNN channels-last tensors, though the layer's are channels-first."""
    return (
        not layer.last
        and layer.fast
        and layer.n_in % 8 == 0
        and layer.n_out % 8 == 0
        and is_large(layer, batch)
    )


def is_large(layer: Layer, batch: int) -> bool:
    return batch * math.prod(layer.size) * layer.geometry.groups * layer.n_in >= 1 << 21


def copy(channels: int, pixels: int, elements: int) -> Tile:
    """The tile of a pass that may change a tensor's layout."""
    cols = cover(channels, max(32, elements // cover(pixels, elements // 32)), least=1)
    return Tile(elements // cols, cols, cols, 4, 1)


def forward(layer: Layer, x: Window, y: Window, pixels: int) -> tuple[Tile, int]:
    """The tile of the forward kernel, and how far its loop is unrolled."""
    if layer.depthwise:
        return _elementwise(layer, y, pixels, 1024), _unrolled(x.taps)
    if layer.fast:
        tile = Tile(128, cover(x.columns, 32), cover(y.columns, 64 if x.flat else 128), 4, 3)
    else:
        tile = Tile(64, 16, cover(y.columns, 32), 4, 2)

    def shared(t: Tile) -> int:
        weights = min(layer.terms, GROUP) * t.outs * t.cols * layer.itemsize
        loop = (
            t.stages * (t.rows * t.cols * layer.x_itemsize + weights)
            + GROUP * t.rows * t.cols * layer.itemsize
        )
        return max(loop, t.rows * t.outs * layer.itemsize)

    steps = cdiv(x.columns, tile.cols)
    return fit(tile, layer.gpu, shared), steps if x.flat and steps <= 5 else 1


def grad_input(layer: Layer, x: Window, y: Window, pixels: int) -> tuple[Tile, int]:
    if layer.depthwise:
        return _elementwise(layer, x, pixels, 1024), _unrolled(y.taps)
    slots = cover(layer.terms, GROUP, least=1)
    cols = cover(x.columns, (64 if layer.fast else 32) // slots, least=16 // slots)
    tile = Tile(128, cols, cover(y.columns, 32 if layer.fast else 16), 4, 3 if layer.fast else 2)

    def shared(t: Tile) -> int:
        return ((t.stages + 1) * (t.rows + slots * t.cols) * t.outs + 2 * t.rows * t.cols) * layer.itemsize

    return fit(tile, layer.gpu, shared), 1


def grad_weight(layer: Layer, x: Window, y: Window, pixels: int) -> tuple[Tile, int]:
    """For a depthwise layer, `cols` counts taps."""
    if layer.depthwise:
        most = 32 // min(layer.terms, GROUP)
        return _elementwise(layer, y, pixels, 256)._replace(cols=cdiv(y.taps, cdiv(y.taps, most))), 1
    # A warp takes 16 columns of x. Its registers hold one accumulator for each term, and any spill is ruinous.
    cols, outs = (
        cover(x.columns, 64),
        cover(y.columns, 16 if layer.itemsize == 8 else 64 if layer.fast and layer.terms < GROUP else 32),
    )
    tile = Tile(32 if layer.fast else 16, cols, outs, max(cols // 16, outs // 32), 3)

    def shared(t: Tile) -> int:
        loads = (t.stages + 1) * t.rows * (t.cols * layer.x_itemsize + t.outs * layer.itemsize)
        return loads + min(layer.terms, GROUP) * t.cols * t.rows * layer.itemsize

    return fit(tile, layer.gpu, shared), 1


def _elementwise(layer: Layer, side: Window, pixels: int, elements: int) -> Tile:
    if layer.last:
        channels = cover(side.channels, 64, least=1)
    else:
        channels = cover(side.channels, elements // cover(pixels, min(elements, 512), least=64), least=1)
    return Tile(elements // channels, channels, channels, 4, 1)


def _unrolled(steps: int) -> int:
    return steps if steps <= 9 else 1
