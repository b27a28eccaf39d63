"""One epoch in torch. The loop asks no more of it than `Epochs` shows, so another route can take its place."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from threadpoolctl import ThreadpoolController
from torch import Tensor

from tnlearn.estimators.data.losses import Loss
from tnlearn.estimators.model.architecture import Architecture
from tnlearn.estimators.model.fitted import FEW_STEPS
from tnlearn.estimators.options import Settings
from tnlearn.estimators.training.batches import Batch, Rows
from tnlearn.estimators.training.flat import FlatNetworks
from tnlearn.estimators.training.graphs import graphed
from tnlearn.estimators.training.optimizers import Optimizer, Penalties
from tnlearn.estimators.training.step import Step
from tnlearn.runtime.native.epochs import Table
from tnlearn.runtime.router import backend, forced_route, without_compiling

_LITTLE_WORK = 1 << 28  # rows times weights in a whole fit
_PARALLEL = 1 << 21  # rows times weights in a step; below this a second thread gains nothing

Group = dist.ProcessGroup | None
"""The processes that share every batch, or None for one process."""


class Job(NamedTuple):
    """All that training needs, on the CPU. `weights` and `scales` are laid out by `FlatNetworks`.

    With `folds`, there is no `valid`: each member validates on those rows of `train`, and trains on the others.
    A fit that goes on from another has `epochs_done`, and the other's `memory` if it ran to its end.
    """

    architecture: Architecture
    loss: Loss
    settings: Settings
    seed: int
    train: Table
    valid: Table | None
    folds: list[np.ndarray]
    weights: Tensor
    scales: Tensor
    penalties: Penalties
    epochs_done: int
    memory: list[Tensor] | None

    @property
    def optimizer(self) -> Optimizer:
        plain = self.settings.optimizer
        return plain.stabilized() if self.architecture.stabilize else plain

    @property
    def validates(self) -> bool:
        return bool(self.valid or self.folds)

    @property
    def rows(self) -> int:
        """The most rows that a member trains on."""
        return len(self.train.x) - min(map(len, self.folds), default=0)

    @property
    def batch_size(self) -> int:
        return min(self.settings.batch_size, self.rows)

    @property
    def steps(self) -> int:
        """Those of one epoch."""
        return -(-self.rows // self.batch_size)


def is_small(job: Job) -> bool:
    """Whether a fit ends so soon on a CPU that it should compile nothing."""
    epochs = job.settings.epochs
    return epochs * job.steps < FEW_STEPS and epochs * job.rows * job.weights.numel() < _LITTLE_WORK


class Epochs(NamedTuple):
    """A job on a device.

    Attributes:
        run: trains, and then calls `measure`. It takes the order of the rows, as a list of one or of one for
            each member; the learning rate; and the `sparsity` of `Penalties`.
        measure: (3, members): the mean training loss, the mean validation loss, and 0 where all is finite.
        average: the weights that `measure` validates.
        memory: all that a later fit needs to go on from here, which it gives to `restore`.
    """

    run: Callable[[Sequence[np.ndarray], float, float], np.ndarray]
    measure: Callable[[], np.ndarray]
    average: Callable[[], Tensor]
    memory: Callable[[], list[Tensor]]
    restore: Callable[[list[Tensor]], None]


def torch_epochs(job: Job, device: torch.device, group: Group) -> Epochs:
    rank, world = (0, 1) if group is None else (group.rank(), group.size())
    flat = FlatNetworks(job.architecture)
    route = without_compiling(device) if is_small(job) else forced_route()
    with backend(route):
        rows = Rows(job.train, flat, device, rank, world)
        valid = job.valid and Rows(job.valid, flat, device, rank, world)
        size = job.batch_size
        weights, scales = job.weights.to(device), job.scales.to(device)
        step = Step(flat, job.loss, job.settings, job.optimizer, job.penalties, weights, scales)
        advance = _stepper(step, -(-size // world), group)
        measure = backend(route)(_measurer(step, job, valid or rows, group))

    def run(orders: Sequence[np.ndarray], rate: float, sparsity: float) -> np.ndarray:
        step.begin_epoch(rate, sparsity)
        with backend(route), _threads(device, size * job.weights.numel()):
            for batch in rows.batches(orders, size):
                advance(*batch)
            return measure()

    def restore(memory: list[Tensor]) -> None:
        for tensor, saved in zip(step.memory, memory):
            tensor.copy_(saved)

    return Epochs(run, measure, lambda: step.average, lambda: step.memory, restore)


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def _threads(device: torch.device, work: int) -> AbstractContextManager[object]:
    """Keep small steps in the calling thread: on a busy machine, each operation would wait for a core."""
    return _openmp().limit(limits=1) if device.type == "cpu" and work < _PARALLEL else nullcontext()


def _stepper(step: Step, rows: int, group: Group) -> Callable[..., None]:
    state = step.begin(rows)
    if group is None:
        return graphed(step, state)
    differentiate, update = graphed(step.differentiate, state), graphed(step.update, state)

    def advance(*batch: Tensor) -> None:
        differentiate(*batch)
        dist.all_reduce(step.gradient, group=group)
        update()

    return advance


def _measurer(step: Step, job: Job, valid: Rows, group: Group) -> Callable[[], np.ndarray]:
    found = step.weights.new_zeros((3, step.flat.members))
    factors, held = np.ones(found.shape), np.array([len(fold) for fold in job.folds] or [0])
    factors[0] = job.batch_size / (len(job.train.x) - held)
    kept: list[Batch] | None = None  # batches that stay on the device, so that measuring can be a graph
    if job.folds:
        size = min(valid.chunk, held.max())
        factors[1] = size / held
    elif not job.valid:
        kept = []
    elif valid.count <= valid.chunk and valid.home == valid.device:
        kept = list(valid.in_order())

    def batches() -> Iterable[Batch]:
        if job.folds:
            return valid.batches(job.folds, size)
        return valid.in_order() if kept is None else kept

    def compute() -> None:
        found.zero_()
        found[0] = step.by_member(step.losses)
        for batch in batches():
            found[1] += step.evaluate(batch)
        found[2] = (step.average * 0).sum(1)

    run = compute if kept is None else graphed(compute, [found])

    def measure() -> np.ndarray:
        run()
        if group is not None:
            dist.all_reduce(found, group=group)
        return found.cpu().numpy() * factors

    return measure
