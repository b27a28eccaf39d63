"""A linear layer with products of projections: one operation gives every projection, with no zero blocks."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tnlearn.compiler.products import UNWEIGHTED
from tnlearn.ops import expand, linear
from tnlearn.ops.op import Call, Grads, Op, cast, match_parameters, needs_plain_torch, widen
from tnlearn.ops.products import Products
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.dispatch import forced_route, is_fast, resolve


def _uses(call: Call) -> Iterator[tuple[int, ...]]:
    """(projection, function, block) for each product of a function and a block of weights."""
    return zip(call.options[::3], call.options[1::3], call.options[2::3])


def _block(weight: Tensor, block: int, width: int) -> Tensor:
    return weight.narrow(1, block * width, width)


def _on_torch(call: Call, x: Tensor) -> bool:
    return resolve(call.route, x.device, call.basis.missing) == "torch" or not x.numel()


def _torch_terms(basis: Basis, x: Tensor, dtype: torch.dtype) -> list[Tensor]:
    return [cast(term, dtype) for term in basis.torch.terms(widen(x))]


def _terms(call: Call, x: Tensor, weight: Tensor) -> Sequence[Tensor]:
    if _on_torch(call, x):
        return _torch_terms(call.basis, x, weight.dtype)
    e = weight.new_empty((len(x), call.basis.size * x.shape[1]))
    expand.launch_forward(call.basis, x.contiguous(), e, x.shape[1], is_fast(weight.dtype))
    return e.tensor_split(call.basis.size, 1)


def _project(call: Call, terms: Sequence[Tensor], weight: Tensor) -> list[Tensor]:
    parts: dict[int, Tensor] = {}
    for projection, function, block in _uses(call):
        term = terms[function]
        if block == UNWEIGHTED:
            parts[projection] = term.sum(-1, keepdim=True, dtype=term.dtype)
        else:
            part = F.linear(term, _block(weight, block, term.shape[-1]))
            parts[projection] = parts[projection] + part if projection in parts else part
    return list(parts.values())


class Projections(Op):
    """From x, (rows, in), to each projection: (rows, out), or (rows, 1) where it has no weights."""

    def reference(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        x, weight = tensors
        return _project(call, _torch_terms(call.basis, x, weight.dtype), weight)

    def forward(self, call: Call, *tensors: Any) -> Sequence[Tensor]:
        return _project(call, _terms(call, *tensors), tensors[1])

    def backward(self, call: Call, needs: Sequence[bool], grads: Sequence[Tensor], *saved: Any) -> Grads:
        x, weight = saved
        basis, width = call.basis, x.shape[1]
        dx = dw = None
        if needs[1]:
            dw, terms, written = weight.new_empty(weight.shape), _terms(call, x, weight), set()
            for projection, function, block in _uses(call):
                if block != UNWEIGHTED:  # beta=0 ignores what the memory held
                    _block(dw, block, width).addmm_(
                        grads[projection].t(), terms[function], beta=int(block in written)
                    )
                    written.add(block)
        if needs[0]:
            g: dict[int, Tensor] = {}
            for projection, function, block in _uses(call):
                w = weight.new_ones(1, width) if block == UNWEIGHTED else _block(weight, block, width)
                g[function] = (
                    g[function].addmm_(grads[projection], w) if function in g else grads[projection].mm(w)
                )
            ordered = [g[function] for function in range(basis.size)]
            if _on_torch(call, x):
                dx = cast(basis.torch.backward(widen(x), *map(widen, ordered)), x.dtype).contiguous()
            else:
                dx = x.new_empty(x.shape)
                expand.launch_backward(
                    basis, x.contiguous(), torch.cat(ordered, 1), dx, None, width, is_fast(weight.dtype)
                )
        return dx, dw


_PROJECTIONS = Projections("projections", inputs=2)


def linear_products(products: Products, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """(..., in) to (..., out), for a weight of (out, blocks * in) and a bias of (out,)."""
    count, route = len(products.block_functions), forced_route()
    linear.check_shapes(count, x, weight, bias)
    shape = (weight.shape[0], x.shape[-1])
    plain = needs_plain_torch(x, weight)
    narrow = x.is_cuda and shape[0] * len(products.uses) <= 128
    if not plain and (route == "fused" or (route == "auto" and narrow)):

        def project(basis: Basis, blocks: Sequence[Tensor], offsets: Tensor | None) -> Tensor:
            return linear.linear(basis, x, torch.cat(tuple(blocks), 1), offsets)

        blocks = weight.reshape(shape[0], count, shape[1]).unbind(1)
        return products.apply(project, blocks, bias, lambda: weight.new_ones(shape))
    weight, bias = match_parameters(x, weight, bias)
    call, flat = Call(products.basis, route, products.triples), plain or x.dim() == 2
    parts = (_PROJECTIONS.reference if plain else _PROJECTIONS)(
        call, x if flat else linear.as_matrix(x), weight
    )
    y = cast(products.torch.combine(*parts), weight.dtype)
    if y.shape[-1] != shape[0]:  # no term has weights
        y = y * weight.new_ones(shape[0])
    y = y if bias is None else y + bias
    return y if flat else y.view(*x.shape[:-1], shape[0])
