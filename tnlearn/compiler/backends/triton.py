"""The Triton emitter: a module of kernels, from the templates and the IR."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import jinja2

from tnlearn.compiler.backends.spell import Code, spell
from tnlearn.compiler.cells import CELLS
from tnlearn.compiler.files import KERNELS
from tnlearn.compiler.ir import Node, X, var
from tnlearn.compiler.lower import at_zero, gradient, missing_in_triton
from tnlearn.compiler.reading.printer import show

GROUP = 4
"""The most terms that share a loop. More would overflow the registers, or the loop's shared memory."""

FAMILIES = ("linear", "expand", "conv", "recurrent")
"""The templates that make up a neuron's Triton module, in order."""

_BREAK = "\0"  # between statements in one hole; `render` indents each like the first


class Term(NamedTuple):
    """What a template knows about one term. Its gradient reads the variable `g<index>`."""

    k: int
    text: str
    value: Code
    gradient: Code
    at_zero: float | None  # f(0), or None where that may not be finite

    def zero_outside(self, inside: str) -> str:
        """The value, as 0 past an edge. There x loads as 0, but cos(0) is 1."""
        return self.value.value if self.at_zero == 0 else f"tl.where({inside}, {self.value.value}, 0.0)"

    def finite_outside(self, inside: str) -> str:
        """The value, for where it meets a zero factor past an edge. That is not enough: log(0) * 0 is NaN."""
        return self.value.value if self.at_zero is not None else self.zero_outside(inside)


class Terms:
    """The `basis` of a template."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes, self.size = nodes, len(nodes)
        self.all = range(self.size)
        self.groups = [self.all[start : start + GROUP] for start in self.all[::GROUP]]
        self._at_zero = [at_zero(node) for node in nodes]
        self._code: dict[tuple[Any, ...], list[Term]] = {}

    def code(
        self, ks: Iterable[int], values: bool = True, gradients: bool = False, prefix: str = "t"
    ) -> list[Term]:
        """Triton code on the variable `x` for the terms `ks`, to be run in order: each value, then its gradient.

        Later code reuses the temporaries of earlier code. `prefix` starts their names.
        """
        key = (ks := tuple(ks), values, gradients, prefix)
        if key not in self._code:
            roots = []
            for k in ks:
                roots.append(self.nodes[k] if values else X)
                roots.append(gradient(self.nodes[k], var(f"g{k}")) if gradients else X)
            codes = spell(roots, "triton", prefix=prefix)
            self._code[key] = [
                Term(k, show(self.nodes[k]), value, slope, self._at_zero[k])
                for k, value, slope in zip(ks, codes[::2], codes[1::2])
            ]
        return self._code[key]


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
    environment.filters["setup"] = lambda code: _BREAK + _BREAK.join(code.setup)
    environment.globals["cells"] = CELLS
    return environment


def render(families: Iterable[str], title: str, **context: Any) -> str:
    """A self-contained Triton module: the named templates, and the helpers that they share."""
    parts = [
        _environment().get_template(f"{name}.py.jinja").render(context) for name in (*families, "common")
    ]
    header = f"{docstring(title)}\n\nimport triton\nimport triton.language as tl\n"
    header += "from triton.language.extra import libdevice\n"

    def indent(hole: re.Match[str]) -> str:
        return "".join(f"{hole[1]}{line}\n" for line in hole[2].split(_BREAK) if line)

    return re.sub(rf"(?m)^( *){_BREAK}(.*)\n", indent, "\n\n".join([header, *filter(None, parts)]))


def triton_source(nodes: Sequence[Node]) -> str:
    """The Triton kernels of every layer, for the basis `nodes`."""
    if missing := missing_in_triton(nodes):
        return docstring(f"No kernels: Triton has no {', '.join(missing)}. See .torch_source.") + "\n"
    return render(FAMILIES, f"Triton kernels for the basis {listed(nodes)}.", basis=Terms(nodes))


def listed(nodes: Sequence[Node]) -> str:
    return f"({', '.join(map(show, nodes))})"


def docstring(text: str) -> str:
    return textwrap.fill(f'"""{text}"""', 110, break_long_words=False, break_on_hyphens=False)
