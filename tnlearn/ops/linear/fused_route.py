"""The fused route of the linear layer. `x` and `dy` count as matrices, whatever their axes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tnlearn.compiler.backends.triton import GROUP
from tnlearn.ops.op import Grads
from tnlearn.ops.sums import Parts
from tnlearn.runtime import tiles
from tnlearn.runtime.kernels import Kernels
from tnlearn.runtime.launcher import Launcher
from tnlearn.runtime.tiles import Shape, Tile, cdiv


def launchers(
    kernels: Kernels, family: str, shape: Shape, rows: int, y: Tile, dx: Tile, dw: Tile, shared: bool = False
) -> tuple[Launcher, Launcher, Launcher, Parts]:
    """A family's forward, input gradient and weight gradient, with these tiles; and the last one's partial sums."""
    n_in, n_out = shape.n_in, shape.n_out

    def make(job: str, tile: Tile, grid: tuple[int, ...], *steps: int) -> Launcher:
        numbers = (rows, *steps, n_in, n_out, shape.fast, tile.rows, tile.cols, tile.outs)
        return Launcher(kernels, f"{family}_{job}", grid, *numbers, warps=tile.warps, stages=tile.stages)

    groups, blocks = max(1, cdiv(shape.terms, GROUP)), cdiv(n_in, dw.cols) * cdiv(n_out, dw.outs)
    steps = tiles.steps(shape.gpu, cdiv(rows, dw.rows), blocks * groups, dw.warps, shared)
    count = cdiv(rows, steps * dw.rows)
    return (
        make("forward", y, (cdiv(rows, y.rows) * cdiv(n_out, y.outs),)),
        make("grad_input", dx, (cdiv(rows, dx.rows) * cdiv(n_in, dx.cols),)),
        make("grad_weight", dw, (count * blocks, groups), steps),
        Parts(kernels, shape.itemsize, count, n_out * shape.terms * n_in, n_out),
    )


class Fused:
    """The passes of one layer, over inputs whose axes before the last are `batch`."""

    def __init__(self, kernels: Kernels, shape: Shape, batch: torch.Size) -> None:
        chosen = tiles.forward(shape), tiles.grad_input(shape), tiles.grad_weight(shape)
        self.shared = tiles.shares_pass(shape, chosen[2])
        self.output, self.grad_input, self.grad_weight, self.parts = launchers(
            kernels, "linear", shape, batch.numel(), *chosen, self.shared
        )
        self.y_shape, self.n_out = (*batch, shape.n_out), shape.n_out

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = weight.new_empty(self.y_shape)
        self.output(x.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous(), y)
        return y

    def backward(self, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor) -> Grads:
        x, weight, dy = x.contiguous(), weight.contiguous(), dy.contiguous()
        dx = torch.empty_like(x) if needs[0] else None
        dw = db = None
        if needs[1] or needs[2]:
            parts = self.parts.empty(x)
            self.grad_weight(x, weight, dy, dx if self.shared else None, parts)
            dw, db = torch.empty_like(weight), weight.new_empty(self.n_out) if needs[2] else None
            self.parts.add(parts, dw, db)
        if needs[0] and (dw is None or not self.shared):
            self.grad_input(x, weight, dy, dx)
        return dx, dw if needs[1] else None, db
