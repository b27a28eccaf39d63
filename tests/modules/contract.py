"""What every layer promises. A family's tests subclass `LayerContract` as `TestSomething`."""

import copy
import io

import pytest
import torch

import tnlearn
from tests.support import DEVICE, ROUTES, assert_near, value_and_grads

EXPRESSION = "x + x**2 + cos(x)"
LEARNED = "x + cos(a*x + b) + rbf(x, 2, learn=True); a=2, b=0.5"
WRITTEN_OUT = "x + cos(2*x + 0.5) + exp(-((x + 2)/4)**2) + exp(-((x - 2)/4)**2)"


def learned_of(layer):
    return {name: parameter for name, parameter in layer.named_parameters() if "inner." in name}


class LayerContract:
    tolerance = 1e-5

    def make(self, expression, **factory):
        """A small layer without dropout; `factory` is device and dtype."""
        raise NotImplementedError

    def twin(self):
        """The torch.nn layer that `make("x")` stands in for, or None."""

    def shape(self, batch):
        """The shape of an input."""
        raise NotImplementedError

    def output(self, layer, x):
        """One tensor from a call of `layer`, which may be any callable that stands for it."""
        return layer(x)

    @pytest.fixture(params=ROUTES)
    def route(self, request):
        with tnlearn.backend(request.param):
            yield request.param

    @pytest.fixture(autouse=True)
    def _strict_float32(self):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False, deterministic=True):
            yield

    def layer(self, **factory):
        return self.make(EXPRESSION, device=DEVICE, **factory)

    def input(self, batch=3, **factory):
        return torch.randn(self.shape(batch), device=DEVICE, **factory) / 2

    def results(self, layer, x, call=None):
        """The output, and the gradients of the input and of every parameter."""
        x = x.detach().requires_grad_()
        y = self.output(layer if call is None else call, x)
        grad = torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape).sin().to(y.dtype)
        return [y, *torch.autograd.grad(y, [x, *layer.parameters()], grad, materialize_grads=True)]

    def assert_same(self, got, want, tolerance=None):
        assert_near(got[0], want[0], tolerance or self.tolerance)
        assert_near(got[1], want[1], tolerance or self.tolerance)
        # Together, since a gradient that is zero in theory is only rounding error by itself.
        together = [torch.cat([grad.flatten() for grad in grads[2:]]) for grads in (got, want)]
        assert_near(*together, tolerance or self.tolerance)

    def test_plain_x_is_the_twin(self):
        twin = self.twin() or pytest.skip("torch.nn has no such layer")
        layer = self.make("x", device=DEVICE)
        layer.load_state_dict(twin.to(DEVICE).state_dict())
        twin.load_state_dict(layer.state_dict())
        x = self.input()
        self.assert_same(self.results(layer, x), self.results(twin, x))

    def test_strides_do_not_matter(self, route):
        layer, x = self.layer(), self.input()
        want = self.results(layer, x)
        transposed = x.transpose(0, -1).contiguous().transpose(0, -1)
        for view in (transposed, x.repeat_interleave(2, -1)[..., ::2]):
            self.assert_same(self.results(layer, view), want)
        expanded = x[:1].expand(x.shape)
        self.assert_same(self.results(layer, expanded), self.results(layer, expanded.clone()))

    def test_gradients_of_a_sum_and_of_a_cat(self, route):
        layer, x = self.layer(), self.input().requires_grad_()
        y = self.output(layer, x)
        weights = torch.randn(y.shape[-1] * 2, device=DEVICE)
        for loss, grad in [
            (y.sum(), 1),
            ((torch.cat([y, y.detach()], -1) * weights).sum(), weights.chunk(2)[0]),
        ]:
            dense = (torch.ones_like(y) * grad).contiguous()
            (got,) = torch.autograd.grad(loss, x, retain_graph=True)
            torch.testing.assert_close(got, torch.autograd.grad(y, x, dense, retain_graph=True)[0])

    def test_autocast(self, route):
        layer, x = self.layer(), self.input()

        def call(*args, **kwargs):  # backward runs outside
            with torch.autocast(DEVICE, torch.bfloat16):
                return layer(*args, **kwargs)

        got = self.results(layer, x, call)
        assert got[0].dtype == self.autocast_dtype()
        assert all(grad.dtype == torch.float32 for grad in got[1:])
        self.assert_same(got, self.results(layer, x), 5e-2)

    def autocast_dtype(self):
        return torch.bfloat16

    def test_runs_repeat_bit_for_bit_and_backward_runs_twice(self, route):
        layer, x = self.layer(), self.input().requires_grad_()
        before = x.detach().clone()
        assert all(map(torch.equal, self.results(layer, x), self.results(layer, x)))
        loss = self.output(layer, x).sin().sum()
        first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
        assert torch.equal(first, second) and torch.equal(x, before)

    def test_frozen_parameters_and_an_input_without_gradient(self, route):
        layer, x = self.layer(), self.input()
        self.output(layer, x.requires_grad_()).sin().sum().backward()
        parameters = [p for p in layer.parameters() if p.grad is not None]
        for only in (x, parameters[0], parameters[-1]):
            for tensor in (x, *layer.parameters()):
                tensor.requires_grad_(tensor is only)
            torch.testing.assert_close(
                torch.autograd.grad(self.output(layer, x).sin().sum(), only)[0], only.grad
            )

    def test_an_empty_batch(self, route):
        layer = self.layer()
        y, dx, *grads = self.results(layer, self.input(0))
        assert y.numel() == 0 and dx.shape == self.shape(0)
        assert not any(grad.any() for grad in grads)

    def test_double_backward(self, route):
        layer, x = self.layer(dtype=torch.float64), self.input(dtype=torch.float64)
        direction = torch.randn_like(x)

        def slope(x, **options):
            return torch.autograd.grad(self.output(layer, x.requires_grad_()).sin().sum(), x, **options)[0]

        (curvature,) = torch.autograd.grad(slope(x, create_graph=True), x, direction)
        x = x.detach()
        assert_near(curvature, (slope(x + 1e-6 * direction) - slope(x - 1e-6 * direction)) / 2e-6, 1e-6)

    def test_torch_func(self, route):
        layer, x = self.layer(dtype=torch.float64), self.input(dtype=torch.float64)

        def loss(x):
            return self.output(layer, x).sin().sum()

        value, slope = value_and_grads(loss, [x], torch.ones(()))
        direction = torch.randn_like(x)
        assert_near(torch.func.grad(loss)(x), slope, 1e-10)
        assert_near(torch.func.jvp(loss, (x,), (direction,))[1], (slope * direction).sum(), 1e-9)
        assert_near(
            torch.func.vmap(loss)(torch.stack([x, direction])), torch.stack([value, loss(direction)]), 1e-10
        )

    def test_torch_compile(self, route):
        torch.compiler.reset()
        layer = self.layer()
        compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
        for batch in (3, 7):
            x = self.input(batch)
            self.assert_same(self.results(layer, x, compiled), self.results(layer, x))

    def test_export_keeps_values_and_gradients(self):
        contract, layer, x = self, self.layer(), self.input()

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = layer

            def forward(self, x):
                return contract.output(self.layer, x)

        with tnlearn.backend("fused"):
            program = torch.export.export(Model(), (x,))
        assert "ops.tnlearn" not in program.graph_module.code
        for got, want in zip(value_and_grads(program.module(), [x]), value_and_grads(Model(), [x])):
            assert_near(got, want, self.tolerance)

    def test_the_meta_device(self):
        y = self.output(self.make(EXPRESSION, device="meta"), self.input().to("meta"))
        assert y.is_meta and y.shape == self.output(self.layer(), self.input()).shape

    def test_copies_and_pickles_after_a_call(self, route):
        layer, x = self.layer(), self.input()
        want = self.output(layer, x)
        torch.save(layer, file := io.BytesIO())
        for other in (copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
            assert torch.equal(self.output(other, x), want)

    def test_a_state_dict_records_its_terms(self):
        torch.save(self.layer().state_dict(), file := io.BytesIO())
        state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        self.make("2@X + x*x + torch.cos(x) - 1").load_state_dict(state)
        with pytest.raises(RuntimeError, match="saved for the terms"):
            self.make("x + cos(x) + x**2").load_state_dict(state)

    def test_families_and_learned_parameters(self, route):
        factory = {"device": DEVICE, "dtype": torch.float64}
        layer, fixed = self.make(LEARNED, **factory), self.make(WRITTEN_OUT, **factory)
        x, learned = self.input(dtype=torch.float64), learned_of(layer)
        fixed.load_state_dict({name: p for name, p in layer.named_parameters() if name not in learned})
        directions = [torch.randn_like(parameter) for parameter in learned.values()]

        def loss(step):
            for parameter, direction in zip(learned.values(), directions):
                parameter.data += step * direction
            return self.output(layer, x).sin().sum()

        with tnlearn.backend("torch"):
            assert_near(self.output(layer, x), self.output(fixed, x), 1e-10)
            loss(0.1)  # now each feature has values of its own
            slope = (loss(1e-5) - loss(-2e-5)) / 2e-5
        grads = torch.autograd.grad(loss(1e-5), list(learned.values()))
        assert_near(sum((grad * direction).sum() for grad, direction in zip(grads, directions)), slope, 1e-5)

    def test_learned_parameters_are_stored_and_restarted(self):
        layer, empty = self.make(LEARNED, device=DEVICE), self.make(LEARNED, device="meta")
        x, starts = self.input(), copy.deepcopy(learned_of(layer))
        assert {name.rpartition(".")[2][0] for name in starts} == set("abcw") and not learned_of(self.layer())
        for parameter in learned_of(layer).values():
            parameter.data += torch.rand_like(parameter)
        torch.save(layer, file := io.BytesIO())
        empty.to_empty(device=DEVICE).load_state_dict(layer.state_dict())
        for other in (
            empty,
            copy.deepcopy(layer),
            torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        ):
            assert torch.equal(self.output(other, x), self.output(layer, x))
        for module in layer.modules():
            getattr(module, "reset_parameters", lambda: None)()
        torch.testing.assert_close(learned_of(layer), starts)

    def test_route_names_the_route(self, route):
        found = self.layer().route(self.input())
        assert found == route or route == "auto"

    @pytest.mark.gpu
    def test_a_cuda_graph_of_a_shape_never_seen(self, route):
        layer, x = self.layer(), self.input(37)
        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            self.results(layer, self.input())  # cuBLAS and cuDNN make their handles outside a capture
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
            got = [tensor.detach() for tensor in self.results(layer, x)]
        x.copy_(self.input(37))
        graph.replay()
        self.assert_same(got, self.results(layer, x))

    @pytest.mark.gpu
    @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
    def test_a_layer_on_another_gpu(self, route):
        layer, x = self.layer(), self.input()
        self.assert_same(self.results(copy.deepcopy(layer).cuda(1), x.cuda(1)), self.results(layer, x))
        assert torch.cuda.current_device() == 0
