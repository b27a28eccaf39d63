"""Native code on torch's own threads. A second pool would fight torch's, whose idle threads spin."""

import ctypes
import os
from functools import cache
from typing import Any

Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
"""An entry of a library whose one parameter is the address of its job. A call releases the GIL."""


@cache
def _openmp(name: str, *parameters: Any) -> Any:
    """A function of the OpenMP library that torch loaded, or None if torch was built without one."""
    function = getattr(ctypes.CDLL(None), name, None)
    if function:
        function.argtypes, function.restype = parameters, None
    return function


def run(entry: Any, job: int, threads: int) -> None:
    """Call `entry(job)` on up to `threads` threads at once. Each takes parts of the job until none is left."""
    parallel = threads > 1 and _openmp("GOMP_parallel", Entry, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    if parallel:
        parallel(entry, job, threads, 0)
    else:
        entry(job)


def _dismiss_threads() -> None:
    """A forked process has none of its parent's threads, but GNU OpenMP would wait for them for ever."""
    if pause := _openmp("omp_pause_resource_all", ctypes.c_int):
        pause(1)  # they start again when they are next needed


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_dismiss_threads)
