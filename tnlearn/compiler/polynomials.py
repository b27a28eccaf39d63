"""Multiplies out products of sums, for the search."""

from functools import cache, lru_cache, reduce
from typing import Any

import sympy

from tnlearn.compiler.ir import Node, X, walk

_MOST_SUMMANDS = 64  # also the highest power that is multiplied out

Monomial = tuple[tuple[Node, int], ...]
"""A product of whole powers."""


def _is_arithmetic(node: Node) -> bool:
    """Whether the top of `node` makes a polynomial of polynomials."""
    if node.op == "pow":
        return node.args[1].is_const and node.args[1].value in range(1, _MOST_SUMMANDS)
    return node.op in ("add", "mul", "neg") or (node.op == "div" and bool(node.args[1].value))


class _TooLong(Exception):
    """A product has more than `_MOST_SUMMANDS` summands."""


@lru_cache(maxsize=4096)
def multiplied_out(node: Node) -> dict[Monomial, float]:
    """The coefficient of each summand of `node`. One that would have too many is left whole.

    Any function is a variable of the polynomial, so SymPy never sees inside it.
    """
    parts, factors = [node], {X: None}
    for part in parts:
        if _is_arithmetic(part):
            parts += [arg for arg in dict.fromkeys(part.args) if arg not in parts]
        elif not part.is_const:
            factors[part] = None
    ring = _ring(len(factors))
    known = dict(zip(factors, ring.gens))

    def times(left: Any, right: Any) -> Any:
        if len(product := left * right) > _MOST_SUMMANDS:
            raise _TooLong
        return product

    def value(part: Node, args: list[Any]) -> Any:
        if part.op == "add":
            return sum(args)
        if part.op == "neg":
            return -args[0]
        if part.op == "div":
            return args[0].quo_ground(args[1].LC)
        return reduce(times, args if part.op == "mul" else args[:1] * int(part.args[1].value))

    try:
        for part in walk([node], skip=factors):
            known[part] = (
                ring(part.value) if part.is_const else value(part, [known[arg] for arg in part.args])
            )
    except _TooLong:
        return {((node, 1),): 1.0}
    return {
        tuple((factor, n) for factor, n in zip(factors, powers) if n): float(coefficient)
        for powers, coefficient in known[node].items()
    }


@cache
def _ring(variables: int) -> Any:
    """Sparse polynomials, which multiply far faster than expressions expand."""
    return sympy.ring([sympy.Symbol(f"f{i}") for i in range(variables)], sympy.RR)[0]
