"""The search for a short formula for each of many curves, which are all given at the same points of [-1, 1]."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnlearn.compiler.backends.bytecode import encode
from tnlearn.compiler.ir import Node, X, const, make
from tnlearn.compiler.reading.parser import rule, substitute
from tnlearn.ops.population import values_at
from tnlearn.search.engine.constants import ConstantsLoss, Template, descend, parameter
from tnlearn.search.engine.design import Design
from tnlearn.search.engine.least_squares import RESOLUTION, standardise

POINTS = torch.linspace(-1, 1, 96, dtype=torch.float64)

_ITERATIONS = 12
_PRICE = 1.2  # a further number in a formula must divide its error by e to this power
_NEGLIGIBLE = 1e-3  # of the tolerance: an error below that is the layer's own


class Component(NamedTuple):
    """`function(a*x + b)`, where `function` is in the language. `free` says which of a and b are fitted."""

    function: str
    a: float = 1.0
    b: float = 0.0
    free: str = ""


POWERS = ("x", "x**2", "x**3", "x**4")
_POLYNOMIALS = [tuple(map(Component, POWERS[:degree])) for degree in range(1, len(POWERS) + 1)]


def _starts() -> list[list[Component]]:
    """For each function, the values from which its descent may start."""
    steep, middles, gaps = np.geomspace(0.7, 12, 7), np.linspace(-1, 1, 9), 1 + np.geomspace(1e-3, 8, 12)
    phases = np.arange(8) * np.pi / 8
    return [
        [Component("exp(x)", a, 0, "a") for a in np.linspace(-8, 8, 32)],
        [Component("sin(x)", a, b, "ab") for a in np.arange(0.75, 24, 0.75) for b in phases],
        *([Component(f, a, -a * m, "ab") for a in steep for m in middles] for f in ("tanh(x)", "exp(-x**2)")),
        *(
            [Component(f, a, b, "b") for a in (1, -1) for b in gaps]
            for f in ("log(x)", "sqrt(x)", "1/x", "1/x**2")
        ),
        [Component("abs(x)", 1, b, "b") for b in np.linspace(-0.9, 0.9, 13)],
    ]


@cache
def _dictionary() -> list[tuple[list[Component], Tensor]]:
    """Those starts, and their (starts, points) values."""
    return [(parts, _values(parts)) for parts in _starts()]


def _values(parts: Sequence[Component]) -> Tensor:
    functions = list(dict.fromkeys(part.function for part in parts))
    templates = [_template(function, "ab", 0) for function in functions]
    programs = encode(templates, [parameter(0), parameter(1)])
    programs = programs.take(np.array([functions.index(part.function) for part in parts]))
    constants = np.array([(part.a, part.b) for part in parts])
    return values_at(programs.bind(constants, np.arange(len(parts))), POINTS)


class EdgeFit(NamedTuple):
    """A sum of parts, each with a coefficient, and the share of a curve's variance that it leaves."""

    parts: tuple[Component, ...]
    unexplained: float


def fit_edges(curves: Tensor, weights: Tensor, tolerances: Sequence[float]) -> list[EdgeFit]:
    """The shortest formula within each curve's tolerance, or else the closest. Both tensors are (curves, points)."""
    roots, y = (weights / weights.sum(1, keepdim=True)).sqrt(), curves.clone()
    standardise(y, roots)
    points = POINTS.to(y)
    design = Design(
        lambda programs: values_at(programs, points)[:, None, None],
        y[:, None],
        roots[:, None],
        points,
        len(points),
    )

    def price(fit: EdgeFit, tolerance: float) -> tuple[bool, float]:
        numbers = sum(1 + len(part.free) + 0.1 * bool(part.free) for part in fit.parts)
        error = np.log(fit.unexplained + _NEGLIGIBLE * tolerance)
        return fit.unexplained > tolerance, error + _PRICE * numbers * (fit.unexplained <= tolerance)

    def best(found: list[tuple[int, EdgeFit]]) -> list[EdgeFit]:
        ordered = sorted(found, key=lambda it: price(it[1], tolerances[it[0]]), reverse=True)
        return [fit for _, fit in sorted(dict(ordered).items())]

    everyone = range(len(y))
    polynomials = [(curve, parts) for curve in everyone for parts in _POLYNOMIALS]
    found = _tuned(polynomials + _extended([(curve, ()) for curve in everyone], y, roots), design)
    # Where one function is not clearly right, a second joins a line, a parabola or that function.
    singles = best([(curve, fit) for curve, fit in found if fit.parts[0].free])
    bases = [
        (curve, parts)
        for curve, fit in enumerate(best(found))
        if fit.unexplained > tolerances[curve] / 10
        for parts in (*_POLYNOMIALS[:2], singles[curve].parts)
    ]
    return best(found + _tuned(_extended(bases, y, roots), design) if bases else found)


Candidate = tuple[int, tuple[Component, ...]]
"""A curve's number, and parts for it."""


def _extended(bases: Sequence[Candidate], y: Tensor, roots: Tensor) -> list[Candidate]:
    """Each base with each further function, at the start that best explains what the base leaves."""
    curves = [curve for curve, _ in bases]
    y, roots = y[curves], roots[curves]
    padded = [
        part for _, parts in bases for part in (Component("1"), *parts, Component("0"), Component("0"))[:3]
    ]
    known = _values(padded).to(y).view(len(bases), 3, -1) * roots[:, None]
    basis, sizes, _ = torch.linalg.svd(known.nan_to_num(0, 0, 0).mT, full_matrices=False)
    basis = (basis * (sizes > RESOLUTION * sizes[:, :1])[:, None]).mT
    rest = y - (y[:, None] @ basis.mT @ basis)[:, 0]
    found = []
    for parts, values in _dictionary():
        values = values.to(y).T
        whole = roots.square() @ values.square()
        fresh = whole - ((basis * roots[:, None]) @ values).square().sum(1)
        gains = ((rest * roots) @ values).square() / (fresh + RESOLUTION * whole)
        found += [(curve, (*base, parts[i])) for (curve, base), i in zip(bases, gains.argmax(1).tolist())]
    return found


def _tuned(candidates: Sequence[Candidate], design: Design) -> list[tuple[int, EdgeFit]]:
    """All candidates descend together."""
    templates = []
    for curve, parts in candidates:
        terms: list[Node] = []
        guess: list[float] = []
        for part in parts:
            terms.append(_template(part.function, part.free, len(guess), 1.0 if "a" in part.free else part.a))
            guess += [getattr(part, name) for name in part.free]
        templates.append(Template(terms, guess, curve))
    objective = ConstantsLoss(templates, design)
    with np.errstate(all="ignore"):
        points, grams = descend(objective, np.arange(len(templates)), objective.guesses, _ITERATIONS)
    found = []
    for (curve, parts), values, loss in zip(candidates, map(iter, points.tolist()), grams[:, 0, 0].tolist()):
        tuned = tuple(part._replace(**{name: next(values) for name in part.free}) for part in parts)
        found.append((curve, EdgeFit(tuned, loss)))
    return found


@cache
def _template(function: str, free: str, first: int, a: float = 1.0) -> Node:
    """`function(a*x + b)` with parameters, numbered from `first`, for what is `free`. Otherwise b is 0."""
    numbers = {"a": const(a), "b": const(0)} | {name: parameter(first + i) for i, name in enumerate(free)}
    return substitute(rule(function), {"x": make("add", make("mul", numbers["a"], X), numbers["b"])})
