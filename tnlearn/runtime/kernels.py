"""A generated Triton module at run time, and the launch of one of its kernels."""

from types import ModuleType
from typing import Any

import numpy as np
import torch

from tnlearn.locks import compiled_once
from tnlearn.runtime.gpus import Gpu, gpu_of, interpreting
from tnlearn.runtime.loader import load
from tnlearn.runtime.options import configure
from tnlearn.runtime.private_triton import unregister


class Kernels:
    """A Triton module. Launchers reach the GPU only through `gpu` and `launch`, so they can be recorded."""

    source: str

    @compiled_once
    def triton(self) -> ModuleType:
        return load(self.source, _prepare)

    def gpu(self, device: torch.device) -> Gpu:
        return gpu_of(device)

    def launch(
        self,
        kernel: str,
        grid: tuple[int, ...],
        *args: Any,
        warps: int = 4,
        stages: int = 1,
        together: bool = False,
    ) -> Any:
        """Run `kernel` on the device of its first argument. `args` are all of its parameters, in order.

        `together` makes all programs resident at once, as a barrier across them needs.
        On a GPU this returns the compiled kernel, for a `Launcher`.
        """
        if 0 in grid:
            return None
        function, first = getattr(self.triton, kernel), args[0]
        if interpreting():
            with np.errstate(all="ignore"):  # the interpreter computes masked lanes too
                function[grid](*args)
            return None
        options = configure(function, gpu_of(first.device).capability, warps, stages)
        with torch.cuda.device(first.get_device()):
            return function[grid](*args, launch_cooperative_grid=together, **options)


def _prepare(module: ModuleType) -> None:
    unregister(module)
    if interpreting():
        from tnlearn.runtime.offline.interpreter import complete

        complete(module)
