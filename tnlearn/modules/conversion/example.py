"""A model's outputs on an example input, to compare before and after `convert`."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def outputs_on(model: nn.Module, example: Any) -> list[Tensor]:
    """The tensors that `model` returns in inference. Its training modes and torch's generators stay as they were.

    `example` is a tuple of arguments, a mapping of keyword arguments, or the one argument.
    """
    modes = {module: module.training for module in model.modules()}
    gpus = {parameter.get_device() for parameter in model.parameters() if parameter.is_cuda}
    try:
        with torch.no_grad(), torch.random.fork_rng(gpus):
            model.eval()
            if isinstance(example, Mapping):
                return list(_tensors_in(model(**example)))
            return list(_tensors_in(model(*example) if isinstance(example, tuple) else model(example)))
    finally:
        for module, training in modes.items():
            module.training = training


def _tensors_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output.to("cpu", torch.complex128 if output.is_complex() else torch.float64, copy=True)
    elif isinstance(output, Mapping | list | tuple):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors_in(item)


def difference(model: nn.Module, example: Any, before: list[Tensor]) -> str:
    """How the outputs on `example` differ from those `before`, or "" if only by rounding."""
    try:
        after = outputs_on(model, example)
    except (RuntimeError, ValueError, IndexError) as error:
        return f"the model fails on the example ({error})"
    if [tensor.shape for tensor in after] != [tensor.shape for tensor in before]:
        return "the outputs on the example change their shapes"
    # A GPU may compute float32 in TF32, which has the precision of float16.
    dtypes = {
        torch.float16 if p.is_cuda and p.dtype == torch.float32 else p.dtype
        for p in model.parameters()
        if p.is_floating_point()
    }
    tolerance = max(torch.finfo(dtype).eps for dtype in dtypes) ** 0.5
    for new, old in zip(after, before):
        finite = old.isfinite()
        change, size = (new - old)[finite].norm(), old[finite].norm()
        if not change <= tolerance * size:
            return f"an output on the example changes by {change / size:.3g} of its size"
    return ""
