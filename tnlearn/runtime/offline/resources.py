"""What kernels would use on a GPU that need not be present: record their launches, then compile those."""

import os
import pickle
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tnlearn.errors import BackendError
from tnlearn.runtime.ahead import as_pointers
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.gpus import Gpu
from tnlearn.runtime.kernels import Kernels
from tnlearn.runtime.offline.child import Launch


@dataclass(frozen=True)
class Resources:
    """One compiled kernel. `spills` and `shared` are in bytes, and `registers` are for each thread."""

    kernel: str
    registers: int
    spills: int
    shared: int
    tensor_cores: str  # "mma", "wgmma" or ""
    serialised: bool  # whether ptxas had to run each wgmma alone
    ptx: str = field(repr=False)


class Recorder(Basis):
    """Stands in for `kernels` on `gpu`. Plan passes with it, and run them on meta tensors, to list its `launches`."""

    def __init__(self, kernels: Kernels, gpu: Gpu) -> None:
        vars(self).update(vars(kernels), source=kernels.source)
        self.target = gpu
        self.launches: list[Launch] = []

    def ready(self, kernel: str, numbers: tuple[Any, ...], options: dict[str, Any]) -> dict[Any, Any]:
        return {}

    def gpu(self, device: torch.device) -> Gpu:
        return self.target

    def launch(
        self,
        kernel: str,
        grid: tuple[int, ...],
        *args: Any,
        warps: int = 4,
        stages: int = 1,
        together: bool = False,
    ) -> None:
        plain = as_pointers(args)
        self.launches.append(Launch(self.source, self.target.capability, kernel, grid, plain, warps, stages))


def compile_launches(launches: Sequence[Launch]) -> list[Resources]:
    """Compile each launch with Triton and ptxas.

    A child process does it, since it needs a stand-in for Triton's driver and must not be interpreting.
    """
    settings = {"TRITON_INTERPRET": "0", "TRITON_ALWAYS_COMPILE": "1", "TRITON_DUMP_PTXAS_LOG": "1"}
    child = subprocess.run(
        [sys.executable, "-c", "from tnlearn.runtime.offline.child import main; main()"],
        input=pickle.dumps(list(launches)),
        capture_output=True,
        env={**os.environ, **settings, "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if child.returncode:
        raise BackendError(f"the kernels did not compile:\n{child.stderr.decode(errors='replace')[-3000:]}")
    return [_read(launch.kernel, *result) for launch, result in zip(launches, pickle.loads(child.stdout))]


def _read(kernel: str, shared: int, ptx: str, log: str) -> Resources:
    instruction = re.search(r"\b(wgmma|mma(?=\.sync))", ptx)
    return Resources(
        kernel,
        registers=int(re.findall(r"Used (\d+) registers", log)[0]),
        spills=sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        shared=shared,
        tensor_cores=instruction[0] if instruction else "",
        serialised=bool(re.search(r"C751[0-5]|are serialized", log)),
        ptx=ptx,
    )
