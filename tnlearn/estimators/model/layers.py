"""A network's layers in torch, on tensors that the caller gives: for training, for prediction and for blame."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tnlearn.neuron import CompiledNeuron


class Layer(NamedTuple):
    """A layer and the activation before it. Plain layers of several members are one, with a first axis for them."""

    activation: Callable[[Tensor], Tensor] | None
    neuron: CompiledNeuron
    weight: Tensor
    bias: Tensor
    inner: Mapping[str, Tensor]


def batched_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.baddbmm(bias.unsqueeze(1), x, weight.mT)


def through(layers: Iterable[Layer], x: Tensor) -> Iterator[Tensor]:
    """What each layer's terms are applied to, and then the output."""
    for activation, neuron, weight, bias, inner in layers:
        x = activation(x) if activation else x
        yield x
        x = batched_linear(x, weight, bias) if weight.dim() == 3 else neuron.linear(x, weight, bias, inner)
    yield x
