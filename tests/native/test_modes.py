"""Native layers that are called while one of torch's modes is on."""

import pytest
import torch

import tnlearn
from tests.modules.recurrent.test_layers import floats
from tests.support import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="these layers are built on the GPU")
EXPRESSION = "x + cos(x)"
LAYERS = {
    "linear": lambda: tnlearn.TNLinear(3, 5, EXPRESSION),
    "cell": lambda: tnlearn.TNLSTMCell(3, 5, symbolic_expression=EXPRESSION),
    "layer": lambda: tnlearn.TNGRU(3, 5, symbolic_expression=EXPRESSION),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_compiled_function_runs_the_backward_of_an_eager_call_as_it_is(kind):
    layer, x, graphs = LAYERS[kind](), torch.randn(12, 3), []
    loss = floats(layer(x))[0].sum()
    want = torch.autograd.grad(loss, list(layer.parameters()), retain_graph=True)
    torch.compiler.reset()
    torch.compile(lambda: loss.backward(), backend=lambda graph, _: graphs.append(graph) or graph)()
    assert not graphs
    assert all(map(torch.equal, (parameter.grad for parameter in layer.parameters()), want))


@pytest.mark.parametrize("route", ["auto", "torch"])
@pytest.mark.parametrize("kind", LAYERS)
def test_inference_mode_outranks_enable_grad(kind, route):
    layer, x = LAYERS[kind](), torch.randn(12, 3)
    with tnlearn.backend(route):
        with torch.inference_mode(), torch.enable_grad():
            got, _ = floats(layer(x.clone())), layer(x)
        want = floats(layer(x))
    torch.testing.assert_close(got, want)
    assert want[0].requires_grad and not got[0].requires_grad
