"""The last word on a few terms: all rows are reduced to one QR factor, on which any subset is fitted exactly.

A Gram matrix squares the condition number, which is too much for powers of features that lie far from zero.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from scipy.linalg import solve_triangular

from tnlearn.compiler.backends.bytecode import Floats, encode
from tnlearn.compiler.ir import Node, X
from tnlearn.ops.population import row_sums
from tnlearn.search.engine.data import Data
from tnlearn.search.engine.least_squares import criterion, triangle
from tnlearn.search.engine.terms import cost_of, in_order
from tnlearn.search.formula import Formula

Subset = tuple[int, ...]

_ROUNDING = 2e-15  # relative to the size of a column
_BEAM = 64
_FEW = 14


class Finalists:
    """Least squares for the subsets of `terms`, in memory that does not grow with the rows.

    Args:
        split: the rows of `data` in parts, for a caller that needs a factor of each.

    Attributes:
        factor: R for the columns [1, terms, y], each of them shifted and scaled.
        parts: the same for each part.
        finite: whether each term is finite on all rows. The column of one that is not is zero.
    """

    def __init__(self, terms: Iterable[Node], data: Data, split: Sequence[Data] = ()) -> None:
        self.terms, self.data = in_order(terms), data
        self.costs = np.array([cost_of(term) for term in self.terms])
        programs, width = encode(self.terms), len(self.terms) + 2
        factors = torch.zeros((len(split) or 1, width, width), dtype=torch.float64, device=data.device)
        finite = torch.ones(width - 2, dtype=torch.bool, device=data.device)
        scales = shifts = None
        for factor, part in zip(factors, split or [data]):
            for x, y in part.chunks(width):
                sums = row_sums(programs, x)
                if scales is None or shifts is None:  # the first chunk sets the units of all
                    sizes = sums.abs().amax(1, keepdim=True).nan_to_num(0, 0)
                    scales = torch.where(sizes > 1e-300, sizes.log2().floor().exp2(), 1)
                    shifts = (sums / scales).mean(1, keepdim=True).nan_to_num(0, 0, 0)
                stacked = x.new_empty((width, width + len(y)))
                stacked[:, :width], stacked[0, width:], stacked[-1, width:] = factor.T, 1, y
                columns = sums.div_(scales).sub_(shifts)
                finite &= torch.linalg.vector_norm(columns, dim=1) < 1e100
                stacked[1:-1, width:] = columns.index_fill_(0, (~finite).nonzero()[:, 0], 0)
                factor.copy_(torch.linalg.qr(stacked.T, mode="r").R)
        assert scales is not None and shifts is not None
        self.scales, self.shifts, self.finite = (t.flatten().cpu().numpy() for t in (scales, shifts, finite))
        self.parts = factors.cpu().numpy() * np.r_[1, self.finite, 1]
        self.factor = triangle(np.vstack(self.parts))
        # What is left of a column below these norms is rounding.
        levels = np.r_[self.shifts, data.centre / data.scale] * math.sqrt(len(data))
        self.noise = _ROUNDING * np.hypot(np.linalg.norm(self.factor[:, 1:], axis=0), levels) + 1e-150
        self.spreads = np.linalg.norm(self.factor[1:, 1:], axis=0)
        self.fits: dict[Subset, float] = {}  # the criterion of each subset that `explore` has met

    def select(self, most: int) -> None:
        """Explore all terms, and then few at a time: among many lookalikes, a beam can lose the plain ones."""
        self.explore(most)
        if len(self.terms) > _FEW:
            plain = np.argsort(self.costs, kind="stable")[:_FEW].tolist()
            leaders = sorted(self.fits, key=self.fits.__getitem__)[:4]
            for among in (plain, *leaders, *({*plain, *leader} for leader in leaders[:1])):
                self.explore(most, among)

    def explore(self, most: int, among: Iterable[int] | None = None) -> None:
        """Fill `fits` by a beam search over the subsets of up to `most` terms."""
        terms = sorted(range(len(self.terms)) if among is None else among)
        subsets: list[Subset] = [()]
        exact = (10 * self.noise[-1]) ** 2
        # For each subset in the beam, the part of every column that it leaves unexplained.
        rest, costs = self.factor[None, 1:, 1:][..., [*terms, -1]].copy(), np.zeros(1)
        most = min(most, max(1, len(self.data) - 2))  # with the constant, one more would fit any y
        for _ in range(most if self.spreads[-1] else 0):
            norms = np.sqrt(_dots(rest, rest)[:, :-1])
            fresh = norms > self.noise[terms]
            directions = rest[..., :-1] / np.where(fresh, norms, np.inf)[:, None]
            residuals = rest[..., -1:] - directions * _dots(rest[..., -1:], directions)[:, None]
            squares = np.maximum(_dots(residuals, residuals), exact)
            totals = costs[:, None] + self.costs[terms]
            scores = criterion(squares, totals, len(self.data))
            beam: dict[Subset, tuple[int, int]] = {}
            order = np.argsort(scores, axis=None, kind="stable")
            for place in order[fresh.ravel()[order]].tolist():
                parent, term = divmod(place, len(terms))
                if terms[term] not in subsets[parent]:
                    beam.setdefault(tuple(sorted((*subsets[parent], terms[term]))), (parent, term))
                    if len(beam) == _BEAM:
                        break
            if not beam:
                return
            subsets, (parents, added) = list(beam), np.array(list(beam.values())).T
            self.fits.update(zip(subsets, scores[parents, added].tolist()))
            if squares[parents[0], added[0]] <= exact:  # more terms could only fit rounding
                return
            rest, costs = rest[parents], totals[parents, added]
            direction = directions[parents, :, added, None]
            rest -= direction * _dots(direction, rest)[:, None]

    def front(self, ridge: Floats | None = None) -> tuple[list[Formula], Formula]:
        """The best formula at each size that was explored, and the best of those."""
        best: dict[int, Formula] = {}
        for subset in sorted(self.fits, key=self.fits.__getitem__):
            if len(subset) not in best and (formula := self.formula(subset, ridge)):
                best[len(subset)] = formula
        if not best:  # y is constant, or every term is
            squares = float(self.spreads[-1]) ** 2 / len(self.data) * self.data.scale * self.data.scale
            best[1] = Formula((X,), (0.0,), self.data.centre, float(not self.spreads[-1]), squares)
        return [best[size] for size in sorted(best)], next(iter(best.values()))

    def formula(self, subset: Subset, ridge: Floats | None = None) -> Formula | None:
        """The fit of these terms, if its coefficients are finite. `ridge` has a penalty for each column."""
        chosen, data = list(subset), self.data
        design, y = self.factor[:, [0, *(1 + term for term in chosen)]], self.factor[:, -1]
        system = np.column_stack([design, y])
        if ridge is not None:
            system = np.vstack([system, np.pad(np.diag(np.sqrt(ridge[chosen])), ((0, 0), (1, 1)))])
        reduced = triangle(system)
        exact = solve_triangular(reduced[:-1, :-1], reduced[:-1, -1])
        scales, shifts = self.scales[chosen], self.shifts[chosen]

        def squares(weights: Floats) -> float:
            return float(np.square(design @ weights - y).sum())

        # Take the fewest digits that move the fit by under a tenth of its standard error. Where the only noise
        # is that of data saved in float32, a few standard errors give back the round numbers that made it.
        is_exact = squares(exact) < 1e-12 * self.spreads[-1] ** 2
        slack = squares(exact) / max(len(data), 100) * (30 if is_exact else 0.01) + (30 * self.noise[-1]) ** 2
        with np.errstate(all="ignore"):
            for digits in range(4, 18):
                coefficients = np.array([_rounded(c, digits) for c in exact[1:] * data.scale / scales])
                weights = coefficients * scales / data.scale
                level = exact[0] + design[0, 1:] @ (exact[1:] - weights) / design[0, 0]
                offset = data.centre + data.scale * (level - weights @ shifts)
                error = abs(offset / data.scale) * math.sqrt(len(data))
                negligible = error <= 1e-7 * self.spreads[-1] + 10 * self.noise[-1] and error**2 <= slack
                intercept = 0.0 if negligible else _rounded(offset, digits)
                weights = np.r_[level + (intercept - offset) / data.scale, weights]
                if np.square(design @ (weights - exact)).sum() <= slack:
                    break
        if not np.isfinite(weights).all():
            return None
        r2 = 1 - squares(weights) / self.spreads[-1] ** 2
        mse = squares(weights) / len(data) * data.scale * data.scale
        nodes = tuple(self.terms[term] for term in chosen)
        return Formula(nodes, tuple(coefficients.tolist()), intercept, float(r2), mse)


def _dots(first: Floats, second: Floats) -> Floats:
    """Of the columns of two (subsets, rows, columns) arrays."""
    return np.asarray(np.einsum("src,src->sc", first, second))


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}") + 0.0
