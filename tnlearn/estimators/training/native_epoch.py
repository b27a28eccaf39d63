"""One epoch in native code, on a CPU: every step with its optimiser, and each member on a thread of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnlearn.estimators.training.epoch import Epochs, Job, is_small
from tnlearn.estimators.training.flat import FlatNetworks
from tnlearn.estimators.training.optimizers import FIRST_TOTALS
from tnlearn.ops.network.native_route import is_native
from tnlearn.runtime.native.epochs import Objective, Table, Trainee, Trainer
from tnlearn.runtime.native.program import first_term_of
from tnlearn.runtime.router import forced_route

_ONE_THREAD = (
    1 << 23
)  # rows times weights in a lone member's step; above this, threads should share each step


def _simple_inputs(job: Job, flat: FlatNetworks) -> Tensor:
    """Marks the inputs whose weights are 0, and stay so, in all terms but the first. They need no work there."""
    used = flat.views((job.weights != 0) | (job.scales != 0))[0]
    simple = ~used.reshape(-1, used.shape[-1]).any(0).view(-1, flat.n_in)[1:].any(0)
    return simple & ~simple.all()


def _places(flat: FlatNetworks, member: int, columns: Tensor, simple: int, learned: int) -> Tensor:
    """A member's parameters, by their places in the flat buffer, in the order in which the trainer has them.

    The trainer's inputs are `columns`. The last `simple` have one term, which has `learned` parameters.
    """
    numbered = torch.arange(flat.members * flat.size).view(flat.members, -1)
    weight, bias, *rest = flat.unpack(numbered, member).values()
    count, full, short = (
        len(flat.firsts[member].learned),
        columns[: flat.n_in - simple],
        columns[flat.n_in - simple :],
    )
    inner, later, blocks = rest[:count], rest[count:], weight.unflatten(1, (-1, flat.n_in))
    first = [torch.cat([blocks[..., full].flatten(1), blocks[:, 0, short]], 1), bias]
    first += [own[..., full] for own in inner] + [own[short] for own in inner[:learned]]
    return torch.cat([part.flatten() for part in first + later])


def native_epochs(job: Job, device: torch.device) -> Epochs | None:
    """The job on the native route, or None if it does not take that route."""
    architecture, settings, forced = job.architecture, job.settings, forced_route()
    if device.type != "cpu" or settings.mixed_precision or forced not in ("auto", "native"):
        return None
    batch, members = job.batch_size, range(len(job.weights))
    if forced == "auto" and (
        is_small(job) or (len(members) == 1 and batch * job.weights.numel() > _ONE_THREAD)
    ):
        return None
    networks = [architecture.compiled(member) for member in members]
    if not all(
        own and is_native(own, forced, device, batch, architecture.sizes, torch.float32) for own in networks
    ):
        return None

    flat, trainees, places = FlatNetworks(architecture), [], []
    is_simple = _simple_inputs(job, flat)
    columns, (decay, l1, l2, gains) = is_simple.argsort(stable=True), job.penalties
    for member, network in enumerate(networks):
        assert network
        first = first_term_of(network.description[0])
        simple, learned = (int(is_simple.sum()), len(first.learned)) if first else (0, 0)
        places.append(_places(flat, member, columns, simple, learned))
        buffers = job.weights, job.scales, decay, l1, l2, job.scales if architecture.stabilize else 1.0
        own: list[Any] = [
            each.take(places[-1]) if isinstance(each, Tensor) else each or 0.0 for each in buffers
        ]
        trainees.append(Trainee(network.description, architecture.sizes, *own)._replace(simple=simple))
    trainer = Trainer(trainees, Objective(*job.loss.formula(), job.loss.quantiles or 0.0), job.optimizer.rule)
    trainer.totals[:] = torch.tensor(FIRST_TOTALS)
    scales, average = job.scales.clone(), trainer.average.numpy()

    def fill(rows: Tensor, buffer: Tensor) -> Tensor:
        for row, own in zip(rows, places):
            row[: len(own)] = buffer.take(own)
        return rows

    def as_flat(rows: Tensor) -> Tensor:
        """The places that the trainer lacks have their starting weights, and a rate of 0."""
        buffer = (
            job.weights.clone()
            if rows is trainer.weights or rows is trainer.average
            else torch.zeros_like(scales)
        )
        for row, own in zip(rows, places):
            buffer.put_(own, row[: len(own)])
        return buffer

    if gains is not None:
        steady, gains = trainer.l1.clone(), fill(torch.zeros_like(trainer.l1), gains)
    tables = [
        Table(x[:, columns] if is_simple.any() else x.contiguous(), y.contiguous(), weights)
        for x, y, weights in filter(None, (job.train, job.valid))
    ]
    held = [np.arange(len(job.valid.x))] * len(members) if job.valid else job.folds

    def measure(train_losses: np.ndarray | float = 0.0) -> np.ndarray:
        found = np.empty((3, len(members)))
        found[0] = train_losses
        found[1] = trainer.measure(tables[-1], held) / [*map(len, held)] if held else 0
        found[2] = np.where(np.isfinite(average).all(1), 0, np.nan)
        return found

    def run(orders: Sequence[np.ndarray], rate: float, sparsity: float) -> np.ndarray:
        if gains is not None:
            torch.add(steady, gains, alpha=sparsity, out=trainer.l1)
        orders = list(orders) * (len(members) // len(orders))
        return measure(trainer.train(tables[0], orders, batch, rate) / [*map(len, orders)])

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
            fill(rows, buffer)

    return Epochs(run, measure, lambda: as_flat(trainer.average), memory, restore)
