"""The measurements behind the convolutions' tiles and routes: python -m bench.tune_conv [LAYER PRECISION first|last].

With a layer it tries the neighbours of that layer's tiles; without one, it compares the routes. It needs a GPU.
"""

import contextlib
import functools
import sys
from unittest import mock

import torch

import tnlearn
from bench.sweep import NEEDS, show
from bench.test_conv import EXPRESSION, SHAPES, Shape
from tnlearn.ops.conv import builtin, launches, routes, tuning
from tnlearn.ops.conv import op as conv_op
from tnlearn.ops.conv.geometry import Geometry
from tnlearn.ops.conv.shape import ConvShape
from tnlearn.runtime.gpus import gpu_of
from tnlearn.runtime.router import is_fast

LAYERS = {
    **SHAPES,
    "8 channels": Shape((0, 128), 8, 8, (112, 112), 3),
    "16 channels": Shape((0, 512), 16, 16, (32, 32), 3),
    "32 channels": Shape((0, 128), 32, 32, (56, 56), 3),
    "48 channels": Shape((0, 128), 48, 48, (40, 40), 3),
    "small images": Shape((0, 4096), 16, 16, (8, 8), 3),
    "strided": Shape((0, 128), 32, 64, (56, 56), 3, 2),
    "narrowing": Shape((0, 64), 64, 3, (112, 112), 3),
    "1x1 narrow": Shape((0, 128), 16, 96, (56, 56), 1),
    "1x1 to 128": Shape((0, 128), 512, 128, (28, 28), 1),
    "1x1 to 256": Shape((0, 128), 64, 256, (56, 56), 1),
    "1x1 late": Shape((0, 128), 1024, 256, (14, 14), 1),
    "depthwise strided": Shape((0, 128), 96, 96, (56, 56), 3, 2, 96),
    "depthwise 7x7": Shape((0, 128), 384, 384, (14, 14), 7, 1, 384),
    "grouped": Shape((0, 64), 128, 128, (56, 56), 3, 1, 32),
    "wide signal": Shape((0, 64), 64, 64, (4096,), 5),
    "transposed to 3": Shape((0, 128), 64, 3, (64, 64), 4, 2, transposed=True),
    "patches": Shape((0, 128), 3, 192, (224, 224), 16, 16),
}
KERNELS = ("forward", "grad_input", "grad_weight")


@functools.lru_cache(1)
def tensors(name, precision, layout, device="cuda"):
    """A layer's description, then x, the weight, the bias and dy."""
    shape, channels_last = LAYERS[name], layout == "last"
    torch.backends.cudnn.conv.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    dtype = "float32" if precision == "tf32" else precision
    module = shape.make(
        tnlearn, "TN", symbolic_expression=EXPRESSION, device=device, dtype=getattr(torch, dtype)
    )
    axes = (module.stride, module.dilation, module.padding, module.output_padding)
    geometry, weight = (
        Geometry(*axes, shape.groups, shape.transposed),
        builtin.dense(module.weight.data, channels_last),
    )
    x = builtin.empty(weight, (shape.batches[1], shape.n_in, *shape.size), channels_last).normal_()
    dy = builtin.empty(weight, geometry.output_shape(x.shape, weight.shape), channels_last).normal_()
    fast, groups = is_fast(weight.dtype, conv=True), shape.groups
    sizes = (
        module.kernel_size,
        shape.size,
        shape.n_in // groups,
        shape.n_out // groups,
        module.neuron.blocks,
    )
    layer = ConvShape(gpu_of(x.device), geometry, *sizes, channels_last, x.itemsize, x.itemsize, fast)
    return layer, x, weight, module.bias.data, dy


def prepare(case, what, route, choice=None):
    """One pass on one route. `choice` is a fused kernel's tile, or whether the expand route transposes."""
    (layer, x, weight, bias, dy), basis = tensors(*case), tnlearn.compile(EXPRESSION).basis
    module, chosen = tuning, "depthwise" if layer.is_depthwise else what
    if route == "expand":
        module, chosen = routes, "transposes"
    launches.setup_of.cache_clear()
    with contextlib.nullcontext() if choice is None else mock.patch.object(module, chosen, lambda *_: choice):
        passes = conv_op.passes(basis, route, route, layer, len(x))
    if what == "forward":
        return lambda: passes.forward(x, weight, bias)
    return lambda: passes.backward(NEEDS[what], dy, x, weight)


def neighbours(tile, what, depthwise):
    rows, cols, outs, warps, _ = tile
    if depthwise:  # `outs` counts the channels; so does `cols`, but in the weight's gradient
        for pixels, channels in [
            (2 * rows, outs),
            (rows // 2, outs),
            (rows, 2 * outs),
            (2 * rows, outs // 2),
        ]:
            yield tile._replace(rows=pixels, outs=channels, cols=cols if what == "grad_weight" else channels)
        return
    yield from (tile._replace(rows=2 * rows), tile._replace(rows=rows // 2), tile._replace(stages=1))
    if what == "grad_weight":
        yield tile._replace(cols=max(16, cols // 2), warps=max(1, warps // 2))
    else:
        yield tile._replace(outs=2 * outs) if what == "grad_input" else tile._replace(cols=16)


def tile_jobs(*case):
    layer = tensors(*case, "meta")[0]
    for what in KERNELS:
        setup = launches.setup_of(layer, what)
        for tile in dict.fromkeys([setup.tile, *neighbours(setup.tile, what, layer.is_depthwise)]):
            yield case, what, "fused", (tile, setup.args[-1])


def route_jobs(*case):
    for what in ("forward", *NEEDS):
        yield case, what, "fused", None
        yield case, what, "expand", False
        if case[2] == "first":
            yield case, what, "expand", True


if __name__ == "__main__":
    cases = [
        (name, dtype, "first") for name in LAYERS for dtype in ("bfloat16", "tf32", "float32", "float64")
    ]
    cases += [(name, "bfloat16", "last") for name, shape in LAYERS.items() if len(shape.size) > 1]
    show(
        prepare,
        tile_jobs(*sys.argv[1:]) if sys.argv[1:] else [job for case in cases for job in route_jobs(*case)],
    )
