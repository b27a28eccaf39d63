"""The launches of a network for a GPU that need not be present, found by a dry run."""

from torch import Tensor

from tnlearn.ops.network.fused_route import triton_passes
from tnlearn.runtime.ahead import dry_run
from tnlearn.runtime.gpus import Gpu
from tnlearn.runtime.network import CompiledNetwork
from tnlearn.runtime.offline.child import Launch


def record_launches(
    network: CompiledNetwork, gpu: Gpu, route: str, x: Tensor, parameters: list[Tensor | None]
) -> list[Launch]:
    """The distinct launches of forward and backward, given CPU tensors: x, and each layer's weight, bias and `inner`.

    There are none if the network would run layer by layer.
    """
    if (passes := triton_passes(network, route, [x, *parameters], gpu)) is None:
        return []
    tensors = [tensor for tensor in (x, *parameters) if tensor is not None]
    kept: list[Tensor] = []
    with dry_run() as deferred:
        passes.backward([True] * len(tensors), passes.forward(tensors, kept), tensors, *kept)
    return [Launch(found.kernels.source, gpu.capability, *found[1:-1]) for found in dict.fromkeys(deferred)]
