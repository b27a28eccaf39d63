"""Products of projections in TNLinear."""

import random

import pytest
import torch

import tnlearn
from tests.modules.contract import LayerContract
from tests.ops.test_linear import away_from_zero, strided
from tests.support import DEVICE, ROUTES, assert_near, assert_same_function, guarded_launches, value_and_grads
from tnlearn import TNLinear

# Each is the neuron written by hand, given its blocks of weights in order.
NEURONS = {
    "<w1, x**2> + <w2, x>*<w3, x>": (3, lambda x, a, b, c: x**2 @ a + (x @ b) * (x @ c)),
    "<b, x>*<a, sin(x)> + x + 2@x**3": (4, lambda x, b, a, c, d: (x @ b) * (x.sin() @ a) + x @ c + x**3 @ d),
    "<w1,x> + x**2": (2, lambda x, a, b: x @ a + x**2 @ b),
    "<w, x> + <w, x**2>": (1, lambda x, w: (x + x**2) @ w),
    "<w, x> + x + <w, x>**3": (2, lambda x, w, a: x @ w + x @ a + (x @ w) ** 3),
    "x + <w, x> + <w, cos(x)>": (2, lambda x, a, w: x @ a + (x + x.cos()) @ w),
    "<w, x>*<x, w>": (1, lambda x, w: (x @ w) ** 2),
    "<2, x>*<2, x> + <0.5, 3*x>**2": (3, lambda x, a, b, c: (x @ a) * (x @ b) + (x @ c) ** 2),
    "<x, x>*<w1, x> + <x, sin(x)>": (
        1,
        lambda x, w: (x * x).sum(-1, True) * (x @ w) + (x * x.sin()).sum(-1, True),
    ),
    "<a, x>**2 - <b, x>**2": (2, lambda x, a, b: (x @ a) ** 2 - (x @ b) ** 2),
    "<w, x> - <w, 3*x**2>": (1, lambda x, w: (x - 3 * x**2) @ w),
    "2*<w, x> - <x, x>": (1, lambda x, w: x @ w - (x * x).sum(-1, True)),
    "<x, x>": (0, lambda x: (x * x).sum(-1, True)),
}


class TestProducts(LayerContract):
    def make(self, expression, **factory):
        return TNLinear(5, 7, f"<w1, x>*<w2, sin(x)> + {expression}", **factory)

    def shape(self, batch):
        return (batch, 5)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("expression", NEURONS)
def test_against_the_neuron_written_by_hand(expression, route):
    (blocks, by_hand), neuron = NEURONS[expression], tnlearn.compile(expression)
    inputs = [
        torch.randn(shape, dtype=torch.float64, device=DEVICE) for shape in [(2, 3, 5), (4, blocks * 5), (4,)]
    ]
    assert neuron.blocks == blocks and tnlearn.compile(neuron.expression) is neuron
    with tnlearn.backend(route), guarded_launches() as launched:
        assert_same_function(neuron.linear, lambda x, w, b: by_hand(x, *w.T.split(5)[:blocks]) + b, inputs)
    family = "products" if neuron.has_products else "linear"
    assert launched[:1] == {"fused": [f"{family}_forward"], "expand": ["expand_forward"], "torch": []}[route]
    assert len(launched) <= 4  # one call gives every projection


SEVEN = "<a, 1/x>*<b, cos(x)>*<c, x> + <d, x>**2 + <x, cos(x)>*<e, log(abs(x))> + <a, x**2>"


def seven(x, weight, bias=0):
    a, b, c, d, e = weight.T.chunk(5)
    unweighted = (x * x.cos()).sum(-1, True) * (x.abs().log() @ e)
    return ((1 / x) @ a) * (x.cos() @ b) * (x @ c) + (x @ d) ** 2 + unweighted + x**2 @ a + bias


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("dtype", "rows", "n_in", "n_out"),
    [(torch.float32, 150, 70, 35), (torch.bfloat16, 300, 17, 3), (torch.float16, 3, 33, 50)],
)
def test_layers_of_several_tiles(route, dtype, rows, n_in, n_out):
    inputs = [away_from_zero(rows, n_in), torch.randn(n_out, 5 * n_in) / n_in**0.5, torch.randn(n_out)]
    inputs = [strided(tensor.to(DEVICE, dtype), random.Random(rows)) for tensor in inputs[: 2 + (rows > 3)]]
    with tnlearn.backend(route), guarded_launches():
        assert_same_function(tnlearn.compile(SEVEN).linear, seven, inputs)
        with torch.no_grad():
            assert_near(
                tnlearn.compile(SEVEN).linear(*inputs), seven(*(tensor.double() for tensor in inputs))
            )


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("expression", ["<w, x> + <w, x**2>", "<x, x>", "<a, x>*<b, x>"])
def test_the_output_may_be_changed_in_place(expression, route):
    layer, x = TNLinear(4, 3, expression, False, DEVICE), torch.randn(2, 5, 4, device=DEVICE)
    with tnlearn.backend(route):
        got, want = (value_and_grads(lambda x, f=f: f(layer(x)), [x]) for f in (torch.relu_, torch.relu))
    torch.testing.assert_close(got, want)


def test_export_with_two_dynamic_axes():
    layer, x = TNLinear(4, 3, "x**2 + <a, x>*<b, x>"), torch.randn(7, 2, 4)
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("steps")}
    program = torch.export.export(layer, (torch.randn(5, 6, 4),), dynamic_shapes=(axes,))
    torch.testing.assert_close(program.module()(x), layer(x))


def test_expand_gives_what_each_block_multiplies():
    x = torch.tensor([2.0, 3.0])
    assert tnlearn.compile("<a, x>*<b, x**2>*<c, x>").expand(x).tolist() == [2, 3, 4, 9, 2, 3]


def test_the_names_of_weights_do_not_matter_to_a_state_dict():
    state = TNLinear(3, 2, "<a, x>*<b, x**2>").state_dict()
    TNLinear(3, 2, "<1, x>*<1, x*x>").load_state_dict(state)
    with pytest.raises(RuntimeError, match="saved for the terms"):
        TNLinear(3, 2, "<a, x**2>*<b, x>").load_state_dict(state)
