"""What expressions mean, and how bad ones are refused."""

import pickle
import subprocess
import sys

import pytest

import tnlearn
from tnlearn.compiler.functions import TABLE

TERMS = {
    # Coefficients, signs and constants go; the written order stays.
    "5@x**3 - 0.25@x + 7": "x**3; x",
    "- 2.5 + 1.5 @ x**1 - -4E-2 @ (cos(x))": "x; cos(x)",
    "0@x**2 + 0.000*x": "x**2; x",
    "x*x - x**2.0 + square(x) + x.pow(2) + np.power(x, 2)": "x**2",
    "x - x": "x",
    "0.0000@x*sin(x) + 0*x*x": "x*sin(x); x**2",
    "-(x - x**2)/4": "x; x**2",
    "exp(1)*sin(x) + math.log(2)": "sin(x)",
    # What is one term.
    "3@(x**2 - x)": "1@(x**2 - x)",
    "(x**2 - x)@3": "x**2; x",
    "4@x@cos(x)": "x*cos(x)",
    "(1 + x)**3 + (x + 1)**3": "(x + 1)**3",
    "x*(x + 1)": "x*(x + 1)",
    "(x + 1)**2/(x + 1)": "1@(x + 1)",
    # Inner constants stay.
    "cos(3*x) + cos(x*3) + cos(x)": "cos(3*x); cos(x)",
    "exp(x - 50.0) + (0.01*x)**12 + exp(log(x))": "exp(x - 50); (0.01*x)**12; exp(log(x))",
    "log(1 - x + 1e-8)": "log(1 - x + 1e-8)",
    "floor(x/49) + sin(2*np.pi*x)": "floor(x/49); sin(2*pi*x)",
    "1/x + x**-1 + 1/(2*x) + x**-2 + 1/x/x": "1/x; x**-2",
    "x**0.5 + sqrt(x) + x**(1/4) + 2**x": "sqrt(x); x**0.25; 2**x",
    "exp(-x**2) + exp((-x)**2)": "exp(-x**2); exp(x**2)",
    # As people type and paste.
    "X^3 − 2·X² + x⁻¹": "x**3; x**2; 1/x",
    "4x + 3x^2 sin(x) + 2(x + 1)(x - 1) + cos(2πx)": "x; x**2*sin(x); (x + 1)*(x - 1); cos(2*pi*x)",
    "\ufeff x\u00a0+\r\n\tSin(x) ＋ ｘ＊＊２\n": "x; sin(x); x**2",
    "nn.functional.silu(x) + torch.special.expit(x) + numpy.arctan(x) + ln(x)": "silu(x); sigmoid(x); atan(x); log(x)",
    "x.clamp(min=0) + np.clip(x, None, 2) + torch.clamp(x, max=1, min=-1)": "clamp_min(x, 0); clamp_max(x, 2); clamp(x, -1, 1)",
    "F.leaky_relu(x, negative_slope=0.01) + F.elu(x, 2, ) + F.relu(x, inplace=False)": "leaky_relu(x); elu(x, 2); relu(x)",
    "F.gelu(x, approximate='tanh') + max(x, 0) + x % 2": "gelu_tanh(x); maximum(x, 0); remainder(x, 2)",
    "x.where(x > 0, x/8) + (0 < x <= 1)": "where(x > 0, x, x/8); logical_and(0 < x, x <= 1)",
    "(x > 1) + x*((x < 0) | ~(x < 2))": "(x > 1); x*logical_or(x < 0, logical_not(x < 2))",
    "torch.where(x > 0, x, torch.zeros_like(x)) + torch.maximum(x, torch.tensor(0.))": "where(x > 0, x, 0); maximum(x, 0)",
    "x*(x > 0).float() + x.masked_fill(x < 0, 1) + F.elu(x, 1, True)": "x*(x > 0); where(x < 0, 1, x); elu(x)",
    "clamp(x, 0, torch.inf) + clamp(x, -math.inf, 1)": "clamp_min(x, 0); clamp_max(x, 1)",
    # Projections. They keep the part of a coefficient that no weight of their own can learn.
    "3*<a,x>**2 - (2*<b,x>)**2 - <c,x>**3 - <x,x>/2": "<a, x>**2; -<b, x>**2; <c, x>**3; -0.5*<x, x>",
    "<w1, x**2> + 3*<w2,x>*<w3,x>": "x**2; <w2, x>*<w3, x>",
    "<a,x>*<b,x> + <b,x>*<a,x> + <x,u>*<u,2*x>": "<a, x>*<b, x>; <u, x>**2",
    "<1,x>*<1,x>*<w1,x> + <x,x>": "<w2, x>*<w3, x>*<w1, x>; <x, x>",
}

ERRORS = {
    " \n": ("empty", ""),
    "2 + exp(1)": ("no term in x", "2 + exp(1)"),
    "x/x": ("no term in x", "x/x"),
    "x *": ("ends early", ""),
    "sin(x": (r"'\)' is missing", ""),
    "x + 2@coss(x)": ("unknown function 'coss'; did you mean 'cos'", "coss"),
    "x*z": ("unknown name 'z'", "z"),
    "x + sin": ("is a function", "sin"),
    "F.softmax(x, dim=1)": ("not elementwise", "softmax"),
    "x.mean()": ("not elementwise", "mean"),
    "x[0]": ("not elementwise", "x[0]"),
    "torch.max(x, 0)": ("reduces over an axis", "max"),
    "F.dropout(x)": ("not deterministic", "dropout"),
    "1,25*x": ("comma is not a decimal point", ","),
    "y = x": ("right-hand side", "="),
    "|x|": (r"abs\(x\)", "|"),
    "1/2x": ("ambiguous", "x"),
    "e^2x": ("ambiguous", "x"),
    "x 2": ("operator is missing", "2"),
    "x(x + 1)": ("not a function", "x"),
    "x & 1": ("take comparisons", "x"),
    "x + x/(1 - 1)": ("infinite constant", "x/(1 - 1)"),
    "x + 1/(0*x)": ("infinite constant", "1/(0*x)"),
    "1e999*x": ("infinite constant", "1e999"),
    "log(-2)*x": ("not a real number", "log(-2)"),
    "(-8)**0.5 + x": ("not a real number", "(-8)**0.5"),
    "x**(7**7**7)": ("past the limit", "7**7**7"),
    "x*polygamma(2, 0.5 - 1e12)": ("not a real number", "polygamma(2, 0.5 - 1e12)"),
    "x**1001": ("past the limit of 1000", "x**1001"),
    "(x**100)**100": ("past the limit of 1000", "(x**100)**100"),
    "sin(x, 2)": ("too many arguments", "2"),
    "clamp(x)": ("wrong arguments", "clamp(x)"),
    "elu(x, x)": ("must be a number", "x"),
    "softshrink(x, -1)": ("requires lambd >= 0", "softshrink(x, -1)"),
    "gelu(x, approximate='fast')": ("unknown option", "approximate='fast'"),
    "open('f').read()": ("not an expression", "'f'"),
    "x.__class__": ("not an expression", "__class__"),
    "params[0]*x": ("unknown name", "params"),
    "<w1, x": ("'>' is missing", ""),
    "<w1, <w2, x>>": ("nested brackets", "<w2, x>"),
    "2<w1, x>": ("'.' is missing before", ","),
    "<w1, 2>": ("needs a function of x", "<w1, 2>"),
    "x*<w1, x>": ("cannot multiply a projection", "x*<w1, x>"),
    "x + sin(<w1, x>)": ("only be multiplied", "sin(<w1, x>)"),
    "<w1, x>**-1": ("only be multiplied", "<w1, x>**-1"),
    "<a, x>*(<b, x> + 1)": ("multiply it out", "<a, x>*(<b, x> + 1)"),
}


@pytest.mark.parametrize("text", TERMS)
def test_terms(text):
    neuron = tnlearn.compile(text)
    assert "; ".join(neuron.terms) == TERMS[text]
    assert [tnlearn.compile(term).terms for term in neuron.terms] == [(term,) for term in neuron.terms]
    assert pickle.loads(pickle.dumps(neuron)) is neuron is tnlearn.compile(neuron.expression)


@pytest.mark.parametrize("text", ERRORS)
def test_an_error_has_its_cause_and_place(text):
    cause, place = ERRORS[text]
    with pytest.raises(tnlearn.ExpressionError, match=cause) as caught:
        tnlearn.compile(text)
    assert text[slice(*caught.value.span)] == place
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_an_error_points_at_the_place():
    with pytest.raises(ValueError) as caught:
        tnlearn.compile("x + 2@sine(x)")
    assert str(caught.value).splitlines()[1:] == ["  x + 2@sine(x)", "        ^^^^"]


@pytest.mark.parametrize(
    "text",
    [
        "x + " * 10**6 + "x",
        "(" * 5000 + "x" + ")" * 5000,
        "-" * 10_000 + "x",
        "sin(" * 150 + "x" + ")" * 150,
        "x" + ".abs()" * 3000,
        "x" + "**x" * 3000,
        "x" + "*x" * 9000,
        "isinf(" * 20 + "x" + ")" * 20,
        " + ".join(f"x**{k}" for k in range(1, 600)),
        "x" + "⁹" * 9000,
    ],
    ids=lambda text: text[:12],
)
def test_past_a_limit(text):
    with pytest.raises(tnlearn.ExpressionError, match="past the limit") as caught:
        tnlearn.compile(text)
    assert len(str(caught.value)) < 500


@pytest.mark.parametrize("name", ["gelu", "softplus", "sinc"])
def test_deep_nesting_gives_source_of_linear_size(name):
    short, long = (len(tnlearn.compile(f"{name}(" * n + "x" + ")" * n).source) for n in (15, 60))
    assert long < 4.5 * short


def test_every_spelling_of_every_function():
    for row in (row for row in TABLE if row.parameters == ("x",) and "_like" not in row.name):
        names = [name for name in row.names.split() if ":" not in name]
        forms = [f"{space}{name}(x)" for name in names for space in ("", "torch.", "F.", "np.", "math.")]
        assert len({tnlearn.compile(form) for form in forms + [f"x.{name}()" for name in names]}) == 1


def test_capitals_do_not_change_a_method():
    assert tnlearn.compile("x.Where(x > 0, x**2)").terms == tnlearn.compile("where(x > 0, x, x**2)").terms
    assert tnlearn.compile("x.POLYGAMMA(2)").terms == tnlearn.compile("polygamma(2, x)").terms
    with pytest.raises(tnlearn.ExpressionError, match="write maximum"):
        tnlearn.compile("x.Max(1)")


def test_an_expression_must_be_text():
    with pytest.raises(TypeError, match="not list"):
        tnlearn.compile(["x", 2])


def test_source_needs_no_triton_and_no_particular_hash_seed():
    text = "tanh(x)*x*cos(x) + erf(sin(x) + cos(x))"
    script = (
        "import runpy, sys; sys.modules['triton'] = None; runpy.run_module('tnlearn', run_name='__main__')"
    )
    child = subprocess.run([sys.executable, "-c", script, text], capture_output=True, text=True, check=True)
    assert child.stdout.partition("\n")[2] == tnlearn.compile(text).source


def test_the_command_line(capsys, monkeypatch):
    from tnlearn.__main__ import main

    monkeypatch.setattr(sys, "argv", ["tnlearn", "-x+sin(x)"])
    main()
    assert capsys.readouterr().out == "# terms: x, sin(x)\n" + tnlearn.compile("x + sin(x)").source
    monkeypatch.setattr(sys, "argv", ["tnlearn", "sine(x)"])
    with pytest.raises(SystemExit, match="did you mean 'sin'"):
        main()
