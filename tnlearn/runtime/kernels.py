"""A generated Triton module at run time, and the launch of one of its kernels."""

from functools import cache, cached_property
from types import ModuleType
from typing import Any

import numpy as np
import torch

from tnlearn.runtime.gpus import Gpu, gpu_of, interpreting
from tnlearn.runtime.loader import load
from tnlearn.runtime.offline.child import compiling


class Kernels:
    """A Triton module. Launchers reach the GPU only through `gpu` and `launch`, so they can be recorded."""

    source: str

    @cached_property
    def triton(self) -> ModuleType:
        return _load_triton(self.source)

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
        run, device = getattr(self.triton, kernel)[grid], args[0].device
        if device.type != "cuda":
            with np.errstate(all="ignore"):  # the interpreter computes masked lanes too
                run(*args)
            return None
        with torch.cuda.device(device), compiling(gpu_of(device).capability, warps, stages) as options:
            return run(*args, launch_cooperative_grid=together, **options)


@cache
def _load_triton(source: str) -> ModuleType:
    module = load(source)
    if interpreting():
        from tnlearn.runtime.offline.interpreter import complete

        complete(module)
    return module
