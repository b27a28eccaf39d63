"""Which of a model's tensors share memory with another module's, as one parameter or as views of it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn


class _Held(NamedTuple):
    """A module's tensor, and its bytes."""

    start: int
    stop: int
    module: nn.Module
    name: str
    path: str


def ties_of(model: nn.Module) -> dict[nn.Module, str]:
    """Each module whose `weight` overlaps a tensor of another module, with the name of one such tensor.

    Weights that only lie side by side in one buffer are not tied.
    """
    spaces = defaultdict(list)
    for prefix, module in model.named_modules():
        for name, tensor in _tensors(module):
            space, start, stop = _extent(tensor)
            spaces[space].append(_Held(start, stop, module, name, f"{prefix}.{name}".lstrip(".")))
    ties: dict[nn.Module, str] = {}
    for tensors in spaces.values():
        overlapping: list[_Held] = []
        for held in sorted(tensors, key=lambda held: held.start):
            overlapping = [earlier for earlier in overlapping if earlier.stop > held.start]
            for earlier in overlapping:
                for one, other in ((earlier, held), (held, earlier)):
                    if one.name == "weight" and one.module is not other.module:
                        ties.setdefault(one.module, other.path)
            overlapping.append(held)
    return ties


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for holder in (module._parameters, module._buffers, vars(module)):
        yield from ((name, value) for name, value in holder.items() if isinstance(value, Tensor))


def _extent(tensor: Tensor) -> tuple[object, int, int]:
    """An address space, and the bytes in it from the tensor's first element to past its last."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    if not plain or not tensor.numel():
        return id(tensor), 0, 1
    storage = tensor.untyped_storage()
    start = storage.data_ptr() + int(tensor.storage_offset()) * tensor.itemsize
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return storage if tensor.is_meta else tensor.device, start, start + span * tensor.itemsize
