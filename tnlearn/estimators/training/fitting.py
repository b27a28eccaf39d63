"""One fit from end to end: rows to a job, the job's epochs, and the best of them to a model."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnlearn.estimators import options
from tnlearn.estimators.data.scaling import Scaling, moments
from tnlearn.estimators.data.split import Part, split
from tnlearn.estimators.data.targets import Labels, Loss, Values, dense
from tnlearn.estimators.model.fitted import FittedModel, TrainingRecord
from tnlearn.estimators.model.inference import blame, outputs
from tnlearn.estimators.model.portfolio import Member, blend_weights
from tnlearn.estimators.training import distributed
from tnlearn.estimators.training.batches import Table
from tnlearn.estimators.training.devices import read_devices
from tnlearn.estimators.training.flat import FlatNetworks
from tnlearn.estimators.training.loop import Epoch, Job
from tnlearn.estimators.training.progress import Progress
from tnlearn.inputs.parameters import flag, number, read_seed
from tnlearn.modules.mlp import TNMLP

_SAMPLE = 1024  # rows on which the terms' sizes are measured
_BLEND_ELEMENTS = 1 << 18  # of one member's validation outputs; more would not change the weights


class Memory(NamedTuple):
    """The optimiser's state at the end of a fit. It holds while the model's weights are still `best`."""

    optimizer: str
    best: Tensor
    tensors: list[Tensor]


Task = Callable[[np.ndarray, Part, FittedModel | None], tuple[Values | Labels, Loss]]
"""The targets and the loss, from y, the training rows, and the model that the fit goes on from."""


class Fit:
    """Checks the parameters and prepares the data; `run` then trains."""

    def __init__(
        self,
        params: Mapping[str, Any],
        X: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        task: Task,
        stratify: bool,
        start: FittedModel | None,
    ) -> None:
        self.X, self.y, self.start = X, y, start
        self.settings = options.read_settings(params)
        self.devices = read_devices(params["gpu"])
        self.standardize = flag("standardize", params["standardize"])
        share = number("valid_size", params["valid_size"], below=1)
        seed = start.history.seed if start else read_seed(params["random_state"])
        self.seed = distributed.shared_seed(seed, self.devices[0])
        self.train, self.valid = split(X, y, weights, share, stratify, self.settings.batch_size, self.seed)
        self.targets, self.loss = task(y, self.train, start)
        self.architecture = options.read_architecture(params, X.shape[1], self.targets.n_out)
        if start:
            self._check_continues(start)
            self.architecture = start.architecture
        self.scaling = start.scaling if start else self._scaling()
        self.flat = FlatNetworks(self.architecture)
        self.progress = Progress(params, self.settings.epochs, start.history if start else None)

    def _check_continues(self, start: FittedModel) -> None:
        before, now = (options.architecture_params(a) for a in (start.architecture, self.architecture))
        before.update(standardize=start.standardized, loss_function=start.loss.link)
        now.update(standardize=self.standardize, loss_function=self.loss.link)
        if changed := [name for name in now if now[name] != before[name]]:
            raise ValueError(
                f"this fit goes on from fitted or loaded weights, but {' and '.join(changed)} changed since; "
                "to start afresh, fit sklearn.clone(estimator)"
            )

    def _scaling(self) -> Scaling:
        if not self.standardize:
            return Scaling.none(self.X.shape[1])
        scaling = Scaling(*moments(self.X, *self.train), compress=self.architecture.stabilize)
        if not self.architecture.lifted:
            return scaling
        return replace(scaling, lift=1 - scaling(torch.from_numpy(self.X[self.train.rows].min(0))))

    def _table(self, part: Part) -> Table:
        y = self.targets.encode(self.y, part.rows, self.loss)
        table = Table(self.scaling.table(self.X, part.rows), y, torch.from_numpy(part.weights).float())
        if not self.standardize and not (table.x.isfinite().all() and y.isfinite().all()):
            raise ValueError("X or y has values too large for float32; use standardize=True")
        return table

    def _job(self, memory: Memory | None) -> Job:
        train, valid = self._table(self.train), self._table(self.valid) if self.valid else None
        sample = train.x[:: -(-len(train.x) // _SAMPLE)]
        generator = torch.Generator().manual_seed(self.seed)
        given = self.start.weights() if self.start else [None] * self.flat.members
        starts = [self.architecture.start(member, sample, generator, own) for member, own in enumerate(given)]
        weights, scales = (self.flat.pack(tensors) for tensors in zip(*starts))
        holds = memory and memory.optimizer == self.settings.optimizer and torch.equal(memory.best, weights)
        done = max(1, len(self.start.history.train_loss)) if self.start else 0
        tensors = memory.tensors if memory and holds else None
        return Job(
            self.architecture,
            self.loss,
            self.settings,
            self.seed,
            train,
            valid,
            weights,
            scales,
            done,
            tensors,
        )

    def run(self, memory: Memory | None) -> tuple[FittedModel, Memory | None]:
        job, last = self._job(memory), None
        try:
            with self.progress, closing(distributed.run(job, self.devices)) as epochs:
                for last in epochs:
                    self.progress.update(last)
        except KeyboardInterrupt:
            if last is None:
                raise
            warnings.warn("training was interrupted; the best weights so far are kept", stacklevel=3)
        assert last
        best = last.best.cpu()
        memory = Memory(self.settings.optimizer, best, last.memory) if last.memory else None
        return self._model(job, last, best), memory

    def _report_failures(self, job: Job, networks: list[TNMLP], alive: np.ndarray) -> None:
        """Name the term that stopped each member: in an error if none is left, and otherwise in a warning."""
        rows = torch.cat([table.x for table in (job.train, job.valid) if table])
        failures = [
            f"the neuron '{expression}' did not stay finite: {blame(network, rows)}"
            for expression, network, finite in zip(self.architecture.expressions, networks, alive)
            if not finite
        ]
        if not alive.any():
            raise ValueError("\n".join(failures))
        for failure in failures:
            warnings.warn(f"{failure}. It is left out of the blend.", RuntimeWarning, stacklevel=5)

    def _model(self, job: Job, last: Epoch, best: Tensor) -> FittedModel:
        expressions = self.architecture.expressions
        networks = [self.architecture.network(m, self.flat.unpack(best, m)) for m in range(len(expressions))]
        if not last.alive.all():
            self._report_failures(job, networks, last.alive)
        weights, scores, score = last.alive / last.alive.sum(), np.full(len(networks), np.nan), None
        if job.valid:
            alive = np.flatnonzero(last.alive)
            weights[alive], scores[alive], score = self._validate([networks[m] for m in alive], job.valid)
        members = [Member(*fields) for fields in zip(expressions, weights.tolist(), scores.tolist())]
        curves = self.progress.train_loss, self.progress.valid_loss
        best_epoch = int(last.best_epoch[weights.argmax()])
        if self.start and best_epoch == job.epochs_done:  # no epoch beat the starting weights
            best_epoch = self.start.history.best_epoch
        history = TrainingRecord(self.seed, *curves, best_epoch, score)
        return FittedModel(
            self.architecture,
            networks,
            members,
            self.scaling,
            self.standardize,
            self.targets,
            self.loss,
            history,
        )

    def _validate(self, networks: list[TNMLP], valid: Table) -> tuple[list[float], list[float], float]:
        """The weight and score of each network, and the score of their blend."""
        assert self.valid
        X, y, row_weights = self.X[self.valid.rows], self.y[self.valid.rows], self.valid.weights
        each = torch.stack(
            [outputs([network], [1.0], self.scaling, X, self.devices[0]) for network in networks]
        )
        scores = [self.targets.score(y, self.targets.decode(own, self.loss), row_weights) for own in each]
        if len(networks) == 1:
            return [1.0], scores, scores[0]
        rows = max(_SAMPLE, _BLEND_ELEMENTS // self.targets.n_out)
        targets = dense(valid.y[:rows], self.targets.n_out)
        weights = blend_weights(each[:, :rows].float(), targets, valid.weights[:rows], self.loss)
        blended = torch.tensordot(each.new_tensor(weights), each, 1)
        return weights, scores, self.targets.score(y, self.targets.decode(blended, self.loss), row_weights)
