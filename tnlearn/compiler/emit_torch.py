"""The torch emitter: a module of plain torch functions, printed from the IR."""

from collections.abc import Iterable, Sequence
from functools import reduce

from tnlearn.compiler.emit import docstring, listed
from tnlearn.compiler.ir import ONE, ZERO, Node, const, make, var
from tnlearn.compiler.lower import gradient, lower
from tnlearn.compiler.printer import show
from tnlearn.compiler.products import UNWEIGHTED, Layout
from tnlearn.compiler.spell import Code, spell, spell_lowered


def torch_source(nodes: Sequence[Node]) -> str:
    """A module with `terms(x)`, the tuple of each f_k(x), `backward(x, *g)`, the gradient of x, and `both`.

    `both(x, *g)` returns the gradient and then the terms, and computes what they share once.
    """
    grads = [var(f"g{k}") for k in range(len(nodes))]
    values = spell(nodes, "torch")
    total = _sum(gradient(node, g, one_pass=True) for node, g in zip(nodes, grads))
    lines = [
        docstring(f"Pure torch for the basis {listed(nodes)}."),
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
    total = _sum(layout.formula.args if layout.formula.op == "add" else [layout.formula])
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


def _sum(parts: Iterable[Node]) -> Node:
    """The sum of `parts`, lowered."""
    return reduce(_accumulate, lower(parts, "torch"), ZERO)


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
