"""The launches of a linear layer for a GPU that need not be present, found by running it on meta tensors."""

import torch

from tnlearn.ops import linear, linear_products
from tnlearn.ops.products import Products
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.gpus import Gpu
from tnlearn.runtime.offline import Launch
from tnlearn.runtime.resources import Recorder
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
    recorder, blocks = (
        Recorder(kernels, gpu),
        kernels.size if isinstance(kernels, Basis) else len(kernels.block_terms),
    )
    shape = Shape(gpu, dtype.itemsize, dtype.itemsize, fast, blocks, n_in, n_out)
    x, weight, bias = (
        torch.empty(size, dtype=dtype, device="meta")
        for size in [(rows, n_in), (n_out, blocks * n_in), (n_out,)]
    )
    if isinstance(kernels, Products):
        products = linear_products.passes(recorder, kernels, route, shape, rows, keep=True)
        (y, *kept), backward = products.forward(x, weight, bias), products.backward
    else:
        plain = linear.passes(recorder, route, shape, x.shape[:1])
        y, kept, backward = plain.forward(x, weight, bias), [], plain.backward
    backward((True, False, False), y, x, weight, *kept)
    backward((True, True, True), y, x, weight, *kept)
    return recorder.launches
