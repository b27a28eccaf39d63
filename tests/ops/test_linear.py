"""The linear and expansion kernels against float64, between NaN guards."""

import random

import pytest
import torch
import torch.nn.functional as F

import tnlearn
from tests.support import DEVICE, ROUTES, TOLERANCE, assert_near, assert_same_function, guarded_launches
from tnlearn.ops import sums

# Among these, f(0) is 0, finite and infinite: the three cases of a tile's edge.
TERMS = {
    "x": lambda x: x,
    "x**2": lambda x: x**2,
    "x**3": lambda x: x**3,
    "x**5": lambda x: x**5,
    "1/x": lambda x: 1 / x,
    "sin(x)": torch.sin,
    "cos(3*x)": lambda x: torch.cos(3 * x),
    "exp(-x**2)": lambda x: torch.exp(-(x**2)),
    "log(abs(x))": lambda x: x.abs().log(),
    "log(abs(x) + 1e-8)": lambda x: (x.abs() + 1e-8).log(),
    "tanh(x)": torch.tanh,
    "x*sigmoid(x)": F.silu,
    "sin(x)/x": lambda x: x.sin() / x,
    "sqrt(relu(x))": lambda x: x.relu().sqrt(),
    "x*(x > 0.3)": lambda x: x * (x > 0.3),
    "where(x < 0, 0.1, x**2)": lambda x: torch.where(x < 0, 0.1, x**2),
    "1@(x - gelu(x))": lambda x: x - F.gelu(x),
}
KERNELS = {"fused": "linear_forward", "expand": "expand_forward"}


def expansion(terms):
    return lambda x: torch.cat([TERMS[term](x) for term in terms], -1)


def away_from_zero(*shape):
    return (torch.rand(shape) + 0.4) * torch.randn(shape).sign()


def strided(tensor, rng):
    """The same values, in one of the layouts that tensors come in."""
    layout = rng.choice(["plain", "transposed", "stepped", "offset"])
    if layout == "transposed":
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    if layout == "stepped":
        return tensor.repeat_interleave(2, -1)[..., ::2]
    return F.pad(tensor.flatten(), (1, 0))[1:].view(tensor.shape) if layout == "offset" else tensor


def check_linear(route, terms, dtype, rows, n_in, n_out, rng, tolerance=None):
    inputs = [away_from_zero(rows, n_in), torch.randn(n_out, len(terms) * n_in), torch.randn(n_out)]
    inputs = [strided(tensor.to(DEVICE, dtype), rng) for tensor in inputs[: rng.choice([2, 3])]]
    with tnlearn.backend(route), guarded_launches() as launched:
        assert_same_function(
            tnlearn.compile(" + ".join(terms)).linear,
            lambda x, *parameters: F.linear(expansion(terms)(x), *parameters),
            inputs,
            tolerance,
        )
    assert launched[:1] == ([KERNELS[route]] if route in KERNELS else [])


@pytest.fixture(autouse=True)
def _no_input_is_small(monkeypatch):
    monkeypatch.setattr("tnlearn.ops.op.SMALL", 0)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("route", ROUTES)
def test_random_layers(route, seed):
    rng = random.Random(seed)
    terms = rng.sample(list(TERMS), rng.choice([1, 2, 3, 4, 5, 9]))
    n_in, n_out = (rng.choice([1, 3, 16, 17, 32, 50, 70, 130]) for _ in range(2))
    rows = rng.choice([2, 7, 64, 129] if n_in * n_out > 2000 else [2, 65, 300, 1100])
    check_linear(route, terms, list(TOLERANCE)[seed % 4], rows, n_in, n_out, rng)


@pytest.mark.parametrize("route", ROUTES)
def test_tf32(route, tf32):
    check_linear(
        route, ["x", "sin(x)", "tanh(x)", "exp(-x**2)"], torch.float32, 200, 40, 24, random.Random(0), 3e-3
    )


@pytest.mark.parametrize("route", ROUTES)
def test_a_batch_of_70000(route):
    if route == "fused" and DEVICE == "cpu":
        pytest.skip("too slow to interpret; test_grids_are_within_cuda_limits covers the grid")
    check_linear(route, ["x", "1/x"], torch.float64, 70_000, 2, 17, random.Random(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(1, 1), (70, 130), (4100, 3)])
def test_the_bias_gradient_of_a_large_layer(dtype, shape, monkeypatch):
    monkeypatch.setattr(sums, "_LARGE", 0)
    dy = torch.randn(shape, device=DEVICE).to(dtype)
    with guarded_launches() as launched:
        db = sums.ColumnSums(tnlearn.compile("x").basis, dtype.itemsize, *shape)(dy)
    assert launched == ["sum_parts"] * 2
    assert_near(db, dy.double().sum(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_torch_route_over_many_blocks(dtype, monkeypatch):
    monkeypatch.setattr("tnlearn.ops.linear.torch_route._chunk_rows", lambda x, weight: 64)
    check_linear("torch", ["x", "x**2", "sin(x)"], dtype, 5000, 20, 9, random.Random(0))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("route", ["expand", "torch"])
def test_random_expansions(route, seed):
    rng = random.Random(seed)
    terms = rng.sample(list(TERMS), rng.choice([1, 3, 7]))
    x = away_from_zero(*rng.choice([(5,), (300, 1), (3, 4, 50), (2, 1500)])).to(
        DEVICE, list(TOLERANCE)[seed % 4]
    )
    with tnlearn.backend(route), guarded_launches():
        assert_same_function(tnlearn.compile(" + ".join(terms)).expand, expansion(terms), [strided(x, rng)])


@pytest.mark.parametrize("route", ROUTES)
def test_a_fourier_basis_of_64_terms(route):
    neuron = tnlearn.compile(" + ".join(f"sin({k}*pi*x) + cos({k}*pi*x)" for k in range(1, 33)))

    def reference(x, weight):
        return F.linear(
            torch.cat([f(k * torch.pi * x) for k in range(1, 33) for f in (torch.sin, torch.cos)], 1), weight
        )

    inputs = [torch.rand(20, 3).to(DEVICE).half(), torch.randn(4, 192).to(DEVICE).half()]
    with tnlearn.backend(route):
        assert_same_function(neuron.linear, reference, inputs)


@pytest.mark.parametrize("route", ROUTES)
def test_a_small_constant_survives_float16(route):
    x, weight = torch.zeros(3, 2, device=DEVICE).half(), torch.ones(1, 2, device=DEVICE).half()
    with tnlearn.backend(route):
        y = tnlearn.compile("log(abs(x) + 1e-8)").linear(x, weight)
    assert y.flatten().tolist() == pytest.approx([-36.84] * 3, abs=0.05)


@pytest.mark.parametrize("name", ["sin", "cos", "tanh"])
def test_cheap_forms_are_accurate_and_stay_in_range(name):
    x = torch.logspace(-30, 38, 4000, device=DEVICE).bfloat16()
    x = torch.cat([x, -x])
    with tnlearn.backend("expand"):
        y = tnlearn.compile(f"{name}(x)").expand(x)
    assert (y.abs() <= 1).all()
    usual = x.abs() < 300
    torch.testing.assert_close(y[usual].double(), getattr(torch, name)(x[usual].double()), rtol=1e-2, atol=0)


def test_backward_follows_its_forward():
    x, weight = torch.randn(4, 3, device=DEVICE, requires_grad=True), torch.randn(2, 3, device=DEVICE)
    with guarded_launches() as launched:
        with tnlearn.backend("fused"):
            y = tnlearn.compile("x").linear(x, weight)
        with tnlearn.backend("torch"):
            y.sum().backward()
    assert launched == ["linear_forward", "linear_grad_input"]
