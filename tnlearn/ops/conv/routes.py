"""Which Triton route a pass of a convolution takes: pure functions, set from bench/tune_conv.py on Hopper GPUs."""

import math
from collections.abc import Sequence
from functools import lru_cache

from tnlearn.compiler.backends.triton import GROUP
from tnlearn.compiler.ir import Node, walk
from tnlearn.ops.conv.shape import ConvShape
from tnlearn.ops.conv.tuning import ROWS, cells
from tnlearn.runtime.tiles import cdiv

_ARITHMETIC = ("const", "var", "add", "sub", "mul", "neg", "pow", "abs", "relu")


@lru_cache(maxsize=4096)
def route(layer: ConvShape, nodes: Sequence[Node], backward: bool) -> str:
    """The faster route for one pass over the terms `nodes`. Both keep only x, so the two passes may differ.

    Fusing saves the expansion's traffic. But cuDNN multiplies faster, and a fused kernel takes each term once for
    each tap. So fusing wins while there are few products for each element moved.
    """
    if layer.terms > 16:  # too slow to compile
        return "expand"
    if layer.is_depthwise:
        return "fused"
    x_pixels, y_pixels = math.prod(layer.size), math.prod(layer.output_shape(1)[2:])
    pixels = x_pixels if layer.geometry.transposed else y_pixels
    products = pixels * math.prod(layer.kernel) * layer.n_in * layer.n_out * _waste(layer, backward)
    work = products / (x_pixels * layer.n_in + y_pixels * layer.n_out)
    busy = pixels / (cdiv(pixels, ROWS) * ROWS)  # a tile holds one image, however small
    cost = (work + 16) / busy * _cost_of_terms(layer, nodes)
    return "fused" if cost <= _limit(layer, backward) else "expand"


def _limit(layer: ConvShape, backward: bool) -> int:
    """The most products for each element, and term, at which fusing won."""
    if not layer.fast and layer.is_pointwise:  # cuDNN hands these to cuBLAS
        return (136 if backward else 96) if layer.itemsize == 4 else (0 if backward else 32)
    if not layer.fast:
        return 164 if layer.itemsize == 4 else 90  # the most that was measured, where fusing still won
    if min(layer.n_in, layer.n_out) < 8:  # cuDNN has no good kernel for so few channels
        return 256
    if backward:
        return 192 if layer.channels_last else 136
    return 320 if layer.channels_last else 256


def _waste(layer: ConvShape, backward: bool) -> float:
    """How many times over a pass multiplies, counting the taps that a stride makes a kernel mask."""
    if backward == layer.geometry.transposed:
        return 1
    axes = zip(layer.kernel, layer.geometry.stride, cells(layer, "grad_input" if backward else "forward"))
    waste = math.prod(cdiv(k, s) * s / k if in_cells else s for k, s, in_cells in axes)
    return (1 + waste) / 2 if backward else waste  # the weight's gradient has none


def _cost_of_terms(layer: ConvShape, nodes: Sequence[Node]) -> float:
    """How much more these terms cost a fused kernel than do those measured: two cheap ones and a sine."""
    functions = sum(node.op not in _ARITHMETIC for node in walk(nodes))
    # Past one loop's worth of terms, x and dy are read again.
    return max(1, (1 + 3 * functions / layer.terms) / 2) * (1.5 if layer.terms > GROUP else 1)


def transposes(layer: ConvShape, batch: int) -> bool:
    """Whether the expand route gives cuDNN channels-last tensors, though the layer's are channels-first."""
    gains = layer.fast and layer.geometry.groups == 1 and not layer.is_pointwise
    return gains and not layer.channels_last and is_large(layer, batch)


def is_large(layer: ConvShape, batch: int) -> bool:
    """Whether a quicker pass over the tensors is worth one more launch."""
    return batch * math.prod(layer.size) * layer.geometry.groups * layer.n_in >= 1 << 21
