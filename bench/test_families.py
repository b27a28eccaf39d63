"""Families in TNLinear against inkan, pykan and hand-written torch; a spline network against pykan's; and the tools."""

import io
import time
from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import tnlearn
from bench.measure import seconds, training_step
from tnlearn import TNLinear

CPU, GPU = pytest.mark.cpu, pytest.mark.gpu


# Each takes x of (rows, in), and gives (rows, members, in).
def spline(x, grid):
    """Cubic B-splines on even knots: the four pieces that are not zero, scattered to their places."""
    position = ((x + 1) * (grid / 2) + 3).clamp(-1, grid + 6)
    cell = position.detach().floor()
    u = position - cell
    u2 = u * u
    u3 = u2 * u
    pieces = torch.stack([(1 - u) ** 3, 3 * u3 - 6 * u2 + 4, 3 * (u + u2 - u3) + 1, u3], 1) / 6
    places = cell.long()[:, None] + torch.arange(1, 5, device=x.device)[:, None]
    members = x.new_zeros(len(x), grid + 11, x.shape[1]).scatter(1, places, pieces)
    return torch.cat([F.silu(x)[:, None], members[:, 4:-4]], 1)


def chebyshev(x):
    u = x.tanh()
    members, twice = [u, 2 * u * u - 1], 2 * u
    for _ in range(6):
        members.append(twice * members[-1] - members[-2])
    return torch.stack(members, 1)


def fourier(x):
    angles = x[:, None] * torch.arange(1, 17, device=x.device, dtype=x.dtype)[:, None]
    return torch.stack([angles.sin(), angles.cos()], 2)


def rbf(x):
    centres = torch.linspace(-2, 2, 8, device=x.device, dtype=x.dtype)[:, None]
    return torch.exp(-(((x[:, None] - centres) * 1.75) ** 2))


FAMILIES = {
    "spline 5": ("silu(x) + bspline(x, 5)", lambda x: spline(x, 5)),
    "spline 20": ("silu(x) + bspline(x, 20)", lambda x: spline(x, 20)),
    "Chebyshev 8": ("chebyshev(tanh(x), 8)", chebyshev),
    "Fourier 16": ("fourier(x, 16)", fourier),
    "RBF 8": ("rbf(x, 8)", rbf),
}


def size(rows, n_in, n_out, dtype, *marks):
    name = f"{rows}x{n_in}x{n_out} {dtype}"
    return pytest.param((name, rows, n_in, n_out, getattr(torch, dtype)), marks=marks, id=name)


SIZES = [
    size(64, 8, 8, "float32", CPU),
    size(256, 32, 32, "float32", CPU),
    size(16384, 32, 32, "float32", CPU),
    size(262144, 32, 32, "bfloat16", GPU),
    size(65536, 128, 128, "bfloat16", GPU),
]


def step_of(forward, module, x):
    return training_step(forward, [x], [p for p in module.parameters() if p.requires_grad])


def on_routes(layer, x, device):
    """Our contenders: the default, and the route that it is most worth knowing about on this device."""
    other = "torch" if device == "cpu" else "fused"

    def forced(x):
        with tnlearn.backend(other):
            return layer(x)

    return {"tnlearn": step_of(layer, layer, x), f"tnlearn, {other} route": step_of(forced, layer, x)}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("sizes", SIZES)
def test_family(race, device, family, sizes):
    torch.compiler.reset()
    (name, rows, n_in, n_out, dtype), (expression, members) = sizes, FAMILIES[family]
    layer = TNLinear(n_in, n_out, expression, device=device, dtype=dtype)
    x = (2 * torch.rand(rows, n_in, device=device, dtype=dtype) - 1).requires_grad_()

    def eager(x):
        return F.linear(members(x).flatten(1), layer.weight, layer.bias)

    contenders = on_routes(layer, x, device)
    contenders |= {
        "eager": step_of(eager, layer, x),
        "torch.compile": step_of(torch.compile(eager), layer, x),
    }
    if family.startswith("spline"):
        grid = int(family.split()[1])
        theirs = pytest.importorskip("inkan").KANLayer(n_in, n_out, grid).to(device, dtype)
        contenders["inkan"] = step_of(theirs, theirs, x)
        if rows * n_in * n_out < 1 << 29:  # it keeps several tensors of that many elements
            pykan = pytest.importorskip("kan").KANLayer(n_in, n_out, grid, 3).to(device)
            contenders["pykan"] = step_of(lambda x: pykan(x.float())[0], pykan, x)  # it has no 16-bit form
    race(
        "Families in TNLinear",
        f"{family}, {name}",
        contenders,
        agree=["eager", "torch.compile"],
        tolerance=0.2 if dtype.itemsize == 2 else 1e-4,  # in 16 bits the baseline rounds a member's argument
        graphs=True,
    )


@CPU
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("rows", "width"), [(5000, 32), (100, 256), (4, 512)])
def test_between_the_sizes_and_wide(race, device, family, rows, width):
    expression, members = FAMILIES[family]
    layer, x = TNLinear(width, width, expression), (2 * torch.rand(rows, width) - 1).requires_grad_()
    eager = step_of(lambda x: F.linear(members(x).flatten(1), layer.weight, layer.bias), layer, x)
    contenders = {**on_routes(layer, x, device), "eager": eager}
    race("Families at other sizes", f"{family}, {rows}x{width}x{width}", contenders, 5, agree=["eager"])


LEARNED = {
    "Fourier 16": ("fourier(x, 16, learn=True)", "fourier(x, 16)"),
    "RBF 8": ("rbf(x, 8, learn=True)", "rbf(x, 8)"),
    "one wave": ("x + sin(a*x + b); a=2, b=1", "x + sin(2*x + 1)"),
}


@pytest.mark.parametrize("family", LEARNED)
@pytest.mark.parametrize("sizes", SIZES[1:])
def test_learned_against_fixed(race, device, family, sizes):
    name, rows, n_in, n_out, dtype = sizes
    learned, fixed = (TNLinear(n_in, n_out, text, device=device, dtype=dtype) for text in LEARNED[family])
    x = torch.randn(rows, n_in, device=device, dtype=dtype, requires_grad=True)
    contenders = on_routes(learned, x, device)
    contenders |= {key.replace("tnlearn", "fixed"): step for key, step in on_routes(fixed, x, device).items()}
    race("Learned parameters against fixed ones", f"{family}, {name}", contenders, graphs=True)


def lbfgs(model, x, y, stage):
    def loss():
        model.zero_grad()
        value = F.mse_loss(model(x), y).log()
        value.backward()
        return value

    options = {"max_iter": (200, 300, 900)[stage], "history_size": 50, "line_search_fn": "strong_wolfe"}
    torch.optim.LBFGS(model.parameters(), **options).step(loss)


def levenberg_marquardt(model, x, y, stage):
    """Damped Gauss-Newton steps. `torch.func` gives each row's gradient in one call."""
    parameters, damping = dict(model.named_parameters()), 1e-2
    row_gradients = torch.func.vmap(
        torch.func.grad(lambda values, row: torch.func.functional_call(model, values, row)[0]), (None, 0)
    )
    with torch.no_grad():
        for _ in range(25):
            start, errors = parameters_to_vector(parameters.values()), (y - model(x))[:, 0]
            jacobian = torch.cat([g.flatten(1) for g in row_gradients(parameters, x).values()], 1).double()
            curvature, slope = jacobian.T @ jacobian, jacobian.T @ errors.double()
            for _ in range(10):
                step = torch.linalg.solve(curvature + damping * torch.eye(len(start)), slope)
                vector_to_parameters(start + step.float(), parameters.values())
                if (y - model(x)).norm() < errors.norm():
                    damping /= 3
                    break
                damping *= 4


def fit_ours(x, y, seed, train):
    """As in docs/bases.md, but for longer, with one more refinement, and with the term silu(x) as in pykan."""

    def expressions(grid):
        return [f"silu(x) + bspline(x, {grid})", f"silu(x) + bspline(x, {grid}, lo=-5, hi=5)"]

    torch.manual_seed(seed)
    model = tnlearn.TNMLP((2, 5, 1), "identity", expressions(5))
    train(model, x, y, 0)
    for stage, grid in enumerate((10, 20), start=1):
        inputs = (x, model.layers[0](x))
        model.layers = nn.ModuleList(map(tnlearn.refit, model.layers, expressions(grid), inputs))
        train(model, x, y, stage)
    return model


def fit_pykan(x, y, seed):
    """Its own refinement and L-BFGS, with up to 400 iterations on each grid, and its slow symbolic branch off."""
    model = pytest.importorskip("kan").KAN(
        [2, 5, 1], 3, 3, seed=seed, auto_save=False, symbolic_enabled=False
    )
    dataset = {"train_input": x, "train_label": y, "test_input": x[:2], "test_label": y[:2]}
    for grid in (3, 5, 10, 20):
        if grid > 3:
            model(x)  # it refines on the inputs of its last call
            model = model.refine(grid)
            model.auto_save = False
        model.fit(dataset, "LBFGS", steps=20)
    return model


@CPU
def test_a_spline_network_against_pykan(record, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # pykan writes checkpoints
    x = torch.rand(2000, 2, generator=torch.Generator().manual_seed(0)) * 2 - 1
    y = torch.exp(torch.sin(torch.pi * x[:, :1]) + x[:, 1:] ** 2)
    pytest.importorskip("kan")

    fits = {
        "tnlearn, L-BFGS": partial(fit_ours, train=lbfgs),
        "tnlearn, Levenberg-Marquardt": partial(fit_ours, train=levenberg_marquardt),
        "pykan, L-BFGS": fit_pykan,
    }

    def measure():
        rows = {name: {} for name in fits}
        for seed, (name, fit) in product(range(3), fits.items()):
            start = time.perf_counter()
            model = fit(x[:1000], y[:1000], seed)
            rows[name][f"seed {seed}, s"] = time.perf_counter() - start
            rows[name][f"seed {seed}, test RMSE"] = f"{F.mse_loss(model(x[1000:]), y[1000:]).sqrt():.1e}"
        return rows

    record("A [2, 5, 1] spline network on exp(sin(pi*x1) + x2**2)", measure)


@CPU
def test_the_tools(record):
    """Each is timed once, on an expression that no cache holds."""
    model, x = tnlearn.TNMLP((12,) * 4, "identity", "silu(x) + bspline(x)"), torch.randn(20_000, 12)
    (
        tnlearn.plot(model, x),
        tnlearn.refit(model, "silu(x) + bspline(x, 20)", x[:9]),
    )  # compiles the native code
    jobs = {
        "compile, 3 terms": lambda: tnlearn.compile("x + x**3 + cos(7*x)"),
        "compile, 500 terms": lambda: tnlearn.compile(" + ".join(f"sin({k}*x)" for k in range(1, 501))),
        "compile, 200 products": lambda: tnlearn.compile([f"<1, x>*<1, cos({k}*x)>" for k in range(1, 201)]),
        "convert, nn.Transformer": partial(
            tnlearn.convert, nn.Transformer(batch_first=True), "x + sin(7*x)", "*.linear?"
        ),
        "convert, fourier(x, 100)": partial(tnlearn.convert, nn.Linear(16, 16), "x + fourier(x, 100)"),
        "plot, 432 edges": lambda: tnlearn.plot(model, x).savefig(io.BytesIO()),
        "refit, 432 edges": lambda: tnlearn.refit(model, "silu(x) + bspline(x, 20)", x),
    }
    record("Tools", lambda: {name: {"ms": 1e3 * seconds(job, "cpu")} for name, job in jobs.items()})
