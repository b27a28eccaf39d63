"""One training step. It works in place and reads nothing on the host, so it replays as a CUDA graph."""

import torch
from torch import Tensor

from tnlearn.estimators.data.losses import Loss
from tnlearn.estimators.options import Settings
from tnlearn.estimators.training.batches import Batch
from tnlearn.estimators.training.flat import FlatNetworks
from tnlearn.estimators.training.optimizers import FIRST_TOTALS, Optimizer, Penalties
from tnlearn.runtime.native.records import TINY


class Step:
    """The weights of every member, and all that the optimiser remembers.

    `scales` holds a factor for each weight. Training runs as if on `weights / scales`.
    """

    def __init__(
        self,
        flat: FlatNetworks,
        loss: Loss,
        settings: Settings,
        optimizer: Optimizer,
        penalties: Penalties,
        weights: Tensor,
        scales: Tensor,
    ) -> None:
        self.flat, self.loss, self.settings = flat, loss, settings
        self.stabilize = flat.architecture.stabilize
        self.rule = optimizer.rule
        self.weights, self.scales = weights.clone(), scales.clone()
        self.average = weights.clone() if self.stabilize else self.weights
        self.gradient, self.rates = torch.zeros_like(weights), torch.zeros_like(weights)
        self.leaves = [view.detach().requires_grad_() for view in flat.views(self.weights)]
        self.averages = flat.views(self.average)
        self.decays, self.increments = (weights.new_tensor(self.rule[start:6:2]) for start in (0, 1))
        self.totals, self.shares = weights.new_tensor(FIRST_TOTALS), weights.new_zeros(3)
        self.first_share, self.second_share, self.average_share = self.shares
        self.first, self.second = torch.zeros_like(weights), torch.zeros_like(weights)
        self.floor = weights.new_tensor(TINY)
        self.penalties = Penalties._make(own if own is None else own.to(weights.device) for own in penalties)
        self.sparsity = weights.new_zeros(())
        self.losses = weights.new_zeros(())
        self.quantiles, self.formulas = weights.new_tensor(loss.quantiles), loss.in_torch()

    @property
    def memory(self) -> list[Tensor]:
        """All that a later fit needs to go on from here."""
        return [self.weights, self.average, self.scales, self.totals, self.first, self.second]

    def begin(self, rows: int) -> list[Tensor]:
        """Make room for the losses of batches of `rows`, and return every tensor that a step builds on."""
        members = (self.flat.members,) if self.flat.batched else ()
        self.losses = self.weights.new_zeros((*members, rows, self.flat.shapes[-1][0]))
        return [*self.memory, self.gradient, self.losses]

    def begin_epoch(self, rate: float, sparsity: float) -> None:
        self.sparsity.fill_(sparsity)
        torch.mul(self.scales, -rate, out=self.rates)
        self.losses.zero_()
        torch.hardshrink(self.first, TINY, out=self.first)

    def _outputs(self, x: Tensor, views: list[Tensor]) -> Tensor:
        if not self.settings.mixed_precision:
            return self.flat.forward(x, views)
        with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
            return self.flat.forward(x, views).float()

    def differentiate(self, x: Tensor, y: Tensor, factors: Tensor) -> None:
        argument = self.loss.argument(self._outputs(x, self.leaves))
        losses, slopes = self.formulas.both(argument.detach(), y, self.quantiles, y.shape[-1], factors)
        gradients = torch.autograd.grad(
            argument, self.leaves, slopes.expand_as(argument), materialize_grads=True
        )
        torch.cat([gradient.reshape(self.flat.members, -1) for gradient in gradients], 1, out=self.gradient)
        self.losses.addcmul_(losses, factors)

    def update(self) -> None:
        gradient, weights, rule = self.gradient, self.weights, self.rule
        decay, l1, l2, gains = self.penalties
        if l1 is not None:
            gradient.addcmul_(weights.sign(), l1)
        if gains is not None:
            gradient.addcmul_(weights.sign().mul_(self.sparsity), gains)
        if l2 is not None:
            gradient.addcmul_(weights, l2, value=2)
        if self.stabilize:
            gradient.mul_(self.scales)
            gradient.div_(torch.linalg.vector_norm(gradient, dim=1, keepdim=True).clamp_min_(1))
        torch.addcmul(self.increments, self.totals, self.decays, out=self.totals)
        torch.reciprocal(self.totals, out=self.shares)
        direction = self.first.lerp_(gradient if rule.gain == 1 else rule.gain * gradient, self.first_share)
        if rule.adaptive:
            self.second.lerp_(torch.addcmul(self.floor, gradient, gradient, out=gradient), self.second_share)
            direction = torch.div(
                direction, torch.sqrt(self.second, out=gradient).add_(rule.epsilon), out=gradient
            )
        if decay is not None:
            direction = direction.addcmul(weights, decay)
        weights.addcmul_(direction, self.rates)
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
