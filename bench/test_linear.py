"""TNLinear against the same layer in eager torch, its torch.compile, and nn.Linear."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bench.measure import in_child, training_step
from tnlearn import TNLinear

BASES = {
    1: ("tanh(x)", lambda x: [x.tanh()]),
    2: ("x + gelu(x)", lambda x: [x, F.gelu(x)]),
    3: ("x + x**2 + sin(x)", lambda x: [x, x**2, x.sin()]),
    5: ("x + x**2 + x**3 + x**4 + x**5", lambda x: [x, *(x**k for k in range(2, 6))]),
    **{
        2 * n: (
            " + ".join(f"sin({k}*x) + cos({k}*x)" for k in range(1, n + 1)),
            lambda x, n=n: [f(k * x) for k in range(1, n + 1) for f in (torch.sin, torch.cos)],
        )
        for n in (4, 16)
    },
}
CPU, GPU, QUICK = pytest.mark.cpu, pytest.mark.gpu, pytest.mark.quick


def case(rows, n_in, n_out, dtype, *marks, terms=3, train=True):
    name = f"{rows}x{n_in}x{n_out} {dtype}" + f", {terms} terms" * (terms != 3) + ", inference" * (not train)
    return pytest.param(name, rows, n_in, n_out, getattr(torch, dtype), terms, train, marks=marks, id=name)


CASES = [
    case(1, 50, 30, "float32", train=False),
    case(128, 50, 30, "float32", QUICK),
    case(1024, 64, 64, "float32", CPU),
    case(4096, 32, 32, "float32", CPU),
    case(4096, 512, 512, "float32", CPU),
    case(20000, 77, 13, "float32", CPU),
    case(262144, 32, 32, "float32", CPU, QUICK),
    case(2621440, 32, 32, "float32", CPU),
    case(262144, 32, 32, "float32", CPU, train=False),
    case(65536, 32, 32, "float64", CPU),
    *(case(32768, 32, 32, "float32", CPU, terms=terms) for terms in (1, 2, 5, 8, 32)),
    case(1048576, 32, 32, "bfloat16", GPU, QUICK),
    case(1048576, 32, 32, "float32", GPU, QUICK),
    case(1048576, 32, 32, "float64", GPU),
    case(1048576, 32, 32, "bfloat16", GPU, train=False),
    case(10485760, 32, 32, "bfloat16", GPU),
    case(1048576, 50, 30, "float16", GPU),
    case(262144, 128, 128, "bfloat16", GPU),
    case(16384, 512, 512, "bfloat16", GPU, QUICK),
    case(16384, 512, 512, "float32", GPU),
    case(8192, 4096, 4096, "bfloat16", GPU),
    *(case(1048576, 32, 32, "bfloat16", GPU, terms=terms) for terms in (1, 2, 5, 8, 32)),
]


@pytest.mark.parametrize(("name", "rows", "n_in", "n_out", "dtype", "terms", "train"), CASES)
def test_linear(race, device, quick, name, rows, n_in, n_out, dtype, terms, train):
    torch.compiler.reset()
    expression, basis = BASES[terms]
    factory = {"device": device, "dtype": dtype}
    layer = TNLinear(n_in, n_out, expression, **factory)
    wide, plain = nn.Linear(terms * n_in, n_out, **factory), nn.Linear(n_in, n_out, **factory)

    def eager(x):
        return F.linear(torch.cat(basis(x), -1), layer.weight, layer.bias)

    def contender(forward, module, x):
        if train:
            return training_step(forward, [x.requires_grad_()], list(module.parameters()))
        return torch.no_grad()(lambda: [forward(x)])

    x = torch.randn(rows, n_in, **factory)
    contenders = {
        "tnlearn": contender(layer, layer, x),
        "eager": contender(eager, layer, x),
        "torch.compile": contender(torch.compile(eager), layer, x),
        "nn.Linear(K*in, out)": contender(wide, wide, torch.randn(rows, terms * n_in, **factory)),
        "nn.Linear(in, out)": contender(plain, plain, x),
    }
    race(
        "TNLinear",
        name,
        contenders,
        rounds=9 if rows * n_in < 5e7 else 3,
        agree=["eager", "torch.compile"],
        # In 16 bits the baseline rounds k*x before its sine.
        tolerance=(0.1 if terms > 5 else 0.02) if dtype.itemsize == 2 else 1e-4,
        flops=(6 if train else 2) * rows * terms * n_in * n_out,
        traffic=rows * (3 * n_in + 2 * n_out if train else n_in + n_out) * dtype.itemsize,
        dtype=dtype,
        graphs=True,
    )


@pytest.mark.parametrize("shape", [(128, 50, 30), (4096, 512, 512)], ids=str)
def test_plain_x(race, device, shape):
    layer, twin = TNLinear(*shape[1:], device=device), nn.Linear(*shape[1:], device=device)
    twin.load_state_dict(layer.state_dict())
    x = torch.randn(shape[:2], device=device, requires_grad=True)
    contenders = {
        name: training_step(m, [x], list(m.parameters())) for name, m in [("tnlearn", layer), ("twin", twin)]
    }
    race("TNLinear with x alone", "x".join(map(str, shape)), contenders, rounds=21, agree=["twin"])


PRODUCTS = "<w1, x**2> + <w2, x>*<w3, x>"


@pytest.mark.parametrize("shape", [(128, 256, 256), (65536, 32, 32), (4096, 512, 512)], ids=str)
def test_products(race, device, shape):
    layer = TNLinear(*shape[1:], PRODUCTS, device=device)
    a, b, c = (block.detach().clone().requires_grad_() for block in layer.term_weights())
    x = torch.randn(shape[:2], device=device, requires_grad=True)

    def by_hand(x, a, b, c):
        return F.linear(x**2, a, layer.bias) + F.linear(x, b) * F.linear(x, c)

    contenders = {
        "tnlearn": training_step(layer, [x], list(layer.parameters())),
        "by hand": training_step(lambda x: by_hand(x, a, b, c), [x], [a, b, c, layer.bias]),
        "by hand, from one weight": training_step(
            lambda x: by_hand(x, *layer.weight.chunk(3, 1)), [x], list(layer.parameters())
        ),
    }
    race(f"TNLinear with `{PRODUCTS}`", "x".join(map(str, shape)), contenders, agree=["by hand"], graphs=True)


@CPU
def test_products_against_the_incumbent(record, incumbent):
    script = f"""
import timeit, torch, tnlearn
layer, x = tnlearn.TNLinear(256, 256, {PRODUCTS!r}), torch.randn(128, 256, requires_grad=True)
print(min(timeit.repeat(lambda: layer(x).sum().backward(), number=3, repeat=7)) / 3)
"""

    def measure():
        ours, theirs = in_child(script), (incumbent or pytest.skip("needs --incumbent"))(script)
        return {
            "128x256x256": {
                "tnlearn, ms": ours * 1e3,
                "the incumbent's default mode": f"{theirs / ours:.0f}x",
            }
        }

    record("Products of projections against the incumbent", measure)
