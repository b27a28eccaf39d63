"""The torch route of the convolutions: chunks of the batch small enough that the terms stay in the cache."""

from collections.abc import Iterable, Sequence
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tnlearn.ops.conv import builtin
from tnlearn.ops.conv.shape import ConvShape
from tnlearn.ops.op import Grads, cast, widen
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.tiles import cdiv

_CPU_CHUNK = 1 << 20  # elements of the expansion or the output; larger blocks are mapped anew each time
_OTHER_CHUNK = 1 << 26  # off the CPU, chunks only bound the memory
_LANES = 8  # oneDNN works on channels in vectors of at least this many


def _cuts(layer: ConvShape, x: Tensor, weight: Tensor, y_shape: Sequence[int]) -> list[int]:
    """The first image of each chunk but the first."""
    elements = _CPU_CHUNK if x.is_cpu else _OTHER_CHUNK
    # Each chunk reorders the whole weight, so a wide layer needs enough images to pay for that.
    elements = max(elements, 16 * weight.numel())
    chunks = cdiv(max(layer.terms * x.numel(), torch.Size(y_shape).numel()), elements)
    # Threads share a chunk by its images. A lone volume would miss oneDNN, and take many times as long.
    step = max(2, torch.get_num_threads()) if x.is_cpu else 1
    steps = x.shape[0] // step
    chunks = min(chunks, steps)
    return [step * (steps * chunk // chunks) for chunk in range(1, chunks)]


def _has_few_channels(layer: ConvShape, x: Tensor) -> bool:
    """Whether the channels are so few that oneDNN is quicker in channels-last, by more than the transposes cost."""
    few = layer.geometry.groups == 1 and layer.n_in < _LANES and not layer.is_pointwise
    return few and not layer.geometry.transposed and x.is_cpu and x.dtype != torch.float64


def _operands(
    layer: ConvShape, channels_last: bool, terms: Sequence[Tensor], weights: Sequence[Tensor]
) -> list[Tensor]:
    return [
        builtin.in_layout(e, channels_last)
        for e in builtin.operands(terms, layer.geometry, layer.channels_last, weights)
    ]


def forward(basis: Basis, layer: ConvShape, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    geometry, channels_last = layer.geometry, layer.channels_last or _has_few_channels(layer, x)
    weights = [builtin.dense(w, channels_last) for w in builtin.filters(layer.terms, geometry, weight, True)]

    def output(chunk: Tensor) -> Tensor:
        inputs = _operands(layer, channels_last, basis.torch.terms(widen(chunk)), weights)
        return builtin.in_layout(
            builtin.total(geometry, inputs, weights, bias, channels_last), layer.channels_last
        )

    shape = geometry.output_shape(x.shape, weight.shape)
    cuts = _cuts(layer, x, weight, shape)
    if not cuts:
        return output(x).detach()  # autograd forbids a write to an output that is a view
    y = builtin.empty(weight, shape, layer.channels_last)
    for x_chunk, y_chunk in zip(x.tensor_split(cuts), y.tensor_split(cuts)):
        y_chunk.copy_(output(x_chunk))
    return y


def backward(
    basis: Basis, layer: ConvShape, needs: Sequence[bool], dy: Tensor, x: Tensor, weight: Tensor
) -> Grads:
    geometry, few_channels = layer.geometry, _has_few_channels(layer, x)
    channels_last = layer.channels_last or few_channels
    # With one axis, the weight's gradient is the exception: channels-last makes it slower.
    dw_channels_last = layer.channels_last or (few_channels and x.dim() > 3)
    weights = [
        builtin.dense(w, dw_channels_last) for w in builtin.filters(layer.terms, geometry, weight, True)
    ]
    dx_weights = [builtin.dense(_in_whole_vectors(weights[0]), channels_last)] if few_channels else weights

    def shares(x: Tensor, dy: Tensor, dx: Tensor) -> list[Tensor]:
        """Fill a chunk of `dx`. Return its share of the gradient of each of `weights`, then of the bias's."""
        # oneDNN can take as long over this sum as over the weight's gradient.
        db = [widen(dy).sum((0, *range(2, dy.dim())))] if needs[2] else []
        x, dy_in_layout = widen(x), cache(partial(builtin.in_layout, dy))
        if needs[0]:
            grads = (_grad_operand(layer, channels_last, dy_in_layout(channels_last), w) for w in dx_weights)
            terms = _fill_grad_input(basis, layer, x, grads, dx, with_terms=needs[1])
        if not needs[1]:
            return db
        inputs = _operands(layer, dw_channels_last, terms if needs[0] else basis.torch.terms(x), weights)
        dy = dy_in_layout(dw_channels_last)
        dws = [builtin.grad_weight(geometry, dy, e, w, dw_channels_last) for e, w in zip(inputs, weights)]
        return [*map(widen, dws), *db]

    cuts = _cuts(layer, x, weight, dy.shape)
    dx = builtin.empty(x, x.shape, layer.channels_last) if needs[0] else None
    chunks = map(shares, *(t.tensor_split(cuts) for t in (x, dy, x if dx is None else dx)))
    sums = next(chunks)
    for parts in chunks:
        sums = list(map(Tensor.add_, sums, parts))
    db = cast(sums.pop(), weight.dtype) if needs[2] else None
    if not needs[1]:
        return dx, None, db
    if len(sums) > 1:
        dw = torch.cat(sums, 0 if geometry.transposed else 1)
    else:
        dw = builtin.by_term(sums[0], layer.terms, geometry)
    return dx, builtin.dense(cast(dw, weight.dtype), layer.channels_last), db


def _in_whole_vectors(weight: Tensor) -> Tensor:
    """`weight` with zeros for more input channels, since oneDNN is slower on part of a vector than on all of it."""
    return F.pad(weight, (0, 0) * (weight.dim() - 2) + (0, -weight.shape[1] % _LANES))


def _grad_operand(layer: ConvShape, channels_last: bool, dy: Tensor, weight: Tensor) -> Tensor:
    """The gradient of what `weight` is convolved with."""
    shape = (dy.shape[0], layer.geometry.channels(weight.shape, 1)[0], *layer.size)
    g = builtin.grad_input(layer.geometry, dy, builtin.empty(dy, shape, channels_last), weight, channels_last)
    return builtin.in_layout(widen(g), layer.channels_last)


def _fill_grad_input(
    basis: Basis, layer: ConvShape, x: Tensor, grads: Iterable[Tensor], dx: Tensor, with_terms: bool
) -> list[Tensor]:
    """Fill `dx` from the gradients of the operands. Return the terms, if asked, since the two share work."""
    x, dx, *grads = (t.unflatten(1, (layer.geometry.groups, -1)) for t in (x, dx, *grads))
    if len(grads) == 1:
        grads = grads[0].split(layer.n_in, 2)[: layer.terms]
    slope, *terms = basis.torch.both(x, *grads) if with_terms else [basis.torch.backward(x, *grads)]
    dx.copy_(slope)
    return [term.flatten(1, 2) for term in terms]
