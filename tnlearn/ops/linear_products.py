"""A linear layer with products of projections, as one operation that multiplies no blocks of zeros."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tnlearn.compiler.products import UNWEIGHTED
from tnlearn.ops import expand, linear
from tnlearn.ops.op import Call, Grads, Op, cast, match_parameters, needs_plain_torch, widen
from tnlearn.ops.products import Products, products_named
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.dispatch import forced_route, is_fast, resolve


def _on_torch(call: Call, x: Tensor) -> bool:
    return resolve(call.route, x.device, call.basis.basis.missing) == "torch" or not x.numel()


def _torch_terms(basis: Basis, x: Tensor, dtype: torch.dtype) -> list[Tensor]:
    return [cast(term, dtype) for term in basis.torch.terms(widen(x))]


def _terms(call: Call, x: Tensor, weight: Tensor) -> Sequence[Tensor]:
    basis = call.basis.basis
    if _on_torch(call, x):
        return _torch_terms(basis, x, weight.dtype)
    return linear.expanded(basis, x.contiguous(), weight, is_fast(weight.dtype)).chunk(basis.size, 1)


def _blocks(products: Products, weight: Tensor) -> Sequence[Tensor]:
    return weight.tensor_split(max(1, len(products.block_functions)), 1)


def _output(products: Products, terms: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    """The output, then the projections that its gradient needs. One without weights is (..., 1)."""
    parts: dict[int, Tensor] = {}
    blocks = _blocks(products, weight)
    for projection, function, block in products.triples:
        term = terms[function]
        if block == UNWEIGHTED:
            parts[projection] = term.sum(-1, keepdim=True, dtype=term.dtype)
        elif projection in parts:
            parts[projection] = parts[projection] + F.linear(term, blocks[block])
        elif projection in products.added:
            parts[projection], bias = F.linear(term, blocks[block], bias), None
        else:
            parts[projection] = F.linear(term, blocks[block])
    y = cast(products.torch.combine(*parts.values()), weight.dtype)
    if not products.block_functions:
        y = y * weight.new_ones(weight.shape[0])
    return [y if bias is None else y + bias, *(parts[i] for i in products.kept)]


class LinearProducts(Op):
    """From x, (rows, in), to (rows, out). The `basis` of its call is a `Products`."""

    named = staticmethod(products_named)

    def hidden(self, call: Call) -> int:
        return len(call.basis.kept)

    def reference(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        x, weight, bias = tensors
        return _output(call.basis, _torch_terms(call.basis.basis, x, weight.dtype), weight, bias)

    def forward(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        x, weight, bias = tensors
        return _output(call.basis, _terms(call, x, weight), weight, bias)

    def backward(self, call: Call, needs: Sequence[bool], grads: Sequence[Tensor], *saved: Any) -> Grads:
        x, weight, _, *kept = saved
        products, dy = call.basis, grads[0].contiguous()
        slopes = [cast(slope, weight.dtype) for slope in products.torch.combine_backward(dy, *kept)]
        dx, terms = _grad_input(call, slopes, x, weight) if needs[0] else (None, None)
        dw = None
        if needs[1]:
            dw, written = weight.new_empty(weight.shape), {UNWEIGHTED}
            blocks, terms = _blocks(products, dw), terms or _terms(call, x, weight)
            for projection, function, block in products.triples:
                if block != UNWEIGHTED:  # beta=0 ignores what the memory held
                    blocks[block].addmm_(slopes[projection].t(), terms[function], beta=int(block in written))
                    written.add(block)
        return dx, dw, dy.sum(0, dtype=dy.dtype) if needs[2] else None


def _grad_input(call: Call, slopes: Sequence[Tensor], x: Tensor, weight: Tensor) -> tuple[Tensor, Any]:
    """dx, and the terms if they came with it."""
    products, basis, on_torch = call.basis, call.basis.basis, _on_torch(call, x)
    rows, width = x.shape
    joined = weight.new_empty((basis.size, rows, width) if on_torch else (rows, basis.size, width))
    g, blocks, written = joined.unbind(0 if on_torch else 1), _blocks(products, weight), set()
    for projection, function, block in products.triples:
        slope = slopes[projection]
        if block == UNWEIGHTED:
            g[function].addmm_(
                slope.sum(1, keepdim=True), slope.new_ones(1, width), beta=int(function in written)
            )
        else:
            g[function].addmm_(slope, blocks[block], beta=int(function in written))
        written.add(function)
    if on_torch:
        return cast(basis.torch.backward(widen(x), *map(widen, g)), x.dtype).contiguous(), None
    dx = x.new_empty(x.shape)
    expand.launch_backward(basis, x.contiguous(), joined, dx, joined, width, is_fast(weight.dtype))
    return dx, g


_LINEAR_PRODUCTS = LinearProducts("linear_products", inputs=3)


def linear_products(products: Products, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """(..., in) to (..., out), for a weight of (out, blocks * in) and a bias of (out,)."""
    count, route = len(products.block_functions), forced_route()
    linear.check_shapes(count, x, weight, bias)
    weight, bias = match_parameters(x, weight, bias)
    call, shape = Call(products, route), (weight.shape[0], x.shape[-1])
    if needs_plain_torch(x, weight):
        return _LINEAR_PRODUCTS.reference(call, x, weight, bias)[0]
    if route == "fused":

        def project(basis: Basis, blocks: Sequence[Tensor], offsets: Tensor | None) -> Tensor:
            return linear.linear(basis, x, torch.cat(tuple(blocks), 1), offsets)

        return products.apply(
            project, _blocks(products, weight)[:count], bias, lambda: weight.new_ones(shape)
        )
    y = _LINEAR_PRODUCTS(call, linear.as_matrix(x), weight, bias)[0]
    return y if x.dim() == 2 else y.view(*x.shape[:-1], shape[0])
