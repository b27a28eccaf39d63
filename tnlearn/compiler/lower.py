"""From terms to what a backend can spell: gradients, then definitions, products for powers, and casts."""

from collections.abc import Iterable
from functools import lru_cache, partial, reduce

from tnlearn.compiler.backends import BACKENDS
from tnlearn.compiler.functions import FUNCTIONS, ONE_PASS_GRADIENTS, is_mask
from tnlearn.compiler.ir import ONE, ZERO, Node, X, const, make, transform, walk
from tnlearn.compiler.reading.parser import rule, substitute

# The operations whose result can be one of these arguments exactly, but for its sign.
_PASSES_ON = {
    "where": (1, 2),
    **dict.fromkeys(["neg", "abs", "copysign", "fmod", "floor", "ceil", "trunc", "round"], (0,)),
}


def gradient(term: Node, g: Node, of: Node = X, one_pass: bool = False) -> Node:
    """The gradient of `of`, given the gradient `g` of `term`.

    This is reverse mode, as in autograd. A derivative by the chain rule is not the same function:
    it gives sqrt(relu(x)) a slope of inf * 0 for negative x, where torch gives 0.
    `one_pass` uses torch's own backward operations, as nodes "backward" named after their function.
    """
    return _gradients(term, g, one_pass).get(of, ZERO)


@lru_cache(maxsize=1024)  # each kernel asks for the same ones
def _gradients(term: Node, g: Node, one_pass: bool) -> dict[Node, Node]:
    """The gradient of each node under `term` that has one."""
    grads = {term: g}
    for node in reversed(walk([term])):
        if node in grads and node.args and not is_mask(node):
            for arg, part in _passed_back(node, grads[node], one_pass):
                if part is not ZERO:
                    grads[arg] = make("add", grads[arg], part) if arg in grads else part
    return grads


def _passed_back(node: Node, g: Node, one_pass: bool) -> list[tuple[Node, Node]]:
    """Each argument of `node` that varies, with its share of the gradient `g` of `node`."""
    if node.op == "add":
        return [(arg, g) for arg in node.args if not arg.is_const]
    row = FUNCTIONS[node.op]
    scope = {**dict(zip(row.parameters, node.args)), "y": node, "g": g}
    if one_pass and node.op in ONE_PASS_GRADIENTS:
        return [(node.args[0], make("backward", g, scope[ONE_PASS_GRADIENTS[node.op][1]], name=node.op))]
    operands = [arg for arg, is_setting in zip(node.args, row.settings) if not is_setting]
    pairs = zip(operands, row.gradient.split(";"))
    return [(arg, substitute(rule(formula), scope)) for arg, formula in pairs if not arg.is_const]


def lower(roots: Iterable[Node], backend: str) -> list[Node]:
    """`roots` as numbers, in two-argument operations that `backend` spells (if it has any way to).

    Beyond the table's rows this adds "sub", and "number", which turns a mask into 0 and 1.
    """

    def inline(old: Node, args: list[Node]) -> Node:
        if old.op == "backward":
            return old.with_args(map(_number, args))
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

    def visit(node: Node, args: list[Node]) -> Node:
        return ZERO if node is X else substitute(node.with_args(args), {})

    values = transform(walk([term]), visit)
    in_range = all(value is ZERO or 1e-30 < abs(value.value) < 6e4 for value in values)
    return values[-1].value if in_range else None


def _primitive(op: str, args: list[Node], backend: str) -> Node:
    if all(arg.is_const for arg in args):
        return substitute(make(op, *args), {})
    if op == "where" and args[0].is_const:
        return args[1] if args[0].value else args[2]
    if op == "where":
        return make(op, _mask(args[0]), *map(_number, args[1:]))
    if op.startswith("logical"):
        return make(op, *map(_mask, args))
    args = [_number(arg) for arg in args]
    if op in ("copysign", "atan2"):  # these see the sign of a zero, which Triton's 0 - x loses
        args = [make("mul", const(-1), arg.args[0]) if arg.op == "neg" else arg for arg in args]
    if op == "add":
        return reduce(partial(_add, backend=backend), args)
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


def _mask(node: Node) -> Node:
    return node if is_mask(node) else make("ne", node, const(0))


def _number(node: Node) -> Node:
    return make("number", node) if is_mask(node) else node
