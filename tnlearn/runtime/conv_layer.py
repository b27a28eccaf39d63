"""What the routes and kernels of a convolution need to know of it."""

from typing import NamedTuple

from tnlearn.runtime.conv_geometry import Geometry, Sizes
from tnlearn.runtime.gpus import Gpu


class Layer(NamedTuple):
    """A call without its tensors. The batch is not here, so a new batch size compiles next to nothing."""

    gpu: Gpu
    geometry: Geometry
    kernel: Sizes
    size: Sizes  # of x
    n_in: int  # in one group
    n_out: int
    terms: int
    last: bool  # whether the tensors are channels-last
    itemsize: int  # of the weight
    x_itemsize: int
    fast: bool

    @property
    def is_depthwise(self) -> bool:
        return self.n_in == 1 and self.n_out <= 4

    @property
    def is_pointwise(self) -> bool:
        return self.geometry.is_pointwise(self.kernel)

    @property
    def is_linear(self) -> bool:
        """Whether the tensors are those of a linear layer, with a row for each pixel."""
        return self.last and self.geometry.groups == 1 and not self.geometry.transposed and self.is_pointwise
