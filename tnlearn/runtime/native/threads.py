"""Running native code: its memory, and torch's own threads. A second pool would fight torch's, whose idle threads spin."""

import ctypes
import mmap
import os
import threading
from collections.abc import Iterable
from functools import cache
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from tnlearn.errors import InputError

Entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
"""An entry whose one parameter is its job: packed records, in new bytes that it may write to. It releases the GIL."""

KEPT = 1 << 23
"""The bytes of working memory that each thread keeps, since allocating costs as much as a small layer."""

_HUGE = 1 << 22  # bytes


class _Memory:
    def __init__(self, size: int = KEPT) -> None:
        self._bytes = np.empty(size + 64, np.uint8)
        self.address = self._bytes.ctypes.data + 63 & -64


class _Kept(_Memory, threading.local):
    pass


kept = _Kept()


def working_memory(size: int) -> _Memory:
    """At least `size` bytes at an `address`, for one call."""
    return kept if size <= KEPT else _Memory(size)


def addresses(tensors: Iterable[Tensor | None]) -> list[int]:
    """Those of tensors that are not empty, and 0 for each None."""
    return [0 if tensor is None else tensor.data_ptr() or _freed() for tensor in tensors]


def _freed() -> NoReturn:
    raise InputError("the memory of the input, a state or a parameter has been freed")


def use_huge_pages(*tensors: Tensor | None) -> None:
    """Ask Linux for huge pages under large new tensors, as NumPy does. Filling small pages takes a fifth of a call."""
    for tensor in tensors:
        if tensor is not None and tensor.nbytes >= _HUGE and hasattr(mmap, "MADV_HUGEPAGE"):
            start = (tensor.data_ptr() + mmap.PAGESIZE - 1) & -mmap.PAGESIZE
            advise = _c_function("madvise", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
            advise(start, tensor.nbytes - mmap.PAGESIZE, mmap.MADV_HUGEPAGE)


@cache
def _c_function(name: str, *parameters: Any) -> Any:
    """A function of a library that this process has loaded, or None: torch may have been built without OpenMP."""
    function = getattr(ctypes.CDLL(None), name, None)
    if function:
        function.argtypes, function.restype = parameters, None
    return function


def run(entry: Any, job: bytes, threads: int) -> None:
    """Call `entry(job)` on up to `threads` threads at once. Each takes parts of the job until none is left."""
    parallel = threads > 1 and _c_function(
        "GOMP_parallel", Entry, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
    )
    if parallel:
        parallel(entry, job, threads, 0)
    else:
        entry(job)


def _dismiss_threads() -> None:
    """A forked process has none of its parent's threads, but GNU OpenMP would wait for them for ever."""
    if pause := _c_function("omp_pause_resource_all", ctypes.c_int):
        pause(1)  # they start again when they are next needed


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_dismiss_threads)
