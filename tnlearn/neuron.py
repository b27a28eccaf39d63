"""`compile`, and the `CompiledNeuron` that it returns."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from tnlearn.compiler.canonical import read_terms
from tnlearn.compiler.ir import Node
from tnlearn.compiler.products import layout_of
from tnlearn.compiler.reading.printer import show_term
from tnlearn.errors import BackendError
from tnlearn.ops import expand
from tnlearn.ops.linear import op as linear_op
from tnlearn.ops.linear.recording import rehearse
from tnlearn.ops.linear_products import linear_products
from tnlearn.ops.products import Products
from tnlearn.runtime import gpus
from tnlearn.runtime.basis import basis_of
from tnlearn.runtime.offline.resources import Resources, compile_launches
from tnlearn.runtime.router import DTYPES, is_fast


class CompiledNeuron:
    """The terms of an expression, and the kernels that compute them. `tnlearn.compile` makes one.

    Attributes:
        terms: the canonical terms in written order. Each compiles back to itself, unless it shares a weight.
        expression: the terms joined by " + ". A neuron pickles as this text.
        blocks: how many blocks of weights a layer holds, side by side.
        has_products: whether the neuron is more than a sum of plain terms, each with a block of its own.
    """

    def __init__(self, nodes: tuple[Node, ...]) -> None:
        self.terms = tuple(map(show_term, nodes))
        self.expression = " + ".join(self.terms)
        self.layout = layout_of(nodes)
        self.blocks = len(self.layout.blocks)
        self.products = None if self.layout.formula is None else Products(self.layout, self.expression)
        self.has_products = self.products is not None
        self.basis = basis_of(nodes) if self.products is None else self.products.basis

    @property
    def source(self) -> str:
        """The Triton module that runs on a GPU. Reading it needs neither a GPU nor Triton."""
        return (self.products or self.basis).source

    @property
    def torch_source(self) -> str:
        """The torch module that runs everywhere else."""
        return (self.products or self.basis).torch_source

    def expand(self, x: Tensor) -> Tensor:
        """The terms side by side: (..., width) to (..., blocks * width).

        With products of projections, they are the functions that the blocks of weights multiply.

        >>> compile("x + x**2").expand(torch.tensor([2.0, 3.0]))
        tensor([2., 3., 4., 9.])
        """
        e = expand.expand(self.basis, x)
        if self.products is None:
            return e
        terms = e.unflatten(-1, (self.basis.size, x.shape[-1]))
        return terms[..., self.products.block_terms, :].flatten(-2)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """(..., in) to (..., out), for a weight of (out, blocks * in) and a bias of (out,).

        >>> compile("x + x**2").linear(torch.tensor([3.0]), torch.tensor([[1.0, 10.0]]))
        tensor([93.])
        """
        if self.products is None:
            return linear_op.linear(self.basis, x, weight, bias)
        return linear_products(self.products, x, weight, bias)

    def resources(
        self,
        gpu: str = "sm_90",
        in_features: int = 64,
        out_features: int = 64,
        dtype: torch.dtype = torch.bfloat16,
        rows: int = 65536,
        route: str = "fused",
    ) -> dict[str, Resources]:
        """Registers, spills, shared memory and PTX of each kernel of a linear layer's forward and backward.

        `gpu` is an architecture or a card, such as "sm_80" or "H100". None needs to be present.
        """
        if (
            route not in ("fused", "expand")
            or dtype not in DTYPES
            or min(in_features, out_features, rows) < 1
        ):
            raise ValueError(
                "resources needs the route 'fused' or 'expand', a floating dtype and positive sizes"
            )
        if self.basis.missing:
            raise BackendError(f"there are no kernels: Triton has no {', '.join(self.basis.missing)}")
        sizes, kernels = (rows, in_features, out_features), self.products or self.basis
        launches = rehearse(kernels, gpus.named(gpu), route, is_fast(dtype), dtype, *sizes)
        return {found.kernel: found for found in compile_launches(launches)}

    def __reduce__(self) -> tuple[Any, ...]:
        return compile, (self.expression,)

    def __repr__(self) -> str:
        return f"CompiledNeuron({self.expression!r})"


def compile(expression: str | CompiledNeuron) -> CompiledNeuron:
    """Compile an expression in x. Expressions with the same terms give the same object.

    >>> compile("2@x + 4@x**3 + torch.sin(x)").terms
    ('x', 'x**3', 'sin(x)')

    Raises:
        ExpressionError: with the place and the cause.
    """
    if isinstance(expression, CompiledNeuron):
        return expression
    if not isinstance(expression, str):
        raise TypeError(f"an expression is a string such as 'x + x**2', not {type(expression).__name__}")
    return _from_text(expression)


@lru_cache(maxsize=1024)
def _from_text(text: str) -> CompiledNeuron:
    return _from_terms(read_terms(text))


_from_terms = cache(CompiledNeuron)
