"""The torch route of the linear layer: row blocks small enough that the terms never leave the cache."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tnlearn.ops.op import Grads, cast, widen
from tnlearn.ops.pages import prepared
from tnlearn.runtime.basis import Basis

_CPU_BLOCK = 1 << 22  # bytes of terms
_OTHER_BLOCK = 1 << 28  # off the CPU, blocks only bound the memory
_NARROW = 16  # below this width, a product for each term costs more than joining the terms


def _block_rows(x: Tensor, weight: Tensor) -> int:
    row = max(*weight.shape, 1) * max(x.itemsize, 4)
    # Each block reads the whole weight, so a wide layer needs enough rows to pay for that.
    return max(2048, (_CPU_BLOCK if x.is_cpu else _OTHER_BLOCK) // row)


def _blocks(weight: Tensor, x: Tensor, *others: Tensor) -> Iterable[Sequence[Tensor]]:
    count = -(-x.shape[0] // _block_rows(x, weight))
    return zip(*(tensor.tensor_split(count) for tensor in (x, *others))) if count > 1 else [(x, *others)]


def _operands(terms: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    """What each of `weights` is multiplied by: a term, or all of them side by side."""
    operands = terms if len(terms) == len(weights) else [torch.cat(tuple(terms), 1)]
    return [cast(operand, weights[0].dtype) for operand in operands]


def forward(basis: Basis, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> None:
    """Fill `y`, (rows, out), from `x`, (rows, in)."""
    joins = x.shape[1] < _NARROW or weight.itemsize == 2  # a sum of products would round to 16 bits each time
    weights = weight.t().tensor_split(1 if joins else basis.size)
    for x_block, y_block in _blocks(weight, x, prepared(y)):
        first, *rest = _operands(basis.torch.terms(widen(x_block)), weights)
        if bias is None:
            torch.mm(first, weights[0], out=y_block)
        else:
            torch.addmm(bias, first, weights[0], out=y_block)
        for term, w in zip(rest, weights[1:]):
            y_block.addmm_(term, w)


def backward(basis: Basis, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor) -> Grads:
    """The gradients of `x`, (rows, in), of the weight and of the bias."""
    # In other types than float32, a product for each term is slow at any width.
    parts = 1 if x.shape[1] < _NARROW or weight.dtype != torch.float32 else basis.size
    weights, wide = weight.tensor_split(parts, 1), torch.promote_types(weight.dtype, torch.float32)
    dx = prepared(x.new_empty(x.shape)) if needs[0] else None
    dw = weight.new_zeros(weight.shape, dtype=wide) if needs[1] else None
    db = weight.new_zeros(weight.shape[0], dtype=wide) if needs[2] else None
    dw_parts = () if dw is None else dw.tensor_split(parts, 1)
    for x_block, dy_block, dx_block in _blocks(weight, x, dy, x if dx is None else dx):
        x_block, dy_block = widen(x_block), dy_block.contiguous()
        if dx is not None:
            grads: Sequence[Tensor] = [widen(dy_block.mm(w)) for w in weights]
            grads = grads if parts == basis.size else grads[0].tensor_split(basis.size, 1)
            if dw is None:
                slope = basis.torch.backward(x_block, *grads)
            else:
                slope, *terms = basis.torch.both(x_block, *grads)
            dx_block.copy_(slope)
        elif dw is not None:
            terms = basis.torch.terms(x_block)
        if dw is not None:
            _add_products(dw_parts, dy_block.t(), _operands(terms, weights))
        if db is not None:
            db += dy_block.sum(0, dtype=wide)
    return dx, *(None if total is None else cast(total, weight.dtype) for total in (dw, db))


def _add_products(totals: Sequence[Tensor], left: Tensor, terms: Sequence[Tensor]) -> None:
    for total, term in zip(totals, terms):
        if total.dtype == term.dtype:
            total.addmm_(left, term)
        else:
            total += left @ term
