"""The fused route of a linear layer with products of projections. `x` and `dy` are matrices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tnlearn.ops.linear import fused_route
from tnlearn.ops.op import Grads
from tnlearn.ops.products import Products
from tnlearn.runtime import tiles
from tnlearn.runtime.kernels import Kernels
from tnlearn.runtime.tiles import Shape


class FusedProducts:
    """The passes of one layer over `rows`. With `keep`, forward also returns the projections that backward reads."""

    def __init__(self, kernels: Kernels, products: Products, shape: Shape, rows: int, keep: bool) -> None:
        chosen = tiles.products(shape, len(products.bases), len(products.kept))
        self.output, self.grad_input, self.grad_weight, self.parts = fused_route.launchers(
            kernels, "products", shape, rows, *chosen
        )
        widths = [1 if p in products.unweighted else shape.n_out for p in products.kept]
        self.shapes = [(rows, width) for width in [shape.n_out, *widths * keep]]
        self.skipped = [None] * (0 if keep else len(widths))

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Sequence[Tensor]:
        outputs = [weight.new_empty(shape) for shape in self.shapes]
        bias = None if bias is None else bias.contiguous()
        self.output(x.contiguous(), weight.contiguous(), bias, *outputs, *self.skipped)
        return outputs

    def backward(self, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor, *kept: Tensor) -> Grads:
        x, weight, dy = x.contiguous(), weight.contiguous(), dy.contiguous()
        kept = tuple(map(Tensor.contiguous, kept))
        dx = dw = db = None
        if needs[0]:
            self.grad_input(x, weight, dy, *kept, dx := torch.empty_like(x))
        if needs[1] or needs[2]:
            self.grad_weight(x, dy, *kept, parts := self.parts.empty(x))
            dw, db = torch.empty_like(weight), weight.new_empty(dy.shape[1]) if needs[2] else None
            self.parts.add(parts, dw, db)
        return dx, dw if needs[1] else None, db
