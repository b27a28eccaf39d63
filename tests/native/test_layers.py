"""Linear layers and the expansion on the native route."""

import math

import pytest
import torch
import torch.nn.functional as F

import tnlearn
from tests.modules import test_linear, test_products
from tests.modules.contract import EXPRESSION
from tests.modules.recurrent import test_layers as test_recurrent
from tests.ops.test_functions import OPERANDS, POINTS, case, results
from tests.support import DEVICE, assert_near, assert_same_function, check_each_set_of_gradients
from tnlearn.compiler.backends.native import Tiling
from tnlearn.compiler.functions import TABLE
from tnlearn.compiler.lower import missing
from tnlearn.runtime.native import library, program, tuning

# Two splines that are long enough for the spline kernels, and one that is multiplied whole.
FAMILIES = "bspline(a*x, 21, 4) + chebyshev(tanh(x), 3) + bspline(x, 12, 1) + bspline(x, 2) + rbf(x, 2, learn=True); a=0.8"


def by_hand(x, weight, bias=None):
    return F.linear(torch.cat([x, x**2, x.cos()], -1), weight, bias)


def tensors(rows, n_in, n_out, dtype=torch.float32, blocks=3):
    return [torch.randn(shape, dtype=dtype) for shape in [(rows, n_in), (n_out, blocks * n_in), (n_out,)]]


@pytest.mark.skipif(DEVICE != "cpu", reason="the contract runs on the GPU")
class Native:
    @pytest.fixture(params=["native", "auto"])
    def route(self, request):
        with tnlearn.backend(request.param):
            yield request.param


class TestLinear(Native, test_linear.TestLinear):
    pass


class OnlyForced(Native):
    """Layers of which at most a part is native under torch.compile."""

    test_torch_compile = test_export_keeps_values_and_gradients = test_torch_func = None

    @pytest.fixture
    def route(self):
        with tnlearn.backend("native"):
            yield "native"


class TestProducts(OnlyForced, test_products.TestProducts):
    pass


class TestCell(OnlyForced, test_recurrent.TestCell):
    pass


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_remainder_of_the_tiles(dtype):
    neuron = tnlearn.compile(EXPRESSION)
    shapes = [
        (1, 1, 1),
        (15, 2, 2),
        (16, 7, 3),
        (17, 8, 5),
        (127, 9, 8),
        (129, 33, 11),
        (300, 16, 14),
        (64, 5, 37),
    ]
    for shape in shapes:
        inputs = tensors(*shape, dtype)
        assert neuron.linear(*(t.requires_grad_() for t in inputs)).grad_fn.name() == "TNNetworkBackward"
        assert_same_function(neuron.linear, by_hand, inputs)
        assert_same_function(neuron.linear, by_hand, inputs[:2])
    check_each_set_of_gradients(neuron.linear, by_hand, tensors(131, 6, 9, dtype))


def test_the_kernels_for_registers_of_512_bits(monkeypatch):
    monkeypatch.setattr(program, "tiling_of", lambda dtype: Tiling(dtype.itemsize, 64))
    assert_same_function(tnlearn.compile(EXPRESSION).linear, by_hand, tensors(171, 19, 23))


@pytest.mark.parametrize(
    ("expression", "by_hand", "blocks"),
    [
        (test_products.SEVEN, test_products.seven, 5),
        ("<a, x>*<b, x> - <a, x>**3", lambda x, w, b=0: (a := x @ w.T[:7]) * (x @ w.T[7:]) - a**3 + b, 2),
    ],
    ids=["shared and absent weights", "x alone"],
)
def test_products_of_projections(expression, by_hand, blocks):
    neuron, (x, weight, bias) = tnlearn.compile(expression), tensors(131, 7, 11, blocks=blocks)
    inputs = [x + x.sign() / 2, weight, bias]
    assert neuron.linear(x.requires_grad_(), weight).grad_fn.name() == "TNNetworkBackward"
    assert_same_function(neuron.linear, by_hand, inputs[:2])
    check_each_set_of_gradients(neuron.linear, by_hand, inputs)


@pytest.mark.parametrize(("rows", "n_in", "n_out"), [(1, 1, 1), (70, 5, 3), (131, 18, 37)])
@pytest.mark.parametrize(
    "expression", [FAMILIES, "<w, sin(a*x)>*<v, x> + bspline(x, 12); a=0.8"], ids=["sum", "product"]
)
def test_families_and_learned_parameters(expression, rows, n_in, n_out):
    neuron = tnlearn.compile(expression)
    starts = neuron.starting_values(n_in, dtype=torch.float64)
    inputs = tensors(rows, n_in, n_out, torch.float64, neuron.blocks)
    inputs += [start + torch.rand_like(start) / 4 for start in starts.values()]

    def layer(x, weight, bias, *learned):
        return neuron.linear(x, weight, bias, dict(zip(starts, learned)))

    def terms(x, weight, bias, *learned):
        return neuron.expand(x, dict(zip(starts, learned)))

    for function in (layer, terms):
        assert_same_function(tnlearn.backend("native")(function), tnlearn.backend("torch")(function), inputs)


def test_a_spline_of_values_that_are_not_finite_reads_no_other_weights():
    neuron = tnlearn.compile(FAMILIES)
    x = torch.tensor([[math.nan], [1e300], [-1e300], [0.3], [math.inf]], dtype=torch.float64)
    weight = torch.randn(2, neuron.blocks, dtype=torch.float64)
    with tnlearn.backend("torch"):
        want = neuron.linear(x, weight)
    torch.testing.assert_close(neuron.linear(x, weight), want, equal_nan=True)


def test_padding_does_not_spoil_the_gradients():
    x, weight, bias = tensors(5, 3, 2, blocks=2)
    assert_same_function(
        tnlearn.compile("log(x) + 1/x").linear,
        lambda x, weight, bias: F.linear(torch.cat([x.log(), 1 / x], -1), weight, bias),
        [x.abs() + 0.1, weight, bias],
    )


@pytest.mark.parametrize("shape", [(1,), (3, 5), (130, 17), (5, 31), (2, 3, 32), (19, 45), (3, 5000), (0, 4)])
def test_the_expansion(shape, threads):
    threads(2)
    expand = tnlearn.backend("native")(tnlearn.compile(EXPRESSION).expand)
    assert_same_function(expand, lambda x: torch.cat([x, x**2, x.cos()], -1), [torch.randn(shape)])


def test_every_function_has_torchs_values_and_gradients():
    """One neuron holds them all. Each reads the points from a learned parameter, and so has a gradient of its own."""
    entries, references = [], []
    for row in TABLE:
        if row.name.endswith("_like") or row.name in ("mul", "div", "neg", "positive", "type_as"):
            continue
        name = f"a{len(entries):03}"
        text, reference = case(row, [(text.replace("x", f"({name}*x)"), part) for text, part in OPERANDS])
        if not missing(tnlearn.compile(case(row)[0]).basis.nodes, "native"):
            entries.append(f"{text}; {name}=1")
            references.append(reference)
    assert len(entries) > 100
    neuron, inner = (
        tnlearn.compile(entries),
        {f"a{k:03}": POINTS.clone().requires_grad_() for k in range(len(entries))},
    )
    with tnlearn.backend("native"):
        values = neuron.expand(torch.ones_like(POINTS), inner)
    slopes = torch.autograd.grad(values.sum(), list(inner.values()))
    for entry, reference, *got in zip(entries, references, values.chunk(len(entries)), slopes, strict=True):
        want = results(reference, POINTS)
        assert torch.equal(got[0].isfinite(), want[0].isfinite()), entry
        for ours, theirs in zip(got, want):
            assert (torch.isclose(ours, theirs, 1e-7, 1e-9) | ~theirs.isfinite()).all(), entry


@pytest.mark.parametrize("expression", ["x + lgamma(x)", "x + remainder(x, 2)"])
def test_a_function_that_is_not_vectorised_keeps_a_neuron_on_torch(expression):
    neuron, (x, weight, bias) = tnlearn.compile(expression), tensors(4, 3, 2, blocks=2)
    assert neuron.linear(x.requires_grad_(), weight, bias).grad_fn.name() == "AddmmBackward0"
    assert "No kernels" in neuron.native_source
    with tnlearn.backend("native"), pytest.raises(tnlearn.BackendError, match="Native has no"):
        neuron.linear(x, weight, bias)


def test_a_wide_layer_stays_on_torch_and_a_plan_follows_its_tensors():
    neuron = tnlearn.compile(EXPRESSION)
    for n_out, node in [(4, "TNNetworkBackward"), (3000, "AddmmBackward0"), (5, "TNNetworkBackward")]:
        x, weight, bias = tensors(3, 6, n_out)
        y = neuron.linear(x, weight.requires_grad_(), bias)
        assert y.grad_fn.name() == node
        assert_near(y, by_hand(x, weight, bias))
    negated = torch.complex(x, x).conj().imag
    assert_near(neuron.linear(negated, weight, bias), by_hand(-x, weight, bias))
    for wrong in [(x, weight.double(), bias), (x, weight[:, :9], bias), (x, weight, bias[:2])]:
        with pytest.raises((tnlearn.InputError, RuntimeError)):
            neuron.linear(*wrong)


def test_a_wide_layer_with_a_family_has_native_terms_for_a_few_rows(monkeypatch):
    layer, x = tnlearn.TNLinear(200, 200, "chebyshev(x, 3)"), torch.rand(1, 200)
    monkeypatch.setattr(layer.neuron.basis.torch, "terms", None)
    assert layer.route(x) == "native"
    assert_near(
        layer(x), F.linear(torch.cat([x, 2 * x**2 - 1, 4 * x**3 - 3 * x], 1), layer.weight, layer.bias)
    )


@pytest.mark.parametrize(
    ("expression", "rows", "sizes", "is_native"),
    [
        ("x + sin(x)", 128, (784, 64), True),
        ("x + sin(x)", 1, (784, 64), False),
        ("x + sin(x)", 128, (4096, 48), False),
        ("x + sin(x)", 1, (4096, 1), False),
        ("x + sin(x)", 16, (4096, 1), True),
        ("x + sin(x)", 1, (512, 1), True),
        ("x + sin(x)", 128, (2, 1024), True),
        ("x + sin(x)", 4096, (256, 256), False),
        ("chebyshev(x, 8)", 128, (256, 256), False),
        ("bspline(x, 5)", 4096, (256, 256), False),
        ("bspline(x, 20)", 4096, (256, 256), True),
        ("bspline(x, 20)", 4096, (1024, 1024), False),
        ("bspline(x, 20)", 100, (256, 256), False),
    ],
)
def test_auto_takes_the_route_that_was_measured_to_be_quicker(expression, rows, sizes, is_native):
    assert tuning.wins((tnlearn.compile(expression).description,), rows, sizes, torch.float32) == is_native


def test_the_source_is_the_text_that_runs(monkeypatch):
    loaded, load = [], library.load
    monkeypatch.setattr(library, "load", lambda *sources: loaded.extend(sources) or load(*sources))
    neuron = tnlearn.compile(EXPRESSION)
    neuron.linear(*(tensor.requires_grad_() for tensor in tensors(2, 3, 41)))
    assert "\n\n".join(loaded) == neuron.native_source and "cos(x)" in loaded[0]


@pytest.mark.parametrize(("term", "count"), [("sin({k}*x)", 33), ("<a{k}, x>*<b{k}, x>", 64)])
def test_a_neuron_that_would_be_slow_to_compile_stays_on_torch(term, count):
    expression = " + ".join(term.format(k=k + 2) for k in range(count))
    assert tnlearn.TNLinear(2, 2, expression).route(torch.randn(3, 2)) == "torch"
