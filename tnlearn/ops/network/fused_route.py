"""A network on the Triton routes: each layer's kernels have its prologue in them."""

from collections.abc import Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from tnlearn.ops.linear.expand_route import ExpandedLinear
from tnlearn.ops.linear.fused_route import FusedLinear
from tnlearn.ops.linear.tuning import LinearShape
from tnlearn.ops.network import tuning
from tnlearn.ops.op import Grads
from tnlearn.ops.sums import Sum, Totals
from tnlearn.runtime.gpus import gpu_of
from tnlearn.runtime.launcher import Launcher
from tnlearn.runtime.network import CompiledNetwork
from tnlearn.runtime.router import DTYPES, choose, is_fast
from tnlearn.runtime.tiles import cdiv

_PASSES: dict[str, Any] = {"fused": FusedLinear, "expand": ExpandedLinear}


class TritonNetwork:
    """The `NetworkPasses` for tensors like these: x, then each layer's weight, bias and `inner`, or None.

    A narrow network's forward pass is one kernel. Any other's is that of each layer in turn, as backward always is.
    For backward it keeps each layer's projections that the gradient reads, and each output but the last.
    """

    def __init__(
        self,
        network: CompiledNetwork,
        routes: Sequence[str],
        shapes: Sequence[LinearShape],
        tensors: Sequence[Any],
    ) -> None:
        self.route, batch = routes[0], tensors[0].shape[:-1]
        self.layers: list[Any] = [
            _PASSES[route](basis, shape, batch) for basis, route, shape in zip(network.folded, routes, shapes)
        ]
        self.projections = [len(description.kept) for description in network.description]
        self.totals = Totals()
        # From the tensors that are present, with one more item for those that are not, to all; and back.
        counts = list(accumulate(tensor is not None for tensor in tensors))
        self.spread = itemgetter(*(-1 if t is None else n - 1 for t, n in zip(tensors, counts)))
        self.present = itemgetter(*(i for i, tensor in enumerate(tensors) if tensor is not None))
        self.output: Launcher | None = None
        if set(routes) == {"fused"} and (tile := tuning.forward(network.description, shapes)):
            widths = (shapes[0].n_in, *(shape.n_out for shape in shapes))
            sizes = [number for pair in zip(widths, tile.blocks) for number in pair]
            numbers, grid = (batch.numel(), shapes[0].fast, tile.rows), (cdiv(batch.numel(), tile.rows),)
            self.output = Launcher(
                network, "network_forward", grid, *numbers, *sizes, warps=tile.warps, stages=tile.stages
            )

    def forward(self, tensors: Sequence[Tensor], kept: list[Tensor] | None = None) -> Tensor:
        every, last = self.spread((*tensors, None)), self.layers[-1]
        pointers: list[Tensor | None] = []
        y = every[0]
        for layer, weight, bias, inner in zip(self.layers, every[1::3], every[2::3], every[3::3]):
            if self.output is None:
                projections: Any = None if kept is None else []
                y = layer.forward(y, weight, bias, inner, projections)
            else:
                y = weight.new_empty(layer.y_shape) if kept is not None or layer is last else None
                projections = [None if kept is None else weight.new_empty(s) for s in layer.kept_shapes]
                pointers += (weight, bias, y) if inner is None else (weight, bias, inner, y)
                pointers += projections
            if kept is not None:
                kept += projections if layer is last else (*projections, y)
        if self.output is not None:
            self.output(every[0], *pointers)
        return y

    def backward(self, needs: Sequence[bool], dy: Tensor, tensors: Sequence[Tensor], *kept: Tensor) -> Grads:
        every, wanted, left = self.spread((*tensors, None)), self.spread((*needs, False)), list(kept)
        grads: list[Any] = [None] * len(every)
        sums: list[Sum] | None = [] if len(self.layers) > 1 else None
        first = wanted.index(True)
        for i in reversed(range(max(first - 1, 0) // 3, len(self.layers))):
            at = 1 + 3 * i
            projections = [left.pop() for _ in range(self.projections[i])][::-1]
            x, weight, inner = left.pop() if i else every[0], every[at], every[at + 2]
            own = (first < at, *wanted[at : at + 3])
            dy, *found = self.layers[i].backward(own, dy, x, weight, inner, *projections, later=sums)
            grads[at : at + len(found)] = found
        if sums:
            self.totals(sums)
        grads[0] = dy if wanted[0] else None
        return self.present(grads)


class LoneLayer:
    """The `NetworkPasses` of one layer with fixed terms. It launches what `Linear` would, in less Python."""

    def __init__(self, passes: Any) -> None:
        self.passes, self.route = passes, passes.route

    def forward(self, tensors: Sequence[Tensor], kept: list[Tensor] | None = None) -> Tensor:
        return self.passes.forward(
            tensors[0], tensors[1], tensors[2] if len(tensors) > 2 else None, None, kept
        )

    def backward(self, needs: Sequence[bool], dy: Tensor, tensors: Sequence[Tensor], *kept: Tensor) -> Grads:
        return self.passes.backward((*needs, False), dy, tensors[0], tensors[1], None, *kept)[: len(needs)]


def triton_passes(
    network: CompiledNetwork, forced: str, tensors: Sequence[Any]
) -> TritonNetwork | LoneLayer | None:
    """The passes for x and then each layer's weight, bias and `inner`, if a Triton route takes these as they are.

    A faulty call gets None too. Its error is raised when it runs layer by layer.
    """
    x, device, dtype = tensors[0], tensors[0].device, tensors[1].dtype
    is_lone = network.is_lone and network.layers[0][1].is_elementary
    automatic = "fused" if is_lone or tuning.AUTOMATIC else None  # each layer has its own route, below
    if choose(forced, device, network.nodes, triton=lambda: automatic) == "torch":
        return None
    given = [tensor for tensor in tensors if tensor is not None]
    if any(t.device != device or t.dtype not in DTYPES or t.numel() == 0 for t in given):
        return None
    if any(t is not None and t.dtype != dtype for t in (*tensors[1::3], *tensors[2::3])):
        return None
    if x.dtype != dtype and not torch.is_autocast_enabled(device.type):
        return None
    if (sizes := network.sizes(tensors)) is None:
        return None
    gpu, size, fast, rows = gpu_of(device), dtype.itemsize, is_fast(dtype), x.shape[:-1].numel()
    shapes = [
        LinearShape(gpu, size, size if i else x.itemsize, fast, basis.blocks, *sizes[i : i + 2])
        for i, (_, basis) in enumerate(network.layers)
    ]
    routes: Any = [tuning.layer_route(*layer, rows, forced) for layer in zip(network.description, shapes)]
    if None in routes:
        return None
    passes = TritonNetwork(network, routes, shapes, tensors)
    return LoneLayer(passes.layers[0]) if is_lone else passes
