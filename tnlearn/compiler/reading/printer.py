"""From IR to the language: text that parses back to the same function."""

import math
from collections.abc import Sequence
from functools import lru_cache

from tnlearn.compiler.families import FAMILIES
from tnlearn.compiler.functions import FUNCTIONS
from tnlearn.compiler.ir import ONE, Node, learned_in

# How tightly each form binds.
_CONDITION, _SUM, _PRODUCT, _SIGNED, _POWER, _ATOM = range(6)


def number(value: float) -> str:
    """The shortest literal that reads back as `value`."""
    return repr(value).removesuffix(".0").replace("e-0", "e-").replace("e+", "e")


def show(node: Node) -> str:
    """`node` as an expression."""
    return _show(node)[0]


def show_term(node: Node) -> str:
    """`node` as text that is read back as one term, alone or in a sum."""
    return f"1@({show(node)})" if node.op == "add" else _operand(node, _PRODUCT)


def show_neuron(terms: Sequence[Node]) -> str:
    """The text that is read back as these terms, with the declaration of each learned parameter."""
    declarations = ", ".join(f"{node.name}={number(node.value)}" for node in learned_in(terms))
    text = " + ".join(map(show_term, terms))
    return f"{text}; {declarations}" if declarations else text


def _operand(node: Node, least: int) -> str:
    text, binding = _show(node)
    return text if binding >= least else f"({text})"


@lru_cache(maxsize=4096)
def _show(node: Node) -> tuple[str, int]:
    op, args = node.op, node.args
    if op == "const":
        return _constant(node.value)
    if op in ("var", "learned"):
        return node.name, _ATOM
    if op == "at":
        return _show(args[0])
    if op == "project":
        return _projection(node), _ATOM
    if op == "add":
        first, *rest = (_operand(arg, _PRODUCT) for arg in args)
        return first + "".join(f" - {text[1:]}" if text[0] == "-" else f" + {text}" for text in rest), _SUM
    if op == "neg":
        text = _operand(args[0], _PRODUCT)
        return f"-({text})" if text[0] == "-" else f"-{text}", _PRODUCT
    if op in ("mul", "div"):
        sign = "*" if op == "mul" else "/"
        return _operand(args[0], _PRODUCT) + sign + _operand(args[1], _POWER), _PRODUCT
    if op == "pow":
        return f"{_operand(args[0], _ATOM)}**{_operand(args[1], _SIGNED)}", _POWER
    row = FUNCTIONS.get(op) or FAMILIES[op]
    if row.boolean and not op.startswith("logical"):
        return row.torch.format(*(_operand(arg, _SUM) for arg in args)), _CONDITION
    given = dict(zip(row.parameters, args))
    flag = ", learn=True" if given.pop("learn", None) is ONE else ""
    for name, arg in reversed(list(given.items())):  # defaults at the end are left out
        if not arg.is_const or arg.value != row.defaults.get(name):
            break
        del given[name]
    return f"{op}({', '.join(map(show, given.values()))}{flag})", _ATOM


def _constant(value: float) -> tuple[str, int]:
    turns = round(value / math.pi)
    if 0 < abs(turns) <= 1024 and turns * math.pi == value:
        return {1: ("pi", _ATOM), -1: ("-pi", _SIGNED)}.get(turns, (f"{turns}*pi", _PRODUCT))
    return number(value), _SIGNED if value < 0 else _ATOM


def _projection(node: Node) -> str:
    if node.name:
        return f"<{node.name}, {_operand(node.args[0], _SUM)}>"
    return f"<{', '.join(_operand(side, _SUM) for side in node.args)}>"
