"""After training: each member's score on rows that it did not train on, and its weight in the prediction."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnlearn.estimators.data.features import Features
from tnlearn.estimators.data.losses import ROBUST, Loss
from tnlearn.estimators.data.scaling import chunks
from tnlearn.estimators.data.split import Part
from tnlearn.estimators.data.targets import Labels, Values, dense
from tnlearn.estimators.model.inference import Predictor
from tnlearn.estimators.model.portfolio import blend_weights
from tnlearn.estimators.model.trend import Trend
from tnlearn.estimators.training.preparing import trend_rows
from tnlearn.modules.mlp import TNMLP
from tnlearn.runtime.router import backend

_ELEMENTS, _LEAST_ROWS = 1 << 18, 1024  # of one member's outputs; more would not change the weights


class Verdict(NamedTuple):
    """The weight and the score of each network, and the score of their weighted sum."""

    weights: Sequence[float]
    scores: Sequence[float]
    score: float | None


@dataclass(frozen=True)
class Judge:
    """The rows of a fit, and the way from them to predictions."""

    X: np.ndarray
    y: np.ndarray
    features: Features
    targets: Values | Labels
    loss: Loss
    device: torch.device
    compiles: bool

    @property
    def _most_rows(self) -> int:
        return max(_LEAST_ROWS, _ELEMENTS // self.targets.n_out)

    def _score(self, found: Tensor, part: Part) -> float:
        predicted = self.targets.decode(found.double(), self.loss)
        return self.targets.score(self.y[part.rows], predicted, part.weights, self.loss)

    def _blend(self, each: Tensor, part: Part) -> list[float]:
        wanted = dense(self.targets.encode(self.y, part.rows, self.loss), self.targets.n_out)
        return blend_weights(each.float(), wanted, torch.from_numpy(part.weights).float(), self.loss)

    def on_rows(self, networks: list[TNMLP], valid: Part, weights: list[float] | None, alike: int) -> Verdict:
        """On the same rows for all. Unless `weights` are given, they are chosen, equal for each `alike` in turn."""
        X = self.X[valid.rows]
        # Only a lone network is sure to be the one that predicts later, so only it is worth compiling.
        compiles = self.compiles and len(networks) == 1

        def score(shares: Sequence[float]) -> float:
            predictor = Predictor(networks, shares, self.features, compiles)
            found = predictor(X, self.device, lambda outputs: self.targets.decode(outputs, self.loss))
            return self.targets.score(self.y[valid.rows], found, valid.weights, self.loss)

        alone = np.eye(len(networks)).tolist()
        scores = list(map(score, alone))
        if weights is None:
            few = self._most_rows
            predictors = [Predictor(networks, shares, self.features, compiles) for shares in alone]
            each = np.stack([predictor(X[:few], self.device, Tensor.numpy) for predictor in predictors])
            means = torch.from_numpy(each).unflatten(0, (-1, alike)).mean(1)
            shares = self._blend(means, Part(valid.rows[:few], valid.weights[:few]))
            weights = [share / alike for share in shares for _ in range(alike)]
        return Verdict(weights, scores, scores[weights.index(1)] if 1 in weights else score(weights))

    def _leaks(self, trend: Trend, x: Tensor, train: Part, folds: list[np.ndarray]) -> list[Tensor]:
        """The trend is fitted to the folds too. This is what it gains on each fold's rows from having seen them."""
        seen = np.arange(min(len(x), trend_rows(x.shape[1])))
        y, weights = self.targets.encode(self.y, train.rows[seen], self.loss), torch.from_numpy(train.weights)

        def fitted(rows: np.ndarray) -> Trend:
            own = Trend(**trend.plain())
            own.fit(x[rows].double(), y[rows].double(), weights[rows], robust=self.loss.name in ROBUST)
            return own

        whole, leaks = fitted(seen), []
        for fold in folds:
            rows = x[fold[: self._most_rows // len(folds)]]
            leaks.append(whole(rows) - fitted(np.setdiff1d(seen, fold))(rows))
        return leaks

    @backend("torch")
    @torch.no_grad()
    def on_folds(
        self, networks: list[TNMLP], x: Tensor, train: Part, folds: list[np.ndarray], alike: int
    ) -> Verdict:
        """Each on its own fold of the training rows, whose inputs are `x`. Each `alike` in turn have the same folds."""
        whole, folds, found = folds, [fold[: self._most_rows // alike] for fold in folds], []
        for network, fold in zip(networks, folds):
            found.append(
                torch.cat([network(x[fold[own]]) for own in chunks(len(fold), max(network.layer_sizes))])
            )
        if trend := getattr(networks[0], "trend", None):
            leaks = self._leaks(trend, x, train, whole[:alike])
            found = [own - leaks[member % alike][: len(own)] for member, own in enumerate(found)]
        scores = [
            self._score(own, Part(train.rows[fold], train.weights[fold])) for own, fold in zip(found, folds)
        ]
        places = np.concatenate(folds[:alike])
        part = Part(train.rows[places], train.weights[places])
        each = torch.cat(found).unflatten(0, (-1, len(places)))
        shares = self._blend(each, part)
        score = self._score(torch.einsum("k,kro->ro", each.new_tensor(shares), each), part)
        return Verdict([share / alike for share in shares for _ in range(alike)], scores, score)
