"""Each feature's effect on y as a curve, on which terms with a coefficient for each feature are quickly scored.

Fitting such a candidate to the rows would cost the square of the features. But once one flexible additive model
has told their effects apart, each curve is a small problem of its own, and only those that bend tell terms apart.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tnlearn.compiler.backends.bytecode import Floats, Integers, encode
from tnlearn.compiler.ir import Node, X
from tnlearn.ops.population import values_at
from tnlearn.search.engine.data import Data
from tnlearn.search.engine.design import Design
from tnlearn.search.engine.least_squares import EXACT, centre, criterion, cross_validated_ridge, standardise
from tnlearn.search.engine.scoring import Scorer
from tnlearn.search.engine.terms import cost_of, in_order
from tnlearn.search.formula import BaseFormula

_CURVES, _POINTS, _KNOTS = 16, 32, 12
_LINES = 256  # the most features that the additive model gives a straight line
_COSINES = 12  # of a feature's ranks, with which a residual is searched for a pattern
_BEAM = 24


class FeatureCurves:
    """The effects of the features in a sample of `data`.

    Attributes:
        bends: whether each feature has more than two values there.
    """

    def __init__(self, data: Data, rng: np.random.Generator) -> None:
        self.data = data.sample(min(8192, max(2048, 65536 // data.features)), rng)
        self.x, self.y, self.roots = self.data.inputs(), self.data.targets(), self.data.unit_roots()
        self.order = torch.from_numpy(self.x.cpu().numpy().argsort(1)).to(data.device)

    def leave_a_pattern(self, formula: BaseFormula) -> bool:
        """Whether what `formula` leaves of y may depend on some feature. If not, shared coefficients suffice."""
        if 1 - formula.r2 < EXACT or self.data.features == 1:
            return False
        residuals = self.y - (formula(self.x) - self.data.centre) / self.data.scale
        gains, features = self._gains(centre(residuals, self.roots)), self.data.features
        one_stands_out = gains.max() > 2 * math.log(gains.numel()) + 6
        many_add_up = gains[:, :2].sum(0).max() > features + 3.5 * math.sqrt(2 * features) + 2
        # Where few rows have most of the weight, no pattern could stand out.
        cannot_tell = self.data.effective_rows < max(32, len(self.data) / 4)
        return bool(one_stands_out or many_add_up or cannot_tell)

    def _gains(self, residuals: Tensor) -> Tensor:
        """(features, cosines): what each cosine of each feature's ranks explains. For noise, that is 1."""
        rows, scores = len(self.data), residuals * self.roots
        angles = torch.outer(torch.arange(rows).to(scores) + 0.5, torch.arange(1, _COSINES + 1).to(scores))
        cosines = (angles * (math.pi / rows)).cos()
        gains = sum((score[self.order] @ cosines).square() for score in scores)
        return (2 * gains / scores.square().sum()).nan_to_num(0, 0)

    @cached_property
    def bends(self) -> Tensor:
        return (self.x.take_along_dim(self.order, 1).diff() != 0).sum(1) > 1

    @cached_property
    def _lines(self) -> tuple[Tensor, Tensor]:
        """x and y, standardised. The squares of all targets together sum to 1."""
        x, y = self.x.clone(), centre(self.y.clone(), self.roots)
        standardise(x, self.roots)
        return x, (y / y.norm()).nan_to_num(0, 0, 0)

    @cached_property
    def by_slope(self) -> Integers:
        """The features, from the one whose line explains most."""
        x, y = self._lines
        return (y @ x.T).square().sum(0).argsort(descending=True, stable=True).cpu().numpy()

    @cached_property
    def by_bend(self) -> Integers:
        """The features that can bend, from the one that explains most of what straight lines leave."""
        x, y = self._lines
        lines = x[self._straight([])]
        gains = self._gains(y - cross_validated_ridge(lines, y)[0] @ lines).sum(1)
        order = gains.argsort(descending=True, stable=True)
        return order[self.bends[order]].cpu().numpy()

    @cached_property
    def features(self) -> Integers:
        """Those that the additive model gives a spline."""
        ranked = self.by_bend if len(self.by_bend) else self.by_slope
        return ranked[: min(_CURVES, max(2, len(self.data) // 24))]

    def _straight(self, curved: Sequence[int]) -> list[int]:
        return [j for j in self.by_slope[: min(_LINES, 1 + len(self.data) // 3)].tolist() if j not in curved]

    @cached_property
    def design(self) -> Design:
        """A group of points for each curve."""
        (x, y), features, rows = self._lines, self.features.tolist(), self.data.effective_rows
        splines = self._splines(features)
        columns = torch.cat([splines.flatten(0, 1), x[self._straight(features)]])
        weights, floor = cross_validated_ridge(columns, y)
        weights = weights[:, : splines.shape[:2].numel()].unflatten(1, splines.shape[:2])
        # The points lie closer in the tails, where terms differ most.
        edges = x.new_tensor(_crowded_at_ends(_POINTS + 1))
        at, roots = self._quantiles(features, (edges[1:] + edges[:-1]) / 2), edges.diff().sqrt()
        effects = weights.transpose(0, 1) @ (splines / self.roots).take_along_dim(at[:, None], 2)
        # With several classes, a feature's curves are reduced to the shapes that they have in common.
        _, sizes, shapes = torch.linalg.svd(centre(effects, roots), full_matrices=False)
        best = sizes.flatten().argsort(descending=True, stable=True)[:_CURVES]
        above_noise = sizes.flatten()[best].square() * rows > floor * splines.shape[1] / 4
        best = best[: max(1, int(above_noise.sum()))]
        curves = (sizes[..., None] * shapes).flatten(0, 1)[best]
        points = self.x[features].take_along_dim(at, 1)[best // sizes.shape[1]]
        return Design(
            lambda programs: values_at(programs, points)[:, :, None],
            curves[None],
            roots.expand(1, *curves.shape),
            points,
            rows,
            floor=floor,
            term_cost=1 + len(curves) / math.log(rows + 1),  # AIC's price for each curve
        )

    def _quantiles(self, features: list[int], levels: Tensor) -> Tensor:
        """(features, levels): the row that has each weighted quantile."""
        order = self.order[features]
        places = torch.searchsorted(self.roots.square()[order].cumsum(1), levels.repeat(len(order), 1))
        return order.take_along_dim(places.clamp(max=len(self.data) - 1), 1)

    def _splines(self, features: list[int]) -> Tensor:
        """(features, members, rows): orthogonal cubic splines, the smooth ones larger, so that ridge prefers them."""
        x = self._lines[0][features] / self.roots
        count = min(_KNOTS, max(0, len(self.data) // (4 * len(features)) - 3))
        levels = x.new_tensor(_crowded_at_ends(count + 2)[1:-1])
        knots = x.take_along_dim(self._quantiles(features, levels), 1)
        basis = torch.cat([torch.stack([x, x**2, x**3], 1), (x[:, None] - knots[..., None]).abs() ** 3], 1)
        standardise(basis, self.roots)
        splines, sizes, _ = torch.linalg.svd(basis.mT, full_matrices=False)
        return splines.mT * torch.where(sizes > 1e-9, sizes, 0).pow(0.25)[..., None]

    def best_subsets(self, terms: Sequence[Node], most: int) -> list[tuple[Node, ...]]:
        """The subset of `terms` that fits the curves best at each size, by a beam search. The best comes first."""
        terms, design = in_order(terms), self.design
        programs = encode(terms)
        scorer = Scorer(design, lambda numbers: programs.take(numbers - 1))
        costs = np.array([0, *(0 if term is X else cost_of(term) + design.term_cost - 1 for term in terms)])
        beam, found = np.zeros((1, 0), dtype=np.int64), {}
        for _ in range(min(most, len(terms))):
            grown = {
                tuple(sorted((*old, new)))
                for old in beam.tolist()
                for new in range(1, len(costs))
                if new not in old
            }
            subsets = np.array(sorted(grown))
            scores = criterion(scorer.unexplained(subsets.T), costs[subsets].sum(1), design.rows)
            beam = subsets[scores.argsort(kind="stable")[:_BEAM]]
            found[tuple(terms[number - 1] for number in beam[0])] = scores.min()
        return sorted(found, key=found.__getitem__)


def _crowded_at_ends(count: int) -> Floats:
    """Levels from 0 to 1, for quantiles that lie closer in the tails."""
    return (1 - np.cos(np.linspace(0, math.pi, count))) / 2
