"""Tidies and tunes what evolution puts inside functions: sin(x + x) becomes sin(2*x), and then sin(2.3*x)."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import polynomial

from tnlearn.compiler.backends.bytecode import Floats
from tnlearn.compiler.ir import Node, X, const, make, transform, var
from tnlearn.compiler.reading.parser import substitute
from tnlearn.search.constants import Objective, fit_constants
from tnlearn.search.data import Data
from tnlearn.search.guards import is_inverse_guard
from tnlearn.search.terms import OFFSET, pieces, power

_ARITHMETIC = ("add", "mul", "div", "neg", "pow")
_HIGHEST = 8  # the degree past which a polynomial is left as it is


def tidy(term: Node) -> Node:
    """`term` with the polynomials inside its functions multiplied out."""
    return _rewrite(term, const)


def tune(terms: Sequence[Node], data: Data, rng: np.random.Generator) -> list[Node]:
    """`terms` with the coefficients of those polynomials fitted together; nothing, if they have none."""
    guess: list[float] = []

    def parameter(value: float) -> Node:
        guess.append(value)
        return var(f"params[{len(guess) - 1}]")

    skeleton = [_rewrite(term, parameter) for term in terms]
    if not guess:
        return []
    objective = Objective(skeleton, [var(f"params[{i}]") for i in range(len(guess))], data)
    values = fit_constants(objective, np.array(guess), 3, 50, rng)
    return [piece for term in skeleton for piece in pieces(substitute(term, values))]


def _rewrite(term: Node, coefficient: Callable[[float], Node]) -> Node:
    def written(node: Node, series: Floats | None) -> Node:
        if series is None or not series[1:].any() or not np.isfinite(series).all():
            return node
        values = [float(f"{value:.15g}") for value in series]  # 0.1 + 0.2 is 0.3
        parts = [
            make("mul", coefficient(value), power(degree)) if value != OFFSET.value else OFFSET
            for degree, value in reversed(list(enumerate(values)))
            if value
        ]
        return make("add", *parts) if len(parts) > 1 else parts[0]

    def visit(old: Node, args: list[tuple[Node, Floats | None]]) -> tuple[Node, Floats | None]:
        if not args:
            return old, np.array([0.0, 1.0] if old is X else [old.value])
        if is_inverse_guard(old):
            return make(old.op, *(node for node, _ in args)), None
        if old.op in _ARITHMETIC:
            return make(old.op, *(node for node, _ in args)), _series(old, [series for _, series in args])
        return make(old.op, *(written(*arg) for arg in args)), None

    with np.errstate(all="ignore"):
        return transform([term], visit)[0][0]


def _series(node: Node, args: list[Floats | None]) -> Floats | None:
    """The coefficients of `node` as a polynomial in x, if it is one."""
    known = [arg for arg in args if arg is not None]
    if len(known) < len(args):
        return None
    total: Any
    if node.op == "pow":
        whole = node.args[1].is_const and node.args[1].value in range(_HIGHEST)
        total = polynomial.polypow(known[0], int(node.args[1].value)) if whole else None
    elif node.op == "div":
        total = known[0] / known[1] if len(known[1]) == 1 else None
    else:
        total = -known[0] if node.op == "neg" else known[0]
        for other in known[1:]:
            total = (polynomial.polyadd if node.op == "add" else polynomial.polymul)(total, other)
    return total if total is not None and len(total) <= _HIGHEST + 1 else None
