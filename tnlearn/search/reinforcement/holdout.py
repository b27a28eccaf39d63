"""The validation R² of many subsets of a fixed basis at once."""

from typing import Any

import numpy as np

from tnlearn.search.engine.factor import Factor
from tnlearn.search.engine.least_squares import RESOLUTION
from tnlearn.search.reinforcement.arrays import Arrays


class Holdout:
    """Fits ridge regressions with the penalty `alpha` to the first part of `factor`, and scores them on the second.

    The factor has the same number of columns for each of so many `terms`, one term after another.
    """

    def __init__(self, factor: Factor, terms: int, alpha: float) -> None:
        (train, test), width, arrays = factor.parts, factor.width, Arrays.on(factor.data.device)
        self.terms, self.arrays = terms, arrays
        masses = np.square(factor.parts[:, 0, 0])
        train, test = train[1:, 1:], test[:, 1:] - np.outer(test[:, 0], train[0, 1:] / train[0, 0])
        norms = np.linalg.norm(train, axis=0)
        norms[width:] = np.linalg.norm(norms[width:])
        norms[norms <= factor.noise] = np.inf
        # Column 0 is no term.
        train, test = (np.pad(part / norms, ((0, 0), (1, 0))) for part in (train, test))
        ridge = np.maximum(np.r_[1, factor.penalties(alpha) / norms[:width] ** 2], RESOLUTION)
        gram, columns = train.T @ train, np.arange(1, width + 1).reshape(terms, -1)
        self.gram, self.shares, self.ridge = arrays(gram), arrays(gram[:, 1 + width :]), arrays(ridge)
        self.test, self.y = arrays(test.T), arrays(test.T[1 + width :])
        self.columns = arrays(np.vstack([0 * columns[:1], columns]))
        total = float(np.square(test[1:, 1 + width :]).sum())
        self.total = total if total > 1e-24 else masses[1] / masses[0]  # one row has no variance of its own

    def r2(self, subsets: Any) -> Any:
        """For each column of (places, subsets), in which i is term i - 1 and 0 is no term."""
        xp, columns = self.arrays.xp, self.columns[subsets.T].reshape(subsets.shape[1], -1)
        gram, own = self.gram[columns[:, :, None], columns[:, None]], list(range(columns.shape[1]))
        gram[:, own, own] += self.ridge[columns]
        residuals = xp.linalg.solve(gram, self.shares[columns]).mT @ self.test[columns] - self.y
        return 1 - (residuals * residuals).sum((1, 2)) / self.total

    def r2_of(self, terms: list[int]) -> float:
        """For one subset of the terms, which are numbered from 0."""
        return float(self.r2(self.arrays(1 + np.array(terms)[:, None]))[0])
