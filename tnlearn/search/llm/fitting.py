"""Fits the formulas of a round of replies together: one batch for their constants, and one pass over the rows."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tnlearn.errors import ExpressionError
from tnlearn.search.engine.constants import fit_constants
from tnlearn.search.engine.curves import FeatureCurves
from tnlearn.search.engine.data import Data
from tnlearn.search.engine.design import Design
from tnlearn.search.engine.finalists import Finalists
from tnlearn.search.engine.per_feature import criterion_of, fit_projections, polishing_design
from tnlearn.search.formula import Projections
from tnlearn.search.llm.skeleton import Equation, FilledTerms, Skeleton

_SAMPLE = 4096  # rows on which inner constants are fitted
_TOGETHER = 16  # the most formulas in a batch
_NOT_FINITE = "the formula is not finite on the data"

Outcomes = dict[Skeleton, Equation | str]
"""Each skeleton's fit, or why it has none."""


class Fitter:
    """Fits skeletons to `data` in the `form` that `read_form` gives, from so many `starts`."""

    def __init__(self, data: Data, form: str, starts: int, iterations: int, rng: np.random.Generator) -> None:
        self.data, self.form, self.starts, self.iterations, self.rng = data, form, starts, iterations, rng

    @cached_property
    def design(self) -> Design:
        return Design.shared(self.data.sample(_SAMPLE, self.rng))

    @cached_property
    def curves(self) -> FeatureCurves:
        return FeatureCurves(self.data, self.rng)

    def fit(self, skeletons: Sequence[Skeleton]) -> Outcomes:
        outcomes: Outcomes = {}
        for start in range(0, len(skeletons), _TOGETHER):
            batch = skeletons[start : start + _TOGETHER]
            if self.form != "perfeature":
                self._fit_shared(batch, outcomes)
                batch = [it for it in batch if self.form == "auto" and self._may_gain(outcomes[it])]
            if batch:
                self._fit_per_feature(batch, outcomes)
        return outcomes

    def _may_gain(self, outcome: Equation | str) -> bool:
        return not isinstance(outcome, str) and self.curves.leave_a_pattern(outcome.formula)

    def _fill(
        self, starts: dict[Skeleton, FilledTerms | None], design: Design, outcomes: Outcomes
    ) -> dict[Skeleton, FilledTerms]:
        """The terms of each skeleton that a layer can train with, tuned from those in `starts` or else afresh."""
        templates = [skeleton.template(terms and terms.values) for skeleton, terms in starts.items()]
        tries = 1 if all(starts.values()) else self.starts
        filled, x = {}, self.curves.x if design.of_curves else design.x
        constants = fit_constants(templates, design, tries, self.iterations, self.rng)
        for skeleton, values in zip(starts, constants):
            try:
                filled[skeleton] = skeleton.filled(values, x)
            except ExpressionError as error:
                outcomes.setdefault(skeleton, error.cause)
        return filled

    def _fit_shared(self, skeletons: Sequence[Skeleton], outcomes: Outcomes) -> None:
        if not (filled := self._fill(dict.fromkeys(skeletons), self.design, outcomes)):
            return
        finalists = Finalists((node for terms in filled.values() for node in terms.nodes), self.data)
        for skeleton, terms in filled.items():
            formula = finalists.fit_all(terms.nodes)
            outcomes[skeleton] = skeleton.equation(terms, formula) if formula else _NOT_FINITE

    def _fit_per_feature(self, skeletons: Sequence[Skeleton], outcomes: Outcomes) -> None:
        filled = self._fill(dict.fromkeys(skeletons), self.curves.design, outcomes)
        tuned = {it: formula for it, formula in self._offer(filled, outcomes).items() if it.inner}
        if tuned and (design := polishing_design(tuned.values(), self.curves)):
            self._offer(self._fill({it: filled[it] for it in tuned}, design, outcomes), outcomes)

    def _offer(self, filled: dict[Skeleton, FilledTerms], outcomes: Outcomes) -> dict[Skeleton, Projections]:
        """Fit each with a coefficient for each feature, and put that in `outcomes` if it is better."""
        subsets, fits = [terms.nodes for terms in filled.values()], {}
        formulas = fit_projections(subsets, self.data, self.curves, self.rng) if subsets else []
        for (skeleton, terms), formula in zip(filled.items(), formulas):
            before = outcomes.setdefault(skeleton, _NOT_FINITE)
            if formula:
                fits[skeleton] = formula
                to_beat = math.inf if isinstance(before, str) else criterion_of(before.formula, self.data)
                if criterion_of(formula, self.data) < to_beat:
                    outcomes[skeleton] = skeleton.equation(terms, formula)
        return fits
