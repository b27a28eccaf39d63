"""Families and learned parameters on every route, against SciPy and against torch in float64."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import interpolate, special

import tnlearn
from tests.support import DEVICE, ROUTES, assert_same_function, guarded_launches
from tnlearn.ops.conv.geometry import Geometry
from tnlearn.ops.conv.op import conv


def splines(x, grid, order, lo, hi):
    knots = lo + np.arange(-order, grid + order + 1) * (hi - lo) / grid
    each = [interpolate.BSpline.basis_element(knots[i : i + order + 2], False) for i in range(grid + order)]
    return [np.nan_to_num(spline(x)) for spline in each]


SCIPY = {
    "bspline(x)": lambda x: splines(x, 5, 3, -1, 1),
    "bspline(3*x, 4, 2, -1.5, 0.5)": lambda x: splines(3 * x, 4, 2, -1.5, 0.5),
    "bspline(2*x, 3, 0)": lambda x: splines(2 * x, 3, 0, -1, 1),
    "bspline(x, 64, 10)": lambda x: splines(x, 64, 10, -1, 1),
    "chebyshev(x, 64)": lambda x: [special.eval_chebyt(n, x) for n in range(1, 65)],
    "legendre(x, 64)": lambda x: [special.eval_legendre(n, x) for n in range(1, 65)],
    "fourier(x, 64)": lambda x: [f(n * x) for n in range(1, 65) for f in (np.sin, np.cos)],
    "rbf(x, 64, -1, 1)": lambda x: [np.exp(-(((x - c) * 31.5) ** 2)) for c in np.linspace(-1, 1, 64)],
    "waves(x, 3)": lambda x: [np.sin(x), np.sin(2 * x + 1), np.sin(3 * x + 2)],
    "steps(x, 2, -1, 1, 5)": lambda x: [np.tanh(5 * (x + 0.5)), np.tanh(5 * (x - 0.5))],
}


@pytest.fixture(autouse=True)
def _no_input_is_small(monkeypatch):
    monkeypatch.setattr("tnlearn.ops.op.SMALL", 0)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-12), (torch.float32, 4e-5)], ids=str)
@pytest.mark.parametrize("route", ["expand", "torch"])
@pytest.mark.parametrize("text", SCIPY)
def test_values(text, route, dtype, error):
    near_one = 1 - torch.logspace(-7, -1, 200)  # here one ulp of float32 moves T_64 by 2.4e-4
    x = torch.cat([torch.rand(600) * 2 - 1, near_one, -near_one]).to(DEVICE, dtype)
    with tnlearn.backend(route):
        got = tnlearn.compile(text).expand(x).view(-1, len(x))
    np.testing.assert_allclose(got.cpu(), SCIPY[text](x.cpu().double().numpy()), rtol=0, atol=error)


@pytest.mark.parametrize("route", ["expand", "torch"])
def test_a_spline_is_zero_far_out_and_passes_nan_on(route):
    x = torch.tensor([[-math.inf], [-1e30], [-2.2], [2.2], [1e30], [math.inf], [math.nan]], device=DEVICE)
    with tnlearn.backend(route):
        e = tnlearn.compile("bspline(x)").expand(x.requires_grad_())
    e.sum().backward()
    assert e[:6].abs().max() < 1e-15 and x.grad[:6].abs().max() < 1e-10 and e[6].isnan().any()


def cox_de_boor(u, grid):
    knots = torch.arange(-3, grid + 4, dtype=u.dtype) * 2 / grid - 1
    members = [((u >= a) & (u < b)).to(u.dtype) for a, b in pairwise(knots)]
    for k in (1, 2, 3):
        pairs = enumerate(pairwise(members))
        members = [((u - knots[i]) * a + (knots[i + k + 1] - u) * b) * grid / (2 * k) for i, (a, b) in pairs]
    return members


def waves(u, frequencies):
    return [f(w * u) for w in frequencies for f in (torch.sin, torch.cos)]


# Each gives the members by hand, from x and the learned parameters.
BY_HAND = {
    "silu(x) + bspline(x, 4)": lambda x: [F.silu(x), *cox_de_boor(x, 4)],
    "chebyshev(tanh(x), 6) + x": lambda x: [*(torch.cos(n * x.tanh().acos()) for n in range(1, 7)), x],
    "legendre(x/2, 3) + fourier(log(abs(x)), 3)": lambda x: [
        *(x / 2, (3 * x**2 / 4 - 1) / 2, (5 * x**3 / 8 - 3 * x / 2) / 2),
        *waves(x.abs().log(), [1, 2, 3]),
    ],
    "rbf(x, 5)": lambda x: [torch.exp(-((x - c) ** 2)) for c in range(-2, 3)],
    "x + sin(a*x + b) + a*log(abs(x)); a=2, b=0": lambda x, a, b: [
        x,
        torch.sin(a * x + b),
        a * x.abs().log(),
    ],
    "fourier(a*x, 3, learn=True) + cos(x + a); a=1": lambda x, a, w: [*waves(a * x, w), torch.cos(x + a)],
    "rbf(x, 5, learn=True) + bspline(a*x, 2); a=1": lambda x, a, centres, widths: [
        *(torch.exp(-(((x - c) / h) ** 2)) for c, h in zip(centres, widths)),
        *cox_de_boor(a * x, 2),
    ],
    "waves(x, 2, learn=True) + steps(x, 2, learn=True)": lambda x, h, w, phases, h2, slopes, knots: [
        *(h[i] * torch.sin(w[i] * x + phases[i]) for i in range(2)),
        *(h2[i] * torch.tanh(slopes[i] * (x - knots[i])) for i in range(2)),
    ],
}


def learned(neuron, features):
    return [start + 0.1 * torch.randn_like(start) for start in neuron.starting_values(features).values()]


def named(neuron, tensors):
    return dict(zip(neuron.learned, tensors, strict=True))


@pytest.mark.parametrize(
    ("dtype", "sizes"), [(torch.float64, (70, 18, 19)), (torch.float16, (40, 5, 3))], ids=str
)
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("text", BY_HAND)
def test_linear(text, route, dtype, sizes):
    neuron, (rows, n_in, n_out) = tnlearn.compile(text), sizes
    x = (torch.rand(2, rows // 2, n_in) * 2 + 0.1) * torch.randn(n_in).sign()
    inputs = [x, torch.randn(n_out, neuron.blocks * n_in), torch.randn(n_out), *learned(neuron, n_in)]
    with tnlearn.backend(route), guarded_launches() as launched:
        assert_same_function(
            lambda x, w, b, *inner: neuron.linear(x, w, b, named(neuron, inner)),
            lambda x, w, b, *inner: F.linear(torch.cat(BY_HAND[text](x, *inner), -1), w, b),
            [tensor.to(DEVICE, dtype) for tensor in inputs],
        )
    assert launched[:1] == {"fused": ["linear_forward"], "expand": ["expand_forward"], "torch": []}[route]


@pytest.mark.parametrize("route", ROUTES)
def test_with_products(route):
    neuron = tnlearn.compile("<v, sin(a*x)>*<w, x> + chebyshev(x, 2) + <x, a*x>; a=1")

    def by_hand(x, weight, a):
        v, w, first, second = weight.T.chunk(4)
        return ((a * x).sin() @ v) * (x @ w) + x @ first + (2 * x**2 - 1) @ second + (a * x**2).sum(1, True)

    inputs = [torch.randn(shape, dtype=torch.float64, device=DEVICE) for shape in [(70, 5), (3, 20), (5,)]]
    with tnlearn.backend(route), guarded_launches():
        assert_same_function(lambda x, w, a: neuron.linear(x, w, None, {"a": a}), by_hand, inputs)


@pytest.mark.parametrize("route", ROUTES)
def test_the_gradient_of_a_learned_parameter_alone(route):
    neuron = tnlearn.compile("sin(a*x); a=1")
    x, weight, a = (torch.randn(shape, device=DEVICE).half() for shape in [(300, 4), (3, 4), (4,)])
    with tnlearn.backend(route), guarded_launches():
        assert_same_function(
            lambda a: neuron.linear(x, weight, None, {"a": a}),
            lambda a: (a * x.cpu().double()).sin() @ weight.cpu().double().T,
            [a],
        )


@pytest.mark.parametrize("route", ["expand", "torch"])
@pytest.mark.parametrize("text", list(BY_HAND)[::2])
def test_expansion(text, route):
    neuron = tnlearn.compile(text)
    inputs = [torch.randn(40, 70), *learned(neuron, 70)]
    with tnlearn.backend(route), guarded_launches():
        assert_same_function(
            lambda x, *inner: neuron.expand(x, named(neuron, inner)),
            lambda x, *inner: torch.cat(BY_HAND[text](x, *inner), -1),
            [tensor.to(DEVICE, torch.float64) for tensor in inputs],
        )


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("route", ["expand", "torch"])
def test_a_padded_convolution_with_groups(route, transposed, memory_format):
    text = "fourier(a*x, 3, learn=True) + cos(x + a); a=1"
    neuron, geometry = tnlearn.compile(text), Geometry((1, 1), (1, 1), (1, 1), (0, 0), 2, transposed)
    convolve = F.conv_transpose2d if transposed else F.conv2d

    def by_hand(x, weight, a, w):
        pairs = zip(
            BY_HAND[text](x, a[:, None, None], w[..., None, None]), weight.chunk(7, int(not transposed))
        )
        return sum(convolve(term, block, padding=1, groups=2) for term, block in pairs)

    x = torch.randn(2, 4, 5, 3).to(memory_format=memory_format)
    inputs = [x, torch.randn((28, 3, 3, 3) if transposed else (6, 14, 3, 3)), *learned(neuron, 4)]
    with tnlearn.backend(route):
        assert_same_function(
            lambda x, weight, *inner: conv(neuron.basis, x, weight, None, geometry, inner),
            by_hand,
            [tensor.to(DEVICE, torch.float64) for tensor in inputs],
        )


@pytest.mark.parametrize("text", ["bspline(x, 3) + chebyshev(x, 3)", "fourier(a*x, 2, learn=True); a=1"])
def test_second_derivatives_and_tracing(text):
    neuron = tnlearn.compile(text)
    inputs = [torch.randn(3, 2), torch.randn(2, 2 * neuron.blocks), *learned(neuron, 2)]
    inputs = [tensor.to(DEVICE, torch.float64).requires_grad_() for tensor in inputs]

    def layer(x, weight, *inner):
        return neuron.linear(x, weight, None, dict(zip(neuron.learned, inner)))

    assert torch.autograd.gradgradcheck(layer, inputs)
    for route in ("auto", "fused"):
        with tnlearn.backend(route):
            assert_same_function(
                torch.compile(layer, backend="aot_eager", fullgraph=True),
                torch.compiler.disable(layer),
                inputs,
            )
    rows = torch.vmap(layer, (0, *[None] * (len(inputs) - 1)))(*inputs)
    torch.testing.assert_close(rows, layer(*inputs))
