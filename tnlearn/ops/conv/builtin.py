"""torch's own convolution and its gradients, on an expansion whose channels are (group, term, channel)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tnlearn.ops.conv.geometry import Geometry
from tnlearn.ops.expand import torch_terms
from tnlearn.ops.op import cast, needs_plain_torch
from tnlearn.runtime.basis import Basis

_CONV = (F.conv1d, F.conv2d, F.conv3d)
_CONV_TRANSPOSE = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_SMALL_COPY = 1 << 14  # elements; for fewer, a plain copy is quicker than the calls of `in_layout`


def is_channels_last(t: Tensor) -> bool:
    """Whether torch's convolution takes `t` for channels-last. With one spatial axis it never does."""
    if t.dim() < 4:
        return False
    batch, channel, first, *_, final = t.stride()
    return 0 < channel < first and channel <= final <= first <= batch


def has_channels_last(x: Tensor, weight: Tensor) -> bool:
    """Whether the output of torch's convolution of these is channels-last."""
    return is_channels_last(x) or is_channels_last(weight)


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


def in_layout(t: Tensor, channels_last: bool) -> Tensor:
    """`dense`, by the one vectorised transpose that torch has on a CPU: a shuffle of channels-last pixels."""
    by_pixel = t.movedim(1, -1)
    source, target = (t, by_pixel) if channels_last else (by_pixel, t)
    if target.is_contiguous() or not (t.is_cpu and source.is_contiguous()):
        return dense(t, channels_last)
    pixels = source.view(1, 1, t.shape[0], -1).movedim(-1, 1)  # each holds a whole image
    shuffled = torch.channel_shuffle(pixels, t.shape[1] if channels_last else t.shape[2:].numel())
    moved = shuffled.movedim(1, -1).reshape(target.shape)
    return moved.movedim(-1, 1) if channels_last else moved


def rearranged(t: Tensor, channels_last: bool) -> Tensor:
    """`in_layout` for any call under autograd, even a traced or transformed one."""
    if _is_traced(t) or t.numel() < _SMALL_COPY:
        return to_channels_last(t) if channels_last else t.contiguous()
    return in_layout(t, channels_last)


def as_output(y: Tensor, channels_last: bool) -> Tensor:
    """A layer's output, with the strides that torch's convolution gives, from a channels-last `y`."""
    y = rearranged(y, channels_last)
    if not channels_last and y.stride(1) == 1:
        # One channel or one pixel is in both layouts, and the next convolution chooses its own by the strides.
        return y.clone(memory_format=torch.contiguous_format)
    # Autograd forbids a write to a view that was made under no_grad. An unsafe chunk does not count as a view.
    return y if torch.is_grad_enabled() or _is_traced(y) else y.unsafe_chunk(1)[0]


def _is_traced(t: Tensor) -> bool:
    return torch.compiler.is_compiling() or needs_plain_torch(t)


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


def is_depthwise(geometry: Geometry, n_in: int) -> bool:
    """Whether each term needs a convolution of its own. Joined, they would make a grouped one, which is far slower."""
    return 1 < geometry.groups == n_in


def filters(terms: int, geometry: Geometry, weight: Tensor, is_large: bool) -> Sequence[Tensor]:
    """The weights of torch's convolutions: one for the whole expansion, or one for each term where that is quicker."""
    n_in, n_out = geometry.channels(weight.shape, terms)
    apart = is_depthwise(geometry, n_in)
    # To join a large input's terms is much of a 1x1 layer's work, and oneDNN is slow to reorder a huge weight.
    if (is_large and weight.shape[2:].numel() == 1) or weight.numel() > 1 << 22:
        is_plain = geometry.groups == 1 and not geometry.transposed
        apart |= is_plain and weight.is_cpu and weight.itemsize > 2 and n_in >= max(16, n_out)
    return (
        weight.chunk(terms, 0 if geometry.transposed else 1) if apart else [by_group(weight, terms, geometry)]
    )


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
    basis: Basis,
    geometry: Geometry,
    channels_last: bool,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    learned: Sequence[Tensor] = (),
) -> Tensor:
    """The whole layer in differentiable torch, for a sum of terms without families."""
    by_channel = [parameter.view(-1, *[1] * (x.dim() - 2)) for parameter in learned]
    weights = filters(basis.size, geometry, weight, is_large=False)
    inputs = operands(torch_terms(basis, x, by_channel), geometry, channels_last, weights)
    y = total(geometry, inputs, weights, bias)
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


def grad_input(geometry: Geometry, dy: Tensor, e: Tensor, weight: Tensor, channels_last: bool) -> Tensor:
    """The gradient of `e` in `convolve`. It reads only the shape and layout of `e`."""
    g = _gradient(0, geometry, dy, e, weight, channels_last)
    return g if g.shape == e.shape else g[tuple(map(slice, e.shape))]


def grad_weight(geometry: Geometry, dy: Tensor, e: Tensor, weight: Tensor, channels_last: bool) -> Tensor:
    """The gradient of `weight` in `convolve`."""
    return _gradient(1, geometry, dy, e, weight, channels_last)


def _gradient(
    of: int, geometry: Geometry, dy: Tensor, e: Tensor, weight: Tensor, channels_last: bool
) -> Tensor:
    stride, dilation, padding, extra, groups, transposed = geometry
    if channels_last and len(stride) == 1:
        dy, e, weight = dy.unsqueeze(2), e.unsqueeze(2), weight.unsqueeze(2)
        return _gradient(of, geometry.with_unit_axis(), dy, e, weight, False).squeeze(2)
    if not transposed:
        e, extra = _lengthened(e, extra), (0,) * len(extra)
    needs = (of == 0, of == 1, False)
    return torch.ops.aten.convolution_backward.default(
        dy, e, weight, dy.shape[1:2], stride, padding, dilation, transposed, extra, groups, needs
    )[of]


def _lengthened(e: Tensor, extra: Sequence[int]) -> Tensor:
    """torch pads both ends alike, so what the far end has more of is added here: to f(x), not to x."""
    return F.pad(e, [n for more in extra[::-1] for n in (0, more)]) if sum(extra) != 0 else e
