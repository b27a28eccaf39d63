"""The child process of an offline compile. It imports Triton but not torch, so it starts quickly."""

import contextlib
import io
import os
import pickle
import sys
import tempfile
from dataclasses import dataclass
from typing import Any, NamedTuple

from tnlearn.runtime.loader import load


@dataclass(frozen=True)
class Pointer:
    """All that Triton reads of a tensor when it specialises a kernel."""

    dtype: str
    address: int

    def data_ptr(self) -> int:
        return self.address


class Launch(NamedTuple):
    source: str
    capability: int
    kernel: str
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    warps: int
    stages: int


def options(capability: int, warps: int, stages: int) -> dict[str, Any]:
    """Triton's options for a launch, here and on a real GPU."""
    # Left alone, ptxas may spill to fit one more program on a processor. The tiles for sm_90 avoid that.
    return {
        "num_warps": warps,
        "num_stages": stages,
        "maxnreg": None if capability == 90 else min(255, 2048 // warps),
    }


class _Driver:
    """A GPU that is not there. Its capability doubles as its device number, which keys Triton's caches."""

    capability = 0

    def get_current_device(self) -> int:
        return self.capability

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)


def main() -> None:
    """Read launches from standard input, and write the shared memory, PTX and ptxas log of each."""
    import triton

    driver = _Driver()
    triton.runtime.driver.set_active(driver)
    # Triton's native code may print, so the results get standard output to themselves.
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    results = []
    logs: dict[str, str] = {}  # a kernel that is compiled already prints nothing
    with output, tempfile.TemporaryDirectory() as triton.knobs.cache.dir:
        for launch in pickle.load(sys.stdin.buffer):
            driver.capability = launch.capability
            with contextlib.redirect_stdout(io.StringIO()) as log:
                kernel = getattr(load(launch.source), launch.kernel).warmup(
                    *launch.args, grid=launch.grid, **options(launch.capability, launch.warps, launch.stages)
                )
            results.append(
                (kernel.metadata.shared, kernel.asm["ptx"], logs.setdefault(kernel.hash, log.getvalue()))
            )
        pickle.dump(results, output)
