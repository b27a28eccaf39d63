"""The training loop: one for regressors and classifiers, for one neuron or many, on one device or several."""

import math
from collections.abc import Generator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnlearn.estimators.training.epoch import Group, Job, torch_epochs
from tnlearn.estimators.training.native_epoch import native_epochs

_GAIN = 0.002  # the share by which the loss must fall, or the epoch counts towards a plateau
_LEAST_STEPS, _LEAST_EPOCHS = 100, 2  # a plateau is at least this long,
_SHARE = 0.2  # and at least this share of the epochs so far
_CUT, _LAST = 0.3, 2  # the factor on the rate after a plateau, and the plateau that ends training


class Epoch(NamedTuple):
    """Where training stands after an epoch. Arrays have an entry for each member, and never change."""

    train_loss: np.ndarray
    valid_loss: np.ndarray | None
    alive: np.ndarray
    best_epoch: np.ndarray
    best_loss: np.ndarray
    best: Tensor
    memory: list[Tensor] | None  # after the last epoch


class Plateaus:
    """Counts the stretches of epochs in which the loss has not fallen."""

    def __init__(self, steps: int) -> None:
        self.least = max(_LEAST_EPOCHS, _LEAST_STEPS / steps)
        self.count, self.to_beat, self.since = 0, math.inf, 0

    def update(self, epoch: int, loss: float) -> None:
        if loss < self.to_beat:
            self.to_beat, self.since = (1 - _GAIN) * loss, epoch
        elif epoch - self.since >= max(self.least, _SHARE * epoch):
            self.count, self.since = self.count + 1, epoch


def train(job: Job, device: torch.device, group: Group = None) -> Generator[Epoch, None, None]:
    """Train, and report after each epoch."""
    settings, best = job.settings, job.weights.to(device)
    native = native_epochs(job, device) if group is None else None
    epochs = native or torch_epochs(job, device, group)
    alive, best_epoch = np.ones(len(best), dtype=bool), np.full(len(best), job.epochs_done)
    lowest = np.full(len(best), np.inf)
    if job.validates and job.epochs_done:
        lowest = np.nan_to_num(epochs.measure()[1], nan=np.inf)
    if job.memory:
        epochs.restore(job.memory)
    to_beat, stale, plateaus, loss = lowest, 0, Plateaus(job.steps), 0.0
    rows = np.arange(len(job.train.x))
    trained = [np.delete(rows, fold) for fold in job.folds] or [rows]
    for epoch in range(settings.epochs):
        number = job.epochs_done + epoch + 1
        generator = np.random.default_rng([job.seed, number])
        orders = [generator.permutation(own) for own in trained]
        measured = epochs.run(orders, settings.rate(epoch) * _CUT**plateaus.count, loss)
        train_loss, valid_loss = measured[0], measured[1] if job.validates else None
        alive = alive & np.isfinite(measured).all(0)
        watched = train_loss if valid_loss is None else valid_loss
        improved = alive & (watched < lowest) if job.validates else alive
        if improved.any():
            best = torch.where(torch.from_numpy(improved).to(device)[:, None], epochs.average(), best)
            lowest, best_epoch = np.where(improved, watched, lowest), np.where(improved, number, best_epoch)
        gained = alive & (watched < to_beat - settings.tol)
        to_beat = np.where(gained, watched, to_beat)
        stale = 0 if gained.any() else stale + 1
        loss = float(lowest[alive].mean()) if alive.any() else 0.0
        if settings.rates == "plateaus":
            plateaus.update(epoch + 1, loss)
        settled = stale == settings.patience or plateaus.count == _LAST
        last = epoch + 1 == settings.epochs or settled or not alive.any()
        memory = [tensor.cpu() for tensor in epochs.memory()] if last else None
        yield Epoch(train_loss, valid_loss, alive, best_epoch, lowest, best, memory)
        if last:
            return
