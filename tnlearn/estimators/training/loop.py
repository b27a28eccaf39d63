"""The training loop: one for regressors and classifiers, for one neuron or many, on one device or several."""

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from threadpoolctl import ThreadpoolController
from torch import Tensor

from tnlearn.estimators.data.targets import Loss
from tnlearn.estimators.model.architecture import Architecture
from tnlearn.estimators.options import Settings
from tnlearn.estimators.training.batches import Rows, Table
from tnlearn.estimators.training.flat import FlatNetworks
from tnlearn.estimators.training.graphs import graphed
from tnlearn.estimators.training.step import Step

_PARALLEL = 1 << 21  # rows times weights in a step; below this a second thread gains nothing


class Job(NamedTuple):
    """All that training needs, on the CPU. `weights` and `scales` are laid out by `FlatNetworks`.

    A fit that goes on from another has `epochs_done`, and the other's `memory` if it ran to its end.
    """

    architecture: Architecture
    loss: Loss
    settings: Settings
    seed: int
    train: Table
    valid: Table | None
    weights: Tensor
    scales: Tensor
    epochs_done: int
    memory: list[Tensor] | None


class Epoch(NamedTuple):
    """Where training stands after an epoch. Arrays have an entry for each member, and never change."""

    train_loss: np.ndarray
    valid_loss: np.ndarray | None
    alive: np.ndarray
    best_epoch: np.ndarray
    best: Tensor
    memory: list[Tensor] | None  # after the last epoch


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def _threads(device: torch.device, work: int) -> AbstractContextManager[object]:
    """Keep small steps in the calling thread: on a busy machine, each operation would wait for a core."""
    return _openmp().limit(limits=1) if device.type == "cpu" and work < _PARALLEL else nullcontext()


def _stepper(step: Step, rows: int, together: bool) -> Callable[..., None]:
    state = step.begin(rows)
    if not together:
        return graphed(step, state)
    differentiate, update = graphed(step.differentiate, state), graphed(step.update, state)

    def advance(*batch: Tensor) -> None:
        differentiate(*batch)
        dist.all_reduce(step.gradient)
        update()

    return advance


def _measurer(step: Step, valid: Rows | None, together: bool) -> Callable[[], np.ndarray]:
    """A function for each member's summed training loss, validation loss, and 0 if it is finite."""
    found = step.weights.new_zeros((3, step.flat.members))
    small = valid is None or (valid.count <= valid.chunk and valid.home == valid.device)
    kept = list(valid.blocks()) if valid and small else []

    def compute() -> None:
        found.zero_()
        found[0] = step.by_member(step.losses)
        for batch in valid.blocks() if valid and not small else kept:
            found[1] += step.evaluate(batch)
        found[2] = (step.average * 0).sum(1)

    run = graphed(compute, [found]) if small else compute

    def measure() -> np.ndarray:
        run()
        if together:
            dist.all_reduce(found)
        return found.cpu().numpy().astype(np.float64)

    return measure


def train(job: Job, device: torch.device, together: bool = False) -> Generator[Epoch, None, None]:
    """Train, and report after each epoch. `together` shares every batch among the default process group."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if together else (0, 1)
    settings, flat = job.settings, FlatNetworks(job.architecture)
    rows = Rows(job.train, flat, device, rank, world)
    valid = job.valid and Rows(job.valid, flat, device, rank, world)
    size = min(settings.batch_size, rows.count)
    best = job.weights.to(device)
    step = Step(flat, job.loss, settings, best, job.scales.to(device))
    advance, measure = _stepper(step, -(-size // world), together), _measurer(step, valid, together)

    alive, best_epoch = np.ones(flat.members, dtype=bool), np.full(flat.members, job.epochs_done)
    lowest = (
        np.nan_to_num(measure()[1], nan=np.inf)
        if valid and job.epochs_done
        else np.full(flat.members, np.inf)
    )
    for tensor, saved in zip(step.memory, job.memory or ()):
        tensor.copy_(saved)
    to_beat, stale = lowest, 0
    for epoch in range(settings.epochs):
        step.begin_epoch(settings.rate(epoch))
        number = job.epochs_done + epoch + 1
        order = np.random.default_rng([job.seed, number]).permutation(rows.count)
        with torch.inference_mode(step.backprop is not None), _threads(device, size * best.numel()):
            for batch in rows.batches(order, size):
                advance(*batch)
            measured = measure()
        train_loss, valid_loss = measured[0] * size / rows.count, measured[1] if valid else None
        alive = alive & np.isfinite(measured).all(0)
        watched = train_loss if valid_loss is None else valid_loss
        improved = alive & (watched < lowest) if valid else alive
        if improved.any():
            best = torch.where(torch.from_numpy(improved).to(device)[:, None], step.average, best)
            lowest, best_epoch = np.where(improved, watched, lowest), np.where(improved, number, best_epoch)
        gained = alive & (watched < to_beat - settings.tol)
        to_beat, stale = np.where(gained, watched, to_beat), 0 if gained.any() else stale + 1
        last = epoch + 1 == settings.epochs or stale == settings.patience or not alive.any()
        memory = [tensor.cpu() for tensor in step.memory] if last else None
        yield Epoch(train_loss, valid_loss, alive, best_epoch, best, memory)
        if last:
            return
