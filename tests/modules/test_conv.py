"""The six convolution layers: the contract of every layer, and all that their torch.nn twins take."""

import inspect

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import fusion

import tnlearn
from tests.modules.contract import EXPRESSION, LayerContract
from tests.ops.conv.test_op import conv_settings  # noqa: F401
from tests.support import DEVICE, ROUTES, assert_near, assert_same_function
from tnlearn import TNConv1d, TNConv2d, TNConvTranspose2d
from tnlearn.errors import InputError
from tnlearn.ops.conv import builtin

NAMES = [f"Conv{kind}{rank}d" for kind in ("", "Transpose") for rank in (1, 2, 3)]
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")


def ours(name):
    return getattr(tnlearn, f"TN{name}")


class ConvContract(LayerContract):
    def make(self, expression, **factory):
        return ours(self.name)(4, 4, **self.options(), symbolic_expression=expression, **factory)

    def twin(self):
        return getattr(nn, self.name)(4, 4, **self.options())

    def shape(self, batch):
        return (batch, 4, *self.size)


class TestConv2d(ConvContract):
    name, size = "Conv2d", (5, 6)

    def options(self):
        return {"kernel_size": (3, 2), "stride": (2, 1), "padding": 1}


class TwoRoutes(ConvContract):
    """On "expand" these layers run the code that `TestConv2d` does, so they take only the other routes."""

    @pytest.fixture(params=["fused", "torch"])
    def route(self, request):
        with tnlearn.backend(request.param):
            yield request.param


class TestDepthwiseConv1d(TwoRoutes):
    name, size = "Conv1d", (7,)

    def options(self):
        return {"kernel_size": 2, "padding": "same", "groups": 4}


class TestConvTranspose3d(TwoRoutes):
    name, size = "ConvTranspose3d", (2, 1, 3)

    def options(self):
        return {"kernel_size": (2, 1, 1), "stride": (2, 1, 1)}


def projection(name, layer, options, **call):
    """The twin, as a function of its input and weight."""
    twin = getattr(nn, name)(layer.in_channels, layer.out_channels, **{**options, "bias": False})
    return lambda x, weight: torch.func.functional_call(twin, {"weight": weight}, (x,), call)


def assert_layer_is(layer, formula, x, **call):
    """`formula(x, *blocks)`, plus the bias, has the layer's values and gradients."""

    def expected(x, weight, bias):
        blocks = weight.chunk(layer.neuron.blocks, 0 if layer.transposed else 1) if weight.numel() else ()
        return formula(x, *blocks) + bias.view(-1, *[1] * layer.rank)

    def actual(x, weight, bias):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, (x,), call)

    assert_same_function(actual, expected, [x, layer.weight, layer.bias], 1e-5)


def three_terms(project):
    return lambda x, a, b, c: project(x, a) + project(x**2, b) + project(x.cos(), c)


PLAIN = [
    {"stride": 2, "padding": 2, "dilation": 2, "groups": 2},
    {"padding": "valid", "stride": (2,)},
    {"padding": "same", "kernel_size": 4, "groups": 4},
    {"padding": -1, "padding_mode": "replicate"},
    *({"padding": 2, "stride": 2, "padding_mode": mode} for mode in ("reflect", "replicate", "circular")),
    *(
        {"padding": "same", "kernel_size": 2, "dilation": 3, "padding_mode": mode}
        for mode in ("reflect", "circular")
    ),
]
TRANSPOSED = [
    {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2},
    {"dilation": 3, "output_padding": 2},
    {"stride": 3, "kernel_size": 2, "groups": 4},
]


@pytest.mark.parametrize("batch", [(), (2,)], ids=["unbatched", "batched"])
@pytest.mark.parametrize(
    ("name", "options"),
    [(name, options) for name in NAMES for options in (TRANSPOSED if "Transpose" in name else PLAIN)],
    ids=str,
)
def test_a_layer_is_a_sum_of_twins(name, options, batch):
    options = {"kernel_size": 3, **options}
    layer = ours(name)(4, 8, **options, symbolic_expression=EXPRESSION, device=DEVICE)
    x = torch.randn(*batch, 4, *(6, 5, 7)[: layer.rank], device=DEVICE)
    with tnlearn.backend("torch"):
        assert_layer_is(layer, three_terms(projection(name, layer, options)), x)


@pytest.mark.parametrize("name", NAMES)
def test_the_order_of_the_arguments(name):
    rest = "symbolic_expression groups dilation padding_mode bias"
    if "Transpose" in name:
        rest = "output_padding symbolic_expression groups bias dilation padding_mode"
    order = f"in_channels out_channels kernel_size stride padding {rest} device dtype"
    assert list(inspect.signature(ours(name)).parameters) == order.split()


@pytest.mark.parametrize("name", NAMES)
def test_each_block_starts_as_the_twin_does(name):
    layer, twin = (
        ours(name)(64, 32, 3, symbolic_expression=EXPRESSION, groups=2),
        getattr(nn, name)(64, 32, 3, groups=2),
    )
    assert len(layer.term_weights()) == 3
    for block in layer.term_weights():
        assert block.shape == twin.weight.shape and block._base is layer.weight
        assert block.abs().max().item() == pytest.approx(twin.weight.abs().max().item(), rel=0.01)
    assert 0.7 < layer.bias.abs().max() / twin.weight.abs().max() < 1.01


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("length", "kernel", "stride", "dilation", "ends"),
    [
        (8, 3, 2, 1, (0, 1)),
        (7, 3, 2, 1, (1, 1)),
        (8, 1, 2, 1, (0, 0)),
        (10, 3, 3, 3, (3, 3)),
        (2, 7, 4, 1, (2, 3)),
    ],
)
def test_same_with_a_stride(route, length, kernel, stride, dilation, ends):
    layer = TNConv1d(2, 3, kernel, stride, "same", EXPRESSION, dilation=dilation, device=DEVICE)
    x = torch.randn(2, 2, length, device=DEVICE)
    with tnlearn.backend(route):
        assert layer(x).shape[-1] == -(-length // stride)
        assert_layer_is(
            layer, three_terms(lambda f, w: F.conv1d(F.pad(f, ends), w, None, stride, 0, dilation)), x
        )


@pytest.mark.parametrize("expression", ["x", EXPRESSION])
def test_torch_compile_follows_a_size_that_sets_the_padding(expression):
    torch.compiler.reset()
    down = TNConv2d(2, 3, 3, 2, "same", expression, device=DEVICE)
    up = TNConvTranspose2d(3, 2, 3, 2, 1, symbolic_expression="x + sin(x)", device=DEVICE)

    def model(x):
        return up(down(x), x.shape)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in [(8, 9), (7, 10)]:
        x = torch.randn(4, 2, *size, device=DEVICE, requires_grad=True)
        for got, want in zip(*([y, *torch.autograd.grad(y.sin().sum(), x)] for y in (compiled(x), model(x)))):
            assert_near(got, want)


@pytest.mark.parametrize(("batch", "size"), [((2,), (10, 9)), ((2,), (2, 3, 9, 10)), ((), (3, 10, 10))])
def test_output_size(batch, size):
    options = {"kernel_size": 3, "stride": 2, "padding": 1}
    layer = TNConvTranspose2d(2, 3, **options, symbolic_expression=EXPRESSION, device=DEVICE)
    x = torch.randn(*batch, 2, 5, 5, device=DEVICE)
    assert_layer_is(
        layer,
        three_terms(projection("ConvTranspose2d", layer, options, output_size=size)),
        x,
        output_size=size,
    )
    with pytest.raises(InputError, match=r"from \(9, 9\) to \(10, 10\)"):
        layer(x, (11, 9))
    with pytest.raises(InputError, match="must have 2 or"):
        layer(x, (9,))


@pytest.mark.parametrize("route", ROUTES)
def test_an_output_size_from_numpy_or_torch(route):
    layer = TNConvTranspose2d(2, 3, 3, 2, 1, symbolic_expression=EXPRESSION, device=DEVICE)
    x = torch.randn(1, 2, 3, 3, device=DEVICE)
    want = layer(x, (6, 5))
    with tnlearn.backend(route):
        for size in (np.array([6, 5]), tuple(np.array([6, 5])), torch.tensor([6, 5])):
            assert_near(layer(x, size), want)
        with pytest.raises(TypeError, match="output_size must be an integer"):
            layer(x, (5.5, 5))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("moved", ["nothing", "input", "layer"])
@pytest.mark.parametrize(
    ("name", "n_in", "kernel", "groups", "expression"),
    [
        ("Conv2d", 4, 1, 1, EXPRESSION),
        ("Conv2d", 4, 2, 4, EXPRESSION),
        ("ConvTranspose2d", 4, 2, 2, EXPRESSION),
        ("Conv2d", 4, 2, 1, "<w1, x>*<w2, x>"),
    ],
)
def test_the_output_has_the_twins_layout_and_can_be_written(
    route, moved, name, n_in, kernel, groups, expression
):
    layer = ours(name)(n_in, 4, kernel, symbolic_expression=expression, groups=groups, device=DEVICE)
    twin, x = (
        getattr(nn, name)(n_in, 4, kernel, groups=groups, device=DEVICE),
        torch.randn(2, n_in, 3, 5, device=DEVICE),
    )
    if moved == "input":
        x = x.to(memory_format=torch.channels_last)
    elif moved == "layer":
        nn.Sequential(layer, twin).to(memory_format=torch.channels_last)
    expected = torch.autograd.grad(layer(x).relu().sum(), layer.weight)[0]
    with tnlearn.backend(route):
        y = layer(x)
    assert y.stride() == twin(x).stride()
    assert_near(torch.autograd.grad(y.relu_().sum(), layer.weight)[0], expected)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("shape", [(2, 2, 5), (2, 5)])
def test_a_signals_output_can_be_written(route, shape):
    layer = TNConv1d(2, 3, 2, symbolic_expression=EXPRESSION, device=DEVICE)
    x = torch.randn(shape, device=DEVICE)
    with tnlearn.backend(route):
        assert_near(*(torch.autograd.grad(f(layer(x)).sum(), layer.weight)[0] for f in (F.relu_, F.relu)))


@pytest.mark.parametrize("expression", [EXPRESSION, "<w1, x>*<w2, x>"])
def test_vmap_of_a_channels_last_layer(expression):
    layer = TNConv2d(4, 4, 2, 1, 0, expression, groups=4, device=DEVICE).to(memory_format=torch.channels_last)
    x = torch.randn(3, 5, 6, 4, device=DEVICE).movedim(-1, 1)
    assert_near(torch.func.vmap(layer)(x), layer(x))


OTHER_TERMS = {
    "x + sin(a*x); a=2": lambda x, a: [x, (a * x).sin()],
    "sin(a*x) + chebyshev(x, 2); a=2": lambda x, a: [(a * x).sin(), x, 2 * x * x - 1],
}


@pytest.mark.parametrize("expression", OTHER_TERMS)
@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize(
    ("name", "channels_last"), [("Conv1d", False), ("Conv2d", True), ("ConvTranspose2d", False)]
)
def test_families_and_learned_parameters_in_each_layout(expression, groups, name, channels_last, monkeypatch):
    monkeypatch.setattr(builtin, "_SMALL_COPY", 0)
    options = {"kernel_size": 3, "stride": 2, "padding": 1, "groups": groups}
    layer = ours(name)(4, 8, **options, symbolic_expression=expression, bias=False, device=DEVICE)
    x = builtin.dense(torch.randn(2, 4, *(5, 4)[: layer.rank], device=DEVICE), channels_last)
    project = projection(name, layer, options)

    def actual(x, weight, a):
        return torch.func.functional_call(layer, {"weight": weight, "inner.a": a}, x)

    def expected(x, weight, a):
        terms = OTHER_TERMS[expression](x, a.view(-1, *[1] * layer.rank))
        return sum(map(project, terms, weight.chunk(len(terms), 0 if layer.transposed else 1)))

    assert_same_function(actual, expected, [x, layer.weight, torch.randn(4, device=DEVICE)], 1e-5)
    assert layer(x).stride() == project(x, layer.term_weights()[0]).stride()


def test_a_family_exports_for_any_batch_and_size():
    layer, free = (
        TNConv2d(2, 3, 3, padding=1, symbolic_expression="chebyshev(x, 2)"),
        torch.export.Dim.DYNAMIC,
    )
    with torch.no_grad():
        program = torch.export.export(layer, (torch.randn(2, 2, 5, 4),), dynamic_shapes=[{0: free, 2: free}])
    x = torch.randn(3, 2, 6, 4)
    assert_near(program.module()(x), layer(x))


PRODUCTS = {
    "<w1, x>*<w2, x> + x**2": lambda p, one: lambda x, a, b, c: p(x, a) * p(x, b) + p(x**2, c),
    "<w1, cos(x)>**2": lambda p, one: lambda x, a: p(x.cos(), a) ** 2,
    "<x, x>": lambda p, one: lambda x: p(x * x, one),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("expression", PRODUCTS)
@pytest.mark.parametrize("name", ["Conv1d", "ConvTranspose2d"])
def test_products_of_projections(route, expression, name):
    options = {"kernel_size": 3, "stride": 2, "padding": 1, "groups": 2}
    layer = ours(name)(4, 6, **options, symbolic_expression=expression, device=DEVICE)
    one = torch.ones_like(getattr(nn, name)(4, 6, **options).weight, dtype=torch.float64)
    x = torch.randn(2, 4, *(5, 4)[: layer.rank], device=DEVICE)
    with tnlearn.backend(route):
        assert_layer_is(layer, PRODUCTS[expression](projection(name, layer, options), one), x)


@pytest.mark.parametrize(
    ("expression", "folds"),
    [
        ("x + bspline(x) + sin(a*x); a=2", True),
        ("<w, x> + <w, x**2> + 3", True),
        ("x + <v, x>*<w, x>", False),
        ("<w, x>**2", False),
        ("x + <x, x>", False),
    ],
)
@pytest.mark.parametrize(
    ("make", "fold"),
    [
        (lambda e: tnlearn.TNLinear(3, 3, e), fusion.fuse_linear_bn_eval),
        (lambda e: TNConv1d(3, 3, 2, symbolic_expression=e), fusion.fuse_conv_bn_eval),
        (lambda e: ours("ConvTranspose1d")(3, 3, 2, symbolic_expression=e), fusion.fuse_conv_bn_eval),
    ],
)
def test_a_batch_norm_is_folded_rightly_or_refused(make, fold, expression, folds):
    layer = make(expression)
    model, x = nn.Sequential(layer, nn.BatchNorm1d(3)), torch.randn((4, 3, 5)[: layer.weight.dim()])
    model(x)
    arguments = [*model.eval(), *[True] * getattr(layer, "transposed", False)]
    if folds:
        assert_near(fold(*arguments)(x), model(x))
    else:
        with pytest.raises(ValueError, match="cannot be folded"):
            fold(*arguments)
        layer.weight = nn.Parameter(2 * layer.weight)  # anyone else may set it


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("Conv2d", {"groups": 0}, "groups must be at least 1"),
        ("Conv2d", {"groups": 3}, "in_channels must be divisible"),
        ("Conv2d", {"groups": 4}, "out_channels must be divisible"),
        ("Conv2d", {"padding": "full"}, "'same', 'valid'"),
        ("Conv2d", {"padding": -1}, "padding must be at least 0"),
        ("Conv2d", {"padding_mode": "mirror"}, "padding_mode must be one of"),
        ("Conv2d", {"stride": 0}, "stride must be at least 1"),
        ("Conv2d", {"stride": (1, 1, 1)}, "each of 2 spatial axes"),
        ("Conv2d", {"stride": 1.5}, "stride must be an integer"),
        ("Conv2d", {"dilation": 0}, "dilation must be at least 1"),
        ("Conv2d", {"kernel_size": 0}, "kernel_size must be at least 1"),
        ("ConvTranspose2d", {"padding_mode": "reflect"}, "only padding_mode='zeros'"),
        ("ConvTranspose2d", {"padding": "same"}, "padding must be an integer"),
        ("ConvTranspose2d", {"stride": 2, "output_padding": 2}, "less than the stride"),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_what_the_twin_cannot_run_is_refused_at_construction(name, options, cause):
    options = {"kernel_size": 3, **options}
    with pytest.raises((ValueError, TypeError, RuntimeError)):
        getattr(nn, name)(4, 6, **options)(torch.ones(1, 4, 9, 9))
    with pytest.raises((ValueError, TypeError), match=cause):
        ours(name)(4, 6, **options)


@pytest.mark.parametrize("shape", [(5, 5), (1, 3, 5, 5), (1, 1, 4, 5, 5), (1, 4, 2, 5), (1, 4, 0, 5)])
def test_an_input_that_does_not_fit(shape):
    with pytest.raises(InputError, match=r"must be \(batch, 4, height, width\)|too small"):
        TNConv2d(4, 6, 3, symbolic_expression=EXPRESSION)(torch.ones(shape))


def test_an_input_that_is_no_tensor():
    with pytest.raises(TypeError, match="must be a tensor, not ndarray"):
        TNConv1d(4, 6, 3)(np.ones((4, 5)))


def test_repr():
    assert repr(TNConv1d(4, 6, 3, 2, "same", "x*x", groups=2, bias=False)) == (
        "TNConv1d(4, 6, kernel_size=(3,), stride=(2,), padding='same', groups=2, symbolic_expression='x**2', bias=False)"
    )
