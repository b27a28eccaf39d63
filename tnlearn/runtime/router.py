"""Which route a call takes, and at what precision."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tnlearn.compiler.backends import BACKENDS
from tnlearn.compiler.ir import Node
from tnlearn.compiler.lower import missing
from tnlearn.errors import BackendError
from tnlearn.runtime.gpus import triton_obstacle
from tnlearn.runtime.native.tuning import obstacle as native_obstacle

ROUTES = ("auto", *(route for row in BACKENDS.values() for route in row.routes))
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class _Forced(threading.local):  # not a ContextVar, which torch.compile cannot trace
    def __init__(self) -> None:
        self.route = ""


_forced = _Forced()

_BACKEND_KEY = "TNLEARN_BACKEND" if os.name == "nt" else b"TNLEARN_BACKEND"  # as os.environ stores it


@contextmanager
def backend(name: str) -> Iterator[None]:
    """A `with` block in which every layer that this thread calls takes one route.

    A backward pass takes the route of its forward pass. A call raises `BackendError` if the route cannot run.

    Args:
        name: "fused" (Triton kernels that never store the terms), "expand" (a Triton kernel stores the terms, and
            torch multiplies), "native" (machine code for a CPU), "torch", or "auto" to let each call choose.

    >>> from tnlearn import TNLinear
    >>> with backend("torch"):
    ...     TNLinear(4, 2, "x + sin(x)").route(torch.randn(8, 4))
    'torch'
    """
    before, _forced.route = _forced.route, _known(name, "backend")
    try:
        yield
    finally:
        _forced.route = before


def forced_route() -> str:
    """The route that this thread or the environment asks for, or "auto"."""
    if _forced.route:
        return _forced.route
    # os.environ raises and catches two errors to say that a variable is not set, which is a fifteenth of a small
    # call. So we look in the dict behind it first, unless a program has put a plain dict in its place. But not
    # under torch.compile, which would then compile again whenever any variable is added.
    stored = None if torch.compiler.is_compiling() else getattr(os.environ, "_data", None)
    if stored is not None and _BACKEND_KEY not in stored:
        return "auto"
    name = os.environ.get("TNLEARN_BACKEND")
    return _known(name, "TNLEARN_BACKEND") if name else "auto"


def without_compiling(device: torch.device) -> str:
    """The route to force for a job that is too small to wait for native code."""
    forced = forced_route()
    return "torch" if forced == "auto" and device.type == "cpu" else forced


def allows_torch(forced: str) -> bool:
    """Whether a call may run as plain torch where that is fastest, as a layer with the term `x` alone does."""
    return forced in ("auto", "torch")


def _known(name: str, what: str) -> str:
    route = str(name).strip().lower()
    if route not in ROUTES:
        raise ValueError(f"unknown {what} {name!r}; choose from {', '.join(ROUTES)}")
    return route


def choose(
    forced: str, device: torch.device, terms: tuple[Node, ...], **best: Callable[[], str | None]
) -> str:
    """The route of a call, for every kind of layer: the `forced` one, or for "auto" the first that can run.

    `best` has a function for each backend in which the layer has routes of its own, besides torch. It gives
    the fastest of them for this call, or None if "auto" should not take that backend.

    Raises:
        BackendError: if the forced route cannot run.
    """
    for name, fastest in best.items():
        if forced in BACKENDS[name].routes:
            if obstacle := _obstacle(name, device, terms):
                raise BackendError(f"the {forced!r} route cannot run: {obstacle}")
            return forced
        suits = forced == "auto" and device.type in BACKENDS[name].devices
        if suits and not _obstacle(name, device, terms) and (route := fastest()):
            return route
    return "torch"


def _obstacle(name: str, device: torch.device, terms: tuple[Node, ...]) -> str:
    """Why a backend cannot run these terms on `device`, or "" if it can."""
    if lacking := missing(terms, name):
        return f"{name.title()} has no {', '.join(lacking)}"
    return (triton_obstacle if name == "triton" else native_obstacle)(device)


def is_fast(dtype: torch.dtype, conv: bool = False) -> bool:
    """Whether products of `dtype` are of reduced precision. torch allows TF32 by default only in convolutions."""
    if dtype == torch.float32:
        backends: Any = torch.backends
        return (backends.cudnn.conv if conv else backends.cuda.matmul).fp32_precision == "tf32"
    return dtype != torch.float64
