"""Moving rows between a graph's nodes and its edges. Each of the two operations is the other's gradient.

`ends` is (1 or 2, edges), contiguous and in range. A table is (nodes, len(ends) * width): a part for each end.
The kernel has not yet run on a GPU, so only a forced route takes it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tnlearn.compiler.backends.triton import render
from tnlearn.locks import compiled_once
from tnlearn.ops.op import addressable, needs_plain_torch
from tnlearn.runtime import tiles
from tnlearn.runtime.kernels import Kernels
from tnlearn.runtime.launcher import Launcher
from tnlearn.runtime.private_torch import is_watched
from tnlearn.runtime.router import choose, forced_route


class Edges(Kernels):
    @compiled_once
    def source(self) -> str:
        return render(("edges",), "The Triton kernel of message passing.")


_KERNELS = Edges()


def gather(table: Tensor, ends: Tensor) -> Tensor:
    """(edges, width): for each edge, the sum over its ends of that node's part."""
    return _gather(table, ends, _wants_kernel(table))


def _gather(table: Tensor, ends: Tensor, wants_kernel: bool) -> Tensor:
    if wants_kernel and (plain := _readable(table, ends)):
        return _Gather.apply(*plain)
    parts = [
        part.index_select(0, end) for part, end in zip(table.tensor_split(ends.shape[0], 1), ends.unbind())
    ]
    return parts[0] if len(parts) == 1 else parts[0].add_(parts[1])


def scatter(values: Tensor, ends: Tensor, nodes: int) -> Tensor:
    """The table whose parts are the sums of `values`, (edges, width), over the edges with that end at the node."""
    return _scatter(values, ends, nodes, _wants_kernel(values))


def _scatter(values: Tensor, ends: Tensor, nodes: int, wants_kernel: bool) -> Tensor:
    if wants_kernel and (plain := _readable(values, ends)):
        return _Scatter.apply(*plain, nodes)
    parts = [sum_at(values, end, nodes) for end in ends.unbind()]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def sum_at(values: Tensor, end: Tensor, nodes: int) -> Tensor:
    """Each node's sum of `values`, (edges, ...), over the edges whose `end` it is, in torch's own operations."""
    return values.new_zeros((nodes, *values.shape[1:])).index_add_(0, end, values)


def launch(kernels: Kernels, table: Tensor, ends: Tensor) -> Tensor:
    (count, edges), width = ends.shape, table.shape[1] // len(ends)
    out, tile = table.new_empty((edges, width)), tiles.expand(width)
    grid = (tiles.cdiv(edges, tile.rows) * tiles.cdiv(width, tile.cols),)
    Launcher(kernels, "gather_ends", grid, edges, count, width, *tile[:2])(table.contiguous(), ends, out)
    return out


def _wants_kernel(rows: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False  # it makes its own kernels of torch's operations
    return choose(forced_route(), rows.device, (), triton=lambda: None) != "torch"  # not yet run on a GPU


def _readable(rows: Tensor, ends: Tensor) -> Sequence[Tensor] | None:
    """The tensors as the kernel needs them; None if something that needs torch's own operations is watching."""
    return None if is_watched() or needs_plain_torch(rows, ends) else addressable((rows, ends))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(ends)
        ctx.nodes = len(table)
        return launch(_KERNELS, table, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _scatter(grad, ctx.saved_tensors[0], ctx.nodes, wants_kernel=True), None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, ends: Tensor, nodes: int) -> Tensor:
        ctx.save_for_backward(ends)
        table = values.new_zeros((nodes, len(ends) * values.shape[1]))
        for part, end in zip(table.tensor_split(len(ends), 1), ends):
            part.scatter_add_(0, end[:, None].expand_as(values), values)  # twice as fast as index_add_ here
        return table

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _gather(grad, ctx.saved_tensors[0], wants_kernel=True), None, None
