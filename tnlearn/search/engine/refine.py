"""Tidies and tunes what evolution puts inside functions: sin(x + x) becomes sin(2*x), and then sin(2.3*x)."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tnlearn.compiler.ir import Node, X, const, make, transform
from tnlearn.compiler.polynomials import multiplied_out
from tnlearn.compiler.reading.parser import substitute
from tnlearn.search.engine.constants import Template, fit_constants, parameter
from tnlearn.search.engine.design import Design
from tnlearn.search.engine.guards import is_inverse_guard, trainable
from tnlearn.search.engine.least_squares import rounded
from tnlearn.search.engine.terms import OFFSET, pieces, power

_ARITHMETIC = ("add", "mul", "div", "neg", "pow")
_ITERATIONS = 16
_HIGHEST = 8  # the degree past which a polynomial is left as it is


def tidy(term: Node) -> Node:
    """`term` with the polynomials inside its functions multiplied out."""
    return _rewrite(term, const)


def tune(
    formulas: Iterable[Sequence[Node]], design: Design, rng: np.random.Generator, starts: int = 3
) -> list[list[Node]]:
    """The terms of each formula that has such polynomials, with their coefficients fitted together."""
    templates = [template for template in map(template_of, formulas) if template.guess]
    return [
        trainable([piece for term in template.terms for piece in pieces(substitute(term, values))])
        for template, values in zip(templates, fit_constants(templates, design, starts, _ITERATIONS, rng))
    ]


def template_of(terms: Sequence[Node], offsets: bool = False) -> Template:
    """`terms` with a parameter for each coefficient of those polynomials. `offsets` gives each a constant."""
    guess: list[float] = []

    def free(value: float) -> Node:
        guess.append(value)
        return parameter(len(guess) - 1)

    return Template([_rewrite(term, free, offsets) for term in terms], guess)


def _rewrite(term: Node, coefficient: Callable[[float], Node], offsets: bool = False) -> Node:
    def summand(value: float, degree: int) -> Node:
        if degree:
            return make("mul", coefficient(value), power(degree))
        return OFFSET if value == OFFSET.value else coefficient(value)

    def written(old: Node, new: Node) -> Node:
        """An argument of a function, as a sum of powers of x if it is one."""
        summands = multiplied_out(old)
        if any(factor is not X for monomial in summands for factor, _ in monomial):
            return new
        # 0.1 + 0.2 is 0.3
        series = {dict(monomial).get(X, 0): rounded(c, 15) for monomial, c in summands.items()}
        if not 0 < max(series, default=0) <= _HIGHEST or not all(map(math.isfinite, series.values())):
            return new
        if offsets:
            series.setdefault(0, 0.0)
        parts = [summand(value, degree) for degree, value in sorted(series.items(), reverse=True)]
        return make("add", *parts) if len(parts) > 1 else parts[0]

    def visit(old: Node, args: list[Node]) -> Node:
        if old.op not in _ARITHMETIC and not is_inverse_guard(old):
            args = list(map(written, old.args, args))
        return make(old.op, *args) if args else old

    return transform([term], visit)[0]
