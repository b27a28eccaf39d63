"""Compiles the kernels of a first call side by side, where Triton would compile each just before it runs.

A dry run of the passes lists their launches. Each is then compiled in a thread, since Triton's compiler spends
most of its time outside Python. Triton's own `AsyncCompileMode` is not used: before 3.9 it keeps a compile that
failed, so one Ctrl-C would spoil that kernel for the rest of the process.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch

from tnlearn.runtime.offline.child import Pointer


class Deferred(NamedTuple):
    """The arguments of a `Kernels.launch` that a dry run left out. Each tensor has become a `Pointer`."""

    kernels: Any
    kernel: str
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    warps: int
    stages: int
    together: bool


class _Thread(threading.local):
    def __init__(self) -> None:
        self.new_kernels = 0  # if this grows while a plan is made, the plan has something to compile
        self.deferred: list[Deferred] | None = None


this_thread = _Thread()


def as_pointers(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """`args` with only the type and alignment of each tensor."""
    return tuple(Pointer(str(a.dtype), a.data_ptr() & 15) if isinstance(a, torch.Tensor) else a for a in args)


@contextmanager
def dry_run() -> Iterator[list[Deferred]]:
    """List this thread's launches of kernels that no `Launcher` has ready, in place of running them."""
    deferred: list[Deferred] = []
    this_thread.deferred = deferred
    try:
        with torch.no_grad():
            yield deferred
    finally:
        this_thread.deferred = None


def compile_ahead(device: torch.device, passes: Callable[[], Any]) -> None:
    """Compile what `passes` would launch. Its results are meaningless, and it must change no tensor that it is given."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return  # the graph would repeat the dry run's torch operations
    with dry_run() as deferred:
        passes()
    # A compile that fails or cannot start is left to the real launch, which tries again and raises.
    jobs = [launch.kernels.prepare(launch, device) for launch in dict.fromkeys(deferred)]
    with (
        warnings.catch_warnings(),  # Triton 3.6 changes the filters, and threads restore them out of order
        ThreadPoolExecutor(thread_name_prefix="tnlearn-compile") as pool,
        suppress(RuntimeError),  # a pool takes no job once the main thread has ended
    ):
        for job in jobs:
            pool.submit(job)
