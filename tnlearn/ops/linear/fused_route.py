"""The fused route of the linear layer. `x` and `dy` count as matrices, whatever their axes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tnlearn.compiler.backends.triton import kernel_prefix, weight_groups
from tnlearn.ops.linear import tuning
from tnlearn.ops.linear.tuning import LinearShape
from tnlearn.ops.op import Grads
from tnlearn.ops.sums import Parts, Sum
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.launcher import Launcher
from tnlearn.runtime.tiles import Tile, cdiv, steps


class FusedLinear:
    """The `LinearPasses` of one layer, over inputs whose axes before the last are `batch`."""

    route = "fused"

    def __init__(self, basis: Basis, shape: LinearShape, batch: torch.Size) -> None:
        description, rows, n_in, n_out = basis.description, batch.numel(), shape.n_in, shape.n_out
        y, dx, dw = tuning.tiles(description, shape)
        self.shared = tuning.shares_pass(description, shape, dw)

        def launcher(job: str, tile: Tile, grid: tuple[int, ...], *each: int) -> Launcher:
            numbers = (rows, *each, n_in, n_out, shape.fast, tile.rows, tile.cols, tile.outs)
            name = f"{kernel_prefix(description)}_{job}"
            return Launcher(basis, name, grid, *numbers, warps=tile.warps, stages=tile.stages)

        groups = weight_groups(description)[-1].programs.stop
        tiles = cdiv(n_in, dw.cols) * cdiv(n_out, dw.outs)
        each = steps(shape.gpu, cdiv(rows, dw.rows), tiles * groups, dw.warps, self.shared)
        count = cdiv(rows, each * dw.rows)
        self.output = launcher("forward", y, (cdiv(rows, y.rows) * cdiv(n_out, y.outs),))
        self.grad_input = launcher("grad_input", dx, (cdiv(rows, dx.rows) * cdiv(n_in, dx.cols),))
        self.grad_weight = launcher("grad_weight", dw, (count * tiles, groups), each)
        self.parts = Parts(basis, shape.itemsize, count, n_out * shape.terms * n_in, n_out)
        if basis.learns:  # by whether the weight's pass sums them
            size, counts = description.learned_rows[-1] * n_in, {False: cdiv(rows, dx.rows), True: count}
            self.inner_parts = {shared: Parts(basis, shape.itemsize, n, size) for shared, n in counts.items()}
        self.y_shape, self.n_out = (*batch, n_out), n_out
        self.kept_shapes = [(*batch, 1 if p in description.unweighted else n_out) for p in description.kept]

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        inner: Tensor | None = None,
        kept: list[Tensor] | None = None,
    ) -> Tensor:
        y, more = weight.new_empty(self.y_shape), [None] * len(self.kept_shapes)
        if kept is not None:
            kept += map(weight.new_empty, self.kept_shapes)
        learned = () if inner is None else (inner.contiguous(),)
        bias = None if bias is None else bias.contiguous()
        self.output(x.contiguous(), weight.contiguous(), bias, y, *learned, *(kept or more))
        return y

    def backward(
        self,
        needs: Sequence[bool],
        dy: Tensor,
        x: Tensor,
        weight: Tensor,
        inner: Tensor | None = None,
        *kept: Tensor,
        later: list[Sum] | None = None,
    ) -> Grads:
        """With a list `later`, the parameters' gradients are empty until the sums that are added to it are made."""
        x, weight = x.contiguous(), weight.contiguous()
        more = kept if inner is None else (inner, *kept)
        inputs = [x, weight, dy.contiguous(), *map(Tensor.contiguous, more)]
        of_terms, of_weights = needs[0] or (inner is not None and needs[3]), needs[1] or needs[2]
        shared = self.shared and of_weights
        outputs = [torch.empty_like(x) if of_terms else None]  # dx, and the partial sums of inner's gradient
        if inner is not None:
            outputs.append(self.inner_parts[shared].empty(x) if of_terms else None)
        dw = db = dinner = None
        if of_weights:
            parts = self.parts.empty(x)
            self.grad_weight(*inputs, *(outputs if shared else [None] * len(outputs)), parts)
            dw = torch.empty_like(weight)
            db = dw.new_empty(self.n_out) if needs[2] else None
            self.parts.finish(later, parts, dw, db)
        if of_terms and not shared:
            self.grad_input(*inputs, *outputs)
        if inner is None:
            return outputs[0], dw if needs[1] else None, db
        if needs[3] and outputs[1] is not None:
            dinner = inner.new_empty(inner.shape)
            self.inner_parts[shared].finish(later, outputs[1], dinner, None)
        return outputs[0], dw if needs[1] else None, db, dinner
