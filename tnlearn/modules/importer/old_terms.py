"""The function of x that each weight multiplied in tnlearn 0.2, and the sum of our terms that equals it."""

import ast
import math
import re
from collections.abc import Collection, Iterator

from tnlearn.compiler.canonical import canonical, canonical_term
from tnlearn.compiler.ir import Node
from tnlearn.compiler.reading.parser import parse
from tnlearn.compiler.reading.printer import show


def legacy_functions(expression: str) -> list[Node]:
    """In legacy mode the text was cut at each outer sign, and a piece with an x in it had a weight.

    Signs and what came before an `@` were dropped. Other factors stayed, and equal pieces did not merge.
    """
    functions = []
    for piece in _pieces(expression.replace(" ", "")):
        text = piece.split("@", 1)[-1].strip()
        if "x" in text:
            try:
                functions.append(parse(text))
                ast.parse(text, mode="eval")  # only read, to see that it is Python
            except (ValueError, SyntaxError) as error:
                raise ValueError(
                    f"tnlearn 0.2 could not read {text!r} in {expression!r}, and computed x in its place (zero in "
                    "an MLP); to import what it did compute, write x (or 0*x) there"
                ) from error
    return functions


def _pieces(text: str) -> Iterator[str]:
    depth = start = 0
    for mark in re.finditer(r"[-+()]", text):
        depth += {"(": 1, ")": -1}.get(mark[0], 0)
        if mark[0] in "+-" and not depth:
            yield text[start : mark.start()]
            start = mark.end()
    yield text[start:]


def shares(function: Node, terms: Collection[Node]) -> Iterator[tuple[Node, float]]:
    """Terms and factors whose products add up to `function`."""
    function = canonical(function)
    if function.is_const and not function.value:
        return
    term = canonical_term(function)
    factor = _factor(function) / _factor(term)
    if term in terms:
        yield term, factor
    elif term.op == "add":
        yield from ((part, factor * inner) for arg in term.args for part, inner in shares(arg, terms))
    elif term.is_const:
        raise ValueError("tnlearn 0.2 had a weight for a constant, which is no term here")
    else:
        raise ValueError(f"the file has weights for the term {show(term)}, which the layer lacks")


def _factor(node: Node) -> float:
    """The outer numeric factor of a canonical node."""
    if node.op == "div":
        return _factor(node.args[0]) / _factor(node.args[1])
    if node.op in ("mul", "neg"):
        return math.prod(map(_factor, node.args), start=-1.0 if node.op == "neg" else 1.0)
    return node.value if node.is_const else 1.0
