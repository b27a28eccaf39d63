"""VecSymRegressor finds planted formulas, and evolution is what finds the hard ones."""

import json
import operator

import numpy as np
import pytest
import torch

import tnlearn
from tnlearn import ExpressionError, Regressor, VecSymRegressor
from tnlearn.compiler.reading.parser import parse
from tnlearn.compiler.reading.printer import show
from tnlearn.search.engine.data import Data
from tnlearn.search.engine.design import Design
from tnlearn.search.engine.guards import trainable
from tnlearn.search.engine.short_columns import PolynomialColumns
from tnlearn.search.genetic.evolution import Evolution
from tnlearn.search.genetic.operations import ARITHMETIC, read_operations
from tnlearn.search.genetic.trees import END, TreeMaker, lengths

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

X = np.random.default_rng(0).uniform(-3, 3, (300, 4))


def operations(*forms):
    return [
        *ARITHMETIC,
        *({"func": None, "arg_count": form.count("{}"), "format_str": form} for form in forms),
    ]


def noisy(y, seed=1):
    return y + 0.01 * y.std() * np.random.default_rng(seed).normal(size=len(y))


def search(X, y, **options):
    return VecSymRegressor(**{"pop_size": 600, "max_generations": 8, "verbose": False, **options}).fit(X, y)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_defaults_give_back_the_exact_formula(dtype):
    inputs = np.random.default_rng(0).normal(size=(600, 10))
    y = (6 * inputs**2 + 1.46 * inputs).sum(1) - 0.1316
    found = Regressor(verbose=False).fit(inputs.astype(dtype), y.astype(dtype))
    assert found.neuron == "6@x**2 + 1.46@x - 0.1316"
    assert [step["generation"] for step in found.history_] == list(range(1, 21))
    assert found.history_[-1]["candidates"] == 100_000
    assert found.history_[-1]["distinct_candidates"] > 92_000


def test_a_linear_neuron_and_a_tiny_target():
    assert search(X, 3 * X.sum(1)).neuron == "3@x"
    assert search(X, 1.5e-6 * X.sum(1) + 2e-7).neuron == "1.5e-6@x + 2e-7"


def test_sparse_polynomials_are_recovered():
    found = 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        inputs = rng.uniform(-2, 2, (600, 5))
        degrees = sorted(rng.choice(5, rng.integers(1, 4), replace=False) + 1, reverse=True)
        y = sum(rng.choice([-1, 1]) * rng.uniform(0.5, 3) * (inputs**degree).sum(1) for degree in degrees)
        terms = search(inputs, noisy(y + 1, seed), pop_size=200, max_generations=4).formula_.terms
        found += terms == tuple(f"x**{degree}".removesuffix("**1") for degree in degrees)
    assert found >= 38


@pytest.mark.parametrize(
    ("function", "terms"),
    [
        (lambda x: 2 * np.sin(x) + x**2, ("x**2", "sin(x)")),
        (lambda x: np.exp(x) + 3 * np.sin(x) - x**2, ("x**2", "exp(x)", "sin(x)")),
        (lambda x: 2 * np.exp(-(x**2)) + x * np.sin(x), ("x*sin(x)", "exp(-x**2)")),
    ],
)
def test_it_finds_the_functions_that_it_is_given(function, terms):
    found = search(
        X, noisy(function(X).sum(1)), operations=operations("torch.sin({})", "np.exp({})"), pop_size=2000
    )
    assert found.formula_.terms == terms


def test_a_constant_inside_a_function_is_tuned():
    found = search(X, (2 * np.sin(2.37 * X) + X).sum(1), operations=operations("sin({})"))
    assert found.neuron == "1@x + 2@sin(2.37*x)"


def test_a_wave_of_a_thousand_periods_is_found_with_no_needless_sign():
    inputs = np.random.default_rng(0).uniform(-1500, 1500, (1000, 8))
    found = search(inputs, (inputs * np.sin(2 * inputs)).sum(1), operations=operations("sin({})"))
    assert found.neuron == "1@x*sin(2*x)"


def test_waves_are_found_under_heavy_tails():
    inputs = np.random.default_rng(0).standard_cauchy((1500, 60))
    y = (inputs * np.sin(inputs) + np.sin(2 * inputs)).sum(1)
    found = search(inputs, y, operations=operations("sin({})"), coefficients="shared")
    assert found.formula_.terms == ("x*sin(x)", "sin(2*x)")


def test_a_pole_among_the_values_is_found():
    inputs = np.random.default_rng(0).uniform(-3, 3, (1500, 10))
    y = (1 / (inputs - 1) + inputs * np.sin(2 * inputs)).sum(1)
    found = search(inputs, y, operations=operations("sin({})", "{}/{}"), coefficients="shared", pop_size=2000)
    assert found.score(inputs, y) > 1 - 1e-9


def test_features_far_from_zero():
    inputs = 1013 + 2 * X
    y = ((inputs - 1013) ** 5 - 20 * (inputs - 1013) ** 3).sum(1)
    assert search(inputs, y).score(inputs, y) > 0.9999


def test_the_final_fit_uses_all_rows():
    inputs = np.random.default_rng(0).normal(size=(50_000, 3))
    y = noisy((inputs**3 - inputs).sum(1))
    formula = search(inputs, y, max_samples=100).formula_
    design = np.column_stack([(inputs**3).sum(1), inputs.sum(1), np.ones(len(y))])
    np.testing.assert_allclose(
        [*formula.coefficients, formula.intercept], np.linalg.lstsq(design, y)[0], atol=1e-4
    )


@pytest.mark.parametrize(
    ("form", "function"),
    [("log({})", np.log), ("sqrt({})", np.sqrt), ("({} / {})", np.reciprocal), ("{}**-2", lambda x: x**-2)],
)
def test_terms_with_a_domain_still_train_on_zeros_and_negatives(form, function):
    inputs = np.abs(X) + 0.2
    found = search(inputs, noisy(function(inputs).sum(1)), operations=operations(form))
    assert len(found.formula_.terms) == 1 and found.formula_.r2 > 0.9998
    x = torch.tensor([0.0, -1e-4, -3.0, 1e-30, 7.0], requires_grad=True)
    values = tnlearn.compile(found.neuron).expand(x)
    assert values.isfinite().all() and torch.autograd.grad(values.sum(), x)[0].isfinite().all()


def test_a_pole_is_cut_off_as_low_as_the_data_allows():
    inputs = np.abs(X) + 0.3
    y = (inputs + 2 / inputs).sum(1)
    found = search(inputs, y, operations=operations("({} / {})"))
    assert found.neuron == "1@x + 2@x/clamp_min(x**2, 0.01)"
    assert tnlearn.MLPRegressor(neurons=found.neuron, max_iter=100).fit(inputs, y).score(inputs, y) > 0.85
    assert search(inputs / 50, y, operations=operations("({} / {})")).score(inputs / 50, y) > 1 - 1e-12


def test_overflowing_candidates_drop_out():
    found = search(400 * X, (X**2).sum(1), operations=operations("exp({})", "({} ** {})"))
    assert found.neuron == "6.25e-6@x**2"


def test_a_term_with_a_huge_derivative_drops_out():
    nested = "elu(" * 12 + "x" + ")" * 12
    assert trainable([parse(nested), parse("elu(elu(x))")]) == [parse("elu(elu(x))")]


def test_series_are_summed_at_positive_values_only():  # far below zero, they take for ever
    (operation,) = read_operations([{"arg_count": 1, "format_str": "zeta(2, {}) + polygamma(2, x)"}])
    assert show(operation.node) == "zeta(2, abs(a) + 1e-8) + polygamma(2, abs(x) + 1e-8)"


@pytest.mark.parametrize("rows", [3, 4, 5, 6])
def test_a_few_rows_of_noise_are_not_interpolated(rows):
    found = search(X[:rows], np.random.default_rng(rows).normal(size=rows), pop_size=100, max_generations=2)
    assert max(found.front_) == rows - 2


def test_format_str_gives_the_meaning_and_only_given_operations_are_used():
    given = [{"func": operator.neg, "arg_count": 1, "format_str": "tanh({0})*{0}"}]
    assert search(X, (X * np.tanh(X)).sum(1), operations=given).neuron == "1@x*tanh(x)"
    assert search(X, (X**2).sum(1), operations=ARITHMETIC[:2]).formula_.terms == ("x",)


@pytest.mark.parametrize(
    ("given", "error", "cause"),
    [
        ([], ValueError, "empty"),
        (ARITHMETIC[0], ValueError, "sequence of dicts"),
        (["sin"], ValueError, r"operations\[0\] must be a dict"),
        ([{"format_str": "sin({})"}], ValueError, "arg_count"),
        ([{"arg_count": 2, "format_str": "sin({})"}], ValueError, "holes"),
        ([{"arg_count": 1, "format_str": "{} + {}"}], ValueError, "holes"),
        ([{"arg_count": 1, "format_str": "{0.real}"}], ValueError, "holes"),
        ([{"arg_count": 1, "format_str": "<w, {}>"}], ValueError, "elementwise"),
        (
            [{"arg_count": 1, "format_str": "sine({})"}],
            ExpressionError,
            r"operations\[0\].*did you mean 'sin'",
        ),
    ],
)
def test_bad_operations(given, error, cause):
    with pytest.raises(error, match=cause):
        search(X, X[:, 0], operations=given)


def test_save_appends_to_the_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.txt").write_text("mine\n")
    found = search(X, X.sum(1), save=True, max_generations=3)
    first, _, *records, last = (tmp_path / "log.txt").read_text().splitlines()
    assert first == "mine" and list(map(json.loads, records)) == found.history_
    assert json.loads(last)["neuron"] == "1@x"


def test_the_kernel_finds_what_torch_finds():
    with tnlearn.backend("fused"):
        found = search(X[:30, :2], (X[:30, :2] ** 2).sum(1) + 1, pop_size=8, max_generations=2, max_terms=2)
    assert found.neuron == "1@x**2 + 1"


def test_selection_beats_a_random_walk():
    data = Data.of(X, noisy((X * np.sin(X * X) + np.sin(np.sin(3 * X))).sum(1)), torch.device("cpu"))

    def fitness(tournament, seed):
        rng = np.random.default_rng(seed)
        evolution = Evolution(Design.shared(data), read_operations(operations("sin({})")), 300, 3, 0.7, rng)
        best = [evolution.fitness[0]]
        for _ in range(12):
            evolution.step(tournament, 0.3)
            best.append(evolution.fitness[0])
        assert best == sorted(best, reverse=True) or np.diff(best).max() < 1e-6
        return best[-1]

    assert sum(fitness(10, seed) for seed in range(3)) < sum(fitness(1, seed) for seed in range(3)) - 300


def test_variation_keeps_trees_whole():
    rng = np.random.default_rng(0)
    maker = TreeMaker(read_operations(operations("where({} > 0, {}, {})")), np.ones(3), 0.7, rng)
    trees, mates = maker.random(2000, 8), maker.random(2000, 8)
    crossed = maker.replace(trees, maker.subtrees(mates))
    for varied in (crossed, maker.wrap(trees), maker.alter(trees), maker.as_terms(trees)):
        heights = np.cumsum(np.where(varied == END, 0, 1 - maker.arities[varied]), axis=0)
        assert heights.min() >= 1 and (heights[-1] == 1).all()
        assert ((varied != END) == (np.arange(len(varied))[:, None] < lengths(varied))).all()
        assert (varied != trees).any(0).mean() > 0.2


@pytest.mark.parametrize("width", [1, 4])
def test_candidates_are_sets_and_are_counted_once(width):
    data, met = Data.of(X, X[:, 0], torch.device("cpu")), set()
    evolution = Evolution(
        Design.shared(data), read_operations(None), 500, width, 0.7, np.random.default_rng(0)
    )
    for _ in range(6):
        candidates = [[term for term in row if term] for row in evolution.population.T.tolist()]
        assert all(terms == sorted(set(terms)) for terms in candidates)
        assert (np.diff(evolution.population, axis=0) >= 0).all()
        met |= set(map(tuple, candidates))
        assert evolution.seen.count == len(met | {()})
        evolution.step(10, 0.3)
    assert isinstance(evolution.scorer.short, PolynomialColumns)


def test_a_constant_is_predicted_where_the_row_sums_overflow():
    assert search(X, np.full(len(X), 3.0)).predict(np.full((2, 4), 1e308)).tolist() == [3, 3]
