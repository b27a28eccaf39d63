"""How the convolution kernels index: one formula for the windows on x and y, and the strides of the weight."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tnlearn.ops.conv.geometry import Geometry, Sizes


class Axis(NamedTuple):
    """Along one axis, tap t of grid pixel i lies at (i * stride + t * dilation - padding) / divisor.

    Where that is no whole number, there is no such pixel. The tap adds t * step to the weight's index.
    """

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    divisor: int = 1
    step: int = 1


class Window(NamedTuple):
    """What each grid pixel sees of a dense tensor. The fields of `Axis` come first, with a number for each axis."""

    kernel: Sizes
    stride: Sizes
    dilation: Sizes
    padding: Sizes
    divisor: Sizes
    step: Sizes
    rank: int
    taps: int
    groups: int
    channels: int  # in one group
    columns: int  # taps * channels
    direct: bool  # whether the grid is the tensor's own pixels
    channels_last: bool
    flat: bool  # whether its elements are read one by one, and not as vectors
    huge: bool  # whether offsets within an image need 64 bits


class Weights(NamedTuple):
    """The kernel's size, the strides of a dense weight, and the count of its elements."""

    kernel: Sizes
    group: int
    term: int
    input: int
    output: int
    axes: Sizes
    tap: int  # of the flattened kernel
    size: int


class Strip(NamedTuple):
    """The rows of x and y that one thread of a depthwise kernel holds, along the first spatial axis."""

    x_rows: int
    y_rows: int
    along: int  # the kernel's taps along the strip
    across: int  # and the rest, for each of those
    picks: tuple[Sizes, ...]  # for each row that is read, the factor that takes it to each sum, or -1


class Walk(NamedTuple):
    """A grid, and the axes of its windows on the wide side and on the narrow side; None is the grid itself.

    The narrow side is the one that the stride has thinned: y, or x if the convolution is transposed.
    """

    grid: Sizes
    wide: tuple[Axis, ...] | None
    narrow: tuple[Axis, ...] | None
    origin: int | None = None  # in strips, the tap that joins the first rows of the two sides


def gather(geometry: Geometry, kernel: Sizes, narrow: Sizes) -> Walk:
    """Walk the narrow side. Each of its pixels sees a whole kernel's worth of the wide side."""
    axes = tuple(map(Axis, kernel, geometry.stride, geometry.dilation, geometry.padding))
    return Walk(narrow, None if geometry.is_pointwise(kernel) else axes, None)


def spread(geometry: Geometry, kernel: Sizes, wide: Sizes, cells: Sequence[bool]) -> Walk:
    """Walk the wide side, so that each of its pixels is met once.

    With a stride, only one tap in `stride` reaches a given pixel. So as not to multiply by the others, along
    an axis with `cells` a grid pixel is `stride` neighbours, which all see the same pixels of the narrow side.
    """
    if geometry.is_pointwise(kernel):
        return Walk(wide, None, None)
    steps = []
    for n, k, s, d, p, in_cells in zip(
        wide, kernel, geometry.stride, geometry.dilation, geometry.padding, cells
    ):
        if in_cells:
            cell, seen = Axis(s, s, 1, p % s), Axis(-(-k // s), 1, -1, -(p // s), step=s)
            steps.append((-(-(n + p % s) // s), cell, seen))
        else:
            steps.append((n, Axis(), Axis(k, 1, -d, -p, divisor=s)))
    grid, own, narrow = zip(*steps)
    return Walk(grid, None if set(own) == {Axis()} else own, narrow)


def in_strips(walk: Walk, geometry: Geometry, kernel: Sizes, rows: int, on_wide: bool) -> Walk:
    """`walk`, from `gather` or from `spread` without cells, taking `rows` of the narrow side at a time."""
    n, k, s, p = walk.grid[0], kernel[0], geometry.stride[0], geometry.padding[0]
    if on_wide:
        before = (k - 1) // s
        count, origin = -(-(n + p % s) // (rows * s)), before * s
        wide, narrow = Axis(rows * s, rows * s, 1, p % s), Axis(rows + before, rows, 1, before - p // s)
    else:
        count, origin = -(-n // rows), 0
        wide, narrow = Axis((rows - 1) * s + k, rows * s, 1, p), Axis(rows, rows)
    own = (Axis(),) * len(kernel)
    return Walk(
        (count, *walk.grid[1:]), (wide, *(walk.wide or own)[1:]), (narrow, *(walk.narrow or own)[1:]), origin
    )


def strip(walk: Walk, geometry: Geometry, kernel: Sizes, job: str, taps: int) -> Strip:
    """The strip of a depthwise kernel. That for the weight's gradient sums `taps` of the taps across it."""
    along, joins = 1, [[0]]  # joins[x row][y row] is the tap between them
    if walk.origin is not None and walk.wide and walk.narrow:
        along, wide, narrow = kernel[0], range(walk.wide[0].kernel), range(walk.narrow[0].kernel)
        joins = [[walk.origin + i - j * geometry.stride[0] for j in narrow] for i in wide]
        joins = [[tap if 0 <= tap < along else -1 for tap in row] for row in joins]
        joins = [list(row) for row in zip(*joins)] if geometry.transposed else joins
    picks = list(zip(*joins)) if job == "grad_input" else list(map(tuple, joins))
    if job == "grad_weight":
        sums = [divmod(n, taps) for n in range(along * taps)]
        picks = [tuple(row.index(tap) * taps + n if tap in row else -1 for tap, n in sums) for row in joins]
    return Strip(len(joins), len(joins[0]), along, math.prod(kernel) // along, tuple(picks))


HUGE = 1 << 30
"""The elements from which offsets take 64 bits: half of what 32 can count, since masked lanes reach past the ends."""


def window(
    axes: tuple[Axis, ...] | None, rank: int, groups: int, channels: int, channels_last: bool, elements: int
) -> Window:
    """`elements` is the most that the kernel reaches from one 64-bit pointer: an image, or the weight."""
    kernel, stride, dilation, padding, divisor, step = zip(*(axes or [Axis()] * rank))
    taps, huge = math.prod(kernel), elements >= HUGE
    counts = (rank, taps, groups, channels, taps * channels)
    flat = channels % 2 == 1 and channels < 16 if channels_last else axes is not None
    return Window(
        kernel, stride, dilation, padding, divisor, step, *counts, axes is None, channels_last, flat, huge
    )


def whole(channels: int, pixels: int, channels_last: bool) -> Window:
    """The window in which each pixel sees all of its own channels."""
    return window(None, 1, 1, channels, channels_last, channels * pixels)


def weights(order: str, sizes: dict[str, int], kernel: Sizes) -> Weights:
    """A dense weight whose axes lie in `order`: (g)roup, ter(m), (i)nput, (o)utput and (t)ap."""
    sizes = {**sizes, "t": math.prod(kernel)}
    strides = {name: math.prod(sizes[inner] for inner in order[at + 1 :]) for at, name in enumerate(order)}
    axes = tuple(strides["t"] * math.prod(kernel[at + 1 :]) for at in range(len(kernel)))
    group, term, input, output, tap = (strides[name] for name in "gmiot")
    return Weights(kernel, group, term, input, output, axes, tap, math.prod(sizes.values()))
