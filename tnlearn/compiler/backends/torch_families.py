"""A family in torch: one function, which gives its members side by side on the last axis.

Given their gradient `g`, it also returns the gradient of the family's argument.
"""

import math
from collections.abc import Sequence
from typing import Any

from numpy.polynomial import Polynomial

from tnlearn.compiler.backends.spell import Code, as_tuple, spell
from tnlearn.compiler.description import Description
from tnlearn.compiler.ir import Node, const, replaced, transform, var, walk
from tnlearn.compiler.loops import STEP, Loop, U, hoisted, loop_of
from tnlearn.compiler.reading.parser import substitute
from tnlearn.compiler.reading.printer import show

_Parts = tuple[list[str], list[str]]  # the lines that set `values`, and then those that set `du`


def family_function(description: Description, k: int) -> list[str]:
    loop = loop_of(description.terms[k], recurrent=False)
    forward, backward = (_scattered if loop.pieces else _stepped if loop.state else _broadcast)(loop)
    if description.learned:
        inputs = "".join(f", a{i}" for i in range(len(description.learned)))
        own = [f"{name.name} = a{i}" for name, i in zip(loop.own, description.learned_by(k))]
        lines = [*own, *forward, "return values"]
    else:
        inputs, split = ", g=None", f"g = g.unflatten(-1, ({loop.size}, x.shape[-1]))"
        lines = [*forward, "if g is None:", "    return values", split, *backward, "return values, du"]
    return [f"def family{k}(x{inputs}):  # {show(description.terms[k])}", *(f"    {line}" for line in lines)]


def _assigned(form: str, *codes: Code) -> list[str]:
    return [*(line for code in codes for line in code.setup), form.format(*(code.value for code in codes))]


def _broadcast(loop: Loop) -> _Parts:
    """All steps at once, on a new axis."""
    count = len(loop.members)
    forward = _assigned("u = ({}).unsqueeze(-2)", *spell([loop.argument], "torch"))
    roots = [*loop.members, *(slopes[0] for slopes in loop.slopes)]
    ramps = {node: var(f"m{i}") for i, node in enumerate(_ramps(roots))}
    for node, name in ramps.items():
        first, last = (substitute(node, {STEP.name: const(m)}).value for m in (0, loop.steps - 1))
        arguments = f"{first!r}, {last!r}, {loop.steps}, dtype=x.dtype, device=x.device"
        forward.append(f"{name.name} = torch.linspace({arguments}).unsqueeze(1)")
    roots = replaced(roots, ramps)
    codes = spell(roots, "torch", like="u", prefix="v")
    if count == 1:
        return (
            forward + _assigned("values = ({}).flatten(-2)", codes[0]),
            _assigned("du = (g * ({})).sum(-2)", codes[1]),
        )
    products = " + ".join(f"g[..., {j}::{count}, :] * ({{}})" for j in range(count))
    return (
        forward + _assigned("values = torch.cat({}, -1).flatten(-2)", as_tuple(codes[:count])),
        _assigned(f"du = ({products}).sum(-2)", *codes[count:]),
    )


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

    def steps(roots: Sequence[Node], each: str) -> list[str]:
        state = loop.state_of(roots)
        names = as_tuple([Code([], name.name) for name in state]).value
        starts, afters = (as_tuple(spell(nodes, "torch")) for nodes in zip(*state.values()))
        body = _assigned(each, as_tuple(spell(roots, "torch")))
        body += [
            f"if m < {loop.steps - 1}:",
            *(f"    {line}" for line in _assigned(f"{names} = {{}}", afters)),
        ]
        return [
            *_assigned(f"{names} = {{}}", starts),
            f"for m in range({loop.steps}):",
            *(f"    {line}" for line in body),
        ]

    slopes = [slopes[0] for slopes in loop.slopes]
    return (
        ["members = []", *steps(loop.members, "members += {}"), "values = torch.cat(members, -1)"],
        [
            "du, grads = torch.zeros_like(x), iter(g.unbind(-2))",
            *steps(slopes, "for slope in {}: du.addcmul_(next(grads), slope)"),
        ],
    )


def _scattered(loop: Loop) -> _Parts:
    """Only the pieces that are not zero. Those past either end go to a spare place there, and are dropped.

    The pieces are evaluated together by Horner's rule, on a new axis: a small call's time is its count of operations.
    """
    assert loop.first is not None
    count, clamp = len(loop.pieces), [node for node in walk([loop.first]) if node.op == "clamp"][-1]
    position, low, high = clamp.args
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
