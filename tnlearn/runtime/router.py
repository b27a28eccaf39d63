"""Which route a call takes, and at what precision."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tnlearn.compiler.backends.triton import GROUP
from tnlearn.errors import BackendError
from tnlearn.runtime.gpus import triton_obstacle
from tnlearn.runtime.tiles import Shape

ROUTES = ("auto", "fused", "expand", "torch")
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class _Forced(threading.local):  # not a ContextVar, which torch.compile cannot trace
    def __init__(self) -> None:
        self.route = ""


_forced = _Forced()
# os.environ raises and catches for a name that is not set, which costs a small layer 4% of its time.
_ENVIRONMENT, _VARIABLE = vars(os.environ)["_data"], os.environ.encodekey("TNLEARN_BACKEND")


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Force a route for this thread: "fused", "expand" or "torch"; "auto" lets each call choose.

    A backward pass follows its forward pass. A forced route raises if it cannot run.

    >>> with backend("torch"):
    ...     forced_route()
    'torch'
    """
    before, _forced.route = _forced.route, _known(name, "backend")
    try:
        yield
    finally:
        _forced.route = before


def forced_route() -> str:
    if _VARIABLE in _ENVIRONMENT and not _forced.route:
        return _known(os.environ["TNLEARN_BACKEND"] or "auto", "TNLEARN_BACKEND")
    return _forced.route or "auto"


def _known(name: str, what: str) -> str:
    route = str(name).strip().lower()
    if route not in ROUTES:
        raise ValueError(f"unknown {what} {name!r}; choose from {', '.join(ROUTES)}")
    return route


def resolve(route: str, device: torch.device, missing: list[str]) -> str:
    """The forced route, once it is known to run; "torch" where nothing else can; or else "auto".

    `missing` lists the functions of the basis that Triton lacks.
    """
    if route == "torch" or (route == "auto" and device.type != "cuda"):
        return "torch"
    obstacle = f"Triton has no {', '.join(missing)}" if missing else triton_obstacle(device)
    if obstacle and route != "auto":
        raise BackendError(f"the {route!r} route cannot run: {obstacle}")
    return "torch" if obstacle else route


def is_fast(dtype: torch.dtype, conv: bool = False) -> bool:
    """Whether products of `dtype` are of reduced precision. torch allows TF32 by default only in convolutions."""
    if dtype == torch.float32:
        backends: Any = torch.backends
        return (backends.cudnn.conv if conv else backends.cuda.matmul).fp32_precision == "tf32"
    return dtype != torch.float64


def linear_route(shape: Shape, rows: int) -> str:
    """The faster Triton route for a linear layer. Fusing saves memory traffic; cuBLAS multiplies faster."""
    # Measured on an H100 with bench/tune_linear.py. A fused program walks all of a row's terms alone,
    # so long rows need many programs; and each block of outputs computes the terms again.
    widest, longest = {2: (256, 3072), 4: (128, 768), 8: (64, 768)}[shape.itemsize]
    if shape.terms > GROUP:
        widest //= 4
    too_few_programs = shape.terms * shape.n_in > longest and rows < 4096
    too_slow_to_compile = shape.terms > (32 if shape.fast else 16)
    return "expand" if shape.n_out > widest or too_few_programs or too_slow_to_compile else "fused"


def products_route(shape: Shape, rows: int, uses: int) -> str:
    """The same for a layer with products of projections, whose expand route makes three products for each use."""
    if uses > 2 * GROUP:  # the projections would not fit in registers
        return "expand"
    products, most = rows * shape.n_in * shape.n_out * uses, 1 << (32 if shape.itemsize == 2 else 30)
    host_bound = products <= most and shape.n_in * uses <= 3072
    return "fused" if host_bound else linear_route(shape._replace(terms=uses), rows)
