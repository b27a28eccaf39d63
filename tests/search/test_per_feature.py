"""A coefficient for each feature, where it pays; class labels; weights; and neurons for a network's race."""

import pickle
import re

import numpy as np
import pytest
import sympy
import torch
from sklearn.base import clone
from sklearn.datasets import make_regression

import tnlearn
from tests.search.test_genetic import operations
from tnlearn import LLMSymRegressor, PolyTensorRegressor, RLRegressor, VecSymRegressor
from tnlearn.search.engine.least_squares import stepwise

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

X = np.random.default_rng(0).normal(size=(500, 4))
NOISE = np.random.default_rng(1).normal(size=500)
Y = X[:, 0] ** 2 - X[:, 1] ** 2 + 2 * X[:, 2] + 0.1 * NOISE
WAVY = X[:, 0] ** 2 - X[:, 1] ** 2 + np.sin(3 * X[:, 2])
REPLY = "return params[0]*x**2 + params[1]*x + params[2]"


def asking(server, **options):
    return LLMSymRegressor({"model": "m", "base_url": server.url}, 1, 1, verbose=0, random_state=0, **options)


@pytest.fixture(params=["genetic", "reinforcement", "llm"])
def searcher(request):
    if request.param == "llm":
        return asking(request.getfixturevalue("serve")(REPLY))
    if request.param == "genetic":
        return VecSymRegressor(pop_size=100, max_generations=3)
    return RLRegressor(max_episodes=10, verbose=False)


@pytest.mark.parametrize("kind", ["genetic", "llm"])
def test_opposite_effects_and_a_wave_are_found_exactly(kind, serve):
    if kind == "genetic":
        found = VecSymRegressor(pop_size=500, max_generations=5, operations=operations("sin({})"))
    else:
        found = asking(serve("return params[0]*x**2 + params[1]*sin(params[2]*x) + params[3]"))
    assert found.fit(X, WAVY).neuron == "<w1, x**2> + <w2, sin(3*x)>"
    assert {name: w.tolist() for name, w in found.weights_.items()} == {
        "w1": [1, -1, 0, 0],
        "w2": [0, 0, 1, 0],
    }
    x0, x1, x2 = sympy.symbols("x:3", real=True)
    assert found.to_sympy() == x0**2 - x1**2 + sympy.sin(3 * x2)
    if kind == "llm":
        a, b, c, d = found.best_params_
        np.testing.assert_allclose((a * X**2 + b * np.sin(c * X)).sum(1) + d[0], WAVY, atol=1e-12)


def test_the_weights_are_those_of_least_squares_and_of_a_layer(searcher):
    searcher.fit(X, Y + 5)
    assert searcher.formula_.terms == ("<w1, x**2>", "<w2, x>")
    a, b, c, d = np.linalg.lstsq(np.column_stack([X[:, :2] ** 2, X[:, 2], np.ones(500)]), Y + 5)[0]
    weight = np.concatenate(list(searcher.weights_.values()))
    np.testing.assert_allclose([*weight, searcher.formula_.intercept], [a, b, 0, 0, 0, 0, c, 0, d], rtol=1e-3)
    layer = tnlearn.compile(searcher.neuron).linear(torch.tensor(X), torch.tensor(weight)[None])[:, 0]
    again = pickle.loads(pickle.dumps(searcher))
    np.testing.assert_allclose(layer + searcher.formula_.intercept, again.predict(X), atol=1e-12)
    assert searcher.score(X, Y + 5) == pytest.approx(searcher.formula_.r2, abs=1e-12)
    assert getattr(searcher, "best_score", 1) > 0.99


def test_the_form_is_the_one_that_pays_or_that_is_asked_for(searcher):
    shared = (X**2 + 2 * X).sum(1) + NOISE
    assert "@" in searcher.fit(X, shared).neuron and searcher.weights_ == {}
    assert "@" in searcher.fit(X, NOISE).neuron
    assert isinstance(searcher, LLMSymRegressor) or searcher.formula_.terms == ("x",)
    assert "<w1" in searcher.set_params(coefficients="per_feature").fit(X, shared).neuron
    assert "@" in searcher.set_params(coefficients="shared").fit(X, Y).neuron
    with pytest.raises(ValueError, match="unknown coefficients"):
        searcher.set_params(coefficients="each").fit(X, Y)


def test_a_few_features_among_many(searcher):
    inputs, y, weights = make_regression(150, coef=True, random_state=1)
    assert (
        searcher.set_params(**{"alpha": 0} if "alpha" in vars(searcher) else {}).fit(inputs, y).neuron
        == "<w1, x>"
    )
    np.testing.assert_allclose(searcher.weights_["w1"], weights, atol=1e-9)


def test_features_in_any_units(searcher):
    inputs = X * [1e-4, 1e3, 1, 1] + [0, 5e3, 2000, 0]
    assert searcher.fit(inputs, Y * 1e20).score(inputs, Y * 1e20) > 0.997


def test_weights_on_rows(searcher):
    weights = np.where(X[:, 3] > 0, 1, 1e-9) * (NOISE < 2) * (1 + X[:, 0] ** 2)
    for y, columns in [(Y, [*X.T[:2] ** 2, X[:, 2]]), ((X**2 + X).sum(1) + NOISE, [(X**2).sum(1), X.sum(1)])]:
        y = np.where(weights < 1e-6, 100 * X[:, 3], y)
        design = np.column_stack([*columns, np.ones(500)])
        expected = design @ np.linalg.lstsq(design * weights[:, None] ** 0.5, y * weights**0.5)[0]
        np.testing.assert_allclose(searcher.fit(X, y, weights).predict(X), expected, atol=0.02)
        assert searcher.formula_.r2 == pytest.approx(searcher.score(X, y, weights))
    assert clone(searcher).fit(X, y, 1e-6 * weights).formula_.terms == searcher.formula_.terms


def test_a_few_heavy_rows_do_not_hide_a_clear_formula(searcher):
    weights = np.r_[1e4, 3e3, np.ones(498)]
    assert searcher.fit(X, Y, weights).score(X, Y) > 0.9


def test_weights_and_two_classes_in_polytensor():
    weights, search = 1e-9 + (X[:, 3] > 0), PolyTensorRegressor(1, 2, num_epochs=10)
    y = X[:, 0] * X[:, 1] + X[:, 2]
    np.testing.assert_allclose(search.fit(X, np.where(weights > 1, y, 9), weights).predict(X), y, atol=0.01)
    labels = np.where(X[:, 0] * X[:, 1] > 0.3, "yes", "no")
    assert search.fit(X, labels).score(X, labels) > 0.85
    with pytest.raises(ValueError, match="3 classes"):
        search.fit(X, np.array(list("abc"))[np.arange(500) % 3])


def test_class_labels(searcher):
    two = np.where(Y > 0, "high", "low")
    assert searcher.fit(X, two).score(X, two) > 0.9 and searcher.classes_.tolist() == ["high", "low"]
    assert searcher.neuron == clone(searcher).fit(X, 1 * (Y <= 0)).neuron
    places = np.column_stack([X[:, 0] ** 2, X[:, 1] ** 2, 1 + X[:, 2]]).argmax(1)
    three = np.array(["b", "c", "a"])[places]
    assert searcher.fit(X, three).score(X, three) > 0.85 and searcher.weights_["w1"].shape == (3, 4)
    scores = sympy.lambdify(sympy.symbols("x:4", real=True), searcher.to_sympy())(*X.T)[:, 0]
    assert (searcher.classes_[scores.argmax(0)] == searcher.predict(X)).all()
    assert searcher.set_params(task="classification").fit(X, places).score(X, places) > 0.85
    assert not hasattr(searcher.set_params(task="auto").fit(X, places), "classes_")
    with pytest.raises(ValueError, match="3 classes"):
        searcher.set_params(coefficients="shared").fit(X, three)


def test_stepwise_drops_a_column_that_later_ones_make_needless():
    columns = np.column_stack(
        [X[:, 0] + X[:, 1] + 0.5 * X[:, 2], X[:, [0, 0, 1, 3]], X[:, :2].sum(1) + 0.1 * NOISE]
    )
    assert stepwise(np.corrcoef(columns.T), 1, 5, 500) == [1, 3]


@pytest.mark.parametrize("classes", [0, 3])
def test_proposals_are_neurons_with_x_and_leave_the_searcher_alone(searcher, classes):
    y = np.digitize(WAVY, [-1, 1]) if classes else np.column_stack([WAVY, -WAVY])
    for each in (searcher, PolyTensorRegressor(1, 2, num_epochs=2)):
        before = dict(vars(each))
        neurons = each._propose(X.astype(np.float32), y, np.ones(500), classes, most=2)
        assert 1 <= len(neurons) <= 2 and vars(each) == before
        assert all(tnlearn.compile(neuron).terms[0] == "x" != neuron for neuron in neurons)


def test_a_proposed_wave_starts_at_its_frequency():
    best = VecSymRegressor()._propose(X, X[:, 0] + np.sin(3 * X[:, 1]) - np.sin(3 * X[:, 2]))[0]
    (name,) = re.findall(r"sin\((a\d)\*x \+ a\d\)", best)
    assert float(re.search(f"{name}=([^,]+)", best)[1]) == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_raw_frame_and_its_names(searcher, library):
    city = np.array(["Oslo", "Rome", "Bern"])[np.arange(500) % 3]
    gappy = np.where(NOISE > 1, np.nan, X[:, 1])
    columns = {
        "cost_$ (%)": X[:, 0],
        "__import__('os')": gappy,
        "city": city.tolist(),
        "id": list(map("r{}".format, range(500))),
    }
    frame = pytest.importorskip(library).DataFrame(columns)
    y = X[:, 0] ** 2 + np.nan_to_num(gappy, nan=5) + 2 * (city == "Rome")
    assert searcher.fit(frame, y).score(frame, y) > 0.9999
    names = [
        "cost_$ (%)",
        "__import__('os')",
        "__import__('os') is missing",
        "city=Bern",
        "city=Oslo",
        "city=Rome",
    ]
    assert searcher.get_formula_features() == names
    assert {symbol.name for symbol in searcher.to_sympy().free_symbols} == {*names[:3], "city=Rome"}
    assert r"{\text{cost}\_\$\text{ (}\%\text{)}}^{2}" in searcher.to_latex()
    new = type(frame)({"cost_$ (%)": [3.0], "__import__('os')": ["1"], "city": ["Paris"], "id": ["new"]})
    assert pickle.loads(pickle.dumps(searcher)).predict(new) == pytest.approx([10], abs=0.01)
    with pytest.raises(ValueError, match="feature names"):
        searcher.predict(frame[list(columns)[::-1]])
    labels = type(frame)({"y": city})["y"]
    assert searcher.fit(frame, labels).score(frame, labels) == 1


def test_shared_coefficients_and_products_in_the_names_of_columns(searcher):
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abcd"))
    for each in (searcher, PolyTensorRegressor(1, 2, num_epochs=5)):
        form = each.fit(frame, (X**2 + X).sum(1) + 3).to_sympy()
        np.testing.assert_allclose(
            sympy.lambdify(sympy.symbols("a:d", real=True), form)(*X.T), each.predict(frame)
        )


@pytest.mark.parametrize("labels", [[0.5, 1.5, 2.5], [0.5, 1.0], [False, True], [3, 4], ["a", "b"]], ids=str)
def test_score_takes_any_labels_that_fit_takes(labels):
    y, weights = np.array(labels)[np.digitize(X[:, 0], [0, 1][: len(labels) - 1])], 1 + X[:, 1] ** 2
    found = RLRegressor(max_episodes=2, verbose=False, task="classification").fit(X, y)
    right = found.predict(X) == y
    assert 0.7 < found.score(X, y.tolist()) == right.mean()
    assert found.score(X, y[:, None], weights) == pytest.approx(weights[right].sum() / weights.sum())
    for other in (np.full(500, 1 if labels[0] == "a" else "1"), [None, *y[1:]], y[1:]):
        with pytest.raises(ValueError, match=r"labels|inconsistent"):
            found.score(X, other)


def test_a_name_hides_no_function_and_is_never_run(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    frame = pytest.importorskip("pandas").DataFrame(X, columns=["sin", "sin'", "cos", code])
    y = 3 * np.sin(X[:, 0]) + X[:, 1:] @ [1, 2, 3]
    found = RLRegressor(max_episodes=20, alpha=0, verbose=False).fit(frame, y)
    assert found.get_formula_features() == ["sin''", "sin'", "cos", code]
    symbols = [sympy.Symbol(name, real=True) for name in found.get_formula_features()]
    np.testing.assert_allclose(sympy.lambdify(symbols, found.to_sympy())(*X.T), y, atol=1e-9)
    assert r"\sin{\left({\text{sin}} \right)}" in found.to_latex()
    assert not list(tmp_path.iterdir())


def test_categories_in_a_frame_of_one_column_are_labels():
    y = pytest.importorskip("pandas").DataFrame({"y": np.digitize(Y, [-1, 1])}, dtype="category")
    with pytest.warns(UserWarning, match="column-vector"):
        assert RLRegressor(max_episodes=2, verbose=False).fit(X, y).classes_.tolist() == [0, 1, 2]


@tnlearn.backend("torch")
def test_an_exact_wave_has_no_needless_sign():
    x = np.random.default_rng(0).normal(size=(400, 3))
    own = [{"arg_count": 2, "format_str": "({}*{})"}, {"arg_count": 1, "format_str": "sin({})"}]
    found = VecSymRegressor(pop_size=200, max_generations=4, operations=own)
    found.fit(x, x[:, 0] ** 2 - x[:, 1] ** 2 + np.sin(3 * x[:, 2]))
    assert found.neuron == "<w1, x**2> + <w2, sin(3*x)>"
