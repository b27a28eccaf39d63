"""A basis at run time: its two generated modules."""

from functools import cache, cached_property

from tnlearn.compiler.backends.torch import torch_source
from tnlearn.compiler.backends.triton import triton_source
from tnlearn.compiler.canonical import read_terms
from tnlearn.compiler.ir import Node, X
from tnlearn.compiler.lower import missing_in_triton
from tnlearn.compiler.reading.printer import show_term
from tnlearn.runtime.kernels import Kernels
from tnlearn.runtime.loader import load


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
