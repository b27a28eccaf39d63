"""What a network is asked to predict: targets in, losses, and predictions out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from torch import Tensor

from tnlearn.estimators.data.scaling import Scaling, moments

LOSSES = ("mse", "l1", "crossentropy", "bce")


class Loss(NamedTuple):
    """A loss by name, and the link from outputs to predictions: "identity", "sigmoid" or "softmax"."""

    name: str
    link: str

    def predictions(self, outputs: Tensor) -> Tensor:
        if self.link == "identity":
            return outputs
        return outputs.sigmoid() if self.link == "sigmoid" else outputs.softmax(-1)

    def elements(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each output. Its mean over the last axis is the loss of a row."""
        if outputs.dim() > targets.dim():
            targets = targets.expand_as(outputs)
        if self.name == "bce":
            return F.binary_cross_entropy_with_logits(outputs, targets, reduction="none")
        if self.name == "crossentropy":
            return outputs.log_softmax(-1) * (targets * -outputs.shape[-1])
        return (F.mse_loss if self.name == "mse" else F.l1_loss)(
            self.predictions(outputs), targets, reduction="none"
        )


def dense(targets: Tensor, n_out: int) -> Tensor:
    """Targets as (rows, n_out). Class numbers are stored as such, and become one-hot only here."""
    return targets if targets.dim() == 2 else F.one_hot(targets, n_out).float()


@dataclass(frozen=True)
class Values:
    """Real targets. `flat` says that y was one-dimensional."""

    scaling: Scaling
    flat: bool

    @classmethod
    def of(cls, y: np.ndarray, rows: np.ndarray, weights: np.ndarray, standardize: bool) -> Values:
        columns = y.reshape(len(y), -1)
        scaling = Scaling(*moments(columns, rows, weights)) if standardize else Scaling.none(columns.shape[1])
        return cls(scaling, y.ndim == 1)

    @property
    def n_out(self) -> int:
        return len(self.scaling.mean)

    def encode(self, y: np.ndarray, rows: np.ndarray, loss: Loss) -> Tensor:
        y = y.reshape(len(y), -1)
        if y.shape[1] != self.n_out:
            raise ValueError(
                f"y has {y.shape[1]} columns, but the network that training goes on from has {self.n_out}"
            )
        if loss.link != "identity" and not ((y >= 0) & (y <= 1)).all():
            raise ValueError(f"loss_function={loss.name!r} needs targets between 0 and 1")
        if loss.link == "softmax" and not (self.n_out > 1 and np.allclose(y.sum(1), 1, atol=1e-3)):
            raise ValueError(
                "loss_function='crossentropy' needs two or more targets that sum to 1 in each row"
            )
        return self.scaling.table(y, rows)

    def decode(self, outputs: Tensor, loss: Loss) -> np.ndarray:
        values = self.scaling.invert(loss.predictions(outputs)).numpy()
        return values[:, 0] if self.flat else values

    def score(self, y: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> float:
        return float(r2_score(y, predicted, sample_weight=weights)) if len(y) > 1 else np.nan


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

    def score(self, y: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> float:
        return float(accuracy_score(y, predicted, sample_weight=weights))
