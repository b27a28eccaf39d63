"""What Triton's interpreter (TRITON_INTERPRET=1) lacks: libdevice, and products of bfloat16 values."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import triton.language as tl

from tnlearn.compiler.reading.parser import ufunc
from tnlearn.runtime.private_triton import interpreted


class _Libdevice:
    """Each function of libdevice, as the NumPy or SciPy function of the same name."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return interpreted(ufunc(name[5:-1] if name.startswith("fast_") else name))


def _dot(a: Any, b: Any, acc: Any, fast: Any) -> Any:
    return tl.dot(a.to(acc.dtype), b.to(acc.dtype), acc, input_precision="ieee", out_dtype=acc.dtype)


def complete(module: ModuleType) -> None:
    """Make the kernels of `module` run in the interpreter."""
    vars(module).update(libdevice=_Libdevice(), dot=_dot)
