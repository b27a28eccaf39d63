"""Every row of the function table, on each backend, against torch's own function and its autograd."""

import math

import pytest
import torch
import torch.nn.functional as F
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

import tnlearn
from tests.support import DEVICE, guarded_launches, value_and_grads
from tnlearn.compiler.functions import TABLE
from tnlearn.compiler.lower import missing
from tnlearn.compiler.reading.parser import parse

KINKS = [0, 0.5, 1, 1.5, 2, 3, 6, 1e-3, 0.02, 30, 100]
POINTS = torch.cat([torch.linspace(-2.93, 3.11, 57), torch.tensor(KINKS), -torch.tensor(KINKS[1:])]).double()

# Rows that torch has under another name, or not as one differentiable call.
REFERENCES = {
    ("add", 3): lambda x, other, alpha: torch.add(x, other, alpha=alpha),
    ("sub", 3): lambda x, other, alpha: torch.sub(x, other, alpha=alpha),
    ("type_as", 2): torch.Tensor.type_as,
    ("masked_fill", 3): lambda x, mask, value: x.masked_fill(mask != 0, value),
    ("cbrt", 1): lambda x: x.sign() * x.abs() ** (1 / 3),
    ("log", 2): lambda x, base: x.log() / base.log(),
    ("round_to", 2): lambda x, decimals: torch.round(x, decimals=decimals),
    ("ldexp", 2): lambda x, other: x * 2**other,
    ("addcmul", 4): lambda x, a, b, value: torch.addcmul(x, a, b, value=value),
    ("addcdiv", 4): lambda x, a, b, value: torch.addcdiv(x, a, b, value=value),
    ("floor_divide", 2): lambda x, other: torch.div(x, other, rounding_mode="floor"),
    ("div:trunc", 2): lambda x, other: torch.div(x, other, rounding_mode="trunc"),
    ("heaviside", 2): lambda x, values: torch.where(x == 0, values, (x > 0).to(x)),
    ("where", 3): lambda condition, x, other: torch.where(condition != 0, x, other),
    ("gelu_tanh", 1): lambda x: F.gelu(x, approximate="tanh"),
    ("gammainc", 2): lambda a, x: torch.igamma(torch.full_like(x, a), x),
    ("gammaincc", 2): lambda a, x: torch.igammac(torch.full_like(x, a), x),
}
if torch.__version__ >= "2.14":  # later releases choose another of the valid slopes at a tie
    REFERENCES |= {
        ("clamp", 3): lambda x, low, high: x.masked_fill(x < low, low).masked_fill(x > high, high),
        ("clamp_min", 2): lambda x, low: x.masked_fill(x < low, low),
        ("clamp_max", 2): lambda x, high: x.masked_fill(x > high, high),
        ("fmax", 2): lambda x, other: torch.where(x < other, other, x),
        ("fmin", 2): lambda x, other: torch.where(x > other, other, x),
    }
SETTINGS = {"min": -1, "max": 1.5, "min_val": -0.5, "max_val": 2, "n": 2, "s": 2, "decimals": 1, "eps": 0.125}
OPERANDS = [("x", lambda x: x), ("1.5 - x/2", lambda x: 1.5 - x / 2), ("x*x", lambda x: x * x)]
CONSTANTS = [("0.7", lambda x: torch.full_like(x, 0.7))] * 3


def case(row, operands=OPERANDS):
    """A call of the row, as an expression and as a torch function."""
    operands, texts, parts = iter(operands), [], []
    for name, setting in zip(row.parameters, row.settings):
        value = SETTINGS.get(name, 1.5)
        text, part = (str(value), lambda x, value=value: value) if setting else next(operands)
        texts.append(text), parts.append(part)
    function = REFERENCES.get((row.name, len(parts))) or next(
        getattr(space, row.name) for space in (F, torch, torch.special) if hasattr(space, row.name)
    )
    name, _, option = row.name.partition(":")
    texts += [f"rounding_mode='{option}'"] * bool(option)
    return f"1@({name}({', '.join(texts)}))", lambda x: function(*(part(x) for part in parts)).to(x.dtype)


def results(function, x):
    # A term such as x > 0 has no gradient at all.
    return value_and_grads(lambda x: function(x) + 0 * x, [x], torch.ones(x.shape))


def assert_agrees(expression, reference, route, dtype):
    neuron, x = tnlearn.compile(expression), POINTS.to(dtype)
    if missing(neuron.basis.nodes, "triton") and route == "expand":
        with tnlearn.backend(route), pytest.raises(tnlearn.BackendError, match="Triton has no"):
            neuron.expand(x.to(DEVICE))
        return
    with tnlearn.backend(route), guarded_launches():
        got = results(neuron.expand, x.to(DEVICE))
    # torch keeps some settings and constants in float32, even for float64 tensors.
    tolerance = 1e-7 if dtype == torch.float64 else 1e-4
    for ours, exact, same_type in zip(got, results(reference, x.double()), results(reference, x)):
        ours = ours.detach().cpu().double()
        close = torch.isclose(ours, exact, tolerance, tolerance * 1e-2)
        close |= torch.isclose(ours, same_type.double(), tolerance, tolerance * 1e-2)
        assert (close | ~same_type.isfinite()).all(), (
            f"{expression} at {x[~close]}: {ours[~close]}, {exact[~close]}"
        )
    assert torch.equal(got[0].isfinite().cpu(), reference(x).isfinite()), expression


@pytest.fixture(autouse=True)
def _generated_gradients(monkeypatch):
    monkeypatch.setattr("tnlearn.ops.op.SMALL", 0)


@pytest.mark.parametrize("row", TABLE, ids=lambda row: row.name)
def test_values_and_gradients(row):
    cases = [case(row)]
    if row.settings.count(False) == 2 and row.torch and row.name not in ("mul", "div"):
        cases += [case(row, [OPERANDS[0], CONSTANTS[0]]), case(row, [CONSTANTS[0], OPERANDS[0]])]
    for expression, reference in cases:
        if row.name in ("mul", "div", "neg") or row.name.endswith("_like"):  # not terms by themselves
            expression = f"1@({expression} + exp(x/100))"
            reference = lambda x, alone=reference: alone(x) + (x / 100).exp()  # noqa: E731
        for route in ("torch", "expand"):
            for dtype in (torch.float64, torch.float32):
                assert_agrees(expression, reference, route, dtype)


@pytest.mark.parametrize("row", TABLE, ids=lambda row: row.name)
def test_constants_fold_to_torchs_value(row):
    constants = [("1.7", lambda x: x + 1)] if row.name == "acosh" else CONSTANTS
    expression, reference = case(row, constants)
    assert parse(expression).value == pytest.approx(
        reference(torch.tensor([0.7], dtype=torch.float64)).item(), 1e-7
    )


@pytest.mark.parametrize("route", ["torch", "expand"])
@pytest.mark.parametrize(
    ("expression", "x", "value", "slope"),
    [
        ("relu(x)", 0, 0, 0),
        ("maximum(x, 0)", 0, 0, 0.5),
        ("clamp(x, min=0)", 0, 0, 1),
        ("sigmoid(x)", -1000, 0, 0),
        ("sqrt(relu(x))", -1, 0, 0),
        ("exp(x - 800.0)", 800, 1, 1),
        ("(0.001*x)**120", 1000, 1, 0.12),
        ("log(1 - x + 1e-20)", 1, math.log(1e-20), -1e20),
        ("where(x > 0.1, 0.1, 0.3)*x", 0.1, 0.03, 0.3),
        ("sin(deg2rad(x))", 90, 1, 0),
        ("x*cosh(x)**-4", 300, 0, 0),
        ("copysign(x**2 + 1, -x)", 0, -1, 0),
        ("exp(log(x))", -1, math.nan, math.nan),
        ("x**0.5*x**0.5", -1, math.nan, math.nan),
    ],
)
def test_the_function_as_written(route, expression, x, value, slope):
    with tnlearn.backend(route):
        got = results(
            tnlearn.compile(expression).expand, torch.tensor([x], dtype=torch.float64, device=DEVICE)
        )
    assert [t.item() for t in got] == pytest.approx([value, slope], rel=1e-13, abs=1e-15, nan_ok=True)


@pytest.mark.parametrize(
    ("term", "x", "slope"),
    [
        ("cos(3*x)", 0.5, -3 * math.sin(1.5)),
        ("exp(-x**2/2)", 2, -2 * math.exp(-2)),
        ("(1e-25*x)**2", 1e37, 2e-13),  # its constants together are below the range of float32
        ("(1e20*x)**2", 1e-30, 2e10),  # and these above it
    ],
)
def test_constants_in_a_sum_of_gradients(term, x, slope):
    x = torch.tensor([x], dtype=torch.float32)
    with tnlearn.backend("torch"):
        _, got = value_and_grads(tnlearn.compile(f"x + {term}").expand, [x], torch.tensor([0, 1]))
    assert got.item() == pytest.approx(slope, rel=1e-5, abs=0)


@pytest.mark.parametrize(
    "term", ["relu(x)", "clamp(x, 0, 1)", "maximum(x, 1)", "minimum(1, x)", "tanh(x)", "sin(x)"]
)
def test_nan_comes_through(term):
    with tnlearn.backend("expand"):
        assert tnlearn.compile(term).expand(torch.tensor([math.nan], device=DEVICE).half()).isnan()


@pytest.mark.parametrize("term", ["sin", "cos"])
def test_the_quick_sine_is_as_accurate_for_either_sign(term, monkeypatch):
    def fma(self, a, b, c):  # the interpreter's own rounds twice
        return TensorHandle((a.data.astype(float) * b.data + c.data).astype(c.data.dtype), c.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_fma", fma)
    x = torch.linspace(3e7, 5e7, 64, device=DEVICE).bfloat16()
    x = torch.cat([x, -x])
    with tnlearn.backend("expand"):
        got = tnlearn.compile(f"{term}(x)").expand(x)
    assert (got - getattr(torch, term)(x.double())).abs().max() < 0.01
