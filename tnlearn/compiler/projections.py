"""Terms that are products of projections: which are allowed, their coefficients, and the names of their weights."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import count

from tnlearn.compiler.ir import Node, learned_in, make, transform, walk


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


def kept_coefficients(coefficients: dict[Node, float]) -> dict[Node, float]:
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
    taken = {*uses, *(node.name for node in learned_in(terms))}
    free = (name for n in count(1) if (name := f"w{n}") not in taken)

    def visit(node: Node, args: list[Node]) -> Node:
        if node.op == "project" and node.name.startswith("#"):
            return make("project", *args, name=next(free))
        return node.with_args(args)

    plain = (t.args[0] if t.op == "project" and t.name and uses[t.name] == 1 else t for t in terms)
    return tuple(dict.fromkeys(transform(plain, visit)))
