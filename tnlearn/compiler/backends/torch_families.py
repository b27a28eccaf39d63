"""A family in torch: one function, which gives its members side by side on the last axis.

Given their gradient `g`, it also returns the gradient of the family's argument.
"""

from collections.abc import Sequence

from tnlearn.compiler.backends.spell import Code, as_tuple, spell
from tnlearn.compiler.description import Description
from tnlearn.compiler.ir import ONE, Node
from tnlearn.compiler.loops import Loop, U, hoisted, loop_of
from tnlearn.compiler.lower import gradient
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
    codes = spell([*loop.members, *(slopes[0] for slopes in loop.slopes)], "torch", like="u", prefix="v")
    forward = _assigned("u = ({}).unsqueeze(-2)", *spell([loop.argument], "torch"))
    forward += [f"m = torch.arange({loop.steps}, dtype=x.dtype, device=x.device).unsqueeze(1)"] * (
        not loop.own
    )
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
    """Only the pieces that are not zero. Those past either end go to a spare place there, and are dropped."""
    assert loop.first is not None
    count = len(loop.pieces)
    codes = spell(
        [*loop.pieces, *(gradient(piece, ONE, U) for piece in loop.pieces)], "torch", like="u", prefix="v"
    )
    forward = [
        *_assigned("u, first = {}, {}", *spell([loop.argument, loop.first], "torch")),
        f"places = first.long().unsqueeze(-2) + torch.arange(1, {count + 1}, device=x.device).unsqueeze(1)",
        f"places = places.clamp(0, {loop.size + 1})",
        *_assigned("pieces = torch.stack({}, -2)", as_tuple(codes[:count])),
        f"zeros = x.new_zeros(()).expand(*x.shape[:-1], {loop.size + 2}, x.shape[-1])",
        "values = zeros.scatter(-2, places, pieces)[..., 1:-1, :].flatten(-2)",
    ]
    gathered = "F.pad(g, (0, 0, 1, 1)).gather(-2, places)"
    return forward, _assigned(f"du = ({gathered} * torch.stack({{}}, -2)).sum(-2)", as_tuple(codes[count:]))
