"""Fills the Jinja templates in kernels/, and keeps only the helpers that the result calls."""

import re
import textwrap
from collections.abc import Sequence
from functools import cache
from typing import Any

import jinja2

from tnlearn.compiler.backends.spell import Code
from tnlearn.compiler.cells import CELLS
from tnlearn.compiler.files import KERNELS
from tnlearn.compiler.ir import Node
from tnlearn.compiler.reading.printer import show

_BREAK = "\0"  # between statements in one hole; `fill` indents each like the first


def _setup(code: Code | list[str]) -> str:
    return _BREAK + _BREAK.join(code.setup if isinstance(code, Code) else code)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(KERNELS),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.filters["setup"] = _setup
    environment.globals["cells"] = CELLS
    return environment


def fill(name: str, **context: Any) -> str:
    """The template `name`. There `{{ code | setup }}`, alone on a line, is the statements of a `Code` or a list."""

    def indent(hole: re.Match[str]) -> str:
        return "".join(f"{hole[1]}{line}\n" for line in hole[2].split(_BREAK) if line)

    text = _environment().get_template(f"{name}.py.jinja").render(context)
    return re.sub(rf"(?m)^( *){_BREAK}(.*)\n", indent, text)


def called_by(code: str, helpers: str) -> str:
    """The functions of `helpers` that `code` calls, or that those call; and any comment between them."""
    parts = helpers.strip().split("\n\n\n")
    names = {found[1]: part for part in parts if (found := re.search(r"(?m)^def (\w+)", part))}
    unused, pending = dict(names), [code]
    while pending:
        pending += [
            unused.pop(name) for name in set(re.findall(r"(?<![\w.])(\w+)\(", pending.pop())) & set(unused)
        ]
    return "\n\n\n".join(part for part in parts if part not in unused.values()) + "\n"


def listed(nodes: Sequence[Node]) -> str:
    return f"({', '.join(map(show, nodes))})"


def docstring(text: str) -> str:
    return textwrap.fill(f'"""{text}"""', 110, break_long_words=False, break_on_hyphens=False)
