"""A linear layer with products of projections, on torch's matrix products: one for each use of a block."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from tnlearn.compiler.products import UNWEIGHTED
from tnlearn.ops.op import Grads, cast, widen
from tnlearn.ops.products import Products
from tnlearn.runtime.launcher import Launcher


class BlockProducts:
    """The expand route, given the `launchers` of an expansion; or else the torch route. `x` is a matrix.

    Without `launchers`, `forward` is differentiable, and takes any axes.
    """

    def __init__(
        self, products: Products, keep: bool, launchers: tuple[Launcher, Launcher] | None = None
    ) -> None:
        self.products, self.kept, self.launchers = products, products.kept * keep, launchers

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Sequence[Tensor]:
        """The output, then the projections that its gradient needs. One without weights is (..., 1)."""
        products, terms, blocks = self.products, self._terms(x, weight), self._blocks(weight)
        parts: dict[int, Tensor] = {}
        for projection, k, block in products.uses:
            if block == UNWEIGHTED:
                parts[projection] = terms[k].sum(-1, keepdim=True, dtype=weight.dtype)
            elif projection in parts:
                parts[projection] = parts[projection] + F.linear(terms[k], blocks[block])
            elif projection in products.added:
                parts[projection], bias = F.linear(terms[k], blocks[block], bias), None
            else:
                parts[projection] = F.linear(terms[k], blocks[block])
        y = cast(products.torch.combine(*parts.values()), weight.dtype)
        if not products.block_terms:
            y = y * weight.new_ones(weight.shape[0])
        return [y if bias is None else y + bias, *(parts[i] for i in self.kept)]

    def backward(self, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor, *kept: Tensor) -> Grads:
        products, dy = self.products, dy.contiguous()
        slopes = [cast(slope, weight.dtype) for slope in products.torch.combine_backward(dy, *kept)]
        dx, terms = self._grad_input(slopes, x, weight) if needs[0] else (None, None)
        dw = None
        if needs[1]:
            dw, written = weight.new_empty(weight.shape), {UNWEIGHTED}
            blocks, terms = self._blocks(dw), terms or self._terms(x, weight)
            for projection, k, block in products.uses:
                if block != UNWEIGHTED:  # beta=0 ignores what the memory held
                    blocks[block].addmm_(slopes[projection].t(), terms[k], beta=int(block in written))
                    written.add(block)
        return dx, dw, dy.sum(0, dtype=dy.dtype) if needs[2] else None

    def _grad_input(
        self, slopes: Sequence[Tensor], x: Tensor, weight: Tensor
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """dx, and the terms."""
        basis, (rows, width), axis = self.products.basis, x.shape, int(self.launchers is not None)
        # The kernel wants a row's terms side by side, and torch wants each term dense.
        joined = weight.new_empty((rows, basis.size, width) if axis else (basis.size, rows, width))
        g, blocks, written = joined.unbind(axis), self._blocks(weight), set()
        for projection, k, block in self.products.uses:
            slope = slopes[projection]
            if block == UNWEIGHTED:
                g[k].addmm_(slope.sum(1, keepdim=True), slope.new_ones(1, width), beta=int(k in written))
            else:
                g[k].addmm_(slope, blocks[block], beta=int(k in written))
            written.add(k)
        if self.launchers:
            self.launchers[1](x.contiguous(), joined, dx := x.new_empty(x.shape), joined)
            return dx, g
        dx, *terms = basis.torch.both(widen(x), *map(widen, g))
        return cast(dx, x.dtype).contiguous(), [cast(term, weight.dtype) for term in terms]

    def _terms(self, x: Tensor, weight: Tensor) -> Sequence[Tensor]:
        basis = self.products.basis
        if not self.launchers:
            return [cast(term, weight.dtype) for term in basis.torch.terms(widen(x))]
        self.launchers[0](x.contiguous(), e := weight.new_empty((x.shape[0], basis.size, x.shape[1])))
        return e.unbind(1)

    def _blocks(self, weight: Tensor) -> Sequence[Tensor]:
        return weight.tensor_split(max(1, len(self.products.block_terms)), 1)
