"""Running a model on an example input, without changing it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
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


def visit_inputs(
    model: nn.Module, example: Any, layers: Iterable[nn.Module], visit: Callable[[Any, Tensor], None]
) -> None:
    """Run `model` as `outputs_on` does, and call `visit(layer, input)` before each call of one of `layers`."""

    def hook(layer: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        visit(layer, args[0] if args else options["input"])

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        outputs_on(model, example)


def _tensors_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output.to("cpu", torch.complex128 if output.is_complex() else torch.float64, copy=True)
    elif isinstance(output, Mapping | list | tuple):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors_in(item)
