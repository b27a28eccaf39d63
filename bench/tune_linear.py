"""The measurements behind the linear tiles and routes: python -m bench.tune_linear [bf16 ROWS IN OUT [TERMS]].

With a layer it sweeps that layer's tiles; without one, it compares the routes. It needs a GPU.
"""

import contextlib
import functools
import itertools
import sys
from unittest import mock

import torch

import tnlearn
from bench.sweep import NEEDS, show
from bench.test_linear import BASES
from tnlearn.compiler.backends.triton import GROUP
from tnlearn.ops.linear import op as linear_op
from tnlearn.ops.linear import tuning
from tnlearn.runtime.tiles import Tile, cover

PRECISIONS = {"bf16": (torch.bfloat16, True), "tf32": (torch.float32, True), "fp32": (torch.float32, False)}
PRECISIONS["fp64"] = (torch.float64, False)


@functools.lru_cache(1)
def tensors(dtype, terms, rows, n_in, n_out):
    shapes = [(rows, n_in), (n_out, terms * n_in), (n_out,), (rows, n_out)]
    return [torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes]


def prepare(layer, what, tile=None):
    """`what` is a route, for all of forward and backward, or one fused pass to run with `tile`."""
    precision, terms, rows, n_in, n_out = layer
    (dtype, fast), basis = PRECISIONS[precision], tnlearn.compile(BASES[terms][0]).basis
    x, weight, bias, dy = tensors(dtype, *layer[1:])
    torch.set_float32_matmul_precision("high" if fast else "highest")
    shape = tuning.LinearShape(basis.gpu(x.device), dtype.itemsize, dtype.itemsize, fast, terms, n_in, n_out)
    chosen = {what.replace("both", "grad_weight"): lambda _: tile, "shares_pass": lambda *_: what == "both"}
    with mock.patch.multiple(tuning, **chosen) if tile else contextlib.nullcontext():
        passes = linear_op.passes(basis, "fused" if tile else what, shape, torch.Size([rows]))

    def run():
        if what not in NEEDS:
            passes.forward(x, weight, bias)
        if what != "forward":
            passes.backward(NEEDS.get(what, NEEDS["both"]), dy, x, weight)

    return run


def tile_jobs(precision, rows, n_in, n_out, terms=3):
    layer = (precision, int(terms), int(rows), int(n_in), int(n_out))
    n_in, n_out = cover(layer[3], 64), cover(layer[4], 128)
    widths = [cols for cols in (16, 32, 64) if n_in // 2 <= cols <= n_in]
    for rows, cols, warps in itertools.product((64, 128), widths, (4, 8)):
        if rows >= 16 * warps:
            yield layer, "forward", Tile(rows, cols, n_out, warps, 3)
            yield layer, "grad_input", Tile(rows, cols, min(n_out, 64), warps, 3)
    for rows, cols, what in itertools.product((16, 32), widths, ("grad_weight", "both")):
        if what != "both" or layer[1] <= GROUP:
            yield layer, what, Tile(rows, cols, n_out, cols // 16, 3)


def route_jobs():
    widths = [(4, 4), (32, 32), (64, 64), (256, 16), (16, 256), (128, 128), (64, 256), (256, 256)]
    layers = [(name, 3, (1 << 24) // max(pair), *pair) for name in ("bf16", "fp32") for pair in widths]
    layers += [(name, 3, (1 << 24) // n, n, n) for name in ("tf32", "fp64") for n in (32, 128)]
    layers += [("bf16", terms, (1 << 24) // n, n, n) for terms in (1, 8, 32) for n in (32, 128)]
    layers += [(name, 3, rows, 4096, 32) for name in ("bf16", "fp32") for rows in (128, 4096)]
    return [(layer, route) for layer in layers for route in ("fused", "expand")]


if __name__ == "__main__":
    show(prepare, tile_jobs(*sys.argv[1:]) if sys.argv[1:] else route_jobs())
