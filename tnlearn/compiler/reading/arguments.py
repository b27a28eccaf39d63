"""Matches the arguments of a call to a row of the table of functions or of families."""

from typing import Any

from lark import Token, Tree

from tnlearn.compiler.families import FAMILIES
from tnlearn.compiler.functions import SPELLINGS, Function
from tnlearn.compiler.reading.syntax import fail

CALLS: dict[str, list[Function]] = {**SPELLINGS, **{name: [row] for name, row in FAMILIES.items()}}
"""The rows that each name of a function or a family can mean."""

_KEYWORDS = {"input": "x", "a_min": "min", "a_max": "max"}


def bind(text: str, tree: Tree[Token], name: str, given: list[Any]) -> tuple[Function, dict[str, Any]]:
    """The row that a call means, and the tree given for each of its parameters."""
    widest = max(CALLS[name], key=lambda row: len(row.parameters))
    usage = f"the call is {name}({widest.usage})"
    bound: dict[str, Any] = {}
    for position, value in enumerate(given):
        if value.data == "keyword":
            key, value = _KEYWORDS.get(value.children[0], value.children[0]), value.children[1]
        elif position < len(widest.parameters):
            key = widest.parameters[position]
        elif _word(value) in ("True", "False"):
            key = "inplace"
        else:
            fail(text, f"too many arguments; {usage}", value)
        if key in bound:
            fail(text, f"'{key}' is given twice", given[position])
        if isinstance(value, Token):
            name = f"{name}:{value[1:-1]}"
            if name not in CALLS or key not in ("approximate", "rounding_mode"):
                fail(text, f"unknown option {value[:40]}; {usage}", given[position])
        elif key != "inplace" and not _is_absent(key, value):
            bound[key] = value
    for row in CALLS[name]:
        if set(row.parameters) == set(bound) | set(row.defaults):
            return row, bound
    fail(text, f"wrong arguments; {usage}", tree)


def _word(tree: Any) -> str:
    """The last name of `None` or `torch.inf`."""
    return str(tree.children[-1]) if tree.data in ("name", "attribute") else ""


def _is_absent(parameter: str, tree: Any) -> bool:
    """Whether an argument says that there is none: None, or an infinite bound."""
    if parameter == "min" and tree.data == "prefixed" and tree.children[0] not in "+~":
        return _word(tree.children[1]) == "inf"
    return _word(tree) == "None" or (parameter, _word(tree)) == ("max", "inf")
