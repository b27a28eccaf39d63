"""Every route of the recurrent operation against the textbook equations in float64."""

import inspect
import math
import threading

import pytest
import torch
import torch.nn.functional as F
import triton.language as tl  # noqa: F401  (the interpreter looks for it beside the function that it runs)

import tnlearn
from tests.support import DEVICE, TOLERANCE, assert_near, guarded_launches, kept_for_backward
from tnlearn.errors import BackendError
from tnlearn.ops.recurrent import steps as recurrent_steps
from tnlearn.ops.recurrent import tuning
from tnlearn.ops.recurrent.op import plan_for, recurrent
from tnlearn.ops.recurrent.tuning import RecurrentTile
from tnlearn.runtime.gpus import GPUS
from tnlearn.runtime.kernels import Kernels

GATES = {"RNN_TANH": 1, "RNN_RELU": 1, "LSTM": 4, "GRU": 3}
BASES = {
    "x": lambda x: [x],
    "x + cos(x)": lambda x: [x, x.cos()],
    "sign(x)": lambda x: [x.sign()],
    "x + sqrt(x)": lambda x: [x, x.sqrt()],
    "x*log(abs(x)) + x": lambda x: [x * x.abs().log(), x],
    "x + x**2 + x**3 + sin(x) + tanh(x)": lambda x: [x, x**2, x**3, x.sin(), x.tanh()],
}
HELD, SHARED = tuning.held(16, 2), RecurrentTile(16, 16, 16, 4, 2)
WAYS = {
    "held": ("fused", HELD),
    "shared": ("fused", SHARED),
    "expand": ("expand", None),
    "torch": ("torch", None),
}


def textbook_step(mode, p, q, h, c):
    if mode == "LSTM":
        i, f, g, o = (p + q).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c
    if mode == "GRU":
        (pr, pz, pn), (qr, qz, qn) = p.chunk(3, -1), q.chunk(3, -1)
        z = (pz + qz).sigmoid()
        return (1 - z) * (pn + (pr + qr).sigmoid() * qn).tanh() + z * h, c
    return (p + q).tanh() if mode == "RNN_TANH" else (p + q).relu(), c


def textbook(mode, basis, x, lengths, states, weights):
    """A padded x, (steps, batch, in), gives a padded output. A sequence that is over keeps its state."""
    outputs, finals = [], []
    for direction, (w_ih, w_hh, *biases) in enumerate(weights):
        h = c = x.new_zeros((x.shape[1], len(w_hh) // GATES[mode]))
        if states:
            h, c = states[0][direction], states[-1][direction]
        steps = {}
        for t in reversed(range(len(x))) if direction else range(len(x)):
            p = F.linear(torch.cat(basis(x[t]), -1), w_ih, *biases[:1])
            q = F.linear(torch.cat(basis(h), -1), w_hh, *biases[1:])
            running = (t < lengths)[:, None]
            h, c = (
                torch.where(running, new, old) for new, old in zip(textbook_step(mode, p, q, h, c), (h, c))
            )
            steps[t] = h
        outputs.append(torch.stack([steps[t] for t in range(len(x))]))
        finals.append((h, c) if mode == "LSTM" else (h,))
    return [torch.cat(outputs, -1), *map(torch.stack, zip(*finals))]


def check(mode, expression="x + cos(x)", steps=4, batch=2, width=5, directions=1, lengths=None,
          dtype=torch.float32, given=True, bias=True):  # fmt: skip
    """Outputs, final states and all gradients match, and no kernel strays. Returns the kernels that ran."""
    basis, rows = tnlearn.compile(expression).basis, GATES[mode] * width
    shapes = [(rows, basis.size * 3), (rows, basis.size * width), (rows,), (rows,)][: 4 if bias else 2]
    n_states = given * (1 + (mode == "LSTM"))
    tensors = [
        torch.rand(steps, batch, 3) + 0.1,
        *(torch.rand(directions, batch, width) + 0.1 for _ in range(n_states)),
    ]
    tensors += [torch.randn(shape) / (basis.size * width) ** 0.5 / 2 for shape in shapes * directions]
    ends = torch.tensor(lengths or [steps] * batch)
    present = torch.arange(steps)[:, None] < ends

    def ours(x, states, weights):
        x, sizes = (x[present], present.sum(1)) if lengths else (x, None)
        biased = [(*own, None, None)[:4] for own in weights]
        sides = [(w_ih, b_ih, [], w_hh, b_hh, []) for w_ih, w_hh, b_ih, b_hh in biased]
        return recurrent(basis, mode, x, sizes, states, sides)

    def theirs(x, states, weights):
        y, *finals = textbook(mode, BASES[expression], x, ends, states, weights)
        return [y[present] if lengths else y, *finals]

    def results(function, **to):
        x, *rest = inputs = [tensor.to(dtype).to(**to).detach().requires_grad_() for tensor in tensors]
        weights = [rest[start : start + len(shapes)] for start in range(n_states, len(rest), len(shapes))]
        outputs = function(x, rest[:n_states], weights)
        generator = torch.Generator().manual_seed(1)
        grads = [(torch.randint(-16, 17, y.shape, generator=generator) / 8).to(y) for y in outputs]
        return [*outputs, *torch.autograd.grad(outputs, inputs, grads)]

    with guarded_launches() as launched:
        got = results(ours, device=DEVICE)
    for actual, expected in zip(got, results(theirs, dtype=torch.float64), strict=True):
        assert actual.dtype == dtype
        assert_near(actual, expected, 2 * TOLERANCE[dtype])
    return launched


@pytest.fixture(autouse=True)
def _no_plan_outlives_its_patch(monkeypatch):
    monkeypatch.setattr("tnlearn.ops.recurrent.op._few_steps", lambda cell: 4)  # the interpreter needs few
    plan_for.cache_clear()
    yield
    plan_for.cache_clear()


@pytest.fixture(params=WAYS)
def way(request, monkeypatch):
    route, tile = WAYS[request.param]
    monkeypatch.setattr(tuning, "tile", lambda shape: tile)
    with tnlearn.backend(route):
        yield route


@pytest.mark.parametrize("mode", GATES)
def test_one_direction_from_zeros(way, mode):
    launched = check(mode, given=False, bias=mode == "GRU")
    assert launched.count("recurrent_forward") == launched.count("recurrent_backward") == (way == "fused")


@pytest.mark.parametrize("mode", ["RNN_TANH", "LSTM", "GRU"])
def test_both_directions_of_a_packed_sequence(way, mode):
    check(mode, directions=2, lengths=[4, 2], dtype=torch.float64)


@pytest.mark.parametrize(("mode", "dtype"), [("LSTM", torch.bfloat16), ("GRU", torch.float16)])
def test_sixteen_bits(way, mode, dtype):
    check(mode, batch=1, directions=2, dtype=dtype)


@pytest.mark.parametrize(
    "expression", ["x", "sign(x)", "x*log(abs(x)) + x", "x + x**2 + x**3 + sin(x) + tanh(x)"]
)
def test_other_bases(way, expression):
    check("GRU", expression, batch=1)


def test_a_unit_that_is_off_stops_an_infinite_slope(way):
    check("RNN_RELU", "x + sqrt(x)", batch=1, dtype=torch.float64)


@pytest.mark.parametrize("mode", ["RNN_TANH", "LSTM", "GRU"])
def test_chunks_of_steps_join_up(monkeypatch, mode):
    monkeypatch.setattr(recurrent_steps, "_CPU_CHUNK", 1)
    monkeypatch.setattr(recurrent_steps, "_OTHER_CHUNK", 1)
    with tnlearn.backend("torch"):
        check(mode, steps=30, batch=4, directions=2, lengths=[30, 29, 11, 11])
        check(mode, steps=19, directions=2)


@pytest.mark.parametrize("mode", GATES)
def test_the_plain_loop_of_short_sequences(mode):
    check(mode, steps=3, batch=3, directions=2, lengths=[3, 2, 1], given=mode != "GRU")
    check(mode, steps=2, dtype=torch.bfloat16, bias=False)


@pytest.mark.parametrize("mode", ["LSTM", "GRU"])
def test_inference_gives_the_same_output_and_keeps_nothing(way, mode):
    layer = {"LSTM": tnlearn.TNLSTM, "GRU": tnlearn.TNGRU}[mode](
        3, 5, symbolic_expression="x + cos(x)", device=DEVICE
    )
    x = torch.randn(4, 1, 3, device=DEVICE)
    with torch.inference_mode(), guarded_launches():
        y = layer(x)[0]
    assert_near(y, layer(x)[0])


def test_what_backward_keeps_is_linear_in_the_length_and_free_of_terms():
    def kept(expression, steps):
        layer = tnlearn.TNLSTM(3, 5, symbolic_expression=expression, device=DEVICE)
        with kept_for_backward() as tensors:
            layer(torch.randn(steps, 2, 3, device=DEVICE))
        return sum(tensor.numel() for tensor in tensors if not isinstance(tensor, torch.nn.Parameter))

    assert kept("x + x**2", 40) == 40 * 2 * (3 + 6 * 5) == 4 * kept("x + x**2 + x**3 + sin(x)", 10)


def test_a_forced_route_that_cannot_run_says_so(monkeypatch):
    monkeypatch.setattr(tuning, "tile", lambda shape: None)
    with tnlearn.backend("fused"), pytest.raises(BackendError, match="5 hidden units do not fit"):
        check("GRU")


@pytest.fixture
def programs_side_by_side(monkeypatch):
    """The interpreter runs programs one after another. Those that wait for each other need a thread each."""
    if DEVICE == "cuda":
        return
    from triton.runtime import interpreter

    builder, own, threads = interpreter.interpreter_builder, threading.local(), []
    start = interpreter.GridExecutor.__init__

    def threaded(executor, kernel, *args, **kwargs):
        def run(index, arguments):
            own.index = index
            kernel(**arguments)

        def program(**arguments):
            threads.append(threading.Thread(target=run, args=(own.index, arguments), daemon=True))
            if len(threads) == math.prod(builder.grid_dim):
                for thread in threads:
                    thread.start()
                while threads:
                    threads.pop().join(60)

        start(executor, kernel, *args, **kwargs)
        if kernel.__name__.startswith("recurrent"):
            program.__signature__ = inspect.signature(kernel)
            executor.fn = program

    index = property(lambda _: own.index, lambda _, value: setattr(own, "index", value))
    monkeypatch.setattr(type(builder), "grid_idx", index, raising=False)
    monkeypatch.setattr(interpreter.GridExecutor, "__init__", threaded)


def test_programs_that_share_sequences_take_turns_on_the_chip(programs_side_by_side, monkeypatch):
    monkeypatch.setattr(tuning, "tile", lambda shape: SHARED._replace(split=32))
    monkeypatch.setattr(Kernels, "gpu", lambda self, device: GPUS["sm_86"]._replace(processors=4))
    with tnlearn.backend("fused"):
        launched = check("LSTM", steps=3, batch=18, width=20, directions=2, lengths=[3] * 9 + [2] * 8 + [1])
    assert launched.count("recurrent_forward") == launched.count("recurrent_backward") == 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mode", "steps", "batch", "width", "dtype"),
    [
        ("LSTM", 200, 32, 64, torch.float32),
        ("GRU", 50, 9, 50, torch.float16),
        ("RNN_TANH", 50, 33, 128, torch.float32),
        ("LSTM", 100, 70, 200, torch.float32),
        ("GRU", 100, 64, 256, torch.bfloat16),
        ("LSTM", 20, 300, 512, torch.float16),
        ("GRU", 20, 20, 100, torch.float64),
        ("GRU", 10, 600, 130, torch.float32),
        ("RNN_RELU", 10, 3, 1, torch.float32),
        ("LSTM", 4, 70000, 8, torch.float32),
    ],
)
def test_real_sizes(mode, steps, batch, width, dtype):
    lengths = sorted([steps, *torch.randint(1, steps + 1, (batch - 1,)).tolist()], reverse=True)
    launched = check(mode, steps=steps, batch=batch, width=width, directions=2, lengths=lengths, dtype=dtype)
    assert "recurrent_backward" in launched


@pytest.mark.gpu
def test_a_cuda_graph_replays_programs_that_wait_for_each_other():
    layer = tnlearn.TNLSTM(8, 256, symbolic_expression="x + cos(x)", device="cuda").requires_grad_(False)
    x = torch.randn(30, 20, 8, device="cuda")
    with tnlearn.backend("fused"):
        layer(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layer(x)[0]
        for _ in range(2):
            x.normal_()
            graph.replay()
            assert torch.equal(y, layer(x)[0])


@pytest.mark.gigabytes(30)
@pytest.mark.gpu
def test_real_sizes_past_32_bit_offsets():
    factory = {"device": "cuda", "dtype": torch.float16}
    layer = tnlearn.TNLSTM(8, 32, symbolic_expression="x + cos(x)", **factory).requires_grad_(False)

    def last_sequences(x):
        y = layer(x.requires_grad_())[0][:, -4:].clone()
        return y.detach(), torch.autograd.grad(y.square().sum(), x)[0][:, -4:].clone()

    x = torch.randn(260, 1 << 16, 8, **factory)  # 2**31 gate values end at step 256
    for got, want in zip(last_sequences(x.detach()), last_sequences(x[:, -4:].clone())):
        assert_near(got[-3:], want[-3:], 1e-2)
    torch.cuda.empty_cache()
