"""Terms as a search compares them: multiplied out, priced, and in one order."""

from collections.abc import Iterable
from contextlib import suppress

from tnlearn.compiler.canonical import canonical_term
from tnlearn.compiler.ir import ONE, Node, X, const, make, transform, walk
from tnlearn.compiler.polynomials import multiplied_out
from tnlearn.compiler.reading.printer import show
from tnlearn.errors import ExpressionError

OFFSET = const(1e-8)
"""What keeps a function away from its pole."""

NODE_COST = 0.05
"""What one node of a term costs, where its coefficient costs 1."""

_SIZE = make("abs", X)


def pieces(node: Node) -> list[Node]:
    """The canonical terms of `node`, once its products of sums are multiplied out."""
    found = []
    for monomial in multiplied_out(node):
        powers = dict(monomial)
        pairs, powers[_SIZE] = divmod(powers.get(_SIZE, 0), 2)  # abs(x)**2 is x**2
        piece = plain = power(powers.pop(X, 0) + 2 * pairs)
        for factor, n in powers.items():
            piece = make("mul", piece, make("pow", factor, const(n))) if n else piece
        with suppress(ExpressionError):  # a constant that overflowed
            found.append(piece if piece is plain else canonical_term(piece))
    return [piece for piece in dict.fromkeys(found) if not piece.is_const]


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
    signs = 0.01 * sum(constant.value < 0 for constant in chosen)  # sin(2*x) wins a tie with sin(-2*x)
    return 1 + len(chosen - {OFFSET}) + NODE_COST * (signs + (abs(degree_of(term)) / 5 or size_of(term)))


def in_order(terms: Iterable[Node]) -> list[Node]:
    """Powers of x from the highest down, then the rest from the simplest up."""
    return sorted(set(terms), key=lambda term: (-degree_of(term), len(walk([term])), show(term)))
