"""The 1x1 convolutions that "auto" runs as native linear layers."""

import pytest
import torch

import tnlearn
from tests.modules import test_conv
from tests.modules.contract import EXPRESSION
from tests.support import DEVICE
from tnlearn.ops.conv import builtin, op

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="these layers are built on the GPU")


@pytest.fixture(autouse=True)
def _small_inputs_count_as_large(monkeypatch):
    monkeypatch.setattr(op, "_SMALL_1X1", 0)
    monkeypatch.setattr(builtin, "_SMALL_COPY", 0)


class TestConv2d(test_conv.TestConv2d):
    test_torch_compile = None  # a compiled layer is not native

    @pytest.fixture
    def route(self):
        return "auto"

    def options(self):
        return {"kernel_size": 1}


@pytest.mark.parametrize(("rank", "channels_last"), [(1, False), (2, False), (2, True), (3, True)])
def test_the_values_are_the_twins_and_the_layout_is_the_inputs(rank, channels_last):
    name = f"Conv{rank}d"
    layer = test_conv.ours(name)(5, 7, 1, symbolic_expression=EXPRESSION)
    x = builtin.dense(torch.randn(3, 5, *(6, 2, 4)[:rank]), channels_last)
    assert layer.route(x) == "native"
    project = test_conv.projection(name, layer, {"kernel_size": 1})
    test_conv.assert_layer_is(layer, test_conv.three_terms(project), x)
    y = layer(x).relu_()
    assert builtin.dense(y, channels_last).stride() == y.stride()


@pytest.mark.parametrize("options", [{"stride": 2}, {"padding": 1}, {"groups": 2}, {"kernel_size": (1, 2)}])
def test_other_small_convolutions_stay_in_torch(options):
    layer = tnlearn.TNConv2d(4, 4, **{"kernel_size": 1, **options}, symbolic_expression=EXPRESSION)
    assert layer.route(torch.randn(2, 4, 3, 3)) == "torch"


@pytest.mark.parametrize(("expression", "kernel"), [(EXPRESSION, 1), ("x + chebyshev(x, 2)", 3)])
@pytest.mark.parametrize(("out", "size"), [(1, (4, 5)), (3, (1, 1)), (3, (1,))])
def test_one_channel_or_pixel_does_not_turn_later_layers_channels_last(expression, kernel, out, size):
    name, x = f"Conv{len(size)}d", torch.randn(2, 4, *size)
    layer = test_conv.ours(name)(4, out, kernel, padding="same", symbolic_expression=expression)
    assert layer(x).stride() == getattr(torch.nn, name)(4, out, 1)(x).stride()


@pytest.mark.parametrize("channels_last", [False, True])
def test_an_output_made_without_gradients_can_gain_them_in_place(channels_last):
    layer = tnlearn.TNConv2d(4, 3, 1, symbolic_expression=EXPRESSION)
    x, shift = builtin.dense(torch.randn(1, 4, 2, 5), channels_last), torch.zeros((), requires_grad=True)
    with torch.no_grad():
        y = layer(x)
    assert y.stride() == torch.nn.Conv2d(4, 3, 1)(x).stride()
    y.add_(shift).sum().backward()
    assert shift.grad == y.numel()
