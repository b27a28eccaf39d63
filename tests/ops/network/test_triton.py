"""Whole networks on the Triton routes, against layers written by hand in float64."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from sklearn.base import clone
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import tnlearn
from tests.support import DEVICE, TOLERANCE, assert_near, guarded_launches, kept_for_backward
from tnlearn import TNMLP
from tnlearn.compiler.network import Prologue
from tnlearn.compiler.reading.parser import parse
from tnlearn.modules.whole import PrologueModule
from tnlearn.ops.network import tuning
from tnlearn.ops.network.fused_route import TritonNetwork
from tnlearn.runtime.gpus import gpu_of

E = "x + x**2 + cos(x)"
FAMILIES = "sin(a*x) + bspline(x, 1, 1) + fourier(x, 1, learn=True); a=0.8"
PRODUCTS = "cos(x) + <a, x>*<b, cos(x)>*<x, x>"


class Normalised(PrologueModule):
    def __init__(self, norm, activation="sigmoid(x)", epsilon=0.1):
        super().__init__()
        self.prologue = Prologue(parse(activation), norm, epsilon)


def make(sizes, activation, expression, dtype=torch.float32, bias=True):
    model = TNMLP(sizes, activation, expression, bias, DEVICE)
    for parameter in model.parameters():  # some starts are zero, which would hide a term
        parameter.data = parameter.data / 2 + torch.randn_like(parameter) / 32
    return model.to(dtype)


def results(model, x, call=None):
    y = (call or model)(x)
    dy = (torch.arange(y.numel(), device=y.device) % 7 - 2).view(y.shape).to(y.dtype)
    return [y, *torch.autograd.grad(y, [t for t in (x, *model.parameters()) if t.requires_grad], dy)]


def expected(model, x):
    """Layer by layer, in plain torch and float64."""
    with tnlearn.backend("torch"):
        return results(copy.deepcopy(model).double(), x.detach().double().requires_grad_(x.requires_grad))


def check(model, x, route="fused", tolerance=None, call=None):
    with guarded_launches() as launched, tnlearn.backend(route):
        got = results(model, x, call)
    for ours, theirs in zip(got, expected(model, x), strict=True):
        assert_near(ours, theirs, tolerance or 4 * TOLERANCE[x.dtype])
    return got[0], launched


def sample(*shape, dtype=torch.float32):
    return (torch.randn(shape, device=DEVICE) / 2).to(dtype).requires_grad_()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_narrow_network_is_one_launch_and_then_one_for_each_layer_and_one_for_all_sums(dtype):
    x = sample(150, 3, dtype=dtype)
    y, launched = check(make((3, 4, 4, 4, 2), "tanh", E, dtype), x)
    assert launched == ["network_forward", *["linear_grad_weight"] * 4, "sum_all_parts"]
    assert y.grad_fn.name() == "TNNetworkBackward" and y.grad_fn.next_functions[0][0].variable is x


@pytest.mark.parametrize("route", ["fused", "expand"])
@pytest.mark.parametrize(
    ("expression", "dtype"),
    [(E, torch.float16), (E, torch.float64), (FAMILIES, torch.float64), (PRODUCTS, torch.float64)],
)
def test_each_kind_of_term_after_each_kind_of_prologue(route, expression, dtype):
    between = [Normalised("layer"), Normalised("rms", "tanh(x)"), nn.Softplus()]
    model = make((2, 3, 4, 3, 2), between, expression, dtype, bias=route == "fused")
    _, launched = check(model, sample(2, 9, 2, dtype=dtype), route, 20 * TOLERANCE[dtype])
    assert ("network_forward" in launched) == (route == "fused")


@pytest.mark.parametrize(("width", "norm"), [(16, "layer"), (32, "rms"), (50, "layer")])
def test_rows_that_fill_their_tile_or_need_a_wider_one(width, norm):
    model = make((1, width, 1), Normalised(norm, "tanh(x)"), "x + cos(x)", torch.float16)
    launched = check(model, sample(70, 1, dtype=torch.float16))[1]
    assert "network_forward" in launched or (width > 32 and gpu_of(torch.device(DEVICE)).capability != 90)


def test_the_reference_has_the_normalisations_of_torch():
    x = torch.randn(3, 5, dtype=torch.float64)
    centred = x - x.mean(1, keepdim=True)
    for norm, rows in [("rms", x), ("layer", centred)]:
        assert_near(
            Normalised(norm)(x), (rows / (rows.square().mean(1, keepdim=True) + 0.1).sqrt()).sigmoid()
        )


@pytest.mark.parametrize("activation", ["1 - x", "where(x == 0, 0, 2 + tanh(x))"])
def test_a_term_that_is_infinite_at_the_activation_of_zero_stays_inside_the_edges(activation):
    model = make((3, 5, 2), Normalised("", activation), ["x", "log(abs(x)) + 1/(x - 1)"], torch.float64)
    check(model, sample(9, 3, dtype=torch.float64), tolerance=1e-9)


def test_an_infinite_input_does_not_spread_through_the_padding():
    model, x = make((1, 3, 2), "tanh", "x"), torch.full((2, 1), torch.inf, device=DEVICE)
    with tnlearn.backend("fused"):
        y = model.half()(x.half())
    assert_near(y, model.layers[1](model.layers[0].weight.sign().T).expand(2, 2))


@pytest.mark.parametrize(
    ("sizes", "between", "forward"),
    [
        ((70, 2, 2), "gelu", ["network_forward"]),
        ((1, 70, 1), "gelu", ["linear_forward"] * 2),
        ((1, 70, 1), Normalised("layer"), ["linear_forward", "expand_forward"]),
        ((2,) * 19, "identity", ["linear_forward"] * 18),
    ],
)
def test_wide_and_deep_networks_are_one_node_too(sizes, between, forward):
    model = make(sizes, between, "cos(x)", torch.float64)
    y, launched = check(model, sample(5, sizes[0], dtype=torch.float64))
    assert launched[: len(forward)] == forward and y.grad_fn.name() == "TNNetworkBackward"


def test_rows_too_wide_to_normalise_in_a_tile_run_layer_by_layer():
    y, _ = check(make((2, 1025, 1), Normalised("rms"), "x"), sample(3, 2), "expand")
    assert len(y.grad_fn.next_functions) == 3  # the last layer's input, weight and bias alone


@pytest.mark.parametrize("route", ["fused", "expand"])
def test_each_tensor_alone_needs_a_gradient(route):
    model, x = make((3, 4, 2), "tanh", "x + sin(a*x); a=2", torch.float16), sample(5, 3, dtype=torch.float16)
    for only in (x, *model.parameters()):
        for tensor in (x, *model.parameters()):
            tensor.requires_grad_(tensor is only)
        check(model, x, route)


def test_backward_keeps_only_each_layers_input_and_inference_writes_only_the_output():
    model, x = make((3, 9, 7, 2), "relu", E), sample(11, 3)
    with tnlearn.backend("fused"), guarded_launches() as launched:
        with kept_for_backward() as kept:
            y = model(x)
        with torch.no_grad():
            assert torch.equal(model(x), y)
    assert [tensor.shape[1] for tensor in kept if len(tensor) == 11] == [3, 9, 7]
    assert launched == ["network_forward"] * 2


@pytest.mark.parametrize("route", ["fused", "expand"])
@pytest.mark.parametrize("expression", [E, PRODUCTS])
def test_the_node_follows_the_type_of_autocast(route, expression):
    model, x = make((3, 6, 2), "tanh", expression), sample(9, 3)
    for dtype in (torch.bfloat16, torch.float16):
        call = torch.autocast(DEVICE, dtype)(model)
        y, _ = check(model, x, route, 4 * TOLERANCE[dtype], call)
        assert y.dtype == dtype and y.grad_fn.name() == "TNNetworkBackward"
    with tnlearn.backend(route):
        (slope,) = torch.autograd.grad(call(x).sum(), x, create_graph=True)
    with tnlearn.backend("torch"):
        (exact,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    assert_near(*(torch.autograd.grad(s.sum(), x)[0] for s in (slope, exact)), 0.02)


@pytest.mark.parametrize("sizes", [(3, 2), (3, 6, 2)])
def test_under_autocast_an_optimiser_may_step_before_backward(sizes):
    model, x = make(sizes, "tanh", E), sample(9, 3)
    with torch.autocast(DEVICE, torch.bfloat16), tnlearn.backend("fused"):
        (before,) = torch.autograd.grad(model(x).sum(), x)
        y = model(x)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(1)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], before)


def test_a_plan_follows_the_setting_of_tf32(request):
    model, x = make((3, 6, 2), "tanh", E), sample(9, 3)
    assert "linear_grad_input" in check(model, x)[1]
    request.getfixturevalue("tf32")
    assert "linear_grad_input" not in check(model, x, tolerance=5e-3)[1]


def test_checkpoints_and_hooks_on_saved_tensors():
    model, x = make((4, 6, 2), "relu", PRODUCTS), sample(20, 4)
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.repeat_interleave(2, -1), lambda t: t[..., ::2]
    )

    def strided(x):
        with hooks:
            return model(x)

    check(model, x, call=strided)
    check(model, x, call=lambda x: checkpoint(model, x, use_reentrant=False))


def test_faulty_calls_get_the_errors_of_a_layer():
    model = make((4, 6, 2), "relu", E)
    with tnlearn.backend("fused"):
        for x, message in [(sample(3, 5), r"must be \(\.\.\., 4\)"), (sample(3, 4).double(), "same dtype")]:
            with pytest.raises(tnlearn.errors.InputError, match=message):
                model(x)
        assert model(sample(4)).shape == (2,) and model.route(sample(4)) == "fused"
        with pytest.raises(tnlearn.BackendError, match="Triton has no"):
            make((4, 6, 2), "relu", "x + digamma(x)")(sample(3, 4))


@pytest.mark.gpu
def test_auto_takes_the_network_only_once_it_is_switched_on():
    y = make((4, 6, 2), "relu", E)(sample(3, 4))
    assert (y.grad_fn.name() == "TNNetworkBackward") == tuning.AUTOMATIC


def test_the_source_has_the_forward_kernel_and_each_distinct_layer():
    model = TNMLP((4, 6, 6, 6, 2), ["relu", "relu", "tanh"], E)
    assert (
        model.source.count("def network_forward(") == 1 and model.source.count("def linear_grad_weight(") == 3
    )
    assert "after tanh(x)" in " ".join(model.source.split())
    model.activations[0] = nn.PReLU()
    assert model.source == model.layers[0].neuron.source_of("linear")


CHANGES = {
    "none": lambda layer: None,
    "idle dropout": lambda layer: setattr(layer.dropout, "p", 0.5) or layer.dropout.eval(),
    "dropout": lambda layer: setattr(layer.dropout, "p", 0.5),
    "hook": lambda layer: layer.linear2.register_forward_pre_hook(lambda module, args: 2 * args[0]),
    "hook on dropout": lambda layer: layer.dropout.register_forward_hook(lambda module, args, y: -y),
    "parametrization": lambda layer: parametrizations.weight_norm(layer.linear1),
    "unknown activation": lambda layer: setattr(layer, "activation", lambda x: F.relu(x) ** 2),
}


@pytest.mark.parametrize(("kind", "change"), list(itertools.product(["Encoder", "Decoder"], CHANGES)))
def test_a_transformers_feed_forward_folds_its_activation_if_nobody_could_tell(kind, change):
    make_layer = getattr(tnlearn, f"TNTransformer{kind}Layer")
    layer, x = make_layer(4, 2, 8, 0.0, "gelu", symbolic_expression=E, device=DEVICE), sample(3, 2, 4)
    CHANGES[change](layer)

    def seeded(block):
        torch.manual_seed(1)
        return torch.autograd.grad(y := block(layer, x), x, x)[0], y

    with tnlearn.backend("fused"), guarded_launches() as launched:
        got = seeded(make_layer._ff_block)
    with tnlearn.backend("torch"):
        want = seeded(getattr(nn, f"Transformer{kind}Layer")._ff_block)
    for ours, theirs in zip(got, want):
        assert_near(ours, theirs)
    assert ("network_forward" in launched) == (change in ("none", "idle dropout"))


def test_an_estimator_trains_through_the_kernels():
    X = torch.randn(40, 2).numpy()
    model = tnlearn.MLPRegressor(
        "x + x**2", [8, 2], max_iter=1, random_state=0, gpu=None if DEVICE == "cpu" else 1
    )
    with tnlearn.backend("torch"):
        want = clone(model).fit(X, X[:, 0]).predict(X)
    watched = mock.patch.object(TritonNetwork, "backward", autospec=True, side_effect=TritonNetwork.backward)
    with tnlearn.backend("fused"), watched as backward:
        got = model.fit(X, X[:, 0]).predict(X)
    assert backward.call_args.args[0].output.kernel == "network_forward"
    assert_near(torch.tensor(got), torch.tensor(want), 1e-3)
