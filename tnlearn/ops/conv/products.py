"""A convolution whose neuron has products of projections. Each projection is a convolution."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tnlearn.ops.conv.builtin import to_last
from tnlearn.ops.conv.geometry import Geometry
from tnlearn.ops.conv.op import conv
from tnlearn.ops.products import Products
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.router import forced_route

_HOST_BOUND = 1 << 20  # weights; up to here a GPU multiplies zeros sooner than it takes another launch


def conv_products(
    products: Products,
    x: Tensor,
    blocks: Sequence[Tensor],
    bias: Tensor | None,
    geometry: Geometry,
    last: bool,
) -> Tensor:
    """`blocks` have the shape of the `torch.nn` twin's weight. If a projection has none, the last is of ones."""
    out_axis, count, basis = int(geometry.transposed), len(products.bases), products.basis

    def project(basis: Basis, blocks: list[Tensor]) -> Tensor:
        weight = torch.cat(blocks, 1 - out_axis)
        return conv(basis, x, to_last(weight) if last else weight, None, geometry)

    small = x.is_cuda and blocks[0].numel() * count * basis.size <= _HOST_BOUND
    if small or forced_route() in ("fused", "expand"):
        # One call. A projection's outputs are interleaved with the others', which keeps groups together.
        zeros = torch.zeros_like(blocks[0]) if len(products.uses) < count * basis.size else None
        table: list[list[Any]] = [[zeros] * count for _ in range(basis.size)]
        for projection, term, block in products.uses:
            table[term][projection] = blocks[block]
        y = project(basis, [torch.stack(row, out_axis + 1).flatten(out_axis, out_axis + 1) for row in table])
        parts = list(y.unflatten(1, (-1, count)).unbind(2)) if count > 1 else [y]
    else:
        parts = [
            project(own, [blocks[use.block] for use in products.uses if use.projection == i])
            for i, own in enumerate(products.bases)
        ]
    y = products.torch.combine(*parts)
    return y if bias is None else y + bias.to(y.dtype).view(-1, *[1] * (x.dim() - 2))
