"""Rows on their way to the device: resident when they fit, streamed in chunks when they do not."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tnlearn.estimators.data.targets import dense
from tnlearn.estimators.training.flat import FlatNetworks
from tnlearn.runtime.native.epochs import Table

CHUNK = {"cpu": 1 << 20, "cuda": 1 << 25}  # elements of the widest tensor of a chunk
_HOST_ROOM = 1 << 29  # bytes that prepared rows may take on a CPU


Batch = tuple[Tensor, Tensor, Tensor]
"""Prepared inputs, dense targets, and the factor on each row's losses, as (rows, 1)."""


def room(device: torch.device) -> int:
    """The bytes that one table may take on `device`."""
    return torch.cuda.mem_get_info(device)[0] // 3 if device.type == "cuda" else _HOST_ROOM


class Rows:
    """A table as one of `world` processes reads it."""

    def __init__(self, table: Table, flat: FlatNetworks, device: torch.device, rank: int, world: int) -> None:
        self.flat, self.device, self.rank, self.world = flat, device, rank, world
        self.count, self.n_out = len(table.x), flat.shapes[-1][0]
        self.chunk = max(1, CHUNK[device.type] // flat.widest)
        free = room(device) - table.y.nbytes
        self.home = device if table.x.nbytes < free else table.x.device
        self.x, self.y = table.x.to(self.home), table.y.to(self.home)
        # One more weight, of 0, for the rows that pad a short batch.
        weights = torch.cat([table.weights, table.weights.new_zeros(1)])
        self.weights = weights.to(self.home)[:, None] / self.n_out
        self.prepared = not flat.expands or 4 * self.count * flat.prepared_width < free
        if self.prepared and flat.expands:
            shape = (self.count, flat.prepared_width)
            # NumPy asks for huge pages, which are much quicker to map.
            prepared = torch.from_numpy(np.zeros(shape, "f4")) if self.x.is_cpu else self.x.new_zeros(shape)
            for rows, target in zip(self.x.split(self.chunk), prepared.split(self.chunk)):
                flat.prepare(rows, target)
            self.x = prepared
        self.gathered = self.x.new_empty(0)  # kept, as a CPU takes longer to map new memory than to fill it

    def batches(self, orders: Sequence[np.ndarray], size: int) -> Iterator[Batch]:
        """This process's share of each batch. All have one shape, so that one CUDA graph serves them.

        With an order of rows for each member, a batch has the members as its first axis.
        A batch is overwritten by those after it.
        """
        index = np.full((len(orders), -(-max(map(len, orders)) // size), size), self.count)
        for places, order in zip(index, orders):
            places.reshape(-1)[: len(order)] = order
        if size % self.world:
            index = np.pad(index, ((0, 0), (0, 0), (0, -size % self.world)), constant_values=self.count)
        share = index[..., self.rank :: self.world].swapaxes(0, 1)  # (batches, orders, rows)
        own = torch.from_numpy(share.copy()).squeeze(1).to(self.home)
        for chunk in own.split(max(1, self.chunk // own.shape[-1])):
            rows = chunk.flatten()
            real = rows.clamp(max=self.count - 1)
            x = torch.index_select(self.x, 0, real, out=self.gathered.resize_(0))
            ready = self._ready(x, self.y.index_select(0, real), self.weights.index_select(0, rows) / size)
            yield from zip(*(tensor.unflatten(0, chunk.shape).unbind() for tensor in ready))

    def in_order(self) -> Iterator[Batch]:
        """This process's share of the rows, with factors that make the sum of all losses their mean."""
        for start in range(self.rank, self.count, self.chunk * self.world):
            rows = slice(start, min(self.count, start + self.chunk * self.world), self.world)
            yield self._ready(self.x[rows], self.y[rows], self.weights[rows] / self.count)

    def _ready(self, *tensors: Tensor) -> Batch:
        # A copy to the device waits for the steps before it, so the host runs one chunk ahead and no more.
        x, y, factors = (tensor.to(self.device) for tensor in tensors)
        if not self.prepared:
            x = self.flat.prepare(x, x.new_zeros((len(x), self.flat.prepared_width)))
        return x, dense(y, self.n_out), factors
