"""The torch emitter: a module of plain torch functions, printed from the IR."""

from collections.abc import Iterable, Sequence
from functools import reduce

from tnlearn.compiler.backends.spell import Code, spell, spell_lowered
from tnlearn.compiler.backends.triton import docstring, listed
from tnlearn.compiler.ir import ZERO, Node, const, make, var
from tnlearn.compiler.lower import gradient, lower
from tnlearn.compiler.products import UNWEIGHTED, Layout
from tnlearn.compiler.reading.printer import show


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
    """total + part. Where part is a multiple of a product, that is one pass over memory in place of up to four."""
    if ZERO in (total, part):
        return part if total is ZERO else total
    scale, product = _multiple(part)
    if product.op == "mul":
        (left_scale, left), (right_scale, right) = map(_multiple, product.args)
        scale *= left_scale * right_scale
        if 1e-4 < abs(scale) < 1e4:  # regrouped, a more extreme one could overflow or vanish
            return make("addcmul", total, left, right, const(scale))
    return make("add", total, part)


def _multiple(node: Node) -> tuple[float, Node]:
    """`node` as a number times the rest."""
    scale = 1.0
    while node.op == "neg" or (node.op == "mul" and any(arg.is_const for arg in node.args)):
        *number, node = sorted(node.args, key=lambda arg: not arg.is_const)
        scale *= number[0].value if number else -1
    return scale, node
