"""Replies as models write them, and the equations that they become."""

import numpy as np
import pytest
import sympy
import torch

import tnlearn
from tests.support import DEVICE
from tnlearn import ExpressionError
from tnlearn.compiler.reading.parser import parse
from tnlearn.search.engine.data import Data
from tnlearn.search.llm.fitting import Fitter
from tnlearn.search.llm.replies import read_reply
from tnlearn.search.llm.skeleton import Skeleton

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

F = "params[0]*x**2 + params[1]*sin(x) + params[2]"
X = np.random.default_rng(0).uniform(0.2, 3, (200, 2))


@pytest.mark.parametrize(
    "reply",
    [
        F,
        f"return {F}",
        f"Sure!\r\n```python\r\nimport numpy as np\r\ndef equation(x, params):\r\n    return {F}  # try x\r\n```\r\nDone.",
        f'def equation(x: np.ndarray, params) -> np.ndarray:\n    """\n    Return the output.\n    """\n    return {F}',
        f"def equation(x, params): return {F}",
        f"def equation(x, params):\n    y = {F}\n    return y",
        "x = np.asarray(x)\na = params[0]\nsquare = a*x**2\nwave = params[1]*sin(x)\nreturn square + wave + params[2]",
        "return params[0]*x**2. + params[1]*sin(x) + params[2]. It has a square.",
        "def equation(x, params):\n    a, b, c = params[:3]\n    return a*x**2 + b*sin(x) + c",
        f"<answer>return {F}</answer>",
        f"return {F}<|im_end|>",
        f"```python return {F}```",
        f"<think>return params[0]*x\nor x**3?</think>\n\nreturn {F}",
        f"so return x\n</think>{F}",
        f"Earlier:\nreturn params[0]*x\nBetter:\nreturn {F};",
        f"The formula is {F}. It has a square, where x is the input.",
        f"I would use `{F}`, which adds a sine of `x`.",
        f"**Answer:** `return {F}`",
        f"y = {F}\n\n- params[0] scales the square\n- params[1] scales the sine",
        f"$$f(x) = {F}$$",
        f'{{"equation": "return {F}"}}',
        "return (\n  params[0] * x^2\n  + params[1] * np.sin(x)\n  + params[2]\n)",
        "return params[0]*x² + \\\n  params[1]*torch.sin(x) +\n params[2]",
    ],
)
def test_the_formula_is_found(reply):
    assert read_reply(reply, 10) is parse(F, 10)


def test_a_formula_without_params():
    assert read_reply("Here it is\ny = 3*x**2 + 1", 10) is parse("3*x**2 + 1")
    assert read_reply("return (sin(x)\n    + x)", 10) is parse("sin(x) + x")
    text = "where(x >= 0, x, elu(x, alpha=2))"
    assert read_reply(f"return {text}", 10) is parse(text)


def test_a_formula_that_is_built_in_steps():
    reply = "y = params[0]*x\ny += params[1]\ny *= x - 1\ny = y/2\nreturn y"
    assert read_reply(reply, 10) is parse("(params[0]*x + params[1])*(x - 1)/2", 10)


@pytest.mark.parametrize(
    "reply",
    [
        "I cannot help with `x`, sorry.",
        f"<think>return {F}",
        "return params[0]",
        "return params[10]*x",
        "return params[0]*x[:, 0]",
        "return np.sum(params[0]*x, axis=1)",
        "return x if params[0] else 1",
        "return 9**9**9*x",
        "return <w, x>",
        "return " + "(" * 3000 + "x" + ")" * 3000,
        "params[0]*x + (\n" * 50_000,
    ],
    ids=lambda reply: reply[:30],
)
def test_what_is_not_a_formula(reply):
    with pytest.raises(ExpressionError):
        read_reply(reply, 10)


def test_a_reply_is_never_run(tmp_path):
    target = tmp_path / "made"
    with pytest.raises(ExpressionError):
        read_reply(f"open({str(target)!r}, 'w')\nreturn open({str(target)!r}, 'w').write('') + x", 10)
    assert not target.exists()


def fit(text, y, inputs=X, most=10):
    skeleton, data = Skeleton(parse(text, most), most), Data.of(inputs, y, torch.device(DEVICE))
    outcome = Fitter(data, "shared", 5, 200, np.random.default_rng(0)).fit([skeleton])[skeleton]
    if isinstance(outcome, str):
        raise ExpressionError(outcome)
    return outcome


@pytest.mark.parametrize(
    ("text", "function", "equation", "params"),
    [
        ("params[1] - params[0]*x**3", lambda x: 2 * x**3, "params[1] + params[0]*x**3", [2, 1]),
        ("3*x + x*params[0]*2", lambda x: 2 * x, "params[0]*x + params[1]", [2, 1]),
        (
            "params[0]*(x + x*x)",
            lambda x: x + 4 * x**2,
            "params[0]*x + params[1]*x**2 + params[2]",
            [1, 4, 1],
        ),
        ("params[0]*sin(params[1]*x)", lambda x: 2 * np.sin(4.7 * x), None, [2, 4.7, 1]),
        ("params[0]*exp(-x/params[1]) + params[2]", lambda x: 3 * np.exp(-x / 0.4), None, [3, 0.4, 1]),
        ("params[0]*x**params[1]", lambda x: 2 * x**1.7, None, [2, 1.7, 1]),
        ("params[0]*x/(params[1] + x)", lambda x: 5 * x / (0.6 + x), None, [5, 0.6, 1]),
        ("params[0]*log(x)", np.log, "params[0]*log(abs(x) + 1e-8) + params[1]", [1, 1]),
        ("params[0]*tanh(params[0]*x)", lambda x: 3 * np.tanh(0.5 * x), None, [0.5, 3, 1]),
    ],
)
def test_the_equation_with_its_params_is_the_formula(text, function, equation, params):
    y = function(X).sum(1) + 1
    fitted = fit(text, y)
    assert equation is None or fitted.text == f"return {equation}"
    np.testing.assert_allclose(fitted.params, params, rtol=1e-5)
    body = fitted.text.removeprefix("return ").replace("params[", "(p").replace("]", ")")
    written = sympy.lambdify(
        ["x", *(f"p{i}" for i in range(len(params)))],
        sympy.sympify(body),
        [{"clamp_min": np.maximum}, "numpy"],
    )
    np.testing.assert_allclose(written(X, *fitted.params).sum(1) - fitted.formula.intercept, y, atol=1e-5)
    np.testing.assert_allclose(fitted.formula(torch.tensor(X.T)), y, atol=1e-5)


def test_a_comparison_with_x_on_both_sides_has_a_sympy_form():
    form = fit("-0.5*x > 2.5*x", 3.0 * (X < 1).sum(1), inputs=X - 1).formula.to_sympy()
    assert [form.subs(sympy.Symbol("x", real=True), x) for x in (-1, 0, 1)] == [3, 0, 0]


def test_a_steep_exponential_is_capped_so_that_a_layer_can_train():
    fitted = fit("params[0]*exp(params[1]*x)", np.exp(-2 * X).sum(1), inputs=X / 1000)
    assert str(fitted.formula) == "1@exp(clamp(-2000*x, -30, 30))"
    assert tnlearn.compile(str(fitted.formula)).expand(torch.tensor([-5.0])).isfinite().all()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x/x", "no term"),
        ("x + x**2 + x**3", "more than 3 params"),
        ("x**900", "overflows"),
        ("x+" * 400 + "x", "nodes"),
        ("elu(" * 12 + "x" + ")" * 12, "derivatives"),
    ],
    ids=lambda text: text[:12],
)
def test_unusable_formulas(text, cause):
    with pytest.raises(ExpressionError, match=cause):
        fit(text, X[:, 0], most=3)
