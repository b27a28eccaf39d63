"""The child process of an offline compile. It imports Triton but not torch, so it starts quickly."""

import contextlib
import io
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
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


@contextlib.contextmanager
def compiling(capability: int, warps: int, stages: int) -> Iterator[dict[str, Any]]:
    """Triton's options for a launch, here and on a real GPU."""
    # Left alone, ptxas may spill to fit one more program on a processor. The tiles for sm_90 avoid that.
    registers = None if capability == 90 else min(255, 2048 // warps)
    # With tcgen05 each product in a chain takes tensor memory of its own, and four terms can exhaust it.
    added = capability > 90 and "DISABLE_MMA_V5" not in os.environ
    if added:
        os.environ["DISABLE_MMA_V5"] = "1"
    try:
        yield {"num_warps": warps, "num_stages": stages, "maxnreg": registers}
    finally:
        if added:
            os.environ.pop("DISABLE_MMA_V5", None)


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
            with (
                compiling(launch.capability, launch.warps, launch.stages) as options,
                contextlib.redirect_stdout(io.StringIO()) as log,
            ):
                function = getattr(load(launch.source), launch.kernel)
                kernel = function.warmup(*launch.args, grid=launch.grid, **options)
            results.append(
                (kernel.metadata.shared, kernel.asm["ptx"], logs.setdefault(kernel.hash, log.getvalue()))
            )
        pickle.dump(results, output)
