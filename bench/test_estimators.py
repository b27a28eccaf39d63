"""The estimators through `fit` and `predict`: speed, growth with the rows, and scores on real tables."""

import contextlib
import time
from functools import partial
from importlib import import_module
from statistics import geometric_mean
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from joblib import Parallel, delayed
from sklearn import ensemble, neural_network
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import RobustScaler, StandardScaler, TargetEncoder

from bench import datasets, measure
from bench.estimators_incumbent import incumbent_regressor
from tnlearn import MLPClassifier, MLPRegressor, VecSymRegressor
from tnlearn.estimators import auto
from tnlearn.estimators.training.fitting import Fit

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
CPU, GPU, QUICK = pytest.mark.cpu, pytest.mark.gpu, pytest.mark.quick
THREE = "x + x**2 + torch.sin(x)"
LAYERS = (50, 30, 10)
SPLITS = (0, 1, 2)
RIVALS = {"CatBoost": "catboost", "LightGBM": "lightgbm", "RealMLP": "pytabkit"}


def table(rows, features):
    X = np.random.default_rng(0).normal(size=(rows, features))
    return X, np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + 0.3 * X[:, 3]


def ours(device, neurons, **params):
    return MLPRegressor(neurons, gpu=None if device == "cpu" else 1, **params)


def sklearn_mlp(epochs, batch_size):
    """As ours, it trains on 80% of the rows and scores the others after each epoch."""
    held_out = {"early_stopping": True, "validation_fraction": 0.2, "n_iter_no_change": epochs}
    return neural_network.MLPRegressor(
        hidden_layer_sizes=LAYERS, batch_size=batch_size, learning_rate_init=0.01, max_iter=epochs, **held_out
    )


@pytest.fixture
def old(request, device, tmp_path):
    """old(X, y, expression, epochs, batch_size) starts the incumbent. It gives None without --incumbent."""
    with contextlib.ExitStack() as children:

        def start(X, y, *settings):
            if folder := request.config.option.incumbent:
                np.savez(tmp_path / "table.npz", X, y)
                return children.enter_context(
                    incumbent_regressor(folder, tmp_path / "table.npz", *settings, device)
                )

        yield start


@pytest.mark.parametrize(
    ("neurons", "rows", "features", "epochs", "batch_size"),
    [
        pytest.param("x", 10_000, 16, 4, 128, marks=[CPU, QUICK]),
        pytest.param(THREE, 10_000, 16, 4, 128, marks=CPU),
        pytest.param("x", 1_000, 8, 4, 128, marks=CPU),
        pytest.param("x", 1_000, 8, 40, 128, marks=CPU),
        pytest.param(THREE, 1_000, 8, 40, 128, marks=CPU),
        pytest.param(THREE, 100_000, 57, 1, 128, marks=CPU),
        pytest.param(THREE, 10_000, 16, 5, 128, marks=[GPU, QUICK]),
        pytest.param(THREE, 200_000, 57, 2, 4096, marks=[GPU, pytest.mark.optin]),
    ],
)
def test_fit(race, old, device, neurons, rows, features, epochs, batch_size):
    X, y = table(rows, features)
    model = ours(device, neurons, max_iter=epochs, batch_size=batch_size)
    contenders = {"tnlearn": lambda: model.fit(X, y).predict(X)}
    if theirs := old(X, y, neurons, epochs, batch_size):
        contenders["incumbent"] = theirs
    if neurons == "x":
        contenders["scikit-learn"] = lambda: sklearn_mlp(epochs, batch_size).fit(X, y).predict(X)
    case = f"{neurons}, {rows}x{features}, {epochs} epochs, batches of {batch_size}"
    race(
        "MLPRegressor: fit and predict",
        case,
        contenders,
        rounds=5 if device == "cpu" else 2,
        memory=False,
        rest=True,
    )


@pytest.mark.parametrize(
    ("rows", "kind"),
    [
        *(
            pytest.param(1, kind, marks=CPU)
            for kind in ("", "long tails", "a frame", "after a fit of 2 steps")
        ),
        (500_000, ""),
        *((rows, "three terms") for rows in (1, 500_000)),
    ],
)
def test_predict(race, device, rows, kind):
    X, y = table(max(rows, 10_000), 16)
    if kind == "long tails":
        X[:, 4:7] = np.exp(2 * X[:, 4:7])
    if kind == "a frame":
        X = pd.DataFrame(X).add_prefix("column ")
    trained = 200 if kind == "after a fit of 2 steps" else 10_000
    neurons = "x + x**2 + sin(x)" if kind == "three terms" else "x"
    models = {"tnlearn": ours(device, neurons, max_iter=1), "scikit-learn": sklearn_mlp(1, 128)}
    contenders = {
        name: partial(m.fit(X[:trained], y[:trained]).predict, X[:rows]) for name, m in models.items()
    }
    case = f"{neurons}, {rows}x16" + (f", {kind}" if kind and neurons == "x" else "")
    race("MLPRegressor: predict", case, contenders, rounds=5, memory=False, rest=True)


@pytest.mark.parametrize("features", [pytest.param(8, marks=CPU), 16, pytest.param(57, marks=CPU)])
def test_ten_members(race, device, features):
    X, y = table(10_000, features)
    same = {"layers_list": auto.LAYERS, "max_iter": 2 if device == "cpu" else 10, "n_iter_no_change": 10}
    models = {
        "tnlearn": ours(device, "auto", **same),
        "one member": ours(device, [auto.KINDS[0].neuron], **same),
    }
    contenders = {name: lambda model=model: model.fit(X, y) for name, model in models.items()}
    race('neurons="auto": ten members', f"10000x{features}", contenders, rounds=3, memory=False)


class Prepared(Exception):
    pass


@CPU
@pytest.mark.parametrize("rows", [10_000, 1_000_000])
def test_preparing_a_frame(race, monkeypatch, rows):
    """All that `fit` does before its first epoch, against the two encoders alone."""
    X, y = table(rows, 12)
    frame, rng = pd.DataFrame(X).add_prefix("number "), np.random.default_rng(1)
    numbers = list(frame)
    for levels in (4, 30, 500, 5000):
        codes = rng.integers(levels, size=rows)
        frame[f"text {levels}"] = np.array([f"level {code}" for code in range(levels)])[codes]
        y = y + rng.normal(size=levels)[codes]

    def stop(fit, memory):
        fit._job(memory)
        raise Prepared

    def prepare():
        with contextlib.suppress(Prepared):
            MLPRegressor().fit(frame, y)

    monkeypatch.setattr(Fit, "run", stop)
    theirs = make_column_transformer((RobustScaler(), numbers), remainder=TargetEncoder())
    contenders = {"tnlearn": prepare, "scikit-learn": lambda: theirs.fit_transform(frame, y)}
    race("Preparing a frame", f"{rows} rows, 12 numbers and 4 texts", contenders, rounds=3, memory=False)


GROWTH = """
import json, os, re, time, numpy as np, tnlearn
X = np.random.default_rng(0).standard_normal((int(os.environ["ROWS"]), 16))
model = tnlearn.MLPRegressor(os.environ["NEURONS"], max_iter=1)
model.fit(X[:10_000], X[:10_000, 0]).predict(X[:40_000])  # enough to compile
# Not ru_maxrss, which a process inherits from its parent.
peak = lambda: int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) / 1e3
before, start = peak(), time.perf_counter()
model.fit(X, X[:, 0])
middle = time.perf_counter()
model.predict(X)
times = {"epoch, s": middle - start, "predict, s": time.perf_counter() - middle}
print(json.dumps({**times, "added MB": peak() - before}))
"""


@CPU
@pytest.mark.parametrize("neurons", ["x + x**2 + sin(x)", "auto"])
def test_growth(record, neurons):
    def rows():
        return {
            f"{rows}x16": measure.in_child(GROWTH, ROWS=str(rows), NEURONS=neurons)
            for rows in (100_000, 1_000_000)
        }

    record(f"MLPRegressor: growth with the rows, {neurons}", rows)


def estimator(kind, classify):
    """A model at its defaults. scikit-learn's MLP gets our layers, and the scaling that ours does inside."""
    if kind == "HistGradientBoosting":
        boosting = (
            ensemble.HistGradientBoostingClassifier if classify else ensemble.HistGradientBoostingRegressor
        )
        return boosting(random_state=0)
    if kind == "scikit-learn's MLP":
        mlp = neural_network.MLPClassifier if classify else neural_network.MLPRegressor
        model = make_pipeline(StandardScaler(), mlp(hidden_layer_sizes=LAYERS, random_state=0))
        return model if classify else TransformedTargetRegressor(model, transformer=StandardScaler())
    return (MLPClassifier if classify else MLPRegressor)(kind)


def score(folder, name, split, kind, rows):
    X_train, X_test, y_train, y_test = datasets.load(folder, name, split, rows)
    return estimator(kind, name in datasets.CLASSIFICATION).fit(X_train, y_train).score(X_test, y_test)


def scores(folder, kinds, splits, rows=None):
    """R² or accuracy on the test rows, as a mean over splits, for each set and for all."""
    jobs = [(name, split, kind) for name in datasets.NAMES for kind in kinds for split in range(splits)]
    found = Parallel(n_jobs=-1)(delayed(score)(folder, *job, rows) for job in jobs)
    by_set = dict(zip(datasets.NAMES, np.reshape(found, (-1, len(kinds), splits)).mean(2)))
    by_set["mean"] = np.mean([*by_set.values()], 0)
    return {label: dict(zip(kinds, row.tolist())) for label, row in by_set.items()}


@CPU
@pytest.mark.optin
def test_scores(record, data):
    """About half an hour of one core."""
    kinds = ["x", "auto", "scikit-learn's MLP", "HistGradientBoosting"]
    record("Test scores on twelve tables, three splits", lambda: scores(data, kinds, splits=3))


@CPU
@pytest.mark.optin
def test_stability(record, data):
    """About five minutes of one core."""
    kinds = [
        "x",
        "x + x**2 + x**3",
        "x + x**2 + x**3 + x**4 + x**5",
        "x + exp(x)",
        "x + log(abs(x) + 1e-8)",
        "x**2",
    ]
    record("Test scores by neuron, at most 8,000 rows, one split", lambda: scores(data, kinds, 1, rows=8000))


def for_boosting(kind, X_train, X_test):
    """Both as frames, with their text as each library wants it, and the names of those columns."""
    X_train, X_test = (
        pd.DataFrame(X).set_axis(range(X.shape[1]), axis=1).add_prefix("c") for X in (X_train, X_test)
    )
    texts = list(X_train.select_dtypes(exclude=["number", "bool"]))
    for frame in (X_train, X_test):
        frame[texts] = frame[texts].astype(object).fillna("missing").astype(str)
    if kind != "CatBoost":
        for name in texts:
            X_train[name] = X_train[name].astype("category")
            X_test[name] = X_test[name].where(X_test[name].isin(X_train[name])).astype(X_train[name].dtype)
    if kind == "RealMLP":  # it refuses gaps in numbers
        medians = X_train.median(numeric_only=True)
        X_train, X_test = X_train.fillna(medians), X_test.fillna(medians)
    return X_train, X_test, texts


def rival(kind, classify, texts):
    """A baseline at its defaults, on one thread."""
    library, task = import_module(RIVALS[kind]), "Classifier" if classify else "Regressor"
    if kind == "CatBoost":
        quiet = {"verbose": 0, "allow_writing_files": False}
        return getattr(library, f"CatBoost{task}")(cat_features=texts, thread_count=1, **quiet)
    if kind == "LightGBM":
        return getattr(library, f"LGBM{task}")(n_jobs=1, verbose=-1)
    advised = {"val_metric_name": "cross_entropy", "use_ls": False} if classify else {}  # for the log loss
    return getattr(library, f"RealMLP_TD_{task}")(device="cpu", n_threads=1, random_state=0, **advised)


def error_and_time(kind, folder, name, split, rows=3000):
    """The test RMSE or log loss on a raw table, or on a UCI set in `folder`, and the processor time of the fit."""
    if folder:
        parts = zip(datasets.load(folder, name, split), (rows, 5000) * 2)
        X_train, X_test, y_train, y_test = (part[:most] for part, most in parts)
    else:
        X_train, X_test, y_train, y_test = datasets.load_raw(name, split, rows)
    classify = name in datasets.CLASSIFICATION if folder else datasets.RAW[name][2]
    plain = [each._replace(neuron="g*x; g=1") for each in auto.KINDS]
    if kind in RIVALS:
        X_train, X_test, texts = for_boosting(kind, X_train, X_test)
        model = rival(kind, classify, texts)
    else:
        neurons = {"auto with plain x": "auto", "search inside fit": VecSymRegressor()}.get(kind, kind)
        if kind == "search, then fit":
            searcher = VecSymRegressor(task="classification" if classify else "regression")
            neurons = searcher.fit(X_train, y_train).neuron
        model = (MLPClassifier if classify else MLPRegressor)(neurons)
    with mock.patch.object(auto, "KINDS", plain if kind == "auto with plain x" else auto.KINDS):
        start = time.process_time()
        model.fit(X_train, y_train)
        seconds = time.process_time() - start
    if classify:
        return log_loss(y_test, model.predict_proba(X_test), labels=model.classes_), seconds
    return root_mean_squared_error(y_test, model.predict(X_test)), seconds


def compared(folder, names, kinds, splits, rows=3000):
    """Each kind's error over the first kind's, as a geometric mean over the splits, and its seconds."""
    jobs = [
        (kind, None if name in datasets.RAW else folder, name, split, rows)
        for name in names
        for split in splits
        for kind in kinds
    ]
    found = Parallel(n_jobs=-1)(delayed(error_and_time)(*job) for job in jobs)
    errors, seconds = np.moveaxis(np.reshape(found, (len(names), len(splits), len(kinds), 2)), -1, 0)
    ratios, seconds = np.log(errors / errors[..., :1]).mean(1), np.median(seconds, 1)
    figures = np.c_[np.exp([*ratios, ratios.mean(0)]), [*seconds, np.median(seconds, 0)]]
    columns = [*kinds, *(f"{kind}, s" for kind in kinds)]
    return {
        name: dict(zip(columns, row))
        for name, row in zip([*names, "geometric mean; median s"], figures.tolist())
    }


@CPU
@pytest.mark.optin
@pytest.mark.parametrize("tables", ["raw tables", "UCI sets"])
@pytest.mark.parametrize(
    ("title", "kinds", "splits"),
    [
        pytest.param("CatBoost", ["CatBoost", "auto", "auto with plain x", "LightGBM"], SPLITS, id="auto"),
        pytest.param("auto", ["auto", "RealMLP"], SPLITS[-1:], id="realmlp"),
        pytest.param("plain x", ["x", "search inside fit", "search, then fit"], SPLITS, id="search"),
    ],
)
def test_errors(record, request, tables, title, kinds, splits):
    """Up to half an hour of one core each. The UCI sets leave out banknote, where the loss is near 0."""
    for kind in set(kinds) & set(RIVALS):
        pytest.importorskip(RIVALS[kind])
    folder = request.getfixturevalue("data") if tables == "UCI sets" else None
    names = [name for name in (datasets.NAMES if folder else datasets.RAW) if name != "banknote"]
    record(
        f"Test error over that of {title} on the {tables}, at most 3,000 rows",
        lambda: compared(folder, names, kinds, splits),
    )


@CPU
@pytest.mark.optin
def test_errors_on_long_tables(record, data):
    """About a quarter of an hour of one core."""
    kinds = ["CatBoost", "auto", "auto with plain x", "LightGBM"]
    for kind in set(kinds) & set(RIVALS):
        pytest.importorskip(RIVALS[kind])
    record(
        "Test error over that of CatBoost on the long tables, with all their rows",
        lambda: compared(data, datasets.LONG, kinds, SPLITS[-1:], rows=None),
    )


@CPU
@pytest.mark.optin
def test_raw_tables(record):
    """About a minute of one core."""

    def ratios():
        jobs = [("x", None, name, split) for name in datasets.RAW for split in SPLITS]
        errors, _ = np.transpose(Parallel(n_jobs=-1)(delayed(error_and_time)(*job) for job in jobs))
        means = np.exp(np.log(errors).reshape(-1, len(SPLITS)).mean(1)).tolist()
        rows = {}
        for name, own in zip(datasets.RAW, means):
            before = datasets.RAW_ERRORS_1_1[name]
            rows[name] = {"x": own, "1.1.0": before, "ratio": own / before}
        return rows | {"geometric mean": {"ratio": geometric_mean(row["ratio"] for row in rows.values())}}

    record("Test RMSE or log loss on twelve raw tables, at most 3,000 rows, three splits", ratios)
