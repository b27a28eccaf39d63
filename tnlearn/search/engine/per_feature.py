"""Formulas with a coefficient for each feature: their exact fit, and whether they pay."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from tnlearn.compiler.ir import Node, X
from tnlearn.search.engine.curves import FeatureCurves
from tnlearn.search.engine.data import Data
from tnlearn.search.engine.design import Design
from tnlearn.search.engine.factor import Factor
from tnlearn.search.engine.least_squares import EXACT, cost_of_weights, criterion, stepwise
from tnlearn.search.engine.terms import cost_of, in_order
from tnlearn.search.formula import Formula, Pair, Projections, best_of_each_size, pair_columns

_PAIRS = 2048  # the most that weights are picked among
_WORK = 1 << 33  # rows times pairs squared, past which they are picked on a sample
_SHARE = 0.25  # of the error that is left; a term that explains so much is always kept
_POLISHED = 32  # the most features of a formula whose inner constants are tuned on the rows


def fit_projections(
    subsets: Sequence[Sequence[Node]],
    data: Data,
    curves: FeatureCurves,
    rng: np.random.Generator,
    alpha: float = 0.0,
) -> list[Projections | None]:
    """The fit of each subset of terms. A weight that does not pay for itself is 0, and a term needs one that does."""
    pairs = _pairs({term for subset in subsets for term in subset}, curves)
    sample = data.sample(max(8 * len(pairs), _WORK // len(pairs) ** 2), rng)
    factor = pair_factor(pairs, sample)
    units = np.where(factor.spreads > 100 * factor.noise, factor.spreads, np.inf)
    units[len(pairs) :] = factor.total**0.5 or 1
    columns = factor.matrix[1:, 1:] / units
    gram, picks = columns.T @ columns, []
    for subset in subsets:
        among = [i for i, (term, _) in enumerate(pairs) if term in subset]
        kept = [*among, *range(len(pairs), len(gram))]
        chosen = stepwise(gram[np.ix_(kept, kept)], data.outputs, data.features, sample.effective_rows)
        picks.append([pairs[among[i]] for i in chosen])
    if sample is not data and any(picks):
        picked = {pair for pick in picks for pair in pick}
        pairs = [pair for pair in pairs if pair in picked]
        factor = pair_factor(pairs, data)
    places = {pair: i for i, pair in enumerate(pairs)}
    return [_formula(pick, [places[pair] for pair in pick], factor, alpha) for pick in picks]


def with_x(subsets: Iterable[Sequence[Node]], most: int) -> list[tuple[Node, ...]]:
    """The subsets, x alone, and each subset with x if there is room: the curves leave out features that are only straight."""
    forms = (form for subset in ([], *subsets) for form in (subset, [X, *subset]))
    return [form for form in dict.fromkeys(tuple(in_order(form)) for form in forms) if 0 < len(form) <= most]


def criterion_of(formula: Formula | Projections, data: Data) -> float:
    """The `criterion` of a formula of either form."""
    cost, rows = sum(map(cost_of, formula.nodes)), data.effective_rows
    if isinstance(formula, Projections):
        cost += cost_of_weights(int(formula.used.sum()), data.features, rows)
    return float(criterion(max(1 - formula.r2, EXACT), cost, rows))


def ranked(formulas: Iterable[Projections | None], data: Data, curves: FeatureCurves) -> list[Projections]:
    """The best formula at each size, the best of all first.

    A layer gives a term a weight for every feature that can bend, however few use it here. So each term but x must also
    earn the BIC's price of all those weights, or else explain a share of what is left.
    """
    rows = data.effective_rows
    price = min(int(curves.bends.sum()) * math.log(rows + 1), -rows * math.log(1 - _SHARE))

    def in_a_layer(formula: Projections) -> float:
        return criterion_of(formula, data) + price * len(set(formula.nodes) - {X})

    return best_of_each_size(sorted(filter(None, formulas), key=in_a_layer))


def polishing_design(formulas: Iterable[Projections], curves: FeatureCurves) -> Design | None:
    """The exact problem for the inner constants of these formulas, which the curves only come near; if it is small."""
    features = np.flatnonzero(np.any([formula.used.any(0) for formula in formulas], axis=0))
    if curves.data.outputs > 1 or not 0 < len(features) <= _POLISHED:
        return None
    return Design.per_feature(curves.data, features)


def _pairs(terms: set[Node], curves: FeatureCurves) -> list[Pair]:
    """x comes first, since it wins ties. On two values any term is x, and the likeliest features go first."""
    straight = curves.by_slope.tolist()
    if X not in terms:
        return [(term, j) for term in in_order(terms) for j in straight[: _PAIRS // len(terms)]]
    pairs, others = [(X, j) for j in straight[: _PAIRS * 3 // 4]], in_order(terms - {X})
    bending = curves.by_bend[: (_PAIRS - len(pairs)) // len(others)].tolist() if others else []
    return pairs + [(term, j) for term in others for j in bending]


def pair_factor(pairs: Sequence[Pair], data: Data, split: Sequence[Data] = ()) -> Factor:
    return Factor(pair_columns(pairs), len(pairs), data, split)


def _formula(pairs: Sequence[Pair], columns: list[int], factor: Factor, alpha: float) -> Projections | None:
    if not factor.finite[columns].all() or (fit := factor.solve(columns, alpha)) is None:
        return None
    data, nodes = factor.data, in_order(term for term, _ in pairs) or [X]
    weights = np.zeros((len(nodes), data.outputs, data.features))
    for (term, feature), values in zip(pairs, fit.coefficients.T):
        weights[nodes.index(term), :, feature] = values
    if data.outputs > 1:
        return Projections(tuple(nodes), weights, fit.intercepts, fit.r2, fit.mse)
    return Projections(tuple(nodes), weights[:, 0], float(fit.intercepts[0]), fit.r2, fit.mse)
