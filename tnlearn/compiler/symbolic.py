"""From IR to SymPy: forms for people to work with."""

import math
import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import sympy

from tnlearn.compiler.functions import FUNCTIONS, is_mask
from tnlearn.compiler.ir import Node, transform
from tnlearn.compiler.reading.parser import rule
from tnlearn.compiler.reading.printer import number

# SymPy multiplies out the cases of a Piecewise that stands in a condition, which takes minutes when they nest.
# There a comparison is a step of the difference of its sides.
_STEPS: dict[str, Callable[[Any], Any]] = {
    "gt": lambda gap: sympy.Heaviside(gap, 0),
    "ge": lambda gap: sympy.Heaviside(gap, 1),
    "lt": lambda gap: sympy.Heaviside(-gap, 0),
    "le": lambda gap: sympy.Heaviside(-gap, 1),
    "ne": lambda gap: sympy.Heaviside(gap**2, 0),
    "eq": lambda gap: 1 - sympy.Heaviside(gap**2, 0),
}


def _compare(name: str, a: Any, b: Any) -> Any:
    if (a - b).has(sympy.Piecewise, sympy.Heaviside):
        return _STEPS[name](a - b)
    # With x on both sides, as in -0.5*x > 2.5*x, SymPy swaps them without end.
    sides = (a, b) if b.is_number else (a - b, 0)
    return sympy.Piecewise((1, getattr(sympy, name.title())(*sides)), (0, True))


def _where(mask: Any, a: Any, b: Any) -> Any:
    if mask.has(sympy.Heaviside):
        mask = mask if mask.func is sympy.Heaviside else _STEPS["ne"](mask)
        return mask * a + (1 - mask) * b
    return sympy.Piecewise((a, sympy.piecewise_fold(sympy.Ne(mask, 0))), (b, True))


_QUARTER = sympy.Rational(1, 4)
_SAME_NAME = "sqrt exp log sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc erfinv"
_FORMS: dict[str, Callable[..., Any]] = {
    **{name: getattr(sympy, name) for name in f"{_SAME_NAME} sign floor digamma polygamma zeta".split()},
    **{name: partial(_compare, name) for name in _STEPS},
    "add": sympy.Add,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "pow": operator.pow,
    "abs": sympy.Abs,
    "ceil": sympy.ceiling,
    "lgamma": lambda x: sympy.log(sympy.Abs(sympy.gamma(x))),
    "hypot": lambda a, b: sympy.sqrt(a**2 + b**2),
    "exp2": lambda x: 2**x,
    "expm1": lambda x: sympy.exp(x) - 1,
    "log1p": lambda x: sympy.log(x + 1),
    "log2": lambda x: sympy.log(x, 2),
    "log10": lambda x: sympy.log(x, 10),
    "remainder": sympy.Mod,
    "trunc": lambda x: sympy.sign(x) * sympy.floor(abs(x)),
    # Halves go to the even side.
    "round": lambda x: sympy.floor(x / 2 + _QUARTER) + sympy.ceiling(x / 2 - _QUARTER),
    "fmod": lambda a, b: sympy.sign(a) * sympy.Mod(abs(a), abs(b)),
    "copysign": lambda a, b: abs(a) * (2 * sympy.Heaviside(b, 1) - 1),
    "erfcx": lambda x: sympy.exp(x**2) * sympy.erfc(x),
    "ndtri": lambda x: sympy.sqrt(2) * sympy.erfinv(2 * x - 1),
    "log_ndtr": lambda x: sympy.log(sympy.erfc(-x / sympy.sqrt(2)) / 2),
    "i0": partial(sympy.besseli, 0),
    "i1": partial(sympy.besseli, 1),
    "i0e": lambda x: sympy.exp(-abs(x)) * sympy.besseli(0, x),
    "i1e": lambda x: sympy.exp(-abs(x)) * sympy.besseli(1, x),
    "gammainc": lambda a, x: sympy.lowergamma(a, x) / sympy.gamma(a),
    "gammaincc": lambda a, x: sympy.uppergamma(a, x) / sympy.gamma(a),
    "nan_to_num": lambda x, _: x,  # a real symbol is never NaN
    "relu": lambda x: sympy.Max(x, 0),
    **dict.fromkeys(("maximum", "clamp_min"), sympy.Max),
    **dict.fromkeys(("minimum", "clamp_max"), sympy.Min),
    "logical_and": operator.mul,
    "logical_or": sympy.Max,
    "logical_not": lambda mask: 1 - mask,
    "where": _where,
}


def latex_text(name: str) -> str:
    """`name` as LaTeX that shows it letter for letter."""
    escapes = {
        "\\": r"\backslash ",
        "^": r"\hat{} ",
        "~": r"\sim ",
        **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    }
    parts = re.findall(r"[\\^~#$%&_{}]|[^\\^~#$%&_{}]+", " ".join(name.split()))
    # The signs stand outside \text, where LaTeX, MathJax and Matplotlib read them alike.
    return "{" + "".join(escapes.get(part) or rf"\text{{{part}}}" for part in parts) + "}"


def to_number(value: float) -> Any:
    """`value` with the digits that the printer gives it."""
    if abs(value) == math.pi:
        return sympy.pi if value > 0 else -sympy.pi
    return (
        sympy.Integer(int(value)) if value.is_integer() and abs(value) < 1e15 else sympy.Float(number(value))
    )


def to_sympy(node: Node, scope: dict[str, Any] | None = None) -> Any:
    """`node` in real symbols. A function that SymPy lacks becomes its definition."""

    def visit(part: Node, args: list[Any]) -> Any:
        if part.is_const:
            return to_number(part.value)
        if part.op == "var":
            return scope[part.name] if scope else sympy.Symbol(part.name, real=True)
        if part.op == "at":
            return args[0]
        if part.op.startswith("logical"):  # any number but 0 is true
            args = [
                it if is_mask(arg) else _compare("ne", it, sympy.S.Zero) for arg, it in zip(part.args, args)
            ]
        if part.op in _FORMS:
            return _FORMS[part.op](*args)
        row = FUNCTIONS[part.op]
        return to_sympy(rule(row.definition), dict(zip(row.parameters, args)))

    return transform([node], visit)[0]
