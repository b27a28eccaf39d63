"""Layers under the parts of torch that hold on to their tensors."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import tnlearn
from tests.support import DEVICE, ROUTES, assert_near, guarded_launches, value_and_grads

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


@pytest.mark.parametrize("name", ["linear", "depthwise", "LSTM"])
def test_no_kernel_reads_a_weight_that_shrank_after_the_forward_pass(name):
    make, shape = LAYERS[name]
    layer, x = make(**OPTIONS), torch.randn(shape, device=DEVICE, dtype=torch.float64, requires_grad=True)
    with tnlearn.backend("fused"):
        y = tree_leaves(layer(x))[0]
    for parameter in layer.parameters():
        parameter.data = parameter.data[:1].clone()
    with guarded_launches() as launched, pytest.raises(RuntimeError):
        y.sum().backward()
    assert not launched


class Wrapper(torch.Tensor):
    """A tensor with no memory of its own, as the result of an asynchronous collective is."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.inner, (args, kwargs or {}))
        return func(*args, **kwargs)


# Each gives a tensor whose memory does not hold its values, and a plain one with those values.
LAZY = {
    "zero": lambda t: (torch._efficientzerotensor(t.shape, dtype=t.dtype, device=t.device), 0 * t),
    "negated": lambda t: (torch._neg_view(t), -t),
    "wrapper": lambda t: (Wrapper(t), t),
}


@pytest.mark.parametrize("route", ["fused", "expand"])
@pytest.mark.parametrize("kind", LAZY)
def test_inputs_and_gradients_whose_memory_does_not_hold_their_values(call_and_input, kind, route):
    call, x = call_and_input
    with torch.no_grad():
        (lazy_x, plain_x), (lazy_grad, plain_grad) = LAZY[kind](x), LAZY[kind](torch.randn_like(call(x)))
    expected = value_and_grads(call, [plain_x], plain_grad)
    with tnlearn.backend(route):
        assert_near(call(lazy_x), expected[0])
        assert_near(value_and_grads(call, [plain_x], lazy_grad)[1], expected[1])


@pytest.mark.parametrize("kind", LAZY)
def test_a_bias_whose_memory_does_not_hold_its_values(kind):
    layer = tnlearn.TNLinear(4, 3, **OPTIONS)
    x, (lazy, plain) = layer.weight.new_ones(2, 4), LAZY[kind](layer.bias.detach())
    with tnlearn.backend("fused"):
        assert_near(*(torch.func.functional_call(layer, {"bias": bias}, x) for bias in (lazy, plain)))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("name", "sizes", "shape", "products"),
    [
        ("TNLinear", (32, 16), (11_000, 32), 11_000 * 32 * 16),
        ("TNConv2d", (4, 5, 3), (2, 4, 8, 8), 2 * 6 * 6 * 9 * 4 * 5),
        ("TNGRU", (4, 5), (6, 2, 4), 6 * 2 * (4 + 5) * 3 * 5),
    ],
)
def test_a_flop_counter_sees_the_products_of_every_term(name, sizes, shape, products, route):
    layer = getattr(tnlearn, name)(*sizes, **OPTIONS)
    inputs = [torch.ones(size, device=DEVICE, dtype=torch.float64) for size in (shape, (1, 2, 5))]
    with tnlearn.backend(route), FlopCounterMode(display=False) as counter:
        y = tree_leaves(layer(*(x.requires_grad_() for x in inputs[: 2 if name == "TNGRU" else 1])))[0]
        assert counter.get_total_flops() == 2 * 3 * products
        y.sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 3 * products
