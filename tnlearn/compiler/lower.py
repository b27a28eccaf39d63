"""From terms to what a backend can spell: gradients, then definitions, products for powers, and casts."""

from collections.abc import Iterable
from functools import lru_cache

from tnlearn.compiler.backends import BACKENDS
from tnlearn.compiler.functions import FUNCTIONS, ONE_PASS_GRADIENTS
from tnlearn.compiler.ir import ONE, ZERO, Node, X, const, make, transform, walk
from tnlearn.compiler.reading.parser import rule, substitute

# The operations whose result can be one of these arguments exactly, but for its sign.
_PASSES_ON = {
    "where": (1, 2),
    **dict.fromkeys(["neg", "abs", "copysign", "fmod", "floor", "ceil", "trunc", "round"], (0,)),
}


@lru_cache(maxsize=1024)  # each kernel asks for the same ones
def gradient(term: Node, g: Node, of: Node = X, one_pass: bool = False) -> Node:
    """The gradient of `of`, given the gradient `g` of `term`.

    This is reverse mode, as in autograd. A derivative by the chain rule is not the same function:
    it gives sqrt(relu(x)) a slope of inf * 0 for negative x, where torch gives 0.
    `one_pass` uses torch's own backward operations, as nodes "backward" named after their function.
    """
    grads = {term: g}
    for node in reversed(walk([term])):
        if node not in grads or not node.args or FUNCTIONS[node.op].boolean:
            continue
        row = FUNCTIONS[node.op]
        scope = {**dict(zip(row.parameters, node.args)), "y": node, "g": grads[node]}
        operands = [arg for arg, setting in zip(node.args, row.settings) if not setting]
        pairs = (
            zip(node.args, "g" * len(node.args))
            if node.op == "add"
            else zip(operands, row.gradient.split(";"))
        )
        for arg, formula in pairs:
            if one_pass and node.op in ONE_PASS_GRADIENTS:
                part = make("backward", grads[node], scope[ONE_PASS_GRADIENTS[node.op][1]], name=node.op)
            else:
                part = ZERO if arg.is_const else substitute(rule(formula), scope)
            if part is not ZERO:
                grads[arg] = make("add", grads[arg], part) if arg in grads else part
    return grads.get(of, ZERO)


def lower(roots: Iterable[Node], backend: str) -> list[Node]:
    """`roots` as numbers, in two-argument operations that `backend` spells (if it has any way to).

    Beyond the table's rows this adds "sub", and "number", which turns a mask into 0 and 1.
    """

    def inline(old: Node, args: list[Node]) -> Node:
        if old.op == "backward":
            return make(old.op, *map(_number, args), name=old.name)
        if old.op not in FUNCTIONS:
            return args[0] if old.op == "at" else old
        row = FUNCTIONS[old.op]
        if BACKENDS[backend].is_compiled and not getattr(row, backend) and row.definition:
            scope = dict(zip(row.parameters, args))
            # Bottom up over the definition alone, so that the arguments are not lowered again.
            return transform(
                [rule(row.definition)], lambda part, inner: scope.get(part.name) or inline(part, inner)
            )[0]
        return _primitive(old.op, args, backend)

    return [_number(root) for root in transform(roots, inline)]


@lru_cache(maxsize=1024)
def missing(terms: tuple[Node, ...], backend: str) -> list[str]:
    """The functions in these terms that `backend` can neither spell nor compute from their definitions."""
    ops = dict.fromkeys(node.op for node in walk(terms) if node.op in FUNCTIONS)
    rows = [FUNCTIONS[op] for op in ops if not getattr(FUNCTIONS[op], backend)]
    return [row.name for row in rows if not row.definition or missing((rule(row.definition),), backend)]


def at_zero(term: Node) -> float | None:
    """f(0), if every precision gets a finite value for it. That of sin(x + b) depends on what b learns."""
    if any(node.op == "var" and node is not X for node in walk([term])):
        return None
    values = transform(
        walk([term]), lambda node, args: substitute(make(node.op, *args), {}) if args else _zero(node)
    )
    tame = all(value is ZERO or 1e-30 < abs(value.value) < 6e4 for value in values)
    return values[-1].value if tame else None


def _zero(leaf: Node) -> Node:
    return leaf if leaf.is_const else ZERO


def _primitive(op: str, args: list[Node], backend: str) -> Node:
    if all(arg.is_const for arg in args):
        return substitute(make(op, *args), {})
    if op == "where" and args[0].is_const:
        return args[1] if args[0].value else args[2]
    masks = len(args) if op.startswith("logical") else int(op == "where")
    args = [_mask(arg) if i < masks else _number(arg) for i, arg in enumerate(args)]
    if op in ("copysign", "atan2"):  # these see the sign of a zero, which Triton's 0 - x loses
        args = [make("mul", const(-1), arg.args[0]) if arg.op == "neg" else arg for arg in args]
    if op == "add":
        total = args[0]
        for arg in args[1:]:
            total = _add(total, arg, backend)
        return total
    if op in ("mul", "div") and args[1] is ONE:
        return args[0]
    if op == "mul" and args[0] is ONE:
        return args[1]
    if op == "pow" and args[1].is_const and args[1].value.is_integer():
        if args[1].value >= 0:
            return _whole_power(args[0], int(args[1].value))
        if BACKENDS[backend].is_compiled:
            return _whole_power(make("div", ONE, args[0]), -int(args[1].value))
    return make(op, *args)


def _add(left: Node, right: Node, backend: str) -> Node:
    """left + right, which is exactly 0 where they cancel, as isfinite(v), frac(v) and v + abs(v) need.

    A compiler turns a*b - c into one FMA. Where c is the rounded a*b, that gives the rounding error.
    """
    total = make("sub", left, right.args[0]) if right.op == "neg" else make("add", left, right)
    if not BACKENDS[backend].is_compiled or _magnitudes(left).isdisjoint(_magnitudes(right)):
        return total
    opposite = right.args[0] if right.op == "neg" else make("neg", right)
    zero = make("mul", ZERO, make("abs", left))  # NaN for an infinity, as inf - inf is
    return zero if left is opposite else make("where", make("eq", left, opposite), zero, total)


def _magnitudes(root: Node) -> set[tuple[object, ...]]:
    """A key for each computed value that `root` may equal, whatever the sign: 3*x and -3*x have one key."""
    keys: set[tuple[object, ...]] = set()
    seen, pending = set(), [root]
    while pending:
        node = pending.pop()
        if node in seen or not node.args:
            continue
        seen.add(node)
        pending += [node.args[position] for position in _PASSES_ON.get(node.op, ())]
        factors = []
        while node.op in ("mul", "div"):
            factors.append((node.op, node.args[1]))
            node = node.args[0]
        if node.op != "neg" or factors:
            keys.add((abs(node.value) if node.is_const else node, *factors))
    return keys


def _whole_power(base: Node, power: int) -> Node:
    """By squaring, so that the terms of a polynomial share their products."""
    if power < 2:
        return base if power else ONE
    if power % 2:
        return make("mul", _whole_power(base, power - 1), base)
    half = _whole_power(base, power // 2)
    return make("mul", half, half)


def _is_mask(node: Node) -> bool:
    return node.op in FUNCTIONS and FUNCTIONS[node.op].boolean


def _mask(node: Node) -> Node:
    return node if _is_mask(node) else make("ne", node, const(0))


def _number(node: Node) -> Node:
    return make("number", node) if _is_mask(node) else node
