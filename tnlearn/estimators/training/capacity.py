"""The refusal of a network that cannot fit in memory, before any of it is allocated."""

import math
import os
from pathlib import Path

import torch

from tnlearn.estimators.training.flat import FlatNetworks

_COPIES = 12  # of the weights: the start, the best, the average, the gradient, the moments, the rates...
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def capacity(device: torch.device) -> float:
    """The bytes of memory that a device has, used or not."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    if not hasattr(os, "sysconf"):  # Windows, which refuses an allocation at once
        return math.inf
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return min(
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), math.inf if limit == "max" else int(limit)
    )


def check_fits(flat: FlatNetworks, rows: int, batch_size: int, device: torch.device) -> None:
    weights, sizes = flat.members * flat.size, flat.architecture.sizes
    activations = 3 * min(rows, batch_size) * (flat.prepared_width + flat.members * sum(sizes[1:]))
    training, table = _COPIES * weights + activations, rows * sizes[0]
    host = training if device.type == "cpu" else 4 * weights
    for place, numbers in ((device, training), (torch.device("cpu"), host + table)):
        if 4 * numbers > (room := capacity(place)):
            raise ValueError(
                f"training {weights:,} weights on {rows:,} rows takes about {4 * numbers / 1e9:,.1f} GB, and "
                f"{place} has {room / 1e9:,.1f} GB; use a smaller layers_list or batch_size, or fewer rows"
            )
