"""The native route of a linear layer that is called from a compiled graph, or on a type of 16 bits.

Any other call takes the quicker way of `ops.network`, as a network with one layer.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tnlearn.ops.network.native_route import is_native, program_of
from tnlearn.ops.op import Grads, Traits, cast
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.native.passes import NativePasses
from tnlearn.runtime.network import lone_layer

_DTYPES = {2: torch.float16, 4: torch.float32, 8: torch.float64}


def takes_native(basis: Basis, forced: str, traits: Traits) -> bool:
    rows, sizes = traits.x[:-1].numel(), (traits.x[-1], traits.weight[0])
    return basis.is_sum and is_native(
        lone_layer(basis), forced, traits.device, rows, sizes, _DTYPES[traits.itemsize]
    )


class NativeLinear:
    """The two passes. Types of 16 bits are computed in float32, and a layer without a bias gets one of zeros."""

    route = "native"

    def __init__(self, basis: Basis, traits: Traits) -> None:
        self.dtype = _DTYPES[max(traits.itemsize, 4)]
        program = program_of(lone_layer(basis), (traits.x[-1], traits.weight[0]), self.dtype, True)
        self.passes = NativePasses(program, traits.x, (True, True, basis.learns))

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        inner: Tensor | None = None,
        kept: list[Tensor] | None = None,
    ) -> Tensor:
        bias = weight.new_zeros(weight.shape[0]) if bias is None else bias
        return cast(self.passes.forward(self._ready(x, weight, bias, inner)), weight.dtype)

    def backward(
        self,
        needs: Sequence[bool],
        dy: Tensor,
        x: Tensor,
        weight: Tensor,
        inner: Tensor | None = None,
        *kept: Tensor,
    ) -> Grads:
        inputs: Any = x, weight, weight.new_empty(weight.shape[0]), inner  # only the bias's shape matters
        grads = self.passes.backward(needs, self._ready(dy)[0], self._ready(*inputs))
        return [None if grad is None else cast(grad, tensor.dtype) for grad, tensor in zip(grads, inputs)]

    def _ready(self, *tensors: Tensor | None) -> Any:
        return [cast(tensor, self.dtype).contiguous() for tensor in tensors if tensor is not None]
