"""From lowered IR to straight-line Python, with each shared subexpression named once."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tnlearn.compiler.backends import BACKENDS
from tnlearn.compiler.functions import FUNCTIONS, ONE_PASS_GRADIENTS, is_mask
from tnlearn.compiler.ir import Node, walk
from tnlearn.compiler.lower import lower

_LONGEST = 60  # characters; a longer subexpression gets a line of its own
_ARITHMETIC = {"add": 1, "sub": 1, "mul": 2, "div": 2, "neg": 3}  # how tightly each binds
_CONDITION, _ATOM = 0, 4
_EXTRA = {  # operations that are no rows of the table: lowering and the torch emitters make them
    "sub": "{0} - {1}",
    "addcmul": "torch.addcmul({0}, {1}, {2}, value={3})",
    "multiply_add": "torch.addcmul({0}, {1}, {2})",
    "tanh_": "{0}.tanh_()",
    "lerp": "torch.lerp({0}, {1}, {2})",
}


class Code(NamedTuple):
    """The statements to run first, then the expression that has the value."""

    setup: list[str]
    value: str


def as_tuple(codes: Sequence[Code]) -> Code:
    """One code for the values of several."""
    values = f"{codes[0].value}," if len(codes) == 1 else ", ".join(code.value for code in codes)
    return Code([line for code in codes for line in code.setup], f"({values})")


def spell(roots: Sequence[Node], backend: str, like: str = "x", prefix: str = "t") -> list[Code]:
    """Code for each root, to be run in order. `like` is a variable with the shape and type of the results."""
    return spell_lowered(lower(roots, backend), backend, like, prefix)


def spell_lowered(roots: Sequence[Node], backend: str, like: str = "x", prefix: str = "t") -> list[Code]:
    uses = Counter([*roots, *(arg for node in walk(roots) for arg in node.args)])
    texts: dict[Node, tuple[str, int]] = {}
    degrees: dict[Node, int] = {}  # of the powers of x, which are named x2, x3, ...
    names: set[str] = set()
    codes = []
    for root in roots:
        setup = []
        for node in walk([root], skip=texts):
            texts[node] = _text(node, texts, backend, like)
            if node.op == "var" and node.name == like:
                degrees[node] = 1
            elif node.op == "mul" and all(arg in degrees for arg in node.args):
                degrees[node] = sum(degrees[arg] for arg in node.args)
            if node.args and (uses[node] > 1 or (len(texts[node][0]) > _LONGEST and node is not root)):
                name = f"{like}{degrees.get(node)}"
                if node not in degrees or name in names or prefix != "t":
                    name = f"{prefix}{len(names)}"
                names.add(name)
                setup.append(f"{name} = {texts[node][0]}")
                texts[node] = name, _ATOM
        value = texts[root][0]
        codes.append(
            Code(setup, BACKENDS[backend].filled.format(value, like=like) if root.is_const else value)
        )
    return codes


def _text(node: Node, texts: dict[Node, tuple[str, int]], backend: str, like: str) -> tuple[str, int]:
    if node.op == "var":
        return node.name, _ATOM
    if node.is_const:
        literal = repr(node.value) if math.isfinite(node.value) else f"float('{node.value}')"
        return literal, _ARITHMETIC["neg"] if node.value < 0 else _ATOM
    if node.op == "backward":
        form = ONE_PASS_GRADIENTS[node.name][0]
    elif node.op == "number":
        form = BACKENDS[backend].number
    else:
        form = _EXTRA.get(node.op) or getattr(FUNCTIONS[node.op], backend)
    mask = is_mask(node)
    binding = _CONDITION if mask else _ARITHMETIC.get(node.op, _ATOM)
    parts = []
    for position, arg in enumerate(node.args):
        text, inner = texts[arg]
        if node.op == "polygamma" and position == 0:
            text = str(int(arg.value))
        elif arg.is_const and not _takes_literal(node, position, backend):
            text, inner = BACKENDS[backend].constant.format(text, like=like), _ATOM
        if node.op == "number" or mask:
            bracket = inner == _CONDITION
        elif position > 0 or node.op == "neg":  # floating-point operations do not associate
            bracket = inner <= binding < _ATOM
        else:
            bracket = inner < binding < _ATOM
        parts.append(f"({text})" if bracket else text)
    return form.format(*parts, like=like), binding


def _takes_literal(node: Node, position: int, backend: str) -> bool:
    """Whether a bare number keeps its precision here. Most of torch's functions also want a tensor."""
    if node.op in _ARITHMETIC or (node.op == "addcmul" and position == 3):
        return True
    operands = node.args[1:] if node.op == "where" else node.args
    if node.op not in FUNCTIONS or all(arg.is_const for arg in operands):
        return False
    row = FUNCTIONS[node.op]
    if BACKENDS[backend].rounds_literals:  # even in a float64 kernel
        value = node.args[position].value
        return (row.boolean or node.op == "where") and abs(value) < 4096 and (value * 4096).is_integer()
    return row.boolean or node.op in ("where", "pow") or row.settings[position]
