"""Families and learned parameters in the recurrent layers and cells, against the textbook in float64."""

import copy
import pickle
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

import tnlearn
from tests.ops.test_recurrent import textbook_step
from tests.support import DEVICE, ROUTES, assert_near, guarded_launches, kept_for_backward
from tnlearn.errors import InputError


def splines(x, grid, order):
    """The Cox-de Boor recursion, on [-1, 1]."""
    knots = [-1 + 2 * i / grid for i in range(-order, grid + order + 1)]
    found = [((left <= x) & (x < right)).to(x.dtype) for left, right in pairwise(knots)]
    for k in range(1, order + 1):
        pairs = enumerate(pairwise(found))
        found = [((x - knots[i]) * a + (knots[i + k + 1] - x) * b) * grid / (2 * k) for i, (a, b) in pairs]
    return found


FIXED = "silu(x) + bspline(x, 2, 2) + chebyshev(tanh(x), 2)"
LEARNED = "x + sin(a*x + b) + fourier(x, 1, learn=True); a=2, b=0.5"
BASES = {
    FIXED: lambda x, _: [F.silu(x), *splines(x, 2, 2), x.tanh(), 2 * x.tanh() ** 2 - 1],
    LEARNED: lambda x, p: [
        x,
        (p("a") * x + p("b")).sin(),
        *(f(p("frequencies")[0] * x) for f in (torch.sin, torch.cos)),
    ],
    "x": lambda x, _: [x],
}
expressions = pytest.mark.parametrize("expression", [FIXED, LEARNED], ids=["fixed", "learned"])
kinds = pytest.mark.parametrize("kind", ["RNN", "LSTM", "GRU"])


def build(kind, expression, **options):
    module = getattr(tnlearn, "TN" + kind)(3, 4, symbolic_expression=expression, device=DEVICE, **options)
    with torch.no_grad():  # each feature of each set gets a value of its own
        for parameter in module.parameters():
            parameter += torch.randn_like(parameter) / 10
    return module


def step(module, suffix, bases, x, h, c):
    def project(side, expression, v):
        terms = BASES[expression](v, lambda name: module.inner[f"{name}_{side}{suffix}"])
        weight, bias = (getattr(module, f"{name}_{side}{suffix}", None) for name in ("weight", "bias"))
        return F.linear(torch.cat(terms, -1), weight, bias)

    return textbook_step(module.mode, project("ih", bases[0], x), project("hh", bases[1], h), h, c)


def textbook(layer, expression, x, lengths):
    """The padded output, and every final h. A sequence that is over keeps its state."""
    finals, inside = [], expression if layer.basis_on == "both" else "x"
    for depth in range(layer.num_layers):
        outputs = []
        for suffix in ("", "_reverse")[: 1 + layer.bidirectional]:
            h = c = x.new_zeros((x.shape[1], 4))
            found = {}
            for t in range(len(x))[:: -1 if suffix else 1]:
                new = step(layer, f"_l{depth}{suffix}", (inside if depth else expression, inside), x[t], h, c)
                running = (t < lengths)[:, None].to(x.device)
                h, c = torch.where(running, new[0], h), torch.where(running, new[1], c)
                found[t] = h * running
            outputs.append(torch.stack([found[t] for t in range(len(x))]))
            finals.append(h)
        x = torch.cat(outputs, -1)
    return x, torch.stack(finals)


def assert_same(module, ours, theirs, x, tolerance):
    """The outputs and all gradients of `ours(module, x)` are those of `theirs` in float64."""

    def results(function, module, x):
        outputs = function(module, x.requires_grad_())
        loss = sum(output.double().sin().sum() for output in outputs)
        dx, *grads = torch.autograd.grad(loss, [x, *module.parameters()])
        return [*outputs, dx, *(grads if tolerance < 1e-8 else [torch.cat([g.flatten() for g in grads])])]

    want = results(theirs, copy.deepcopy(module).double(), x.detach().double())
    for actual, expected in zip(results(ours, module, x), want, strict=True):
        assert_near(actual, expected, tolerance)


def check(layer, expression, lengths, tolerance=1e-11, call=None):
    lengths = torch.tensor(lengths)
    x = torch.randn(int(lengths.max()), len(lengths), 3).to(layer.weight_ih_l0)

    def ours(layer, x):
        packed = bool(lengths.min() < len(x))
        forward = layer if call is None else call
        y, finals = forward(pack_padded_sequence(x, lengths, enforce_sorted=False) if packed else x)
        return pad_packed_sequence(y)[0] if packed else y, tree_leaves(finals)[0]

    assert_same(layer, ours, lambda layer, x: textbook(layer, expression, x, lengths), x, tolerance)


@kinds
@expressions
@pytest.mark.parametrize("basis_on", ["both", "input"])
@pytest.mark.parametrize("lengths", [[9, 9], [3, 9, 1], [2, 2]], ids=["padded", "packed", "short"])
def test_a_stack(kind, expression, basis_on, lengths):
    options = {"bidirectional": lengths != [2, 2], "bias": kind != "RNN", "dtype": torch.float64}
    check(build(kind, expression, num_layers=2, basis_on=basis_on, **options), expression, lengths)


@expressions
@pytest.mark.parametrize(("route", "kind"), [("fused", "GRU"), ("expand", "LSTM")])
@pytest.mark.parametrize("basis_on", ["both", "input"])
def test_the_triton_routes(expression, route, kind, basis_on):
    layer = build(kind, expression, bidirectional=True, basis_on=basis_on, dtype=torch.float64)
    with tnlearn.backend(route), guarded_launches() as launched:
        check(layer, expression, [1, 2])
    assert launched and "recurrent_forward" not in launched


@expressions
@pytest.mark.parametrize(("kind", "route"), [("RNN", "fused"), ("GRU", "expand"), ("LSTM", "auto")])
def test_a_cell(kind, expression, route):
    def ours(cell, x):
        return tree_leaves(cell(x[1], cell(x[0])))

    def theirs(cell, x):
        state = step(cell, "", [expression] * 2, x[0], *x.new_zeros((2, 2, 4)))
        return step(cell, "", [expression] * 2, x[1], *state)[: 1 + (kind == "LSTM")]

    cell = build(kind + "Cell", expression, dtype=torch.float64)
    with tnlearn.backend(route):
        assert_same(cell, ours, theirs, torch.randn(2, 2, 3).to(cell.weight_ih), 1e-11)


@expressions
@pytest.mark.parametrize("basis_on", ["both", "input"])
def test_sixteen_bits_and_autocast(expression, basis_on):
    layer = build("GRU", expression, bidirectional=True, basis_on=basis_on)
    check(layer, expression, [6, 6], 0.1, torch.autocast(DEVICE, torch.bfloat16)(layer))
    check(layer.bfloat16(), expression, [6, 6], 0.1)


@expressions
@pytest.mark.parametrize("basis_on", ["both", "input"])
def test_torch_compile(expression, basis_on):
    torch.compiler.reset()
    layer = build("RNN", expression, bidirectional=True, basis_on=basis_on, dtype=torch.float64)
    check(layer, expression, [4, 4], call=torch.compile(layer, fullgraph=True, backend="eager"))


@kinds
@pytest.mark.parametrize("expression", ["chebyshev(x, 8)", "fourier(x, 16)", "silu(x) + bspline(x, 20)"])
def test_a_family_starts_with_gradients_that_do_not_grow_with_the_length(kind, expression):
    layer = getattr(tnlearn, "TN" + kind)(16, 16, symbolic_expression=expression)
    x = (torch.rand(60, 2, 16) * 2 - 1).requires_grad_()
    (dx,) = torch.autograd.grad(layer(x)[0].sum(), x)
    assert 0.1 < dx.abs().max() < 100


def test_backward_keeps_no_members_of_a_fixed_family():
    layer = build("LSTM", "bspline(x, 20)")
    with kept_for_backward() as tensors:
        layer(torch.randn(10, 2, 3, device=DEVICE))
    kept = sum(tensor.numel() for tensor in tensors if not isinstance(tensor, torch.nn.Parameter))
    assert kept == 10 * 2 * (3 + 6 * 4)


@pytest.mark.parametrize(
    ("make", "widths"),
    [
        (lambda e: tnlearn.TNGRUCell(3, 4, True, e), {"ih": 3, "hh": 4}),
        (
            lambda e: tnlearn.TNRNN(3, 4, 2, symbolic_expression=e),
            {"ih_l0": 3, "hh_l0": 4, "ih_l1": 4, "hh_l1": 4},
        ),
        (
            lambda e: tnlearn.TNLSTM(3, 4, 2, bidirectional=True, symbolic_expression=e, basis_on="input"),
            {"ih_l0": 3, "ih_l0_reverse": 3},
        ),
    ],
)
def test_each_weight_with_terms_has_a_set_of_learned_parameters(make, widths):
    module, x = make("x + sin(a*x); a=2"), torch.randn(5, 3)
    starts = {f"a_{name}": [2.0] * width for name, width in widths.items()}
    assert {name: value.tolist() for name, value in module.inner.items()} == starts
    with torch.no_grad():
        for value in module.inner.values():
            value.normal_()
    assert {f"inner.{name}" for name in starts} < set(module.state_dict())
    (other := make("x + sin(a*x); a=2")).load_state_dict(module.state_dict())
    for same in (other, pickle.loads(pickle.dumps(module))):
        assert torch.equal(same(x)[0], module(x)[0])
    module.reset_parameters()
    assert {name: value.tolist() for name, value in module.inner.items()} == starts
    module.inner[next(iter(starts))] = torch.nn.Parameter(torch.ones(7))
    with pytest.raises(InputError, match="'a' must be"):
        module(x)


@pytest.mark.parametrize(
    ("expression", "options", "routes"),
    [
        ("x + sin(x)", {}, ROUTES),
        ("x + sin(x)", {"basis_on": "input"}, ("torch",) * 3),
        (FIXED, {}, ("expand", "expand", "torch")),
        (LEARNED, {}, ROUTES),
    ],
)
def test_a_layer_names_its_route(expression, options, routes):
    layer, x = build("GRU", expression, **options), torch.randn(9, 2, 3, device=DEVICE)
    for forced, expected in zip(ROUTES, routes):
        with tnlearn.backend(forced):
            assert (
                layer.route(x)
                == layer.route(x[:, 0])
                == layer.route(pack_padded_sequence(x, [9, 4]))
                == expected
            )
    assert layer.route(x) == (
        "fused" if x.is_cuda and routes is ROUTES and expression != LEARNED else "torch"
    )
