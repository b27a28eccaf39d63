"""The validation R² of many subsets of a fixed basis at once, from two Gram matrices."""

import math
from collections.abc import Iterable

import numpy as np

from tnlearn.compiler.backends.bytecode import Floats, Integers
from tnlearn.compiler.ir import Node
from tnlearn.search.engine.data import Data
from tnlearn.search.engine.finalists import Finalists
from tnlearn.search.engine.least_squares import solve


class Holdout:
    """Fits ridge regressions with the penalty `alpha`, and scores them on a random `share` of the rows.

    Attributes:
        ridge: the penalty on each of the finalists' scaled columns.
    """

    def __init__(
        self, terms: Iterable[Node], data: Data, share: float, alpha: float, rng: np.random.Generator
    ) -> None:
        held = min(math.ceil(share * len(data)), len(data) - 1)
        self.held_out, fitted = np.split(rng.permutation(len(data)), [held])
        self.finalists = finalists = Finalists(terms, data, [data.take(fitted), data.take(self.held_out)])
        # A column of less than unit variance is penalised as if scaled up to it, or small units would erase it.
        deviations = finalists.spreads[:-1] / math.sqrt(len(data))
        self.ridge = alpha * np.minimum(1 / finalists.scales, deviations) ** 2

        train, test = finalists.parts
        train, test = train[1:, 1:], test[:, 1:] - np.outer(test[:, 0], train[0, 1:] / train[0, 0])
        norms = np.linalg.norm(train, axis=0)
        norms[norms <= finalists.noise] = np.inf
        # Column 0 is no term.
        train, test = (np.pad(part / norms, ((0, 0), (1, 0))) for part in (train, test))
        self.train = train.T @ train + np.diag(np.r_[0, self.ridge / norms[:-1] ** 2, 0])
        self.test = test
        # One held-out row has no variance of its own.
        self.total = float(np.square(test[1:, -1]).sum()) if held > 1 else 0.0
        self.total = self.total if self.total > 1e-24 else held / len(fitted)

    def r2(self, subsets: Integers) -> Floats:
        """For each column of (places, subsets), in which i is term i - 1 of the finalists and 0 is no term."""
        columns = np.vstack([subsets, np.full_like(subsets[:1], -1)])
        weights = solve(self.train[columns[:, None], columns])
        residuals = (self.test[:, subsets] * weights).sum(1) - self.test[:, -1:]
        return 1 - np.square(residuals).sum(0) / self.total
