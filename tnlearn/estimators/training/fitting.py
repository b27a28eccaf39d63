"""One fit from end to end: rows to a job, the job's epochs, and the best of them to a model."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnlearn.estimators import auto, options, race
from tnlearn.estimators.data.features import Features
from tnlearn.estimators.data.losses import Loss
from tnlearn.estimators.data.scaling import Scaling, chunks, is_indicator, spaced
from tnlearn.estimators.data.split import FOLDS, Examples, Part, Seen, divide, merged
from tnlearn.estimators.data.targets import Labels, Values
from tnlearn.estimators.model.architecture import Architecture
from tnlearn.estimators.model.effects import measure_effects
from tnlearn.estimators.model.fitted import FittedModel, TrainingRecord
from tnlearn.estimators.model.inference import blame
from tnlearn.estimators.model.portfolio import Member
from tnlearn.estimators.training import distributed, preparing
from tnlearn.estimators.training.devices import read_devices
from tnlearn.estimators.training.epoch import Job, is_small
from tnlearn.estimators.training.flat import FlatNetworks
from tnlearn.estimators.training.judging import Judge, Verdict
from tnlearn.estimators.training.loop import Epoch
from tnlearn.estimators.training.optimizers import Penalties
from tnlearn.estimators.training.progress import Progress
from tnlearn.estimators.training.refusals import check_memory, check_units
from tnlearn.inputs.columns import Columns
from tnlearn.inputs.parameters import flag, number, read_seed
from tnlearn.modules.mlp import TNMLP
from tnlearn.runtime.native.epochs import Table
from tnlearn.runtime.router import backend

_SAMPLE = 1024  # rows on which the terms' sizes are measured


class Memory(NamedTuple):
    """The optimiser's state at the end of a fit."""

    optimizer: str
    best: Tensor
    tensors: list[Tensor]

    def holds(self, optimizer: str, weights: Tensor, scales: Tensor) -> bool:
        """Whether the weights are still `best`, and the new rows do not call for much larger steps."""
        _, _, old_scales, *_ = self.tensors
        same = optimizer == self.optimizer and torch.equal(weights, self.best)
        return same and bool((scales <= 3 * old_scales).all())


Task = Callable[[np.ndarray, Part, FittedModel | None], tuple[Values | Labels, Loss]]
"""The targets and the loss, from y, the training rows, and the model that the fit goes on from."""


class Fit:
    """Checks the parameters and prepares the data; `run` then trains."""

    architecture: Architecture
    prepared: preparing.Prepared

    def __init__(
        self,
        params: Mapping[str, Any],
        columns: Columns,
        examples: Examples,
        task: Task,
        start: FittedModel | None,
    ) -> None:
        self.X, self.y, self.start = examples.X, examples.y, start
        self.recipe = start.architecture.recipe if start else options.read_recipe(params["neurons"])
        self.settings = options.read_settings(params, int(np.count_nonzero(examples.weights)), self.recipe)
        self.devices = read_devices(params["gpu"])
        self.standardize = flag("standardize", params["standardize"])
        self.progress = Progress(params, self.settings.epochs, start.history if start else None)
        seed = start.history.seed if start else read_seed(params["random_state"])
        self.seed = distributed.shared_seed(seed, self.devices[0])
        share = number("valid_size", params["valid_size"], below=1)
        seen = start.history.seen if start else Seen()
        division = divide(examples, share, self.seed, self.recipe == "auto", seen)
        self.train, self.valid, folds, trained, self.seen = division
        self.folds = folds * len(auto.KINDS)
        if not (share or self.valid) and len(self.train.rows) <= self.settings.batch_size:
            self.train = merged(self.X, self.y, self.train)
        self.targets, self.loss = task(self.y, self.train, start)
        y = self.targets.encode(self.y, self.train.rows, self.loss)
        if start:
            self._continue(start, params, y, trained)
        else:
            self._begin(columns, params, y)
        self.train_table = self._table(self.prepared.x, y, self.train)
        if self.recipe == "race" and not start:
            classes = self.targets.n_out if y.dim() == 1 else 0
            found = race.entrants(params["neurons"], self.train_table, classes, self.seed)
            self.architecture = replace(self.architecture, expressions=found)
            self._lay_out()

    def _lay_out(self) -> None:
        self.flat = FlatNetworks(self.architecture)
        check_memory(self.flat, len(self.X), self.settings.batch_size, self.devices[0])

    def _begin(self, columns: Columns, params: Mapping[str, Any], y: Tensor) -> None:
        rows = preparing.encode(columns, self.X, self.train, y)
        self.architecture = options.read_architecture(params, len(rows.encoding.sources), self.targets.n_out)
        self._lay_out()
        if self.standardize:
            loss = self.loss if isinstance(self.targets, Values) else None
            weights = torch.from_numpy(self.train.weights)
            self.prepared = preparing.prepare(columns, rows, y, weights, self.architecture, loss)
        else:
            scaling = Scaling.none(self.architecture.sizes[0])
            self.prepared = preparing.Prepared(
                Features(columns, rows.encoding, scaling), None, rows.scaled(scaling)
            )

    def _continue(
        self, start: FittedModel, params: Mapping[str, Any], y: Tensor, trained: np.ndarray
    ) -> None:
        self.architecture = start.architecture
        asked = options.read_architecture(params, self.architecture.sizes[0], self.targets.n_out)
        before, now = (options.architecture_params(each) for each in (self.architecture, asked))
        if self.recipe == "race" == asked.recipe:  # its search is over
            now["neurons"] = before["neurons"]
        before.update(standardize=start.standardized, loss_function=start.loss.link)
        now.update(standardize=self.standardize, loss_function=self.loss.link)
        if changed := [name for name in now if now[name] != before[name]]:
            raise ValueError(
                f"this fit goes on from fitted or loaded weights, but {' and '.join(changed)} changed since; "
                "to start afresh, fit sklearn.clone(estimator)"
            )
        self._lay_out()
        self.prepared = preparing.prepare_again(start.features, start.trend, self.X, self.train, y, trained)
        if self.standardize:
            check_units(start, self.prepared, self.X, self.train.rows, y)

    @backend("torch")
    def _table(self, x: Tensor, y: Tensor, part: Part) -> Table:
        """With a trend, the targets are what it leaves."""
        if not self.standardize and not (x.isfinite().all() and y.isfinite().all()):
            raise ValueError("X or y has values too large for float32; use standardize=True")
        if trend := self.prepared.trend:
            for chunk in chunks(*x.shape):
                y[chunk] -= trend(x[chunk])
        return Table(x, y, torch.from_numpy(part.weights).float())

    def _penalties(self) -> Penalties:
        settings, weights, decay = self.settings, self.flat.penalized(), self.settings.optimizer.weight_decay
        is_auto = self.recipe == "auto"
        return Penalties(
            decay=decay * (weights if is_auto else torch.ones_like(weights)) if decay else None,
            l1=settings.l1 * weights if settings.l1 else None,
            l2=settings.l2 * weights if settings.l2 else None,
            gains=auto.gain_penalties(self.flat, len(self.train.rows)) if is_auto else None,
        )

    def _starts(self) -> tuple[Tensor, Tensor]:
        """The weights that training starts from, and the factors on their learning rates, as flat buffers."""
        train, flat = self.train_table, self.flat
        sample = spaced(train.x, _SAMPLE)
        # Where a trend leaves little, the output layer is small and slow, so that its noise is small too.
        size = float((4 * train.y.square().mean().sqrt()).clamp(0.05, 1)) if self.prepared.trend else 1.0
        generator = torch.Generator().manual_seed(self.seed)
        as_given = self.prepared.features.scaling.limits is not None
        kept = self.start.weights() if self.start else [None] * flat.members
        starts = [
            auto.start(self.architecture, member, sample, generator, own, size)
            if self.recipe == "auto"
            else self.architecture.start(member, sample, generator, own, as_given, size)
            for member, own in enumerate(kept)
        ]
        weights, scales = (flat.pack(tensors) for tensors in zip(*starts))
        if self.recipe:
            indicators = is_indicator(sample)
            flat.clear_curves(scales, indicators, learned=True)
            if not self.start:
                flat.clear_curves(weights, indicators, learned=False)
        return weights, scales

    def _job(self, memory: Memory | None) -> Job:
        features, valid = self.prepared.features, None
        if self.valid:
            x = preparing.Encoded(features.encoding, self.X, self.valid.rows).scaled(features.scaling)
            valid = self._table(x, self.targets.encode(self.y, self.valid.rows, self.loss), self.valid)
        weights, scales = self._starts()
        if memory and not memory.holds(self.settings.optimizer_name, weights, scales):
            memory = None
        return Job(
            architecture=self.architecture,
            loss=self.loss,
            settings=self.settings,
            seed=self.seed,
            train=self.train_table,
            valid=valid,
            folds=self.folds,
            weights=weights,
            scales=scales,
            penalties=self._penalties(),
            epochs_done=max(1, len(self.start.history.train_loss)) if self.start else 0,
            memory=memory.tensors if memory else None,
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
        memory = Memory(self.settings.optimizer_name, best, last.memory) if last.memory else None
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
            warnings.warn(f"{failure}. It is left out.", RuntimeWarning, stacklevel=5)

    def _model(self, job: Job, last: Epoch, best: Tensor) -> FittedModel:
        expressions = self.architecture.expressions
        features, trend, _ = self.prepared
        networks = [
            self.architecture.network(m, self.flat.unpack(best, m), trend) for m in range(len(expressions))
        ]
        if not last.alive.all():
            self._report_failures(job, networks, last.alive)
        alive = np.flatnonzero(last.alive)
        weights, scores = np.zeros(len(networks)), np.full(len(networks), np.nan)
        weights[alive], scores[alive], score = self._judge(job, [networks[m] for m in alive], last)
        members = [Member(*fields) for fields in zip(expressions, weights.tolist(), scores.tolist())]
        curves = self.progress.train_loss, self.progress.valid_loss
        best_epoch = int(last.best_epoch[weights.argmax()])
        if self.start and best_epoch == job.epochs_done:  # no epoch beat the starting weights
            best_epoch = self.start.history.best_epoch
        was_long = not is_small(job) or bool(self.start and self.start.history.was_long)
        history = TrainingRecord(self.seed, *curves, best_epoch, score, self.seen, was_long)
        model = FittedModel(
            self.architecture, networks, members, features, self.standardize, self.targets, self.loss, history
        )
        return replace(model, effects=measure_effects(model, self.X, self.train.rows))

    def _judge(self, job: Job, networks: list[TNMLP], last: Epoch) -> Verdict:
        """The verdict on `networks`, which are the members that stayed finite."""
        features, count = self.prepared.features, len(networks)
        judge = Judge(self.X, self.y, features, self.targets, self.loss, self.devices[0], not is_small(job))
        # The members of one kind weigh the same. With one missing, its kind does not cover the rows, so all do.
        alike = 1
        if self.recipe == "auto":
            alike = FOLDS if last.alive.all() else count
        if job.folds:
            own = [job.folds[member] for member in np.flatnonzero(last.alive)]
            return judge.on_folds(networks, job.train.x, self.train, own, alike)
        weights = None
        if self.recipe == "race" or count == 1:
            weights = np.eye(count)[last.best_loss[last.alive].argmin()].tolist()
        if self.valid:
            return judge.on_rows(networks, self.valid, weights, alike)
        return Verdict(weights or [1 / count] * count, [np.nan] * count, None)
