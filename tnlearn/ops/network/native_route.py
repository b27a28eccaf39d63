"""Which calls of a network take the native route, and their passes."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from tnlearn.runtime.native import tuning
from tnlearn.runtime.native.passes import NativePasses
from tnlearn.runtime.native.program import Program
from tnlearn.runtime.network import CompiledNetwork
from tnlearn.runtime.router import choose


def is_native(
    network: CompiledNetwork,
    forced: str,
    device: torch.device,
    rows: int,
    sizes: Sequence[int],
    dtype: torch.dtype,
) -> bool:
    """Whether a call takes the route. `sizes` is every width, from the input's to the output's."""

    def fastest() -> str | None:
        return "native" if tuning.wins(network.description, rows, sizes, dtype) else None

    route = choose(forced, device, network.nodes, native=fastest)
    return route == "native" and 0 not in sizes and all(basis.blocks for _, basis in network.layers)


@lru_cache(maxsize=256)
def program_of(network: CompiledNetwork, sizes: tuple[int, ...], dtype: torch.dtype, trains: bool) -> Program:
    return Program(network.description, sizes, dtype, "passes", *["backward"] * trains)


def native_passes(
    network: CompiledNetwork, forced: str, tensors: Sequence[Tensor | None]
) -> NativePasses | None:
    """The passes for x and then each layer's weight, bias and `inner`, if the route takes these as they are.

    A faulty call gets None too. Its error is raised when it runs layer by layer.
    """
    x, *parameters = tensors
    assert x is not None
    same = all(t is None or (t.dtype is x.dtype and t.is_cpu) for t in tensors)
    if not same or x.dtype not in (torch.float32, torch.float64) or (sizes := network.sizes(tensors)) is None:
        return None
    if not is_native(network, forced, x.device, math.prod(x.shape[:-1]), sizes, x.dtype):
        return None
    return NativePasses(
        program_of(network, tuple(sizes), x.dtype, any(t is not None and t.requires_grad for t in tensors)),
        x.shape,
        [t is not None for t in parameters],
    )
