"""A launch that is prepared once and made many times. Most layers wait for the host, not for the GPU."""

from typing import Any

from torch import Tensor

from tnlearn.runtime.kernels import Kernels
from tnlearn.runtime.private_torch import current_device, current_stream
from tnlearn.runtime.private_triton import direct_launch


class Launcher:
    """A kernel with its grid and its numbers. A call gives the tensors, which are its first parameters.

    Triton takes longer to find a compiled kernel than a small layer takes to run. So this remembers it, also
    for the launchers of other row counts.
    """

    def __init__(
        self, kernels: Kernels, kernel: str, grid: tuple[int, ...], *numbers: Any, **options: Any
    ) -> None:
        """`options` are those of `Kernels.launch`."""
        self.kernels, self.kernel, self.grid = kernels, kernel, grid
        self.numbers, self.options = numbers, options
        self._whole_grid = (*grid, 1, 1)[:3]
        self._compiled = kernels.ready(kernel, numbers, options)

    def __call__(self, first: Tensor, *rest: Tensor | None) -> None:
        device, address = first.get_device(), first.data_ptr()
        addresses: list[int | None] = [address]
        traits: list[Any] = [device, first.dtype, address & 15]  # all that Triton compiles anew for
        for tensor in rest:
            if tensor is None:
                addresses.append(None)
                traits.append(None)
            else:
                addresses.append(address := tensor.data_ptr())
                traits += tensor.get_device(), tensor.dtype, address & 15
        ready = self._compiled.get(key := tuple(traits))
        if ready and device == current_device():
            (run, handles, _), (x, y, z) = ready, self._whole_grid
            run(x, y, z, current_stream(device), *handles, *addresses, *self.numbers)
        elif compiled := self.kernels.launch(
            self.kernel, self.grid, first, *rest, *self.numbers, **self.options
        ):
            self._compiled[key] = direct_launch(compiled)
