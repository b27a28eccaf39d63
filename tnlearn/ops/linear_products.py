"""A linear layer with products of projections, on its three routes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tnlearn.ops import expand
from tnlearn.ops.linear.op import check_shapes
from tnlearn.ops.op import Call, Grads, Traits, WeightedOp, as_matrix, match_parameters, needs_plain_torch
from tnlearn.ops.products import Products, products_named
from tnlearn.ops.products_blocks import BlockProducts
from tnlearn.ops.products_fused import FusedProducts
from tnlearn.runtime.kernels import Kernels
from tnlearn.runtime.router import forced_route, products_route, resolve
from tnlearn.runtime.tiles import Shape


def passes(
    kernels: Kernels, products: Products, route: str, shape: Shape, rows: int, keep: bool
) -> BlockProducts | FusedProducts:
    """The passes on `route`, which may be "auto" if Triton can run. `shape.terms` counts the blocks of weights.

    `kernels` is `products` itself, or its `Recorder`.
    """
    if route == "torch" or 0 in (rows, shape.n_in, shape.n_out):
        return BlockProducts(products, keep)
    if route == "fused" or (route == "auto" and products_route(shape, rows, len(products.uses)) == "fused"):
        return FusedProducts(kernels, products, shape, rows, keep)
    return BlockProducts(products, keep, expand.launchers(kernels, rows, shape.n_in, shape.fast))


class LinearProducts(WeightedOp):
    """From x, (rows, in), to (rows, out). Its call has a `Products`, and one option: whether backward may run."""

    named = staticmethod(products_named)

    def hidden(self, call: Call) -> int:
        return len(call.basis.kept) * call.options[0]

    def reference(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        return BlockProducts(call.basis, call.options[0] == 1).forward(*tensors)

    def passes(self, call: Call, traits: Traits) -> BlockProducts | FusedProducts:
        products, (device, x, weight) = call.basis, traits[:3]
        shape = Shape(products.gpu(device), *traits[3:], len(products.block_terms), x[1], weight[0])
        route = resolve(call.route, device, products.basis.missing)
        return passes(products, products, route, shape, x[0], bool(call.options[0]))

    def forward(self, plan: Any, *tensors: Any) -> Sequence[Tensor]:
        return plan.forward(*tensors)

    def backward(self, plan: Any, needs: Sequence[bool], grads: Sequence[Tensor], *saved: Any) -> Grads:
        return plan.backward(needs, grads[0], *saved[:2], *saved[3:])


_LINEAR_PRODUCTS = LinearProducts("linear_products")


def linear_products(products: Products, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """(..., in) to (..., out), for a weight of (out, blocks * in) and a bias of (out,)."""
    check_shapes(len(products.block_terms), x, weight, bias)
    weight, bias = match_parameters(x, weight, bias)
    call = Call(products, forced_route(), (int(torch.is_grad_enabled()),))
    if needs_plain_torch(x, weight):
        return _LINEAR_PRODUCTS.reference(call, x, weight, bias)[0]
    y = _LINEAR_PRODUCTS(call, as_matrix(x), weight, bias)[0]
    return y if x.dim() == 2 else y.view(*x.shape[:-1], weight.shape[0])
