"""Products of projections, for any layer that is linear in the terms of its input."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from tnlearn.compiler.canonical import canonical_term, read_terms
from tnlearn.compiler.emit import products_source
from tnlearn.compiler.products import UNWEIGHTED, Layout, layout_of
from tnlearn.runtime.basis import Basis, basis_of
from tnlearn.runtime.dispatch import forced_route
from tnlearn.runtime.loader import load

Project = Callable[[Basis, Sequence[Tensor], Tensor | None], Tensor]
"""A layer's operation on its input, given a basis, a block of weights for each function, and a bias."""

_HOST_BOUND = 1 << 20  # weights; up to here a GPU multiplies zeros sooner than it takes another launch


class Products:
    """The projections of a layout, and the generated code that multiplies them."""

    def __init__(self, layout: Layout, expression: str) -> None:
        self.expression = expression
        canonical = {function: canonical_term(function) for function in layout.functions}
        functions = tuple(dict.fromkeys(canonical.values()))
        self.basis = basis_of(functions)
        self.bases = [
            basis_of(tuple(canonical[function] for function, _ in uses)) for uses in layout.projections
        ]
        self.uses = [[block for _, block in uses] for uses in layout.projections]
        found = [{canonical[function]: block for function, block in uses} for uses in layout.projections]
        self.table = [[row.get(function) for row in found] for function in functions]
        self.triples = [
            (i, functions.index(f), block) for i, row in enumerate(found) for f, block in row.items()
        ]
        self.kept = layout.kept
        self.added = [
            i for i, slope in enumerate(layout.slopes) if slope.op == "var"
        ]  # a bias may join these
        self.block_functions = [functions.index(function) for function in layout.blocks]
        self.unweighted = [UNWEIGHTED] in self.uses
        self.torch_source = f"{self.basis.torch_source}\n\n{products_source(layout)}"
        self.torch = load(self.torch_source)

    def apply(
        self,
        project: Project,
        blocks: Sequence[Tensor],
        bias: Tensor | None,
        ones: Callable[[], Tensor],
        out_axis: int = 0,
        channel_axis: int = -1,
    ) -> Tensor:
        """The layer's output.

        Args:
            blocks: the blocks of weights, each in the shape of the `torch.nn` twin's weight.
            ones: makes such a block of ones.
            out_axis: the axis of a block that counts outputs.
            channel_axis: the axis of the result that does, counted from the end.
        """
        blocks = [*blocks, ones()] if self.unweighted else blocks
        count, block = len(self.uses), blocks[0]
        small = block.is_cuda and block.numel() * count * self.basis.size <= _HOST_BOUND
        if small or forced_route() in ("fused", "expand"):
            # One call. A projection's outputs are interleaved with the others', which keeps groups together.
            zeros = torch.zeros_like(block) if any(None in column for column in self.table) else block
            weights = [
                torch.stack([zeros if i is None else blocks[i] for i in column], out_axis + 1).flatten(
                    out_axis, out_axis + 1
                )
                for column in self.table
            ]
            y = project(self.basis, weights, None)
            parts = list(y.unflatten(channel_axis, (-1, count)).unbind(channel_axis)) if count > 1 else [y]
        else:
            parts = [
                project(basis, [blocks[i] for i in uses], None) for basis, uses in zip(self.bases, self.uses)
            ]
        y = self.torch.combine(*parts)
        return y if bias is None else y + bias.to(y.dtype).view(-1, *[1] * (-channel_axis - 1))


@cache
def products_named(expression: str) -> Products:
    """The products of a canonical expression, which is how a compiled graph refers to them."""
    return Products(layout_of(read_terms(expression)), expression)
