"""The native route on a CPU, on one thread and on two: layers, networks, splines, and the estimators."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from threadpoolctl import threadpool_info, threadpool_limits

from bench.measure import in_child, seconds, training_step
from bench.test_estimators import sklearn_mlp, table
from tnlearn import TNMLP, MLPRegressor, TNLinear, backend

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")]
THREE = "x + x**2 + sin(x)"


@pytest.fixture(params=[1, 2], ids=["1 thread", "2 threads"])
def threads(request):
    """The words for a case's name. The limit holds for torch and for the baselines' BLAS."""
    before = torch.get_num_threads()
    with threadpool_limits(request.param):
        torch.set_num_threads(request.param)
        yield f"{request.param} thread{'s' * (request.param > 1)}"
    torch.set_num_threads(before)


def three_terms(layer, x):
    return F.linear(torch.cat([x, x**2, x.sin()], -1), layer.weight, layer.bias)


def steps(module, x, **forwards):
    return {
        name: training_step(forward, [x], list(module.parameters())) for name, forward in forwards.items()
    }


@pytest.mark.parametrize(
    "shape", [(128, 50, 30), (1024, 32, 32), (4096, 32, 32), (6016, 96, 48), (32768, 32, 32)], ids=str
)
def test_layer(race, threads, shape):
    layer, x = TNLinear(*shape[1:], THREE), torch.randn(shape[:2], requires_grad=True)
    contenders = steps(layer, x, tnlearn=layer, eager=partial(three_terms, layer))
    case = f"{'x'.join(map(str, shape))}, {threads}"
    race("Native layers", case, contenders, agree=["eager"], memory=False)


@pytest.mark.parametrize(
    ("expression", "shape", "dtype"),
    [
        ("tanh(x)", (32768, 32, 32), "float32"),
        ("erf(x) + log1p(abs(x))", (16384, 7, 3), "float32"),
        ("x + abs(x)**1.5", (4096, 32, 32), "float64"),
        ("x + sin(a*x); a=2", (128, 200, 200), "float32"),
        ("<a, x**2> + <b, x>*<c, x>", (128, 32, 32), "float32"),
        ("<a, x**2> + <b, x>*<c, x>", (16384, 32, 32), "float32"),
        (THREE, (1024, 784, 64), "float32"),
        (THREE, (512, 2, 1024), "float32"),
    ],
    ids=str,
)
def test_other_layers(race, threads, expression, shape, dtype):
    """Layers near the edges of where "auto" takes the route."""
    layer = TNLinear(*shape[1:], expression, dtype=getattr(torch, dtype))
    x = torch.randn(shape[:2], dtype=layer.weight.dtype, requires_grad=True)
    contenders = steps(layer, x, **{"tnlearn": layer, "the torch route": backend("torch")(layer.forward)})
    case = f"`{expression}`, {'x'.join(map(str, shape))} {dtype}, {threads}"
    race("Other native layers", case, contenders, rounds=5, agree=["the torch route"], memory=False)


@pytest.mark.parametrize("rows", [1, 128, 1024, 4096, 65536])
@pytest.mark.parametrize("sizes", [(32,) * 5, (16, 50, 30, 10, 1)], ids=str)
def test_network(race, threads, sizes, rows):
    model, x = TNMLP(sizes, "relu", THREE), torch.randn(rows, sizes[0], requires_grad=True)
    plain = torch.nn.ModuleList(map(torch.nn.Linear, sizes, sizes[1:]))

    def eager(layers, call, x):
        *hidden, last = layers
        for layer in hidden:
            x = call(layer, x).relu()
        return call(last, x)

    contenders = steps(model, x, tnlearn=model, eager=partial(eager, model.layers, three_terms))
    contenders |= steps(plain, x, **{"the plain network": partial(eager, plain, lambda layer, x: layer(x))})
    case = f"{rows} rows, {'-'.join(map(str, sizes))}, {threads}"
    # A ReLU's slope flips where its input rounds to the other side of 0.
    race("Native networks", case, contenders, rounds=5, agree=["eager"], tolerance=1e-2, memory=False)


@pytest.mark.parametrize("rows", [256, 16384])
@pytest.mark.parametrize("grid", [5, 20])
def test_spline(race, threads, grid, rows):
    from bench.test_families import spline

    torch.compiler.reset()
    layer, x = (
        TNLinear(32, 32, f"silu(x) + bspline(x, {grid})"),
        (2 * torch.rand(rows, 32) - 1).requires_grad_(),
    )
    compiled = torch.compile(lambda x: F.linear(spline(x, grid).flatten(1), layer.weight, layer.bias))
    inkan = pytest.importorskip("inkan").KANLayer(32, 32, grid)
    contenders = steps(layer, x, **{"tnlearn": layer, "torch.compile": compiled}) | steps(
        inkan, x, inkan=inkan
    )
    case = f"grid {grid}, {rows}x32x32, {threads}"
    race("Native splines", case, contenders, rounds=5, agree=["torch.compile"], memory=False)


@pytest.mark.parametrize("neurons", ["x", THREE])
def test_epoch(record, threads, neurons):
    """The time that one more epoch adds to a fit, with its validation. scikit-learn's network is the plain one."""
    X, y = table(16_000, 16)
    fits = {
        "tnlearn": (lambda epochs: MLPRegressor(neurons, max_iter=epochs).fit(X, y), 5, 55),
        "scikit-learn": (lambda epochs: sklearn_mlp(epochs, 128).fit(X, y), 1, 7),
    }

    def measure():
        times = {(name, epochs): [] for name, (_, *both) in fits.items() for epochs in both}
        for _ in range(3):
            for (name, epochs), found in times.items():
                found.append(seconds(partial(fits[name][0], epochs), "cpu"))
        ours, theirs = (
            (min(times[name, b]) - min(times[name, a])) / (b - a) for name, (_, a, b) in fits.items()
        )
        kernels = {pool["architecture"] for pool in threadpool_info() if pool["internal_api"] == "openblas"}
        row = {
            "tnlearn, ms": ours * 1e3,
            "scikit-learn": f"{theirs / ours:.1f}x",
            "OpenBLAS": ", ".join(kernels),
        }
        return {f"{neurons}, 16000x16, {threads}": row}

    record("An estimator's epoch", measure)


@pytest.mark.parametrize("rows", [1, 500_000])
def test_predict(race, threads, rows):
    X, y = table(max(rows, 8000), 16)
    models = {"tnlearn": MLPRegressor("x", max_iter=10), "scikit-learn": sklearn_mlp(1, 128)}
    contenders = {name: partial(m.fit(X[:8000], y[:8000]).predict, X[:rows]) for name, m in models.items()}
    race(
        "An estimator's predict",
        f"{rows}x16, {threads}",
        contenders,
        rounds=3 if rows > 1 else 9,
        memory=False,
        rest=True,
    )


def test_compiling(record, tmp_path):
    script = """
import time, torch, tnlearn
layer, x = tnlearn.TNLinear(32, 32, {!r}), torch.randn(64, 32)
torch.nn.Linear(32, 32)(x).sum().backward()
start = time.perf_counter()
layer(x).sum().backward()
print(time.perf_counter() - start)
"""
    cases = {"an empty cache": THREE, "a later process": THREE, "another expression": "x + gelu(x) + tanh(x)"}
    cases["the first spline"] = "silu(x) + bspline(x, 20)"

    def measure():
        run = partial(in_child, TNLEARN_CACHE_DIR=str(tmp_path))
        return {case: {"first call, s": run(script.format(text))} for case, text in cases.items()}

    record("Compiling the native route", measure)


def test_compiling_a_fit(record, tmp_path):
    script = """
import time, numpy as np, tnlearn
X = np.random.default_rng(0).normal(size=(2000, 8))
model = tnlearn.MLPRegressor({!r}, max_iter=20)
start = time.perf_counter()
model.fit(X, np.sin(X).sum(1)).predict(X)
print(time.perf_counter() - start)
"""
    cases = {"an empty cache": THREE, "a later process": THREE, "another expression": "x + tanh(x)"}

    def measure():
        run = partial(in_child, TNLEARN_CACHE_DIR=str(tmp_path))
        return {case: {"fit and predict, s": run(script.format(text))} for case, text in cases.items()}

    record("Compiling for a short fit", measure)
