"""`TNMLP` as one operation."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import tnlearn
from tests.modules.contract import EXPRESSION, LayerContract
from tests.native.test_layers import Native
from tests.support import assert_near
from tnlearn import TNMLP
from tnlearn.compiler.network import Prologue
from tnlearn.compiler.reading.parser import parse
from tnlearn.modules import whole


class TestMLP(Native, LayerContract):
    def make(self, expression, **factory):
        return TNMLP((5, 9, 4, 3), "relu", expression, **factory)

    def shape(self, batch):
        return (batch, 2, 5)


def results(model, x):
    x = x.detach().requires_grad_()
    y = model(x)
    return [y, *torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])]


def is_whole(y, x):
    return (
        y.grad_fn.name() == "TNNetworkBackward"
        and getattr(y.grad_fn.next_functions[0][0], "variable", None) is x
    )


def assert_as_on_torch(model, x, is_one_node):
    assert is_whole(model(x.requires_grad_()), x) == is_one_node
    with tnlearn.backend("torch"):
        want = results(model, x)
    for ours, theirs in zip(results(model, x), want, strict=True):
        assert_near(ours, theirs, 2e-5)


class Normalised(whole.PrologueModule):
    def __init__(self, *fields):
        super().__init__()
        self.prologue = Prologue(*fields)


@pytest.mark.parametrize("rows", [1, 129, 1000])
@pytest.mark.parametrize("bias", [True, False])
def test_layers_with_their_own_neurons_and_prologues(rows, bias, threads):
    threads(2)
    relu = parse("relu(x)")
    between = [Normalised(relu, "layer", 1e-5), nn.Identity(), Normalised(parse("x"), "rms", 9.0), torch.relu]
    model = TNMLP((7, 20, 9, 3, 17, 2), between, [EXPRESSION, "x", EXPRESSION, "x", "x"], bias)
    assert_as_on_torch(model, torch.randn(rows, 7), is_one_node=True)


def test_each_known_activation_is_the_function_of_its_prologue():
    modules = [
        nn.Identity(),
        nn.ReLU(),
        nn.LeakyReLU(0.2),
        nn.Sigmoid(),
        nn.Tanh(),
        nn.GELU(),
        nn.GELU("tanh"),
    ]
    modules += [nn.SiLU(), nn.Mish(), nn.ELU(0.7), nn.SELU(), nn.Softplus(2, 3)]
    assert {type(module).forward for module in modules} == set(whole._MODULES)
    x = torch.linspace(-4, 4, 33, dtype=torch.float64)
    for module in [*modules, *map(whole.FunctionModule, whole._FUNCTIONS)]:
        assert_near(whole.apply_prologue(whole.prologue_of(module), x), module(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.layers[1].register_forward_hook(lambda module, args, y: 2 * y),
        lambda model: model.layers[0].register_full_backward_hook(lambda module, dx, dy: (3 * dx[0],)),
        lambda model: model.activations[0].register_forward_pre_hook(lambda module, args: -args[0]),
        lambda model: prune.l1_unstructured(model.layers[0], "weight", 0.5),
        lambda model: parametrizations.weight_norm(model.layers[1]),
        lambda model: setattr(model.activations[0], "forward", F.tanh),
        lambda model: model.activations.__setitem__(0, nn.PReLU()),
        lambda model: model.layers.__setitem__(1, nn.Linear(6, 2)),
    ],
)
def test_what_changes_a_call_makes_it_run_layer_by_layer(change):
    model, x = TNMLP((4, 6, 2), "relu", EXPRESSION), torch.randn(20, 4)
    assert_as_on_torch(model, x, is_one_node=True)
    change(model)
    assert_as_on_torch(model, x, is_one_node=False)


def test_a_global_hook_sees_every_module():
    model, seen = TNMLP((4, 6, 2)), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(torch.randn(3, 4))
    assert seen == [model.layers[0], model.activations[0], model.layers[1], model]


def test_checkpoints_and_hooks_on_saved_tensors():
    model, x = TNMLP((4, 6, 2), "relu", EXPRESSION), torch.randn(200, 4, requires_grad=True)
    (want,) = torch.autograd.grad(model(x).sum(), x)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.repeat_interleave(2, -1), lambda t: t[..., ::2]
    ):
        strided = model(x)
    for y in (strided, checkpoint(model, x, use_reentrant=False)):
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], want)


def test_a_transformers_feed_forward_is_one_node():
    layer = tnlearn.TNTransformerEncoderLayer(4, 2, 6, 0.0, "relu", symbolic_expression=EXPRESSION)
    x = torch.randn(5, 3, 4, requires_grad=True)
    assert is_whole(layer._ff_block(x), x)
    assert_near(layer._ff_block(x), layer.linear2(layer.linear1(x).relu()))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_trace_sees_a_network_that_has_run_before(pre_dispatch):
    model, x = TNMLP((4, 6, 2), "relu", EXPRESSION), torch.randn(200, 4)
    model(x)
    traced, other = make_fx(model, pre_dispatch=pre_dispatch)(x), torch.randn(200, 4)
    assert_near(traced(other), model(other))


def test_a_trace_of_backward_alone_sees_it():
    model, x = TNMLP((4, 6, 2), "relu", EXPRESSION), torch.randn(200, 4, requires_grad=True)
    y, dy = model(x), torch.randn(200, 2)
    traced = make_fx(lambda dy: torch.autograd.grad(y, x, dy, retain_graph=True)[0])(torch.ones_like(y))
    assert_near(traced(dy), torch.autograd.grad(y, x, dy)[0])


def test_a_trace_does_not_keep_later_calls_from_running_whole():
    model, x = TNMLP((4, 6, 2), "relu", EXPRESSION), torch.randn(200, 4, requires_grad=True)
    make_fx(model)(x)
    assert is_whole(model(x), x)


def test_backward_does_not_misread_what_was_replaced_since_forward():
    model, x = TNMLP((4, 6, 2), "relu", EXPRESSION), torch.randn(200, 4, requires_grad=True)
    (want,) = torch.autograd.grad(model(x).sum(), x)
    first, second = model(x), model(x)
    model.double()
    assert_near(torch.autograd.grad(first.sum(), x)[0], want)
    model.float().layers[1].weight.data = torch.ones(1, 1)
    with pytest.raises(RuntimeError, match="shapes"):
        torch.autograd.grad(second.sum(), x)


def test_a_hook_may_unpack_the_hidden_activations_in_another_type():
    model, x = TNMLP((4, 6, 2), "relu", EXPRESSION), torch.randn(200, 4, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.double() if t.numel() > 800 else t, lambda t: t
    ):
        y = model(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], torch.autograd.grad(model(x).sum(), x)[0])


def test_a_weight_whose_memory_was_freed_is_refused():
    model, x = TNMLP((4, 6, 2), "relu", EXPRESSION), torch.randn(200, 4)
    y = model(x)
    model.layers[0].weight.untyped_storage().resize_(0)  # as sharding does between uses
    for call in (lambda: model(x), y.sum().backward):
        with pytest.raises(tnlearn.errors.InputError, match="freed"):
            call()
