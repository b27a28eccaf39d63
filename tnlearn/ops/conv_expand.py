"""The expand route of the convolutions: a kernel writes every term in one pass, and cuDNN does the rest."""

from collections.abc import Sequence
from functools import lru_cache

from torch import Tensor

from tnlearn.ops import conv_native as native
from tnlearn.ops import expand, linear_fused
from tnlearn.ops.op import Grads
from tnlearn.runtime import conv_routes, conv_tiles, conv_windows
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.conv_layer import Layer
from tnlearn.runtime.conv_windows import Window
from tnlearn.runtime.tiles import cdiv


def forward(basis: Basis, layer: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    x, batch = native.dense(x, layer.last), x.shape[0]
    last = layer.last or conv_routes.transposes(layer, batch)
    e, weight = _room(basis, x, weight, last), native.by_group(weight, basis.size, layer.geometry)
    _expand(basis, layer, last, x, None, None, e)
    if last == layer.last and (bias is None or not conv_routes.is_large(layer, batch)):
        return native.dense(native.convolve(layer.geometry, e, weight, bias), last)
    # torch would add the bias in a pass of its own, and a slower one.
    product = native.dense(native.convolve(layer.geometry, e, weight, None, last), last)
    del e
    y = product if last == layer.last else product.new_empty(product.shape)
    _copy(basis, product, last, None if bias is None else bias.contiguous(), y, layer.last, summed=False)
    return y


def backward(
    basis: Basis, layer: Layer, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor
) -> Grads:
    x, dy, geometry = native.dense(x, layer.last), native.dense(dy, layer.last), layer.geometry
    last = layer.last or conv_routes.transposes(layer, x.shape[0])
    dx = dw = db = None
    if last != layer.last:
        first, dy = dy, native.empty(dy, dy.shape, last)
        db = _copy(basis, first, layer.last, None, dy, last, summed=needs[2])
    elif needs[2]:
        db = grad_bias(basis, layer, dy)
    e, weight = _room(basis, x, weight, last), native.by_group(weight, basis.size, geometry)
    if last:  # once, where each of the two gradients would do it
        weight = native.dense(weight, last)
    if needs[0]:
        dx = native.empty(x, x.shape, layer.last)
        g = native.dense(native.gradients(geometry, (True, False, False), dy, e, weight, last)[0], last)
        _expand(basis, layer, last, x, g, dx, e if needs[1] else None)
        del g
    elif needs[1]:
        _expand(basis, layer, last, x, None, None, e)
    if needs[1]:
        dw = native.gradients(geometry, (False, True, False), dy, e, weight, last)[1]
        dw = native.dense(native.by_term(dw, basis.size, geometry), layer.last)
    return dx, dw, db


def grad_bias(basis: Basis, layer: Layer, dy: Tensor) -> Tensor | None:
    if conv_routes.is_large(layer, dy.shape[0]):
        return _copy(basis, dy, layer.last, None, None, layer.last, summed=True)
    return dy.sum((0, *range(2, dy.dim())), dtype=dy.dtype)


def _room(basis: Basis, x: Tensor, weight: Tensor, last: bool) -> Tensor:
    return native.empty(weight, (x.shape[0], basis.size * x.shape[1], *x.shape[2:]), last)


def _expand(
    basis: Basis, layer: Layer, last: bool, x: Tensor, g: Tensor | None, dx: Tensor | None, e: Tensor | None
) -> None:
    """Fill the expansion `e`, and `dx` from its gradient `g`. Those two are channels-last if `last`."""
    channels, pixels = x.shape[1], x.shape[2:].numel()
    width = layer.n_in * (1 if last else pixels)
    if last != layer.last:
        tile = conv_tiles.copy(channels, pixels, 2048)
        grid = (x.shape[0] * cdiv(pixels, tile.rows) * cdiv(channels, tile.cols),)
        sizes = ((pixels,), _whole(channels, pixels, False), layer.n_in, layer.fast, tile.rows, tile.cols)
        basis.launch("conv_expand", grid, x, g, dx, e, *sizes, warps=tile.warps)
    elif g is not None and dx is not None:
        expand.launch_backward(basis, x, g, dx, e, width, layer.fast)
    elif e is not None:
        expand.launch_forward(basis, x, e, width, layer.fast)


def _copy(
    basis: Basis, x: Tensor, x_last: bool, bias: Tensor | None, y: Tensor | None, y_last: bool, summed: bool
) -> Tensor | None:
    """Fill `y` with `x` plus `bias`. If `summed`, return the sum of each channel of `x`."""
    channels, pixels = x.shape[1], x.shape[2:].numel()
    tile = conv_tiles.copy(channels, pixels, 8192 if summed else 4096)
    blocks = x.shape[0] * cdiv(pixels, tile.rows)
    sums = x.new_empty(channels) if summed else None
    parts = None if sums is None else linear_fused.empty_parts(sums, blocks, 0)
    sizes = (
        (pixels,),
        _whole(channels, pixels, x_last),
        _whole(channels, pixels, y_last),
        tile.rows,
        tile.cols,
    )
    basis.launch(
        "conv_copy", (blocks * cdiv(channels, tile.cols),), x, bias, y, parts, *sizes, warps=tile.warps
    )
    if sums is not None and parts is not None:
        linear_fused.sum_parts(basis, parts, sums, None)
    return sums


@lru_cache(maxsize=4096)
def _whole(channels: int, pixels: int, last: bool) -> Window:
    return conv_windows.window(None, 1, 1, channels, last, channels * pixels)
