"""Triton's real compiler and launcher over libcuda.c, for CPU tensors. Call `install` before importing tnlearn."""

import ctypes
import os
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from triton.backends.nvidia import driver as nvidia

STREAM = 77
_ON_LAUNCH = ctypes.CFUNCTYPE(
    None,
    ctypes.c_size_t,
    ctypes.POINTER(ctypes.c_uint),
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.POINTER(ctypes.c_void_p),
)
_SCRATCH = 2  # Triton ends each kernel's parameters with pointers of its own, which are null when unused


class Launch(NamedTuple):
    """What reached the driver."""

    kernel: str
    code: str  # the hash of the compiled kernel
    sizes: list  # the grid, the threads and the shared memory
    stream: int
    together: bool
    pointers: list
    numbers: list


launches = []
_kernels = {}


def _on_load(module, function, name, files, code):
    ptx = Path(files[f"{name}.ptx"]).read_text()
    declared = re.findall(r"\.param \.\w(\d+)( \.ptr)?", re.search(r"\.entry[^)]*", ptx)[0])
    _kernels[function] = name, code, declared[:-_SCRATCH]


@_ON_LAUNCH
def _on_launch(function, sizes, stream, together, parameters):
    name, code, declared = _kernels[function]
    pointers, numbers = [], []
    for position, (bits, is_pointer) in enumerate(declared):
        data = ctypes.string_at(parameters[position], max(int(bits) // 8, 1))
        (pointers if is_pointer else numbers).append(int.from_bytes(data, "little"))
    launches.append(Launch(name, code, sizes[:5], stream, bool(together), pointers, numbers))


def install(folder, compiler):
    """Build the library in `folder`, and make torch and Triton see an H100 behind it."""
    library = Path(folder, "libcuda.so.1")
    options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", f"-I{nvidia.include_dirs[0]}"]
    subprocess.run([compiler, Path(__file__).with_name("libcuda.c"), *options, "-o", library], check=True)
    on_launch = ctypes.c_void_p.in_dll(ctypes.CDLL(library), "on_launch")
    on_launch.value = ctypes.cast(_on_launch, ctypes.c_void_p).value
    os.environ.update(TRITON_LIBCUDA_PATH=str(folder), TRITON_CACHE_DIR=str(folder))
    triton.knobs.runtime.kernel_load_end_hook.add(_on_load)
    nvidia.CudaDriver.is_active = staticmethod(lambda: True)
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_capability = lambda _: (9, 0)
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(
        major=9, minor=0, shared_memory_per_block_optin=227 * 1024, multi_processor_count=132
    )
    torch._C._cuda_getDevice = lambda: -1  # what a CPU tensor gives as its device's number
    torch._C._cuda_getCurrentRawStream = lambda _: STREAM
