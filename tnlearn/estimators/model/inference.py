"""Fitted networks run in chunks of rows, and the term to blame when one is not finite."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnlearn.estimators.data.features import Features
from tnlearn.estimators.model.stabilizers import NARROW, Bounded, term_values, values_and_slopes
from tnlearn.neuron import CompiledNeuron
from tnlearn.runtime.router import backend

CHUNK = {"cpu": 1 << 18, "cuda": 1 << 25}  # elements of the widest layer of a chunk
_LEAST_ROWS, _MANY_ROWS = 256, 1024


class _Stage(NamedTuple):
    neuron: CompiledNeuron
    weight: Tensor
    bias: Tensor
    inner: dict[str, Tensor]
    activation: Callable[[Tensor], Tensor] | None

    def run(self, x: Tensor) -> Tensor:
        x = self.neuron.linear(x, self.weight, self.bias, self.inner)
        return self.activation(x) if self.activation else x


def _layers(network: Any, like: Tensor) -> Iterator[_Stage]:
    """The layers of a `TNMLP`, for chunks of the type, device and length of `like`."""
    many = like.is_cpu and like.shape[0] >= _MANY_ROWS
    for layer, activation in zip(network.layers, [*network.activations, None]):
        neuron, weight, bias = layer.neuron, layer.weight.to(like), layer.bias.to(like)
        inner = {name: layer.inner[name].to(like) for name in neuron.learned}
        if many and isinstance(activation, Bounded) and len(bias) >= NARROW and not neuron.has_products:
            # A CPU's layer_norm is slow on short rows. Centred weights do half of its work for all rows at once.
            yield _Stage(neuron, weight - weight.mean(0), bias - bias.mean(), inner, activation.on_centred)
        else:
            yield _Stage(neuron, weight, bias, inner, activation and activation.forward)


@torch.inference_mode()
def outputs(
    networks: Sequence[Any],
    weights: Sequence[float],
    features: Features,
    X: np.ndarray,
    device: torch.device,
    decode: Callable[[Tensor], np.ndarray],
) -> np.ndarray:
    """The weighted sum of the outputs of `networks`, decoded a chunk at a time from float64 on the CPU.

    A network of weight 0 does not run. A CPU computes in float64, so that a row's prediction does not depend
    on the rows beside it.
    """
    rows = max(_LEAST_ROWS, CHUNK[device.type] // max(networks[0].layer_sizes))
    trend, members, found = getattr(networks[0], "trend", None), None, None
    for start in range(0, len(X), rows):
        # A copy, since torch refuses some of NumPy's views.
        x = features(torch.from_numpy(X[start : start + rows].copy()).to(device))
        x = x.float() if x.is_cuda else x
        members = members or [
            (own, [*_layers(own, x)], share) for own, share in zip(networks, weights) if share
        ]
        total = trend.forward(x).cpu().double() if trend else 0
        for network, layers, share in members:
            output = x
            for layer in layers:
                output = layer.run(output)
            output = output.cpu().double()
            if not (finite := np.isfinite(output.numpy())).all():
                row = int(finite.all(1).argmin())
                raise ValueError(
                    f"row {start + row} of X has no finite prediction: {blame(network, x[row : row + 1])}"
                )
            total = total + share * output
        decoded = decode(total)  # type: ignore[arg-type]
        if found is None:
            found = np.empty((len(X), *decoded.shape[1:]), decoded.dtype)
        found[start : start + rows] = decoded
    assert found is not None
    return found


@backend("torch")
@torch.no_grad()
def blame(network: Any, x: Tensor) -> str:
    """Why `network` is not finite on the scaled rows `x`, or did not stay so while it trained on them."""
    for inputs in x.split(4096):
        for number, layer in enumerate(_layers(network, inputs), 1):
            for term, part in zip(layer.neuron.terms, layer.neuron.parts):
                finite = term_values(part, inputs).isfinite()
                if not finite.all():
                    value = float(inputs[~finite][0])
                    seen = "features, after any scaling" if number == 1 else "activations"
                    where = f"in layer {number}, whose inputs are {seen}"
                    return f"the term '{term}' is not finite at x = {value:.4g}, {where}"
            inputs = layer.run(inputs)
    first = network.layers[0].neuron
    term, size = max(zip(first.terms, map(_size, first.parts)), key=lambda pair: pair[1])
    if size == math.inf:
        return f"the term '{term}' or its slope is not finite for some x between -10 and 10"
    return (
        f"the values overflowed, and '{term}' is the largest term; use a lower lr, standardize and stabilize"
    )


def _size(term: CompiledNeuron) -> float:
    both = torch.cat(values_and_slopes(term, torch.arange(-40, 41, dtype=torch.float32) / 4))
    return float(both.abs().max()) if both.isfinite().all() else math.inf
