"""Each fused convolution kernel's launch, but for its tensors and the batch. Each is worked out once."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from tnlearn.ops.conv import tuning, windows
from tnlearn.ops.conv.geometry import Sizes
from tnlearn.ops.conv.shape import ConvShape
from tnlearn.ops.conv.windows import Walk
from tnlearn.runtime.tiles import Tile, cdiv


class KernelSetup(NamedTuple):
    """All of one kernel's launch that the batch does not change."""

    kernel: str
    args: tuple[Any, ...]  # from `grid` on
    tile: Tile
    order: str  # of the weight's axes, as `windows.weights` names them
    chunks: int  # in one image
    tiles: int  # for each chunk of pixels
    on_x: bool  # whether the grid is x's pixels, and not y's


@lru_cache(maxsize=4096)
def setup_of(layer: ConvShape, job: str) -> KernelSetup:
    """The setup for `job`: "forward", "grad_input" or "grad_weight"."""
    geometry, kernel, order = layer.geometry, layer.kernel, _order(layer, job)
    # Walk the side that is written. A weight gradient could take either.
    on_x = job == "grad_input" or (job == "grad_weight" and tuning.sums_over_x(layer))
    y_size = geometry.output_size(layer.size, kernel)
    walk = _walk(layer, job, layer.size if on_x else y_size, on_wide=on_x != geometry.transposed)
    sizes = [(math.prod(size), *size) for size in (walk.grid, layer.size, y_size)]
    w = windows.weights(order, _counts(layer), kernel)
    image = geometry.groups * max(layer.n_in * sizes[1][0], layer.n_out * sizes[2][0])
    groups, merged = (1, geometry.groups) if layer.is_depthwise else (geometry.groups, 1)
    sides = (walk.narrow, walk.wide) if geometry.transposed else (walk.wide, walk.narrow)
    x, y = (
        windows.window(axes, len(kernel), groups, merged * channels, layer.channels_last, max(w.size, image))
        for axes, channels in zip(sides, (layer.n_in, layer.n_out))
    )
    if layer.is_depthwise:
        along = 1 if walk.origin is None else kernel[0]
        tile, unroll = tuning.depthwise(layer, job, sizes[0][0], along)
        strip = windows.strip(walk, geometry, kernel, job, tile.cols)
        tiles = cdiv(x.channels, tile.cols) if job == "grad_input" else cdiv(y.channels, tile.outs)
        tiles *= cdiv(strip.across, tile.cols) if job == "grad_weight" else 1
        name, indexing = f"depthwise_{job}", [x, y, w, strip]
    else:
        tile, unroll = getattr(tuning, job)(layer, x, y)
        tiles = 1 if job == "forward" else cdiv(x.columns, tile.cols)
        tiles *= 1 if job == "grad_input" else cdiv(y.columns, tile.outs)
        name, indexing = f"conv_{job}", [x, y, w]
    args = (*sizes, *indexing, layer.fast, tile.rows, tile.cols, tile.outs, unroll)
    return KernelSetup(name, args, tile, order, cdiv(sizes[0][0], tile.rows), groups * tiles, on_x)


def _walk(layer: ConvShape, job: str, size: Sizes, on_wide: bool) -> Walk:
    if on_wide:
        walk = windows.spread(layer.geometry, layer.kernel, size, tuning.cells(layer, job))
    else:
        walk = windows.gather(layer.geometry, layer.kernel, size)
    rows = tuning.strip_rows(layer, job)
    return windows.in_strips(walk, layer.geometry, layer.kernel, rows, on_wide) if rows else walk


def _order(layer: ConvShape, job: str) -> str:
    """The order in which a kernel holds the weight: channels that load as vectors go last."""
    if layer.is_depthwise:
        return "mitgo" if layer.channels_last else "gomit"
    # Tensor cores take 16-bit operands either way, so those keep torch's order. Others want the summed axis last.
    inputs_last = not layer.geometry.transposed if layer.itemsize == 2 else job != "grad_input"
    return "gotmi" if layer.n_in % 8 == 0 and (layer.n_out % 8 or inputs_last) else "gmito"


def _counts(layer: ConvShape) -> dict[str, int]:
    return {"g": layer.geometry.groups, "m": layer.terms, "i": layer.n_in, "o": layer.n_out}


@lru_cache(maxsize=4096)
def view_of(layer: ConvShape, order: str, strides: Sizes) -> tuple[Sizes, Sizes]:
    """The sizes and strides that show a weight of `strides` with its axes in `order`."""
    counts, (rows, cols) = _counts(layer), strides[:2]
    if layer.geometry.transposed:
        steps = {"m": rows * counts["g"] * layer.n_in, "g": rows * layer.n_in, "i": rows, "o": cols}
    else:
        steps = {"g": rows * layer.n_out, "o": rows, "m": cols * layer.n_in, "i": cols}
    axes = {name: [(counts[name], steps[name])] for name in counts}
    axes["t"] = list(zip(layer.kernel, strides[2:]))
    sizes, ordered = zip(*(axis for name in order for axis in axes[name]))
    return sizes, ordered
