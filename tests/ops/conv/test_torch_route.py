"""The torch route in several chunks, against float64: each form of the products, and each set of gradients."""

import pytest
import torch

import tnlearn
from tests.ops.conv.test_op import case
from tests.support import assert_near, check_each_set_of_gradients
from tnlearn.ops import op
from tnlearn.ops.conv import builtin, torch_route

CONVOLUTIONS = {
    "few channels": case((7, 3, 9, 6), 5, 3, 2, 1, extra=1),
    "few channels, channels-last": case((7, 3, 9, 6), 5, 3, padding=1, channels_last=True),
    "few channels, one term": case((7, 1, 5, 6), 1, 2, expression="log(abs(x))"),
    "signal": case((7, 4, 33), 6, 4, padding=1, extra=1),
    "signal, one output": case((7, 2, 12), 1, 3),
    "volume": case((7, 2, 4, 5, 3), 3, 2),
    "1x1": case((7, 16, 3, 5), 4, 1),
    "groups": case((7, 6, 5, 4), 4, 2, groups=2, channels_last=True),
    "depthwise": case((7, 3, 5, 4), 6, 2, groups=3),
    "transposed": case((7, 4, 5), 6, 3, 2, groups=2, transposed=True),
}


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(op, "SMALL", 0)
    monkeypatch.setattr(torch_route, "_cuts", lambda *_: [2, 3])
    with tnlearn.backend("torch"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, dtype):
    chosen = CONVOLUTIONS[name]
    check_each_set_of_gradients(chosen.ours, chosen.expected, chosen.tensors(dtype))


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_one_chunk_has_the_layout_of_the_input_and_may_be_overwritten(monkeypatch, name):
    monkeypatch.setattr(torch_route, "_cuts", lambda *_: [])
    chosen = CONVOLUTIONS[name]
    tensors = [tensor.requires_grad_() for tensor in chosen.tensors()]
    y = chosen.ours(*tensors)
    assert builtin.dense(y, chosen.channels_last) is y
    assert_near(y.relu_(), chosen.expected(*(tensor.double() for tensor in tensors)).relu())
