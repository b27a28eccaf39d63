"""What the routes and kernels of a convolution need to know of it."""

import math
from typing import NamedTuple

from tnlearn.ops.conv.geometry import Geometry, Sizes
from tnlearn.runtime.gpus import Gpu


class ConvShape(NamedTuple):
    """A call without its tensors. The batch is not here, so a new batch size compiles next to nothing."""

    gpu: Gpu
    geometry: Geometry
    kernel: Sizes
    size: Sizes  # of x
    n_in: int  # in one group
    n_out: int
    terms: int
    channels_last: bool
    itemsize: int  # of the weight
    x_itemsize: int
    fast: bool

    def output_shape(self, batch: int) -> Sizes:
        return batch, self.geometry.groups * self.n_out, *self.geometry.output_size(self.size, self.kernel)

    @property
    def is_depthwise(self) -> bool:
        return self.n_in == 1 and self.n_out <= 4

    @property
    def is_pointwise(self) -> bool:
        return self.geometry.is_pointwise(self.kernel)

    @property
    def is_linear(self) -> bool:
        """Whether the tensors are those of a linear layer, with a row for each pixel."""
        return self.channels_last and self.geometry.is_linear(self.kernel)


def strides(shape: Sizes, channels_last: bool) -> Sizes:
    """Those of a dense (batch, channels, *size) tensor."""
    within = tuple(math.prod(shape[axis + 1 :]) for axis in range(1, len(shape)))
    if channels_last:
        within = (1, *(shape[1] * step for step in within[1:]))
    return math.prod(shape[1:]), *within
