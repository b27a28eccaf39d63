"""A convolution as shifts along one line of points, which is how the native kernel sees every rank and stride.

The pixels of x and of y both lie on one grid, image after image. Each axis of the grid is long enough that a tap
which leaves the image lands on a point without a pixel. So a tap is one number: how far it reaches along the line.

With a stride, one side has more pixels than the other: x, or in a transposed layer y. That side is dealt into
phases, such as the even and the odd columns, which each lie on the grid. Every tap belongs to one phase.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from tnlearn.ops.conv.geometry import Sizes
from tnlearn.ops.conv.shape import ConvShape, strides
from tnlearn.runtime.native.records import Phase
from tnlearn.runtime.tiles import cdiv


class Side(NamedTuple):
    """x or y, with three spatial axes. `steps` are the strides of the tensor, and `stride` that of its phases."""

    size: Sizes
    steps: Sizes
    stride: Sizes
    tap_phases: np.ndarray

    def phases(self) -> Iterator[Phase]:
        steps = [step * stride for step, stride in zip(self.steps[2:], self.stride)]
        for first in product(*map(range, self.stride)):
            start = sum(i * step for i, step in zip(first, self.steps[2:]))
            size = [cdiv(n - i, stride) for n, i, stride in zip(self.size, first, self.stride)]
            yield Phase._make([start, *size, *self.steps[:2], *steps, 0, 0])


class Grid(NamedTuple):
    """`size` is that of one image. `shifts` says for each tap how far its point of x lies after its point of y."""

    batch: int
    size: Sizes
    shifts: np.ndarray
    x: Side
    y: Side

    @property
    def points(self) -> int:
        return self.batch * math.prod(self.size)


def grid_of(layer: ConvShape, batch: int) -> Grid:
    geometry, channels = layer.geometry, layer.geometry.groups * layer.n_in
    x, y = (1, channels, *layer.size), layer.output_shape(1)
    if layer.is_pointwise:  # one long axis is quicker to copy
        x, y = ((*shape[:2], *[1] * (len(shape) - 3), math.prod(shape[2:])) for shape in (x, y))
    kernel, stride, dilation = map(_three_axes, (layer.kernel, geometry.stride, geometry.dilation))
    padding = _three_axes(geometry.padding, 0)
    taps = np.indices(kernel).reshape(3, -1).T
    reaches, phases = np.divmod(taps * dilation - padding, stride)

    def side(shape: Sizes, stride: Sizes, tap_phases: np.ndarray) -> Side:
        size = _three_axes(shape[2:])
        return Side(size, strides((*shape[:2], *size), layer.channels_last), stride, tap_phases)

    fine = side(y if geometry.transposed else x, stride, phases @ (stride[1] * stride[2], stride[2], 1))
    coarse = side(x if geometry.transposed else y, (1, 1, 1), np.zeros(len(taps), int))
    axes = zip(fine.size, coarse.size, stride, reaches.min(0, initial=0), reaches.max(0, initial=0))
    size = tuple(int(max(cdiv(many, s) - before, few + after)) for many, few, s, before, after in axes)
    shifts = reaches @ (size[1] * size[2], size[2], 1)
    if geometry.transposed:
        return Grid(batch, size, -shifts, coarse, fine)
    return Grid(batch, size, shifts, fine, coarse)


def _three_axes(values: Sizes, missing: int = 1) -> Sizes:
    return (missing,) * (3 - len(values)) + tuple(values)
