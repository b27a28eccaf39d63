"""The optimisers, as rows of numbers that the torch step and the native epoch both follow.

`torch.optim` spends longer in Python than a small network spends on its whole step, and has one learning
rate for a tensor. These give its results, with a rate for each weight and no number kept on the host.
"""

from typing import NamedTuple

from torch import Tensor

from tnlearn.runtime.native.records import Rule

_AVERAGE_SHARE = 0.1  # the average of the weights spans about this share of the steps so far,
_AVERAGE_STEPS = 300  # and at most this many

FIRST_TOTALS = (0.0, 0.0, 1 - _AVERAGE_SHARE)
"""Where the three totals of a `Rule` start."""


class Optimizer(NamedTuple):
    rule: Rule
    weight_decay: float = 0.0

    def stabilized(self) -> "Optimizer":
        """The same, with the gradient clipped and the weights averaged."""
        decay = 1 - _AVERAGE_SHARE / _AVERAGE_STEPS
        return self._replace(
            rule=self.rule._replace(average_decay=decay, average_increment=_AVERAGE_SHARE, clip=1)
        )


class Penalties(NamedTuple):
    """What pulls the weights towards 0, each as a factor for every weight, or None.

    A step takes `rate * decay` of a weight away. The loss gains `l2 * w**2` and `(l1 + sparsity * gains) * |w|`,
    where each epoch has a `sparsity` of its own.
    """

    decay: Tensor | None
    l1: Tensor | None
    l2: Tensor | None
    gains: Tensor | None


# An increment of 1 gives Adam's bias-corrected moments directly. With a decay of 0 the share is constant.
_ADAM = Rule(first_decay=0.9, second_decay=0.999)
OPTIMIZERS = {
    "adam": Optimizer(_ADAM),
    "sgd": Optimizer(Rule(first_increment=10, gain=10, adaptive=0, epsilon=1)),  # momentum 0.9
    "rmsprop": Optimizer(Rule(second_increment=100)),
    "adamw": Optimizer(_ADAM, weight_decay=0.01),
}
