"""One epoch in native code, on a CPU: every step with its optimiser, and each member on a thread of its own."""

import numpy as np
import torch
from torch import Tensor

from tnlearn.estimators.training.epoch import Epochs, Job, is_small
from tnlearn.estimators.training.flat import FlatNetworks
from tnlearn.estimators.training.optimizers import FIRST_TOTALS
from tnlearn.ops.network.native_route import is_native
from tnlearn.runtime.native.epochs import Objective, Table, Trainee, Trainer
from tnlearn.runtime.router import forced_route

_ONE_THREAD = (
    1 << 23
)  # rows times weights in a lone member's step; above this, threads should share each step


def native_epochs(job: Job, device: torch.device) -> Epochs | None:
    """The job on the native route, or None if it does not take that route."""
    architecture, settings, forced = job.architecture, job.settings, forced_route()
    if device.type != "cpu" or settings.mixed_precision or forced not in ("auto", "native"):
        return None
    batch, members = min(settings.batch_size, len(job.train.x)), range(len(job.weights))
    if forced == "auto" and (
        is_small(job) or (len(members) == 1 and batch * job.weights.numel() > _ONE_THREAD)
    ):
        return None
    networks = [architecture.compiled(member) for member in members]
    if not all(
        own and is_native(own, forced, device, batch, architecture.sizes, torch.float32) for own in networks
    ):
        return None

    # Each member's parameters, by their places in the flat buffer, in the order in which the trainer has them.
    flat, optimizer = FlatNetworks(architecture), job.optimizer
    numbered = torch.arange(job.weights.numel()).view_as(job.weights)
    places = [torch.cat([part.flatten() for part in flat.unpack(numbered, m).values()]) for m in members]
    trainees = []
    for network, own in zip(networks, places):
        assert network
        weights, scales, penalized = (
            buffer.take(own) for buffer in (job.weights, job.scales, flat.penalized())
        )
        penalties = optimizer.weight_decay, settings.l1 * penalized, settings.l2 * penalized
        clipped = scales if architecture.stabilize else 1.0
        trainees.append(
            Trainee(network.description, architecture.sizes, weights, scales, *penalties, clipped)
        )
    trainer = Trainer(trainees, Objective(*job.loss.formula(), job.loss.quantiles or 0.0), optimizer.rule)
    trainer.totals[:] = torch.tensor(FIRST_TOTALS)
    scales, average = job.scales.clone(), trainer.average.numpy()
    tables = [
        [Table(*(t.contiguous() for t in table))] * len(members) for table in (job.train, job.valid) if table
    ]
    in_order = [np.arange(len(job.valid.x))] * len(members) if job.valid else []

    def measure(train_losses: np.ndarray | float = 0.0) -> np.ndarray:
        found = np.empty((3, len(members)))
        found[0] = train_losses / len(job.train.x)
        found[1] = trainer.measure(tables[1], in_order) / len(in_order[0]) if in_order else 0
        found[2] = np.where(np.isfinite(average).all(1), 0, np.nan)
        return found

    def run(order: np.ndarray, rate: float) -> np.ndarray:
        return measure(trainer.train(tables[0], [order] * len(members), batch, rate, seed=0))

    def as_flat(rows: Tensor) -> Tensor:
        buffer = torch.zeros_like(job.weights)
        for row, own in zip(rows, places):
            buffer.put_(own, row[: len(own)])
        return buffer

    def memory() -> list[Tensor]:
        weights, mean, first, second = map(
            as_flat, (trainer.weights, trainer.average, trainer.first, trainer.second)
        )
        return [weights, mean, scales, trainer.totals[0].clone(), first, second]

    def restore(saved: list[Tensor]) -> None:
        weights, mean, scales[:], trainer.totals[:], first, second = saved
        pairs = [
            (trainer.weights, weights),
            (trainer.average, mean),
            (trainer.first, first),
            (trainer.second, second),
        ]
        for rows, buffer in [
            *pairs,
            (trainer.rates, scales),
            *[(trainer.scales, scales)] * architecture.stabilize,
        ]:
            for row, own in zip(rows, places):
                row[: len(own)] = buffer.take(own)

    return Epochs(run, measure, lambda: as_flat(trainer.average), memory, restore)
