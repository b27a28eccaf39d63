"""Several networks with different neurons, and their blend."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tnlearn.estimators.data.losses import Loss
from tnlearn.modules.mlp import TNMLP

_ROUNDS = 32


class Member(NamedTuple):
    """A neuron of a fitted estimator, its weight in the blend, and its own validation score."""

    expression: str
    weight: float
    score: float


class Blend(nn.Module):
    """The weighted sum of the outputs of `members`, each a `TNMLP`. One of weight 0 does not run."""

    def __init__(self, members: Sequence[TNMLP], weights: Sequence[float]) -> None:
        super().__init__()
        self.members, self.weights = nn.ModuleList(members), tuple(weights)

    def forward(self, input: Tensor) -> Tensor:
        outputs = [weight * member(input) for member, weight in zip(self.members, self.weights) if weight]
        return torch.stack(outputs).sum(0)

    def extra_repr(self) -> str:
        return f"weights={tuple(round(weight, 3) for weight in self.weights)}"


def blend_weights(outputs: Tensor, targets: Tensor, row_weights: Tensor, loss: Loss) -> list[float]:
    """Weights that sum to 1, for validation `outputs` of (members, rows, out).

    Members are picked greedily with replacement, each time the one that most lowers the blend's loss
    (Caruana et al., 2004). Whole picks cannot fit a small validation set as closely as free weights would.
    """
    picks, total = torch.zeros(len(outputs), dtype=torch.float64), torch.zeros_like(outputs[0])
    quantiles = outputs.new_tensor(loss.quantiles)
    for size in range(1, _ROUNDS + 1):
        losses = loss.elements((total + outputs) / size, targets, quantiles).mean(2) @ row_weights
        pick = losses.argmin()
        picks[pick] += 1
        total += outputs[pick]
    return (picks / _ROUNDS).tolist()
