"""The torch route in several blocks, against float64: each form of the products, and each set of gradients."""

import pytest
import torch
import torch.nn.functional as F

import tnlearn
from tests.support import DEVICE, check_each_set_of_gradients
from tnlearn.ops import op
from tnlearn.ops.linear import torch_route as linear_blocks


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(op, "SMALL", 0)
    monkeypatch.setattr(linear_blocks, "_chunk_rows", lambda *_: 16)
    with tnlearn.backend("torch"):
        yield


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("n_in", [3, 20])
def test_linear(dtype, n_in):
    check_each_set_of_gradients(
        tnlearn.compile("x + x**2 + tanh(x)").linear,
        lambda x, *parameters: F.linear(torch.cat([x, x**2, x.tanh()], 1), *parameters),
        [torch.randn(shape).to(DEVICE, dtype) for shape in [(50, n_in), (7, 3 * n_in), (7,)]],
    )
