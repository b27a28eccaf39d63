"""What a network is asked to predict: targets in, and predictions out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import accuracy_score, d2_pinball_score, r2_score
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from torch import Tensor

from tnlearn.estimators.data.losses import ROBUST, Loss
from tnlearn.estimators.data.robust import robust_moments
from tnlearn.estimators.data.scaling import Scaling, chunks, moments

_SUMMARY = 16  # columns
_SAMPLE = 1 << 14


def dense(targets: Tensor, n_out: int) -> Tensor:
    """Targets as (rows, n_out). Class numbers are stored as such, and become one-hot only here."""
    return targets if targets.dim() == 2 else F.one_hot(targets, n_out).float()


def summary(targets: Tensor) -> Tensor:
    """Encoded targets as a few columns in float64, to prepare the features by. Many classes share columns."""
    if targets.dim() == 2:
        return targets[:, :_SUMMARY].double()
    return (targets[:, None] % _SUMMARY == torch.arange(_SUMMARY)).double()


@dataclass(frozen=True)
class Values:
    """Real targets. `flat` says that y was one-dimensional."""

    scaling: Scaling
    flat: bool

    @classmethod
    def of(
        cls, y: np.ndarray, rows: np.ndarray, weights: np.ndarray, standardize: bool, loss: Loss
    ) -> Values:
        columns = _columns(y, loss)
        scaling = Scaling.none(columns.shape[1])
        if standardize and loss.link == "exp":
            scaling = Scaling(scaling.mean, moments(columns, rows, weights)[0])
        elif standardize and loss.name in ROBUST:
            scaling = Scaling(*robust_moments(columns[rows[:_SAMPLE]]))
        elif standardize and loss.link == "identity":
            scaling = Scaling(*moments(columns, rows, weights))
        return cls(scaling, y.ndim == 1)

    @property
    def n_out(self) -> int:
        return len(self.scaling.mean)

    def encode(self, y: np.ndarray, rows: np.ndarray, loss: Loss) -> Tensor:
        y = _columns(y, loss)
        if y.shape[1] != self.n_out:
            given = "y and quantile give" if loss.quantiles else "y has"
            raise ValueError(
                f"{given} {y.shape[1]} columns, but the network that training goes on from has {self.n_out}"
            )
        if loss.link == "exp" and (y.min() < 0 or not y.any(0).all()):
            raise ValueError("loss_function='poisson' needs targets that are not negative, and not all 0")
        if loss.link in ("sigmoid", "softmax") and not ((y >= 0) & (y <= 1)).all():
            raise ValueError(f"loss_function={loss.name!r} needs targets between 0 and 1")
        if loss.link == "softmax" and not (self.n_out > 1 and np.allclose(y.sum(1), 1, atol=1e-3)):
            raise ValueError(
                "loss_function='crossentropy' needs two or more targets that sum to 1 in each row"
            )
        table = torch.empty((len(rows), self.n_out), dtype=torch.float32)
        for chunk in chunks(*table.shape):
            table[chunk] = self.scaling(torch.from_numpy(y[rows[chunk]]))
        return table

    def decode(self, outputs: Tensor, loss: Loss) -> np.ndarray:
        values = self.scaling.invert(loss.predictions(outputs))
        return values[:, 0] if self.flat else values

    def score(self, y: np.ndarray, predicted: np.ndarray, weights: Any, loss: Loss) -> float:
        """R², or for several quantiles the mean of their D², which is its like for their loss."""
        if len(y) < 2:
            return np.nan
        if len(loss.quantiles) <= 1:
            return float(r2_score(y, predicted, sample_weight=weights))
        each = zip(predicted.T, loss.quantiles)
        return float(np.mean([d2_pinball_score(y, own, sample_weight=weights, alpha=q) for own, q in each]))


def _columns(y: np.ndarray, loss: Loss) -> np.ndarray:
    """y with a column for each output."""
    columns = y.reshape(len(y), -1)
    if len(loss.quantiles) <= 1:
        return columns
    if columns.shape[1] > 1:
        raise ValueError(f"a list in quantile needs one target, but y has {columns.shape[1]} columns")
    return np.broadcast_to(columns, (len(y), len(loss.quantiles)))


@dataclass(frozen=True)
class Labels:
    """Classes. With `multilabel`, y is a matrix of zeros and ones, and the classes are its column numbers."""

    classes: np.ndarray
    multilabel: bool

    @classmethod
    def of(cls, y: np.ndarray) -> Labels:
        check_classification_targets(y)
        if y.ndim == 2:
            if type_of_target(y) != "multilabel-indicator" or not np.isin(y, (0, 1)).all():
                raise ValueError(
                    "a y of several columns must hold only 0 and 1; use MultiOutputClassifier for others"
                )
            return cls(np.arange(y.shape[1]), True)
        classes = np.unique(y)
        if len(classes) < 2:
            raise ValueError(
                f"a classifier needs two classes or more, but y has one class: {classes.tolist()}"
            )
        return cls(classes, False)

    @property
    def n_out(self) -> int:
        return 1 if len(self.classes) == 2 and not self.multilabel else len(self.classes)

    def encode(self, y: np.ndarray, rows: np.ndarray, loss: Loss) -> Tensor:
        if y.shape[1:] != ((self.n_out,) if self.multilabel else ()):
            raise ValueError(f"y of shape {y.shape} does not fit the network that training goes on from")
        known: Any = (0, 1) if self.multilabel else self.classes.tolist()
        if new := set(np.unique(y).tolist()) - set(known):
            raise ValueError(f"y has labels that the fitted network lacks: {sorted(new)[:10]}")
        if self.multilabel:
            return torch.from_numpy(y[rows].astype(np.float32))
        numbers = torch.from_numpy(np.searchsorted(self.classes, y[rows]))
        return numbers if self.n_out > 1 else numbers[:, None].float()

    def probabilities(self, outputs: Tensor, loss: Loss) -> np.ndarray:
        if self.multilabel:
            return outputs.sigmoid().numpy()
        if self.n_out == 1:
            return torch.cat([-outputs, outputs], 1).sigmoid().numpy()
        return (F.logsigmoid(outputs) if loss.link == "sigmoid" else outputs).softmax(1).numpy()

    def decode(self, outputs: Tensor, loss: Loss) -> np.ndarray:
        if self.multilabel:
            return (outputs > 0).long().numpy()
        return self.classes[(outputs.argmax(1) if self.n_out > 1 else (outputs[:, 0] > 0).long()).numpy()]

    def score(self, y: np.ndarray, predicted: np.ndarray, weights: Any, loss: Loss) -> float:
        return float(accuracy_score(y, predicted, sample_weight=weights))
