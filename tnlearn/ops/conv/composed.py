"""Convolutions that are put together from others: those with products of projections, families or learned parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tnlearn.compiler.description import UNWEIGHTED
from tnlearn.ops.conv import builtin
from tnlearn.ops.conv.geometry import Geometry
from tnlearn.ops.expand import expand
from tnlearn.ops.op import cast
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.router import allows_torch, forced_route

_HOST_BOUND = 1 << 20  # weights; up to here a GPU multiplies zeros sooner than it takes another launch

Convolve = Callable[[Basis, Tensor], Tensor]
"""The convolution of x for a sum of elementary terms and its weight, without a bias."""


def of_products(
    basis: Basis, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, convolve: Convolve
) -> Tensor:
    """Elementary terms in products of projections. Each projection is a convolution."""
    parts, count = [convolve(*call) for call in calls_of(basis, x, weight, geometry)], len(basis.projections)
    if len(parts) < count:
        parts = list(parts[0].unflatten(1, (-1, count)).unbind(2))
    return _combined(basis, parts, bias)


def calls_of(basis: Basis, x: Tensor, weight: Tensor, geometry: Geometry) -> list[tuple[Basis, Tensor]]:
    """The terms and the weight of each projection's convolution, or of one that gives them all."""
    out_axis, uses, count = int(geometry.transposed), basis.description.uses, len(basis.projections)
    blocks = _blocks(basis, x, weight, geometry)
    first = blocks[uses[0].block]

    def joined(parts: list[Tensor]) -> Tensor:
        whole = torch.cat(parts, 1 - out_axis)
        return builtin.to_channels_last(whole) if builtin.has_channels_last(x, weight) else whole

    is_small = x.is_cuda and first.numel() * count * basis.size <= _HOST_BOUND
    if allows_torch(forced_route()) and not is_small:
        return [
            (terms, joined([blocks[use.block] for use in uses if use.projection == p]))
            for p, terms in enumerate(basis.projections)
        ]
    # A projection's outputs are interleaved with the others', which keeps groups together.
    zeros = torch.zeros_like(first) if len(uses) < count * basis.size else None
    table: list[list[Any]] = [[zeros] * count for _ in range(basis.size)]
    for p, k, block in uses:
        table[k][p] = blocks[block]
    interleaved = [torch.stack(row, out_axis + 1).flatten(out_axis, out_axis + 1) for row in table]
    return [(basis.summed, joined(interleaved))]


def of_expansion(
    basis: Basis,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    learned: Sequence[Tensor],
) -> Tensor:
    """Any terms: they are written out channels-last, where a learned parameter lies as in a linear layer, for torch."""
    channels, axis = x.shape[1], int(not geometry.transposed)
    rows = builtin.rearranged(x, channels_last=True).movedim(1, -1)
    e = cast(expand(basis, rows, learned), weight.dtype)

    def convolve(members: Tensor, block: Tensor, bias: Tensor | None = None) -> Tensor:
        """`members` is (batch, *size, count * channels)."""
        count = members.shape[-1] // channels
        if builtin.is_depthwise(geometry, channels):
            inputs = [builtin.to_channels_last(member.movedim(-1, 1)) for member in members.chunk(count, -1)]
            return builtin.total(geometry, inputs, block.chunk(count, axis), bias, channels_last=True)
        by_group = members.unflatten(-1, (count, geometry.groups, -1)).transpose(-3, -2).flatten(-3)
        block = builtin.by_group(block, count, geometry)
        return builtin.convolve(geometry, by_group.movedim(-1, 1), block, bias, channels_last=True)

    if basis.is_sum:
        y = convolve(e, weight, bias)
    else:
        terms, blocks = basis.split(e), _blocks(basis, x, weight, geometry)
        parts: dict[int, Tensor] = {}
        for p, k, block in basis.description.uses:
            part = convolve(terms[k], blocks[block])
            parts[p] = parts[p] + part if p in parts else part
        y = _combined(basis, list(parts.values()), bias)
    return builtin.as_output(y, builtin.has_channels_last(x, weight))


def _blocks(basis: Basis, x: Tensor, weight: Tensor, geometry: Geometry) -> dict[int, Tensor]:
    """The weights of each use, by its `block`. A projection without weights has ones."""
    axis = int(not geometry.transposed)
    blocks = basis.split_weight(weight, axis)
    if basis.description.unweighted:
        shape = list(weight.shape)
        shape[axis] = x.shape[1] if geometry.transposed else x.shape[1] // geometry.groups
        blocks[UNWEIGHTED] = weight.new_ones(shape)
    return blocks


def _combined(basis: Basis, projections: Sequence[Tensor], bias: Tensor | None) -> Tensor:
    y = basis.torch.combine(*projections)
    return y if bias is None else y + bias.to(y.dtype).view(-1, *[1] * (y.dim() - 2))
