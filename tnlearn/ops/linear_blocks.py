"""The torch route of the linear layer: row blocks small enough that the terms never leave the cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tnlearn.ops.op import Grads, cast, widen
from tnlearn.runtime.basis import Basis

_CPU_BLOCK = 1 << 19  # expanded elements
_OTHER_BLOCK = 1 << 26  # off the CPU, blocks only bound the memory
_NARROW = 16  # below this width, a product for each term costs more than joining the terms


def _block_rows(x: Tensor, weight: Tensor) -> int:
    # Each block reads the whole weight, so a wide layer needs enough rows to pay for that.
    return max(1024, (_CPU_BLOCK if x.is_cpu else _OTHER_BLOCK) // max(weight.shape[1], weight.shape[0], 1))


def _operands(basis: Basis, x: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
    """The terms of `x`: each alone, or all as one where they are narrow or sums would round to 16 bits."""
    terms = basis.torch.terms(x)
    return [cast(torch.cat(terms, 1), dtype)] if x.shape[1] < _NARROW or dtype.itemsize == 2 else terms


def forward(basis: Basis, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> None:
    """Fill `y`, (rows, out), from `x`, (rows, in)."""
    rows = _block_rows(x, weight)
    for x_block, y_block in zip(x.split(rows), y.split(rows)):
        first, *rest = _operands(basis, widen(x_block), weight.dtype)
        w_first, *w_rest = weight.T.tensor_split(1 + len(rest))
        if bias is None:
            torch.mm(first, w_first, out=y_block)
        else:
            torch.addmm(bias, first, w_first, out=y_block)
        for term, w in zip(rest, w_rest):
            y_block.addmm_(term, w)


def backward(
    basis: Basis, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor, dx: Tensor | None
) -> Grads:
    """Fill `dx`, and return the gradients of the weight and bias."""
    rows, wide = _block_rows(x, weight), torch.promote_types(weight.dtype, torch.float32)
    dw = weight.new_zeros(weight.shape, dtype=wide) if needs[1] else None
    db = weight.new_zeros(weight.shape[0], dtype=wide) if needs[2] else None
    weights = weight.tensor_split(basis.size, 1)
    for start in range(0, x.shape[0], rows):
        x_block, dy_block = widen(x[start : start + rows]), dy[start : start + rows].contiguous()
        if dw is not None:
            terms = _operands(basis, x_block, weight.dtype)
            for term, dw_term in zip(terms, dw.tensor_split(len(terms), 1)):
                if weight.dtype == wide:
                    dw_term.addmm_(dy_block.T, term)
                else:
                    dw_term += dy_block.T @ term
        if db is not None:
            db += dy_block.sum(0, dtype=wide)
        if dx is not None:
            dx[start : start + rows] = basis.torch.backward(x_block, *(widen(dy_block @ w) for w in weights))
    return [None if grad is None else cast(grad, weight.dtype) for grad in (dw, db)]
