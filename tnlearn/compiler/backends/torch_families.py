"""A family in torch: one function, which gives its members side by side on the last axis.

Given their gradient `g`, it also returns the gradient of the family's argument.
"""

import math
from collections.abc import Sequence
from typing import Any

from numpy.polynomial import Polynomial

from tnlearn.compiler.backends.spell import Code, as_tuple, spell, spell_lowered
from tnlearn.compiler.backends.torch_sums import accumulate
from tnlearn.compiler.description import Description
from tnlearn.compiler.ir import ONE, Node, const, make, replaced, transform, var, walk
from tnlearn.compiler.loops import STEP, Loop, U, hoisted, loop_of
from tnlearn.compiler.lower import gradient, lower
from tnlearn.compiler.reading.parser import substitute
from tnlearn.compiler.reading.printer import show

_Parts = tuple[list[str], list[str]]  # the lines that set `values`, and then those that set `du`


def inputs_of(description: Description) -> str:
    """The parameters of `terms`, and of a family's function."""
    return ", ".join(["x", *(f"a{i}" for i in range(len(description.learned)))])


def family_function(description: Description, k: int) -> list[str]:
    loop, inputs = loop_of(description.terms[k], recurrent=False), inputs_of(description)
    emit = _scattered if loop.pieces else _stepped if loop.state else _broadcast
    forward, backward = emit(loop)
    if description.learned:
        own = [f"{name.name} = a{i}" for name, i in zip(loop.own, description.learned_by(k))]
        lines = [*own, *forward, "return values"]
    else:
        inputs, split = "x, g=None", f"g = g.unflatten(-1, ({loop.size}, x.shape[-1]))"
        lines = [*forward, "if g is None:", "    return values", split, *backward, "return values, du"]
    return [f"def family{k}({inputs}):  # {show(description.terms[k])}", *(f"    {line}" for line in lines)]


def _assigned(form: str, *codes: Code) -> list[str]:
    return [*(line for code in codes for line in code.setup), form.format(*(code.value for code in codes))]


def _broadcast(loop: Loop) -> _Parts:
    """All steps at once, on a new axis."""
    forward = _assigned("u = ({}).unsqueeze(-2)", *spell([loop.argument], "torch"))
    ramps = {node: var(f"m{i}") for i, node in enumerate(_ramps(loop.members))}
    for node, name in ramps.items():
        first, last = (substitute(node, {STEP.name: const(m)}).value for m in (0, loop.steps - 1))
        arguments = f"{first!r}, {last!r}, {loop.steps}, dtype=x.dtype, device=x.device"
        forward.append(f"{name.name} = torch.linspace({arguments}).unsqueeze(1)")
    members, count = replaced(loop.members, ramps), len(loop.members)
    # In one gradient of all members, what they share is differentiated once. It starts from the last summand.
    summands = [make("mul", var(f"g{j}"), member) for j, member in enumerate(members)]
    weighted = make("add", *reversed(summands))
    roots = transform(
        lower([*members, gradient(weighted, ONE, U)], "torch"),
        lambda node, args: accumulate(*args) if node.op == "add" else node.with_args(args),
    )
    *values, du = spell_lowered(roots, "torch", like="u", prefix="v")
    if count == 1:
        forward += _assigned("values = ({}).flatten(-2)", *values)
    else:
        forward += _assigned("values = torch.cat({}, -1).flatten(-2)", as_tuple(values))
    grads = [f"g{j} = g[..., {j}::{count}, :]" for j in range(count)] if count > 1 else ["g0 = g"]
    return forward, grads + _assigned("du = ({}).sum(-2)", du)


def _ramps(roots: Sequence[Node]) -> list[Node]:
    """The largest parts of `roots` that are a*m + b in the number of the step, m. Each takes one operation."""
    found = {STEP}
    for node in walk(roots):
        varying = [arg for arg in node.args if not arg.is_const]
        if node.op in ("add", "mul") and len(varying) == 1 and varying[0] in found:
            found.add(node)
    return list(
        dict.fromkeys(arg for node in walk(roots) if node not in found for arg in node.args if arg in found)
    )


def _stepped(loop: Loop) -> _Parts:
    """A recurrence, one step after another."""
    loop = hoisted(loop)

    def steps(roots: Sequence[Node], each: str, in_numbers: bool) -> list[str]:
        """`in_numbers` leaves a constant start a Python number, which saves the operation that fills a tensor."""
        state = loop.state_of(roots)
        names = as_tuple([Code([], name.name) for name in state]).value
        starts, afters = (spell(nodes, "torch") for nodes in zip(*state.values()))
        for i, (start, _) in enumerate(state.values()):
            if in_numbers and start.is_const:
                starts[i] = Code([], repr(start.value))
        body = _assigned(each, as_tuple(spell(roots, "torch")))
        body.append(f"if m < {loop.steps - 1}:")
        body += [f"    {line}" for line in _assigned(f"{names} = {{}}", as_tuple(afters))]
        return [
            *_assigned(f"{names} = {{}}", as_tuple(starts)),
            f"for m in range({loop.steps}):",
            *(f"    {line}" for line in body),
        ]

    slopes = [slopes[0] for slopes in loop.slopes]
    forward = steps(loop.members, "members += {}", in_numbers=True)
    backward = steps(slopes, "for slope in {}: du.addcmul_(next(grads), slope)", in_numbers=False)
    return (
        ["members = []", *forward, "values = torch.cat(members, -1)"],
        ["du, grads = torch.zeros_like(x), iter(g.unbind(-2))", *backward],
    )


def _scattered(loop: Loop) -> _Parts:
    """Only the pieces that are not zero. Those past either end go to a spare place there, and are dropped.

    The pieces are evaluated together by Horner's rule, on a new axis: a small call's time is its count of operations.
    """
    count, (position, low, high) = len(loop.pieces), loop.position.args
    pieces = [_coefficients(piece) for piece in loop.pieces]
    degree = max(1, *(len(piece) - 1 for piece in pieces))
    table = [piece.get(power, 0.0) for power in range(degree + 1) for piece in pieces]
    forward = [  # hardtanh is clamp, with a gradient of one operation in place of four
        *_assigned(
            f"position = F.hardtanh({{}}, {low.value}, {high.value}).unsqueeze(-2)",
            *spell([position], "torch"),
        ),
        "cell = position.detach().floor()",
        f"places = cell.nan_to_num({count - 1}).long() + torch.arange({2 - count}, 2, device=x.device).unsqueeze(1)",
        f"u, places = position - cell, places.clamp(0, {loop.size + 1})",
        f"table = {table}",
        "# A copy from the host could not be captured in a CUDA graph.",
        "table = x.new_tensor(table) if x.is_cpu else torch.cat([x.new_full((1,), c) for c in table])",
        f"c = table.view(-1, {count}, 1).unbind()  # for each power of u, its coefficient in each piece",
        f"pieces = c[{degree}]",
        f"for power in range({degree - 1}, -1, -1):",
        "    pieces = torch.addcmul(c[power], pieces, u)",
        f"zeros = x.new_zeros(()).expand(*x.shape[:-1], {loop.size + 2}, x.shape[-1])",
        "values = zeros.scatter(-2, places, pieces)[..., 1:-1, :].flatten(-2)",
    ]
    return forward, [
        f"slopes = {degree} * c[{degree}]",
        f"for power in range({degree - 1}, 0, -1):",
        "    slopes = torch.addcmul(power * c[power], slopes, u)",
        "du = (F.pad(g, (0, 0, 1, 1)).gather(-2, places) * slopes).sum(-2)",
    ]


def _coefficients(piece: Node) -> dict[int, float]:
    """The coefficient of each power in a polynomial in `U`."""
    operations: dict[str, Any] = {"add": sum, "mul": math.prod, "neg": lambda args: -args[0]}

    def visit(node: Node, args: list[Polynomial]) -> Polynomial:
        return operations[node.op](args) if args else Polynomial([0, 1] if node is U else [node.value])

    return dict(enumerate(map(float, transform([piece], visit)[0].coef)))
