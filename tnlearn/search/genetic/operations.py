"""From the dicts of `VecSymRegressor(operations=...)` to the operations of its programs."""

import string
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from tnlearn.compiler.backends.bytecode import OPERANDS, Operation
from tnlearn.compiler.ir import walk
from tnlearn.compiler.reading.parser import parse, substitute
from tnlearn.errors import ExpressionError
from tnlearn.search.engine.guards import protect

ARITHMETIC = (
    {"arg_count": 2, "format_str": "({} + {})"},
    {"arg_count": 2, "format_str": "({} - {})"},
    {"arg_count": 2, "format_str": "({} * {})"},
    {"arg_count": 1, "format_str": "-({})"},
)
_EXAMPLE = "{'arg_count': 1, 'format_str': 'sin({})'}"


def read_operations(entries: Iterable[Mapping[str, Any]] | None) -> tuple[Operation, ...]:
    """The meaning of each entry is its `format_str`, read by the grammar. Its `func` is never called."""
    if isinstance(entries, Mapping | str) or not isinstance(entries, Iterable | None):
        raise ValueError(f"operations must be a sequence of dicts, such as [{_EXAMPLE}]")
    listed = ARITHMETIC if entries is None else entries
    operations = tuple(dict.fromkeys(_read(entry, f"operations[{i}]") for i, entry in enumerate(listed)))
    if not operations:
        raise ValueError("operations is empty; None gives the four default operations")
    return operations


def _read(entry: Any, name: str) -> Operation:
    if not isinstance(entry, Mapping) or not isinstance(entry.get("format_str"), str):
        raise ValueError(f"{name} must be a dict with a format_str, such as {_EXAMPLE}")
    count, form = entry.get("arg_count"), entry["format_str"]
    if not isinstance(count, Integral) or not 1 <= int(count) <= len(OPERANDS):
        raise ValueError(f"{name} needs an arg_count from 1 to {len(OPERANDS)}, not {count!r}")
    holes = [f"params[{i}]" for i in range(count)]
    mismatch = ValueError(f"{name} has arg_count {count}, so {form!r} must use exactly that many {{}} holes")
    try:
        fields = [rest for _, *rest in string.Formatter().parse(form) if rest[0] is not None]
        if any(spec or conversion or not (field or "0").isdigit() for field, spec, conversion in fields):
            raise mismatch
        text = form.format(*holes)
    except (IndexError, ValueError):
        raise mismatch from None
    try:
        node = parse(text, params=len(holes))
    except ExpressionError as error:
        raise ExpressionError(f"{name}: {error.cause}", error.text, error.span) from None
    nodes = walk([node])
    if any(part.op == "project" for part in nodes):
        raise ValueError(f"{name} is a projection, but an operation must be elementwise")
    if not {part.name for part in nodes} >= set(holes):
        raise mismatch
    return Operation(protect(substitute(node, dict(zip(holes, OPERANDS)))), len(holes))
