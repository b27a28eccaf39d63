"""The torch emitter: a module of plain torch functions, printed from a description."""

from collections.abc import Sequence

from tnlearn.compiler.backends.spell import Code, as_tuple, spell, spell_lowered
from tnlearn.compiler.backends.templates import docstring, listed
from tnlearn.compiler.backends.torch_families import family_function, inputs_of
from tnlearn.compiler.backends.torch_sums import lowered_sum
from tnlearn.compiler.description import UNWEIGHTED, Description
from tnlearn.compiler.ir import Node, var
from tnlearn.compiler.loops import is_family, loop_of
from tnlearn.compiler.lower import gradient, lower
from tnlearn.compiler.reading.printer import show


def source(description: Description) -> str:
    """A module with these functions. A family's value and gradient have its members side by side on the last axis.

    `terms(x, *learned)` is the tuple of each f_k(x).
    `backward(x, *g)` is the gradient of x, and `both(x, *g)` is that and then the terms. With learned
    parameters there are neither, and autograd differentiates `terms`.
    `combine(*projections)` is the output of a neuron with products, and `combine_backward` its gradient.
    """
    terms = description.terms
    header = [
        docstring(f"Pure torch for the basis {listed(terms)}."),
        "",
        "import torch",
        "import torch.nn.functional as F",
    ]
    functions = [header, _terms(description)]
    if not description.learned:
        functions += _gradients(terms)
    if not description.is_sum:
        functions += _combination(description)
    functions += [family_function(description, k) for k, term in enumerate(terms) if is_family(term)]
    return "\n\n\n".join("\n".join(lines) for lines in functions) + "\n"


def loss_source(formula: Node) -> str:
    """A module with `value`, the loss of each output x, and `both`, which also gives g times its slope."""
    value, slope = formula, gradient(formula, var("g"))
    lines = ["import torch", "import torch.nn.functional as F", "", "", "def value(x, y, level, n):"]
    lines += [*function_body(spell([value], "torch")[0]), "", "", "def both(x, y, level, n, g):"]
    return "\n".join([*lines, *function_body(as_tuple(spell([value, slope], "torch")))]) + "\n"


def function_body(code: Code) -> list[str]:
    return [f"    {line}" for line in (*code.setup, f"return {code.value}")]


def _terms(description: Description) -> list[str]:
    inputs, terms = inputs_of(description), description.terms
    values = spell([var(f"family{k}({inputs})") if is_family(t) else t for k, t in enumerate(terms)], "torch")
    return [
        f"def terms({inputs}):",
        *(f"    {line}" for code in values for line in code.setup),
        "    return (",
        *(f"        {code.value},  # {show(term)}" for code, term in zip(values, terms)),
        "    )",
    ]


def _gradients(terms: Sequence[Node]) -> list[list[str]]:
    grads = [var(f"g{k}") for k in range(len(terms))]
    inputs = ", ".join(["x", *(g.name for g in grads)])
    # A family's own function takes its gradient as far as its argument.
    families = [f"    f{k}, g{k} = family{k}(x, g{k})" for k, term in enumerate(terms) if is_family(term)]
    functions = [loop_of(term).argument if is_family(term) else term for term in terms]
    total = lowered_sum(gradient(function, g, one_pass=True) for function, g in zip(functions, grads))
    values = lower([var(f"f{k}") if is_family(term) else term for k, term in enumerate(terms)], "torch")
    return [
        [f"def backward({inputs}):", *families, *function_body(spell_lowered([total], "torch")[0])],
        [
            f"def both({inputs}):",
            *families,
            *function_body(as_tuple(spell_lowered([total, *values], "torch"))),
        ],
    ]


def _combination(description: Description) -> list[list[str]]:
    formula, count = description.formula, len(description.slopes)
    combine = [f"def combine({', '.join(f'p{i}' for i in range(count))}):"]
    for i in range(count):
        uses = [(show(description.terms[k]), block) for p, k, block in description.uses if p == i]
        parts = (
            f"sum({text})" if block == UNWEIGHTED else f"<block {block}, {text}>" for text, block in uses
        )
        combine.append(f"    # p{i} = {' + '.join(parts)}")
    total = lowered_sum(formula.args if formula.op == "add" else [formula])
    return [
        combine + function_body(spell_lowered([total], "torch")[0]),
        [
            f"def combine_backward({', '.join(['g', *(f'p{i}' for i in description.kept)])}):",
            *function_body(as_tuple(spell(description.slopes, "torch", like="g"))),
        ],
    ]
