"""The expansion: every term of x, side by side on the last axis."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tnlearn.errors import InputError
from tnlearn.ops.op import Call, Grads, Op, cast, needs_plain_torch, takes_autograd, widen
from tnlearn.ops.sums import Parts
from tnlearn.runtime import tiles
from tnlearn.runtime.basis import Basis, basis_named
from tnlearn.runtime.launcher import Launcher
from tnlearn.runtime.native import tuning
from tnlearn.runtime.native.expansion import NativeExpansion
from tnlearn.runtime.private_torch import constant_when_traced
from tnlearn.runtime.router import DTYPES, choose, forced_route


def _tile(basis: Basis, width: int) -> tiles.Tile:
    return tiles.whole_rows(width) if basis.description.prologue.norm else tiles.expand(width, basis.learns)


@lru_cache(maxsize=1024)
def launchers(basis: Basis, rows: int, width: int, fast: bool) -> tuple[Launcher, Launcher]:
    """`expand(x, e)` and `contract(x, g, dx, e)`, where x's memory is (rows, width) and e's is (rows, K, width).

    The first fills the expansion `e`. The second fills `dx` from `g`, the gradient of the expansion; and it
    also fills `e`, which may be None or `g` itself. With learned parameters, use `TritonExpansion`.
    """
    tile, unit = _tile(basis, width), math.gcd(width, 16)
    grid = (tiles.cdiv(rows, tile.rows) * tiles.cdiv(width, tile.cols),)
    numbers = (rows, width // unit, unit, fast, tile.rows, tile.cols)
    return (
        Launcher(basis, "expand_forward", grid, *numbers, warps=tile.warps),
        Launcher(basis, "expand_backward", grid, *numbers, warps=tile.warps),
    )


class TritonExpansion:
    """The two passes over a contiguous x whose memory is (rows, width). `inner` is None if nothing is learned."""

    def __init__(self, basis: Basis, rows: int, width: int, itemsize: int, fast: bool) -> None:
        self.expand, self.contract = launchers(basis, rows, width, fast)
        if basis.learns:
            count = tiles.cdiv(rows, _tile(basis, width).rows)
            self.parts = Parts(basis, itemsize, count, basis.description.learned_rows[-1] * width)

    def forward(self, x: Tensor, inner: Tensor | None, e: Tensor) -> None:
        if inner is None:
            self.expand(x, e)
        else:
            self.expand(x, e, inner.contiguous())

    def backward(self, x: Tensor, inner: Tensor | None, g: Tensor, e: Tensor | None = None) -> Grads:
        """The gradients of x and of `inner`. The same pass fills `e` again, if it is given."""
        dx = torch.empty_like(x)
        if inner is None:
            self.contract(x, g, dx, e)
            return dx, None
        parts, dinner = self.parts.empty(x), inner.new_empty(inner.shape)
        self.contract(x, g, dx, e, inner.contiguous(), parts)
        self.parts.add(parts, dinner, None)
        return dx, dinner


class TorchExpansion:
    """The same passes in torch, for a basis that learns nothing."""

    def __init__(self, basis: Basis) -> None:
        self.basis = basis

    def forward(self, x: Tensor, inner: Tensor | None, e: Tensor) -> None:
        torch.cat(self.basis.torch.terms(widen(x)), -1, out=e)

    def backward(self, x: Tensor, inner: Tensor | None, g: Tensor) -> Grads:
        dx = self.basis.torch.backward(widen(x), *self.basis.split(widen(g)))
        return torch.empty_like(x).copy_(dx), None


def torch_terms(basis: Basis, x: Tensor, learned: Sequence[Tensor] = ()) -> Sequence[Tensor]:
    """Each term of `x` in differentiable torch, in float32 at least."""
    x = widen(x)
    return basis.torch.terms(x, *[cast(parameter, x.dtype) for parameter in learned])


def torch_expand(basis: Basis, x: Tensor, dtype: torch.dtype, learned: Sequence[Tensor] = ()) -> Tensor:
    """The terms of `x`, side by side, in differentiable torch. For the basis `x` it may be `x` itself."""
    terms = torch_terms(basis, x, learned)
    return cast(torch.cat(list(terms), -1) if len(terms) > 1 else terms[0], dtype)


def _choose(basis: Basis, forced: str, device: torch.device) -> str:
    """The route of an expansion by itself. The loops of families and learned parameters have not run on a GPU yet."""
    return choose(
        forced,
        device,
        basis.nodes,
        triton=lambda: "expand" if basis.is_elementary else None,
        native=lambda: None,
    )


@lru_cache(maxsize=1024)
def _plan(call: Call, device: torch.device, x: torch.Size, itemsize: int) -> tuple[Any, tuple[int, ...]]:
    basis, shape = call.basis, (*x[:-1], call.basis.size * x[-1])
    route = _choose(basis, call.route, device)
    if route == "torch":
        return TorchExpansion(basis), shape
    if route == "native":
        return NativeExpansion(basis.description, x[:-1].numel(), x[-1], itemsize), shape
    return TritonExpansion(basis, x[:-1].numel(), x[-1], itemsize, itemsize == 2), shape


class Expand(Op):
    """Its tensors are x and the matrix of learned parameters, or None."""

    def reference(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        x, inner = tensors
        return [torch_expand(call.basis, x, x.dtype, call.basis.split_learned(inner))]

    def plan(self, call: Call, *tensors: Any) -> Any:
        return _plan(call, tensors[0].device, tensors[0].shape, tensors[0].itemsize)

    def forward(self, plan: Any, *tensors: Any) -> Sequence[Tensor]:
        (passes, shape), (x, inner) = plan, tensors
        passes.forward(x.contiguous(), inner, e := x.new_empty(shape))
        return [e]

    def backward(self, plan: Any, needs: Sequence[bool], grads: Sequence[Tensor], *saved: Any) -> Grads:
        return plan[0].backward(saved[0].contiguous(), saved[1], grads[0].contiguous())


_EXPAND = Expand("expand", inputs=2)


def expand(basis: Basis, x: Tensor, learned: Sequence[Tensor] = ()) -> Tensor:
    """(..., width) to (..., K * width). The caller has checked the shapes of the `learned` parameters."""
    if x.dim() == 0 or x.dtype not in DTYPES:
        raise InputError(
            f"the input must be real floating point, with an axis; it is {x.dtype}, {tuple(x.shape)}"
        )
    forced = _settled(basis, x)
    if takes_autograd(basis, forced, x, x) or (basis.learns and has_no_kernel(basis, forced, x)):
        return torch_expand(basis, x, x.dtype, learned)
    return _EXPAND(Call(basis, forced), x, basis.join_learned(learned))[0]


def route(basis: Basis, x: Tensor) -> str:
    """The route that `expand` would take."""
    forced = _settled(basis, x)
    chosen = "torch" if takes_autograd(basis, forced, x, x) else _choose(basis, forced, x.device)
    return "expand" if chosen == "fused" else chosen


def _settled(basis: Basis, x: Tensor) -> str:
    """The forced route; or "native", where "auto" takes that. A compiled graph fuses the terms by itself."""
    forced = forced_route()
    if forced != "auto" or not x.is_cpu or torch.compiler.is_compiling() or needs_plain_torch(x):
        return forced
    return _on_cpu(basis, x.numel() * basis.size >= tuning.LARGE_EXPANSION, x.dtype)


@lru_cache(maxsize=1024)
def _on_cpu(basis: Basis, is_large: bool, dtype: torch.dtype) -> str:
    wins = tuning.expansion_wins(basis.description, is_large, dtype)
    chosen = choose("auto", torch.device("cpu"), basis.nodes, native=lambda: "native" if wins else None)
    return "native" if chosen == "native" else "auto"


def has_no_kernel(basis: Basis, forced: str, x: Tensor) -> bool:
    """Whether a call is left to torch, whatever its shape. Only autograd then gives some gradients."""
    return x.numel() == 0 or _is_left_to_torch(basis.expression, forced, x.device)


@constant_when_traced
def _is_left_to_torch(expression: str, forced: str, device: torch.device) -> bool:
    return _choose(basis_named(expression), forced, device) == "torch"
