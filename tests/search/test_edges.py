"""`tnlearn.formula` gives back what was planted in a layer or a network, and says what it cannot."""

import numpy as np
import pytest
import sympy
import torch
from sympy import cos, exp, log, pi, sin, sqrt, tanh
from torch import nn

import tnlearn
from tnlearn import TNMLP, TNLinear

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")

x0, x1, x2 = sympy.symbols("x:3", real=True)
X = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (600, 3)))


def splines(functions, lo=-1.0, hi=1.0):
    """A layer whose edge from input j to output i is `functions[i][j]`, as near as 30 splines come."""
    layer = TNLinear(len(functions[0]), len(functions), f"bspline(x, 27, 3, {lo}, {hi})", dtype=torch.float64)
    points = torch.linspace(lo, hi, 400, dtype=torch.float64)
    basis = layer.neuron.expand(points[:, None])
    with torch.no_grad():
        for i, row in enumerate(functions):
            weights = [torch.linalg.lstsq(basis, function(points)[:, None]).solution for function in row]
            layer.weight[i], layer.bias[i] = torch.cat(weights, 1).flatten(), 0
    return layer


def test_a_nested_formula_whatever_the_scale_of_its_inner_node():
    inner = splines(
        [[lambda t: 0.2 - 0.37 * torch.sin(torch.pi * t), lambda t: -0.37 * t**2, lambda t: 1e-3 * t]]
    )
    outer = splines([[lambda u: torch.exp((0.2 - u) / 0.37)]], -0.6, 0.6)
    assert tnlearn.formula(nn.Sequential(inner, outer), X) == [exp(sin(pi * x0) + x1**2)]


def test_each_kind_of_edge():
    planted = {
        2 * x0 + 1: lambda t: 2 * t + 1,
        x0**3 - x0: lambda t: t**3 - t,
        cos(5 * x0): lambda t: torch.cos(5 * t),
        3 * tanh(4 * x0 - 1): lambda t: -3 * torch.tanh(1 - 4 * t),
        log(2 - x0): lambda t: torch.log(2 - t),
        sqrt(x0 + 1.2): lambda t: torch.sqrt(t + 1.2),
        1 / (x0 + 1.5): lambda t: 1 / (t + 1.5),
        exp(-9 * x0**2): lambda t: torch.exp(-9 * t**2),
        x0**2 + 0.5 * sin(8 * x0): lambda t: t**2 + 0.5 * torch.sin(8 * t),
        sympy.Integer(4): lambda t: 4 + 0 * t,
    }
    assert tnlearn.formula(splines([[function] for function in planted.values()]), X[:, :1]) == list(planted)


def test_an_edge_without_a_formula_is_named():
    layer = splines([[lambda t: torch.sin(12 * t**2 + 5 * t) * (1 + t), lambda t: 3 * t]])
    with pytest.warns(UserWarning, match=r"no short formula fits 1 of the edges.*edge_0_0_0 \(R² 0\."):
        assert tnlearn.formula(layer, X[:, :2]) == [sympy.Function("edge_0_0_0", real=True)(x0) + 3 * x1]


def test_a_name_hides_no_function_or_constant():
    layer = splines([[lambda t: torch.sin(torch.pi * t), lambda t: 2 * t, lambda t: 3 * t]])
    a, b, c = (sympy.Symbol(name, real=True) for name in ("sin'", "pi'", "exp"))
    assert tnlearn.formula(layer, X, names=["sin", "pi", "exp"]) == [sin(pi * a) + 2 * b + 3 * c]


def test_a_large_constant_hides_no_curve():
    layer = splines([[lambda t: torch.sin(3 * t)]])
    layer.bias.data += 1e8
    assert tnlearn.formula(layer, X[:, :1]) == [sin(3 * x0) + 10**8]


def test_rare_values_in_a_long_table_shape_the_formula():
    x = torch.zeros(100_000, 1, dtype=torch.float64)
    x[7:16, 0] = torch.arange(1, 10) / 10
    assert tnlearn.formula(splines([[lambda t: 2 * t**2]]), x) == [2 * x0**2]


@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.Sequential])
def test_a_formula_that_is_far_from_the_model_is_not_returned(wrap):
    layer = wrap(TNLinear(3, 1, dtype=torch.float64))
    layer.register_forward_hook(lambda _, inputs, output: output + inputs[0].prod(1, keepdim=True))
    with pytest.raises(ValueError, match="no short formula fits output 0"):
        tnlearn.formula(layer, X)
    assert layer.training


@pytest.mark.parametrize("tolerance", [1e-3, 1e-7])
def test_networks_with_activations_names_and_digits(tolerance):
    frame = pytest.importorskip("pandas").DataFrame(X.numpy(), columns=["a b", "lambda", "I"])
    model = nn.Sequential(
        TNMLP((3, 3, 2), "tanh", "x + x**2"), nn.Dropout(), nn.ReLU(True), nn.Linear(2, 2)
    ).eval()
    model[0].layers[1].bias.data += 1
    forms = tnlearn.formula(model, frame, tolerance=tolerance)
    values = sympy.lambdify([sympy.Symbol(name, real=True) for name in frame], forms)(*X.numpy().T)
    expected = model(X.float()).detach().numpy().T
    assert (np.square(values - expected).mean(1) < 3 * tolerance * expected.var(1)).all()
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("model", "x", "options", "cause"),
    [
        (nn.Sequential(TNLinear(3, 2), nn.LayerNorm(2)), X, {}, "through LayerNorm"),
        (TNLinear(3, 1, "<w1, x>*<w2, x>"), X, {}, "product of projections"),
        (TNLinear(3, 400), X, {}, "1024 edges"),
        (TNLinear(2, 1), X, {}, "rows of 2 finite"),
        (TNLinear(3, 1), X / 0, {}, "finite"),
        (TNLinear(3, 1, "log(x)"), X, {}, "not finite"),
        (TNLinear(3, 1), X, {"names": "aab"}, "3 different"),
        (TNLinear(3, 1), X, {"tolerance": 0}, "tolerance"),
    ],
)
def test_what_is_refused(model, x, options, cause):
    with pytest.raises(ValueError, match=cause):
        tnlearn.formula(model, x, **options)
