"""Fitted networks run in chunks of rows, and the term to blame when one is not finite."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnlearn.estimators.data.features import Features
from tnlearn.estimators.model.stabilizers import term_values, values_and_slopes
from tnlearn.modules.whole import as_network
from tnlearn.neuron import CompiledNeuron
from tnlearn.ops.network.native_route import is_native
from tnlearn.ops.network.op import whole
from tnlearn.runtime.native import library
from tnlearn.runtime.native.program import sources_of
from tnlearn.runtime.network import CompiledNetwork
from tnlearn.runtime.router import backend, forced_route, without_compiling

CHUNK = {"cpu": 1 << 18, "cuda": 1 << 25}  # elements of the widest layer of a chunk
_LEAST_ROWS = 256
_MANY_ROWS = 1 << 15  # of all members together; fewer are predicted sooner than anything could be compiled
_CPU = torch.device("cpu")


def _in_layers(network: Any, x: Tensor) -> Iterator[Tensor]:
    """The input of each layer of a `TNMLP`, and then its output, with its parameters converted to be like `x`."""
    for layer, activation in zip_longest(network.layers, network.activations):
        yield x
        inner = {name: layer.inner[name].to(x) for name in layer.neuron.learned}
        x = layer.neuron.linear(x, layer.weight.to(x), layer.bias.to(x), inner)
        x = activation(x) if activation else x
    yield x


@lru_cache(maxsize=256)
def _native_sources(network: CompiledNetwork, forced: str, sizes: tuple[int, ...]) -> list[str]:
    """The texts that would run natively, or none."""
    native = is_native(network, forced, _CPU, _LEAST_ROWS, sizes, torch.float64)
    return list(sources_of(network.description, torch.float64).values()) if native else []


def _runner(network: Any, device: torch.device, compiles: bool) -> Callable[[Tensor], Tensor]:
    """A function from inputs to outputs. Unless it `compiles`, "auto" uses native code only if that is at hand."""
    forced = forced_route()
    found = device.type == "cpu" and as_network(network.layers, network.activations)
    sources = _native_sources(found[0], forced, network.layer_sizes) if found else []
    if not (found and sources and (compiles or forced == "native" or library.is_compiled(*sources))):
        return lambda x: [*_in_layers(network, x)][-1]
    compiled, parameters = (
        found[0],
        [t if t is None else t.detach().to(_CPU, torch.float64) for t in found[1]],
    )

    def run(x: Tensor) -> Tensor:
        output = whole(compiled, "native", [x, *parameters])
        return [*_in_layers(network, x)][-1] if output is None else output

    return run


@torch.inference_mode()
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
    rows = max(_LEAST_ROWS, CHUNK[device.type] // max(networks[0].layer_sizes))
    compiles = compiles or len(X) * len(networks) >= _MANY_ROWS
    members = [(own, _runner(own, device, compiles), share) for own, share in zip(networks, weights) if share]
    trend, found = getattr(networks[0], "trend", None), None
    with backend(forced_route() if compiles else without_compiling(device)):
        for start in range(0, len(X), rows):
            # A copy, since torch refuses some of NumPy's views.
            x = features(torch.from_numpy(X[start : start + rows].copy()).to(device))
            x = x.float() if x.is_cuda else x
            total = trend.forward(x).cpu().double() if trend else 0
            for network, run, share in members:
                output = run(x).cpu().double()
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
