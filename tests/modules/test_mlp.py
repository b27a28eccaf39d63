"""TNMLP against its formula, written out in plain torch."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import DEVICE, assert_near, assert_same_function
from tnlearn import TNMLP, TNLinear, backend


def test_every_layer_has_the_neuron_and_the_last_has_no_activation():
    mlp = TNMLP((3, 7, 5, 2), "tanh", "x + sin(x)", device=DEVICE)

    def reference(x):
        for number, layer in enumerate(mlp.layers):
            w_x, w_sin = (weight.cpu().double() for weight in layer.term_weights())
            x = x @ w_x.T + x.sin() @ w_sin.T + layer.bias.cpu().double()
            x = x.tanh() if number < 2 else x
        return x

    assert_same_function(mlp, reference, [torch.randn(4, 6, 3, device=DEVICE)])


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("relu", F.relu),
        ("Leaky_ReLU", F.leaky_relu),
        ("sigmoid", torch.sigmoid),
        ("softmax", lambda x: x.softmax(-1)),
        ("gelu", F.gelu),
        (F.celu, F.celu),
        (nn.Mish(), F.mish),
        (nn.Mish, F.mish),
    ],
)
def test_activations(activation, function):
    mlp, x = TNMLP([3, 4, 2], activation), torch.randn(2, 5, 3)
    first, last = mlp.layers
    expected = F.linear(function(F.linear(x, first.weight, first.bias)), last.weight, last.bias)
    assert_near(pickle.loads(pickle.dumps(mlp))(x), expected)


def test_a_list_gives_each_layer_its_own():
    mlp = TNMLP((2, 4, 4, 1), ["relu", "tanh"], ["x + x**2", "sin(x)", "x"], bias=False, dtype=torch.float64)
    assert [type(module) for module in mlp.activations] == [nn.ReLU, nn.Tanh]
    assert [layer.symbolic_expression for layer in mlp.layers] == ["x + x**2", "sin(x)", "x"]
    assert [(p.shape, p.dtype) for p in mlp.parameters()] == [
        (shape, torch.float64) for shape in [(4, 4), (4, 4), (1, 4)]
    ]


def test_an_activations_weights_get_the_dtype():
    assert TNMLP((2, 4, 1), nn.PReLU, dtype=torch.float64)(torch.ones(2).double()).dtype == torch.float64


def test_compiles_whole():
    mlp, x = TNMLP((3, 8, 2), "gelu", "x + x**2"), torch.randn(5, 3)
    assert_near(torch.compile(mlp, fullgraph=True, backend="eager")(x), mlp(x))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([(3,)], "layer_sizes"),
        ([(3, 0, 1)], "layer_sizes"),
        ([(3, 2.5)], "layer_sizes"),
        ([(3, 4, 1), "rleu"], "unknown activation 'rleu'"),
        ([(3, 4, 1), ["relu", "relu"]], "one activation or a list of 1"),
        ([(3, 4, 1), "relu", ["x"]], "one expression or a list of 2"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        TNMLP(*arguments)


def test_a_subclass_may_compute_its_weight():
    class Doubled(TNLinear):
        weight = property(lambda self: 2 * nn.Module.__getattr__(self, "weight"))

    mlp, x = TNMLP((3, 4, 2), "tanh", "x + sin(x)", device=DEVICE), torch.randn(5, 3, device=DEVICE)
    twin = copy.deepcopy(mlp)
    twin.layers[0].weight.data *= 2
    mlp.layers[0].__class__ = Doubled
    with backend("fused"):
        assert_near(mlp(x), twin(x))


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_an_attribute_hides_a_parameter_as_in_the_twin(name):
    mlp, x = TNMLP((3, 4, 2), "tanh", "x + sin(x)", device=DEVICE), torch.randn(5, 3, device=DEVICE)
    twin = copy.deepcopy(mlp)
    vars(mlp.layers[0])[name] = getattr(twin.layers[0], name).data.mul_(2)
    assert_near(mlp(x), twin(x))
