"""Terms as a search compares them: multiplied out, priced, and in one order."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import product

from tnlearn.compiler.canonical import canonical_term
from tnlearn.compiler.ir import ONE, Node, X, const, make, transform, walk
from tnlearn.compiler.reading.printer import show
from tnlearn.errors import ExpressionError
from tnlearn.search.scoring import NODE_COST

OFFSET = const(1e-8)
"""What keeps a function away from its pole."""

_SIZE = make("abs", X)
_MOST_PIECES = 64


def pieces(node: Node) -> list[Node]:
    """The canonical terms of `node`, once its products of sums are multiplied out."""
    found = []
    for degree, factors in transform([node], _multiply_out)[0]:
        pairs = factors.count(_SIZE) // 2  # abs(x)**2 is x**2
        factors = (
            *(factor for factor in factors if factor is not _SIZE),
            *[_SIZE] * (factors.count(_SIZE) % 2),
        )
        piece = power(degree + 2 * pairs)
        for factor in factors:
            piece = make("mul", piece, factor)
        with suppress(ExpressionError):  # a constant that overflowed
            found.append(canonical_term(piece) if factors else piece)
    return [piece for piece in dict.fromkeys(found) if not piece.is_const]


def _multiply_out(
    node: Node, args: list[list[tuple[int, tuple[Node, ...]]]]
) -> list[tuple[int, tuple[Node, ...]]]:
    """Each summand as a power of x and its other factors, without its coefficient."""
    if not node.args:
        return [(int(node is X), ())]
    if node.op in ("add", "neg") or (node.op == "div" and node.args[1].is_const):
        return list(dict.fromkeys(args[0] if node.op == "div" else [part for arg in args for part in arg]))
    whole = node.op == "pow" and node.args[1].is_const and node.args[1].value in range(1, _MOST_PIECES)
    if node.op != "mul" and not whole:
        return [(0, (node,))]
    total = args[0]
    for other in [args[0]] * (int(node.args[1].value) - 1) if whole else args[1:]:
        pairs = product(total, other)
        total = list(dict.fromkeys((m + n, tuple(sorted(f + g, key=show))) for (m, f), (n, g) in pairs))
        if len(total) > _MOST_PIECES:
            return [(0, (node,))]
    return total


def power(degree: int) -> Node:
    return make("pow", X, const(degree)) if degree > 1 else X if degree else ONE


def degree_of(term: Node) -> float:
    """n for the term x**n, and 0 for any other."""
    return 1 if term is X else term.args[1].value if term.op == "pow" and term.args[0] is X else 0


def size_of(term: Node) -> int:
    """The nodes of `term` as a tree."""
    return transform([term], lambda _, sizes: 1 + sum(sizes))[0]


def cost_of(term: Node) -> float:
    """1 for its coefficient, as much for each constant that may be fitted, and a little for size and degree."""
    chosen = {
        arg
        for node in walk([term])
        if node.op not in ("pow", "clamp_min")
        for arg in node.args
        if arg.is_const
    }
    return 1 + len(chosen - {OFFSET}) + NODE_COST * (abs(degree_of(term)) / 5 or size_of(term))


def in_order(terms: Iterable[Node]) -> list[Node]:
    """Powers of x from the highest down, then the rest from the simplest up."""
    return sorted(set(terms), key=lambda term: (-degree_of(term), len(walk([term])), show(term)))
