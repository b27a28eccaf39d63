"""Neurons with products of projections: which weights they have, and what to multiply."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from tnlearn.compiler.ir import Node, make, transform, var, walk
from tnlearn.compiler.lower import gradient

UNWEIGHTED = -1

Projection = tuple[tuple[Node, int], ...]
"""A sum over features of functions of x, each with its block of weights or UNWEIGHTED."""


class Layout(NamedTuple):
    """What a layer computes. Neurons that differ only in the names of their weights have equal layouts."""

    blocks: tuple[Node, ...]  # the function that each block of weights first meets
    projections: tuple[Projection, ...]
    formula: Node | None  # of the projections p0, p1, ...; None where the one projection is the whole neuron

    @property
    def slopes(self) -> list[Node]:
        """The gradient of each projection, given the gradient g of the formula."""
        assert self.formula is not None
        return [gradient(self.formula, var("g"), var(f"p{i}")) for i in range(len(self.projections))]

    @property
    def kept(self) -> tuple[int, ...]:
        """The projections that `slopes` read."""
        read = set(walk(self.slopes))
        return tuple(i for i in range(len(self.projections)) if var(f"p{i}") in read)

    @property
    def functions(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys(function for projection in self.projections for function, _ in projection))


def projections_in(term: Node) -> list[Node]:
    return [node for node in walk([term]) if node.op == "project"]


def misuse(term: Node) -> str:
    """Why a canonical term with projections is not a product of them, or "" if it is."""
    if term.op == "project":
        return ""
    if term.op == "mul":
        return misuse(term.args[0]) or misuse(term.args[1])
    if term.op == "pow" and term.args[1].value > 0 and term.args[1].value.is_integer():
        return misuse(term.args[0])
    if not projections_in(term):
        return "a function of x cannot multiply a projection; give it a weight, as in <w2, x>"
    if term.op == "add":
        return "a sum of projections cannot be a factor; multiply it out"
    return "projections can only be multiplied, or raised to a whole power"


def unlearned(coefficients: dict[Node, float]) -> dict[Node, float]:
    """The part of each term's coefficient that its weights cannot learn, as the -1 of `<a, x>**2 - <b, x>**2`."""
    degrees = {term: _degrees(term) for term in coefficients}
    users = Counter(name for names in degrees.values() for name in names)
    kept = {}
    for term, coefficient in coefficients.items():
        own = [degree for name, degree in degrees[term].items() if name and users[name] == 1]
        if not degrees[term] or not coefficient or any(degree % 2 for degree in own):
            kept[term] = 1.0
        else:
            kept[term] = math.copysign(1, coefficient) if own else coefficient
    return kept


def _degrees(term: Node) -> Counter[str]:
    """The power of each weight in a product of projections."""
    if term.op == "mul":
        return _degrees(term.args[0]) + _degrees(term.args[1])
    base, power = (term.args[0], int(term.args[1].value)) if term.op == "pow" else (term, 1)
    return Counter({base.name: power} if base.op == "project" else {})


def name_weights(terms: Sequence[Node]) -> tuple[Node, ...]:
    """`terms` with a name for each fresh weight, and a lone untied projection as the plain term that it is."""
    uses = Counter(node.name for term in terms for node in projections_in(term))
    free = (name for n in count(1) if (name := f"w{n}") not in uses)

    def visit(node: Node, args: list[Node]) -> Node:
        if node.op == "project" and node.name.startswith("#"):
            return make("project", *args, name=next(free))
        return make(node.op, *args, name=node.name) if args else node

    plain = (t.args[0] if t.op == "project" and t.name and uses[t.name] == 1 else t for t in terms)
    return tuple(dict.fromkeys(transform(plain, visit)))


def layout_of(terms: Sequence[Node]) -> Layout:
    """Blocks of weights are in written order. All terms of one factor share the first projection."""
    blocks: dict[str | Node, tuple[int, Node]] = {}

    def use(node: Node) -> tuple[Node, int]:
        if node.op == "project" and not node.name:
            return make("mul", *node.args), UNWEIGHTED
        key, function = (node.name, node.args[0]) if node.op == "project" else (node, node)
        return function, blocks.setdefault(key, (len(blocks), function))[0]

    linear: list[tuple[Node, int]] = []
    products: list[Node] = []
    factors: dict[Node, Projection] = {}
    for term in terms:
        found = projections_in(term)
        # One call has one block for each function, so a second use of a function is a projection by itself.
        if (not found or (term.op == "project" and term.name)) and use(term)[0] not in dict(linear):
            linear.append(use(term))
        else:
            products.append(term)
            factors.update({node: (use(node),) for node in found or [term]})
    functions = tuple(function for _, function in blocks.values())
    if not products and len(linear) == len(functions):
        return Layout(functions, (tuple(linear),), None)
    names = {node: var(f"p{i}") for i, node in enumerate(factors, start=bool(linear))}

    def visit(node: Node, args: list[Node]) -> Node:
        return names.get(node) or (make(node.op, *args) if args else node)

    summands = [var("p0")] * bool(linear) + transform(products, visit)
    formula = make("add", *summands) if len(summands) > 1 else summands[0]
    return Layout(functions, (tuple(linear),) * bool(linear) + tuple(factors.values()), formula)
