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
from tnlearn.estimators.data.features import Features
from tnlearn.estimators.data.losses import Loss
from tnlearn.estimators.data.scaling import Scaling, chunks
from tnlearn.estimators.data.split import Part, fingerprints, merged, shuffled, split, were_trained
from tnlearn.estimators.data.targets import Labels, Values, dense
from tnlearn.estimators.model.effects import measure_effects
from tnlearn.estimators.model.fitted import FittedModel, TrainingRecord
from tnlearn.estimators.model.inference import blame, outputs
from tnlearn.estimators.model.portfolio import Member, blend_weights
from tnlearn.estimators.training import distributed, preparing
from tnlearn.estimators.training.batches import Table
from tnlearn.estimators.training.capacity import check_fits
from tnlearn.estimators.training.devices import read_devices
from tnlearn.estimators.training.epoch import Job, is_small
from tnlearn.estimators.training.flat import FlatNetworks
from tnlearn.estimators.training.loop import Epoch
from tnlearn.estimators.training.progress import Progress
from tnlearn.inputs.columns import Columns
from tnlearn.inputs.parameters import flag, number, read_seed
from tnlearn.modules.mlp import TNMLP
from tnlearn.runtime.router import backend

_SAMPLE = 1024  # rows on which the terms' sizes are measured
_BLEND_ELEMENTS = 1 << 18  # of one member's validation outputs; more would not change the weights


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


class Examples(NamedTuple):
    """The arguments of `fit`, read and checked. The last `held_out` rows are those of X_val."""

    columns: Columns
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    held_out: int
    stratify: bool


Task = Callable[[np.ndarray, Part, FittedModel | None], tuple[Values | Labels, Loss]]
"""The targets and the loss, from y, the training rows, and the model that the fit goes on from."""


class Fit:
    """Checks the parameters and prepares the data; `run` then trains."""

    def __init__(
        self, params: Mapping[str, Any], examples: Examples, task: Task, start: FittedModel | None
    ) -> None:
        self.X, self.y, self.start = examples.X, examples.y, start
        self.settings = options.read_settings(params)
        self.devices = read_devices(params["gpu"])
        self.standardize = flag("standardize", params["standardize"])
        self.progress = Progress(params, self.settings.epochs, start.history if start else None)
        seed = start.history.seed if start else read_seed(params["random_state"])
        self.seed = distributed.shared_seed(seed, self.devices[0])
        trained = self._split(examples, number("valid_size", params["valid_size"], below=1))
        self.targets, self.loss = task(self.y, self.train, start)
        y = self.targets.encode(self.y, self.train.rows, self.loss)
        if start:
            self._continue(start, params, y, trained)
        else:
            self._begin(examples.columns, params, y)
        self.train_table = self._table(self.prepared.x, y, self.train)

    def _split(self, examples: Examples, share: float) -> np.ndarray:
        """Choose the parts, and record the rows that train. Returns which rows an earlier fit trained on."""
        _, X, y, weights, held_out, stratify = examples
        own = len(X) - held_out
        prints, before = fingerprints(X[:own], y[:own]), self.start.history.trained if self.start else None
        known = np.empty(0, np.int32) if before is None else before.numpy()
        trained = np.zeros(own, dtype=bool)
        if len(known):
            trained = were_trained(prints, known, shuffled(weights[:own], self.seed))
        self.train, self.valid = split(
            y, weights[:own], 0 if held_out else share, stratify, self.seed, trained
        )
        new = self.train.rows[~trained[self.train.rows]]
        self.fingerprints = torch.from_numpy(np.sort(np.concatenate([known, prints[new]])))
        if held_out:
            rows = own + shuffled(weights[own:], self.seed)
            self.valid = Part.of(rows, weights[rows])
        elif not share and len(self.train.rows) <= self.settings.batch_size:
            self.train = merged(X, y, self.train)
        return trained

    def _lay_out(self) -> None:
        self.flat = FlatNetworks(self.architecture)
        check_fits(self.flat, len(self.X), self.settings.batch_size, self.devices[0])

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
            preparing.check_not_adrift(self.prepared, y)

    @backend("torch")
    def _table(self, x: Tensor, y: Tensor, part: Part) -> Table:
        """With a trend, the targets are what it leaves."""
        if not self.standardize and not (x.isfinite().all() and y.isfinite().all()):
            raise ValueError("X or y has values too large for float32; use standardize=True")
        if trend := self.prepared.trend:
            for chunk in chunks(*x.shape):
                y[chunk] -= trend(x[chunk])
        return Table(x, y, torch.from_numpy(part.weights).float())

    @staticmethod
    def _output_size(residuals: Tensor) -> float:
        """Where a trend leaves little, the output layer is small and slow, so that its noise is small too."""
        return float((4 * residuals.square().mean().sqrt()).clamp(0.05, 1))

    def _job(self, memory: Memory | None) -> Job:
        features, train, valid = self.prepared.features, self.train_table, None
        if self.valid:
            x = preparing.Encoded(features.encoding, self.X, self.valid.rows).scaled(features.scaling)
            valid = self._table(x, self.targets.encode(self.y, self.valid.rows, self.loss), self.valid)
        sample = train.x[:: -(-len(train.x) // _SAMPLE)]
        size = self._output_size(train.y) if self.prepared.trend else 1.0
        generator, as_given = torch.Generator().manual_seed(self.seed), features.scaling.limits is not None
        given = self.start.weights() if self.start else [None] * self.flat.members
        starts = [
            self.architecture.start(member, sample, generator, own, as_given, size)
            for member, own in enumerate(given)
        ]
        weights, scales = (self.flat.pack(tensors) for tensors in zip(*starts))
        done = max(1, len(self.start.history.train_loss)) if self.start else 0
        tensors = (
            memory.tensors if memory and memory.holds(self.settings.optimizer, weights, scales) else None
        )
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
        expressions, (features, trend, _) = self.architecture.expressions, self.prepared
        networks = [
            self.architecture.network(m, self.flat.unpack(best, m), trend) for m in range(len(expressions))
        ]
        if not last.alive.all():
            self._report_failures(job, networks, last.alive)
        weights, scores, score = last.alive / last.alive.sum(), np.full(len(networks), np.nan), None
        if job.valid:
            alive = np.flatnonzero(last.alive)
            weights[alive], scores[alive], score = self._validate(
                [networks[m] for m in alive], not is_small(job)
            )
        members = [Member(*fields) for fields in zip(expressions, weights.tolist(), scores.tolist())]
        curves = self.progress.train_loss, self.progress.valid_loss
        best_epoch = int(last.best_epoch[weights.argmax()])
        if self.start and best_epoch == job.epochs_done:  # no epoch beat the starting weights
            best_epoch = self.start.history.best_epoch
        history = TrainingRecord(self.seed, *curves, best_epoch, score, self.fingerprints)
        model = FittedModel(
            self.architecture, networks, members, features, self.standardize, self.targets, self.loss, history
        )
        return replace(model, effects=measure_effects(model, self.X, self.train.rows))

    def _validate(self, networks: list[TNMLP], compiles: bool) -> tuple[list[float], list[float], float]:
        """The weight and score of each network, and the score of their blend."""
        assert self.valid
        (rows, row_weights), features, device = self.valid, self.prepared.features, self.devices[0]
        X, targets, loss = self.X[rows], self.targets, self.loss

        def score(blended: list[TNMLP], weights: list[float]) -> float:
            found = outputs(
                blended, weights, features, X, device, lambda each: targets.decode(each, loss), compiles
            )
            return targets.score(self.y[rows], found, row_weights, loss)

        scores = [score([network], [1.0]) for network in networks]
        if len(networks) == 1:
            return [1.0], scores, scores[0]
        few = max(_SAMPLE, _BLEND_ELEMENTS // targets.n_out)
        each = np.stack(
            [outputs([network], [1.0], features, X[:few], device, Tensor.numpy) for network in networks]
        )
        wanted = dense(targets.encode(self.y, rows[:few], loss), targets.n_out)
        weights = blend_weights(
            torch.from_numpy(each).float(), wanted, torch.from_numpy(row_weights[:few]).float(), loss
        )
        return weights, scores, score(networks, weights)
