"""The default starts, and those of `tnlearn.init`."""

import math

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import tnlearn
from tests.data.released.write_layers import KINDS
from tests.support import assert_near
from tnlearn import TNMLP, TNConv2d, TNLinear, init


def test_single_terms_start_as_the_twin_does():
    layer = TNLinear(100, 50, "x + x**2 + sin(a*x); a=2")
    for block in layer.term_weights():
        assert block.abs().max() <= 0.1 and block.std().item() == pytest.approx(0.1 / 3**0.5, rel=0.05)


def test_eight_convolutions_with_products_learn_the_digits():
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images, layers = (images.float().view(-1, 1, 8, 8) - 5) / 6, []
    for depth in range(8):
        conv = TNConv2d(8 if depth else 1, 8, 3, 1 if depth else 2, 1, "x + <a, x>*<b, x> + x**2")
        layers += [conv, nn.BatchNorm2d(8), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    with tnlearn.backend("torch"):
        for batch in torch.randint(1400, (50, 48)):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        assert (model(images[1400:]).argmax(1) == labels[1400:]).float().mean() > 0.7


@pytest.mark.parametrize(
    "expression",
    ["silu(x) + bspline(x, 20)", "chebyshev(tanh(x), 8)", "fourier(x, 16)", "rbf(x, 8)", "x + <a, x>**2"],
)
def test_values_and_gradients_keep_their_size_through_eight_layers(expression):
    x = torch.randn(64, 32, requires_grad=True)
    with tnlearn.backend("torch"):
        y = TNMLP([32] * 9, "identity", expression)(x)
        (dx,) = torch.autograd.grad(y, x, torch.randn_like(y))
    assert 0.2 < y.std() < 5 and 0.2 < dx.std() < 10


def test_a_transformer_does_not_redraw_families():
    layer = tnlearn.TNTransformer(8, 2, 1, 1, 8, symbolic_expression="x + fourier(x, 2, learn=True)")
    first = layer.encoder.layers[0].linear1
    assert first.inner["frequencies"][:, 0].tolist() == [1, 2] and first.term_weights()[1].abs().max() < 0.02


@pytest.mark.parametrize("kind", ["linear", "conv2d", "transposed1d", "cross attention", "gmlp", "lstm"])
def test_a_linear_start_computes_what_a_plain_layer_does(kind):
    build, shapes = KINDS[kind]
    layer, plain = init.linear_start_(build("cos(x) + x + <a, x>*<b, x>")).eval(), build("x").eval()
    for (name, wide), narrow in zip(layer.named_parameters(), plain.parameters()):
        axis = int(kind != "transposed1d")
        narrow.data = wide.data if wide.shape == narrow.shape else wide.data.chunk(4, axis)[1].clone()
        assert narrow.any() or "bias" in name
    inputs = [torch.randn(shape) for shape in shapes]
    assert_near(layer(*inputs)[0], plain(*inputs)[0], 1e-5)


@pytest.mark.parametrize("product", ["<a, x>*<b, sin(x)>", "<a, x>**2", "<a, x>*<b, x> + <b, x>*<c, x>"])
def test_every_factor_can_learn_from_a_linear_start(product):
    layer, x = init.linear_start_(TNLinear(3, 2, f"x + {product}")), torch.randn(8, 3)
    for _ in range(2):
        (grad,) = torch.autograd.grad(layer(x).sin().sum(), layer.weight)
        layer.weight.data -= 0.01 * grad
    assert grad.all()


def test_a_linear_start_without_the_term_x():
    layer = init.linear_start_(TNLinear(1, 1, "bspline(x, 10, lo=-4, hi=4)", bias=False))
    x = torch.linspace(0.5, 2, 9)[:, None]
    assert_near(layer(x), x * layer(x[:1]) / 0.5, 0.05)
    model = nn.Sequential(TNLinear(2, 2, "x + x**2"), TNLinear(2, 2, "x**2"))
    with pytest.raises(ValueError, match="1 cannot start as a linear layer"):
        init.linear_start_(model)
    assert model[0].weight.all()


@pytest.mark.parametrize(
    "expression", ["x + x**3 + cos(x)", "silu(x) + bspline(x)", "x + <a, x>*<b, x**2> + <c, x>**2"]
)
def test_variance_is_preserved(expression):
    for layer, shape in [
        (TNLinear(128, 256, expression), (256, 128)),
        (TNConv2d(32, 64, 3, groups=2, symbolic_expression=expression), (8, 32, 8, 8)),
        (tnlearn.TNConvTranspose1d(64, 64, 4, 2, 2, symbolic_expression=expression), (8, 64, 16)),
    ]:
        with tnlearn.backend("torch"):
            y = init.preserve_variance_(layer, gain=2)(torch.randn(shape))
        assert y.square().mean().sqrt().item() == pytest.approx(2, rel=0.15)


def test_variance_is_preserved_on_given_inputs():
    model, x = TNMLP([64] * 9, "relu", "x + tanh(x) + sin(x)"), 30 * torch.rand(256, 64)
    assert init.preserve_variance_(model, x)(x).square().mean().item() == pytest.approx(1, rel=0.4)
    with pytest.raises(ValueError, match="not finite"):
        init.preserve_variance_(TNLinear(2, 2, "x + log(x)"))
    init.preserve_variance_(TNLinear(2, 2, "x + log(x)"), torch.rand(5, 2))


@pytest.mark.parametrize("w", [1, 30])
def test_the_start_of_a_siren(w):
    sizes = (2, 256, 256, 256)
    inside = TNMLP(sizes, "identity", ["x", *[f"sin({w}*x)"] * 2])
    for model in [inside, TNMLP(sizes, torch.sin)] if w == 1 else [inside]:
        bounds = [layer.weight.abs().max().item() for layer in init.siren_(model).layers]
        assert bounds == pytest.approx([30 / 2 / w, *[math.sqrt(6 / 256) / w] * 2], rel=0.02)


def test_what_has_no_task_based_layer_is_refused():
    with pytest.raises(ValueError, match="no task-based layer"):
        init.siren_(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="a layer or a model"):
        init.linear_start_(torch.ones(2, 2))


def test_a_learned_parameter_cannot_hide_an_attribute():
    with pytest.raises(tnlearn.ExpressionError, match="cannot be called 'keys'"):
        TNLinear(2, 2, "sin(keys*x); keys=1")
