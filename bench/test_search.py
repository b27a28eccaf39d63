"""The searchers against the incumbent, pyoperon and gplearn; how they scale; and what they recover."""

import importlib.util
import inspect
import statistics

import numpy as np
import pandas
import pytest
import torch
from sklearn.base import clone

import tnlearn
from bench.measure import seconds
from tnlearn import PolyTensorRegressor, RLRegressor, VecSymRegressor
from tnlearn.ops.population import row_sums
from tnlearn.search.genetic.operations import ARITHMETIC, read_operations
from tnlearn.search.genetic.trees import TreeMaker

CPU, GPU, QUICK = pytest.mark.cpu, pytest.mark.gpu, pytest.mark.quick
WIDER = [*ARITHMETIC, *({"arg_count": 1, "format_str": f"{name}({{}})"} for name in ("sin", "exp"))]


def table(rows, features, wavy=False):
    rng = np.random.default_rng(0)
    X = rng.uniform(-4, 4, (rows, features))
    y = (2 * X**2 + 3 * X + 0.5 * np.sin(X) if wavy else 6 * X**2 + 1.46 * X).sum(1)
    return X, y + 0.1 * rng.normal(size=rows)


def median_seconds(function, device, rounds):
    return statistics.median(seconds(function, device) for _ in range(rounds))


def incumbent_seconds(incumbent, model, shape):
    """Of one fit, after a small one as a warm-up."""
    return incumbent(
        f"import time, numpy as np, tnlearn\n{inspect.getsource(table)}\n"
        f"X, y = table{shape}\ntnlearn.RLRegressor(max_episodes=2, verbose=False).fit(X[:50], y[:50])\n"
        f"model = tnlearn.{model}\nstart = time.perf_counter()\nmodel.fit(X, y)\n"
        "print('\\n', time.perf_counter() - start)"
    )


def operon(X, y, symbols):
    """At its fastest: no fitting of constants, and trees as short as ours. Returns its count of candidates."""
    from pyoperon.sklearn import SymbolicRegressor

    model = SymbolicRegressor(
        allowed_symbols=f"add,sub,mul,constant,variable{symbols}",
        **{"population_size": 5000, "pool_size": 5000, "generations": 19, "tournament_size": 10},
        **{"optimizer_iterations": 0, "max_length": 16, "epsilon": 0, "random_state": 0},
        n_threads=torch.get_num_threads(),
    )
    return model.fit(X, y).stats_["evaluation_count"]


def gplearn(X, y, symbols):
    from gplearn.genetic import SymbolicRegressor

    functions = ("add", "sub", "mul", "neg", *(["sin"] if symbols else []))
    SymbolicRegressor(population_size=1000, generations=2, function_set=functions, random_state=0).fit(X, y)
    return 2000


def rate(run, *arguments):
    counts = []
    took = seconds(lambda: counts.append(run(*arguments)), "cpu")
    return counts[0] / took


@CPU
@pytest.mark.parametrize(
    ("shape", "wider"),
    [
        pytest.param((600, 10), False, marks=QUICK),
        ((600, 10), True),
        ((6000, 10), False),
        ((600, 100), False),
        ((600, 100), True),
    ],
    ids=str,
)
def test_candidates_a_second(record, incumbent, quick, shape, wider):
    """pyoperon and gplearn search formulas of all the features, so a node costs them one value in a row, not ten.

    gplearn and the incumbent run a few thousand candidates; the others, 20 generations of 5000.
    """
    X, y = table(*shape, wavy=wider)
    model = VecSymRegressor(operations=WIDER if wider else None, device="cpu", verbose=False).fit(X, y)

    def measure():
        rivals = {"pyoperon": operon, **({} if quick else {"gplearn": gplearn})}
        rivals = {name: run for name, run in rivals.items() if importlib.util.find_spec(name)}
        ours, rates = [], {name: [] for name in rivals}
        for seed in range(5 if shape == (600, 10) and not quick else 1):
            model.set_params(random_state=seed)  # so that no cache knows its terms
            ours.append(seconds(lambda: model.fit(X, y), "cpu"))
            for name, run in rivals.items():
                if name == "pyoperon" or not seed:
                    rates[name].append(rate(run, X, y, ",sin,exp" * wider))
        if incumbent and shape == (600, 10) and not wider and not quick:
            short = "VecSymRegressor(pop_size=1000, max_generations=3)"
            rates["incumbent"] = [3000 / incumbent_seconds(incumbent, short, shape)]
        took, last = statistics.median(ours), model.history_[-1]
        row = {"seconds": took, "candidates/s": round(last["candidates"] / took)}
        row |= {
            "distinct/s": round(last["distinct_candidates"] / took),
            "distinct terms": last["distinct_terms"],
        }
        row |= {name: f"{row['candidates/s'] / statistics.median(r):.1f}x" for name, r in rates.items()}
        return {f"{shape[0]}x{shape[1]}" + ", with sin and exp" * wider: row}

    record("VecSymRegressor, 100,000 candidates (x: our rate over theirs)", measure)


@pytest.mark.parametrize("wider", [False, True], ids=["arithmetic", "with sin and exp"])
@pytest.mark.parametrize("features", [10, 1000])
def test_a_coefficient_for_each_feature(record, device, features, wider):
    """Ten features have an effect. The time is that of a whole fit."""
    rng = np.random.default_rng(0)
    X, weights = rng.uniform(-4, 4, (2000, features)), rng.normal(size=(3, 10))
    y = X[:, :10] ** 2 @ weights[0] + X[:, :10] @ weights[1] + wider * 3 * np.sin(X[:, :10]) @ weights[2]
    y += 0.1 * rng.normal(size=2000)
    model = VecSymRegressor(operations=WIDER if wider else None, coefficients="per_feature", device=device)

    def measure():
        clone(model).set_params(max_generations=1).fit(X[:, :10], y)
        took = seconds(lambda: model.fit(X, y), device)
        row = {
            "seconds": took,
            "candidates/s": round(100_000 / took),
            "terms": ", ".join(model.formula_.terms),
        }
        return {f"2000x{features}" + ", with sin and exp" * wider: row}

    record("VecSymRegressor with a coefficient for each feature, 100,000 candidates", measure)


def spline_network(seed):
    """[2, 1, 1], trained on exp(sin(pi*x0) + x1**2); and its rows."""
    torch.manual_seed(seed)
    x = torch.rand(1000, 2) * 2 - 1
    y = torch.exp(torch.sin(torch.pi * x[:, :1]) + x[:, 1:] ** 2)
    model = tnlearn.TNMLP(
        (2, 1, 1), "identity", ["silu(x) + bspline(x, 10)", "silu(x) + bspline(x, 10, 3, -4, 4)"]
    )
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=300, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        (error := (model(x) - y).square().mean()).backward()
        return error

    optimizer.step(loss)
    return model, x, y


@CPU
def test_formula(record):
    """Against pykan's `auto_symbolic` and `symbolic_formula`, on its own network for the same rows."""

    def pykan_seconds(x, y):
        from kan import KAN

        theirs = KAN([2, 1, 1], grid=5, k=3, seed=0, auto_save=False)
        theirs.fit(
            {"train_input": x, "train_label": y, "test_input": x, "test_label": y}, opt="LBFGS", steps=10
        )
        return seconds(lambda: (theirs.auto_symbolic(verbose=0), theirs.symbolic_formula()), "cpu")

    def measure():
        (model, x, y), found = spline_network(0), []
        times = [seconds(lambda: found.extend(tnlearn.formula(model, x)), "cpu") for _ in range(4)]
        row = {"first call": times[0], "seconds": statistics.median(times[1:]), "formula": str(found[0])}
        if importlib.util.find_spec("kan"):
            theirs = pykan_seconds(x, y)
            row["pykan"] = f"{theirs / row['seconds']:.1f}x ({theirs / times[0]:.1f}x the first call)"
        return {"exp(sin(pi*x0) + x1**2)": row}

    record("The formula of a trained [2, 1, 1] spline network", measure)


@pytest.mark.parametrize("rows", [1_000_000, pytest.param(10_000_000, marks=GPU)])
def test_many_rows(record, device, rows):
    def measure():
        model, (X, y) = VecSymRegressor(device=device, verbose=False), table(rows, 10)
        model.fit(X[:600], y[:600])
        small, large = (median_seconds(lambda n=n: model.fit(X[:n], y[:n]), device, 1) for n in (600, rows))
        return {
            f"{rows}x10": {"seconds": large, "over 600x10": f"{large / small:.1f}x", "found": model.neuron}
        }

    record("VecSymRegressor on many rows", measure)


@QUICK
@pytest.mark.parametrize("operations", [None, WIDER], ids=["arithmetic", "with sin and exp"])
def test_interpreter(record, device, operations, request):
    """A node evaluation is one instruction on one float64 value of X."""
    maker = TreeMaker(read_operations(operations), np.array([0.5, 2.0]), 0.7, np.random.default_rng(0))
    programs = maker.programs(maker.random(5000, 7))

    def measure():
        rows = {}
        for shape in [(10, 600), *([(10, 2048), (10, 65536)] if device != "cpu" else [])]:
            x, work = (
                torch.rand(shape, dtype=torch.float64, device=device),
                len(programs.codes) * np.prod(shape),
            )
            row = rows[f"5000 programs, {request.node.callspec.id}, {shape[1]}x{shape[0]}"] = {}
            for route in ("auto", "torch") if device != "cpu" and shape[1] < 9999 else ("auto",):
                with tnlearn.backend(route):
                    took = min(seconds(lambda x=x: row_sums(programs, x), device) for _ in range(2))
                row["tnlearn" if route == "auto" else "torch route"] = float(work / took)
        return rows

    record("The search's interpreter, node evaluations a second", measure)


@CPU
@pytest.mark.parametrize(
    "shape", [pytest.param((350, 3), marks=QUICK), (100_000, 50), (1_000_000, 50)], ids=str
)
def test_reinforcement(record, incumbent, quick, shape):
    def measure():
        X, y = table(*shape, wavy=True)
        model = RLRegressor(max_terms=4, max_episodes=150, device="cpu", verbose=False).fit(X[:99], y[:99])
        took = median_seconds(lambda: model.fit(X, y), "cpu", 3)
        row = {"seconds": took, "terms": ", ".join(model.formula_.terms)}
        if incumbent and len(X) <= 100_000 and not quick:
            theirs = "RLRegressor(max_terms=4, max_episodes=150, verbose=False)"
            row["incumbent"] = f"{incumbent_seconds(incumbent, theirs, (*shape, True)) / took:.1f}x"
        return {f"{shape[0]}x{shape[1]}": row}

    record("RLRegressor, 150 episodes (32 subsets in each of ours, and one in the incumbent's)", measure)


def mixed_table(rows, features, kind):
    """Each feature has an effect of its own, and two interact."""
    rng = np.random.default_rng(3)
    X, weights = rng.normal(size=(rows, features)), rng.normal(size=(2, 6))
    y = np.tanh(X[:, :6]) @ weights[0] + X[:, :6] ** 2 @ weights[1] / 2 + X[:, 0] * X[:, 5] / 2
    y += X @ rng.normal(size=features) / features**0.5 + 0.3 * rng.normal(size=rows)
    if kind == "two classes":
        return X, np.where(y > np.median(y), "yes", "no")
    if kind == "a frame with gaps and categories":
        X[::7, 1] = np.nan
        levels = {f"of {count}": rng.integers(count, size=rows).astype(str) for count in (10, 20, 30)}
        frame = pandas.DataFrame({f"x{j}": column for j, column in enumerate(X.T)} | levels)
        return frame.astype(dict.fromkeys(levels, "category")), y + (levels["of 10"] == "1")
    return X, y


@CPU
@pytest.mark.parametrize(
    ("rows", "features", "kind"),
    [
        (60, 500, "numbers"),
        (300, 8, "numbers"),
        (20_000, 100, "numbers"),
        (1_000_000, 10, "numbers"),
        (5000, 20, "two classes"),
        (50_000, 10, "a frame with gaps and categories"),
    ],
)
def test_other_tables(record, rows, features, kind):
    models = {
        "VecSymRegressor": VecSymRegressor(device="cpu", verbose=False),
        "with sin and exp": VecSymRegressor(operations=WIDER, device="cpu", verbose=False),
        "RLRegressor": RLRegressor(device="cpu", verbose=False),
        "PolyTensorRegressor": PolyTensorRegressor(device="cpu", verbose=False),
    }

    def measure():
        X, y = mixed_table(rows, features, kind)
        row = {name: seconds(lambda model=model: model.fit(X, y), "cpu") for name, model in models.items()}
        return {f"{rows}x{features}, {kind}": row}

    record("Searchers with default settings, seconds", measure)


WAVES = {
    "x + 2*sin(2.3*x)": (lambda x: x + 2 * np.sin(2.3 * x), 2),
    "exp(0.7*x) - 3*sin(4.1*x + 1)": (lambda x: np.exp(0.7 * x) - 3 * np.sin(4.1 * x + 1), 2),
    "exp(-0.4*x)*sin(3*x)": (lambda x: np.exp(-0.4 * x) * np.sin(3 * x), 1),
}


@CPU
def test_recovery(record):
    def polynomial(seed):
        """Up to three terms, to degree 5, with 1% noise."""
        rng = np.random.default_rng(1000 + seed)
        X = rng.normal(size=(600, 10)) if seed % 2 else rng.uniform(-2, 2, (600, 10))
        degrees = sorted(rng.choice(5, rng.integers(1, 4), replace=False) + 1, reverse=True)
        y = sum(rng.choice([-1, 1]) * rng.uniform(0.5, 3) * (X**degree).sum(1) for degree in degrees)
        model = VecSymRegressor(seed, device="cpu", verbose=False).fit(
            X, y + 0.01 * y.std() * rng.normal(size=600)
        )
        return model.formula_.terms == tuple(f"x**{degree}".removesuffix("**1") for degree in degrees)

    def wavy(seed, function, terms):
        """With 1% noise."""
        rng = np.random.default_rng(seed)
        y = function(X := rng.uniform(-3, 3, (400, 4))).sum(1)
        model = VecSymRegressor(seed, 2000, 10, operations=WIDER, device="cpu", verbose=False)
        model.fit(X, y + 0.01 * y.std() * rng.normal(size=400))
        return model.score(X, y) > 1 - 2e-5 and len(model.formula_.terms) <= terms

    def orders(seed, powers, products):
        """With 5% noise."""
        rng = np.random.default_rng(1000 + seed)
        X = rng.normal(size=(1000, 10))
        parts = [X**order @ rng.normal(size=10) for order in powers]
        parts += [(X @ rng.normal(size=(10, order))).prod(1) for order in products]
        y = sum(part / part.std() * rng.uniform(0.5, 1.5) for part in parts)
        model = PolyTensorRegressor(random_state=seed, device="cpu", verbose=False)
        model.fit(X, y + 0.05 * y.std() * rng.normal(size=1000))
        return (model.power_orders_, model.product_orders_) == (powers, products)

    def measure():
        rows = {"VecSymRegressor, sparse polynomials": {"exact": f"{sum(map(polynomial, range(60)))} of 60"}}
        for name, (function, terms) in WAVES.items():
            found = sum(wavy(seed, function, terms) for seed in range(10))
            rows[f"VecSymRegressor, {name}"] = {"exact": f"{found} of 10"}
        for planted in [((1, 2, 4), ()), ((2,), (2,)), ((1, 3), (2, 4))]:
            name = f"PolyTensorRegressor, powers {list(planted[0])} and products {list(planted[1])}"
            rows[name] = {"exact": f"{sum(orders(seed, *planted) for seed in range(10))} of 10"}
        return rows

    record("Planted formulas that are found, with default settings", measure)
