"""A node of a network as a sum of SymPy terms, beside its values on the rows, so that it can be rounded safely."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch

from tnlearn.compiler.backends.bytecode import Floats, encode
from tnlearn.compiler.ir import Node
from tnlearn.compiler.reading.parser import rule
from tnlearn.compiler.symbolic import to_number, to_sympy
from tnlearn.ops.population import values_at
from tnlearn.search.edges.fitting import POWERS, Component
from tnlearn.search.engine.least_squares import rounded

_LONGEST = 20_000  # terms in a formula, with those inside functions
# A factor in the argument of these only changes their coefficient, or adds a constant.
_HOMOGENEOUS = (*POWERS, "log(x)", "sqrt(x)", "1/x", "1/x**2", "abs(x)")


class ScaledTerm(NamedTuple):
    """`coefficient` times a term that has these `values`, and `length` terms when it is written out."""

    coefficient: float
    values: Floats
    length: int = 1


@dataclass(frozen=True)
class NodeSum:
    """A `constant`, plus a summand for each SymPy term."""

    terms: dict[Any, ScaledTerm]
    constant: float = 0.0

    @classmethod
    def of(cls, sums: Sequence[NodeSum], factors: Sequence[float], constant: float) -> NodeSum:
        """A linear combination."""
        terms: dict[Any, ScaledTerm] = {}
        for each, factor in zip(sums, factors):
            constant += factor * each.constant
            for term, summand in each.terms.items():
                before = terms[term].coefficient if term in terms else 0.0
                terms[term] = summand._replace(coefficient=before + factor * summand.coefficient)
        return cls(terms, constant)

    def values(self, rows: int) -> Floats:
        return sum((it.coefficient * it.values for it in self.terms.values()), np.full(rows, self.constant))

    def to_sympy(self) -> Any:
        parts = (_number(summand.coefficient) * term for term, summand in self.terms.items())
        return sympy.Add(*parts, _number(self.constant))

    def rounded(self, slack: float, angle: bool = False) -> NodeSum:
        """With the simplest numbers that each move its values by at most `slack`. An `angle` may have pi."""
        terms, constant = {}, self.constant
        for term, (coefficient, values, length) in self.terms.items():
            simple = _simplest(coefficient, slack / (values.std() + 1e-300), angle)
            constant += (coefficient - simple) * float(values.mean())
            if simple:
                terms[term] = ScaledTerm(simple, values, length)
        return NodeSum(terms, _simplest(constant, slack, angle))

    def wrapped(self, term: Any, values: Floats) -> NodeSum:
        """A sum of one term, which has this one inside it."""
        length = 1 + sum(summand.length for summand in self.terms.values())
        if length > _LONGEST:
            raise ValueError(
                f"written out, this model's formula has more than {_LONGEST} terms; it is too deep"
            )
        return NodeSum({term: ScaledTerm(1.0, values, length)})

    def through(self, function: Node, rows: int) -> NodeSum:
        """`function` of this sum."""
        values = values_at(encode([function]), torch.from_numpy(self.values(rows)))[0].numpy()
        if not self.terms:
            return NodeSum({}, float(values[0]))
        return self.wrapped(to_sympy(function, {"x": self.to_sympy()}), values)

    def through_part(self, part: Component, rows: int, precision: float) -> NodeSum:
        """`part` of this sum, up to a factor and a constant, with its argument made simple."""
        if part.function == "x":
            return self
        a, b = part.a, part.a * self.constant + part.b
        lead = a * max(self.terms.values(), key=lambda it: abs(it.coefficient) * it.values.std()).coefficient
        if part.function in _HOMOGENEOUS:
            divisor = abs(lead) if part.function in ("log(x)", "sqrt(x)") else lead
        else:
            divisor = 1.0 if part.function == "exp(x)" else math.copysign(1, lead)
        function, a, b = part.function, a / divisor, b / divisor
        if function in POWERS:  # the lower powers take up the shift
            b = 0.0
        elif function == "exp(x)":  # the coefficient does, unless that would overflow
            b = 0.0 if abs(b) < 30 else b
        elif function == "sin(x)":
            quarters = round(b / (math.pi / 2))
            function, b = ("sin(x)", "cos(x)")[quarters % 2], b - quarters * math.pi / 2
        argument = NodeSum.of([NodeSum(self.terms)], [a], b)
        values, is_wave = argument.values(rows), part.function == "sin(x)"
        scale = float(values.std()) if function in _HOMOGENEOUS else min(float(values.std()), 1.0)
        if function in ("log(x)", "sqrt(x)", "1/x", "1/x**2"):  # these are steep near 0
            scale = min(scale, 10 * float(np.abs(values).min()))
        return argument.rounded(precision * scale, is_wave).through(rule(function), rows)


def _simplest(value: float, slack: float, angle: bool) -> float:
    forms = [rounded(value, digits) for digits in range(1, 18)]
    halves = [round(2 * value / math.pi) * math.pi / 2] if angle and abs(value) < 20 else []
    return next(form for form in (0.0, forms[0], *halves, *forms) if abs(form - value) <= slack)


def _number(value: float) -> Any:
    halves = round(2 * value / math.pi)
    return sympy.pi * halves / 2 if halves * math.pi / 2 == value else to_number(float(value))
