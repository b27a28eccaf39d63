"""One epoch in native code, on a CPU: every step with its optimiser, and each member on a thread of its own."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tnlearn.estimators.training.epoch import Epochs, Job, is_small
from tnlearn.estimators.training.flat import FlatNetworks
from tnlearn.estimators.training.optimizers import FIRST_TOTALS
from tnlearn.ops.network.native_route import is_native
from tnlearn.runtime.native.epochs import Objective, Table, Trainee, Trainer
from tnlearn.runtime.native.program import first_term_of
from tnlearn.runtime.network import CompiledNetwork
from tnlearn.runtime.router import forced_route

# Rows times weights in a lone member's step. Above this, threads should share each step, as they do in torch.
_ONE_THREAD = 1 << 23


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
    full, short = columns.split([flat.n_in - simple, simple])
    count = len(flat.firsts[member].learned)
    inner, later, blocks = rest[:count], rest[count:], weight.unflatten(1, (-1, flat.n_in))
    first = [torch.cat([blocks[..., full].flatten(1), blocks[:, 0, short]], 1), bias]
    first += [own[..., full] for own in inner] + [own[short] for own in inner[:learned]]
    return torch.cat([part.flatten() for part in first + later])


def _networks(job: Job, device: torch.device) -> list[CompiledNetwork] | None:
    """Each member, if the job takes the native route."""
    architecture, forced = job.architecture, forced_route()
    if device.type != "cpu" or job.settings.mixed_precision or forced not in ("auto", "native"):
        return None
    is_lone_and_large = len(job.weights) == 1 and job.batch_size * job.weights.numel() > _ONE_THREAD
    if forced == "auto" and (is_small(job) or is_lone_and_large):
        return None
    networks = []
    for network in map(architecture.compiled, range(len(job.weights))):
        if not (
            network and is_native(network, forced, device, job.batch_size, architecture.sizes, torch.float32)
        ):
            return None
        networks.append(network)
    return networks


def _trainee(job: Job, network: CompiledNetwork, places: Tensor, simple: int) -> Trainee:
    def own(buffer: Tensor | None) -> Tensor | float:
        return 0.0 if buffer is None else buffer.take(places)

    return Trainee(
        network.description,
        job.architecture.sizes,
        job.weights.take(places),
        rates=own(job.scales),
        decays=own(job.penalties.decay),
        l1=own(job.penalties.l1),
        l2=own(job.penalties.l2),
        scales=own(job.scales) if job.architecture.stabilize else 1.0,
        simple=simple,
    )


def native_epochs(job: Job, device: torch.device) -> Epochs | None:
    """The job on the native route, or None if it does not take that route."""
    if not (networks := _networks(job, device)):
        return None
    flat, trainees, places = FlatNetworks(job.architecture), [], []
    is_simple = _simple_inputs(job, flat)
    columns = is_simple.argsort(stable=True)
    for member, network in enumerate(networks):
        first = first_term_of(network.description[0])
        simple, learned = (int(is_simple.sum()), len(first.learned)) if first else (0, 0)
        places.append(_places(flat, member, columns, simple, learned))
        trainees.append(_trainee(job, network, places[-1], simple))
    trainer = Trainer(trainees, Objective(*job.loss.formula(), job.loss.quantiles or 0.0), job.optimizer.rule)
    trainer.totals[:] = torch.tensor(FIRST_TOTALS)
    scales, zeros = job.scales.clone(), torch.zeros_like(job.scales)

    def fill(rows: Tensor, buffer: Tensor) -> Tensor:
        """Copy a flat buffer into rows of the trainer."""
        for row, own in zip(rows, places):
            row[: len(own)] = buffer.take(own)
        return rows

    def as_flat(rows: Tensor, others: Tensor) -> Tensor:
        """Rows of the trainer as a flat buffer, which has `others` in the places that the trainer lacks."""
        buffer = others.clone()
        for row, own in zip(rows, places):
            buffer.put_(own, row[: len(own)])
        return buffer

    def table(x: Tensor, y: Tensor, weights: Tensor) -> Table:
        return Table(x[:, columns] if is_simple.any() else x.contiguous(), y.contiguous(), weights)

    gains = job.penalties.gains
    if gains is not None:
        steady, gains = trainer.l1.clone(), fill(torch.zeros_like(trainer.l1), gains)
    train = table(*job.train)
    valid, held = train, job.folds
    if job.valid:
        valid, held = table(*job.valid), [np.arange(len(job.valid.x))] * len(networks)

    def measure(train_losses: np.ndarray | float = 0.0) -> np.ndarray:
        found = np.empty((3, len(networks)))
        found[0] = train_losses
        found[1] = trainer.measure(valid, held) / [len(rows) for rows in held] if held else 0
        found[2] = np.where(np.isfinite(trainer.average.numpy()).all(1), 0, np.nan)
        return found

    def run(orders: Sequence[np.ndarray], rate: float, sparsity: float) -> np.ndarray:
        if gains is not None:
            torch.add(steady, gains, alpha=sparsity, out=trainer.l1)
        orders = list(orders) * (len(networks) // len(orders))
        return measure(trainer.train(train, orders, job.batch_size, rate) / [len(rows) for rows in orders])

    def average() -> Tensor:
        return as_flat(trainer.average, job.weights)

    def memory() -> list[Tensor]:
        first, second = as_flat(trainer.first, zeros), as_flat(trainer.second, zeros)
        return [
            as_flat(trainer.weights, job.weights),
            average(),
            scales,
            trainer.totals[0].clone(),
            first,
            second,
        ]

    def restore(saved: list[Tensor]) -> None:
        weights, mean, scales[:], trainer.totals[:], first, second = saved
        fill(trainer.weights, weights)
        fill(trainer.average, mean)
        fill(trainer.first, first)
        fill(trainer.second, second)
        fill(trainer.rates, scales)
        if job.architecture.stabilize:
            fill(trainer.scales, scales)

    return Epochs(run, measure, average, memory, restore)
