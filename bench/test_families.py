"""Families in TNLinear against inkan, pykan and hand-written torch; and a spline network against pykan's."""

import time
from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import tnlearn
from bench.measure import training_step
from tnlearn import TNLinear

CPU, GPU, QUICK = pytest.mark.cpu, pytest.mark.gpu, pytest.mark.quick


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


def lbfgs(model, x, y):
    def loss():
        model.zero_grad()
        value = F.mse_loss(model(x), y).log()
        value.backward()
        return value

    torch.optim.LBFGS(model.parameters(), max_iter=500, history_size=10, line_search_fn="strong_wolfe").step(
        loss
    )


def levenberg_marquardt(model, x, y):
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
    """The example of docs/bases.md, for longer, and with one more refinement."""
    torch.manual_seed(seed)
    model = tnlearn.TNMLP((2, 5, 1), "identity", ["bspline(x, 5)", "bspline(x, 5, lo=-5, hi=5)"])
    train(model, x, y)
    for grid in (10, 20):
        first, second = model.layers
        model.layers[0] = tnlearn.refit(first, f"bspline(x, {grid})", x)
        model.layers[1] = tnlearn.refit(second, f"bspline(x, {grid}, lo=-5, hi=5)", first(x))
        train(model, x, y)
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
