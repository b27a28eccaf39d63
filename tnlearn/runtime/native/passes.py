"""A network's forward and backward passes in native code. A small call's time is Python's, so little runs here."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tnlearn.errors import InputError
from tnlearn.runtime.native import records, threads
from tnlearn.runtime.native.program import Program

_PART = 1 << 20  # multiply-adds; a thread that gets fewer gains nothing
_CALL = 1 << 28  # multiply-adds of each thread between two chances for Ctrl-C; costly terms take longer
_address = Tensor.data_ptr


class NativePasses:
    """The passes for one shape of input.

    Their `tensors` are x, then those of each layer's weight, bias and matrix of learned parameters that are
    `present`. The caller has checked their shapes, and that all are contiguous, on the CPU and of the program's type.
    """

    route = "native"

    def __init__(self, program: Program, x: Sequence[int], present: Sequence[bool]) -> None:
        self._program, self._rows, self._y = program, math.prod(x[:-1]), (*x[:-1], program.sizes[-1])
        self._forward, self._backward = (program.entry("passes", name) for name in ("forward", "backward"))
        tile = program.tiling.rows
        self.saved = -(-self._rows // tile) * program.record.saved
        """How many numbers the forward pass keeps for the backward pass: the inputs of the later layers."""
        self._work = program.record.work * program.tiling.itemsize
        self._most_parts = max(1, self._rows // max(tile // 4, _PART // program.cost))
        self._call_rows = max(1, _CALL // program.cost // tile) * tile
        self._is_small = self._most_parts == 1 and self._work <= threads.KEPT
        # A `records.Pass`, then the `Tensors`, in which what is absent stays 0.
        head, layers = (
            records.layout(records.Pass).format,
            "".join("q" if there else "8x" for there in present),
        )
        self._forward_job = struct.Struct(head + layers).pack
        self._backward_job = struct.Struct(head + 2 * layers).pack

    def forward(self, tensors: Sequence[Tensor], kept: list[Tensor] | None = None) -> Tensor:
        y = tensors[0].new_empty(*self._y)
        if kept is not None and self.saved:
            kept.append(y.new_empty(self.saved))
        if not self._is_small:
            threads.use_huge_pages(y, *kept or ())
        fields = 0, 0, _address(y), _address(kept[0]) if kept else 0, *self._addresses(tensors)
        self._run(self._forward, self._forward_job, fields)
        return y

    def backward(
        self, needs: Sequence[bool], dy: Tensor, tensors: Sequence[Tensor], saved: Tensor | None = None
    ) -> list[Tensor | None]:
        """The gradient of each of `tensors` that `needs` asks for."""
        if saved is not None and saved.dtype is not dy.dtype:  # a hook has unpacked it so
            saved = saved.to(dy.dtype)
        grads = [torch.empty_like(tensor) if need else None for tensor, need in zip(tensors, needs)]
        if not self._is_small:
            threads.use_huge_pages(grads[0])
        dx, *others = [0 if grad is None else _address(grad) for grad in grads]
        kept = 0 if saved is None else _address(saved)
        fields = True in needs[1:], dx, _address(dy), kept, *self._addresses(tensors), *others
        self._run(self._backward, self._backward_job, fields)
        return grads

    def _addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        addresses = [*map(_address, tensors)]
        if 0 in addresses and self._rows:
            raise InputError("the memory of the input or of a parameter has been freed")
        return addresses

    def _run(self, entry: Any, job: Any, fields: Sequence[int]) -> None:
        rows, network = self._rows, self._program.address
        if self._is_small:
            entry(job(0, 0, 0, rows, 1, network, threads.kept.address, *fields))
            return
        parts = min(torch.get_num_threads(), self._most_parts)
        work, step = threads.working_memory(parts * self._work), parts * self._call_rows
        for start in range(0, rows or 1, step):  # with no rows, the gradients are still set to 0
            threads.run(
                entry, job(0, 0, start, min(rows, start + step), parts, network, work.address, *fields), parts
            )
