"""The linear path past a regressor's network, which follows a trend where the network levels off."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tnlearn.compiler.ir import learned
from tnlearn.compiler.reading.parser import rule, substitute
from tnlearn.estimators.data.columnwise import Columnwise
from tnlearn.estimators.data.robust import edges
from tnlearn.estimators.data.scaling import DECOMPRESSED, Scaling
from tnlearn.estimators.formats import UNRELEASED, check_version
from tnlearn.modules.mlp import TNMLP
from tnlearn.neuron import compile
from tnlearn.runtime.basis import Basis, basis_of

_REACH, _FADES, _GONE = 2.0, 3.0, 5.0  # from an input's mean, in units of its training range
_TAIL = 0.01  # the share of the rows at either end of an input
_EVIDENCE = 9.0  # mean squared errors; chance gains so much in about one tail of a thousand
_PENALTIES = 10.0 ** torch.arange(-4.0, 6.0, 0.5, dtype=torch.float64, device="cpu")
_REWEIGHTINGS = 4

_FADE = f"clamp(({_GONE} - abs(distance))/{_GONE - _FADES}, 0, 1)"
_STRAIGHT = f"minimum(maximum(distance, low), high)*{_FADE}*unit"
_STRAIGHT_AS_GIVEN = Columnwise(_STRAIGHT, distance="(x - centre)/span")
_STRAIGHT_FROM_TAILS = Columnwise(_STRAIGHT, **DECOMPRESSED, distance="(z - centre)/span")
_DECOMPRESSED = Columnwise("z", **DECOMPRESSED)
_HELD = rule("(minimum(maximum(term, least), most) - term_mean)*term_factor")
_HOLDING = ("least", "most", "term_mean", "term_factor")


class Ridge(NamedTuple):
    """A linear fit.

    Attributes:
        misses: each row's targets less their prediction by a fit without that row.
        error: the share of the targets' variance that those are.
    """

    weight: Tensor
    bias: Tensor
    misses: Tensor
    error: float


def ridge(design: Tensor, targets: Tensor, weights: Tensor) -> Ridge:
    """Weighted least squares in float64, with the penalty that has the least leave-one-out error."""
    shares = (weights / weights.sum())[:, None]
    means, target_means = (shares * design).sum(0), (shares * targets).sum(0)
    roots = (shares * len(design)).sqrt()
    a, y = (design - means) * roots, (targets - target_means) * roots
    tall = a.shape[0] >= a.shape[1]
    axes = torch.linalg.eigh(a.T @ a).eigenvectors if tall else torch.linalg.svd(a, full_matrices=False).Vh.T
    rotated = a @ axes  # its columns are orthogonal, so each penalty costs one division
    squares = rotated.square()
    inverses = 1 / (squares.sum(0)[:, None] + _PENALTIES)
    slopes = inverses[..., None] * (rotated.T @ y)[:, None]  # (axes, penalties, targets)
    slack = (1 - shares - squares @ inverses).clamp_min(1e-12)[..., None]
    misses = (y[:, None] - torch.tensordot(rotated, slopes, 1)) / slack
    errors = misses.square().sum((0, 2))
    best = errors.argmin()
    weight = (axes @ slopes[:, best]).T.contiguous()
    bias, error = target_means - weight @ means, float(errors[best] / y.square().sum())
    return Ridge(weight, bias, (misses[:, best] / roots).nan_to_num(0.0), error)


def _reweighted(design: Tensor, targets: Tensor, weights: Tensor, robust: bool) -> tuple[Ridge, Tensor]:
    """A ridge fit and its rows' weights. If it is `robust`, rows that it misses by far weigh little."""
    found, own = ridge(design, targets, weights), weights
    for _ in range(_REWEIGHTINGS if robust else 0):
        misses = (targets - F.linear(design, found.weight, found.bias)).abs().amax(1)
        usual = 2 * misses.median().clamp_min(1e-9)
        own = weights / (1 + (misses / usual) ** 2)
        found = ridge(design, targets, own)
    return found, own


def _misleads(tails: Tensor, found: Ridge, weights: Tensor) -> Tensor:
    """Marks the inputs whose `tails`, a part of the design, clearly make the fit worse on rows that it leaves out."""
    pulls = (weights[:, None] * tails).T @ found.misses
    sizes = weights @ tails.square()
    gains = -(2 * pulls * found.weight.T + sizes[:, None] * found.weight.T.square()).sum(1)
    return gains > _EVIDENCE * (weights @ found.misses.square().sum(1)) / len(weights)


class Trend(nn.Module):
    """A linear function of the network's inputs with their tails straightened, and of any neuron's terms.

    It is fitted before the network, which then learns what is left. It has buffers and no parameters.
    Each input is followed for two of its training ranges from its mean. From three to five it fades out, since
    a value so far away is a sentinel or a slip. It is not followed into a tail whose rows speak against it.
    A term is held within the values that it had in training.
    """

    def __init__(self, expression: str | None, compress: bool, **buffers: Tensor) -> None:
        super().__init__()
        self.neuron, self.compress = compile(expression) if expression else None, compress
        self._keep(**buffers)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "low" not in state["_buffers"]:
            check_version("this pickle", UNRELEASED)
        super().__setstate__(state)

    @classmethod
    def unfitted(cls, x: Tensor, scaling: Scaling, expression: str | None) -> Trend:
        """A trend that has its `design` for inputs such as `x`, of (rows, inputs), and no weights yet."""
        lift = torch.zeros_like(x[0]) if scaling.lift is None else scaling.lift
        z = _DECOMPRESSED(x, {"lift": lift}) if scaling.compress else x
        low, high = torch.tensor([edges(values) for values in z.T.numpy()], dtype=x.dtype).T
        inside = (z >= low) & (z <= high)
        centre, span = (z * inside).sum(0) / inside.sum(0), torch.where(high > low, high - low, 1)
        # The penalty treats scaled inputs alike. It would not know the units of inputs that are as given.
        unit = span if scaling.compress else torch.full_like(span, 4)
        buffers = {"lift": lift, "centre": centre, "span": span, "unit": unit}
        buffers |= {"low": torch.full_like(span, -_REACH), "high": torch.full_like(span, _REACH)}
        trend = cls(expression, scaling.compress, **buffers)
        if trend.neuron:
            terms = torch.cat([trend._straight(x), trend.neuron.expand(x)], -1)
            least, most = terms.aminmax(dim=0)
            factor = torch.where(least == most, 0, 1 / terms.std(0, correction=0))
            trend._keep(least=least, most=most, term_mean=terms.mean(0), term_factor=factor)
        return trend

    def _keep(self, **buffers: Tensor) -> None:
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def _like(self, x: Tensor, *names: str) -> list[Tensor]:
        return [getattr(self, name).to(x) for name in names]

    @property
    def _straightening(self) -> Columnwise:
        return _STRAIGHT_FROM_TAILS if self.compress else _STRAIGHT_AS_GIVEN

    def as_layer(self) -> tuple[Basis, list[Any]] | None:
        """The terms of a linear layer that computes the trend; and its weight, its bias and what those terms learn.

        It is None if the neuron has a family, a learned parameter or a product of projections.
        """
        terms, settings = [self._straightening.term], dict(self._buffers)
        if self.neuron:
            if not (self.neuron.basis.is_sum and self.neuron.basis.is_elementary):
                return None
            held = [*terms, *self.neuron.basis.nodes]
            for k, term in enumerate(held):
                own = {name: learned(f"{name}_{k}", 0) for name in _HOLDING}
                terms.append(substitute(_HELD, {"term": term, **own}))
                settings |= {f"{name}_{k}": self.get_buffer(name).chunk(len(held))[k] for name in _HOLDING}
        basis = basis_of(tuple(terms))
        names = ["weight", "bias", *(parameter.name for parameter in basis.description.learned)]
        return basis, [settings[name] for name in names]

    def _straight(self, x: Tensor) -> Tensor:
        return self._straightening(x, {name: getattr(self, name) for name in self._straightening.settings})

    def design(self, x: Tensor) -> Tensor:
        """What the weights multiply: the straightened inputs, and then with a neuron those and its terms, held."""
        straight = self._straight(x)
        if not self.neuron:
            return straight
        least, most, mean, factor = self._like(x, *_HOLDING)
        terms = torch.cat([straight, self.neuron.expand(x)], -1).clamp(least, most)
        return torch.cat([straight, (terms - mean) * factor], -1)

    def error(self, x: Tensor, targets: Tensor, weights: Tensor) -> float:
        """The `Ridge.error` of a fit with the terms, or infinity if one is not finite on `x`."""
        terms = self.design(x)[:, x.shape[1] :]
        return ridge(terms, targets, weights).error if terms.isfinite().all() else torch.inf

    def fit(self, x: Tensor, targets: Tensor, weights: Tensor, robust: bool) -> None:
        """Set the weights. The slopes that go on past the edges are fitted first, with no term to cancel them."""
        reach = torch.full_like(self.get_buffer("span"), _REACH)
        self._keep(low=-reach, high=reach)
        design = self._straight(x)
        found, own = _reweighted(design, targets, weights, robust)
        if self._cut_tails(design, found, own):
            design = self._straight(x)
            found, _ = _reweighted(design, targets, weights, robust)
        weight, bias = found.weight, found.bias
        if self.neuron:
            left = targets - F.linear(design, weight, bias)
            terms, _ = _reweighted(self.design(x)[:, x.shape[1] :], left, weights, robust)
            weight, bias = torch.cat([weight, terms.weight], 1), bias + terms.bias
        self._keep(weight=weight, bias=bias)

    def _cut_tails(self, design: Tensor, found: Ridge, weights: Tensor) -> bool:
        """Hold each input where a tail that misleads the fit begins. Returns whether there was one."""
        rank = int(_TAIL * len(design)) + 1
        ends = np.partition(design.numpy(), (rank - 1, -rank), axis=0)[[rank - 1, -rank]]
        first, last = torch.from_numpy(ends)
        below = _misleads((design - first).clamp(max=0), found, weights)
        above = _misleads((design - last).clamp(min=0), found, weights)
        low, high, unit = self._like(design, "low", "high", "unit")
        self._keep(low=torch.where(below, first / unit, low), high=torch.where(above, last / unit, high))
        return bool(below.any() or above.any())

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(self.design(input), *self._like(input, "weight", "bias"))

    def plain(self) -> dict[str, Any]:
        """The arguments that make this trend again."""
        buffers = {name: tensor.cpu() for name, tensor in self.named_buffers(remove_duplicate=False)}
        return {"expression": self.neuron and self.neuron.expression, "compress": self.compress, **buffers}


class TrendMLP(TNMLP):
    """A `TNMLP` whose outputs are added to those of its `trend`."""

    trend: Trend

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) + self.trend(input)
