"""torch's own convolution and its gradients, on an expansion whose channels are (group, term, channel)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tnlearn.ops.conv.geometry import Geometry
from tnlearn.ops.op import cast, widen
from tnlearn.runtime.basis import Basis

_CONV = (F.conv1d, F.conv2d, F.conv3d)
_CONV_TRANSPOSE = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def is_channels_last(t: Tensor) -> bool:
    """Whether `t` would give torch's convolution a channels-last output. One spatial axis never does."""
    if t.dim() < 4:
        return False
    batch, channel, first, *_, final = t.stride()
    return 0 < channel < first and channel <= final <= first <= batch


def empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    if not channels_last or len(shape) < 3:
        return like.new_empty(shape)
    if len(shape) == 3:
        return like.new_empty((shape[0], shape[2], shape[1])).mT
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=_CHANNELS_LAST[len(shape)])


def dense(t: Tensor, channels_last: bool) -> Tensor:
    if not channels_last:
        return t.contiguous()
    return to_channels_last(t) if t.dim() == 3 else t.contiguous(memory_format=_CHANNELS_LAST[t.dim()])


def to_channels_last(t: Tensor) -> Tensor:
    """`dense(t, channels_last=True)` in a form that also works under `vmap`."""
    return t.movedim(1, -1).contiguous().movedim(-1, 1)


def join(terms: Sequence[Tensor], groups: int, channels_last: bool) -> Tensor:
    """The expansion, in differentiable torch."""
    if len(terms) == 1:
        return terms[0]
    if groups == 1:
        return torch.cat(list(terms), 1)
    if channels_last:
        grouped = [term.movedim(1, -1).unflatten(-1, (groups, -1)) for term in terms]
        return torch.cat(grouped, -1).flatten(-2).movedim(-1, 1)
    return torch.cat([term.unflatten(1, (groups, -1)) for term in terms], 2).flatten(1, 2)


def by_group(weight: Tensor, terms: int, geometry: Geometry) -> Tensor:
    """`weight` in the expansion's order. Only a transposed one with groups is not: it is (term, group, channel)."""
    return _swap(weight, terms, geometry.groups) if geometry.transposed else weight


def by_term(weight: Tensor, terms: int, geometry: Geometry) -> Tensor:
    """The inverse of `by_group`."""
    return _swap(weight, geometry.groups, terms) if geometry.transposed else weight


def _swap(weight: Tensor, outer: int, inner: int) -> Tensor:
    if outer == 1 or inner == 1:
        return weight
    return weight.unflatten(0, (outer, inner, -1)).transpose(0, 1).flatten(0, 2)


def filters(terms: int, geometry: Geometry, weight: Tensor) -> Sequence[Tensor]:
    """The weights of torch's convolutions: one for the whole expansion, or one for each term where that is quicker."""
    groups, transposed = geometry.groups, geometry.transposed
    n_in, n_out = geometry.channels(weight.shape, terms)
    # Joined, a depthwise layer would be a grouped one, and far slower. Otherwise joining is a copy of the terms
    # against a sum of the outputs; it loses where there is little else to do, or oneDNN must reorder a huge weight.
    sums_cheaply = weight.is_cpu and weight.itemsize > 2 and groups == 1 and not transposed and n_in >= 16
    joins_badly = (
        sums_cheaply and n_out <= n_in and (weight.shape[2:].numel() == 1 or weight.numel() > 1 << 22)
    )
    if (groups > 1 and n_in == groups) or joins_badly:
        return weight.chunk(terms, 0 if transposed else 1)
    return [by_group(weight, terms, geometry)]


def operands(
    terms: Sequence[Tensor], geometry: Geometry, channels_last: bool, weights: Sequence[Tensor]
) -> list[Tensor]:
    """What each of the `filters` is convolved with."""
    inputs = terms if len(weights) > 1 else [join(terms, geometry.groups, channels_last)]
    return [cast(e, weights[0].dtype) for e in inputs]


def total(
    geometry: Geometry,
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    bias: Tensor | None,
    channels_last: bool = False,
) -> Tensor:
    """The sum of the convolutions of `inputs` with `weights`, and the bias."""
    y = convolve(geometry, inputs[0], weights[0], bias, channels_last)
    for e, weight in zip(inputs[1:], weights[1:]):
        more = convolve(geometry, e, weight, None, channels_last)
        y = y + more if torch.is_grad_enabled() else y.add_(more)  # selective checkpointing may be keeping y
    return y


def reference(
    basis: Basis, geometry: Geometry, channels_last: bool, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """The whole layer, in differentiable torch."""
    weights = filters(basis.size, geometry, weight)
    y = total(
        geometry, operands(basis.torch.terms(widen(x)), geometry, channels_last, weights), weights, bias
    )
    # A slice of the weight may have lost its layout.
    return to_channels_last(y) if channels_last and not is_channels_last(y) else y


def convolve(
    geometry: Geometry, e: Tensor, weight: Tensor, bias: Tensor | None, channels_last: bool = False
) -> Tensor:
    """torch's convolution. `channels_last` says that `e` is channels-last, which torch heeds only with two axes or more."""
    stride, dilation, padding, extra, groups, transposed = geometry
    if channels_last and len(stride) == 1:
        return convolve(geometry.with_unit_axis(), e.unsqueeze(2), weight.unsqueeze(2), bias).squeeze(2)
    if transposed:
        return _CONV_TRANSPOSE[len(stride) - 1](e, weight, bias, stride, padding, extra, groups, dilation)
    return _CONV[len(stride) - 1](_lengthened(e, extra), weight, bias, stride, padding, dilation, groups)


def gradients(
    geometry: Geometry,
    needs: Sequence[bool],
    dy: Tensor,
    e: Tensor,
    weight: Tensor,
    channels_last: bool = False,
) -> list[Tensor]:
    """The gradients of `convolve` that `needs` asks for. That of `e` reads only its shape and layout."""
    stride, dilation, padding, extra, groups, transposed = geometry
    if channels_last and len(stride) == 1:
        *found, db = gradients(
            geometry.with_unit_axis(), needs, dy.unsqueeze(2), e.unsqueeze(2), weight.unsqueeze(2)
        )
        return [*(grad.squeeze(2) if need else grad for grad, need in zip(found, needs)), db]
    padded, extra = (e, extra) if transposed else (_lengthened(e, extra), (0,) * len(extra))
    g, dw, db = torch.ops.aten.convolution_backward.default(
        dy, padded, weight, dy.shape[1:2], stride, padding, dilation, transposed, extra, groups, needs
    )
    return [g[tuple(map(slice, e.shape))] if needs[0] and padded is not e else g, dw, db]


def _lengthened(e: Tensor, extra: Sequence[int]) -> Tensor:
    """torch pads both ends alike, so what the far end has more of is added here: to f(x), not to x."""
    return F.pad(e, [n for more in extra[::-1] for n in (0, more)]) if sum(extra) != 0 else e
