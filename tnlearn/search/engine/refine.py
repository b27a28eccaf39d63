"""Tidies and tunes what evolution puts inside functions: sin(x + x) becomes sin(2*x), and then sin(2.3*x)."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tnlearn.compiler.ir import Node, X, const, make, transform, var
from tnlearn.compiler.reading.parser import substitute
from tnlearn.compiler.symbolic import multiplied_out
from tnlearn.search.engine.constants import Objective, fit_constants
from tnlearn.search.engine.data import Data
from tnlearn.search.engine.guards import is_inverse_guard
from tnlearn.search.engine.terms import OFFSET, pieces, power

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
    def written(old: Node, new: Node) -> Node:
        """An argument of a function, as a sum of powers of x if it is one."""
        summands = multiplied_out(old)
        if any(factor is not X for monomial in summands for factor, _ in monomial):
            return new
        # 0.1 + 0.2 is 0.3
        series = {dict(monomial).get(X, 0): float(f"{c:.15g}") for monomial, c in summands.items()}
        if not 0 < max(series, default=0) <= _HIGHEST or not all(map(math.isfinite, series.values())):
            return new
        parts = [
            make("mul", coefficient(value), power(degree)) if value != OFFSET.value else OFFSET
            for degree, value in sorted(series.items(), reverse=True)
        ]
        return make("add", *parts) if len(parts) > 1 else parts[0]

    def visit(old: Node, args: list[Node]) -> Node:
        if old.op not in _ARITHMETIC and not is_inverse_guard(old):
            args = list(map(written, old.args, args))
        return make(old.op, *args) if args else old

    return transform([term], visit)[0]
