"""Fitted networks run in chunks of rows, and the term to blame when one is not finite."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnlearn.estimators.data.features import Features
from tnlearn.estimators.model.native_prediction import Members, native_prediction
from tnlearn.estimators.model.stabilizers import term_values, values_and_slopes
from tnlearn.neuron import CompiledNeuron
from tnlearn.runtime.router import backend, forced_route, without_compiling

CHUNK = {"cpu": 1 << 18, "cuda": 1 << 25}  # elements of the widest layer of a chunk
_LEAST_ROWS = 256
_MANY_ROWS = 1 << 15  # of all members together; fewer are predicted sooner than anything could be compiled


def _in_layers(network: Any, x: Tensor) -> Iterator[Tensor]:
    """The input of each layer of a `TNMLP`, and then its output, with its parameters converted to be like `x`."""
    for layer, activation in zip_longest(network.layers, network.activations):
        yield x
        inner = {name: layer.inner[name].to(x) for name in layer.neuron.learned}
        x = layer.neuron.linear(x, layer.weight.to(x), layer.bias.to(x), inner)
        x = activation(x) if activation else x
    yield x


@torch.inference_mode()
def _in_torch(members: Members, trend: Any, x: Tensor, start: int) -> Tensor:
    """The weighted sum for the scaled rows `x`, of which the first is row `start` of X."""
    total = trend.forward(x).cpu().double() if trend else 0
    for network, share in members:
        *_, output = _in_layers(network, x)
        output = output.cpu().double()
        if not (finite := np.isfinite(output.numpy())).all():
            row = int(finite.all(1).argmin())
            raise ValueError(
                f"row {start + row} of X has no finite prediction: {blame(network, x[row : row + 1])}"
            )
        total = total + share * output
    return total  # type: ignore[return-value]


def outputs(
    networks: Sequence[Any],
    weights: Sequence[float],
    features: Features,
    X: np.ndarray,
    device: torch.device,
    decode: Callable[[Tensor], np.ndarray],
    compiles: bool = False,
) -> np.ndarray:
    """The weighted sum of the outputs of `networks`, decoded a chunk at a time from float64 on the CPU.

    A network of weight 0 does not run. A CPU computes in float64, so that a row's prediction does not depend
    on the rows beside it, nor on the route. Few rows compile nothing, unless the caller `compiles` anyway.
    """
    members = [(network, share) for network, share in zip(networks, weights) if share]
    compiles = compiles or len(X) * len(members) >= _MANY_ROWS
    native = native_prediction(members, features, compiles) if device.type == "cpu" else None
    sizes = networks[0].layer_sizes
    rows = max(_LEAST_ROWS, CHUNK[device.type] // max((sizes[0], sizes[-1]) if native else sizes))

    def summed(start: int) -> Tensor:
        chunk = X[start : start + rows]
        total = native(chunk) if native else None
        if native and total is not None and np.isfinite(total).all():
            if native.is_whole:
                return torch.from_numpy(total)
            left: Members = []
        else:
            left, total = members, None  # torch also names the term that is not finite
        x = features(
            torch.from_numpy(chunk.copy()).to(device)
        )  # a copy, since torch refuses some of NumPy's views
        with backend(forced_route() if compiles else without_compiling(device)):
            rest = _in_torch(left, getattr(networks[0], "trend", None), x.float() if x.is_cuda else x, start)
        return rest if total is None else rest + torch.from_numpy(total)

    first = decode(summed(0))
    if len(X) <= rows:
        return first
    found = np.empty((len(X), *first.shape[1:]), first.dtype)
    found[:rows] = first
    for start in range(rows, len(X), rows):
        found[start : start + rows] = decode(summed(start))
    return found


@backend("torch")
@torch.no_grad()
def blame(network: Any, x: Tensor) -> str:
    """Why `network` is not finite on the scaled rows `x`, or did not stay so while it trained on them."""
    for chunk in x.split(4096):
        for number, (layer, inputs) in enumerate(zip(network.layers, _in_layers(network, chunk)), 1):
            for term, part in zip(layer.neuron.terms, layer.neuron.parts):
                finite = term_values(part, inputs).isfinite()
                if not finite.all():
                    value = float(inputs[~finite][0])
                    seen = "features, after any scaling" if number == 1 else "activations"
                    where = f"in layer {number}, whose inputs are {seen}"
                    return f"the term '{term}' is not finite at x = {value:.4g}, {where}"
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
