"""The arithmetic of a convolution of any rank: its sizes and its padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

Sizes = tuple[int, ...]


class Geometry(NamedTuple):
    """All of a convolution but its tensors. Each tuple has one number for each spatial axis.

    `extra` lengthens the far end of an axis: it is more padding, or, if `transposed`, the output padding.
    """

    stride: Sizes
    dilation: Sizes
    padding: Sizes
    extra: Sizes
    groups: int = 1
    transposed: bool = False

    def output_size(self, size: Sequence[int], kernel: Sequence[int]) -> Sizes:
        axes = zip(size, kernel, self.stride, self.dilation, self.padding, self.extra)
        if self.transposed:
            return tuple([(n - 1) * s + d * (k - 1) + 1 - 2 * p + e for n, k, s, d, p, e in axes])
        return tuple([(n + 2 * p + e - d * (k - 1) - 1) // s + 1 for n, k, s, d, p, e in axes])

    def channels(self, weight: Sequence[int], terms: int) -> tuple[int, int]:
        """The input and output channels of a layer whose weight has the shape `weight`."""
        if self.transposed:
            return weight[0] // terms, weight[1] * self.groups
        return weight[1] // terms * self.groups, weight[0]

    def output_shape(self, x: Sequence[int], weight: Sequence[int]) -> Sizes:
        return x[0], self.channels(weight, 1)[1], *self.output_size(x[2:], weight[2:])

    def is_pointwise(self, kernel: Sequence[int]) -> bool:
        """Whether each output pixel comes from the input pixel in the same place, and no other."""
        return max(*kernel, *self.stride) == 1 and not any(self.padding + self.extra)

    def is_linear(self, kernel: Sequence[int]) -> bool:
        """Whether it is a linear layer with the same weight, applied to each pixel."""
        return self.groups == 1 and not self.transposed and self.is_pointwise(kernel)

    def with_unit_axis(self) -> Geometry:
        """The same convolution, for tensors that have a new first spatial axis of size 1."""
        stride, dilation, padding, extra, groups, transposed = self
        return Geometry((1, *stride), (1, *dilation), (0, *padding), (0, *extra), groups, transposed)


def same_padding(size: Sequence[int], kernel: Sizes, stride: Sizes, dilation: Sizes) -> tuple[Sizes, Sizes]:
    """The `padding` and `extra` that give ceil(size / stride) outputs. An odd zero goes at the far end."""
    axes = zip(size, kernel, stride, dilation)
    totals = [d * (k - 1) if s == 1 else max(d * (k - 1) - (n - 1) % s, 0) for n, k, s, d in axes]
    return tuple([total // 2 for total in totals]), tuple([total % 2 for total in totals])
