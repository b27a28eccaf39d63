"""The measurements behind the linear tiles and routes: python -m bench.tune_linear tiles|routes, on a GPU."""

import functools
import itertools
import sys
from unittest import mock

import torch

import tnlearn
from bench.sweep import sweep
from bench.test_linear import BASES
from tnlearn.ops import linear
from tnlearn.runtime import tiles
from tnlearn.runtime.tiles import Tile, cover

PRECISIONS = {"bf16": (torch.bfloat16, True), "tf32": (torch.float32, True), "fp32": (torch.float32, False)}
PRECISIONS["fp64"] = (torch.float64, False)
NEEDS = {"grad_input": (True, False, False), "grad_weight": (False, True, True), "both": (True, True, True)}


@functools.lru_cache(1)
def tensors(dtype, terms, rows, n_in, n_out):
    shapes = [(rows, n_in), (n_out, terms * n_in), (n_out,), (rows, n_out)]
    return [torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes]


def prepare(layer, what, tile=None):
    """`what` is a route, for all of forward and backward, or one fused pass to run with `tile`."""
    (dtype, fast), basis = PRECISIONS[layer[0]], tnlearn.compile(BASES[layer[1]][0]).basis
    x, weight, bias, dy = tensors(dtype, *layer[1:])
    route = "fused" if tile else what
    torch.set_float32_matmul_precision("high" if fast else "highest")

    def run():
        if what not in NEEDS:
            linear.forward(basis, route, fast, x, weight, bias)
        if what != "forward":
            linear.backward(basis, route, fast, NEEDS.get(what, NEEDS["both"]), dy, x, weight)

    return mock.patch.object(tiles, what.replace("both", "grad_weight"), lambda _: tile)(run) if tile else run


def tile_jobs():
    fast = [(1 << 20, 32, 32), (1 << 20, 50, 30), (1 << 19, 64, 64), (1 << 18, 128, 128), (1 << 17, 512, 64)]
    layers = [("bf16", 3, *shape) for shape in fast] + [("tf32", 3, *fast[2]), ("fp32", 3, *fast[0])]
    for layer in layers:
        yield from ((layer, route) for route in ("fused", "expand"))
        n_in, n_out = cover(layer[3], 128), cover(layer[4], 128)
        narrow, strict = n_in == 32, layer[0] == "fp32"
        for rows, cols, warps in itertools.product((64, 128), (16, 32) if strict else (32, 64), (4, 8)):
            if cols <= n_in:
                warps //= 2 if narrow else 1
                yield layer, "forward", Tile(rows, cols, n_out, warps, 3)
                yield layer, "grad_input", Tile(rows, cols, 16 if strict else min(n_out, 64), warps, 3)
        for rows, cols, warps in itertools.product(
            (16, 32, 64) if strict else (32, 64, 128), (16, 32, 64), (1, 2, 4, 8)
        ):
            if cols <= n_in and 16 <= cols * n_out // (32 * warps) * 2 <= 128 and rows * cols <= 2048 * warps:
                yield layer, "both", Tile(rows, cols, n_out, warps, 3)
                if cols == min(n_in, 64):
                    yield layer, "grad_weight", Tile(rows, cols, n_out, warps, 3)


def route_jobs():
    widths = [(8, 8), (32, 32), (64, 64), (256, 16), (16, 256), (128, 128), (512, 64), (64, 256), (256, 256)]
    layers = [(name, 3, (1 << 24) // max(pair), *pair) for name in PRECISIONS for pair in widths]
    layers += [
        (name, terms, 1 << 18, n, n) for name in ("bf16", "fp32") for terms in (1, 8) for n in (32, 64, 128)
    ]
    layers += [
        (name, 3, rows, n, 32) for name in ("bf16", "fp32") for rows in (128, 4096) for n in (64, 4096)
    ]
    return [(layer, route) for layer in layers for route in ("fused", "expand")]


if __name__ == "__main__":
    jobs = [job for name in sys.argv[1:] for job in {"tiles": tile_jobs, "routes": route_jobs}[name]()]
    for (layer, what, *tile), result in sweep(prepare, jobs):
        print(
            *layer,
            what,
            *(tile[0] if tile else ()),
            f"{result:.1f}" if isinstance(result, float) else repr(result),
        )
