"""`refit`: the same curves in another basis, such as a spline on a finer grid."""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tnlearn.errors import InputError
from tnlearn.modules.base import restart_learned
from tnlearn.modules.curves.edges import EdgeModule, inputs_of_layers
from tnlearn.modules.linear import TNLinear
from tnlearn.neuron import CompiledNeuron, compile

Model = TypeVar("Model", bound=nn.Module)

_ROWS = 1 << 14  # the most inputs that a layer is fitted on
_ELEMENTS = 1 << 21  # of the features that are solved together
_FILLER = 1e-4  # the weight of the points between the inputs, beside that of the inputs


@torch.no_grad()
def refit(layer: Model, expression: str | Sequence[str] | CompiledNeuron, x: Any) -> Model:
    """A new layer with the terms of `expression`, whose curves are fitted by least squares to those of `layer`.

    Each edge is fitted by itself, on the values that its input takes in `x`. Where those leave the weights open,
    the new curve follows the old one across the gaps, and a term that both layers have keeps its weights.
    Learned parameters of the same name and shape are copied. `layer` is not changed.

    Args:
        layer: a `TNLinear` or a convolution. Or a model, of which a copy is returned with all such layers refitted.
        x: an input of `layer`, or for a model a tuple of its arguments.

    Raises:
        ValueError: for a neuron with products of projections, or a term that is not finite on `x`.

    >>> coarse, x = TNLinear(2, 5, "silu(x) + bspline(x, 5)"), torch.rand(200, 2) * 2 - 1
    >>> fine = refit(coarse, "silu(x) + bspline(x, 20)", x)
    >>> torch.allclose(fine(x), coarse(x), atol=1e-5)
    True
    """
    neuron, inputs = compile(expression), inputs_of_layers(layer, x, _ROWS)
    return copy.deepcopy(layer, {id(old): _refitted(old, neuron, rows) for old, rows in inputs.items()})


def _refitted(old: EdgeModule, neuron: CompiledNeuron, rows: Tensor) -> EdgeModule:
    new = old._with_neuron(neuron).to_empty(device=old.weight.device).train(old.training)
    restart_learned(neuron, new.inner)
    for name, parameter in new.inner.items():
        if name in old.inner and old.inner[name].shape == parameter.shape:
            parameter.copy_(old.inner[name]).requires_grad_(old.inner[name].requires_grad)
    # A convolution pads its terms with zeros, so a constant of one edge cannot move into the bias.
    has_constant = isinstance(old, TNLinear) and old.bias is not None
    weights = _fitted_weights(old, new, rows, has_constant)
    for block, values in zip(new.term_weights(), new._as_twins(weights[: neuron.blocks])):
        block.copy_(values)
    new.weight.requires_grad_(old.weight.requires_grad)
    if old.bias is not None:
        new.bias.copy_(old.bias + weights[-1].sum(0) if has_constant else old.bias)
        new.bias.requires_grad_(old.bias.requires_grad)
    return new


def _fitted_weights(old: EdgeModule, new: EdgeModule, rows: Tensor, has_constant: bool) -> Tensor:
    """The weights of `new`, as (blocks, inputs, edges of one input). With `has_constant`, that is one more block."""
    old_weights, blocks = old._edge_weights().double(), len(new._edge_weights())
    steps = torch.linspace(0, 1, 4 * max(blocks, 16), dtype=rows.dtype, device=rows.device)
    points = torch.cat([rows, torch.lerp(*rows.aminmax(dim=0), steps[:, None])])
    shares = torch.cat([rows.new_ones(len(rows)), torch.full_like(steps, _FILLER * len(rows) / len(steps))])
    width, solved = max(1, _ELEMENTS // (len(points) * (len(old_weights) + blocks + 1))), []
    for start in range(0, rows.shape[1], width):
        some = slice(start, start + width)
        before, after = (_terms(layer, points, some, len(rows)) for layer in (old, new))
        constant = [torch.ones_like(after[:, :1])] if has_constant else []
        functions = torch.cat([after, *constant, before], 1).mul_(shares.sqrt())
        sizes = [blocks + len(constant), len(old_weights)]
        kept = _shared_terms(*functions[..., len(rows) :].split(sizes, 1))
        # Of equal fits, the one with the smallest weights is taken. Scaled up, a weight is the last to change:
        # that suits the kept terms, the constant, and high powers, which would otherwise drown the others.
        scales = functions[:, : sizes[0]].abs().amax(2).clamp_min(1) * (1 + 30 * kept.any(2))
        scales[:, blocks:] *= 30
        # The triangle of a QR decomposition gives the same fit as all the points do.
        after, before = torch.linalg.qr(functions.mT, mode="r").R.split(sizes, 2)
        targets = old_weights[:, some].transpose(0, 1)
        change = _least_squares(after / scales[:, None], before - after @ kept, targets)
        solved.append(kept @ targets + change / scales[..., None])
    return torch.cat(solved).transpose(0, 1)


def _shared_terms(after: Tensor, before: Tensor) -> Tensor:
    """1 where a new function is the first that equals an old one, and else 0, as (features, new, old)."""
    same = (torch.cdist(after, before, p=torch.inf) == 0) & before.any(2)[:, None]
    return (same & (same.cumsum(1) == 1)).double()


def _terms(layer: EdgeModule, points: Tensor, some: slice, given: int) -> Tensor:
    """Each block's function of some features: (features, blocks, points). The first `given` points must be valid."""
    inner = {name: parameter[..., some].double() for name, parameter in layer.inner.items()}
    terms = layer.neuron.expand(points[:, some], inner).unflatten(1, (layer.neuron.blocks, -1))
    if not torch.stack(terms[:given].aminmax()).isfinite().all():
        raise InputError(f"a term of '{layer.symbolic_expression}' is not finite on the layer's inputs")
    return terms.nan_to_num(0, 0, 0).permute(2, 1, 0)


def _least_squares(design: Tensor, functions: Tensor, weights: Tensor) -> Tensor:
    """For each feature, w such that `design @ w` is near `functions @ weights`.

    Terms often nearly depend on one another, as silu(x) does on a fine spline, and the exact solution then has
    huge weights that cancel. So such directions are dropped, as long as that adds under 20% to the squared error.
    """
    u, s, vh = torch.linalg.svd(design, full_matrices=False)
    inside = u.mT @ functions
    outside = functions - u @ inside
    least = (outside.mT @ outside @ weights * weights).sum((1, 2))
    wanted = inside @ weights
    costs = wanted.square().sum(2).flip(1).cumsum(1).flip(1)  # of dropping a direction and all weaker ones
    dropped = (s <= 1e-10 * s[:, :1]) | ((s < 1e-4 * s[:, :1]) & (costs <= 0.2 * least[:, None]))
    return vh.mT @ (s.reciprocal().masked_fill(dropped, 0)[..., None] * wanted)
