"""From the grammar's tree to IR, with constants folded. None of the text is run.

Reading and folding need each other: the table's definitions are written in the language.
"""

from __future__ import annotations

import difflib
import math
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NoReturn

import numpy as np
from lark import Token, Tree

from tnlearn.compiler.families import FAMILIES
from tnlearn.compiler.functions import FUNCTIONS, REFUSED, is_mask
from tnlearn.compiler.ir import ONE, ZERO, Node, X, const, learned, make, transform, var
from tnlearn.compiler.reading.arguments import CALLS, bind
from tnlearn.compiler.reading.syntax import Span, fail, read_tree, span_of

MAX_DEPTH = 100
MAX_EXPONENT = 1_000

_CONSTANTS = {"pi": math.pi, "π": math.pi, "e": math.e, "tau": math.tau}
_NOT_FINITE = ("inf", "infinity", "nan")
_NAMESPACES = {"torch", "f", "np", "numpy", "math", "nn", "functional", "special", "scipy"}
_OPERATORS = {
    **dict.fromkeys("*@×·⋅∙", "mul"),
    **dict.fromkeys("/÷", "div"),
    **{"//": "floor_divide", "%": "remainder", "<": "lt", ">": "gt", "==": "eq"},
    **{"<=": "le", "≤": "le", ">=": "ge", "≥": "ge", "!=": "ne", "≠": "ne"},
}


def parse(text: str, params: int = 0) -> Node:
    """The IR of `text` as written, with constants folded. `params[i]` is a variable for i below `params`."""
    return Reader(text, params).read()


@cache
def rule(text: str) -> Node:
    """The IR of a formula from the function table, in which any name is a variable."""
    return Reader(text, free=True).read()


def substitute(node: Node, values: Mapping[str, Node]) -> Node:
    """`node` with its variables replaced, and what became constant folded."""

    def visit(old: Node, args: list[Node]) -> Node:
        if not args:
            return values.get(old.name, old)
        if old.op == "where" and args[0].is_const:
            return args[1] if args[0].value else args[2]
        return call(old.op, *args) if old.op in FUNCTIONS else old.with_args(args)

    return transform([node], visit)[0]


def call(op: str, *args: Node) -> Node:
    """The node for a row of the table, or its float64 value (finite or not) if the arguments are constant."""
    if not all(arg.is_const for arg in args):
        return make(op, *args)
    row = FUNCTIONS[op]
    if row.definition:
        return substitute(rule(row.definition), dict(zip(row.parameters, args)))
    values = [arg.value for arg in args]
    if op in ("polygamma", "zeta") and values[1] < -1e6:
        return const(math.nan)  # SciPy would add one term for each unit below zero
    with np.errstate(all="ignore"):
        return const(sum(values) if op == "add" else ufunc(row.ufunc or op)(*values))


def ufunc(name: str) -> Any:
    """The function of that name in NumPy, or else in `scipy.special`."""
    if hasattr(np, name):
        return getattr(np, name)
    import scipy.special

    return getattr(scipy.special, name)


def fault(node: Node) -> str:
    """Why the top of `node` may not stand in an expression, or "" if it may."""
    if math.isnan(node.value):
        return "this constant is not a real number"
    if math.isinf(node.value):
        return "an infinite constant, or one past the limit of 1.8e308"
    if node.op in ("div", "floor_divide", "remainder", "fmod") and node.args[1] is ZERO:
        return "division by zero makes an infinite constant"
    if node.op == "pow" and abs(node.args[1].value) > MAX_EXPONENT:
        return f"this exponent is past the limit of {MAX_EXPONENT}"
    if node.depth > MAX_DEPTH:
        return f"the nesting is past the limit of {MAX_DEPTH} levels"
    return ""


class Reader:
    """Reads one text. A method named after a rule of the grammar takes that rule's tree and children.

    Only a `neuron` may have families and learned parameters. With `free`, any name is a variable.
    """

    def __init__(self, text: str, params: int = 0, free: bool = False, neuron: bool = False) -> None:
        self.text, self.params, self.free, self.neuron = text, params, free, neuron
        self.declarations: dict[str, Node] = {}
        self.spans: dict[Node, Span] = {}
        self.nesting = 0
        self.projecting = False
        self.fresh_weights = 0

    def read(self) -> Node:
        return self.build(read_tree(self.text))

    def fail(self, cause: str, place: Tree[Token] | Token | Span) -> NoReturn:
        fail(self.text, cause, place)

    def build(self, tree: Any) -> Node:
        self.nesting += 1
        # Brackets and signs are levels of the tree but not of the IR; this bounds the recursion.
        if self.nesting > 2 * MAX_DEPTH + 2:
            self.fail(f"the nesting is past the limit of {MAX_DEPTH} levels", tree)
        node = getattr(self, tree.data)(tree, *tree.children)
        self.nesting -= 1
        return self.checked(node, tree)

    def checked(self, node: Node, tree: Tree[Token]) -> Node:
        if cause := fault(node):
            self.fail(cause, tree)
        self.spans.setdefault(node, span_of(tree))
        return node

    def fold(self, op: str, tree: Tree[Token], operands: Sequence[Node]) -> Node:
        node = operands[0]
        for operand in operands[1:]:
            node = self.checked(call(op, node, operand), tree)
        return node

    def declared(self, tree: Tree[Token], body: Any, *declarations: Any) -> Node:
        for declaration in declarations:
            name, value = declaration.children
            if not self.neuron:
                self.fail("a formula cannot have learned parameters; only a layer's neuron can", declaration)
            if name.lower() in (X.name, *_CONSTANTS, *CALLS, *_NOT_FINITE) or name.startswith("_"):
                self.fail(f"'{name[:40]}' cannot name a learned parameter; choose another name", name)
            if name in self.declarations:
                self.fail(f"'{name[:40]}' is declared twice", name)
            if not (start := self.build(value)).is_const:
                self.fail(f"the starting value of '{name[:40]}' must be a number", value)
            self.declarations[str(name)] = learned(str(name), start.value)
        node = self.build(body)
        for name, _ in (declaration.children for declaration in declarations):
            if self.declarations[name] not in self.spans:
                self.fail(f"'{name[:40]}' is declared, but no term uses it", name)
        return node

    def either(self, tree: Tree[Token], *parts: Any) -> Node:
        return self.fold("logical_or", tree, [self.condition(part) for part in parts])

    def both(self, tree: Tree[Token], *parts: Any) -> Node:
        return self.fold("logical_and", tree, [self.condition(part) for part in parts])

    def condition(self, tree: Tree[Token]) -> Node:
        node = self.build(tree)
        if not (node.is_const or is_mask(node)):
            self.fail("'&', '|' and '~' take comparisons, as in (x > 0) & (x < 1)", tree)
        return node

    def comparison(self, tree: Tree[Token], *parts: Any) -> Node:
        sides = [self.build(part) for part in parts[::2]]
        tests = [call(_OPERATORS[sign], a, b) for sign, a, b in zip(parts[1::2], sides, sides[1:])]
        return self.fold("logical_and", tree, tests)

    def sum(self, tree: Tree[Token], first: Any, *rest: Any) -> Node:
        signed = (self.prefixed(tree, sign, part) for sign, part in zip(rest[::2], rest[1::2]))
        return call("add", self.build(first), *signed)

    def product(self, tree: Tree[Token], first: Any, *rest: Any) -> Node:
        node, previous, op, after_at = self.build(first), first, "mul", False
        for part in rest:
            if isinstance(part, Token):
                op, after_at = _OPERATORS[part], after_at or part == "@"
            else:
                if isinstance(previous, Tree):
                    self.check_implicit(previous, op, part)
                factor = self.build(part)
                factor = make("at", factor) if after_at and not factor.is_const else factor
                node = self.checked(call(op, node, factor), tree)
            previous = part
        return node

    def check_implicit(self, left: Tree[Token], op: str, right: Tree[Token]) -> None:
        """Refuse a product with no operator where people disagree on its meaning: 1/2x, e^2x, 2 3."""
        start = span_of(right)[0]
        if self.text[start] in "0123456789.":
            self.fail("an operator is missing before this number", right)
        if op != "mul" or (left.data == "power" and span_of(left)[1] == start):
            self.fail("this product is ambiguous; write its '*', and brackets", right)

    def prefixed(self, tree: Tree[Token], sign: Token, operand: Any) -> Node:
        if sign == "~":
            return call("logical_not", self.condition(operand))
        node = self.build(operand)
        return node if sign == "+" else call("neg", node)

    def power(self, tree: Tree[Token], base: Any, exponent: Any) -> Node:
        return call("pow", self.build(base), self.build(exponent))

    def superscript(self, tree: Tree[Token], base: Any, digits: Token) -> Node:
        exponent = self.number(tree, unicodedata.normalize("NFKC", digits))
        return call("pow", self.build(base), self.checked(exponent, tree))

    def brackets(self, tree: Tree[Token], inner: Any) -> Node:
        return self.build(inner)

    def number(self, tree: Tree[Token], digits: str) -> Node:
        return const(float(digits.replace("−", "-")))

    def name(self, tree: Tree[Token], token: Token) -> Node:
        name = token.lower()
        if token in self.declarations:
            return self.declarations[token]
        if name in _CONSTANTS:
            return const(_CONSTANTS[name])
        if name == "x" or self.free:
            return var(name)
        if name in CALLS:
            example = f"{name}(x, 5)" if name in FAMILIES else f"{name}(x)"
            self.fail(f"'{token}' is a function; call it, as in {example}", token)
        if name in _NOT_FINITE:
            self.fail("an infinite constant or NaN cannot stand in an expression", token)
        cause = f"unknown name '{token[:40]}'; the input is called x"
        if self.neuron:
            cause += f", and a learned parameter is declared at the end, as in '; {token[:40]}=1'"
        self.fail(cause, token)

    def indexed(self, tree: Tree[Token], name: Token, index: Token) -> Node:
        if name.lower() == "x":
            self.fail("indexing is not elementwise; x stands for every feature", tree)
        if name != "params" or not self.params:
            self.fail(f"unknown name '{name[:40]}'; the input is called x", name)
        if not index.isdigit() or float(index) >= self.params:
            self.fail(f"params has {self.params} entries, from params[0]", index)
        return var(f"params[{float(index):.0f}]")

    def attribute(self, tree: Tree[Token], owner: Any, name: Token) -> Node:
        if not _is_namespace(owner):
            self.build(owner)
            self.fail(f"'.{name[:40]}' is not an expression; a method is called, as in x.abs()", name)
        return self.name(tree, name)

    def function(self, tree: Tree[Token], name: Token, arguments: Tree[Token]) -> Node:
        if name.lower() in (X.name, *_CONSTANTS) or name in self.declarations:
            self.fail(f"'{name}' is not a function; write {name}*(...)", name)
        return self.invoke(tree, name, list(arguments.children))

    def method(self, tree: Tree[Token], owner: Any, name: Token, arguments: Tree[Token]) -> Node:
        given, word = list(arguments.children), name.lower()
        if not _is_namespace(owner):
            given.insert(1 if word in ("where", "polygamma") else 0, owner)  # x.where(c, y) is where(c, x, y)
        node = self.invoke(tree, name, given)
        if word in ("max", "min") and node.args and node.args[1].is_const:
            self.fail(f"with a number, this '{name}' reduces over an axis; write {word}imum", name)
        return node

    def invoke(self, tree: Tree[Token], token: Token, given: list[Any]) -> Node:
        name = token.lower()
        if name not in CALLS:
            if name in REFUSED:
                self.fail(f"'{token}' {REFUSED[name]}", token)
            close = difflib.get_close_matches(name[:40], [n for n in CALLS if ":" not in n], n=1)
            hint = f"; did you mean '{close[0]}'?" if close else ""
            self.fail(f"unknown function '{token[:40]}'{hint}", token)
        if name in FAMILIES and not self.neuron:
            self.fail(f"'{token}' is a family of terms, which only a layer's neuron can have", token)
        row, bound = bind(self.text, tree, name, given)
        args = []
        for parameter, setting in zip(row.parameters, row.settings):
            read = self.flag if parameter == "learn" else self.build
            args.append(read(bound[parameter]) if parameter in bound else const(row.defaults[parameter]))
            if setting and not args[-1].is_const and not self.free:
                self.fail(f"'{parameter}' of {name} must be a number", bound[parameter])
        scope = dict(zip(row.parameters, args))
        for condition in row.requires.split("; ") if row.requires and not self.free else ():
            if substitute(rule(condition), scope) is not ONE:
                self.fail(f"{name} requires {condition}", tree)
        if name in FAMILIES:
            return make(name, *args)
        return call(row.name, *args) if row.torch else substitute(rule(row.definition), scope)

    def flag(self, tree: Tree[Token]) -> Node:
        word = str(tree.children[0]).lower() if tree.data in ("name", "number") else ""
        if word not in ("true", "false", "1", "0"):
            self.fail("this must be True or False", tree)
        return const(word in ("true", "1"))

    def projection(self, tree: Tree[Token], _open: Token, left: Any, right: Any, _close: Token) -> Node:
        if self.projecting:
            self.fail("nested brackets: a projection <w, f(x)> cannot stand inside another", tree)
        self.projecting = True
        if _is_weight(right) and (right.children[0] not in self.declarations or not _is_weight(left)):
            left, right = right, left
        name = str(left.children[0]) if _is_weight(left) else ""
        if name in self.declarations:
            self.fail(f"'{name[:40]}' names this projection's weight, so it cannot also be declared", left)
        sides = [self.build(side) for side in ((right,) if name else (left, right))]
        self.projecting = False
        sides = [side for side in sides if not side.is_const]
        if not sides:
            self.fail("a projection needs a function of x, as in <w1, x>", tree)
        if not name and len(sides) == 1:
            self.fresh_weights += 1
            name = f"#{self.fresh_weights}"
        return make("project", *sides, name=name)


def _is_weight(tree: Tree[Token]) -> bool:
    return tree.data == "name" and str(tree.children[0]).lower() not in (X.name, *_CONSTANTS)


def _is_namespace(tree: Any) -> bool:
    while tree.data == "attribute" and tree.children[1].lower() in _NAMESPACES:
        tree = tree.children[0]
    return tree.data == "name" and tree.children[0].lower() in _NAMESPACES
