"""Training in native code: whole epochs with their optimiser, and each network on a thread of its own.

All is plain data. A network's parameters are one vector: each layer's weight, bias and learned parameters in turn.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnlearn.compiler.backends.native import loss_source
from tnlearn.compiler.ir import Node
from tnlearn.compiler.network import Network
from tnlearn.runtime.native import library, records, threads
from tnlearn.runtime.native.program import Program, sources_of, tiling_of
from tnlearn.runtime.native.records import Rule

_CALL = 1 << 30  # multiply-adds of each thread's forward passes between two chances for Ctrl-C


class Table(NamedTuple):
    """Features as (rows, in); targets as (rows, out), or class numbers as (rows,); and a weight for each row."""

    x: Tensor
    y: Tensor
    weights: Tensor


class Objective(NamedTuple):
    """The loss of one output, as `loss_source` takes it, and the `level` of each output."""

    formula: Node
    softmax: bool = False
    levels: Sequence[float] | float = 0.0


class Trainee(NamedTuple):
    """A network and how its parameters learn. Each setting is one number, or a vector with one for each parameter.

    Attributes:
        sizes: every width, from the input's to the output's.
        weights: where the parameters start.
        rates: factors on the learning rate.
        decays: each step takes rate * decay of a parameter away, as AdamW does.
        l1, l2: the loss gains l1 * |w| + l2 * w**2.
        scales: factors on the gradient, before it is clipped.
        simple: how many inputs, the last, have only the first term; see `Program`. In each row of the first weight
            they have one place each, after the others' blocks, and what they learn follows what the others learn.
    """

    network: Network
    sizes: Sequence[int]
    weights: Tensor
    rates: Tensor | float = 1.0
    decays: Tensor | float = 0.0
    l1: Tensor | float = 0.0
    l2: Tensor | float = 0.0
    scales: Tensor | float = 1.0
    simple: int = 0


class Trainer:
    """Trains float32 networks side by side. The results do not depend on the number of threads.

    Attributes:
        weights, average, first, second: for each network a row, padded with zeros: its parameters, their running
            mean, and the optimiser's moments. They may be read and written between calls.
        scales, rates, l1: likewise, those of each `Trainee`.
        totals: for each network, the three totals of `rule`.
    """

    def __init__(self, trainees: Sequence[Trainee], objective: Objective, rule: Rule) -> None:
        dtype, needed = torch.float32, ("backward", "epoch")
        tiling = tiling_of(dtype)
        sources = [
            text for own in trainees for text in sources_of(own.network, dtype, *needed, simple=own.simple)
        ]
        self._libraries = library.load(loss_source(*objective[:2], tiling), *sources)
        self._programs = [Program(t.network, t.sizes, dtype, *needed, simple=t.simple) for t in trainees]
        self._entry, self._loss = (
            self._programs[0].entry("epoch", "epoch"),
            self._libraries[0].address("loss"),
        )
        (self._widths,) = {(own.sizes[0], own.sizes[-1]) for own in trainees}
        self._levels = np.broadcast_to(objective.levels, trainees[0].sizes[-1]).astype(np.float32)
        self._rule = records.packed([rule])
        self._cost = max(program.cost for program in self._programs)
        room = -(-max(program.record.size for program in self._programs) // tiling.wide) * tiling.wide
        self._numbers = torch.zeros((len(trainees), 9, room + tiling.wide), dtype=dtype, device="cpu")
        self.weights, self.average, self.first, self.second, self.scales, self.rates, _, self.l1, _ = (
            self._numbers[..., :room].unbind(1)
        )
        self.totals = self._numbers[:, 0, room : room + 3]  # a cache line apart from every other thread's
        self._work = [self._numbers.new_empty(program.record.work) for program in self._programs]
        self._pointers, members = [], []
        for own, program, numbers, work in zip(trainees, self._programs, self._numbers, self._work):
            start = own.weights.detach()
            for row, values in zip(
                numbers, (start, start, 0, 0, own.scales, own.rates, own.decays, own.l1, 2 * own.l2)
            ):
                row[: program.record.size] = values
            rows = [row.data_ptr() for row in numbers]
            self._pointers += [program.tensors_in(rows[0]), program.tensors_in(rows[1])]
            pointers = map(records.address, self._pointers[-2:])
            members.append(
                records.Member._make([program.address, work.data_ptr(), *pointers, *rows, rows[0] + 4 * room])
            )
        self._members = records.packed(members)

    def train(self, table: Table, orders: Sequence[np.ndarray], batch: int, rate: float) -> np.ndarray:
        """One epoch. Each network takes the rows that its order lists, `batch` at a time.

        Returns each network's weighted sum of its rows' losses. A step's loss is that sum over its rows, divided
        by `batch`.
        """
        return self._run(table, orders, batch, records.address(self._rule), rate)

    def measure(self, table: Table, orders: Sequence[np.ndarray]) -> np.ndarray:
        """Each network's weighted sum of those rows' losses, with its averaged weights."""
        return self._run(table, orders, 4096, 0, 0.0)

    def _run(
        self, table: Table, orders: Sequence[np.ndarray], batch: int, rule: int, rate: float
    ) -> np.ndarray:
        orders = [np.ascontiguousarray(order, np.int64) for order in orders]
        _check(table, orders, *self._widths)
        networks = len(self._programs)
        losses = np.zeros((networks, 8))  # a cache line for each
        rows = [
            records.Order(order.ctypes.data, len(order), loss.ctypes.data)
            for order, loss in zip(orders, losses, strict=True)
        ]
        x, y, weights = (tensor.data_ptr() for tensor in table)
        fields: list[Any] = [batch, records.address(self._members), networks, rule, rate, self._loss]
        fields += [self._levels.ctypes.data, x, *((y, 0) if table.y.dim() == 2 else (0, y)), weights]
        count = min(torch.get_num_threads(), networks)
        stride = max(1, _CALL * count // (networks * batch * self._cost))
        for start in range(0, -(-max(map(len, orders)) // batch), stride):
            epoch = records.Epoch(0, start, start + stride, *fields)
            threads.run(self._entry, records.packed([epoch, *rows]).tobytes(), count)
        return losses[:, 0]


def _check(table: Table, orders: Sequence[np.ndarray], n_in: int, n_out: int) -> None:
    """The kernels check no bounds."""
    rows, has_classes = table.x.shape[0], table.y.dim() == 1
    shapes = (rows, n_in), (rows,) if has_classes else (rows, n_out), (rows,)
    dtypes = torch.float32, torch.int64 if has_classes else torch.float32, torch.float32
    for tensor, shape, dtype in zip(table, shapes, dtypes):
        if tensor.shape != shape or tensor.dtype != dtype or not (tensor.is_cpu and tensor.is_contiguous()):
            raise ValueError(f"a table needs a contiguous {dtype} tensor of shape {shape} on the CPU")
    limits = [(order, rows) for order in orders] + ([(table.y.numpy(), n_out)] if has_classes else [])
    for numbers, limit in limits:
        if numbers.view(np.uint64).max(initial=0) >= limit:
            raise ValueError(f"row and class numbers must be from 0 to {limit - 1}")
