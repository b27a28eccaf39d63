"""A fitted model: all that predicting needs, and all that a model file holds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from tnlearn.estimators.data.features import Features
from tnlearn.estimators.data.losses import Loss
from tnlearn.estimators.data.split import Seen
from tnlearn.estimators.data.targets import Labels, Values
from tnlearn.estimators.model.architecture import Architecture, Weights
from tnlearn.estimators.model.inference import Predictor
from tnlearn.estimators.model.portfolio import Blend, Member
from tnlearn.estimators.model.trend import Trend
from tnlearn.modules.mlp import TNMLP

if TYPE_CHECKING:
    from tnlearn.estimators.model.effects import Effect

FEW_STEPS = 50
"""A fit of fewer steps compiles nothing, unless they are large."""


@dataclass(frozen=True)
class TrainingRecord:
    """Losses by epoch, and what a continued fit needs to keep its validation rows apart: `seed` and `seen`.

    `was_long` says that the fit was long enough to compile native code, so that predictions compile too.
    """

    seed: int
    train_loss: list[float]
    valid_loss: list[float]
    best_epoch: int
    valid_score: float | None
    seen: Seen = field(default_factory=Seen)
    was_long: bool = False


@dataclass(frozen=True)
class FittedModel:
    """`networks` and `members` have one entry for each expression of the architecture."""

    architecture: Architecture
    networks: list[TNMLP]
    members: list[Member]
    features: Features
    standardized: bool
    targets: Values | Labels
    loss: Loss
    history: TrainingRecord
    effects: list[Effect] | None = None

    @property
    def trend(self) -> Trend | None:
        """The one that all networks share."""
        return getattr(self.networks[0], "trend", None)

    def module(self) -> nn.Module:
        """The whole network, from scaled inputs to outputs."""
        shares = [member.weight for member in self.members]
        if self.architecture.portfolio and self.architecture.recipe != "race":
            return Blend(self.networks, shares)
        return self.networks[int(np.argmax(shares))]

    def weights(self) -> list[Weights]:
        return [
            {name: tensor.detach().to("cpu", torch.float32) for name, tensor in network.named_parameters()}
            for network in self.networks
        ]

    @cached_property
    def _predictor(self) -> Predictor:
        shares = [member.weight for member in self.members]
        # Releases 1.0 and 1.1 recorded only the epochs, of which each has a step or more.
        compiles = self.history.was_long or len(self.history.train_loss) >= FEW_STEPS
        return Predictor(self.networks, shares, self.features, compiles)

    def predict(
        self, X: np.ndarray, device: torch.device, decode: Callable[[Tensor, Loss], np.ndarray]
    ) -> np.ndarray:
        return self._predictor(X, device, lambda outputs: decode(outputs, self.loss))
