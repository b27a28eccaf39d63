"""The training loop: one for regressors and classifiers, for one neuron or many, on one device or several."""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnlearn.estimators.training.epoch import Group, Job, torch_epochs
from tnlearn.estimators.training.native_epoch import native_epochs


class Epoch(NamedTuple):
    """Where training stands after an epoch. Arrays have an entry for each member, and never change."""

    train_loss: np.ndarray
    valid_loss: np.ndarray | None
    alive: np.ndarray
    best_epoch: np.ndarray
    best: Tensor
    memory: list[Tensor] | None  # after the last epoch


def train(job: Job, device: torch.device, group: Group = None) -> Generator[Epoch, None, None]:
    """Train, and report after each epoch."""
    settings, best = job.settings, job.weights.to(device)
    epochs = (native_epochs(job, device) if group is None else None) or torch_epochs(job, device, group)
    alive, best_epoch = np.ones(len(best), dtype=bool), np.full(len(best), job.epochs_done)
    lowest = np.full(len(best), np.inf)
    if job.valid and job.epochs_done:
        lowest = np.nan_to_num(epochs.measure()[1], nan=np.inf)
    if job.memory:
        epochs.restore(job.memory)
    to_beat, stale = lowest, 0
    for epoch in range(settings.epochs):
        number = job.epochs_done + epoch + 1
        order = np.random.default_rng([job.seed, number]).permutation(len(job.train.x))
        measured = epochs.run(order, settings.rate(epoch))
        train_loss, valid_loss = measured[0], measured[1] if job.valid else None
        alive = alive & np.isfinite(measured).all(0)
        watched = train_loss if valid_loss is None else valid_loss
        improved = alive & (watched < lowest) if job.valid else alive
        if improved.any():
            best = torch.where(torch.from_numpy(improved).to(device)[:, None], epochs.average(), best)
            lowest, best_epoch = np.where(improved, watched, lowest), np.where(improved, number, best_epoch)
        gained = alive & (watched < to_beat - settings.tol)
        to_beat, stale = np.where(gained, watched, to_beat), 0 if gained.any() else stale + 1
        last = epoch + 1 == settings.epochs or stale == settings.patience or not alive.any()
        memory = [tensor.cpu() for tensor in epochs.memory()] if last else None
        yield Epoch(train_loss, valid_loss, alive, best_epoch, best, memory)
        if last:
            return
