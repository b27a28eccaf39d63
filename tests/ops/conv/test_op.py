"""The convolution on each route, against a float64 sum of torch's convolutions over the terms."""

import random
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import tnlearn
from tests.support import (
    DEVICE,
    ROUTES,
    assert_near,
    assert_same_function,
    guarded_launches,
    kept_for_backward,
    value_and_grads,
)
from tnlearn.errors import InputError
from tnlearn.ops import op
from tnlearn.ops.conv import builtin, launches, routes, torch_route, windows
from tnlearn.ops.conv.geometry import Geometry
from tnlearn.ops.conv.op import CONV, conv

BASES = {
    "x + x**2 + cos(x)": lambda x: [x, x**2, x.cos()],
    "1/x + x": lambda x: [1 / x, x],
    "log(abs(x))": lambda x: [x.abs().log()],
    "x + x**2 + x**3 + sin(x) + exp(x) + tanh(x)": lambda x: [x, x**2, x**3, x.sin(), x.exp(), x.tanh()],
}


class Case(NamedTuple):
    x: tuple
    n_out: int
    kernel: tuple
    geometry: Geometry
    expression: str = "x + x**2 + cos(x)"
    channels_last: bool = False
    bias: bool = True

    def weight_shape(self, terms):
        n_in = terms * self.x[1]
        rows, cols = (n_in, self.n_out) if self.geometry.transposed else (self.n_out, n_in)
        return rows, cols // self.geometry.groups, *self.kernel

    def tensors(self, dtype=torch.float32):
        """x, which stays clear of the poles at 0, the weight and any bias."""
        x = builtin.dense(
            (torch.rand(self.x) + 0.25) * (torch.randint(2, self.x) * 2 - 1), self.channels_last
        )
        weight = torch.randn(self.weight_shape(tnlearn.compile(self.expression).blocks))
        return [tensor.to(DEVICE, dtype) for tensor in (x, weight, torch.randn(self.n_out))[: 2 + self.bias]]

    def ours(self, x, weight, bias=None):
        return conv(tnlearn.compile(self.expression).basis, x, weight, bias, self.geometry)

    def expected(self, x, weight, bias=None):
        stride, dilation, padding, extra, groups, transposed = self.geometry
        terms, rank = BASES[self.expression](x), len(stride)
        y = 0 if bias is None else bias.view(-1, *[1] * rank)
        for term, w in zip(terms, weight.chunk(len(terms), 0 if transposed else 1)):
            term = term.contiguous()
            if transposed:
                function = getattr(F, f"conv_transpose{rank}d")
                y = y + function(term, w, None, stride, padding, extra, groups, dilation)
            else:
                ends = [n for near, more in zip(padding[::-1], extra[::-1]) for n in (near, near + more)]
                y = y + getattr(F, f"conv{rank}d")(F.pad(term, ends), w, None, stride, 0, dilation, groups)
        return y


def case(x, n_out, kernel, stride=1, padding=0, groups=1, transposed=False, dilation=1, extra=0, **rest):
    kernel, *axes = ((n,) * (len(x) - 2) for n in (kernel, stride, dilation, padding, extra))
    return Case(x, n_out, kernel, Geometry(*axes, groups, transposed), **rest)


def random_case(seed):
    pick = random.Random(seed).choice
    rank, transposed = 1 + seed % 3, seed % 2 == 1
    while True:
        groups, n_in, n_out = pick(
            [(1, 3, 5), (1, 8, 2), (2, 2, 3), (3, 1, 1), (2, 1, 2), (1, 1, 6), (2, 1, 1)]
        )
        choices = (
            [1, 2, 3, 4][: 5 - rank],
            [1, 1, 2, 3],
            [1, 1, 2],
            [0, 1, 2, 3][: 5 - rank],
            range(1, 3 + 16 // rank**2),
        )
        kernel, stride, dilation, padding, size = (tuple(pick(some) for _ in range(rank)) for some in choices)
        extra = tuple(pick(range(max(s, d) if transposed else 2)) for s, d in zip(stride, dilation))
        geometry = Geometry(stride, dilation, padding, extra, groups, transposed)
        if min(geometry.output_size(size, kernel)) > 0:
            x = (pick([1, 2]), groups * n_in, *size)
            return Case(
                x,
                groups * n_out,
                kernel,
                geometry,
                pick(list(BASES)),
                pick([False, True]),
                pick([False, True]),
            )


@pytest.fixture(autouse=True)
def conv_settings(monkeypatch):
    """Strict float32, and the launchers even for small inputs."""
    monkeypatch.setattr(op, "SMALL", 0)
    CONV.plans.cache_clear()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False, deterministic=True):
        yield
    CONV.plans.cache_clear()  # a test may have changed how plans are made


def check(case, route, dtype=torch.float32, tolerance=None):
    with tnlearn.backend(route), guarded_launches() as launched:
        assert_same_function(case.ours, case.expected, case.tensors(dtype), tolerance)
    return launched


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("seed", range(36 if DEVICE == "cpu" else 12))  # on a GPU each compiles three kernels
def test_random_configurations(route, seed):
    launched = check(random_case(seed), route)
    assert bool(launched) == (route != "torch")


SEVERAL_TILES = {
    "plain": case((1, 10, 10, 9), 36, 2),
    "channels-last": case((2, 16, 35, 1), 32, 2, 2, 1, channels_last=True),
    "transposed": case((1, 16, 150), 40, 4, 2, 1, transposed=True),
    "1x1": case((2, 48, 9, 16), 24, 1),
    "1x1 as a linear layer": case((2, 48, 7, 9), 24, 1, channels_last=True),
    "depthwise": case((1, 3, 530), 3, 11, padding=2, groups=3),
    "depthwise, channels-last": case((2, 72, 5, 4), 72, 2, 2, 1, groups=72, channels_last=True),
}


@pytest.mark.parametrize("name", SEVERAL_TILES)
def test_layers_of_several_tiles(name):
    kernels = {kernel.split("_")[0] for kernel in check(SEVERAL_TILES[name], "fused")}
    assert kernels - {"sum"} == {"linear" if "linear" in name else "depthwise" if "depth" in name else "conv"}


@pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [(3, 1, 1), (2, 1, 0), (3, 2, 0), (3, 2, 1), (4, 2, 3)]
)
def test_depthwise_strips(kernel, stride, padding, transposed):
    geometry = Geometry((stride, 2), (1, 1), (padding, 0), (stride - 1, 0), 2, transposed)
    expression = list(BASES)[(kernel + padding) % 4]
    check(
        Case((1, 2, 9, 3), 2 * stride, (kernel, 2), geometry, expression, channels_last=kernel == 3), "fused"
    )


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("groups", [1, 4])
def test_other_dtypes(route, dtype, groups):
    check(case((1, 4, 17), 8, 3, 2, 1, groups), route, dtype)


@pytest.mark.parametrize("seed", range(12))
def test_the_expand_route_of_large_inputs(monkeypatch, seed):
    monkeypatch.setattr(routes, "is_large", lambda *_: True)
    monkeypatch.setattr(routes, "transposes", lambda layer, _: not layer.channels_last and seed % 4 < 3)
    chosen = random_case(seed)._replace(bias=seed != 0)
    assert "conv_copy" in check(chosen, "expand")


@pytest.mark.parametrize("seed", range(12))
def test_the_torch_route_in_several_chunks(monkeypatch, seed):
    monkeypatch.setattr(torch_route, "_cuts", lambda *_: [2, 4])
    chosen = random_case(seed)
    check(chosen._replace(x=(7, *chosen.x[1:])), "torch")


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_torch_route_with_a_convolution_for_each_term(channels_last):
    check(case((2, 16, 5, 4), 4, 1, padding=1, channels_last=channels_last), "torch")


@pytest.mark.parametrize("seed", [0, 1, 4])
def test_offsets_in_64_bits(monkeypatch, seed):
    monkeypatch.setattr(windows, "HUGE", 0)
    launches.setup_of.cache_clear()
    try:
        check(random_case(seed), "fused")
    finally:
        launches.setup_of.cache_clear()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("groups", [1, 2])
def test_padding_is_zero_after_the_terms(route, groups):
    """With ones for x and the weight, an output counts the taps that fell inside."""
    padded = case((1, 2, 4), 2, 3, padding=2, groups=groups, expression="1/x + cos(x - 1)", bias=False)
    with tnlearn.backend(route):
        y = padded.ours(*map(torch.ones_like, padded.tensors()))
    assert y[0, 0].tolist() == [taps * 4 / groups for taps in (1, 2, 3, 3, 2, 1)]


@pytest.mark.parametrize(
    ("kernel", "stride", "groups"), [(3, 2, 1), (1, 2, 1), (4, 2, 1), (4, 3, 1), (3, 2, 2)]
)
@pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])
def test_an_infinite_pixel_spoils_only_the_outputs_that_it_reaches(kernel, stride, groups, transposed):
    layer = case((1, 2, 7, 7), 4, kernel, stride, 0, groups, transposed, expression="1/x + x")
    x, *parameters = layer.tensors()
    x[0, 0, 2, 2] = torch.inf
    with tnlearn.backend("fused"):
        got = layer.ours(x, *parameters)
    expected = layer.expected(*(tensor.cpu().double() for tensor in (x, *parameters)))
    torch.testing.assert_close(got.cpu().double(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("route", ROUTES)
def test_float32_is_exact_unless_cudnn_may_use_tf32(route, tf32):
    identity = case((1, 32, 64), 32, 1, expression="x + x**2")
    x = torch.full(identity.x, 1 + 2**-12, device=DEVICE)
    with tnlearn.backend(route):  # the setting for matrix products is not the one that counts
        assert torch.equal(identity.ours(x, torch.eye(32, 64, device=DEVICE)[..., None]), x)


@pytest.mark.parametrize("route", ROUTES)
def test_backward_keeps_only_the_inputs(route):
    small = case((2, 4, 6), 4, 3, extra=1)
    tensors = [tensor.requires_grad_() for tensor in small.tensors()]
    with tnlearn.backend(route), kept_for_backward() as kept:
        small.ours(*tensors)
    assert [tensor.data_ptr() for tensor in kept] == [tensor.data_ptr() for tensor in tensors]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kernel", [1, 2])
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_operator_keeps_its_promises_to_torch_compile(route, kernel, channels_last):
    small = case((1, 4, 5, 6), 6, kernel, channels_last=channels_last)
    static = (small.expression, route, [int(channels_last), 1, 0, 1, 1, 1, 1, 0, 0, 0, 0])
    tensors, checks = small.tensors(), ("test_schema", "test_faketensor")
    grads = [torch.randn_like(small.ours(*tensors))]
    tensors.append(None)  # nothing is learned
    torch.library.opcheck(torch.ops.tnlearn.conv, (*static, *tensors), test_utils=checks)
    torch.library.opcheck(
        torch.ops.tnlearn.conv_backward,
        (*static, [True, True, True, False], grads, tensors),
        test_utils=checks,
    )


@pytest.mark.parametrize(
    ("x", "weight", "bias", "cause"),
    [
        ((1, 3, 5), (4, 6, 3), (4,), "must have 2 channels"),
        ((1, 2, 5), (4, 7, 3), (4,), "3 equal blocks"),
        ((1, 2, 5), (4, 6, 3), (5,), r"bias must be \(4,\)"),
        ((1, 2, 2), (4, 6, 3), (4,), "too small for a kernel"),
    ],
)
def test_shapes_that_do_not_fit(x, weight, bias, cause):
    with pytest.raises(InputError, match=cause):
        case(x, 4, 3).ours(*map(torch.ones, (x, weight, bias)))


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["fused", "expand"])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_batch_past_the_limits_of_a_grid(route, groups):
    check(case((70000, 2, 4), 2, 3, groups=groups), route, tolerance=1e-4)


def check_the_far_end(route, shape, groups):
    huge = case(shape, 8, 3, groups=groups, bias=False)
    weight = huge._replace(x=(1, 8, 3)).tensors(torch.bfloat16)[1].requires_grad_()
    x = torch.randn(shape, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    with tnlearn.backend(route):
        y = huge.ours(x, weight)
    dy = torch.zeros_like(y)
    dy[-1, :, -62:] = 1
    dx, dw = torch.autograd.grad(y, (x, weight), dy)
    expected = value_and_grads(
        huge.expected, [x[-1:, :, -64:].double(), weight.double()], torch.ones(1, 8, 62)
    )
    for got, want in zip((y[-1:, :, -62:], dx[-1:, :, -64:], dw), expected):
        assert_near(got, want)


@pytest.mark.gigabytes(24)
@pytest.mark.gpu
def test_more_than_two_billion_elements():
    """In a batch, in one image, and in the expansion. They run in turn, since each takes much of the GPU."""
    torch.cuda.empty_cache()
    for layer in [
        ("fused", (4, 8, 2**26 + 64), 1),
        ("fused", (1, 8, 2**28 + 64), 8),
        ("expand", (96, 8, 2**20), 1),
    ]:
        check_the_far_end(*layer)
        torch.cuda.empty_cache()
