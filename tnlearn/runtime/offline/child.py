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
from tnlearn.runtime.options import configure
from tnlearn.runtime.private_triton import AbsentGpu, hide_torch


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


def main() -> None:
    """Read launches from standard input, and write the shared memory, PTX and ptxas log of each."""
    hide_torch()
    import triton

    # Triton's native code may print, so the results get standard output to themselves.
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    results, modules = [], {}
    logs: dict[str, str] = {}  # a kernel that is compiled already prints nothing
    with output, tempfile.TemporaryDirectory() as triton.knobs.cache.dir:
        for launch in pickle.load(sys.stdin.buffer):
            AbsentGpu(launch.capability).activate()
            module = modules[launch.source] = load(launch.source)
            function = getattr(module, launch.kernel)
            options = configure(function, launch.capability, launch.warps, launch.stages)
            with contextlib.redirect_stdout(io.StringIO()) as log:
                kernel = function.warmup(*launch.args, grid=launch.grid, **options)
            results.append(
                (kernel.metadata.shared, kernel.asm["ptx"], logs.setdefault(kernel.hash, log.getvalue()))
            )
        pickle.dump(results, output)
