"""What tiles and routes need to know about a GPU, present or not."""

import importlib.util
import subprocess
import warnings
from functools import cache
from typing import Any, NamedTuple

import torch

from tnlearn.errors import BackendError
from tnlearn.runtime.private_triton import start_driver


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90
    shared: int  # bytes of shared memory that one program may use
    processors: int


GPUS = {
    "sm_80": Gpu(80, 163 * 1024, 108),
    "sm_86": Gpu(86, 99 * 1024, 82),
    "sm_89": Gpu(89, 99 * 1024, 128),
    "sm_90": Gpu(90, 227 * 1024, 132),
    "sm_100": Gpu(100, 227 * 1024, 148),
    "sm_120": Gpu(120, 99 * 1024, 170),
}
_CARDS = {
    "a100": "sm_80",
    "a10": "sm_86",
    "rtx3090": "sm_86",
    "l4": "sm_89",
    "l40s": "sm_89",
    "rtx4090": "sm_89",
    "h100": "sm_90",
    "h200": "sm_90",
    "b200": "sm_100",
    "rtx5090": "sm_120",
}

# So few processors that small inputs, which are all that the interpreter can take, run every loop.
_INTERPRETED = Gpu(90, 227 * 1024, 1)


def named(name: str) -> Gpu:
    """The GPU called `name`: an architecture such as "sm_90", or a card such as "H100"."""
    key = name.lower().replace(" ", "")
    if _CARDS.get(key, key) not in GPUS:
        raise BackendError(f"unknown GPU {name!r}; choose from {', '.join([*GPUS, *map(str.upper, _CARDS)])}")
    return GPUS[_CARDS.get(key, key)]


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return _INTERPRETED
    card: Any = torch.cuda.get_device_properties(device)
    return Gpu(card.major * 10 + card.minor, card.shared_memory_per_block_optin, card.multi_processor_count)


def interpreting() -> bool:
    from triton import knobs

    return bool(knobs.runtime.interpret)


@cache
def triton_obstacle(device: torch.device) -> str:
    """Why Triton kernels cannot run on `device`, or "" if they can."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cuda":
        if torch.version.hip is not None or gpu_of(device).capability < 80:
            return "the kernels need an NVIDIA GPU of compute capability 8.0 or later"
        return "" if interpreting() else _build_obstacle()
    if device.type == "cpu" and interpreting():
        return ""
    return f"the tensors are on {device.type}; use CUDA, or set TRITON_INTERPRET=1 for CPU tensors"


@cache
def _build_obstacle() -> str:
    """Why Triton cannot build its launcher, or "". The user can mend this, so it is also said, once."""
    try:
        start_driver()
    except (RuntimeError, OSError, AssertionError, subprocess.CalledProcessError) as error:
        need = "a C compiler (such as gcc), Python's headers (such as python3-dev) and libcuda"
        obstacle = f"Triton could not build its launcher, which needs {need}: {error}"
        warnings.warn(f"tnlearn takes the slower torch route on this GPU. {obstacle}", stacklevel=2)
        return obstacle
    return ""
