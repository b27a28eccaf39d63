"""The final choice among a few terms with shared coefficients: a beam search over their subsets, on all rows."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from tnlearn.compiler.backends.bytecode import Floats, encode
from tnlearn.compiler.ir import Node, X
from tnlearn.ops.population import row_sums
from tnlearn.search.engine.data import Data
from tnlearn.search.engine.factor import Factor
from tnlearn.search.engine.least_squares import criterion
from tnlearn.search.engine.terms import cost_of, in_order
from tnlearn.search.formula import Formula

Subset = tuple[int, ...]

_BEAM = 64
_FEW = 14  # terms, among which a beam of that width misses next to nothing


class Finalists:
    """Least squares for the subsets of `terms`, each of which is summed over the features. `split` is `Factor`'s."""

    def __init__(self, terms: Iterable[Node], data: Data, split: Sequence[Data] = ()) -> None:
        self.terms, self.data = in_order(terms), data
        self.costs = np.array([cost_of(term) for term in self.terms])
        self.factor = Factor(partial(row_sums, encode(self.terms)), len(self.terms), data, split)
        self.fits: dict[Subset, float] = {}  # the criterion of each subset that `explore` has met

    def select(self, most: int, quick: bool = False) -> None:
        """Explore all terms, and then few at a time: among many lookalikes, a beam can lose the plain ones."""
        self.explore(most)
        if len(self.terms) > _FEW:
            plain = np.argsort(self.costs, kind="stable")[:_FEW].tolist()
            leaders = sorted(self.fits, key=self.fits.__getitem__)[: 1 if quick else 4]
            for among in (plain, *leaders):
                self.explore(most, among)
            if leaders and not quick:
                self.explore(most, {*plain, *leaders[0]})

    def explore(self, most: int, among: Iterable[int] | None = None) -> None:
        """Fill `fits` by a beam search over the subsets of up to `most` terms."""
        terms = sorted(range(len(self.terms)) if among is None else among)
        subsets: list[Subset] = [()]
        exact = (10 * self.factor.noise[-1]) ** 2
        # For each subset in the beam, the part of every column that it leaves unexplained.
        rest, costs = self.factor.matrix[None, 1:, 1:][..., [*terms, -1]].copy(), np.zeros(1)
        most = min(most, max(1, len(self.data) - 2))  # with the constant, one more would fit any y
        for _ in range(most if self.factor.total else 0):
            norms = np.sqrt(_dots(rest, rest)[:, :-1])
            fresh = norms > self.factor.noise[terms]
            directions = rest[..., :-1] / np.where(fresh, norms, np.inf)[:, None]
            residuals = rest[..., -1:] - directions * _dots(rest[..., -1:], directions)[:, None]
            squares = np.maximum(_dots(residuals, residuals), exact)
            totals = costs[:, None] + self.costs[terms]
            scores = criterion(squares, totals, self.data.effective_rows)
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

    def prefer_x_to_noise(self) -> None:
        """If no subset pays for itself, x alone wins: a network does better with it than with a term of chance."""
        nothing = criterion(self.factor.total or 1, 0, self.data.effective_rows)
        if X not in self.terms or min(self.fits.values(), default=nothing) <= nothing:
            return
        if self.factor.spreads[plain := self.terms.index(X)] > self.factor.noise[plain]:
            self.fits[plain,] = nothing

    def ranked(self, alpha: float = 0.0) -> list[Formula]:
        """The best formula at each size that was explored, the best of all first. `alpha` is the ridge penalty."""
        best: dict[int, Formula] = {}
        for subset in sorted(self.fits, key=self.fits.__getitem__):
            if len(subset) not in best and (formula := self.formula(subset, alpha)):
                best[len(subset)] = formula
        if not best:  # y is constant, or every term is
            flat = self.factor.solve([])
            assert flat is not None
            best[1] = Formula((X,), (0.0,), float(flat.intercepts[0]), float(not self.factor.total), flat.mse)
        return list(best.values())

    def fit_all(self, terms: Iterable[Node]) -> Formula | None:
        """The fit of `terms`, but for those that the others make needless; None if one is not finite."""
        among = sorted(set(map(self.terms.index, terms)))
        self.fits = {}
        self.explore(len(among), among)
        return max(self.ranked(), key=lambda it: len(it.nodes)) if self.factor.finite[among].all() else None

    def formula(self, subset: Subset, alpha: float = 0.0) -> Formula | None:
        """The fit of these terms, if its coefficients are finite."""
        if (fit := self.factor.solve(subset, alpha)) is None:
            return None
        nodes = tuple(self.terms[term] for term in subset)
        return Formula(nodes, tuple(fit.coefficients[0].tolist()), float(fit.intercepts[0]), fit.r2, fit.mse)


def _dots(first: Floats, second: Floats) -> Floats:
    """Of the columns of two (subsets, rows, columns) arrays."""
    return np.asarray(np.einsum("src,src->sc", first, second))
