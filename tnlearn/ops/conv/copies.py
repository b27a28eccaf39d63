"""Passes over a convolution's output that may change its layout, add the bias, and sum each channel."""

import math
from collections.abc import Sequence

from torch import Tensor

from tnlearn.ops.conv import routes, tuning, windows
from tnlearn.ops.conv.shape import ConvShape
from tnlearn.ops.sums import Parts
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.launcher import Launcher
from tnlearn.runtime.tiles import cdiv


def launcher(basis: Basis, shape: Sequence[int], layouts: tuple[bool, bool], elements: int) -> Launcher:
    """`copy(x, bias, y, parts)`, `elements` to a program. `layouts` says if x and y are channels-last."""
    channels, pixels = shape[1], math.prod(shape[2:])
    tile = tuning.copy(channels, pixels, elements)
    grid = (shape[0] * cdiv(pixels, tile.rows) * cdiv(channels, tile.cols),)
    sides = [windows.whole(channels, pixels, channels_last) for channels_last in layouts]
    return Launcher(basis, "conv_copy", grid, (pixels,), *sides, tile.rows, tile.cols, warps=tile.warps)


class GradBias:
    """The sum of each channel of dy. Given `copy`, the same pass writes dy there, channels-last."""

    def __init__(self, basis: Basis, layer: ConvShape, batch: int) -> None:
        shape, self.is_large = layer.output_shape(batch), routes.is_large(layer, batch)
        channels, pixels, elements = shape[1], math.prod(shape[2:]), 8192
        self.fill = launcher(basis, shape, (layer.channels_last, True), elements)
        chunks = batch * cdiv(pixels, tuning.copy(channels, pixels, elements).rows)
        self.parts = Parts(basis, layer.itemsize, chunks, channels)

    def __call__(self, dy: Tensor, copy: Tensor | None = None) -> Tensor:
        if copy is None and not self.is_large:
            return dy.sum((0, *range(2, dy.dim())), dtype=dy.dtype)
        parts, db = self.parts.empty(dy), dy.new_empty(dy.shape[1])
        self.fill(dy, None, copy, parts)
        self.parts.add(parts, db, None)
        return db
