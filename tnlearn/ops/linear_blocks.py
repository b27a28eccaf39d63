"""The torch route of the linear layer: row blocks small enough that the terms never leave the cache."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tnlearn.ops.op import Grads, cast, widen
from tnlearn.runtime.basis import Basis

_CPU_BLOCK = 1 << 20  # expanded elements
_OTHER_BLOCK = 1 << 26  # off the CPU, blocks only bound the memory
_NARROW = 16  # below this width, a product for each term costs more than joining the terms


def _block_rows(x: Tensor, weight: Tensor) -> int:
    # Each block reads the whole weight, so a wide layer needs enough rows to pay for that.
    return max(2048, (_CPU_BLOCK if x.is_cpu else _OTHER_BLOCK) // max(*weight.shape, 1))


def _blocks(rows: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return iter([tensors]) if len(tensors[0]) <= rows else zip(*(tensor.split(rows) for tensor in tensors))


def _joins(x: Tensor, weight: Tensor) -> bool:
    """Whether the terms go through one product: where they are narrow, or sums would round to 16 bits."""
    return x.shape[1] < _NARROW or weight.itemsize == 2


def _operands(terms: Sequence[Tensor], weight: Tensor) -> Sequence[Tensor]:
    return [cast(torch.cat(tuple(terms), 1), weight.dtype)] if _joins(terms[0], weight) else terms


def forward(basis: Basis, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> None:
    """Fill `y`, (rows, out), from `x`, (rows, in)."""
    w_first, *w_rest = weight.t().tensor_split(1 if _joins(x, weight) else basis.size)
    for x_block, y_block in _blocks(_block_rows(x, weight), x, y):
        first, *rest = _operands(basis.torch.terms(widen(x_block)), weight)
        if bias is None:
            torch.mm(first, w_first, out=y_block)
        else:
            torch.addmm(bias, first, w_first, out=y_block)
        for term, w in zip(rest, w_rest):
            y_block.addmm_(term, w)


def backward(basis: Basis, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor) -> Grads:
    """The gradients of `x`, (rows, in), of the weight and of the bias."""
    rows, wide = _block_rows(x, weight), torch.promote_types(weight.dtype, torch.float32)
    dx = x.new_empty(x.shape) if needs[0] else x
    dw = weight.new_zeros(weight.shape, dtype=wide)
    dw_parts = dw.tensor_split(1 if _joins(x, weight) else basis.size, 1)
    weights, sums = weight.tensor_split(basis.size, 1), []
    for x_block, dy_block, dx_block in _blocks(rows, x, dy, dx):
        x_block, dy_block = widen(x_block), dy_block.contiguous()
        if needs[0]:
            slope, *terms = basis.torch.both(x_block, *(widen(dy_block.mm(w)) for w in weights))
            dx_block.copy_(slope)
        elif needs[1]:
            terms = basis.torch.terms(x_block)
        if needs[1]:
            _add_products(dw_parts, dy_block.t(), _operands(terms, weight))
        if needs[2]:
            sums.append(dy_block.sum(0, dtype=wide))
    db = cast(sum(sums[1:], sums[0]), weight.dtype) if sums else None
    return dx if needs[0] else None, cast(dw, weight.dtype) if needs[1] else None, db


def _add_products(totals: Sequence[Tensor], left: Tensor, terms: Sequence[Tensor]) -> None:
    for total, term in zip(totals, terms):
        if total.dtype == term.dtype:
            total.addmm_(left, term)
        else:
            total += left @ term
