"""The recurrent layers' native loop against the textbook equations, and the calls that "auto" gives it."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import tnlearn
from tests.modules.recurrent import test_bases, test_layers
from tests.ops.test_recurrent import GATES, check
from tests.support import DEVICE, assert_near
from tnlearn.errors import InputError
from tnlearn.ops.recurrent import native_route

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="these layers are built on the GPU")
EXPRESSION = "x + cos(x)"


class TestCell(test_layers.TestCell):
    test_torch_compile = None  # a compiled cell is not native


@pytest.mark.parametrize("mode", GATES)
@pytest.mark.parametrize("width", [1, 16, 37])
def test_each_cell_at_widths_that_fill_a_vector_or_do_not(mode, width):
    check(mode, steps=3, batch=7, width=width, given=width > 1, bias=width != 16)
    check(mode, batch=3, width=width, directions=2, lengths=[4, 2, 1], dtype=torch.float64)


@pytest.mark.parametrize("mode", ["LSTM", "GRU"])
@pytest.mark.parametrize("count", [1, 3])
def test_threads_groups_of_sequences_and_calls_join_up(mode, count, threads, monkeypatch):
    monkeypatch.setattr(native_route, "_PART", 1)
    monkeypatch.setattr(native_route, "_CALL", 1)
    threads(count)
    check(mode, steps=8, batch=160, directions=2, lengths=[8] * 50 + [5] * 70 + [1] * 40)


def test_a_sequence_gets_the_same_bits_in_any_batch(threads):
    layer, x = tnlearn.TNLSTM(20, 40, symbolic_expression=EXPRESSION), torch.randn(30, 23, 20)

    def last(x):
        y = layer(x.requires_grad_())[0][:, -1]
        return y, torch.autograd.grad(y.square().sum(), x)[0][:, -1]

    threads(2)
    assert all(map(torch.equal, last(x[:, -1:].clone()), last(x)))


@pytest.mark.parametrize(("kind", "expression"), [("LSTM", test_bases.FIXED), ("GRU", test_bases.LEARNED)])
def test_families_and_learned_parameters(kind, expression):
    layer = test_bases.build(kind, expression, num_layers=2, bidirectional=True, dtype=torch.float64)
    assert layer.route(torch.randn(5, 2, 3, dtype=torch.float64)) == "native"
    test_bases.check(layer, expression, [2, 6, 5])
    with tnlearn.backend("native"):
        test_bases.check(layer.float(), expression, [6, 6], 0.1, torch.autocast("cpu", torch.bfloat16)(layer))


def test_second_derivatives_with_learned_parameters():
    layer = test_bases.build("GRU", test_bases.LEARNED, bidirectional=True, dtype=torch.float64)
    x = torch.randn(3, 2, 3, dtype=torch.float64, requires_grad=True)

    def curvatures():
        (slope,) = torch.autograd.grad(layer(x)[0].sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(layer.parameters()))

    with tnlearn.backend("torch"):
        want = curvatures()
    test_layers.assert_all_near(curvatures(), want)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_made_after_a_call_computes_the_step():
    cell, x = tnlearn.TNGRUCell(3, 4, symbolic_expression=EXPRESSION).requires_grad_(False), torch.randn(2, 3)
    cell(x)
    for traced in (torch.jit.trace(cell, x), make_fx(lambda x: cell(x))(x)):
        assert_near(traced(-x), cell(-x))


def test_a_compiled_layer_is_native_too():
    torch.compiler.reset()
    layer, x = tnlearn.TNGRU(3, 5, symbolic_expression=EXPRESSION), torch.randn(9, 2, 3, requires_grad=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, *(test_layers.everything(layer, x, call=call) for call in (compiled, layer))))


def test_auto_leaves_wide_layers_and_other_types_to_torch():
    narrow, wide = (tnlearn.TNLSTMCell(3, width, symbolic_expression=EXPRESSION) for width in (8, 300))
    x = torch.randn(2, 3)
    assert (narrow.route(x), wide.route(x)) == ("native", "torch")
    with torch.autocast("cpu"):
        assert narrow.route(x) == "torch"
    assert narrow.half().route(x.half()) == "torch"


def test_a_repeated_call_notices_what_has_changed():
    cell, x, h = tnlearn.TNGRUCell(3, 4, symbolic_expression=EXPRESSION), torch.randn(2, 3), torch.randn(2, 4)
    cell.requires_grad_(False)
    want = cell(x, h)
    assert cell(x, h.requires_grad_()).requires_grad and not want.requires_grad
    assert_near(cell(x, torch.complex(h, -h).conj().imag), want)  # a negated view
    with torch.autocast("cpu"):
        assert cell(x, h).dtype == torch.bfloat16
    cell(x, h)
    cell.bias_hh.data = cell.bias_hh.double()
    with pytest.raises(InputError, match="same dtype"):
        cell(x, h)
    cell.float()(x, h)
    cell.weight_ih.untyped_storage().resize_(0)
    with pytest.raises(InputError, match="freed"):
        cell(x, h)


def test_backward_takes_saved_tensors_in_any_type_and_layout():
    layer, x = tnlearn.TNLSTM(3, 5, symbolic_expression=EXPRESSION), torch.randn(6, 2, 3, requires_grad=True)
    want = test_layers.everything(layer, x)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t, lambda t: torch.stack([t, t], -1).double()[..., 0]
    ):
        y, (h, c) = layer(x)
    loss = y.sin().sum() + (2 * h).sin().sum() + (3 * c).sin().sum()
    for got, expected in zip(torch.autograd.grad(loss, [x, *layer.parameters()]), want[3:], strict=True):
        assert_near(got, expected)
