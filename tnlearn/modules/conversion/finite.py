"""Whether a term and its slope are finite on all reals, so that a block of zero weights takes the term out."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from tnlearn.compiler.canonical import read_terms
from tnlearn.compiler.ir import walk
from tnlearn.compiler.loops import is_family
from tnlearn.neuron import CompiledNeuron
from tnlearn.ops.expand import torch_expand

REACH = 65504.0
"""How far from zero terms are tried: the largest float16. In float32, powers up to 8 stay finite there."""


@lru_cache(maxsize=256)
def where_not_finite(term: CompiledNeuron) -> float | None:
    """An x at which `term` is undefined, overflows float64 or has a pole; None if the search finds none."""
    points, poles = _peaks(_value, term, 1.1)
    return _nearest_zero(points, poles | ~_value(term, points).isfinite())


@lru_cache(maxsize=256)
def why_not_finite(term: CompiledNeuron, dtype: torch.dtype) -> str:
    """Where `term` or its slope would give NaN in a layer of `dtype`, and the remedy; "" if nowhere is found."""
    wide = torch.promote_types(dtype, torch.float32)  # terms are computed in this, and then rounded
    name = term.terms[0]
    if (x := where_not_finite(term)) is not None:
        return (
            f"the term {name} is not finite at x = {x:.6g}, where even a zero weight would give NaN; "
            "convert needs terms that are finite on all reals"
        )
    points = _peaks(_value, term, 1.1)[0].to(dtype).to(wide)
    if (x := _nearest_zero(points, ~_value(term, points).to(dtype).isfinite())) is not None:
        wider = "bfloat16 or float32" if dtype == torch.float16 else "float64"
        return (
            f"in {dtype}, the term {name} is not finite at x = {x:.6g}, where even a zero weight would give "
            f"NaN; use a bounded term such as tanh(x)**2 or sin(x), or cast the model to {wider} first"
        )
    points, poles = _peaks(_slope, term, 2)
    finite = _slope(term, points).isfinite() & _slope(term, points.to(wide)).isfinite()
    if (x := _nearest_zero(points, poles | ~finite)) is not None:
        return (
            f"the slope of {name} is not finite at x = {x:.6g}, where one step of training would write NaN "
            "into the weights; use a smooth term, such as sqrt(abs(x) + 1e-3) in place of sqrt(abs(x))"
        )
    return ""


def _members(term: CompiledNeuron, x: Tensor, learned: dict[str, Tensor]) -> Tensor:
    """The term's values, (members, points). Each point is a feature, with learned parameters of its own."""
    return torch_expand(term.basis, x, x.dtype, list(learned.values())).view(term.basis.size, len(x))


def _value(term: CompiledNeuron, x: Tensor) -> Tensor:
    """The size of the largest member, with the learned parameters at their starting values."""
    learned = term.starting_values(x.numel(), x.device, x.dtype)
    return _members(term, x.flatten(), learned).abs().amax(0).view(x.shape)


@torch.inference_mode(False)
@torch.enable_grad()
def _slope(term: CompiledNeuron, x: Tensor) -> Tensor:
    """The size of the largest slope, in x or in a learned parameter."""
    points, learned = x.flatten().clone(), term.starting_values(x.numel(), x.device, x.dtype)
    inputs = [tensor.requires_grad_() for tensor in (points, *learned.values())]
    total = _members(term, points, learned).sum()
    if not total.requires_grad:
        return torch.zeros_like(x)
    return (
        torch.vstack(torch.autograd.grad(total, inputs, materialize_grads=True)).abs().amax(0).view(x.shape)
    )


def _peaks(
    function: Callable[[CompiledNeuron, Tensor], Tensor], term: CompiledNeuron, rise: float
) -> tuple[Tensor, Tensor]:
    """The grid and then the top of each peak of `function`, with a mask of the points that are poles.

    A pole such as that of tan(x) falls between floats, so each peak is narrowed down to adjacent ones. It is
    a pole if it is `rise` times as high there as all around. A family has many peaks, but no pole unless its
    argument has one, so the peaks are those of the argument.
    """

    def size(neuron: CompiledNeuron, x: Tensor) -> Tensor:
        return function(neuron, x).nan_to_num(math.inf, math.inf)

    (node,), grid = read_terms(term.expression), _grid(term)
    searched = CompiledNeuron(node.args[:1]) if is_family(node) else term
    y = size(searched, grid)
    peaks = ((y[1:-1] > y[:-2]) & (y[1:-1] >= y[2:]) & y[1:-1].isfinite()).nonzero()[:, 0]
    low, high = grid[peaks, None], grid[peaks + 2, None]
    steps = torch.linspace(0, 1, 33, dtype=grid.dtype, device=grid.device)
    for _ in range(14):
        points = torch.lerp(low, high, steps)
        best = size(searched, points).argmax(1, keepdim=True)
        low, high = (points.gather(1, (best + side).clamp(0, 32)) for side in (-1, 1))
    tops = points.gather(1, best)[:, 0]
    around = size(term, tops[:, None] * (1 + 1e-10 * (steps[::2] - 0.47))).amax(1)
    poles = size(term, tops) > rise * around + 1
    return torch.cat([grid, tops]), torch.cat([poles.new_zeros(grid.shape), poles])


def _nearest_zero(points: Tensor, chosen: Tensor) -> float | None:
    return min((points[chosen] + 0.0).tolist(), key=abs, default=None)


def _grid(term: CompiledNeuron) -> Tensor:
    """Points on both sides of zero, which include the term's own constants."""
    exact: dict = {"dtype": torch.float64, "device": "cpu"}
    starts = [start for learned in term.description.learned for start in learned.starts]
    constants = torch.tensor([node.value for node in walk(term.basis.nodes)] + starts, **exact).abs()
    spread = torch.logspace(-8, math.log10(REACH), 1024, **exact)
    half = torch.cat([torch.arange(0, 16, 1 / 64, **exact), spread, constants[constants <= REACH]])
    return torch.cat([half, -half]).unique() + 0.0  # no -0.0
