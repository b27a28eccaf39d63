"""Replay of a function as a CUDA graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_WARM_UPS = 2


class Graphed:
    """`function`, captured at the first call and replayed at every call.

    It must take tensors of fixed shapes, return nothing, never wait for the device, and change only the
    tensors in `state`, in place.
    """

    def __init__(self, function: Callable[..., None], state: Sequence[Tensor]) -> None:
        self.function, self.state = function, state
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> None:
        if self.graph is None:
            self.inputs = [tensor.clone() for tensor in inputs]
            self.graph = self._capture()
        for static, tensor in zip(self.inputs, inputs):
            static.copy_(tensor)
        self.graph.replay()

    def _capture(self) -> torch.cuda.CUDAGraph:
        with torch.cuda.device(self.state[0].device):
            # Kernels compile and libraries allocate in the first calls. Their effects are undone.
            before = [tensor.clone() for tensor in self.state]
            stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(_WARM_UPS):
                    self.function(*self.inputs)
            torch.cuda.current_stream().wait_stream(stream)
            for tensor, saved in zip(self.state, before):
                tensor.copy_(saved)
            # "thread_local" lets other threads, such as NCCL's watchdog, use CUDA meanwhile.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self.function(*self.inputs)
        return graph


def graphed(function: Callable[..., None], state: Sequence[Tensor]) -> Callable[..., None]:
    """`function` as a graph if `state` is on a GPU, and otherwise as it is."""
    return Graphed(function, state) if state[0].is_cuda else function
