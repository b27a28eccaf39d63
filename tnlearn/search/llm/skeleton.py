"""A formula with free `params`, split into terms with linear coefficients."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tnlearn.compiler.backends.bytecode import Floats
from tnlearn.compiler.canonical import canonical, canonical_term
from tnlearn.compiler.ir import ONE, Node, X, const, make, transform, walk
from tnlearn.compiler.lower import gradient
from tnlearn.compiler.reading.parser import substitute
from tnlearn.compiler.reading.printer import show
from tnlearn.errors import ExpressionError
from tnlearn.search.engine.constants import Template, parameter
from tnlearn.search.engine.guards import MOST_NODES, MOST_SLOPE_NODES, cut_poles, protect, trainable
from tnlearn.search.engine.terms import size_of
from tnlearn.search.formula import Formula, Projections

_GROWING = ("exp", "exp2", "expm1", "sinh", "cosh")


class Equation(NamedTuple):
    """`text`, with `params` put in, is `formula`."""

    text: str
    params: Floats
    formula: Formula | Projections


class FilledTerms(NamedTuple):
    """A skeleton's terms once its inner `params` have `values`: as they are `written`, and as `nodes` in x alone."""

    values: dict[str, Node]
    written: list[Node]
    nodes: list[Node]


class Skeleton:
    """Each term gets a coefficient, and the sum a constant. These keep the indices that the formula gave them.

    Raises:
        ExpressionError: if the formula is too large, or has no term.
    """

    def __init__(self, node: Node, most_params: int) -> None:
        factors: dict[Node, list[Node]] = {}
        for term, outer in _split(_bounded(node)):
            term = canonical_term(_bounded(protect(canonical_term(term))))
            factors.setdefault(term if X in walk([term]) else ONE, []).extend(outer)
        factors.setdefault(ONE, [])
        self.terms = [term for term in factors if term is not ONE]
        self.inner = _parameters(self.terms)
        if not self.terms:
            raise ExpressionError("there is no term in x")
        if len(factors) + len(self.inner) > most_params:
            raise ExpressionError(f"with its constant, the formula needs more than {most_params} params")
        slopes = (gradient(term, ONE, of) for term in self.terms for of in (X, *_parameters([term])))
        if sum(map(size_of, slopes)) > MOST_SLOPE_NODES:
            raise ExpressionError(f"the formula's derivatives have more than {MOST_SLOPE_NODES} nodes")
        taken, named = set(map(_index, self.inner)), {}
        for term, given in factors.items():
            if free := [index for index in map(_index, _parameters(given)) if index not in taken]:
                named[term] = free[0]
                taken.add(free[0])
        spare = (index for index in count() if index not in taken)
        self.indices = {term: named[term] if term in named else next(spare) for term in factors}

    def template(self, start: dict[str, Node] | None = None) -> Template:
        """Its inner `params` are numbered from 0 there."""
        names = {old.name: parameter(i) for i, old in enumerate(self.inner)}
        guess = [start[name.name].value if start else 1.0 for name in names.values()]
        return Template([substitute(term, names) for term in self.terms], guess)

    def filled(self, values: dict[str, Node], x: Tensor) -> FilledTerms:
        """With the `values` of its template's parameters, and its poles cut off as low as `x` allows."""
        own = {old.name: value for old, value in zip(self.inner, values.values())}
        written, nodes = zip(*(_tamed(cut_poles(term, x, own), own) for term in self.terms))
        return FilledTerms(values, list(written), list(nodes))

    def equation(self, terms: FilledTerms, formula: Formula | Projections) -> Equation:
        """With a coefficient for each feature, each of the `params` has the shape of those coefficients."""
        coefficients = dict(zip(formula.nodes, formula.coefficients))
        last = max([*self.indices.values(), *map(_index, self.inner)])
        params = np.zeros((1 + last, *np.shape(formula.coefficients)[1:]))
        params.T[..., self.indices[ONE]] = formula.intercept
        for term, node in zip(self.terms, terms.nodes):
            params[self.indices[term]] = coefficients.pop(node, 0)
        for inner, value in zip(self.inner, terms.values.values()):
            params[_index(inner)] = value.value
        written = {ONE: ONE, **dict(zip(self.terms, terms.written))}
        parts = (_times(index, written[term]) for term, index in self.indices.items())
        return Equation("return " + " + ".join(parts), params, formula)


def _bounded(node: Node) -> Node:
    if size_of(node) > MOST_NODES:
        raise ExpressionError(f"the formula has more than {MOST_NODES} nodes")
    return node


def _times(index: int, term: Node) -> str:
    if term is ONE:
        return f"params[{index}]"
    bracket = term.op in ("add", "lt", "le", "gt", "ge", "eq", "ne")
    return f"params[{index}]*({show(term)})" if bracket else f"params[{index}]*{show(term)}"


def _tamed(term: Node, values: dict[str, Node]) -> tuple[Node, Node]:
    """`term` as it is written and with `values`. If a layer's inputs would overflow it, its growth is capped."""

    def cap(old: Node, args: list[Node]) -> Node:
        if old.op in _GROWING:
            args = [make("clamp", args[0], const(-30), const(30))]
        return make(old.op, *args) if args else old

    for form in (term, transform([term], cap)[0]):
        if tame := trainable([canonical(substitute(form, values))]):
            return form, tame[0]
    raise ExpressionError("a term overflows on the inputs that a layer sees")


def _split(node: Node, outer: tuple[Node, ...] = ()) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    """Each summand without its factors that are free of x, and those factors."""
    factors = list(outer)

    def strip(part: Node) -> Node:
        if X not in walk([part]):
            factors.append(part)
            return ONE
        if part.op in ("neg", "at"):
            return strip(part.args[0])
        if part.op not in ("mul", "div"):
            return part
        left, right = map(strip, part.args)
        if right is ONE:
            return left
        return right if left is ONE and part.op == "mul" else make(part.op, left, right)

    core = strip(node)
    if core.op == "add":
        for summand in core.args:
            yield from _split(summand, tuple(factors))
    else:
        yield core, tuple(factors)


def _parameters(nodes: list[Node]) -> list[Node]:
    return [node for node in walk(nodes) if node.op == "var" and node is not X]


def _index(inner: Node) -> int:
    return int(inner.name.removeprefix("params[").removesuffix("]"))
