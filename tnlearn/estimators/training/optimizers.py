"""The optimisers, over one flat buffer.

`torch.optim` spends longer in Python than a small network spends on its whole step, and has one learning
rate for a tensor. These follow its formulas, with a rate for each weight and no number kept on the host.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

EPSILON = 1e-8
TINY = 1e-30  # CPUs are slow on the denormal moments of dead units, and on the square root of 0
ADAM_DECAYS = (0.9, 0.999)


class Moments(NamedTuple):
    """Running means of the gradient and its square, and the share of this step in each under Adam."""

    first: Tensor
    second: Tensor
    first_share: Tensor
    second_share: Tensor
    floor: Tensor  # TINY, added to each square


def adam(gradient: Tensor, weights: Tensor, moments: Moments) -> Tensor:
    # Shares of (1 - decay) / (1 - decay**step) give the bias-corrected moments directly.
    moments.first.lerp_(gradient, moments.first_share)
    moments.second.lerp_(torch.addcmul(moments.floor, gradient, gradient, out=gradient), moments.second_share)
    return torch.div(moments.first, torch.sqrt(moments.second, out=gradient).add_(EPSILON), out=gradient)


def adamw(gradient: Tensor, weights: Tensor, moments: Moments) -> Tensor:
    return adam(gradient, weights, moments).add_(weights, alpha=0.01)


def rmsprop(gradient: Tensor, weights: Tensor, moments: Moments) -> Tensor:
    moments.second.lerp_(torch.addcmul(moments.floor, gradient, gradient), 0.01)
    return gradient.div_(moments.second.sqrt().add_(EPSILON))


def sgd(gradient: Tensor, weights: Tensor, moments: Moments) -> Tensor:
    return torch.add(gradient, moments.first, alpha=0.9, out=moments.first)


OPTIMIZERS: dict[str, Callable[[Tensor, Tensor, Moments], Tensor]] = {
    "adam": adam,
    "sgd": sgd,
    "rmsprop": rmsprop,
    "adamw": adamw,
}
"""Each returns the direction that the learning rate multiplies, and may overwrite the gradient."""
