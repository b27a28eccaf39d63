"""What the searchers for sums of terms share: the choice between shared coefficients and one for each feature."""

from abc import abstractmethod
from typing import Any

import numpy as np

from tnlearn.inputs.parameters import choice
from tnlearn.search.base import Found, Searcher
from tnlearn.search.engine.curves import FeatureCurves
from tnlearn.search.engine.data import Data
from tnlearn.search.engine.per_feature import criterion_of
from tnlearn.search.proposals import learning_neuron


def read_form(coefficients: Any, data: Data) -> str:
    """The parameter `coefficients` as "auto", "shared" or "perfeature"."""
    form = choice("coefficients", coefficients, ("auto", "shared", "perfeature"))
    if data.outputs > 1 and form == "shared":
        raise ValueError(
            f"y has {data.outputs} classes, which cannot share coefficients; use coefficients='auto'"
        )
    return "perfeature" if data.outputs > 1 else form


class AdditiveSearcher(Searcher):
    """Searches with shared coefficients, and again with one for each feature if that leaves a pattern."""

    coefficients: str

    @abstractmethod
    def _search_shared(self, data: Data, rng: np.random.Generator) -> Found: ...

    @abstractmethod
    def _search_per_feature(self, data: Data, curves: FeatureCurves, rng: np.random.Generator) -> Found: ...

    def _search(self, data: Data, rng: np.random.Generator) -> Found:
        form = read_form(self.coefficients, data)
        if form == "perfeature":
            return self._search_per_feature(data, FeatureCurves(data, rng), rng)
        shared = self._search_shared(data, rng)
        if form == "shared":
            return shared
        curves = FeatureCurves(data, rng)
        if not curves.leave_a_pattern(shared.best):
            return shared
        per_feature = self._search_per_feature(data, curves, rng)
        return min(shared, per_feature, key=lambda found: criterion_of(found.best, data))

    def _neurons(self, data: Data, rng: np.random.Generator) -> list[str]:
        return learning_neurons(self._search_per_feature(data, FeatureCurves(data, rng), rng))


def learning_neurons(found: Found) -> list[str]:
    return [learning_neuron(formula.nodes) for formula in found.proposed]
