"""What all searchers promise alike."""

import pickle
import random
import re
import subprocess
import sys
import tracemalloc
import warnings

import numpy as np
import pytest
import sympy
import torch
from sklearn.base import clone
from sklearn.exceptions import DataConversionWarning, NotFittedError
from sklearn.utils.estimator_checks import check_estimator

import tnlearn
from tests.search.server import QUADRATIC
from tnlearn import LLMSymRegressor, PolyTensorRegressor, RLRegressor, VecSymRegressor

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

X = np.random.default_rng(0).uniform(-2, 2, (200, 3))
Y = (2 * X**2 - 3 * X).sum(1) + 5 + 0.05 * np.random.default_rng(1).normal(size=200)


@pytest.fixture(params=["genetic", "reinforcement", "llm", "polytensor"])
def searcher(request):
    if request.param == "llm":
        config = {"model": "local/m", "base_url": request.getfixturevalue("serve")(QUADRATIC).url}
        return LLMSymRegressor(
            config, max_iterations=1, samples_per_iteration=1, verbose=False, random_state=0
        )
    return {
        "genetic": VecSymRegressor(pop_size=60, max_generations=3, verbose=False),
        "reinforcement": RLRegressor(max_episodes=5, verbose=False),
        "polytensor": PolyTensorRegressor(rank=1, poly_order=2, num_epochs=2, verbose=False),
    }[request.param]


def printed_model(searcher, X):
    """The text of the neuron, computed by SymPy and NumPy alone."""
    text = searcher.neuron
    if searcher.weights_:
        names = {
            f"p{name}": X ** int(n or 1) @ searcher.weights_[name]
            for name, n in re.findall(r"<(w\d+), x\**(\d*)>", text)
        }
        return sympy.lambdify(list(names), sympy.sympify(re.sub(r"<(w\d+), [^>]*>", r"p\1", text)))(
            *names.values()
        )
    total = np.zeros(len(X))
    for part in text.replace(" - ", " + -").split(" + "):
        coefficient, _, term = part.partition("@")
        total += float(coefficient) * (sympy.lambdify("x", sympy.sympify(term))(X).sum(1) if term else 1)
    return total


def test_scikit_learn_accepts_it(searcher):
    searcher.set_params(device="cpu")
    # A weight is no count: scaling all weights must not change what a term costs.
    expected = {"check_sample_weight_equivalence_on_dense_data": "repeated rows make terms cheaper"}
    results = check_estimator(searcher, expected_failed_checks=expected, on_skip=None, on_fail=None)
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


@pytest.mark.parametrize(
    ("x_scale", "y_scale"), [(1, 1), (1e-6, 1e-6), (1e7, 1e-9), (1e-3, 1e160), (1e20, 1e-170)]
)
def test_the_printed_formula_is_the_model_at_any_scale(searcher, x_scale, y_scale):
    predicted = searcher.fit(X * x_scale, Y * y_scale).predict(X * x_scale) / y_scale
    np.testing.assert_allclose(
        predicted, printed_model(searcher, X * x_scale) / y_scale, rtol=1e-9, atol=1e-9
    )
    r2 = 1 - np.mean((predicted - Y) ** 2) / Y.var()
    assert r2 > 0.999
    assert searcher.formula_.r2 == pytest.approx(r2, abs=1e-9)
    assert len(tnlearn.compile(searcher.get_neuron()).terms) == len(searcher.formula_.terms)


@pytest.mark.parametrize("case", ["constant y", "constant X", "signs", "two rows", "wide"])
def test_degenerate_data_still_gives_a_neuron(searcher, case):
    inputs, y = {
        "constant y": (X, np.full(200, 0.1)),
        "constant X": (np.ones_like(X), Y),
        "signs": (np.sign(X), np.sign(X).sum(1)),
        "two rows": (X[:2], Y[:2]),
        "wide": (X.T, Y[:3]),
    }[case]
    for form in [{}, {"coefficients": "per_feature"}][: 1 + hasattr(searcher, "coefficients")]:
        predicted = searcher.set_params(**form).fit(inputs, y).predict(inputs)
        assert np.mean((predicted - y) ** 2) <= y.var() * 1.0001 + 1e-30  # digits are rounded
        assert tnlearn.compile(searcher.neuron).terms


def test_input_as_people_hold_it(searcher):
    pandas = pytest.importorskip("pandas")
    expected = clone(searcher).fit(X, Y).predict(X)
    frozen = X.copy()
    frozen.flags.writeable = False
    for inputs, y in [
        (pandas.DataFrame(X, columns=list("abc")), pandas.Series(Y)),
        (torch.tensor(X, requires_grad=True), torch.tensor(Y)),
        (X[::-1].copy()[::-1], Y.tolist()),
        (frozen, Y.astype(str)),
    ]:
        np.testing.assert_allclose(searcher.fit(inputs, y).predict(inputs), expected, rtol=1e-6)
        assert searcher.score(inputs, y) == pytest.approx(1 - np.mean((expected - Y) ** 2) / Y.var())
    with pytest.warns(DataConversionWarning):
        np.testing.assert_allclose(searcher.fit(X, Y[:, None]).predict(X), expected, rtol=1e-6)
    with warnings.catch_warnings(action="error"):
        assert searcher.score(X, Y[:, None]) == searcher.score(X, Y)


def test_bad_data_is_refused_and_the_model_kept(searcher):
    with pytest.raises(NotFittedError):
        searcher.get_neuron()
    expected = searcher.fit(X, Y).predict(X)
    for inputs, y, cause in [
        (np.where(X > 1.9, np.nan, X), Y, "NaN"),
        (X, np.where(Y > 20, np.inf, Y), "infinity"),
        (X[:2, :2], [None, 1], "NaN"),
        (X, ["?", *map(str, Y[1:])], "must hold numbers or class labels"),
        (X[:3], ["a", None, "b"], "gaps"),
        (np.ones((2002, 3)), (np.arange(2002) // 2).astype(str).astype(object) + "a", "at most 1000 classes"),
        (X, Y[1:], "inconsistent"),
        (X, X, "1d array"),
        (X[:1], Y[:1], "1 sample"),
    ]:
        with pytest.raises(ValueError, match=cause):
            searcher.fit(inputs, y)
    np.testing.assert_array_equal(searcher.predict(X), expected)


def test_bad_column_names_are_refused_before_the_search(searcher, monkeypatch):
    frame = pytest.importorskip("pandas").DataFrame(X, columns=["a", "b", 3])
    monkeypatch.setattr(type(searcher), "_search", lambda *_: pytest.fail("it searched"))
    with pytest.raises(TypeError, match="Feature names"):
        searcher.fit(frame, Y)
    with pytest.raises(NotFittedError):
        searcher.get_neuron()


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_powers_past_the_range_of_float64_drop_out(searcher, scale):
    if isinstance(searcher, LLMSymRegressor):
        pytest.skip("its one reply has a square")
    assert searcher.fit(X * scale, Y).score(X * scale, Y) == pytest.approx(searcher.formula_.r2)


def test_bad_parameters_are_named(searcher):
    for name in searcher._limits:
        for value in (-1, float("nan"), "3"):
            with pytest.raises((ValueError, TypeError), match=name):
                clone(searcher).set_params(**{name: value}).fit(X, Y)
    for device in ("gpu", "meta", "cuda:99"):
        with pytest.raises(ValueError, match=device):
            searcher.set_params(device=device).fit(X, Y)


def test_a_seed_repeats_and_nothing_global_changes(searcher, tmp_path, monkeypatch, capsys):
    def state():
        return pickle.dumps(
            (random.getstate(), np.random.get_state(), torch.get_rng_state().numpy(), np.geterr())
        )

    monkeypatch.chdir(tmp_path)
    before = state()
    first, second = (clone(searcher).fit(X, Y) for _ in range(2))
    with torch.no_grad():
        searcher.set_params(random_state=None).fit(X, Y)
    assert (first.neuron, first.history_) == (second.neuron, second.history_)
    assert state() == before
    assert not list(tmp_path.iterdir()) and capsys.readouterr() == ("", "")


def test_what_it_shows(searcher, tmp_path, capsys):
    searcher.set_params(verbose=None).fit(X, Y)
    assert not capsys.readouterr().err
    searcher.set_params(verbose=True).fit(X, Y)
    assert "100%" in capsys.readouterr().err
    assert searcher.front_[len(searcher.formula_.terms)] is searcher.formula_
    assert list(searcher.front_) == sorted(searcher.front_)
    form = searcher.to_sympy().doit()
    if isinstance(searcher, PolyTensorRegressor):
        vectors = {"x": X[0], **searcher.weights_}
        value = form.subs({sympy.IndexedBase(name)[j]: v[j] for name, v in vectors.items() for j in range(3)})
    else:
        value = (
            sum(form.subs(sympy.Symbol("x", real=True), x) for x in X[0]) - 2 * searcher.formula_.intercept
        )
    assert float(value) == pytest.approx(searcher.predict(X[:1])[0])
    assert "^{2}" in searcher.to_latex()

    pytest.importorskip("matplotlib")
    figure = searcher.plot(tmp_path / "search.png")
    assert (tmp_path / "search.png").read_bytes().startswith(b"\x89PNG")
    assert list(figure.axes[0].lines[0].get_ydata()) == [1 - step["r2"] for step in searcher.history_]


def test_the_neuron_trains_in_a_network(searcher):
    network = tnlearn.MLPRegressor(neurons=searcher.fit(X, Y).neuron, layers_list=[16], max_iter=60).fit(X, Y)
    assert network.score(X, Y) > 0.9


def test_memory_does_not_grow_with_the_rows(searcher):
    inputs = np.random.default_rng(0).random((200_000, 40), dtype=np.float32)
    y = inputs.sum(1, dtype=np.float64)
    if isinstance(searcher, PolyTensorRegressor):
        searcher.set_params(max_samples=1000)
    searcher.set_params(device="cpu").fit(X, Y)
    tracemalloc.start()
    searcher.fit(inputs, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < inputs.nbytes / 2
    assert searcher.score(inputs[-999:], y[-999:]) > 0.99999


def test_a_search_loads_only_what_it_needs_and_leaves_the_start_method_open():
    code = (
        "import sys, tnlearn; tnlearn.VecSymRegressor(0, 20, 2, device='cpu').fit([[1], [2], [4]], [1, 2, 3]).neuron;"
        "assert not {'openai', 'matplotlib', 'tnlearn.estimators'} & set(sys.modules);"
        "tnlearn.RLRegressor(max_episodes=2, device='cpu').fit([[1], [2], [4]], [1, 2, 3]);"
        "import multiprocessing; multiprocessing.set_start_method('spawn')"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
