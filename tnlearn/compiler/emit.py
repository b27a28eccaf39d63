"""The two emitters: a Triton module from the templates, and a torch module. Both are printed from the IR."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import jinja2

from tnlearn.compiler.files import KERNELS
from tnlearn.compiler.ir import ONE, ZERO, Node, X, const, make, var
from tnlearn.compiler.lower import at_zero, gradient, lower, missing_in_triton
from tnlearn.compiler.printer import show
from tnlearn.compiler.products import UNWEIGHTED, Layout
from tnlearn.compiler.spell import Code, spell, spell_lowered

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
    return environment


def render(families: Iterable[str], title: str, **context: Any) -> str:
    """A self-contained Triton module: the named templates, and the helpers that they share."""
    parts = [
        _environment().get_template(f"{name}.py.jinja").render(context) for name in (*families, "common")
    ]
    header = f"{_docstring(title)}\n\nimport triton\nimport triton.language as tl\n"
    header += "from triton.language.extra import libdevice\n"

    def indent(hole: re.Match[str]) -> str:
        return "".join(f"{hole[1]}{line}\n" for line in hole[2].split(_BREAK) if line)

    return re.sub(rf"(?m)^( *){_BREAK}(.*)\n", indent, "\n\n".join([header, *filter(None, parts)]))


def triton_source(nodes: Sequence[Node]) -> str:
    """The Triton kernels of every layer, for the basis `nodes`."""
    if missing := missing_in_triton(nodes):
        return _docstring(f"No kernels: Triton has no {', '.join(missing)}. See .torch_source.") + "\n"
    return render(FAMILIES, f"Triton kernels for the basis {_listed(nodes)}.", basis=Terms(nodes))


def torch_source(nodes: Sequence[Node]) -> str:
    """A module with `terms(x)`, the tuple of each f_k(x), `backward(x, *g)`, the gradient of x, and `both`.

    `both(x, *g)` returns the gradient and then the terms, and computes what they share once.
    """
    grads = [var(f"g{k}") for k in range(len(nodes))]
    values = spell(nodes, "torch")
    total = ZERO
    for part in lower([gradient(node, g, one_pass=True) for node, g in zip(nodes, grads)], "torch"):
        total = _accumulate(total, part)
    lines = [
        _docstring(f"Pure torch for the basis {_listed(nodes)}."),
        "",
        "import torch",
        "import torch.nn.functional as F",
        "",
        "",
        "def terms(x):",
        *(f"    {line}" for code in values for line in code.setup),
        "    return (",
        *(f"        {code.value},  # {show(node)}" for code, node in zip(values, nodes)),
        "    )",
        "",
        "",
        f"def backward(x, {', '.join(g.name for g in grads)}):",
        *function_body(spell_lowered([total], "torch")[0]),
        "",
        "",
        f"def both(x, {', '.join(g.name for g in grads)}):",
        *function_body(_tuple(spell_lowered([total, *lower(nodes, "torch")], "torch"))),
    ]
    return "\n".join(lines) + "\n"


def products_source(layout: Layout) -> str:
    """`combine`, which makes a neuron's output from its projections, and `combine_backward`, its gradient."""
    assert layout.formula is not None
    total = ZERO
    for part in lower(layout.formula.args if layout.formula.op == "add" else [layout.formula], "torch"):
        total = _accumulate(total, part)
    lines = [f"def combine({', '.join(f'p{i}' for i in range(len(layout.projections)))}):"]
    for i, uses in enumerate(layout.projections):
        parts = (
            f"sum({show(f)})" if block == UNWEIGHTED else f"<block {block}, {show(f)}>" for f, block in uses
        )
        lines.append(f"    # p{i} = {' + '.join(parts)}")
    lines += [*function_body(spell_lowered([total], "torch")[0]), "", ""]
    slopes = spell(layout.slopes, "torch", like="g")
    lines.append(f"def combine_backward({', '.join(['g', *(f'p{i}' for i in layout.kept)])}):")
    lines += function_body(_tuple(slopes))
    return "\n".join(lines) + "\n"


def _tuple(codes: Sequence[Code]) -> Code:
    return Code(
        [line for code in codes for line in code.setup], f"[{', '.join(code.value for code in codes)}]"
    )


def function_body(code: Code) -> list[str]:
    return [f"    {line}" for line in (*code.setup, f"return {code.value}")]


def _accumulate(total: Node, part: Node) -> Node:
    """total + part. Where part is g * (c * slope), that is one pass over memory in place of three."""
    if ZERO in (total, part):
        return part if total is ZERO else total
    if part.op != "mul" or any(arg.is_const for arg in part.args):
        return make("add", total, part)
    g, slope = part.args
    scale, slope = (const(-1), slope.args[0]) if slope.op == "neg" else (ONE, slope)
    if slope.op == "mul" and slope.args[0].is_const:
        scale, slope = const(scale.value * slope.args[0].value), slope.args[1]
    return make("addcmul", total, g, slope, scale)


def _listed(nodes: Sequence[Node]) -> str:
    return f"({', '.join(map(show, nodes))})"


def _docstring(text: str) -> str:
    return textwrap.fill(f'"""{text}"""', 110, break_long_words=False, break_on_hyphens=False)
