"""Scores, fits and gradients against NumPy, and the forms that terms are given."""

import itertools

import numpy as np
import pytest
import sympy
import torch
from sklearn.linear_model import LinearRegression

from tests.ops.test_population import table_terms
from tests.support import DEVICE
from tnlearn.compiler.backends.bytecode import encode
from tnlearn.compiler.functions import FUNCTIONS
from tnlearn.compiler.ir import X as INPUT
from tnlearn.compiler.ir import make
from tnlearn.compiler.reading.parser import parse
from tnlearn.compiler.reading.printer import show
from tnlearn.compiler.symbolic import to_sympy
from tnlearn.ops.population import row_sums
from tnlearn.search.engine import data as chunks
from tnlearn.search.engine import scoring, short_columns
from tnlearn.search.engine.constants import ConstantsLoss, Template
from tnlearn.search.engine.design import Design
from tnlearn.search.engine.finalists import Finalists
from tnlearn.search.engine.guards import protect, trainable
from tnlearn.search.engine.interpolation import RowSums
from tnlearn.search.engine.refine import tidy
from tnlearn.search.engine.short_columns import EstimatedColumns
from tnlearn.search.engine.terms import pieces
from tnlearn.search.genetic.numbering import Numbering
from tnlearn.search.symbols import unambiguous

X = np.random.default_rng(0).uniform(-2, 2, (700, 3))
Y = (np.sin(3 * X) + X**2).sum(1) + np.random.default_rng(1).normal(size=700)
DATA = chunks.Data.of(X, Y, torch.device(DEVICE))


def least_squares(columns):
    design = np.column_stack([*columns, np.ones(len(Y))])
    weights = np.linalg.lstsq(design, Y)[0]
    return weights, np.mean((design @ weights - Y) ** 2) / Y.var()


@pytest.mark.parametrize("short", [False, True])
@pytest.mark.parametrize("cached", [1 << 23, 700 * 8])
def test_scores_match_lstsq_as_terms_get_rough_and_the_cache_evicts(monkeypatch, cached, short):
    monkeypatch.setattr(scoring, "_CACHED", cached)
    terms = [
        None,
        *(parse(f"sin({k * k / 16}*x)") for k in range(1, 60)),
        parse("2*sin(x/16) + 1"),
        parse("log(x)"),
    ]
    columns = [0 * Y, *(np.sin(k * k / 16 * X).sum(1) for k in range(1, 60)), 0 * Y, 0 * Y]
    columns[60] = columns[1]
    asked = []
    scorer = scoring.Scorer(
        Design.shared(DATA),
        lambda numbers: asked.extend(numbers) or encode([terms[n] for n in numbers]),
        short,
    )
    rng = np.random.default_rng(0)
    for top in (5, 20, 62, *[62] * 3, 5, 62):
        candidates = np.sort(
            [
                [0, 1, 60, 61][: 2 + top // 31],
                *(rng.choice(top, 2 + top // 31, replace=False) for _ in range(12)),
            ]
        )
        expected = [least_squares([columns[n] for n in row])[1] for row in candidates]
        got = scorer.unexplained(candidates.T)
        np.testing.assert_allclose(got, expected, rtol=0.02 if short and top > 20 else 1e-9)
        assert isinstance(scorer.short, EstimatedColumns) == (short and max(asked) > 5)
    assert (len(asked) > len(set(asked))) == (short or cached < 700 * 62)  # some were evaluated again


SPREADS = {
    "uniform": X,
    "far from zero": 1013 + X,
    "wide": 300 * X,
    "an outlier": np.vstack([X, [[1e4, 0, 0]]]),
    "a large constant feature": np.column_stack([X, np.full(len(X), 1e6)]),
    "binary": 1.0 * (X > 0),
    "constant": 0 * X,
    "sparse": X * (X[::-1] > 0),
    "whole numbers": np.round(10 * X),
    "a sentinel": np.vstack([X, [[1e12, 0, 0]]]),
}
TERMS = {
    "x**5": lambda x: x**5,
    "sin(x**2)": lambda x: np.sin(x**2),
    "x**2 + sin(x)": lambda x: x**2 + np.sin(x),
    "sin(500*x)": lambda x: np.sin(500 * x),
    "abs(x - 0.3)": lambda x: abs(x - 0.3),
    "x + relu(x - 1.99)": lambda x: x + np.maximum(x - 1.99, 0),
    "x + exp(-400*x**2)": lambda x: x + np.exp(-400 * x**2),
    "exp(400*x)": lambda x: np.exp(400 * x),
    "log(x)": np.log,
    # These differ from a smooth term only between the nodes.
    "sin(x)*x/clamp_min(x**2, 1e-8)": lambda x: np.sin(x) * x / np.maximum(x**2, 1e-8),
    "x*(x != 1)": lambda x: x * (x != 1),
    "x*(abs(x) > 0.005)": lambda x: x * (abs(x) > 0.005),
}


@pytest.mark.parametrize("spread", SPREADS)
def test_interpolation_stands_in_only_where_it_is_right(spread):
    inputs, programs = SPREADS[spread], encode([*map(parse, TERMS)] * 2)
    sums = RowSums(torch.tensor(inputs.T, device=DEVICE))
    for got, function in zip(sums(programs).cpu().numpy(), TERMS.values()):
        with np.errstate(all="ignore"):
            expected = function(inputs).sum(1)
            error = np.nan_to_num(1e-9 * np.ptp(expected), posinf=0)
        np.testing.assert_allclose(got, expected, rtol=1e-14 if error else 1e-9, atol=error)
    if spread == "uniform":
        smooth = sums._interpolation.apply(programs, sums._interpolation.weights)[1]
        assert smooth[:4].tolist() == [True, True, True, False]


def test_short_columns_weigh_the_rows():
    weights, terms = np.exp(X[:, 0]), ["abs(x)", "sin(3*x)"]
    design = Design.shared(chunks.Data.of(X, Y, torch.device(DEVICE), weights))
    programs = encode(list(map(parse, terms)))
    scorer = scoring.Scorer(design, lambda numbers: programs.take(numbers - 1), short=True)
    columns = np.column_stack([abs(X).sum(1), np.sin(3 * X).sum(1)])
    expected = 1 - LinearRegression().fit(columns, Y, weights).score(columns, Y, weights)
    assert scorer.unexplained(np.array([[1], [2]])) == pytest.approx([expected], rel=1e-3)


@pytest.mark.parametrize("spread", [name for name in SPREADS if name != "constant"])
def test_an_exact_fit_by_rough_terms_scores_as_exact(monkeypatch, spread):
    monkeypatch.setattr(short_columns, "_VALUES", 1500)  # two terms at a time
    inputs = SPREADS[spread]
    y = (abs(inputs - 0.3) + (inputs == 0) + (inputs > 0.5) + np.sin(300 * inputs)).sum(1)
    design = Design.shared(chunks.Data.of(inputs, y, torch.device(DEVICE)))
    programs = encode(list(map(parse, ["abs(x - 0.3) + (x == 0) + (x > 0.5)", "sin(300*x)", "sin(301*x)"])))
    scorer = scoring.Scorer(design, lambda numbers: programs.take(numbers - 1), short=True)
    true, near = scorer.unexplained(np.array([[1, 1], [2, 3]]))
    assert true <= 1e-10
    assert near > 1000 * true or spread in ("binary", "a sentinel")  # there, both explain all


def test_the_true_constant_of_a_guarded_term_explains_sparse_data():
    inputs = np.tile(SPREADS["sparse"], (10, 1))
    values = np.sin(2 * inputs) * inputs / np.maximum(inputs**2, 1e-8)
    data = chunks.Data.of(inputs, values.sum(1), torch.device(DEVICE))
    objective = ConstantsLoss(
        [Template([protect(parse("sin(params[0]*x)/x", 1)), INPUT], [1])], Design.shared(data)
    )
    assert objective(np.array([0]), np.array([[2.0]])).item() < 1e-20


def test_numbering_agrees_with_a_dict():
    rng, numbering, known = np.random.default_rng(0), Numbering(3), {}
    for count in (1, 0, 50, 3000, 20_000, 50):
        rows, before = rng.integers(-12, 12, (count, 3)), len(known)
        numbers, new = numbering(rows)
        assert [known.setdefault(tuple(row), n) for row, n in zip(rows.tolist(), numbers)] == numbers.tolist()
        assert sorted(known.values()) == list(range(numbering.count))
        assert numbers[new].tolist() == list(range(before, len(known)))


def test_finalists_find_the_best_subsets_over_many_blocks(monkeypatch):
    monkeypatch.setitem(chunks._CHUNK, DEVICE, 1)
    columns = {"x": X, "x**2": X**2, "x**3": X**3, "sin(3*x)": np.sin(3 * X), "cos(x)": np.cos(X)}
    late_pole = f"1/(x - {float(abs(X[-1]).max())})/(x + {float(abs(X[-1]).max())})"
    finalists = Finalists(map(parse, [*columns, late_pole, "x - x"]), DATA)
    finalists.explore(3)
    ranked = finalists.ranked()
    assert ranked[0].terms == ("x**2", "sin(3*x)") and finalists.factor.finite.sum() == 6
    for size, formula in enumerate(sorted(ranked, key=lambda it: len(it.terms)), 1):
        weights, unexplained = least_squares([columns[term].sum(1) for term in formula.terms])
        np.testing.assert_allclose([*formula.coefficients, formula.intercept], weights, atol=0.01)
        least = min(
            least_squares([c.sum(1) for c in part])[1]
            for part in itertools.combinations(columns.values(), size)
        )
        assert 1 - formula.r2 == pytest.approx(unexplained, rel=1e-5) and unexplained < least * 1.02


def test_the_gradient_of_inner_constants_is_exact():
    terms = [
        parse(text, 3) for text in ("sin(params[0]*x + params[1])", "exp(params[0]*x)*abs(x)**params[2]")
    ]
    templates = [Template([parse("cos(params[0]*x)", 1)], [1]), Template(terms, [1] * 3)]
    objective, point = ConstantsLoss(templates, Design.shared(DATA)), np.array([0.9, 0.3, 1.4])

    def loss(a, b, c):
        return least_squares([np.sin(a * X + b).sum(1), (np.exp(a * X) * abs(X) ** c).sum(1)])[1]

    gram = objective(np.array([0, 1]), np.array([point + 1, point]), slopes=True)[1]
    value, slope = gram[0, 0], 2 * gram[0, 1:]
    assert value == pytest.approx(loss(*point))
    np.testing.assert_allclose(
        slope, [(loss(*(point + h)) - loss(*(point - h))) / 2e-6 for h in 1e-6 * np.eye(3)], rtol=1e-5
    )


@pytest.mark.parametrize(
    ("text", "safe"),
    [
        ("log(x)", "log(abs(x) + 1e-8)"),
        ("log(abs(x))", "log(abs(x) + 1e-8)"),
        ("log(abs(x) + 1e-8)", "log(abs(x) + 1e-8)"),
        ("1/(1 + x**2) + sqrt(exp(x)) + x/2", "1/(1 + x**2) + sqrt(exp(x)) + x/2"),
        ("sin(x)/x", "sin(x)*(x/clamp_min(x**2, 1e-8))"),
        ("x**1.5", "(abs(x) + 1e-8)**1.5"),
    ],
)
def test_protect(text, safe):
    assert show(protect(parse(text))) == safe


def unary_terms():
    return [make(row.name, INPUT) for row in FUNCTIONS.values() if row.signature == "x" and not row.boolean]


def test_protected_functions_are_finite_everywhere():
    terms = [protect(term) for term in unary_terms() if term.op != "erfcx"]  # which reaches 1e28 at -8
    assert trainable(terms) == terms
    assert trainable([parse("log(x)"), parse("exp(exp(x))"), parse("sqrt(abs(x))")]) == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x*(x + 2)*(3 - x)", {"x", "x**2", "x**3"}),
        ("-(sin(x) + x)**2/4 + 1", {"x**2", "x*sin(x)", "sin(x)**2"}),
        ("sin(x + x*3 - 0.5)*2", {"sin(4*x - 0.5)"}),
        ("exp(-(x*x))", {"exp(-x**2)"}),
    ],
)
def test_pieces(text, expected):
    assert set(map(show, pieces(tidy(parse(text))))) == expected


def test_sympy_forms_have_the_values_of_their_terms():
    terms, x = [*table_terms(), parse("where((x > 0) & ~(x > 1), x, 2)")], sympy.Symbol("x", real=True)
    terms += map(
        parse, ["round(x - 0.4 + 0.5) + round(x + 1.1)", "trunc(x - 2) + fmod(-x, 0.3)", "copysign(x, -x)"]
    )
    values = row_sums(encode(terms), torch.tensor([[0.4]], dtype=torch.float64))[:, 0].tolist()
    for term, value in zip(terms, values):
        form = to_sympy(term)
        assert float(form.subs(x, 0.4)) == pytest.approx(value), term.op
        with np.errstate(divide="ignore"):
            function = sympy.lambdify(x, form)
            assert function(np.full(2, 0.4)) == pytest.approx(value), term.op
        needed = function.__code__.co_names
        assert unambiguous(["x", *needed], [form]) == ["x", *(f"{name}'" for name in needed)], term.op


@pytest.mark.parametrize(
    "form",
    [
        *(f"2*x*({{}} {sign} x)" for sign in ("<", "<=", ">", ">=", "==", "!=")),
        "where(({} > 0) & (x < 1), -x, 2*x)",
        "elu({})",
    ],
)
def test_sympy_forms_of_nested_comparisons(form):
    term, points = parse(form.format(form.format(form.format("x")))), [-1.5, -0.5, 0.0, 0.5, 1.5]
    written, values = to_sympy(term), row_sums(encode([term]), torch.tensor([points], dtype=torch.float64))[0]
    assert all(len(cases.args) == 2 for cases in written.atoms(sympy.Piecewise)) and written.has(
        sympy.Heaviside
    )
    assert [float(written.subs(sympy.Symbol("x", real=True), x)) for x in points] == pytest.approx(
        values.tolist()
    )
