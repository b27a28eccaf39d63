"""The expand route of the convolutions: a kernel writes every term in one pass, and cuDNN does the rest."""

import math
from collections.abc import Sequence

from torch import Tensor

from tnlearn.ops import expand
from tnlearn.ops.conv import builtin, copies, routes, tuning, windows
from tnlearn.ops.conv.shape import ConvShape, strides
from tnlearn.ops.op import Grads
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.launcher import Launcher
from tnlearn.runtime.tiles import cdiv


class ExpandedConv:
    """The passes of one layer, over `batch` images. `channels_last` says whether cuDNN works channels-last."""

    def __init__(self, basis: Basis, layer: ConvShape, batch: int) -> None:
        self.layer, self.channels_last = layer, layer.channels_last or routes.transposes(layer, batch)
        self.transposes = self.channels_last != layer.channels_last
        self.is_large = routes.is_large(layer, batch)
        groups, pixels = layer.geometry.groups, math.prod(layer.size)
        channels, y_shape = groups * layer.n_in, layer.output_shape(batch)
        e_shape = (batch, layer.terms * channels, *layer.size)
        self.e, self.dy = ((shape, strides(shape, self.channels_last)) for shape in (e_shape, y_shape))
        if self.transposes:
            tile = tuning.copy(channels, pixels, 2048)
            window = windows.whole(channels, pixels, False)
            grid = (batch * cdiv(pixels, tile.rows) * cdiv(channels, tile.cols),)
            numbers = ((pixels,), window, layer.n_in, layer.fast, tile.rows, tile.cols)
            self.contract = both = Launcher(basis, "conv_expand", grid, *numbers, warps=tile.warps)
            self.expand = lambda x, e: both(x, None, None, e)
        else:
            rows, width = (pixels, 1) if self.channels_last else (1, pixels)
            self.expand, self.contract = expand.launchers(
                basis, batch * groups * rows, layer.n_in * width, layer.fast
            )
        self.finish = copies.launcher(basis, y_shape, (self.channels_last, layer.channels_last), 4096)
        self.transpose = copies.launcher(basis, y_shape, (False, True), 4096)
        self.grad_bias = copies.GradBias(basis, layer, batch)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        layer, geometry, channels_last = self.layer, self.layer.geometry, self.channels_last
        self.expand(builtin.dense(x, layer.channels_last), e := weight.new_empty_strided(*self.e))
        weight = builtin.by_group(weight, layer.terms, geometry)
        if not self.transposes and (bias is None or not self.is_large):
            return builtin.dense(builtin.convolve(geometry, e, weight, bias), channels_last)
        # torch would add the bias in a pass of its own, and a slower one.
        product = builtin.dense(builtin.convolve(geometry, e, weight, None, channels_last), channels_last)
        del e
        y = product.new_empty(product.shape) if self.transposes else product
        self.finish(product, None if bias is None else bias.contiguous(), y, None)
        return y

    def backward(self, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor) -> Grads:
        layer, geometry, channels_last = self.layer, self.layer.geometry, self.channels_last
        x, dy = builtin.dense(x, layer.channels_last), builtin.dense(dy, layer.channels_last)
        copy = dy.new_empty_strided(*self.dy) if self.transposes else None
        dx = dw = db = None
        if needs[2]:
            db = self.grad_bias(dy, copy)
        elif copy is not None:
            self.transpose(dy, None, copy, None)
        dy = dy if copy is None else copy
        e, weight = weight.new_empty_strided(*self.e), builtin.by_group(weight, layer.terms, geometry)
        if channels_last:  # once, where each of the two gradients would do it
            weight = builtin.dense(weight, channels_last)
        if needs[0]:
            g = builtin.dense(builtin.grad_input(geometry, dy, e, weight, channels_last), channels_last)
            dx = builtin.empty(x, x.shape, layer.channels_last)
            self.contract(x, g, dx, e if needs[1] else None)
            del g
        elif needs[1]:
            self.expand(x, e)
        if needs[1]:
            dw = builtin.grad_weight(geometry, dy, e, weight, channels_last)
            dw = builtin.dense(builtin.by_term(dw, layer.terms, geometry), layer.channels_last)
        return dx, dw, db
