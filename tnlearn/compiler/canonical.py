"""From IR as written to its terms: one spelling for each function, with no coefficient.

SymPy strips each term's coefficient, collects its products and whole powers, and finds the duplicates. Functions,
sums and numbers are only symbols to it, since it would change them: it moves the 100 of exp(x - 100) into the
coefficient, and turns exp(log(x)) into x.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import sympy

from tnlearn.compiler.ir import ONE, ZERO, Node, X, const, learned_in, make, transform, walk
from tnlearn.compiler.loops import is_family, size_of
from tnlearn.compiler.projections import kept_coefficients, misuse, name_weights, projections_in
from tnlearn.compiler.reading.parser import MAX_DEPTH, Reader, call, fault
from tnlearn.compiler.reading.printer import show, show_neuron
from tnlearn.compiler.reading.syntax import MAX_LENGTH, Span, fail
from tnlearn.errors import ExpressionError

MAX_TERMS = 512
MAX_MEMBERS = 4096
_CHAIN = ("mul", "div", "neg", "at")  # the operations that a product is made of


def read_terms(expression: str | Sequence[str]) -> tuple[Node, ...]:
    """The distinct terms of an expression, in written order. Each entry of a list is one term."""
    is_list = not isinstance(expression, str)
    texts = list(expression) if is_list else [str(expression)]
    _check_count(len(texts), "terms")
    terms: dict[Any, Node] = {}
    coefficients: dict[Node, float] = {}
    fresh_weights = 0
    for text in texts:
        reader = Reader(text, neuron=True)
        reader.fresh_weights = fresh_weights  # so that no two entries share one
        root = reader.read()
        fresh_weights = reader.fresh_weights
        for scale, summand in [(1.0, root)] if is_list else _scaled_summands(root, 1.0):
            with _placed(text, reader.spans.get(summand)):
                product = _Product(canonical(summand, factor=True))
                if not (term := _checked_term(product.bare())).is_const:
                    term = terms.setdefault(product.key, term)
                    coefficients[term] = coefficients.get(term, 0) + scale * product.above / product.below
                _check_count(len(terms), "terms")
    with _placed("" if is_list else texts[0]):
        if not terms:
            raise ExpressionError("there is no term in x")
        kept = kept_coefficients(coefficients)
        named = name_weights([_Product(term).times(kept[term]) for term in kept])
        _check_neuron(named)
    return named


@contextmanager
def _placed(text: str, span: Span | None = None) -> Iterator[None]:
    """Point an error at a span of `text`, or at all of it."""
    try:
        yield
    except ExpressionError as error:
        fail(text, error.cause, span or (0, len(text)))


def _check_count(count: int, what: str) -> None:
    if count > MAX_TERMS:
        raise ExpressionError(f"the number of {what} is past the limit of {MAX_TERMS}")


def _checked_term(term: Node) -> Node:
    nodes = walk([_checked(term)])
    if any(map(is_family, nodes[:-1])):
        raise ExpressionError(
            "a family is a whole term; it cannot be multiplied, or stand inside anything else"
        )
    if projections_in(term) and (cause := misuse(term)):
        raise ExpressionError(cause)
    functions = [side for node in projections_in(term) for side in node.args] or [term]
    if not term.is_const and not all(X in walk([function]) for function in functions):
        raise ExpressionError("this has no x in it; a constant is what the bias learns")
    return term


def _check_neuron(terms: Sequence[Node]) -> None:
    projections = {node for term in terms for node in projections_in(term)}
    _check_count(len(projections), "projections")
    if sum(map(size_of, terms)) > MAX_MEMBERS:
        raise ExpressionError(f"the members of the families are past the limit of {MAX_MEMBERS}")
    # Only the entries of a list can disagree on a name.
    names = Counter([*(node.name for node in learned_in(terms)), *{node.name for node in projections}])
    if twice := [name for name, uses in names.items() if uses > 1]:
        raise ExpressionError(
            f"'{twice[0][:40]}' has two meanings; give it one starting value, or use two names"
        )
    # A neuron is stored as its printed terms, so these must be within the limits too.
    if len(show_neuron(terms)) + 3 > MAX_LENGTH:
        raise ExpressionError(f"written out, the terms are past the limit of {MAX_LENGTH} characters")


def summands(node: Node) -> Iterator[Node]:
    """The top-level summands of `node`, looking through signs and numeric factors."""
    return (summand for _, summand in _scaled_summands(node, 1.0))


def _scaled_summands(node: Node, scale: float) -> Iterator[tuple[float, Node]]:
    varying = [arg for arg in node.args if not arg.is_const]
    scaled = node.op == "neg" or node.op == "mul" or (node.op == "div" and node.args[1].is_const)
    if scaled and len(varying) == 1:
        scale *= call(node.op, *(arg if arg.is_const else ONE for arg in node.args)).value
    elif node.op != "add":
        yield scale, node
        return
    for arg in varying:
        yield from _scaled_summands(arg, scale)


def canonical_term(node: Node) -> Node:
    """`node` in canonical form, without its outer numeric factor."""
    return _checked(_Product(canonical(node, factor=True)).bare())


def canonical(node: Node, factor: bool = False) -> Node:
    """The one spelling of `node`. Constants keep their place, and so does the order of a long sum.

    A product is collected once, at its top. With `factor`, the caller does that for `node` itself.
    """
    tops = {arg for part in walk([node]) if part.op not in _CHAIN for arg in part.args}
    if not factor:
        tops.add(node)

    def visit(old: Node, args: list[Node]) -> Node:
        if old.op not in _CHAIN:
            return _canonical_call(old, args)
        product = args[0] if old.op == "at" else _checked(call(old.op, *args))
        return _Product(product).scaled() if old in tops else product

    return transform([node], visit)[0]


def _canonical_call(old: Node, args: list[Node]) -> Node:
    """The operation of `old`, which is not one of a product, on canonical arguments."""
    if old.op == "project":
        return _projection(old.name, [_Product(arg) for arg in args])
    if not args or is_family(old):
        return _checked(old.with_args(args))
    if old.op == "where" and args[0].is_const:
        return args[1] if args[0].value else args[2]
    node = _checked(call(old.op, *args))
    if node.op == "add":
        return _sum(args)
    if node.op == "pow" and args[1].value == 0.5:
        return make("sqrt", args[0])
    return _Product(node).scaled() if _is_product(node) else node


def _projection(name: str, products: "list[_Product]") -> Node:
    """The numeric factors of a projection's sides move outside it."""
    sides = sorted((product.bare() for product in products), key=show)
    if any(side.is_const for side in (*sides, _Product(_multiply(1, sides)).bare())):
        raise ExpressionError("a projection needs a function of x, as in <w1, x>")
    scale = math.prod(product.above / product.below for product in products)
    return _multiply(scale, [make("project", *sides, name=name)])


def _checked(node: Node) -> Node:
    if cause := fault(node):
        raise ExpressionError(cause)
    if node.depth > MAX_DEPTH - 2:  # printed, it gains a sign and a "1@"
        raise ExpressionError(f"the nesting is past the limit of {MAX_DEPTH} levels")
    if len(show(node)) > MAX_LENGTH:  # shorthand such as isinf(x) repeats its argument
        raise ExpressionError(f"written out, this term is past the limit of {MAX_LENGTH} characters")
    return node


def _sum(args: list[Node]) -> Node:
    # Only the first addition commutes exactly: log(1 - x + 1e-8) must not become log(1.00000001 - x).
    args = [arg for arg in args if arg is not ZERO]
    while len(args) > 1 and args[0].is_const and args[1].is_const:
        args[:2] = [_checked(call("add", *args[:2]))]
        args = args[1:] if args[0] is ZERO else args
    args[:2] = sorted(
        args[:2], key=lambda arg: (arg.op != "add", show(arg)[0] == "-", _is_scalar(arg), show(arg))
    )
    if len(args) < 2:
        return args[0]
    return make("add", *(args[0].args if args[0].op == "add" else args[:1]), *args[1:])


def _is_product(node: Node) -> bool:
    whole_power = node.op == "pow" and node.args[1].is_const and node.args[1].value.is_integer()
    return whole_power or node.op in ("mul", "div", "neg")


class _Product:
    """A node as `above / below` times whole powers of opaque factors, as SymPy finds them.

    `key` is SymPy's product without its numbers, which is equal for terms that are duplicates.
    """

    def __init__(self, node: Node) -> None:
        self._factors: dict[Any, Node] = {}
        self._numbers: dict[Any, Node] = {}
        sign, product = self._in_sympy(node).as_coeff_Mul()
        found = product.as_powers_dict()
        self.key = product.as_independent(*self._factors, as_Add=False)[1]
        self.powers = {base: int(found[symbol]) for symbol, base in self._factors.items() if symbol in found}
        # The numbers are multiplied in written order and in float64, since their digits are part of a term.
        self.above, self.below = float(sign), 1.0
        for symbol, number in self._numbers.items():
            power = int(found.get(symbol, 0))
            if power > 0:
                self.above *= call("pow", number, const(power)).value
            else:
                self.below *= call("pow", number, const(-power)).value
        if self.below == 0:
            raise ExpressionError("division by zero makes an infinite constant")
        # (2*x)**3/(2*x)**2 leaves a plain product, which has factors of its own.
        if any(_is_product(base) and abs(power) == 1 for base, power in self.powers.items()):
            again = _Product(self.bare())
            self.above, self.below = self.above * again.above, self.below * again.below
            self.key, self.powers = again.key, again.powers

    def _in_sympy(self, node: Node, raised: bool = False) -> Any:
        """`node` as a product of symbols. `raised` says that it is the base of a power."""
        if node.op == "pow" and _is_product(node):
            power = int(node.args[1].value)
            return self._in_sympy(node.args[0], raised or abs(power) != 1) ** power
        if node.op == "neg":
            return -self._in_sympy(node.args[0], raised)
        # A power of a product stays whole: (0.001*x)**16 and (x/(1 + x**2))**16 overflow when multiplied out.
        is_reciprocal = node.op == "div" and node.args[0] is ONE
        if node.op in ("mul", "div") and (not raised or is_reciprocal or projections_in(node)):
            left, right = (self._in_sympy(arg, raised) for arg in node.args)
            return left * right if node.op == "mul" else left / right
        if node.is_const:
            self._numbers[symbol := sympy.Symbol(f"c{len(self._numbers)}")] = node
        else:
            self._factors[symbol := sympy.Symbol(f"f{id(node)}")] = node  # equal nodes are one object
        return symbol

    def bare(self) -> Node:
        return self._build(1.0, 1.0)

    def times(self, coefficient: float) -> Node:
        return self._build(coefficient, 1.0)

    def scaled(self) -> Node:
        if self.above == 0 or not self.powers:
            return _checked(call("div", const(self.above), const(self.below)))
        above = -self.above if self.below < 0 else self.above
        return self._build(above, abs(self.below))

    def _build(self, above: float, below: float) -> Node:
        factors = sorted(self.powers.items(), key=lambda item: _rank(item[0]))
        # x**-2 has a finite slope where the denominator of 1/x**2 overflows.
        tops = [_power(base, power) for base, power in factors if power != -1]
        bottoms = [base for base, power in factors if power == -1]
        negated = above == -1 and bool(tops)
        node = _multiply(1 if negated else above, tops)
        if bottoms or below != 1:
            node = _checked(make("div", node, _multiply(below, bottoms)))
        return make("neg", node) if negated else node


def _is_scalar(node: Node) -> bool:
    return node.op in ("const", "learned")


def _rank(factor: Node) -> tuple[bool, bool, str]:
    # Projections tie, and so keep their written order, which is the order of their weights.
    return not _is_scalar(factor), factor is not X, "" if factor.op == "project" else show(factor)


def _power(base: Node, power: int) -> Node:
    return base if power == 1 else _checked(make("pow", base, const(power)))


def _multiply(coefficient: float, factors: list[Node]) -> Node:
    if coefficient != 1 or not factors:
        factors = [_checked(const(coefficient)), *factors]
    return reduce(partial(make, "mul"), factors)
