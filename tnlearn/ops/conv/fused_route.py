"""The fused route of the convolutions."""

import math
from collections.abc import Sequence

from torch import Tensor

from tnlearn.compiler.backends.triton import GROUP
from tnlearn.ops.conv import builtin
from tnlearn.ops.conv.copies import GradBias
from tnlearn.ops.conv.launches import KernelSetup, setup_of, view_of
from tnlearn.ops.conv.shape import ConvShape, strides
from tnlearn.ops.op import Grads
from tnlearn.ops.sums import Parts
from tnlearn.runtime import tiles
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.launcher import Launcher
from tnlearn.runtime.tiles import cdiv


class FusedConv:
    """The passes of one layer, over `batch` images."""

    def __init__(self, basis: Basis, layer: ConvShape, batch: int) -> None:
        y, dx, dw = (setup_of(layer, job) for job in ("forward", "grad_input", "grad_weight"))

        def launcher(setup: KernelSetup, grid: tuple[int, ...], *numbers: int) -> Launcher:
            options = {"warps": setup.tile.warps, "stages": setup.tile.stages}
            return Launcher(basis, setup.kernel, grid, *numbers, *setup.args, **options)

        self.layer, self.orders, shape = layer, (y.order, dx.order, dw.order), layer.output_shape(batch)
        self.y = shape, strides(shape, layer.channels_last)
        self.output, self.grad_input = (launcher(p, (batch * p.chunks * p.tiles,)) for p in (y, dx))
        # The weight's gradient sums the bias's too, if it meets each pixel of dy once.
        self.biases, self.grad_bias = 0 if dw.on_x else shape[1], GradBias(basis, layer, batch)
        chunks, groups = batch * dw.chunks, cdiv(layer.terms, GROUP)
        steps = tiles.steps(layer.gpu, chunks, dw.tiles * groups, dw.tile.warps)
        count, weights = cdiv(chunks, steps), shape[1] * layer.terms * layer.n_in * math.prod(layer.kernel)
        self.grad_weight = {
            n: (
                launcher(dw, (count * dw.tiles, groups), batch, steps, n),
                Parts(basis, layer.itemsize, count, weights, n),
            )
            for n in (0, self.biases)
        }

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x, y = builtin.dense(x, self.layer.channels_last), weight.new_empty_strided(*self.y)
        self.output(x, self._ordered(weight, 0).contiguous(), None if bias is None else bias.contiguous(), y)
        return y

    def backward(self, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor) -> Grads:
        channels_last = self.layer.channels_last
        x, dy = builtin.dense(x, channels_last), builtin.dense(dy, channels_last)
        dx = dw = db = None
        if needs[0]:
            dx = builtin.empty(x, x.shape, channels_last)
            self.grad_input(x, self._ordered(weight, 1).contiguous(), dy, dx)
        if needs[1]:
            biases = self.biases if needs[2] else 0
            fill, parts = self.grad_weight[biases]
            fill(x, dy, partial := parts.empty(x))
            dw = builtin.empty(weight, weight.shape, channels_last)
            db = weight.new_empty(biases) if biases else None
            ordered = self._ordered(dw, 2)
            sums = ordered if ordered.is_contiguous() else weight.new_empty(ordered.shape)
            parts.add(partial, sums, db)
            if sums is not ordered:
                ordered.copy_(sums)
        if needs[2] and db is None:
            db = self.grad_bias(dy)
        return dx, dw, db

    def _ordered(self, weight: Tensor, kernel: int) -> Tensor:
        """A view of `weight` with its axes in the order of one of the three kernels."""
        return weight.as_strided(*view_of(self.layer, self.orders[kernel], weight.stride()))
