"""One training step. It works in place and reads nothing on the host, so it replays as a CUDA graph."""

import torch
from torch import Tensor

from tnlearn.estimators.data.losses import LOSSES, Loss
from tnlearn.estimators.options import Settings
from tnlearn.estimators.training import backprop
from tnlearn.estimators.training.batches import Batch
from tnlearn.estimators.training.flat import FlatNetworks
from tnlearn.estimators.training.optimizers import ADAM_DECAYS, OPTIMIZERS, TINY, Moments

_AVERAGE_SHARE = 0.1  # the average of the weights spans about this share of the steps so far,
_AVERAGE_STEPS = 300  # and at most this many


class Step:
    """The weights of every member, and all that the optimiser remembers.

    `scales` holds a factor for each weight. Training runs as if on `weights / scales`.
    """

    def __init__(
        self, flat: FlatNetworks, loss: Loss, settings: Settings, weights: Tensor, scales: Tensor
    ) -> None:
        self.flat, self.loss, self.settings = flat, loss, settings
        self.stabilize = flat.architecture.stabilize
        self.optimizer = OPTIMIZERS[settings.optimizer]
        self.weights, self.scales = weights.clone(), scales.clone()
        self.average = weights.clone() if self.stabilize else self.weights
        self.gradient, self.rates = torch.zeros_like(weights), torch.zeros_like(weights)
        self.leaves = [view.detach().requires_grad_() for view in flat.views(self.weights)]
        self.averages = flat.views(self.average)
        # A running mean gives a new value the share 1 / total, where total = decay * total + increment.
        self.decays = weights.new_tensor([*ADAM_DECAYS, 1 - _AVERAGE_SHARE / _AVERAGE_STEPS])
        self.increments = weights.new_tensor([1, 1, _AVERAGE_SHARE])
        self.totals = weights.new_tensor([0, 0, 1 - _AVERAGE_SHARE])
        self.shares = torch.zeros_like(self.totals)
        first_share, second_share, self.average_share = self.shares
        first, second = torch.zeros_like(weights), torch.zeros_like(weights)
        self.moments = Moments(first, second, first_share, second_share, weights.new_tensor(TINY))
        self.penalized = torch.zeros_like(weights)
        for view in flat.views(self.penalized)[: len(flat.shapes) : 2]:
            view.fill_(1)
        self.losses = weights.new_zeros(())
        self.quantiles = weights.new_tensor(loss.quantiles)
        direct = weights.is_cpu and not settings.mixed_precision and backprop.applies(flat, loss)
        self.backprop = backprop.Backprop(flat, loss, self.weights, self.gradient) if direct else None

    @property
    def memory(self) -> list[Tensor]:
        """All that a later fit needs to go on from here."""
        return [self.weights, self.average, self.scales, self.totals, self.moments.first, self.moments.second]

    def begin(self, rows: int) -> list[Tensor]:
        """Make room for the losses of batches of `rows`, and return every tensor that a step builds on."""
        members = (self.flat.members,) if self.flat.batched else ()
        self.losses = self.weights.new_zeros((*members, rows, self.flat.shapes[-1][0]))
        return [*self.memory, self.gradient, self.losses]

    def begin_epoch(self, rate: float) -> None:
        torch.mul(self.scales, -rate, out=self.rates)
        self.losses.zero_()
        torch.hardshrink(self.moments.first, TINY, out=self.moments.first)

    def _outputs(self, x: Tensor, views: list[Tensor]) -> Tensor:
        if not self.settings.mixed_precision:
            return self.flat.forward(x, views)
        with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
            return self.flat.forward(x, views).float()

    def differentiate(self, x: Tensor, y: Tensor, factors: Tensor) -> None:
        if self.backprop:
            self.losses.addcmul_(self.backprop(x, y, factors), factors)
            return
        formulas, argument = LOSSES[self.loss.name], self.loss.argument(self._outputs(x, self.leaves))
        found = argument.detach(), y.expand_as(argument), self.quantiles
        gradients = torch.autograd.grad(
            argument, self.leaves, formulas.slope(*found) * factors, materialize_grads=True
        )
        torch.cat([gradient.reshape(self.flat.members, -1) for gradient in gradients], 1, out=self.gradient)
        self.losses.addcmul_(formulas.value(*found), factors)

    def update(self) -> None:
        gradient, weights, settings = self.gradient, self.weights, self.settings
        if settings.l1:
            gradient.addcmul_(weights.sign(), self.penalized, value=settings.l1)
        if settings.l2:
            gradient.addcmul_(weights, self.penalized, value=2 * settings.l2)
        if self.stabilize:
            gradient.mul_(self.scales)
            gradient.div_(torch.linalg.vector_norm(gradient, dim=1, keepdim=True).clamp_min_(1))
        torch.addcmul(self.increments, self.totals, self.decays, out=self.totals)
        torch.reciprocal(self.totals, out=self.shares)
        weights.addcmul_(self.optimizer(gradient, weights, self.moments), self.rates)
        if self.stabilize:
            self.average.lerp_(weights, self.average_share)

    def __call__(self, x: Tensor, y: Tensor, factors: Tensor) -> None:
        self.differentiate(x, y, factors)
        self.update()

    def by_member(self, losses: Tensor) -> Tensor:
        return losses.view(self.flat.members, -1).sum(1)

    def evaluate(self, batch: Batch) -> Tensor:
        """Each member's loss on `batch`, with the averaged weights."""
        x, y, factors = batch
        return self.by_member(
            self.loss.elements(self._outputs(x, self.averages), y, self.quantiles) * factors
        )
