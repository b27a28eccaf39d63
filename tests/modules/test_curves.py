"""`edges`, `refit` and `plot`."""

import copy

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.interpolate import make_lsq_spline
from torch import nn

import tnlearn
from tests.support import assert_near
from tnlearn import TNMLP, TNLinear, refit


def randomised(module):
    for parameter in module.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5).data *= torch.randn_like(parameter).sign()
    return module


def convolutions(expression):
    options = {"symbolic_expression": expression, "dtype": torch.float64}
    plain = tnlearn.TNConv1d(4, 6, 3, padding=1, groups=2, **options)
    return randomised(plain), randomised(tnlearn.TNConvTranspose1d(4, 6, 3, 2, groups=2, **options))


def test_edges_are_each_inputs_share_of_each_output():
    layer, points = randomised(TNLinear(3, 2, "x**2 + sin(a*x); a=1")), torch.linspace(-1, 2, 7)
    square, sine = (block[..., None] for block in layer.term_weights())
    assert_near(layer.edges(points), square * points**2 + sine * (layer.inner["a"][:, None] * points).sin())
    x = torch.randn(5, 3)
    assert_near(layer.edges(x).sum(1).T + layer.bias, layer(x))
    assert layer.edges([0, 1]).requires_grad
    with pytest.raises(ValueError, match=r"\(P,\) or \(P, 3\)"):
        layer.edges(torch.ones(5, 2))
    with pytest.raises(ValueError, match="mixes the inputs"):
        TNLinear(3, 2, "<a, x>*<b, x>").edges(points)


def test_the_edges_of_a_convolution_have_the_twins_shape():
    plain, transposed = convolutions("x + cos(a*x); a=1")
    levels = torch.randn(1, 4, dtype=torch.float64)
    x, ones = levels[..., None].expand(1, 4, 5), torch.ones(1, 4, 5, dtype=torch.float64)
    assert_near(F.conv1d(ones, plain.edges(levels)[..., 0], plain.bias, padding=1, groups=2), plain(x))
    weight = transposed.edges(levels)[..., 0]
    assert_near(F.conv_transpose1d(ones, weight, transposed.bias, 2, groups=2), transposed(x))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("silu(x) + bspline(x, 3)", "silu(x) + bspline(x, 12)"),
        ("x + x**2 + x**3", "chebyshev(x, 3)"),
        ("sin(a*x); a=1", "x + sin(a*x); a=5"),
    ],
)
def test_a_basis_that_holds_the_old_one_gives_the_same_layer(old, new):
    layer, x = randomised(TNLinear(3, 2, old, dtype=torch.float64)), torch.rand(200, 3).double() * 2 - 1
    before, seed = copy.deepcopy(layer.state_dict()), torch.get_rng_state()
    fitted = refit(layer, new, x)
    assert fitted.neuron is tnlearn.compile(new) and torch.equal(torch.get_rng_state(), seed)
    assert_near(fitted(x / 2), layer(x / 2), 1e-7)
    torch.testing.assert_close(layer.state_dict(), before)


def test_the_error_is_that_of_scipys_least_squares_spline():
    layer = randomised(TNLinear(1, 1, "sin(5*x) + abs(x)", dtype=torch.float64))
    x = (torch.rand(500, 1, dtype=torch.float64) ** 2 * 2 - 1).sort(0).values
    with torch.no_grad():
        y, got = layer(x), refit(layer, "bspline(x, 5)", x)(x)
    best = make_lsq_spline(x[:, 0], y, np.linspace(-2.2, 2.2, 12))(x[:, 0])
    assert (got - y).norm().item() == pytest.approx(np.linalg.norm(best - y.numpy()), rel=1e-2)


def test_weights_stay_small_and_gaps_in_the_data_are_bridged():
    layer = randomised(TNLinear(2, 3, "silu(x) + bspline(x, 3)"))
    x = torch.cat([torch.rand(50, 2) * 0.3 - 1, 1 - torch.rand(50, 2) * 0.3])
    fitted, between = refit(layer, "silu(x) + bspline(x, 20)", x), torch.rand(50, 2) - 0.5
    assert_near(fitted(between), layer(between), 1e-3)
    assert_near(fitted.term_weights()[0], layer.term_weights()[0], 0.05)
    assert fitted.weight.abs().max() < 3
    assert_near(refit(layer, "fourier(x, 3)", x[:1])(x[:1]), layer(x[:1]), 1e-4)


def test_convolutions_and_whole_models_are_refitted():
    for layer in convolutions("x + x**3"):
        x = torch.randn(3, 4, 9, dtype=torch.float64)
        assert_near(refit(layer, "legendre(x, 3)", x)(x), layer(x), 1e-7)
    model, x = TNMLP((2, 3, 1), "tanh", "bspline(x, 2)").eval(), torch.rand(100, 2)
    model.layers[0].requires_grad_(False)
    fitted = refit(model, "bspline(x, 8)", x)
    assert_near(fitted(x), model(x), 1e-5)
    assert [layer.neuron.blocks for layer in (*model.layers, *fitted.layers)] == [5, 5, 11, 11]
    assert [p.requires_grad for p in fitted.parameters()] == [False, False, True, True]
    assert not fitted.layers[1].training


@pytest.mark.parametrize(
    ("expression", "x", "cause"),
    [
        ("log(x)", -torch.ones(4, 2), "not finite"),
        ("<a, x>**2", torch.ones(4, 2), "mixes the inputs"),
        ("x", torch.ones(4, 3), r"must be \(\.\.\., 2\)"),
        ("x", torch.ones(0, 2), "at least one"),
        ("x", torch.full((4, 2), torch.nan), "must be finite"),
    ],
)
def test_what_cannot_be_refitted(expression, x, cause):
    with pytest.raises(ValueError, match=cause):
        refit(TNLinear(2, 2, "x + sin(x)"), expression, x)


def test_plot_draws_each_curve_and_strong_edges_dark():
    model = nn.Sequential(TNLinear(2, 1, "x + x**2"), nn.Tanh(), TNLinear(1, 1))
    model[0].weight.data = torch.tensor([[0.0, 0.01, 5.0, 0.0]])
    figure = tnlearn.plot(model, torch.linspace(-1, 1, 21)[:, None].expand(-1, 2))
    _, first, _, last = figure.axes[0].collections[:4]
    assert np.corrcoef(first.get_segments()[0][:, 1], np.linspace(-1, 1, 101) ** 2)[0, 1] > 0.9999
    (parabola, faint), (only,) = first.get_edgecolor()[:, 3], last.get_edgecolor()[:, 3]
    assert faint < 0.2 and parabola == only == 1
    plt.close(figure)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (TNLinear(4, 40), "1 to 144 edges"),
        (nn.Linear(4, 4), "no task-based"),
        (nn.Sequential(TNLinear(4, 2), nn.Linear(2, 3), TNLinear(3, 1)), "a chain of layers"),
        (tnlearn.TNConv1d(3, 1, 1), "draws TNLinear"),
    ],
)
def test_what_cannot_be_plotted(model, cause):
    with pytest.raises(ValueError, match=cause):
        tnlearn.plot(model, torch.randn(3, 4))


def test_refit_keeps_learned_parameters_frozen():
    layer = TNLinear(2, 3, "x + sin(a*x + b); a=2, b=0")
    layer.inner["a"].requires_grad_(False)
    new = refit(layer, "x + x**2 + sin(a*x + b); a=2, b=0", torch.randn(50, 2))
    assert {name: each.requires_grad for name, each in new.inner.items()} == {"a": False, "b": True}
