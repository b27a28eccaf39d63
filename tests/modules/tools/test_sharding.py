"""Under FSDP2 and tensor parallelism, two processes compute what one does."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import tnlearn
from tests.data.released.write_layers import KINDS, PLAIN, PRODUCT, output_of
from tests.support import assert_near

LEARNED = "x + sin(a*x) + fourier(x, 2, learn=True); a=2"
OTHERS = {"linear": PRODUCT, "conv2d": PRODUCT, "mlp": LEARNED, "conv1d": LEARNED, "messages": LEARNED}


def assert_same_step(sharded, whole, inputs):
    got, want = (output_of(model, inputs) for model in (sharded, whole))
    assert_near(got, want, 1e-5)
    got.square().sum().backward()
    want.square().sum().backward()
    gathered = [getattr(p.grad, "full_tensor", p.grad.clone)().flatten() for p in sharded.parameters()]
    assert_near(torch.cat(gathered), torch.cat([p.grad.flatten() for p in whole.parameters()]), 1e-5)


def check_fsdp(mesh):
    from torch.distributed.fsdp import fully_shard

    for kind, (build, shapes) in KINDS.items():
        sharded = copy.deepcopy(whole := build(OTHERS.get(kind, PLAIN)))
        for layer in reversed(list(sharded.modules())):
            if layer is sharded or isinstance(layer, tnlearn.TNLinear | tnlearn.TNConv1d):
                fully_shard(layer, mesh=mesh, reshard_after_forward=True)
        assert_same_step(sharded, whole, [torch.randn(s) if isinstance(s, tuple) else s for s in shapes])
    empty = fully_shard(tnlearn.TNLinear(4, 4, LEARNED, device="meta"), mesh=mesh).to_empty(device="cpu")
    empty.reset_parameters()
    assert empty.inner["a"].full_tensor().tolist() == [2] * 4 and 0.4 < empty.weight.full_tensor().max() < 0.9
    sharded = copy.deepcopy(whole := tnlearn.TNMLP((3, 4, 2), "tanh", PLAIN))
    for layer in (*sharded.layers, sharded):
        fully_shard(layer, mesh=mesh)
    with tnlearn.backend("fused" if not torch.cuda.is_available() else "torch"):
        assert_same_step(sharded, whole, [torch.randn(5, 3)])


def check_tensor_parallelism(mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def split(model):
        return parallelize_module(
            copy.deepcopy(model), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}
        )

    def pair(expression):
        return nn.Sequential(
            tnlearn.TNLinear(4, 6, expression), nn.Tanh(), tnlearn.TNLinear(6, 4, expression)
        )

    for expression in ("x", PLAIN, "x + cos(x)", "x + chebyshev(tanh(x), 3)"):
        assert_same_step(split(whole := pair(expression)), whole, [torch.randn(5, 4)])
    for expression in ("sin(x)", PRODUCT):
        with pytest.raises(NotImplementedError, match=r"only support nn\.Linear"):
            split(pair(expression))
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        split(pair("x + fourier(x, 2)"))(torch.randn(5, 4))
    with pytest.raises(KeyError, match="parameter name can"):
        split(pair(LEARNED))


def one_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    check_fsdp(mesh)
    check_tensor_parallelism(mesh)
    torch.distributed.barrier()
    os._exit(0)  # gloo's threads can abort a Python that is shutting down


def test_two_processes_against_one(tmp_path):
    root = Path(__file__).parents[3]
    command = [sys.executable, "-m", "tests.modules.tools.test_sharding", tmp_path]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=root) for rank in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0]


if __name__ == "__main__":
    one_rank(int(sys.argv[2]), sys.argv[1])
