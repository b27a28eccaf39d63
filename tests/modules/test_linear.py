import math
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tnlearn
from tests.modules.contract import LEARNED, LayerContract
from tests.support import (
    DEVICE,
    ROUTES,
    assert_near,
    assert_same_function,
    guarded_launches,
    kept_for_backward,
    value_and_grads,
)
from tnlearn import TNLinear


@pytest.fixture(params=ROUTES)
def route(request):
    with tnlearn.backend(request.param):
        yield request.param


class TestLinear(LayerContract):
    def make(self, expression, **factory):
        return TNLinear(5, 7, expression, **factory)

    def twin(self):
        return nn.Linear(5, 7)

    def shape(self, batch):
        return (batch, 2, 5)


class TestLinearInBlocks(TestLinear):
    """The path of large CPU inputs."""

    @pytest.fixture
    def route(self, monkeypatch):
        monkeypatch.setattr("tnlearn.ops.op.SMALL", 0)
        with tnlearn.backend("torch"):
            yield "torch"


def test_weights_are_the_terms_blocks_side_by_side():
    layer = TNLinear(400, 30, "2@x + 4@x**3 + torch.sin(x)", dtype=torch.float64)
    w1, w2, w3 = layer.term_weights()
    x = torch.randn(6, 400, dtype=torch.float64)
    assert layer.weight.shape == (30, 1200) and list(layer.state_dict()) == ["weight", "bias"]
    assert_near(layer(x), x @ w1.T + x**3 @ w2.T + x.sin() @ w3.T + layer.bias)
    assert 0.049 < layer.weight.abs().max() <= 1 / math.sqrt(400)
    assert "x + x**3 + sin(x)" in repr(layer)


@pytest.mark.parametrize("shape", [(4,), (0, 4), (2, 3, 4), (2, 0, 4)])
@pytest.mark.parametrize("bias", [True, False])
def test_leading_shapes(route, shape, bias):
    layer, x = TNLinear(4, 3, "x + cos(x)", bias, DEVICE), torch.randn(shape, device=DEVICE)
    assert_near(layer(x).relu_(), F.linear(torch.cat([x, x.cos()], -1), layer.weight, layer.bias).relu())


@pytest.mark.parametrize("sizes", [(0, 3), (3, 0)])
def test_a_layer_without_inputs_or_outputs(route, sizes):
    layer = TNLinear(*sizes, "x + cos(x)", device=DEVICE)
    y, dx = value_and_grads(layer, [torch.randn(2, sizes[0], device=DEVICE)])
    assert y.shape == (2, sizes[1]) and not y.any() and not dx.any()


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (torch.ones(2, 8), r"must be \(\.\.\., 4\), not \(2, 8\)"),
        (torch.tensor(1.0), r"must be \(\.\.\., 4\)"),
        (torch.ones(2, 4).double(), "same dtype"),
        (torch.ones(2, 4).long(), "floating point"),
        (torch.ones(2, 4, device="meta"), "is on meta"),
    ],
)
def test_an_input_that_does_not_fit(route, x, cause):
    with pytest.raises(RuntimeError, match=cause):
        TNLinear(4, 3, "x + cos(x)")(x)


def test_float32_is_exact_unless_tf32_is_allowed(route):
    x = torch.full((64, 32), 1 + 2**-12 + 2**-23, device=DEVICE)
    weight = torch.eye(32, 64, device=DEVICE)
    y, dx = value_and_grads(lambda x: tnlearn.compile("x + x**2").linear(x, weight), [x], x)
    assert torch.equal(y, x) and torch.equal(dx, x)


def test_the_second_derivative_of_a_cube(route):
    x = torch.tensor([2.0], device=DEVICE, requires_grad=True)
    y = tnlearn.compile("x**3").linear(x, torch.ones(1, 1, device=DEVICE))
    (slope,) = torch.autograd.grad(y, x, create_graph=True)
    assert torch.autograd.grad(slope, x)[0].item() == 12


def test_higher_derivatives_of_a_layer_applied_twice(route):
    def penalty(linear):
        def function(x, weight):
            (slope,) = torch.autograd.grad(linear(linear(x, weight), weight).sum(), weight, create_graph=True)
            return slope

        return function

    inputs = [torch.randn(3, 4, dtype=torch.float64, device=DEVICE), torch.randn(4, 8).double().to(DEVICE)]
    reference = penalty(lambda x, w: F.linear(torch.cat([x, x.sin()], -1), w))
    assert_same_function(penalty(tnlearn.compile("x + sin(x)").linear), reference, inputs)


def test_jacobians_by_every_method(route):
    layer, x = TNLinear(3, 2, "x + x**3", device=DEVICE), torch.randn(3, device=DEVICE)
    w1, w3 = layer.term_weights()
    want = w1 + 3 * w3 * x**2
    assert_near(torch.autograd.functional.jacobian(layer, x, vectorize=True), want)
    assert_near(torch.func.jacfwd(layer)(x), want)
    assert_near(torch.func.jacfwd(torch.func.jacfwd(layer))(x), torch.diag_embed(6 * w3 * x))
    with torch.autograd.forward_ad.dual_level():
        y = layer(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)))
        assert_near(torch.autograd.forward_ad.unpack_dual(y).tangent, want.sum(1))


@pytest.mark.parametrize("expression", ["x + x**2", "x + x**2 + x**3 + sin(x) + cos(x) + tanh(x)"])
def test_a_large_input_keeps_only_itself_and_the_parameters(expression):
    layer, x = TNLinear(32, 8, expression, device=DEVICE), torch.randn(70_000, 32, device=DEVICE)
    with kept_for_backward() as kept:
        layer(x.requires_grad_())
    assert [tensor.data_ptr() for tensor in kept] == [t.data_ptr() for t in (x, layer.weight, layer.bias)]


@pytest.mark.parametrize("forced", ["auto", "fused"])
def test_inductor_with_two_expressions_and_dynamic_shapes(forced):
    torch.compiler.reset()
    model = nn.Sequential(TNLinear(6, 8, "x + sin(x)"), TNLinear(8, 2, "x + x**2")).to(DEVICE)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    with tnlearn.backend(forced):
        for rows in (5, 9):
            x = torch.randn(rows, 6, device=DEVICE)
            for got, want in zip(value_and_grads(compiled, [x]), value_and_grads(model, [x])):
                assert_near(got, want)


def test_torch_compile_with_families_and_learned_parameters():
    torch.compiler.reset()
    model = nn.Sequential(tnlearn.TNConv1d(2, 3, 1, symbolic_expression=LEARNED), TNLinear(4, 2, LEARNED))
    x, compiled = torch.randn(5, 2, 4), torch.compile(model, fullgraph=True, backend="aot_eager")
    for got, want in zip(*(torch.autograd.grad(f(x).sum(), model.parameters()) for f in (compiled, model))):
        assert_near(got, want, 1e-5)


def test_a_compiled_model_runs_our_kernels_and_a_strict_export_does_not():
    torch.compiler.reset()
    layer, x = TNLinear(4, 3, "x + sin(x)", device=DEVICE), torch.randn(5, 4, device=DEVICE)
    with tnlearn.backend("fused"), guarded_launches() as launched:
        torch.compile(layer, fullgraph=True, backend="aot_eager")(x).sum().backward()
        torch.export.export(layer, (x,), strict=True).module()(x)
    assert launched == ["linear_forward", "linear_grad_weight", "sum_parts"]


def test_a_traced_graph_holds_the_kernels_or_their_equal(route):
    from torch.fx.experimental.proxy_tensor import make_fx

    layer, x, other = TNLinear(4, 3, "x + sin(x)", device=DEVICE), *torch.randn(2, 5, 4, device=DEVICE)
    assert_near(make_fx(layer)(x)(other), layer(other))


def test_torchs_encoder_layer_does_not_skip_a_single_term():
    block, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    block.linear1 = TNLinear(8, 16, "sin(3*x)")
    assert_near(torch.no_grad()(block)(x), block(x))


def test_a_pickle_opens_in_a_new_process(tmp_path):
    layer, x = TNLinear(4, 3, "x + 2@(x + x**2) + gelu(x)"), torch.randn(5, 4)
    torch.save((layer, x, layer(x)), tmp_path / "layer.pt")
    script = "import sys, torch; layer, x, y = torch.load(sys.argv[1], weights_only=False); assert layer(x).equal(y)"
    subprocess.run([sys.executable, "-c", script, tmp_path / "layer.pt"], check=True)


def _train_one_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    layer, x = torch.load(f"{folder}/given.pt", weights_only=False)
    model = nn.parallel.DistributedDataParallel(layer)
    with tnlearn.backend("fused"):
        model(x.chunk(2)[rank]).square().mean().backward()
    torch.save(layer.weight.grad, f"{folder}/{rank}.pt")
    torch.distributed.barrier()
    os._exit(0)  # gloo's threads can abort a Python that is shutting down


def test_distributed_data_parallel(tmp_path):
    layer, x = TNLinear(4, 3, "x + sin(x)", device=DEVICE), torch.randn(8, 4, device=DEVICE)
    torch.save((layer, x), tmp_path / "given.pt")
    torch.multiprocessing.spawn(_train_one_rank, (tmp_path,), nprocs=2)
    layer(x).square().mean().backward()
    for rank in range(2):
        assert_near(torch.load(tmp_path / f"{rank}.pt"), layer.weight.grad)


@pytest.mark.gigabytes(45)
@pytest.mark.gpu
@pytest.mark.parametrize("forced", ["fused", "expand"])
def test_more_than_2_to_the_31_elements(forced):
    layer = TNLinear(32, 32, "x + cos(x)", device="cuda", dtype=torch.bfloat16)
    x = torch.randn(2**26 + 100, 32, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    grad, tail = torch.zeros_like(x), x[-64:].detach().requires_grad_()
    grad[-64:] = 1
    with tnlearn.backend(forced):
        y = layer(x)
    dx, dw = torch.autograd.grad(y, [x, layer.weight], grad)
    want = F.linear(torch.cat([tail, tail.cos()], 1), layer.weight, layer.bias)
    for got, expected in zip(
        (y[-64:], dx[-64:], dw), (want, *torch.autograd.grad(want.sum(), [tail, layer.weight]))
    ):
        assert_near(got, expected)
    del x, y, dx, grad
    torch.cuda.empty_cache()
