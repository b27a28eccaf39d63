"""Layers under the parts of torch that hold on to their tensors."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tnlearn
from tests.support import DEVICE, ROUTES, assert_near, value_and_grads

OPTIONS = {"symbolic_expression": "x + x**2 + cos(x)", "device": DEVICE, "dtype": torch.float64}
LAYERS = {
    "linear": (partial(tnlearn.TNLinear, 4, 3), (2, 4)),
    "depthwise": (partial(tnlearn.TNConv2d, 4, 4, 2, groups=4), (2, 4, 3, 3)),
    "RNN cell": (partial(tnlearn.TNRNNCell, 4, 3), (2, 4)),
    "LSTM cell": (partial(tnlearn.TNLSTMCell, 4, 3), (2, 4)),
    "GRU cell": (partial(tnlearn.TNGRUCell, 4, 3), (2, 4)),
    "LSTM": (partial(tnlearn.TNLSTM, 4, 3), (2, 2, 4)),
}


@pytest.fixture(params=LAYERS)
def call_and_input(request):
    make, shape = LAYERS[request.param]
    layer = make(**OPTIONS)
    return lambda x: tree_leaves(layer(x))[0], torch.randn(shape, device=DEVICE, dtype=torch.float64)


def test_selective_checkpointing_may_keep_the_products(call_and_input):
    (call, x), aten = call_and_input, torch.ops.aten
    products = [aten.mm.default, aten.addmm.default, aten.convolution.default]
    contexts = partial(create_selective_checkpoint_contexts, products)
    checkpointed = partial(checkpoint, call, use_reentrant=False, context_fn=contexts)
    for got, want in zip(value_and_grads(checkpointed, [x]), value_and_grads(call, [x])):
        assert_near(got, want)


@pytest.mark.parametrize("route", ROUTES)
def test_an_input_that_outlived_its_transform(call_and_input, route):
    (call, x), leaked = call_and_input, []
    torch.func.grad(lambda x: leaked.append(x) or x.sum())(x)
    with tnlearn.backend(route):
        assert_near(call(leaked[0]), call(x))
