"""The "native" route of the convolutions: one call of machine code for each pass, which never stores the terms."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnlearn.locks import compiled_once
from tnlearn.ops.conv import builtin
from tnlearn.ops.conv.grid import grid_of
from tnlearn.ops.conv.shape import ConvShape
from tnlearn.ops.conv.sweep import Sweep
from tnlearn.ops.op import Grads, cast
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.native import threads
from tnlearn.runtime.native.program import tiling_of
from tnlearn.runtime.native.tuning import suits
from tnlearn.runtime.router import choose
from tnlearn.runtime.tiles import cdiv

_SMALL = 1 << 13  # values of terms; for fewer, plain torch needs less Python
_MOST_WEIGHTS = 1 << 16  # of a group; with more, oneDNN runs near the processor's peak too
_MOST_PHASES = 64  # or one for each tap; a phase takes memory and time even if it has no tap and no pixel


def takes_native(basis: Basis, forced: str, device: torch.device, layer: ConvShape, batch: int) -> bool:
    """Whether a sum of terms takes the route."""

    def fastest() -> str | None:
        is_suited = layer.itemsize > 2 and suits(basis.nodes, _dtype(layer))
        return "native" if is_suited and _wins(layer, batch) else None

    return batch > 0 and choose(forced, device, basis.nodes, native=fastest) == "native"


def _wins(layer: ConvShape, batch: int) -> bool:
    """The kernel also multiplies the points between the images, which are many if those are small or few."""
    if batch * layer.geometry.groups * layer.n_in * math.prod(layer.size) * layer.terms < _SMALL:
        return False
    if math.prod(layer.geometry.stride) > max(_MOST_PHASES, math.prod(layer.kernel)):
        return False
    grid, tile = grid_of(layer, batch), tiling_of(_dtype(layer)).rows
    pixels = batch * math.prod((grid.x if layer.geometry.transposed else grid.y).size)
    waste = cdiv(grid.points, tile) * tile / pixels
    return layer.terms * layer.n_in * layer.n_out * math.prod(layer.kernel) * waste**2 <= _MOST_WEIGHTS


def _dtype(layer: ConvShape) -> torch.dtype:
    return torch.float64 if layer.itemsize == 8 else torch.float32


def _in_order(weights: Tensor, order: np.ndarray) -> Tensor:
    """A plan keeps no tensor, which would be a fake one for good if the first call came under `FakeTensorMode`."""
    return weights.index_select(2, torch.from_numpy(order))


class NativeConv:
    """The two passes, for a sum of any terms. Types of 16 bits are computed in float32."""

    route = "native"

    def __init__(self, basis: Basis, layer: ConvShape, batch: int) -> None:
        self._basis, self._layer, self._grid = basis, layer, grid_of(layer, batch)
        self._shape, self._dtype = layer.output_shape(batch), _dtype(layer)

    # Each is made when it first runs, so asking for the route compiles nothing, and inference plans no backward.
    @compiled_once
    def _forward(self) -> Sweep:
        return Sweep("forward", self._basis, self._layer, self._grid, tiling_of(self._dtype))

    @compiled_once
    def _backward(self) -> Sweep:
        return Sweep("backward", self._basis, self._layer, self._grid, tiling_of(self._dtype))

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, inner: Tensor | None = None) -> Tensor:
        x, sweep = self._dense(x), self._forward
        weights = _in_order(self._by_group(cast(weight, self._dtype)).flatten(2), sweep.order)
        y = builtin.empty(x, self._shape, self._layer.channels_last)
        threads.use_huge_pages(y)
        sweep.run(sweep.parts(), x, y, weights, self._ready(bias), self._ready(inner), None, None)
        return cast(y, weight.dtype)

    def backward(
        self, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor, inner: Tensor | None = None
    ) -> Grads:
        wide, sweep, channels_last = self._dense(x), self._backward, self._layer.channels_last
        by_term = self._by_group(cast(weight, self._dtype)).movedim(1, 3)
        weights = _in_order(by_term.flatten(3).flatten(1, 2), sweep.order)
        dx = builtin.empty(wide, x.shape, channels_last) if needs[0] else None
        threads.use_huge_pages(dx)
        sums = wide.new_zeros(sweep.parts(), sum(sweep.sums))
        tensors = wide, self._dense(dy), weights, None, self._ready(inner), dx, sums
        sweep.run(len(sums), *tensors, contracts=needs[0] or any(needs[3:]), learns=needs[1])
        d_weights, d_bias, d_inner = sums.sum(0).split_with_sizes(sweep.sums)
        dw = builtin.empty(weight, weight.shape, channels_last) if needs[1] else None
        if dw is not None:
            unsorted = _in_order(d_weights.view(weights.shape), sweep.unsorted)
            self._by_group(dw).movedim(1, 3).copy_(unsorted.view(by_term.shape))
        db = d_bias.to(weight.dtype, copy=True) if needs[2] else None
        grads = None if dx is None else cast(dx, x.dtype), dw, db
        return grads if inner is None else (*grads, d_inner.view(inner.shape).to(inner.dtype, copy=True))

    def _by_group(self, weight: Tensor) -> Tensor:
        """A view of (groups, out, terms, in, *kernel)."""
        layer = self._layer
        if not layer.geometry.transposed:
            return weight.view(-1, layer.n_out, layer.terms, layer.n_in, *layer.kernel)
        return weight.view(layer.terms, -1, layer.n_in, layer.n_out, *layer.kernel).movedim((1, 3), (0, 1))

    def _dense(self, images: Tensor) -> Tensor:
        return builtin.in_layout(cast(images, self._dtype), self._layer.channels_last)

    def _ready(self, tensor: Tensor | None) -> Any:
        return None if tensor is None else cast(tensor, self._dtype).contiguous()
