"""The expand route of the linear layer: a kernel writes every term in one pass, and cuBLAS does the rest."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tnlearn.compiler.description import UNWEIGHTED
from tnlearn.ops.expand import TritonExpansion
from tnlearn.ops.linear.projections import project
from tnlearn.ops.linear.tuning import LinearShape
from tnlearn.ops.op import Grads, as_matrix, cast
from tnlearn.ops.sums import ColumnSums
from tnlearn.runtime.basis import Basis


class ExpandedLinear:
    """The `LinearPasses` of one layer, over inputs whose axes before the last are `batch`.

    Each product is given its output, which keeps autocast from changing its type.
    """

    route = "expand"

    def __init__(self, basis: Basis, shape: LinearShape, batch: torch.Size) -> None:
        rows, self.basis = batch.numel(), basis
        self.expansion = TritonExpansion(basis, rows, shape.n_in, shape.itemsize, shape.fast)
        self.grad_bias = ColumnSums(basis, shape.itemsize, rows, shape.n_out)
        self.e_shape, self.y_shape = (rows, basis.size * shape.n_in), (*batch, shape.n_out)

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        inner: Tensor | None = None,
        kept: list[Tensor] | None = None,
    ) -> Tensor:
        self.expansion.forward(x.contiguous(), inner, e := weight.new_empty(self.e_shape))
        if not self.basis.is_sum:
            return project(self.basis, self.basis.split(e.view(*self.y_shape[:-1], -1)), weight, bias, kept)
        y = weight.new_empty(self.y_shape)
        if bias is None:
            torch.mm(e, weight.t(), out=as_matrix(y))
        else:
            torch.addmm(bias, e, weight.t(), out=as_matrix(y))
        return y

    def backward(
        self,
        needs: Sequence[bool],
        dy: Tensor,
        x: Tensor,
        weight: Tensor,
        inner: Tensor | None = None,
        *kept: Tensor,
        later: object = None,  # the products give whole sums
    ) -> Grads:
        x, dy, e = x.contiguous(), as_matrix(dy.contiguous()), weight.new_empty(self.e_shape)
        dx = dw = dinner = None
        db = self.grad_bias(dy) if needs[2] else None
        slopes = None
        if not self.basis.is_sum:
            slopes = [
                cast(slope, dy.dtype)
                for slope in self.basis.torch.combine_backward(dy, *map(as_matrix, kept))
            ]
        if needs[0] or (inner is not None and needs[3]):
            # One pass reads each term's gradient, and leaves the term in its place.
            g = torch.mm(dy, weight, out=e) if slopes is None else self._grad_terms(slopes, weight, e)
            dx, dinner = self.expansion.backward(x, inner, g, e if needs[1] else None)
        elif needs[1]:
            self.expansion.forward(x, inner, e)
        if needs[1]:
            dw = dy.new_empty(weight.shape)
            dw = torch.mm(dy.t(), e, out=dw) if slopes is None else self._grad_blocks(slopes, e, dw)
        return (dx, dw, db) if inner is None else (dx, dw, db, dinner)

    def _grad_terms(self, slopes: Sequence[Tensor], weight: Tensor, g: Tensor) -> Tensor:
        """Fill `g`, the gradient of the expansion, from `slopes`, those of the projections."""
        terms, blocks, written = self.basis.split(g), self.basis.split_weight(weight), set()
        for p, k, block in self.basis.description.uses:
            if block == UNWEIGHTED:
                factors = slopes[p].sum(1, keepdim=True), g.new_ones(1, terms[k].shape[1])
            else:
                factors = slopes[p], blocks[block]
            terms[k].addmm_(*factors, beta=int(k in written))  # beta=0 ignores what the memory held
            written.add(k)
        return g

    def _grad_blocks(self, slopes: Sequence[Tensor], e: Tensor, dw: Tensor) -> Tensor:
        terms, blocks, written = self.basis.split(e), self.basis.split_weight(dw), set()
        for p, k, block in self.basis.description.uses:
            if block != UNWEIGHTED:
                blocks[block].addmm_(slopes[p].t(), terms[k], beta=int(block in written))
                written.add(block)
        return dw
