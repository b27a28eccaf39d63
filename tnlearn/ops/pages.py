"""Fewer page faults for the CPU routes that work in blocks. On Linux they can take longer than the arithmetic."""

import ctypes
import mmap
from functools import cache

from torch import Tensor

_MAPPED = 1 << 25  # bytes; from this size, glibc maps new memory for every tensor
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", None)  # only Linux has it


def prepared(output: Tensor) -> Tensor:
    """`output`, which is dense and not yet written, ready to be filled block by block."""
    if _HUGE_PAGES is None or not output.is_cpu:
        return output
    _keep_temporaries()
    if output.nbytes >= _MAPPED:  # NumPy gives the same advice for its large arrays; the system may decline
        start = output.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(output.nbytes), _HUGE_PAGES)
    return output


@cache
def _keep_temporaries() -> None:
    """glibc keeps free memory up to twice the largest piece under `_MAPPED` that was ever freed. So free one.

    Otherwise each block would return its temporaries to the system, and the next would fault them in again.
    """
    bytes(_MAPPED - (1 << 20))  # never touched
