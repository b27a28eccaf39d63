"""The native convolution, against a float64 sum of torch's convolutions over the terms."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

import tnlearn
from tests.modules import test_conv
from tests.modules.contract import EXPRESSION
from tests.ops.conv.test_op import SEVERAL_TILES, case, check, conv_settings, random_case  # noqa: F401
from tests.support import DEVICE, assert_same_function, check_each_set_of_gradients, kept_for_backward
from tnlearn.compiler.backends.native import Tiling
from tnlearn.ops.conv import builtin, native_route, sweep
from tnlearn.ops.conv.op import conv
from tnlearn.runtime.native import library
from tnlearn.runtime.native import threads as native_threads

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="these layers are built on the GPU")


@pytest.fixture(autouse=True)
def _guarded_memory(monkeypatch):
    """Working memory starts as NaN, and nothing may be written around it."""
    given = []

    class Memory:
        def __init__(self, size):
            self.bytes = np.full(size + 8192, 255, np.uint8)
            self.address = self.bytes.ctypes.data + 4096
            given.append(self.bytes)

    monkeypatch.setattr(native_threads, "working_memory", Memory)
    yield
    assert all((memory[:4096] == 255).all() and (memory[-4096:] == 255).all() for memory in given)


class TestConv2d(test_conv.TestConv2d):
    @pytest.fixture
    def route(self):
        with tnlearn.backend("native"):
            yield "native"


@pytest.mark.parametrize("first", range(0, 120, 30))
def test_random_configurations(first):
    for seed in range(first, first + 30):
        check(random_case(seed), "native")


def test_several_threads_spans_and_calls(monkeypatch, threads):
    threads(3)
    monkeypatch.setattr(sweep, "_PART", 1)
    monkeypatch.setattr(sweep, "_PLANES", 1)
    monkeypatch.setattr(sweep, "_CALL", 1)
    for seed in range(24):
        chosen = random_case(seed)
        check(chosen._replace(x=(97, *chosen.x[1:])), "native")


@pytest.mark.parametrize("name", SEVERAL_TILES)
def test_layers_of_several_tiles(name):
    check(SEVERAL_TILES[name], "native")


@pytest.mark.parametrize("channels_last", [False, True])
def test_every_count_of_outputs_and_of_groups(channels_last):
    for n in range(1, 19):
        check(case((2, n, 3, 9), 19 - n, 3, padding=1, channels_last=channels_last), "native")
        check(case((2, n, 3, 19), 2 * n, 3, 1 + n % 2, 1, groups=n, channels_last=channels_last), "native")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_other_dtypes(dtype):
    check(case((3, 4, 70), 8, 3, 2, 1), "native", dtype)


def test_vectors_of_64_bytes(monkeypatch):
    monkeypatch.setattr(native_route, "tiling_of", lambda dtype: Tiling(dtype.itemsize, 64))
    for groups in (1, 9):
        check(case((2, 9, 7, 37), 9, 3, padding=1, groups=groups), "native")


def test_each_set_of_gradients():
    layer = case((2, 3, 9, 8), 4, 3, 2, 1)
    with tnlearn.backend("native"):
        check_each_set_of_gradients(layer.ours, layer.expected, layer.tensors())


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("groups", "transposed"), [(1, False), (2, True), (10, False)])
def test_families_and_learned_parameters_whose_terms_have_no_value_at_0(groups, transposed, channels_last):
    neuron = tnlearn.compile("log(a*x) + chebyshev(x, 2) + x**b; a=1, b=1")
    geometry = case((2, 10, 7, 6), 10, 3, 2, 1, groups, transposed).geometry
    convolve = F.conv_transpose2d if transposed else F.conv2d

    def expected(x, weight, a, b):
        terms = [(a[:, None, None] * x).log(), x, 2 * x * x - 1, x ** b[:, None, None]]
        blocks = weight.chunk(4, 0 if transposed else 1)
        return sum(convolve(*pair, stride=2, padding=1, groups=groups) for pair in zip(terms, blocks))

    x = builtin.dense(torch.rand(2, 10, 7, 6) + 0.25, channels_last)
    weight = torch.randn((40, 10 // groups, 3, 3) if transposed else (10, 40 // groups, 3, 3))
    with tnlearn.backend("native"):
        assert_same_function(
            lambda x, weight, *learned: conv(neuron.basis, x, weight, None, geometry, learned),
            expected,
            [x, weight, torch.rand(10) + 0.5, torch.rand(10) + 0.5],
        )


@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 1, 1), (3, 2, 0), (1, 2, 0), (4, 3, 2)])
@pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])
def test_an_infinite_pixel_or_gradient_spoils_only_what_it_reaches(kernel, stride, padding, transposed):
    layer = case((2, 2, 7, 7), 4, kernel, stride, padding, 1, transposed, expression="1/x + x")
    x, *parameters = layer.tensors()
    dy = torch.randn_like(layer.expected(x, *parameters))
    x[0, 0, 0, 0] = dy[1, 0, -1, -1] = torch.inf
    found = []
    for function in (layer.ours, layer.expected):
        with tnlearn.backend("native"):
            y = function(x.requires_grad_(), *parameters)
        found.append([part.nan_to_num(0, 0, 0) for part in (y, *torch.autograd.grad(y, x, dy))])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("layer", "skipped"),
    [
        (case((2, 2, 7), 4, 2, 2), 6),
        (case((2, 3, 7), 3, 2, 2, groups=3), 6),
        (case((2, 2, 7), 4, 2, dilation=5), 3),
        (case((2, 2, 7), 4, 3, 2, 3, transposed=True), 0),
    ],
)
def test_a_pixel_that_reaches_no_output_does_not_reach_the_weights_gradient(layer, skipped):
    x, weight, bias = layer.tensors()
    with_gap = x.index_fill(2, torch.tensor(skipped), torch.nan)
    with tnlearn.backend("native"):
        assert_same_function(
            lambda weight: layer.ours(with_gap, weight, bias),
            lambda weight: layer.expected(x.double(), weight, bias.double()),
            [weight],
        )


@pytest.mark.parametrize(
    ("sizes", "options", "x", "route"),
    [
        ((3, 16, 3), {"padding": 1}, (4, 3, 32, 32), "native"),
        ((96, 96, 7), {"padding": 3, "groups": 96}, (2, 96, 14, 14), "native"),
        ((3, 16, 3), {"padding": 1}, (1, 3, 8, 8), "torch"),  # small
        ((128, 128, 3), {"padding": 1}, (1, 128, 16, 16), "torch"),  # wide
        ((16, 16, 3), {"padding": 12, "dilation": 12}, (16, 16, 7, 7), "torch"),  # mostly padding
        ((16, 16, 1), {"stride": 2}, (16, 16, 32, 32), "native"),
        ((3, 4, 16), {"stride": 16}, (8, 3, 64, 64), "native"),
        ((16, 16, 1), {"stride": 64}, (128, 16, 8, 8), "torch"),  # mostly phases that no tap reads
        ((3, 16, 3), {"dtype": torch.bfloat16}, (4, 3, 32, 32), "torch"),
    ],
)
def test_what_auto_takes(monkeypatch, sizes, options, x, route):
    monkeypatch.delattr(library, "load")  # asking compiles nothing
    layer = tnlearn.TNConv2d(*sizes, symbolic_expression=EXPRESSION, **options)
    assert layer.route(torch.empty(x, dtype=layer.weight.dtype)) == route


def test_backward_keeps_no_terms_of_a_family():
    layer, x = tnlearn.TNConv1d(4, 4, 3, symbolic_expression="x + chebyshev(x, 2)"), torch.rand(8, 4, 200)
    with kept_for_backward() as kept:
        layer(x)
    assert [tensor.data_ptr() for tensor in kept] == [t.data_ptr() for t in (x, layer.weight, layer.bias)]


def test_a_plan_that_was_made_among_fake_tensors_serves_real_ones():
    layer = case((4, 4, 20, 20), 6, 3, 2)
    tensors = layer.tensors()
    with FakeTensorMode(allow_non_fake_inputs=True):
        layer.ours(*tensors)
    assert_same_function(layer.ours, layer.expected, tensors)
