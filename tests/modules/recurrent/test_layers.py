"""The recurrent layers and cells against their torch.nn twins, against each other, and on bad input."""

import copy
import functools
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import tnlearn
from tests.modules.contract import LayerContract
from tests.support import DEVICE, ROUTES, assert_near, guarded_launches
from tnlearn import TNGRU, TNLSTM, TNRNN, TNGRUCell, TNLSTMCell, TNRNNCell
from tnlearn.errors import InputError
from tnlearn.runtime.router import forced_route

KINDS = {"RNN": {}, "RNN relu": {"nonlinearity": "relu"}, "LSTM": {}, "GRU": {}}
DOUBLE = {"device": DEVICE, "dtype": torch.float64}
kinds = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def _four_steps_take_the_stepping_passes(monkeypatch):
    monkeypatch.setattr("tnlearn.ops.recurrent.op._few_steps", lambda cell: 4)


def build(kind, *sizes, twin=False, cell=False, **options):
    name = kind.split()[0] + "Cell" * cell
    return (getattr(nn, name) if twin else getattr(tnlearn, "TN" + name))(
        *sizes, **KINDS[kind], **options, **DOUBLE
    )


def state(kind, *shape):
    h, c = (torch.randn(shape, **DOUBLE, requires_grad=True) for _ in range(2))
    return (h, c) if kind == "LSTM" else h


def floats(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


def everything(module, *args, call=None):
    """The outputs, then the gradients of the arguments and of the module's parameters."""
    outputs = floats((module if call is None else call)(*args))
    loss = sum(((index + 1) * output).sin().sum() for index, output in enumerate(outputs))
    return [*outputs, *torch.autograd.grad(loss, [*floats(args), *module.parameters()])]


def assert_all_near(got, want, tolerance=1e-11):
    for actual, expected in zip(got, want, strict=True):
        assert_near(actual, expected, tolerance)


def sequence(form):
    """An input with 3 features, and the batch axes of its state."""
    if form == "packed":
        pieces = [torch.randn(steps, 3, **DOUBLE) for steps in (2, 6, 1, 6, 4)]
        packed = pack_sequence(pieces, enforce_sorted=False)
        packed.data.requires_grad_()
        return packed, (5,)
    shape, batch = {"batched": ((6, 2), (2,)), "batch_first": ((2, 6), (2,)), "unbatched": ((6,), ())}[form]
    return torch.randn(*shape, 3, **DOUBLE, requires_grad=True), batch


class TestLSTM(LayerContract):
    """Two steps for the slow interpreter; on the torch route, enough to be past the plain loop."""

    def make(self, expression, **factory):
        return TNLSTM(3, 4, batch_first=True, symbolic_expression=expression, **factory)

    def twin(self):
        return nn.LSTM(3, 4, batch_first=True)

    def shape(self, batch):
        return (batch, 2 if forced_route() == "fused" else 4, 3)

    def input(self, batch=2, **factory):
        return super().input(batch, **factory)

    def output(self, layer, x):
        y, finals = layer(x)
        return torch.cat([y, *(final.transpose(0, 1) for final in tree_leaves(finals))], 1)


class OneRoute:
    """`TestLSTM` takes every route; the other layers need only the one that users get."""

    @pytest.fixture(params=["auto"])
    def route(self, request):
        with tnlearn.backend(request.param):
            yield request.param


class TestGRU(OneRoute, TestLSTM):
    def make(self, expression, **factory):
        return TNGRU(3, 4, 2, False, True, bidirectional=True, symbolic_expression=expression, **factory)

    def twin(self):
        return nn.GRU(3, 4, 2, bias=False, batch_first=True, bidirectional=True)

    def output(self, layer, x):
        y, h = layer(x)
        return torch.cat([y[..., :4], y[..., 4:], h.transpose(0, 1)], 1)


class TestCell(OneRoute, LayerContract):
    def make(self, expression, **factory):
        return TNLSTMCell(3, 4, symbolic_expression=expression, **factory)

    def twin(self):
        return nn.LSTMCell(3, 4)

    def shape(self, batch):
        return (batch, 3)

    def output(self, layer, x):
        return torch.cat(layer(x, layer(x)), -1)


@kinds
@pytest.mark.parametrize("form", ["batched", "batch_first", "unbatched", "packed"])
@pytest.mark.parametrize("expression", ["x", "x + sin(x)"])
def test_a_layer_whose_other_terms_have_no_weight_is_the_twin(kind, form, expression):
    options = {
        "bidirectional": form != "batched",
        "batch_first": form != "batched",
        "bias": form != "unbatched",
    }
    twin, layer = (
        build(kind, 3, 4, 2, twin=True, **options),
        build(kind, 3, 4, 2, symbolic_expression=expression, **options),
    )
    with torch.no_grad():
        for name, value in twin.named_parameters():
            getattr(layer, name).zero_()[..., : value.shape[-1]] = value
    x, batch = sequence(form)
    for hx in (None, state(kind, 2 * (1 + twin.bidirectional), *batch, 4)):
        got, want = everything(layer, x, hx), everything(twin, x, hx)
        assert_all_near([ours[..., : theirs.shape[-1]] for ours, theirs in zip(got, want, strict=True)], want)
    with torch.no_grad():
        assert_all_near(floats(layer.eval()(x)), floats(twin.eval()(x)))


@kinds
@pytest.mark.parametrize("cell", [False, True])
def test_with_x_alone_a_seed_gives_the_twins_weights_and_results(kind, cell):
    def seeded(twin):
        torch.manual_seed(3)
        return build(kind, 3, 4, twin=twin, cell=cell, **({} if cell else {"num_layers": 3, "dropout": 0.3}))

    x = torch.randn(5, 3, **DOUBLE, requires_grad=True)
    assert_all_near(everything(seeded(False), x), everything(seeded(True), x))
    assert list(seeded(False).state_dict()) == list(seeded(True).state_dict())


@kinds
@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("expression", ["x", "x + 0.1@x**2 + cos(x)"])
def test_a_cell_is_one_step_of_its_layer(kind, batch, expression):
    layer, cell = (build(kind, 3, 4, cell=cell, symbolic_expression=expression) for cell in (False, True))
    cell.load_state_dict({name.removesuffix("_l0"): value for name, value in layer.state_dict().items()})

    def stepped(x):
        states = [None]
        for step in x:
            states.append(cell(step, states[-1]))
        return torch.stack([floats(hx)[0] for hx in states[1:]]), [
            final[None] for final in floats(states[-1])
        ]

    x = torch.randn(6, *batch, 3, **DOUBLE, requires_grad=True)
    assert_all_near(everything(cell, x, call=stepped), everything(layer, x))


@pytest.mark.parametrize("kind", ["RNN", "LSTM", "GRU"])
@pytest.mark.parametrize("route", ["fused", "expand"])
def test_a_cell_on_the_triton_routes(route, kind):
    cell = build(kind, 3, 4, cell=True, bias=kind != "LSTM", symbolic_expression="x + cos(x)")
    args = torch.randn(2, 3, **DOUBLE, requires_grad=True), state(kind, 2, 4)
    with tnlearn.backend(route), guarded_launches() as launched:
        got = everything(cell, *args)
    with tnlearn.backend("torch"):
        assert_all_near(got, everything(cell, *args))
    assert {"fused": "recurrent_backward", "expand": "expand_backward"}[route] in launched


@pytest.mark.parametrize("route", ["fused", "expand"])
def test_a_cell_on_the_triton_routes_compiles_and_has_second_derivatives(route):
    torch.compiler.reset()
    cell = build("LSTM", 3, 4, cell=True, symbolic_expression="x + cos(x)")
    args = torch.randn(2, 3, **DOUBLE, requires_grad=True), state("LSTM", 2, 4)

    def slope(x, hx):
        return torch.autograd.grad(sum(cell(x, hx)).sin().sum(), x, create_graph=True)

    with tnlearn.backend("torch"):
        want = [*everything(cell, *args), *everything(cell, *args, call=slope)]
    with tnlearn.backend(route):
        compiled = torch.compile(cell, fullgraph=True, backend="aot_eager")
        assert_all_near([*everything(cell, *args, call=compiled), *everything(cell, *args, call=slope)], want)


@kinds
def test_the_second_layer_applies_the_basis_too(kind):
    stack = build(kind, 3, 4, 2, symbolic_expression="x + cos(x)")
    x = y = torch.randn(6, 2, 3, **DOUBLE)
    for index, weights in enumerate(stack.all_weights):
        layer = build(kind, 4 if index else 3, 4, symbolic_expression="x + cos(x)")
        layer.load_state_dict(dict(zip(layer.state_dict(), weights)))
        y = layer(y)[0]
    assert_near(stack(x)[0], y)


@kinds
@pytest.mark.parametrize("form", ["batched", "packed"])
def test_basis_on_input_is_the_twin_on_the_expanded_input(kind, form):
    layer = build(kind, 3, 4, 2, bidirectional=True, symbolic_expression="x + sin(x)", basis_on="input")
    twin = build(kind, 6, 4, 2, bidirectional=True, twin=True)
    twin.load_state_dict(layer.state_dict())
    layer = copy.deepcopy(layer)
    layer.flatten_parameters()

    def expanded(x):
        wide = torch.cat([floats(x)[0], floats(x)[0].sin()], -1)
        return twin(x._replace(data=wide) if form == "packed" else wide)

    x, _ = sequence(form)
    assert_all_near(everything(layer, x), everything(twin, x, call=expanded))
    assert layer.input_size == 3


@pytest.mark.parametrize("expression", ["x + cos(x)", "x + <v, x>*<w, x>"])
def test_each_packed_sequence_runs_as_it_would_alone(expression):
    layer = build("LSTM", 3, 4, 2, bidirectional=True, symbolic_expression=expression)
    pieces = [torch.randn(steps, 3, **DOUBLE) for steps in (2, 9, 5)]
    packed, (h, c) = layer(pack_sequence(pieces, enforce_sorted=False))
    padded, _ = pad_packed_sequence(packed)
    for index, piece in enumerate(pieces):
        assert_all_near([padded[: len(piece), index], h[:, index], c[:, index]], floats(layer(piece)))


def test_dropout_is_between_layers_and_only_in_training():
    layer = build("GRU", 3, 4, 2, dropout=1.0, symbolic_expression="x + cos(x)")
    plain = build("GRU", 3, 4, 2, symbolic_expression="x + cos(x)")
    plain.load_state_dict(layer.state_dict())
    x = torch.randn(6, 2, 3, **DOUBLE)
    (y, h), (other, _) = layer(x), layer(-x)
    assert torch.equal(y, other) and y.all()
    assert_near(h[0], plain(x)[1][0])
    assert_near(layer.eval()(x)[0], plain(x)[0])


def test_outputs_can_be_changed_in_place_and_the_state_is_left_alone():
    layer, x = build("LSTM", 3, 4, symbolic_expression="x + cos(x)"), sequence("batched")[0]
    hx = state("LSTM", 1, 2, 4)
    before = [tensor.detach().clone() for tensor in hx]
    got = everything(layer, x, hx, call=lambda *args: layer(*args)[0].relu_())
    assert_all_near(got, everything(layer, x, hx, call=lambda *args: layer(*args)[0].relu()))
    assert all(map(torch.equal, hx, before))


@pytest.mark.parametrize("expression", ["x", "x + cos(x)"])
def test_weights_that_are_computed_or_swapped_in(expression):
    layer, other = (build("GRU", 3, 4, symbolic_expression=expression) for _ in range(2))
    x = sequence("batched")[0]
    assert_near(torch.func.functional_call(layer, other.state_dict(), x)[0], other(x)[0])
    want = layer(x)[0]
    parametrizations.weight_norm(layer, "weight_hh_l0")
    assert_near(layer(x)[0], want, 1e-6)  # on CUDA, torch takes the norm's root in float32
    assert all(grad.any() for grad in everything(layer, x))


def test_torch_compile_takes_a_state_and_any_length_in_one_graph():
    torch.compiler.reset()
    layer = build("LSTM", 3, 4, symbolic_expression="x + cos(x)")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for steps in (5, 9, 6):
        args = torch.randn(steps, 2, 3, **DOUBLE, requires_grad=True), state("LSTM", 1, 2, 4)
        with torch.compiler.set_stance("default" if steps == 5 else "fail_on_recompile"):
            assert_all_near(everything(layer, *args, call=compiled), everything(layer, *args))


def test_torch_compile_of_a_packed_sequence():
    torch.compiler.reset()
    layer, x = build("RNN", 3, 4, symbolic_expression="x + cos(x)"), sequence("packed")[0]
    compiled = torch.compile(layer, backend="eager")
    assert_all_near(everything(layer, x, call=compiled), everything(layer, x))


@pytest.mark.parametrize("options", [{}, {"symbolic_expression": "x + cos(x)", "basis_on": "input"}])
def test_a_layer_on_torchs_kernel_compiles_for_any_length_and_maps_and_exports(options):
    torch.compiler.reset()
    layer = TNLSTM(3, 4, 2, **options, device=DEVICE)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for steps in (5, 9):
            x = torch.randn(steps, 2, 3, device=DEVICE)
            with torch.compiler.set_stance("default" if steps == 5 else "fail_on_recompile"):
                got, want = (
                    [y, *torch.autograd.grad(y.sin().sum(), list(layer.parameters()))]
                    for y in (compiled(x)[0], layer(x)[0])
                )
            assert_all_near(got, want, 1e-4)
    assert_near(torch.func.vmap(layer, 1, 1)(x)[0], want[0], 1e-4)
    assert "aten.lstm" in torch.export.export(layer.cpu(), (x.cpu(),)).graph_module.code


@pytest.mark.parametrize("route", ["expand", "torch"])
def test_a_cells_state_can_be_detached_in_place(route):
    cell = build("LSTM", 3, 4, cell=True, symbolic_expression="x + cos(x)")
    with tnlearn.backend(route):
        states = cell(torch.randn(2, 3, **DOUBLE))
    assert not any(state.detach_().requires_grad for state in states)


@pytest.mark.parametrize("cell", [False, True])
def test_products_of_projections(cell):
    module = build("RNN", 3, 4, cell=cell, symbolic_expression="<w1, x**2> + <w2, x>*<w3, x>")
    w_ih, w_hh, b_ih, b_hh = module.parameters()

    def project(x, weight, bias):
        w1, w2, w3 = weight.T.chunk(3)
        return x**2 @ w1 + (x @ w2) * (x @ w3) + bias

    def by_hand(x):
        states = [x.new_zeros(4)]
        for step in [x] if cell else x:
            states.append((project(step, w_ih, b_ih) + project(states[-1], w_hh, b_hh)).tanh())
        return states[-1] if cell else (torch.stack(states[1:]), states[-1][None])

    x = torch.randn(6, 3, **DOUBLE, requires_grad=True)
    assert_all_near(everything(module, x), everything(module, x, call=by_hand))


def test_a_neuron_without_weights():
    layer, x = build("RNN", 3, 4, bias=False, symbolic_expression="<x, x>"), torch.rand(2, 3, **DOUBLE) / 3
    first = x[0].square().sum().tanh()
    assert_near(layer(x)[0][1], (x[1].square().sum() + 4 * first**2).tanh().expand(4))
    assert layer.term_weights() == ()


def test_weights_have_a_block_for_each_term_and_start_as_the_twins():
    layer = TNGRU(30, 25, 2, bidirectional=True, symbolic_expression="x + sin(x)")
    assert [block.shape for block in layer.term_weights()] == [(75, 30)] * 2
    assert torch.equal(layer.term_weights("weight_ih_l1_reverse")[1], layer.weight_ih_l1_reverse[:, 50:])
    assert all(0.15 < parameter.abs().max() <= 0.2 for parameter in layer.parameters())
    assert repr(layer) == "TNGRU(30, 25, num_layers=2, bidirectional=True, symbolic_expression='x + sin(x)')"
    with pytest.raises(ValueError, match="choose from weight_ih, weight_hh"):
        TNGRUCell(3, 4).term_weights("bias_ih")


def test_arguments_by_position():
    layer = TNRNN(3, 4, 2, "relu", False, True, 0.5, True, "x + sin(x)", "cpu", torch.float64)
    assert layer.mode == "RNN_RELU" and (layer.bias, layer.batch_first, layer.dropout) == (False, True, 0.5)
    assert layer.weight_ih_l1_reverse.shape == (4, 16) and layer.weight_hh_l0.dtype == torch.float64
    assert TNLSTM(3, 4, 2, True, False, 0.0, False, "x + sin(x)").weight_hh_l1.shape == (16, 8)
    assert TNRNNCell(3, 4, False, "relu", "x + sin(x)").weight_ih.shape == (4, 6)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: TNRNN(3, 4, nonlinearity="gelu"), ValueError, "'tanh' or 'relu'"),
        (lambda: TNRNNCell(3, 4, True, "x + sin(x)"), ValueError, "'tanh' or 'relu'"),
        (lambda: TNGRUCell(3, 4, "x + sin(x)"), TypeError, "bias must be a bool"),
        (lambda: TNLSTM(3, 4, 1, "x + sin(x)"), TypeError, "bias"),
        (lambda: TNLSTM(3, 4, basis_on="hidden"), ValueError, "'both' or 'input'"),
        (lambda: TNGRU(3, 4, symbolic_expression="<w, x>**2", basis_on="input"), ValueError, "products"),
        (lambda: TNGRU(3, 0), ValueError, "hidden_size"),
        (lambda: TNLSTMCell(0, 4), ValueError, "must be positive"),
        (lambda: TNGRU(3, 4, 2, dropout=1.5), ValueError, "dropout"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize("expression", ["x", "x + sin(x)"])
def test_bad_input(expression):
    lstm, gru, cell = (kind(3, 4, symbolic_expression=expression) for kind in (TNLSTM, TNGRU, TNGRUCell))
    x, h = torch.randn(5, 2, 3), torch.randn(1, 2, 4)
    packed = functools.partial(PackedSequence, x.view(10, 3))
    for call, message in [
        (lambda: gru(x[..., :2]), r"\(steps, batch, 3\) or \(steps, 3\), not \(5, 2, 2\)"),
        (lambda: gru(x[None]), "the input must be"),
        (lambda: gru(x[:0]), "at least one step"),
        (lambda: gru(x.double()), "dtype"),
        (lambda: gru(x.long()), "int64"),
        (lambda: gru(x, h[:, :1]), r"state h must be \(1, 2, 4\), not \(1, 1, 4\)"),
        (lambda: gru(x[:, 0], h), r"state h must be \(1, 4\)"),
        (lambda: gru(x, (h, h)), "one tensor"),
        (lambda: gru(x, h.double()), "state h has torch.float64"),
        (lambda: gru(x, h.to("meta")), "state h is on meta"),
        (lambda: lstm(x, h), "a pair"),
        (lambda: lstm(x, (h, h[0])), "state c must be"),
        (lambda: gru(packed(torch.tensor([5, 4, 2]))), "batch_sizes"),
        (lambda: gru(packed(torch.tensor([4, 6]))), "batch_sizes"),
        (lambda: gru(packed(torch.tensor([5, 5]), torch.tensor([1, 0]))), "all 5 sequences"),
        (lambda: cell(x), r"\(batch, 3\) or \(3,\)"),
        (lambda: cell(x[0], h), r"state h must be \(2, 4\)"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    gru.weight_hh_l0 = nn.Parameter(torch.zeros(12, 3))
    with pytest.raises(InputError, match="weight_hh_l0 must be"):
        gru(x)


def test_a_vectorised_jacobian_of_a_final_state():
    layer, x = (
        tnlearn.TNLSTM(2, 3, symbolic_expression="x + sin(x)").to(DEVICE),
        torch.randn(5, 1, 2).to(DEVICE),
    )
    jacobians = [
        torch.autograd.functional.jacobian(lambda x: layer(x)[1][0], x, vectorize=v) for v in (True, False)
    ]
    assert_near(*jacobians, 1e-5)


@pytest.mark.parametrize("route", ROUTES)
def test_a_loss_on_the_last_memory_alone(route):
    layer, x = build("LSTM", 3, 4, symbolic_expression="x + cos(x)"), torch.randn(4, 1, 3, **DOUBLE)
    with tnlearn.backend(route):
        got = everything(layer, x.requires_grad_(), call=lambda x: layer(x)[1][1])
    assert_near(got[1], torch.func.grad(lambda x: layer(x)[1][1].sin().sum())(x))


class Unpacked(nn.Module):
    """A layer on plain tensors, which is all that `torch.jit.trace` takes."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, sizes=None):
        return tuple(floats(self.layer(x if sizes is None else PackedSequence(x, sizes))))


def traced_and_inputs(layer, packed):
    """A trace that was saved and loaded, an input of the traced length, and one of another length."""

    def example(*sizes):
        x = torch.randn((sum(sizes), 3) if packed else (len(sizes), sizes[0], 3), **DOUBLE)
        return (x, torch.tensor(sizes)) if packed else (x,)

    torch.jit.save(torch.jit.trace(Unpacked(layer), example(3, 3, 2, 1)), file := io.BytesIO())
    same = example(3, 3, 2, 1) if packed else example(5, 5, 5, 5)
    others = [example(4, 2, 2, 1) if packed else example(3, 3), example(2, 2, 2, 1, 1, 1)]
    return torch.jit.load(io.BytesIO(file.getvalue())), same, others


tracing = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")


@tracing
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("kind", "expression"), [("RNN", "x + <v, x>*<w, x>"), ("LSTM", "x + sin(x)"), ("GRU", "x + sin(x)")]
)
def test_a_trace_refuses_other_lengths_by_name(kind, expression, packed):
    layer = build(kind, 3, 4, bidirectional=True, symbolic_expression=expression)
    traced, same, others = traced_and_inputs(layer, packed)
    assert_all_near(traced(*same), Unpacked(layer)(*same))
    for other in others:
        with pytest.raises(torch.jit.Error, match="unrolled this tnlearn recurrent layer"):
            traced(*other)


@tracing
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("kind", "expression"), [("RNN", "x"), ("LSTM", "x + sin(x)"), ("GRU", "x + sin(x)")]
)
def test_a_trace_of_torchs_kernel_takes_any_length(kind, expression, packed):
    layer = build(kind, 3, 4, symbolic_expression=expression, basis_on="input")
    traced, same, others = traced_and_inputs(layer, packed)
    for args in (same, *others):
        assert_all_near(traced(*args), Unpacked(layer)(*args))


@pytest.mark.parametrize("kind", ["RNN", "LSTM", "GRU"])
@pytest.mark.parametrize("route", ["auto", "fused"])
def test_flops_are_those_of_the_products_with_every_term(kind, route):
    layer = build(kind, 3, 4, 2, bidirectional=True, symbolic_expression="x + x**2 + sin(x)")
    x, hx = torch.randn(9, 2, 3, **DOUBLE, requires_grad=True), state(kind, 4, 2, 4)
    gates = {"RNN": 1, "LSTM": 4, "GRU": 3}[kind]
    forward = 2 * (9 * 2) * (2 * gates * 4) * 3 * ((3 + 4) + (8 + 4))
    with tnlearn.backend(route), FlopCounterMode(display=False) as counter:
        y = layer(x, hx)[0]
        assert counter.get_total_flops() == forward
        y.sum().backward()
    assert counter.get_total_flops() == 3 * forward
