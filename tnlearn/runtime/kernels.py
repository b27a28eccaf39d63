"""A generated Triton module at run time, and the launch of one of its kernels."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch

from tnlearn.locks import compiled_once
from tnlearn.runtime.ahead import Deferred, as_pointers, this_thread
from tnlearn.runtime.gpus import Gpu, gpu_of, interpreting
from tnlearn.runtime.loader import load
from tnlearn.runtime.options import configure
from tnlearn.runtime.private_triton import DirectLaunch, specialiser, unregister


class Kernels:
    """A Triton module. Launchers reach the GPU only through its methods, so they can be recorded."""

    source: str

    @compiled_once
    def triton(self) -> ModuleType:
        return load(self.source, _finish)

    @compiled_once
    def _ready(self) -> dict[str, tuple[Any, dict[Any, dict[Any, DirectLaunch]]]]:
        return {}

    def ready(
        self, kernel: str, numbers: tuple[Any, ...], options: dict[str, Any]
    ) -> dict[Any, DirectLaunch]:
        """Where `Launcher`s keep a kernel's compiles. Those share it whose numbers are all alike to Triton."""
        if (found := self._ready.get(kernel)) is None:
            if interpreting():
                return {}
            found = self._ready.setdefault(kernel, (specialiser(getattr(self.triton, kernel)), {}))
        specialise, tables = found
        if (table := tables.get(key := (specialise(numbers), *options.items()))) is None:
            this_thread.new_kernels += 1
            table = tables.setdefault(key, {})
        return table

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
        if this_thread.deferred is not None:
            this_thread.deferred.append(
                Deferred(self, kernel, grid, as_pointers(args), warps, stages, together)
            )
            return None
        function, first = getattr(self.triton, kernel), args[0]
        if interpreting():
            with np.errstate(all="ignore"):  # the interpreter computes masked lanes too
                function[grid](*args)
            return None
        options = configure(function, gpu_of(first.device).capability, warps, stages)
        with torch.cuda.device(first.get_device()):
            return function[grid](*args, launch_cooperative_grid=together, **options)

    def prepare(self, launch: Deferred, device: torch.device) -> Callable[[], None]:
        """A function that any thread may call, to compile the kernel of a `launch` on `device`."""
        function = getattr(self.triton, launch.kernel)
        options = configure(function, gpu_of(device).capability, launch.warps, launch.stages)

        def warm_up() -> None:
            with torch.cuda.device(-1 if device.index is None else device.index):
                function.warmup(
                    *launch.args, grid=launch.grid, launch_cooperative_grid=launch.together, **options
                )

        return warm_up


def _finish(module: ModuleType) -> None:
    unregister(module)
    if interpreting():
        from tnlearn.runtime.offline.interpreter import complete

        complete(module)
