"""How a network runs on a GPU: pure functions, whose limits are where offline compiles began to spill."""

from collections.abc import Sequence
from typing import NamedTuple

from tnlearn.compiler.description import Description
from tnlearn.compiler.network import Network
from tnlearn.ops.linear import tuning
from tnlearn.ops.linear.tuning import LinearShape
from tnlearn.runtime.tiles import WIDEST_ROW, cover

AUTOMATIC = False
"""Whether "auto" runs a network on a GPU as one operation. Its kernels have not run on a GPU yet.

Set this once `make gpu` passes, and bench/test_network.py shows a gain.
"""

_MOST_LAYERS = 8  # of one kernel, whose compile takes about as long as that of each layer's together


class NetworkTile(NamedTuple):
    rows: int
    blocks: tuple[int, ...]  # the first layer's inputs in one step, then what covers each layer's outputs
    warps: int
    stages: int


def layer_route(description: Description, shape: LinearShape, rows: int, forced: str) -> str | None:
    """The route of one layer with its prologue, or None if the network must run layer by layer."""
    route = tuning.route(description, shape, rows) if forced == "auto" else forced
    if not description.prologue.norm or (
        route == "fused" and shape.n_in <= tuning.widest_row(description, shape)
    ):
        return route
    return "expand" if route and shape.n_in <= WIDEST_ROW else None


def forward(network: Network, shapes: Sequence[LinearShape]) -> NetworkTile | None:
    """The tile of one kernel for the whole forward pass, or None if the layers need a kernel each."""
    if not 1 < len(network) <= _MOST_LAYERS or network[0].prologue.norm:
        return None
    blocks = [cover(shape.n_out, 1 << 30) for shape in shapes]
    widest = [tuning.widest_row(description, shape) for description, shape in zip(network, shapes)]
    if any(max(blocks[max(i - 1, 0) : i + 1]) > most for i, most in enumerate(widest)):
        return None
    first = tuning.tiles(network[0], shapes[0])[0]
    is_light = max(blocks) <= 32 and all(
        d.is_sum and d.is_elementary and not d.prologue.norm for d in network
    )
    rows = 128 if is_light and shapes[0].itemsize == 2 else tuning.rows_beside(max(blocks), shapes[0])
    return NetworkTile(rows, (min(first.cols, 32), *blocks), warps=4, stages=min(first.stages, 2))
