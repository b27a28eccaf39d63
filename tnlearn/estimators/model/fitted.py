"""A fitted model: all that predicting needs, and all that a model file holds."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tnlearn.estimators.data.scaling import Scaling
from tnlearn.estimators.data.targets import Labels, Loss, Values
from tnlearn.estimators.model.architecture import Architecture, Weights
from tnlearn.estimators.model.inference import outputs
from tnlearn.estimators.model.portfolio import Member
from tnlearn.modules.mlp import TNMLP


@dataclass(frozen=True)
class TrainingRecord:
    """Losses by epoch, and the seed that chose the validation rows, which a continued fit must keep apart."""

    seed: int
    train_loss: list[float]
    valid_loss: list[float]
    best_epoch: int
    valid_score: float | None


@dataclass(frozen=True)
class FittedModel:
    """`networks` and `members` have one entry for each expression of the architecture."""

    architecture: Architecture
    networks: list[TNMLP]
    members: list[Member]
    scaling: Scaling
    standardized: bool
    targets: Values | Labels
    loss: Loss
    history: TrainingRecord

    def weights(self) -> list[Weights]:
        return [
            [p.detach().to("cpu", torch.float32) for p in network.parameters()] for network in self.networks
        ]

    def outputs(self, X: np.ndarray, device: torch.device) -> Tensor:
        return outputs(self.networks, [member.weight for member in self.members], self.scaling, X, device)
