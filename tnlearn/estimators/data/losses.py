"""The losses: one row for each, from which the compiler prints its value and its slope for every route."""

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from tnlearn.compiler.backends.torch import loss_source
from tnlearn.compiler.ir import Node
from tnlearn.compiler.reading.parser import rule, substitute
from tnlearn.runtime.loader import load

LOSSES = {
    "mse": "(p - y)**2",
    "l1": "abs(p - y)",
    "huber": "where(abs(x - y) < 1, 0.5*(x - y)**2, abs(x - y) - 0.5)",
    "quantile": "((x > y) - level)*(x - y)",
    "poisson": "exp(x) - y*(x + 1) + xlogy(y, y)",  # half the deviance
    "crossentropy": "x*(y*-n)",  # times the classes, so that the mean of a row is its loss
    "bce": "(1 - y)*x - logsigmoid(x)",
}
"""The loss of one of n outputs x, given its prediction p, its target y and its quantile `level`.

Under the link "softmax", x is the logarithm of the prediction.
"""
ROBUST = ("l1", "huber", "quantile")
"""The losses that a far target does not pull on any harder than a near one."""

_LINKS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda outputs: outputs,
    "sigmoid": torch.sigmoid,
    "softmax": lambda outputs: outputs.softmax(-1),
    "exp": torch.exp,
}
_PREDICTIONS = {"identity": "x", "sigmoid": "sigmoid(x)", "softmax": "exp(x)", "exp": "exp(x)"}
_NO_QUANTILES = torch.empty(0)


@cache
def _formula(name: str, link: str) -> Node:
    return substitute(rule(LOSSES[name]), {"p": rule(_PREDICTIONS[link])})


@cache
def _in_torch(formula: Node) -> ModuleType:
    return load(loss_source(formula))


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

    def formula(self) -> tuple[Node, bool]:
        """The row as IR, and whether its x is the logarithm of the outputs' softmax."""
        return _formula(self.name, self.link), self.link == "softmax"

    def argument(self, outputs: Tensor) -> Tensor:
        """What the formula takes as x."""
        return outputs.log_softmax(-1) if self.link == "softmax" else outputs

    def in_torch(self) -> ModuleType:
        """The generated `value(x, y, level, n)` and `both(x, y, level, n, g)`."""
        return _in_torch(self.formula()[0])

    def elements(self, outputs: Tensor, targets: Tensor, quantiles: Tensor = _NO_QUANTILES) -> Tensor:
        """The loss of each output. Its mean over the last axis is the loss of a row.

        `quantiles` is the field as a tensor, which the caller keeps on the device.
        """
        if outputs.dim() > targets.dim():
            targets = targets.expand_as(outputs)
        return self.in_torch().value(self.argument(outputs), targets, quantiles, outputs.shape[-1])
