"""The linear operation, y = sum_k f_k(x) @ W_k.T + b, on its three routes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tnlearn.errors import InputError
from tnlearn.ops import expand
from tnlearn.ops.linear import torch_route
from tnlearn.ops.linear.expand_route import Expanded
from tnlearn.ops.linear.fused_route import Fused
from tnlearn.ops.op import (
    Call,
    Grads,
    Passes,
    Traits,
    WeightedOp,
    as_matrix,
    match_parameters,
    takes_autograd,
)
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.router import forced_route, linear_route, resolve
from tnlearn.runtime.tiles import Shape


class _Blocks(NamedTuple):
    """The torch route, for an input with any axes."""

    basis: Basis

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = weight.new_empty((*x.shape[:-1], weight.shape[0]))
        torch_route.forward(self.basis, as_matrix(x), weight, bias, as_matrix(y))
        return y

    def backward(self, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor) -> Grads:
        dx, dw, db = torch_route.backward(self.basis, needs, as_matrix(dy), as_matrix(x), weight)
        return None if dx is None else dx.view(x.shape), dw, db


def passes(basis: Basis, route: str, shape: Shape, batch: torch.Size) -> Passes:
    """The passes on `route`, which may be "auto" if Triton can run. `batch` is the input's axes before the last."""
    if route == "torch" or 0 in (batch.numel(), shape.n_in, shape.n_out):
        return _Blocks(basis)
    route = linear_route(shape, batch.numel()) if route == "auto" else route
    return (Fused if route == "fused" else Expanded)(basis, shape, batch)


class Linear(WeightedOp):
    def reference(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        x, weight, bias = tensors
        return [F.linear(expand.torch_expand(call.basis, x, weight.dtype), weight, bias)]

    def passes(self, call: Call, traits: Traits) -> Passes:
        basis, (device, x, weight) = call.basis, traits[:3]
        shape = Shape(basis.gpu(device), *traits[3:], basis.size, x[-1], weight[0])
        return passes(basis, resolve(call.route, device, basis.missing), shape, x[:-1])


LINEAR = Linear("linear")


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
    shape = weight.shape
    if len(shape) != 2 or (shape[1] % blocks if blocks else shape[1]):
        raise InputError(f"the weight must be (out, {blocks} * in), not {tuple(shape)}")
    if x.dim() == 0 or x.size(-1) * blocks != shape[1]:
        raise InputError(f"the input must be (..., {shape[1] // max(blocks, 1)}), not {tuple(x.shape)}")
    if bias is not None and (bias.dim() != 1 or bias.shape[0] != shape[0]):
        raise InputError(f"the bias must be ({shape[0]},), not {tuple(bias.shape)}")
