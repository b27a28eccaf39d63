"""Where the native route can run, and where "auto" takes it."""

import os
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.util import find_spec

import torch

from tnlearn.compiler.backends.native import live_pieces, slots_of
from tnlearn.compiler.description import Description
from tnlearn.compiler.functions import FUNCTIONS
from tnlearn.compiler.ir import Node, walk
from tnlearn.compiler.network import Network

AUTOMATIC = os.environ.get("TNLEARN_NATIVE") != "0"
"""Whether "auto" may take the route. It is read when a call is first planned."""

LARGE_EXPANSION = 1 << 15  # values of terms
_CHEAP = ("add", "mul", "neg", "pow", "abs", "relu")
_MOST_NODES, _MOST_COSTLY = 160, 32  # in a layer; more would take over four seconds to compile
_FEW_WEIGHTS, _FEW_VALUES = 12_288, 2048  # the values are those of one row's terms
_FEW_ROWS = 16  # a layer with more of either needs at least so many rows
_WEIGHTS_PER_ROW = 8192  # and one row for so many weights
_THIN_OUTPUTS, _THIN_INPUTS = 96, 2048  # with more inputs, a tile's terms leave the processor's cache
_MOST_WEIGHTS = {True: 49_152, False: 262_144}  # of a layer that is not thin, by `is_elementary`
_MOST_EDGES = 65_536  # inputs times outputs of a long spline, whose weights each thread copies


@cache
def obstacle(device: torch.device) -> str:
    """Why native code cannot run on `device`, or "" if it can."""
    if device.type != "cpu":
        return f"it runs on the CPU, and the input is on {device}"
    if os.name != "posix":
        return "it needs Linux or macOS"
    if "python" not in os.path.basename(sys.executable or "").lower() or getattr(sys, "frozen", False):
        return "it compiles in a child process, and this program has no Python to start"
    return "" if find_spec("numba") else "Numba is not installed"


def suits(terms: Iterable[Node], dtype: torch.dtype) -> bool:
    """Whether "auto" may take the route for these terms at some size. It was measured only with AVX2."""
    measured = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    is_quick = len(nodes := walk(terms)) <= _MOST_NODES and _count_costly(nodes) <= _MOST_COSTLY
    return AUTOMATIC and measured and dtype in (torch.float32, torch.float64) and is_quick


def _count_costly(nodes: Iterable[Node]) -> int:
    return sum(node.op in FUNCTIONS and node.op not in _CHEAP for node in nodes)


def is_too_wide(weight: torch.Tensor, is_elementary: bool) -> bool:
    """A quick test for a layer that "auto" never runs natively, which spares a small call the search for a plan."""
    return is_elementary and weight.numel() > _MOST_WEIGHTS[True] and weight.shape[0] > _THIN_OUTPUTS


def wins(network: Network, rows: int, sizes: Sequence[int], dtype: torch.dtype) -> bool:
    """Whether the route is the faster one for a network.

    torch multiplies wide layers as well, passes over their weights fewer times, and does not pad one row to a whole
    vector, which counts if the rows are few. But it writes every term to memory, which counts if the outputs are
    few, and multiplies a spline's zeros.
    """
    for layer, n_in, n_out in zip(network, sizes, sizes[1:]):
        weights = n_in * n_out * len(layer.block_members)
        is_thin = n_out <= _THIN_OUTPUTS and n_in <= _THIN_INPUTS
        is_small = weights <= _FEW_WEIGHTS and n_in * slots_of(layer)[-1] <= _FEW_VALUES
        has_rows = is_small or rows >= max(_FEW_ROWS, weights // _WEIGHTS_PER_ROW)
        is_sparse = any(live_pieces(layer)) and n_in * n_out <= _MOST_EDGES
        is_narrow = is_thin or is_sparse or weights <= _MOST_WEIGHTS[layer.is_elementary]
        if not (has_rows and is_narrow and suits([*layer.terms, layer.formula], dtype)):
            return False
    return True


def expansion_wins(description: Description, is_large: bool, dtype: torch.dtype) -> bool:
    """The same for the terms alone. Plain products are bound by memory, where torch does as well."""
    is_costly = _count_costly(walk(description.terms)) > 0
    pays = not description.is_elementary or (is_large and is_costly and len(description.terms) > 1)
    return pays and suits(description.terms, dtype)
