"""The launches of a linear layer for a GPU that need not be present, found by running it on meta tensors."""

from typing import Any

import torch

from tnlearn.ops import linear_products
from tnlearn.ops.linear import op as linear_op
from tnlearn.ops.products import Products
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.gpus import Gpu
from tnlearn.runtime.offline.child import Launch
from tnlearn.runtime.offline.resources import Recorder
from tnlearn.runtime.tiles import Shape


def rehearse(
    kernels: Basis | Products,
    gpu: Gpu,
    route: str,
    fast: bool,
    dtype: torch.dtype,
    rows: int,
    n_in: int,
    n_out: int,
) -> list[Launch]:
    """The launches of forward, of backward for the input alone, and of backward for everything."""
    recorder = Recorder(kernels, gpu)
    blocks = kernels.size if isinstance(kernels, Basis) else len(kernels.block_terms)
    shape = Shape(gpu, dtype.itemsize, dtype.itemsize, fast, blocks, n_in, n_out)
    x, weight, bias = (
        torch.empty(size, dtype=dtype, device="meta")
        for size in [(rows, n_in), (n_out, blocks * n_in), (n_out,)]
    )
    passes: Any
    if isinstance(kernels, Products):
        passes = linear_products.passes(recorder, kernels, route, shape, rows, keep=True)
        y, *kept = passes.forward(x, weight, bias)
    else:
        passes = linear_op.passes(recorder, route, shape, x.shape[:1])
        y, kept = passes.forward(x, weight, bias), []
    for needs in [(True, False, False), (True, True, True)]:
        passes.backward(needs, y, x, weight, *kept)
    return recorder.launches
