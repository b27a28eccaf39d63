"""The expansion: every term of x, side by side on the last axis."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from tnlearn.errors import InputError
from tnlearn.ops.op import Call, Grads, Op, cast, takes_autograd, widen
from tnlearn.runtime import tiles
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.kernels import Kernels
from tnlearn.runtime.launcher import Launcher
from tnlearn.runtime.router import DTYPES, forced_route, resolve


@lru_cache(maxsize=1024)
def launchers(kernels: Kernels, rows: int, width: int, fast: bool) -> tuple[Launcher, Launcher]:
    """`expand(x, e)` and `contract(x, g, dx, e)`, where x's memory is (rows, width) and e's is (rows, K, width).

    The first fills the expansion `e`. The second fills `dx` from `g`, the gradient of the expansion; and it
    also fills `e`, which may be None or `g` itself.
    """
    tile, unit = tiles.expand(width), math.gcd(width, 16)
    grid = (tiles.cdiv(rows, tile.rows) * tiles.cdiv(width, tile.cols),)
    numbers = (rows, width // unit, unit, fast, tile.rows, tile.cols)
    return (
        Launcher(kernels, "expand_forward", grid, *numbers, warps=tile.warps),
        Launcher(kernels, "expand_backward", grid, *numbers, warps=tile.warps),
    )


def torch_expand(basis: Basis, x: Tensor, dtype: torch.dtype) -> Tensor:
    """The terms of `x`, side by side, in differentiable torch. For the basis `x` it may be `x` itself."""
    terms = basis.torch.terms(widen(x))
    return cast(torch.cat(terms, -1) if basis.size > 1 else terms[0], dtype)


class Expand(Op):
    def reference(self, call: Call, *tensors: Tensor) -> Sequence[Tensor]:
        return [torch_expand(call.basis, tensors[0], tensors[0].dtype)]

    def forward(self, call: Call, *tensors: Tensor) -> Sequence[Tensor]:
        basis, x = call.basis, tensors[0].contiguous()
        e = x.new_empty((*x.shape[:-1], basis.size * x.shape[-1]))
        if resolve(call.route, x.device, basis.missing) == "torch":
            torch.cat(basis.torch.terms(widen(x)), -1, out=e)
        else:
            launchers(basis, x.shape[:-1].numel(), x.shape[-1], x.itemsize == 2)[0](x, e)
        return [e]

    def backward(self, call: Call, needs: Sequence[bool], grads: Sequence[Tensor], *saved: Tensor) -> Grads:
        basis, x, g = call.basis, saved[0].contiguous(), grads[0].contiguous()
        dx = torch.empty_like(x)
        if resolve(call.route, x.device, basis.missing) == "torch":
            dx.copy_(basis.torch.backward(widen(x), *widen(g).tensor_split(basis.size, -1)))
        else:
            launchers(basis, x.shape[:-1].numel(), x.shape[-1], x.itemsize == 2)[1](x, g, dx, None)
        return [dx]


_EXPAND = Expand("expand", inputs=1)


def expand(basis: Basis, x: Tensor) -> Tensor:
    """(..., width) to (..., K * width)."""
    if x.dim() == 0 or x.dtype not in DTYPES:
        raise InputError(
            f"the input must be real floating point, with an axis; it is {x.dtype}, {tuple(x.shape)}"
        )
    route = forced_route()
    if takes_autograd(basis, route, x, x):
        return torch_expand(basis, x, x.dtype)
    return _EXPAND(Call(basis, route), x)[0]
