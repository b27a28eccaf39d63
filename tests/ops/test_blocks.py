"""The torch route in several blocks, against float64: each form of the products, and each set of gradients."""

import itertools
import mmap
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import tnlearn
from tests.ops.test_conv import case
from tests.support import DEVICE, assert_near
from tnlearn.ops import op
from tnlearn.ops.conv import builtin
from tnlearn.ops.conv import torch_route as conv_blocks
from tnlearn.ops.linear import torch_route as linear_blocks

NEEDS = [needs for needs in itertools.product([False, True], repeat=3) if any(needs)]
CONVOLUTIONS = {
    "few channels": case((7, 3, 9, 6), 5, 3, 2, 1, extra=1),
    "few channels, channels-last": case((7, 3, 9, 6), 5, 3, padding=1, last=True),
    "few channels, one term": case((7, 1, 5, 6), 1, 2, expression="log(abs(x))"),
    "signal": case((7, 4, 33), 6, 4, padding=1, extra=1),
    "signal, one output": case((7, 2, 12), 1, 3),
    "volume": case((7, 2, 4, 5, 3), 3, 2),
    "1x1": case((7, 16, 3, 5), 4, 1),
    "groups": case((7, 6, 5, 4), 4, 2, groups=2, last=True),
    "depthwise": case((7, 3, 5, 4), 6, 2, groups=3),
    "transposed": case((7, 4, 5), 6, 3, 2, groups=2, transposed=True),
}


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(op, "SMALL", 0)
    monkeypatch.setattr(linear_blocks, "_block_rows", lambda *_: 16)
    monkeypatch.setattr(conv_blocks, "_cuts", lambda *_: [2, 3])
    with tnlearn.backend("torch"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def check_each_set_of_gradients(ours, expected, tensors):
    exact = [tensor.double().detach().requires_grad_() for tensor in tensors]
    y = expected(*exact)
    dy = torch.randn_like(y).to(tensors[0].dtype)
    grads = torch.autograd.grad(y, exact, dy.double())
    for needs in NEEDS:
        inputs = [tensor.detach().requires_grad_(need) for tensor, need in zip(tensors, needs)]
        got = ours(*inputs)
        assert_near(got, y)
        got.backward(dy)
        for tensor, grad in itertools.compress(zip(inputs, grads), needs):
            assert_near(tensor.grad, grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("n_in", [3, 20])
def test_linear(dtype, n_in):
    check_each_set_of_gradients(
        tnlearn.compile("x + x**2 + tanh(x)").linear,
        lambda x, *parameters: F.linear(torch.cat([x, x**2, x.tanh()], 1), *parameters),
        [torch.randn(shape).to(DEVICE, dtype) for shape in [(50, n_in), (7, 3 * n_in), (7,)]],
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, dtype):
    chosen = CONVOLUTIONS[name]
    check_each_set_of_gradients(chosen.ours, chosen.expected, chosen.tensors(dtype))


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_one_block_has_the_layout_of_the_input_and_may_be_overwritten(monkeypatch, name):
    monkeypatch.setattr(conv_blocks, "_cuts", lambda *_: [])
    chosen = CONVOLUTIONS[name]
    tensors = [tensor.requires_grad_() for tensor in chosen.tensors()]
    y = chosen.ours(*tensors)
    assert builtin.dense(y, chosen.last) is y
    assert_near(y.relu_(), chosen.expected(*(tensor.double() for tensor in tensors)).relu())


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="concerns glibc's malloc")
@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages")
def test_a_new_process_keeps_its_temporaries_and_asks_for_huge_pages():
    script = """
import resource, torch
from tnlearn.ops.pages import prepared
output = prepared(torch.empty(1 << 23))
for _ in range(8):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    temporaries = [bytearray(1 << 22) for _ in range(6)]
    del temporaries
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before, " hg" in open("/proc/self/smaps").read())
"""
    faults, advised = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert int(faults) < (1 << 22) // mmap.PAGESIZE
    assert advised == "True"
