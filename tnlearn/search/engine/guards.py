"""Makes terms that a network can train with: finite on all reals, with their poles cut off."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from tnlearn.compiler.backends.bytecode import encode
from tnlearn.compiler.ir import ONE, Node, const, make, transform, walk
from tnlearn.compiler.lower import gradient
from tnlearn.compiler.reading.parser import rule, substitute
from tnlearn.ops.population import torch_row_sums, values_at
from tnlearn.search.engine.terms import OFFSET, size_of

MOST_NODES = 300
"""In a term, as a tree. A guard repeats its operand, so nested ones double at each level."""

MOST_SLOPE_NODES = 5000
"""In a derivative, as a tree. That of elu(elu(...)) or of nested maximums doubles at each level."""

LARGEST = 1e18
"""The most that a term may reach on a layer's usual inputs. Its square still fits in float32."""

_POSITIVE = "abs(x) + 1e-8"
_INVERSE = "x/clamp_min(x**2, 1e-8)"  # exactly 1/x away from zero, and a straight line through it
_HIGHEST_CUT = 0.1  # the most that `cut_poles` makes of that 1e-8
# For a function that is not defined everywhere: which argument is at fault, and what takes its place.
_GUARDS = {
    **dict.fromkeys(("log", "log2", "log10", "sqrt", "rsqrt", "entr", "lgamma", "digamma"), (0, _POSITIVE)),
    **dict.fromkeys(("xlogy", "fmod", "remainder", "floor_divide", "polygamma", "zeta"), (1, _POSITIVE)),
    **dict.fromkeys(("asin", "acos", "atanh", "erfinv"), (0, "clamp(x, -0.999999, 0.999999)")),
    **dict.fromkeys(("logit", "ndtri"), (0, "clamp(x, 1e-6, 0.999999)")),
    "log1p": (0, "abs(x)"),
    "xlog1py": (1, "abs(x)"),
    "acosh": (0, "clamp_min(abs(x), 1.000001)"),
}
_SMALL = np.geomspace(1e-9, 0.1, 17)
_USUAL_INPUTS = torch.from_numpy(np.concatenate([np.arange(-128, 129) / 16, _SMALL, -_SMALL]))[None]


def protect(node: Node) -> Node:
    """`node` with each function kept inside its domain: log(x) becomes log(abs(x) + 1e-8)."""

    def visit(old: Node, args: list[Node]) -> Node:
        if not args:
            return old
        if old.op == "at":
            return args[0]
        if old.op == "div" and _is_open(args[1]):
            return make("mul", args[0], _apply(_INVERSE, args[1]))
        if old.op == "pow" and _is_open(args[0]):
            if not (args[1].is_const and args[1].value.is_integer()):
                args[0] = _apply(_POSITIVE, args[0])
            elif args[1].value < 0:
                args = [_apply(_INVERSE, args[0]), const(-args[1].value)]
        elif old.op in _GUARDS:
            position, guard = _GUARDS[old.op]
            if _is_open(args[position]) or (guard.startswith("clamp") and not args[position].is_const):
                args[position] = _apply(guard, args[position])
        return make(old.op, *args)

    return transform([node], visit)[0]


def _apply(guard: str, node: Node) -> Node:
    return substitute(rule(guard), {"x": node.args[0] if guard == _POSITIVE and node.op == "abs" else node})


def _is_open(node: Node) -> bool:
    """Whether `node` varies, and may reach zero."""
    varies = any(part.op == "var" and not part.name.startswith("params") for part in walk([node]))
    return varies and transform([node], _sign)[0] < 1


def _sign(node: Node, signs: list[int]) -> int:
    """1 if `node` is surely positive, 0 if it is surely not negative, and otherwise -1."""
    if node.is_const:
        return int(np.sign(node.value))
    if node.op in ("exp", "exp2", "cosh", "sigmoid"):
        return 1
    if node.op == "clamp_min":
        return max(signs)
    even = node.op == "pow" and node.args[1].is_const and node.args[1].value % 2 == 0
    if node.op in ("abs", "relu") or even or (node.op == "mul" and node.args[0] is node.args[1]):
        return max(0, signs[0])
    if node.op in ("add", "mul", "div", "sqrt") and min(signs) >= 0:
        return max(signs) if node.op == "add" else min(signs)
    return signs[0] if node.op == "pow" else -1


def is_inverse_guard(node: Node) -> bool:
    return node.op == "clamp_min" and node.args[1] is OFFSET


def cut_poles(term: Node, x: Tensor, values: Mapping[str, Node]) -> Node:
    """`term` with each pole cut off as low as leaves it unchanged on `x`, given its parameters' `values`.

    A layer's inputs pass through zero, and a spike of 10,000 there would drown the other terms.
    """

    def visit(old: Node, args: list[Node]) -> Node:
        if is_inverse_guard(old):
            least = values_at(encode([substitute(old, values)]), x).min().item()
            if least > 100 * OFFSET.value:  # a quarter of it leaves room for rows not seen
                args[1] = const(float(f"1e{math.floor(math.log10(min(least / 4, _HIGHEST_CUT)))}"))
        return make(old.op, *args) if args else old

    return transform([term], visit)[0]


def trainable(terms: Sequence[Node]) -> list[Node]:
    """Those of `terms` whose values and slopes stay in range on what a layer usually sees, zero included."""
    slopes = {term: gradient(term, ONE) for term in terms}
    if not (terms := [term for term in terms if size_of(slopes[term]) <= MOST_SLOPE_NODES]):
        return []
    values = torch_row_sums(encode([*terms, *(slopes[term] for term in terms)]), _USUAL_INPUTS)
    tame = (values.abs().amax(1) < LARGEST).view(2, -1).all(0).tolist()
    return [term for term, keep in zip(terms, tame) if keep]
