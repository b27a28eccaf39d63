"""A neuron with products of projections at run time: which weights meet which terms, and its generated code."""

from functools import cache, cached_property
from typing import NamedTuple

from tnlearn.compiler.backends.spell import spell
from tnlearn.compiler.backends.torch import products_source
from tnlearn.compiler.backends.triton import FAMILIES, GROUP, Terms, render
from tnlearn.compiler.canonical import canonical_term, read_terms
from tnlearn.compiler.products import UNWEIGHTED, Layout, layout_of
from tnlearn.runtime.basis import basis_of
from tnlearn.runtime.kernels import Kernels
from tnlearn.runtime.loader import load


class Use(NamedTuple):
    """One term of the basis, times one block of weights or UNWEIGHTED, within one projection."""

    projection: int
    term: int
    block: int


class Products(Kernels):
    """`basis` has each distinct function of x, and `bases` those of each projection. `torch` is the generated module."""

    def __init__(self, layout: Layout, expression: str) -> None:
        self.layout, self.expression = layout, expression
        canonical = {function: canonical_term(function) for function in layout.functions}
        functions = tuple(dict.fromkeys(canonical.values()))
        self.basis = basis_of(functions)
        self.bases = [basis_of(tuple(canonical[f] for f, _ in uses)) for uses in layout.projections]
        self.uses = [
            Use(i, functions.index(canonical[function]), block)
            for i, projection in enumerate(layout.projections)
            for function, block in projection
        ]
        self.block_terms = [functions.index(function) for function in layout.blocks]
        self.kept = layout.kept
        # A bias may join a projection that is only added.
        self.added = [i for i, slope in enumerate(layout.slopes) if slope.op == "var"]
        self.unweighted = [use.projection for use in self.uses if use.block == UNWEIGHTED]
        self.torch_source = f"{self.basis.torch_source}\n\n{products_source(layout)}"
        self.torch = load(self.torch_source)

    @cached_property
    def source(self) -> str:  # type: ignore[override]
        if self.basis.missing:
            return self.basis.source
        assert self.layout.formula is not None
        return render(
            ("products", *FAMILIES),
            "Triton kernels for a neuron with products of projections.",
            basis=Terms(self.basis.nodes),
            uses=self.uses,
            blocks=len(self.block_terms),
            kept=self.kept,
            unweighted=self.unweighted,
            formula=spell([self.layout.formula], "triton", like="p0", prefix="u")[0],
            slopes=spell(self.layout.slopes, "triton", like="g", prefix="u"),
            GROUP=GROUP,
        )


@cache
def products_named(expression: str) -> Products:
    """The products of a canonical expression, which is how a compiled graph refers to them."""
    return Products(layout_of(read_terms(expression)), expression)
