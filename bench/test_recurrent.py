"""The recurrent layers against plain autograd loops with the same two terms, and their torch.nn twins."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import tnlearn
from bench.measure import training_step

EXPRESSION = "x + sin(x)"
CPU, GPU, QUICK = pytest.mark.cpu, pytest.mark.gpu, pytest.mark.quick


def project(x, weight, bias):
    return F.linear(torch.cat([x, x.sin()], -1), weight, bias)


def rnn(p, q, h, c):
    return (p + q).tanh(), c


def lstm(p, q, h, c):
    i, f, g, o = (p + q).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def gru(p, q, h, c):
    (pr, pz, pn), (qr, qz, qn) = p.chunk(3, -1), q.chunk(3, -1)
    n = (pn + (pr + qr).sigmoid() * qn).tanh()
    return n + (pz + qz).sigmoid() * (h - n), c


STEPS = {"RNN": rnn, "LSTM": lstm, "GRU": gru}


def loop(kind, layer, hoisted, of_input=project, of_state=project):
    """One cell call a step; `hoisted` projects the input of all steps first."""
    w_ih, w_hh, b_ih, b_hh = layer.parameters(recurse=False)

    def forward(x):
        h = c = x.new_zeros((x.shape[1], layer.hidden_size))
        outputs = []
        for p in of_input(x, w_ih, b_ih) if hoisted else (of_input(step, w_ih, b_ih) for step in x):
            h, c = STEPS[kind](p, of_state(h, w_hh, b_hh), h, c)
            outputs.append(h)
        return torch.stack(outputs)

    return forward


def case(kind, steps, batch, width, *marks, dtype="float32", train=True):
    name = f"{kind} {steps}x{batch}x{width} {dtype}" + ", inference" * (not train)
    return pytest.param(name, kind, (steps, batch, width), getattr(torch, dtype), train, marks=marks, id=name)


CASES = [
    case("LSTM", 32, 32, 32),
    case("LSTM", 32, 32, 64, GPU),
    case("LSTM", 256, 32, 64, QUICK),
    case("LSTM", 1024, 32, 32, CPU),
    case("LSTM", 1024, 32, 64, GPU),
    case("LSTM", 128, 32, 128),
    case("LSTM", 128, 32, 256, GPU),
    case("LSTM", 32, 32, 180, CPU),
    case("LSTM", 32, 32, 256, CPU),
    case("LSTM", 32, 32, 512, CPU),
    case("LSTM", 32, 1024, 64, CPU),
    case("LSTM", 128, 32, 512, GPU),
    case("GRU", 256, 32, 64),
    case("GRU", 128, 32, 128),
    case("GRU", 100, 7, 50),
    case("RNN", 256, 32, 64),
    case("RNN", 128, 32, 128),
    case("LSTM", 256, 1, 64, train=False),
    case("LSTM", 1, 1, 32, CPU, train=False),
    case("LSTM", 2, 32, 64, CPU),
    case("GRU", 6, 32, 64, CPU),
    case("RNN", 6, 1, 32, CPU, train=False),
    case("RNN", 2560, 32, 64),
    case("LSTM", 256, 32, 64, GPU, dtype="bfloat16"),
    case("LSTM", 128, 1024, 64, GPU),
    case("LSTM", 128, 64, 512, GPU, dtype="bfloat16"),
]


def contender(forward, module, x, train=True):
    if train:
        return training_step(forward, [x.requires_grad_()], list(module.parameters()))
    return torch.no_grad()(lambda: [forward(x)])


def pair(name, width, expression=EXPRESSION, **options):
    layer = getattr(tnlearn, "TN" + name)(width, width, symbolic_expression=expression, **options)
    return layer, getattr(nn, name)(width, width, **options)


@pytest.mark.parametrize(("name", "kind", "shape", "dtype", "train"), CASES)
def test_layer(race, device, name, kind, shape, dtype, train):
    layer, twin = pair(kind, shape[2], device=device, dtype=dtype)
    x = torch.randn(shape, device=device, dtype=dtype)
    # On a GPU the loops take seconds, so past the shortest sequences only the faster one runs.
    loops = ["step loop, input first", "step loop"][: 2 if device == "cpu" or shape[0] <= 32 else 1]
    contenders = {
        "tnlearn": contender(lambda x: layer(x)[0], layer, x, train),
        **{name: contender(loop(kind, layer, name != "step loop"), layer, x, train) for name in loops},
        "twin (one term)": contender(lambda x: twin(x)[0], twin, x, train),
    }
    race(
        "Recurrent layers (steps x batch x width)",
        name,
        contenders,
        rounds=7 if device == "cpu" else 3,
        agree=loops,
        tolerance=0.05 if dtype.itemsize == 2 else 1e-4,
        flops=(6 if train else 2) * shape[0] * shape[1] * 2 * layer.weight_hh_l0.numel(),
        dtype=dtype,
        memory=shape[0] <= 256 or device != "cpu",  # the CPU's profiler is slow on long loops
        graphs=shape[0] <= 1024,
    )


def chebyshev(x, weight, bias, a):
    members = [x, 2 * x * x - 1]
    while len(members) < 8:
        members.append(2 * x * members[-1] - members[-2])
    return F.linear(torch.cat(members, -1), weight, bias)


def rbf(x, weight, bias, a):
    centres = torch.linspace(-2, 2, 8, device=x.device)[:, None]
    return F.linear(torch.exp(-(((x[..., None, :] - centres) * 1.75) ** 2)).flatten(-2), weight, bias)


def learned(x, weight, bias, a):
    return F.linear(torch.cat([x, (a * x).sin()], -1), weight, bias)


BASES = {"chebyshev(x, 8)": chebyshev, "rbf(x, 8)": rbf, "x + sin(a*x); a=1": learned}


@pytest.mark.parametrize("expression", BASES)
def test_families_and_learned_parameters(race, device, expression):
    layer = tnlearn.TNGRU(32, 32, symbolic_expression=expression, device=device)
    x, inner = torch.rand(64, 32, 32, device=device) * 2 - 1, layer.inner
    sides = [functools.partial(BASES[expression], a=inner.get(f"a_{side}_l0")) for side in ("ih", "hh")]
    contenders = {
        "tnlearn": contender(lambda x: layer(x)[0], layer, x),
        "step loop, input first": contender(loop("GRU", layer, True, *sides), layer, x),
    }
    race("A GRU with other bases, 64x32x32", expression, contenders, rounds=7, agree=list(contenders)[1:])


def test_packed_stack(race, device):
    layer, twin = pair("GRU", 64, num_layers=2, bidirectional=True, device=device)
    lengths, x = torch.randint(20, 129, (32,)), torch.randn(128, 32, 64, device=device)
    packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
    contenders = {
        name: contender(lambda rows, m=m: m(packed._replace(data=rows))[0].data, m, packed.data)
        for name, m in [("tnlearn", layer), ("twin (one term)", twin)]
    }
    race("Packed sequences", "GRU, 2 layers, both directions, 20 to 128 steps x32x64", contenders, rounds=5)


@pytest.mark.parametrize("kind", STEPS)
@pytest.mark.parametrize(("batch", "width", "train"), [(32, 64, True), (1, 32, False)])
def test_cell(race, device, kind, batch, width, train):
    cell, twin = pair(kind + "Cell", width, device=device)
    x = torch.randn(32, batch, width, device=device)

    def stepped(module):
        def forward(x):
            states = [None]
            for step in x:
                states.append(module(step, states[-1]))
            return torch.stack([state[0] if kind == "LSTM" else state for state in states[1:]])

        return contender(forward, module, x, train)

    eager = contender(loop(kind, cell, hoisted=False), cell, x, train)
    contenders = {"tnlearn": stepped(cell), "eager": eager, "twin (one term)": stepped(twin)}
    name = f"{kind} 32x{batch}x{width}" + ", inference" * (not train)
    race("Recurrent cells in a loop", name, contenders, rounds=5, agree=["eager"])


def test_plain_x(race, device):
    layer, twin = pair("LSTM", 64, "x", device=device)
    twin.load_state_dict(layer.state_dict())
    x = torch.randn(32, 32, 64, device=device)
    contenders = {
        name: contender(lambda x, m=m: m(x)[0], m, x) for name, m in [("tnlearn", layer), ("twin", twin)]
    }
    race("TNLSTM with x alone", "32x32x64", contenders, rounds=11, agree=["twin"])
