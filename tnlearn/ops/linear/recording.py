"""The launches of a linear layer for a GPU that need not be present, found by running it on meta tensors."""

import torch
from torch import Tensor

from tnlearn.ops.linear.op import passes
from tnlearn.ops.linear.tuning import LinearShape
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.gpus import Gpu
from tnlearn.runtime.offline.child import Launch
from tnlearn.runtime.offline.resources import Recorder


def record_launches(
    basis: Basis, gpu: Gpu, route: str, fast: bool, dtype: torch.dtype, rows: int, n_in: int, n_out: int
) -> list[Launch]:
    """The launches of forward, of backward for the input alone, and of backward for everything."""
    recorder = Recorder(basis, gpu)
    shape = LinearShape(gpu, dtype.itemsize, dtype.itemsize, fast, basis.blocks, n_in, n_out)
    sizes = [(rows, n_in), (n_out, basis.blocks * n_in), (n_out,), (basis.description.learned_rows[-1], n_in)]
    x, weight, bias, learned = (torch.empty(size, dtype=dtype, device="meta") for size in sizes)
    layer, inner = passes(recorder, route, shape, x.shape[:1]), learned if basis.learns else None
    kept: list[Tensor] = []
    y = layer.forward(x, weight, bias, inner, kept)
    for needs in [(True, False, False, False), (True, True, True, True)]:
        layer.backward(needs, y, x, weight, inner, *kept)
    return recorder.launches
