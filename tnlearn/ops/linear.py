"""The linear operation, y = sum_k f_k(x) @ W_k.T + b, on its three routes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tnlearn.errors import InputError
from tnlearn.ops import expand, linear_blocks, linear_fused
from tnlearn.ops.op import Call, Grads, Op, match_parameters, takes_autograd
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.dispatch import forced_route, is_fast, linear_route, resolve


@lru_cache(maxsize=1024)
def _choose(
    basis: Basis,
    forced: str,
    device: torch.device,
    dtype: torch.dtype,
    fast: bool,
    size: int,
    n_out: int,
    width: int,
) -> str:
    route = resolve(forced, device, basis.missing)
    if not size or not n_out:
        return "torch"
    n_in = width // basis.size
    return linear_route(dtype, fast, size // n_in, n_in, n_out, basis.size) if route == "auto" else route


def _route(call: Call, x: Tensor, weight: Tensor) -> tuple[Basis, str, bool]:
    fast = is_fast(weight.dtype)
    return (
        call.basis,
        _choose(call.basis, call.route, x.device, weight.dtype, fast, x.numel(), *weight.shape),
        fast,
    )


def as_matrix(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 2 else x if x.dim() == 2 else x[None]


def expanded(basis: Basis, x: Tensor, weight: Tensor, fast: bool) -> Tensor:
    e = weight.new_empty((x.numel() // x.shape[-1], basis.size * x.shape[-1]))
    expand.launch_forward(basis, x, e, x.shape[-1], fast)
    return e


def forward(basis: Basis, route: str, fast: bool, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = weight.new_empty((*x.shape[:-1], weight.shape[0]))
    if route == "torch":
        linear_blocks.forward(basis, as_matrix(x), weight, bias, as_matrix(y))
    elif route == "fused":
        bias = None if bias is None else bias.contiguous()
        linear_fused.forward(basis, x.contiguous(), weight.contiguous(), bias, y, fast)
    elif bias is None:
        torch.mm(expanded(basis, x.contiguous(), weight, fast), weight.T, out=as_matrix(y))
    else:
        torch.addmm(bias, expanded(basis, x.contiguous(), weight, fast), weight.T, out=as_matrix(y))
    return y


def backward(
    basis: Basis, route: str, fast: bool, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor
) -> Grads:
    if route == "fused":
        return linear_fused.backward(basis, needs, dy.contiguous(), x.contiguous(), weight.contiguous(), fast)
    if route == "torch":
        dx, dw, db = linear_blocks.backward(basis, needs, as_matrix(dy), as_matrix(x), weight)
        return None if dx is None else dx.view(x.shape), dw, db
    dx = x.new_empty(x.shape) if needs[0] else None
    x, dy = x.contiguous(), as_matrix(dy.contiguous())
    e = dw = None
    if dx is not None:
        g = torch.mm(dy, weight, out=dy.new_empty((dy.shape[0], weight.shape[1])))
        e = g if needs[1] else None  # one pass reads each gradient, and leaves the term in its place
        expand.launch_backward(basis, x, g, dx, e, x.shape[-1], fast)
    if needs[1]:
        dw = torch.mm(
            dy.T, expanded(basis, x, weight, fast) if e is None else e, out=dy.new_empty(weight.shape)
        )
    return dx, dw, dy.sum(0, dtype=dy.dtype) if needs[2] else None


class Linear(Op):
    def reference(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        x, weight, bias = tensors
        return [F.linear(expand.torch_expand(call.basis, x, weight.dtype), weight, bias)]

    def forward(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        x, weight, bias = tensors
        return [forward(*_route(call, x, weight), x, weight, bias)]

    def backward(self, call: Call, needs: Sequence[bool], grads: Sequence[Tensor], *saved: Any) -> Grads:
        x, weight, _ = saved
        return backward(*_route(call, x, weight), needs, grads[0], x, weight)


LINEAR = Linear("linear", inputs=3)


def linear(basis: Basis, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """(..., in) to (..., out), for a weight of (out, K * in) and a bias of (out,)."""
    route = forced_route()
    if basis.is_identity and route in ("auto", "torch"):
        return F.linear(x, weight, bias)
    check_shapes(basis.size, x, weight, bias)
    if x.is_cpu and x.dtype is weight.dtype is torch.float32 and takes_autograd(basis, route, x, weight):
        # The commonest small call, in the least Python: F.linear follows autocast and checks the rest.
        return F.linear(torch.cat(basis.torch.terms(x), -1), weight, bias)
    weight, bias = match_parameters(x, weight, bias)
    if takes_autograd(basis, route, x, weight):
        return F.linear(expand.torch_expand(basis, x, weight.dtype), weight, bias)
    return LINEAR(Call(basis, route), x, weight, bias)[0]


def check_shapes(blocks: int, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"the input must be a tensor, not {type(x).__name__}")
    if weight.dim() != 2 or (weight.shape[1] % blocks if blocks else weight.shape[1]):
        raise InputError(f"the weight must be (out, {blocks} * in), not {tuple(weight.shape)}")
    if x.dim() == 0 or x.size(-1) * blocks != weight.shape[1]:
        raise InputError(
            f"the input must be (..., {weight.shape[1] // max(blocks, 1)}), not {tuple(x.shape)}"
        )
    if bias is not None and (bias.dim() != 1 or bias.shape[0] != weight.shape[0]):
        raise InputError(f"the bias must be ({weight.shape[0]},), not {tuple(bias.shape)}")


def rehearse(
    basis: Basis, route: str, fast: bool, dtype: torch.dtype, rows: int, n_in: int, n_out: int
) -> None:
    """Make every launch of a layer's forward and backward on meta tensors, for a `Recorder`."""
    x = torch.empty(rows, n_in, dtype=dtype, device="meta")
    weight = x.new_empty((n_out, basis.size * n_in))
    y = forward(basis, route, fast, x, weight, x.new_empty(n_out))
    backward(basis, route, fast, (True, False, False), y, x, weight)
    backward(basis, route, fast, (True, True, True), y, x, weight)
