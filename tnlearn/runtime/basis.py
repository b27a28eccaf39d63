"""A basis at run time: its two generated modules, and the launch of a kernel."""

from functools import cache, cached_property
from types import ModuleType
from typing import Any

import numpy as np
import torch

from tnlearn.compiler.canonical import read_terms
from tnlearn.compiler.emit import triton_source
from tnlearn.compiler.emit_torch import torch_source
from tnlearn.compiler.ir import Node, X
from tnlearn.compiler.lower import missing_in_triton
from tnlearn.compiler.printer import show_term
from tnlearn.runtime.dispatch import interpreting
from tnlearn.runtime.gpus import Gpu, gpu_of
from tnlearn.runtime.loader import load
from tnlearn.runtime.offline import compiling


class Kernels:
    """A Triton module. Launchers reach the GPU only through `gpu` and `launch`, so they can be recorded."""

    source: str

    @cached_property
    def triton(self) -> ModuleType:
        return _load_triton(self.source)

    def gpu(self, device: torch.device) -> Gpu:
        return gpu_of(device)

    def launch(
        self,
        kernel: str,
        grid: tuple[int, ...],
        *args: Any,
        warps: int = 4,
        stages: int = 1,
        together: bool = False,
    ) -> Any:
        """Run `kernel` on the device of its first argument. `args` are all of its parameters, in order.

        `together` makes all programs resident at once, as a barrier across them needs.
        On a GPU this returns the compiled kernel, for a `Launcher`.
        """
        if 0 in grid:
            return None
        run, device = getattr(self.triton, kernel)[grid], args[0].device
        if device.type != "cuda":
            with np.errstate(all="ignore"):  # the interpreter computes masked lanes too
                run(*args)
            return None
        with torch.cuda.device(device), compiling(gpu_of(device).capability, warps, stages) as options:
            return run(*args, launch_cooperative_grid=together, **options)


class Basis(Kernels):
    """The functions f_k, with their kernels. `torch` is the generated torch module."""

    def __init__(self, nodes: tuple[Node, ...]) -> None:
        self.nodes, self.size = nodes, len(nodes)
        self.expression = " + ".join(map(show_term, nodes))
        self.is_identity = nodes == (X,)
        self.missing = missing_in_triton(nodes)
        self.torch_source = torch_source(nodes)
        self.torch = load(self.torch_source)

    @cached_property
    def source(self) -> str:  # type: ignore[override]
        return triton_source(self.nodes)


@cache
def basis_of(nodes: tuple[Node, ...]) -> Basis:
    return Basis(nodes)


@cache
def basis_named(expression: str) -> Basis:
    """The basis with that `.expression`, which is how a compiled graph refers to it."""
    return basis_of(read_terms(expression))


@cache
def _load_triton(source: str) -> ModuleType:
    module = load(source)
    if interpreting():
        from tnlearn.runtime.interpreter import complete

        complete(module)
    return module
