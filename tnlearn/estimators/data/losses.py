"""The losses: one row for each, with its value and its slope."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Formulas(NamedTuple):
    """Functions of outputs `o`, targets `y` and each output's quantile `q`, element by element.

    Where `of_predictions`, `o` has been through the link. `slope` is that of the row's summed values.
    """

    value: Callable[[Tensor, Tensor, Tensor], Tensor]
    slope: Callable[[Tensor, Tensor, Tensor], Tensor]
    of_predictions: bool = False


LOSSES = {
    "mse": Formulas(
        lambda o, y, q: F.mse_loss(o, y, reduction="none"), lambda o, y, q: 2 * (o - y), of_predictions=True
    ),
    "l1": Formulas(lambda o, y, q: (o - y).abs(), lambda o, y, q: (o - y).sign(), of_predictions=True),
    "huber": Formulas(
        lambda o, y, q: F.huber_loss(o, y, reduction="none"),
        lambda o, y, q: (o - y).clamp(-1, 1),
    ),
    "quantile": Formulas(
        lambda o, y, q: ((o > y).float() - q) * (o - y),
        lambda o, y, q: (o > y).float() - q,
    ),
    "poisson": Formulas(  # half the deviance
        lambda o, y, q: o.exp() - y * (o + 1) + torch.xlogy(y, y),
        lambda o, y, q: o.exp() - y,
    ),
    "crossentropy": Formulas(  # times the classes, so that the mean of a row is its loss
        lambda o, y, q: o.log_softmax(-1) * (y * -o.shape[-1]),
        lambda o, y, q: (o.softmax(-1) - y) * o.shape[-1],
    ),
    "bce": Formulas(
        lambda o, y, q: F.binary_cross_entropy_with_logits(o, y, reduction="none"),
        lambda o, y, q: o.sigmoid() - y,
    ),
}
ROBUST = ("l1", "huber", "quantile")
"""The losses that a far target does not pull on any harder than a near one."""

_LINKS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda outputs: outputs,
    "sigmoid": torch.sigmoid,
    "softmax": lambda outputs: outputs.softmax(-1),
    "exp": torch.exp,
}
_NO_QUANTILES = torch.empty(0)


class Loss(NamedTuple):
    """A row of `LOSSES`, the link from outputs to predictions, and each output's quantile if it has one."""

    name: str
    link: str
    quantiles: tuple[float, ...] = ()

    def predictions(self, outputs: Tensor) -> Tensor:
        if len(self.quantiles) > 1:  # sorted, quantiles never cross, and their summed loss can only fall
            ranks = [sorted(self.quantiles).index(quantile) for quantile in self.quantiles]
            return outputs.sort(-1).values[..., ranks]
        return _LINKS[self.link](outputs)

    def argument(self, outputs: Tensor) -> Tensor:
        """What the formulas take as `o`."""
        return self.predictions(outputs) if LOSSES[self.name].of_predictions else outputs

    def elements(self, outputs: Tensor, targets: Tensor, quantiles: Tensor = _NO_QUANTILES) -> Tensor:
        """The loss of each output. Its mean over the last axis is the loss of a row.

        `quantiles` is the field as a tensor, which the caller keeps on the device.
        """
        if outputs.dim() > targets.dim():
            targets = targets.expand_as(outputs)
        return LOSSES[self.name].value(self.argument(outputs), targets, quantiles)
