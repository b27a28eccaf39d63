"""Whole networks on a GPU. "auto" does not take their kernels yet, so these races force the route, and time "auto" too."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tnlearn
from bench.measure import training_step
from bench.test_estimators import table
from bench.test_linear import BASES

pytestmark = pytest.mark.gpu
QUICK = pytest.mark.quick
EXPRESSION, terms = BASES[3]


def case(rows, sizes, dtype, *marks):
    name = f"{rows} rows, {'-'.join(map(str, sizes))}, {dtype}"
    return pytest.param(name, rows, sizes, getattr(torch, dtype), marks=marks, id=name)


@pytest.mark.parametrize(
    ("name", "rows", "sizes", "dtype"),
    [
        case(1048576, (32,) * 5, "bfloat16", QUICK),
        case(4096, (32,) * 5, "bfloat16", QUICK),
        case(1048576, (64,) * 5, "bfloat16"),
        case(1048576, (32,) * 5, "float32"),
        case(100000, (200, 50, 30, 1), "float16"),
        case(262144, (128,) * 4, "bfloat16"),
    ],
)
def test_network(race, device, name, rows, sizes, dtype):
    """The aims, for four layers of 32 in bfloat16.

    With a million rows, as replays of a graph: 2x the plain network and 4x the same function, both compiled.
    With 4,096 rows, as called: 1.5x the plain network, eager.
    """
    torch.compiler.reset()
    model = tnlearn.TNMLP(sizes, "relu", EXPRESSION, device=device, dtype=dtype)
    layers = [nn.Linear(*pair, device=device, dtype=dtype) for pair in pairwise(sizes)]
    plain = nn.Sequential(*[module for layer in layers for module in (nn.ReLU(), layer)][1:])

    def by_hand(x):
        for i, layer in enumerate(model.layers):
            x = F.linear(torch.cat(terms(x.relu() if i else x), -1), layer.weight, layer.bias)
        return x

    x = (torch.randn(rows, sizes[0], device=device, dtype=dtype) / 2).requires_grad_()
    steps = {
        "tnlearn": (model, model),
        "layer by layer (auto)": (model, model),
        "torch.compile": (torch.compile(by_hand), model),
        "plain, eager": (plain, plain),
        "plain, torch.compile": (torch.compile(plain), plain),
    }
    contenders = {key: training_step(f, [x], list(owner.parameters())) for key, (f, owner) in steps.items()}
    contenders["tnlearn"] = tnlearn.backend("fused")(contenders["tnlearn"])
    race(
        "TNMLP as one operation",
        name,
        contenders,
        agree=["layer by layer (auto)", "torch.compile"],
        # A rounding that changes a sign switches a ReLU, and with it a whole share of the gradient.
        tolerance=0.2 if dtype.itemsize == 2 else 5e-3,
        flops=6 * rows * sum(layer.weight.numel() for layer in model.layers),
        traffic=rows * (3 * sizes[0] + 2 * sizes[-1]) * dtype.itemsize,
        dtype=dtype,
        graphs=True,
    )


@pytest.mark.parametrize(("route", "d_model", "width"), [("fused", 32, 128), ("expand", 512, 2048)])
def test_feed_forward(race, device, route, d_model, width):
    factory = {"device": device, "dtype": torch.bfloat16}
    layer = tnlearn.TNTransformerEncoderLayer(
        d_model, 4, width, 0.0, "gelu", batch_first=True, symbolic_expression=EXPRESSION, **factory
    )
    x = torch.randn(64, 256, d_model, requires_grad=True, **factory)
    folded, apart = (training_step(layer, [x], list(layer.parameters())) for _ in range(2))
    contenders = {"tnlearn": tnlearn.backend(route)(folded), "auto": apart}
    title = "An encoder layer with its activation folded"
    race(title, f"{d_model}-{width}, {route}", contenders, agree=["auto"], tolerance=0.05, graphs=True)


@pytest.mark.parametrize("neurons", ["x", EXPRESSION])
def test_estimator(race, device, neurons):
    """The aim is an epoch twice as fast as layer by layer, at the default sizes."""
    X, y = table(10_000, 16)
    model = tnlearn.MLPRegressor(neurons, gpu=1, max_iter=20)
    contenders = {
        "tnlearn": tnlearn.backend("fused")(lambda: model.fit(X, y)),
        "auto": lambda: model.fit(X, y),
    }
    race("MLPRegressor with its network as one operation", neurons, contenders, rounds=2, memory=False)
