"""The torch route of the linear layer: chunks of rows small enough that the terms never leave the cache."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tnlearn.ops.op import Grads, as_matrix, cast, widen
from tnlearn.runtime.basis import Basis

_CPU_CHUNK = 1 << 22  # bytes of terms
_OTHER_CHUNK = 1 << 28  # off the CPU, chunks only bound the memory
_NARROW = 16  # below this width, a product for each term costs more than joining the terms


class TorchLinear:
    """The `LinearPasses` of a sum of fixed terms, for an input with any axes."""

    route = "torch"

    def __init__(self, basis: Basis) -> None:
        self.basis = basis

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
        y = weight.new_empty((*x.shape[:-1], weight.shape[0]))
        _forward(self.basis, as_matrix(x), weight, bias, as_matrix(y))
        return y

    def backward(self, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor, *_: Any) -> Grads:
        dx, dw, db = _backward(self.basis, needs, as_matrix(dy), as_matrix(x), weight)
        return None if dx is None else dx.view(x.shape), dw, db


def _chunk_rows(x: Tensor, weight: Tensor) -> int:
    row = max(*weight.shape, 1) * max(x.itemsize, 4)
    # Each chunk reads the whole weight, so a wide layer needs enough rows to pay for that.
    return max(2048, (_CPU_CHUNK if x.is_cpu else _OTHER_CHUNK) // row)


def _chunks(weight: Tensor, x: Tensor, *others: Tensor) -> Iterable[Sequence[Tensor]]:
    count = -(-x.shape[0] // _chunk_rows(x, weight))
    return zip(*(tensor.tensor_split(count) for tensor in (x, *others))) if count > 1 else [(x, *others)]


def _operands(terms: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    """What each of `weights` is multiplied by: a term, or all of them side by side."""
    operands = terms if len(terms) == len(weights) else [torch.cat(tuple(terms), 1)]
    return [cast(operand, weights[0].dtype) for operand in operands]


def _forward(basis: Basis, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> None:
    """Fill `y`, (rows, out), from `x`, (rows, in)."""
    joins = x.shape[1] < _NARROW or weight.itemsize == 2  # a sum of products would round to 16 bits each time
    weights = [weight.t()] if joins else basis.split(weight.t(), 0)
    for x_chunk, y_chunk in _chunks(weight, x, y):
        first, *rest = _operands(basis.torch.terms(widen(x_chunk)), weights)
        if bias is None:
            torch.mm(first, weights[0], out=y_chunk)
        else:
            torch.addmm(bias, first, weights[0], out=y_chunk)
        for term, w in zip(rest, weights[1:]):
            y_chunk.addmm_(term, w)


def _backward(basis: Basis, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor) -> Grads:
    """The gradients of `x`, (rows, in), of the weight and of the bias."""
    # In other types than float32, a product for each term is slow at any width.
    joins = x.shape[1] < _NARROW or weight.dtype != torch.float32
    weights = [weight] if joins else basis.split(weight)
    wide = torch.promote_types(weight.dtype, torch.float32)
    dx = x.new_empty(x.shape) if needs[0] else None
    dw = weight.new_zeros(weight.shape, dtype=wide) if needs[1] else None
    db = weight.new_zeros(weight.shape[0], dtype=wide) if needs[2] else None
    dw_parts = () if dw is None else [dw] if joins else basis.split(dw)
    for x_chunk, dy_chunk, dx_chunk in _chunks(weight, x, dy, x if dx is None else dx):
        x_chunk, dy_chunk = widen(x_chunk), dy_chunk.contiguous()
        if dx is not None:
            grads: Sequence[Tensor] = [widen(dy_chunk.mm(w)) for w in weights]
            grads = basis.split(grads[0]) if joins else grads
            if dw is None:
                slope = basis.torch.backward(x_chunk, *grads)
            else:
                slope, *terms = basis.torch.both(x_chunk, *grads)
            dx_chunk.copy_(slope)
        elif dw is not None:
            terms = basis.torch.terms(x_chunk)
        if dw is not None:
            _add_products(dw_parts, dy_chunk.t(), _operands(terms, weights))
        if db is not None:
            db += dy_chunk.sum(0, dtype=wide)
    return dx, *(None if total is None else cast(total, weight.dtype) for total in (dw, db))


def _add_products(totals: Sequence[Tensor], left: Tensor, terms: Sequence[Tensor]) -> None:
    for total, term in zip(totals, terms):
        if total.dtype == term.dtype:
            total.addmm_(left, term)
        else:
            total += left @ term
