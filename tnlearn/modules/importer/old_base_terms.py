"""The function of x that each weight multiplied in the base mode of tnlearn 0.2, which SymPy decided."""

import re
from functools import lru_cache
from typing import Any

import sympy

from tnlearn.compiler.ir import Node, X, transform, var
from tnlearn.compiler.reading.parser import Reader, parse

_BASE_FUNCTIONS = ("sin", "cos", "exp", "tanh")
_MOST = 16  # terms, and the highest power
_LONGEST = 40  # characters of a number
_BITS = 1500  # of all the factors: SymPy seeks primes of that size
_MOST_CALLS = 6  # terms with a function in a sum that SymPy simplifies, which takes it seconds


class _Literally(Reader):
    """Leaves numbers as they are written, since SymPy sorts 2, 2.0 and 4/2.0 apart."""

    def number(self, tree: Any, digits: str) -> Node:
        # SymPy would write 1e-999999999 out, in one step that nothing interrupts.
        if len(digits) > _LONGEST or re.search(r"[eE]\D?\d{4}", digits):
            self.fail("this number is too long to import", tree)
        return var(digits)


@lru_cache(maxsize=64)  # a model asks once for each of its layers
def base_functions(expression: str) -> tuple[Node, ...]:
    """In base mode each summand had a weight, without its factor, in SymPy's order of the simplified sum."""
    if "<" in expression:
        raise ValueError(
            "in base mode, tnlearn 0.2 gave projections such as <w1, x> further weights and coefficients, "
            "which have no place here; train it again"
        )
    parse(expression)  # it bounds the constants
    refusal = ValueError(
        f"in base mode, tnlearn 0.2 rewrote {expression!r} in ways that cannot be retraced. What can be "
        f"imported is a multiplied-out sum of up to {_MOST} terms, each a whole power of x up to {_MOST}, "
        f"one of {', '.join(_BASE_FUNCTIONS)} of x, or the product of the two"
    )

    def visit(node: Node, args: list[Any]) -> Any:
        if node.op == "var":
            number = sympy.Integer if node.name.isdigit() else sympy.Float
            return sympy.Symbol("x") if node is X else number(node.name)
        if node.op in ("add", "mul"):
            return (sympy.Add if node.op == "add" else sympy.Mul)(*args)
        if node.op in ("neg", "div"):
            return -args[0] if node.op == "neg" else args[0] / args[1]
        if node.op == "pow" and node.args[0] is X and args[1].is_Integer:
            return args[0] ** args[1]
        if node.op in _BASE_FUNCTIONS and node.args[0] is X:
            return getattr(sympy, node.op)(args[0])
        raise refusal

    (total,) = transform([_Literally(expression).read()], visit)
    written = _bare_summands(total)
    has_low_powers = all(power.base.is_Symbol and abs(power.exp) <= _MOST for power in total.atoms(sympy.Pow))
    is_nested = any(term.has(sympy.Add) or term.count(sympy.Function) > 1 for term in written)
    if not has_low_powers or is_nested or len(written) > _MOST:
        raise refusal
    factors = map(sympy.Rational, total.atoms(sympy.Number))
    if sum(max(abs(factor.p), factor.q).bit_length() for factor in factors) > _BITS:
        raise ValueError(f"the factors in {expression!r} have too many digits to import")
    # Simplifying chose between 3 and 3.0, which decided the order. Without decimals it could only merge terms,
    # as in sin(x) + cos(x), and then the file has fewer weights than are asked of it.
    if total.has(sympy.Float):
        if sum(term.has(sympy.Function) for term in written) > _MOST_CALLS:
            raise ValueError(
                f"in base mode, tnlearn 0.2 ordered its weights by simplifying {expression!r}, which takes too "
                f"long with decimals and more than {_MOST_CALLS} terms that have a function; train it again"
            )
        total = sympy.expand(sympy.simplify(total))
    stored = _bare_summands(total)
    if set(stored) != set(written):
        raise refusal
    return tuple(parse(str(term)) for term in stored)


def _bare_summands(total: Any) -> list[Any]:
    return [summand.as_coeff_Mul()[1] for summand in sympy.Add.make_args(total) if not summand.is_Number]
