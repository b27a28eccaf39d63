"""A launch that is prepared once and made many times. Most layers wait for the host, not for the GPU."""

from typing import Any

import torch
from torch import Tensor

from tnlearn.runtime.kernels import Kernels


class Launcher:
    """A kernel with its grid and its numbers. A call gives the tensors, which are its first parameters.

    Triton takes longer to find a compiled kernel than a small layer takes to run. So this remembers it,
    and calls it as Inductor does.
    """

    def __init__(
        self, kernels: Kernels, kernel: str, grid: tuple[int, ...], *numbers: Any, **options: Any
    ) -> None:
        """`options` are those of `Kernels.launch`."""
        self.kernels, self.kernel, self.grid = kernels, kernel, grid
        self.numbers, self.options = numbers, options
        self._compiled: dict[tuple[Any, ...], Any] = {}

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
        if ready and device == torch._C._cuda_getDevice():
            run, (x, y, z), handles = ready
            run(x, y, z, torch._C._cuda_getCurrentRawStream(device), *handles, *addresses, *self.numbers)
        elif compiled := self.kernels.launch(
            self.kernel, self.grid, first, *rest, *self.numbers, **self.options
        ):
            handles = (compiled.function, compiled.packed_metadata, None, None, None)
            self._compiled[key] = compiled.run, (*self.grid, 1, 1)[:3], handles
