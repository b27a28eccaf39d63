"""Sums for the torch emitter, with `addcmul` where that saves passes over memory."""

from collections.abc import Iterable
from functools import reduce

from tnlearn.compiler.ir import ZERO, Node, const, make
from tnlearn.compiler.lower import lower


def lowered_sum(parts: Iterable[Node]) -> Node:
    return reduce(accumulate, lower(parts, "torch"), ZERO)


def accumulate(total: Node, part: Node) -> Node:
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
