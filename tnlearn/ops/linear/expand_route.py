"""The expand route of the linear layer: a kernel writes every term in one pass, and cuBLAS does the rest."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tnlearn.ops import expand
from tnlearn.ops.op import Grads, as_matrix
from tnlearn.ops.sums import ColumnSums
from tnlearn.runtime.kernels import Kernels
from tnlearn.runtime.tiles import Shape


class Expanded:
    """The passes of one layer, over inputs whose axes before the last are `batch`.

    Each product is given its output, which keeps autocast from changing its type.
    """

    def __init__(self, kernels: Kernels, shape: Shape, batch: torch.Size) -> None:
        rows = batch.numel()
        self.expand, self.contract = expand.launchers(kernels, rows, shape.n_in, shape.fast)
        self.grad_bias = ColumnSums(kernels, shape.itemsize, rows, shape.n_out)
        self.e_shape, self.y_shape = (rows, shape.terms * shape.n_in), (*batch, shape.n_out)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.expand(x.contiguous(), e := weight.new_empty(self.e_shape))
        y = weight.new_empty(self.y_shape)
        if bias is None:
            torch.mm(e, weight.t(), out=as_matrix(y))
        else:
            torch.addmm(bias, e, weight.t(), out=as_matrix(y))
        return y

    def backward(self, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor) -> Grads:
        x, dy, e = x.contiguous(), as_matrix(dy.contiguous()), weight.new_empty(self.e_shape)
        dx = dw = None
        db = self.grad_bias(dy) if needs[2] else None
        if needs[0]:  # one pass reads each term's gradient, and leaves the term in its place
            self.contract(x, torch.mm(dy, weight, out=e), dx := torch.empty_like(x), e if needs[1] else None)
        elif needs[1]:
            self.expand(x, e)
        if needs[1]:
            dw = torch.mm(dy.t(), e, out=dy.new_empty(weight.shape))
        return dx, dw, db
