"""Fitted networks run in row blocks, and the term to blame when one is not finite."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnlearn.estimators.scaling import Scaling
from tnlearn.estimators.stabilizers import term_values, values_and_slopes
from tnlearn.runtime.dispatch import backend

BLOCK = {"cpu": 1 << 17, "cuda": 1 << 25}  # elements of the widest layer of a block
_LEAST_ROWS = 256


def _walk(network: Any, x: Tensor) -> Iterator[Tensor]:
    """The input of each layer of a `TNMLP`, and then its output, in the type and on the device of `x`."""
    for layer, activation in zip(network.layers, [*network.activations, None]):
        yield x
        x = layer.neuron.linear(x, layer.weight.detach().to(x), layer.bias.detach().to(x))
        x = activation(x) if activation else x
    yield x


def outputs(
    members: list[tuple[Any, float]], scaling: Scaling, X: np.ndarray, device: torch.device
) -> Tensor:
    """The weighted sum of the outputs of (network, weight) pairs, in float64 on the CPU.

    A CPU computes in float64, so that a row's prediction does not depend on the rows beside it.
    """
    sizes = members[0][0].layer_sizes
    total = torch.zeros((len(X), sizes[-1]), dtype=torch.float64)
    rows = max(_LEAST_ROWS, BLOCK[device.type] // max(sizes))
    for start in range(0, len(X), rows):
        x = scaling(torch.from_numpy(np.require(X[start : start + rows], requirements=["C", "W"])).to(device))
        x = x.float() if x.is_cuda else x
        for network, weight in members:
            *_, output = _walk(network, x)
            if not output.isfinite().all():
                row = int(output.isfinite().all(1).logical_not().nonzero()[0])
                raise ValueError(
                    f"row {start + row} of X has no finite prediction: {blame(network, x[row : row + 1])}"
                )
            total[start : start + rows].add_(output.cpu(), alpha=weight)
    return total


@backend("torch")
def blame(network: Any, x: Tensor) -> str:
    """Why `network` is not finite on the scaled rows `x`, or did not stay so while it trained on them."""
    for block in x.split(4096):
        for number, (layer, inputs) in enumerate(zip(network.layers, _walk(network, block)), 1):
            for term in layer.neuron.terms:
                finite = term_values(term, inputs).isfinite()
                if not finite.all():
                    value = float(inputs[~finite][0])
                    seen = "features, after any scaling" if number == 1 else "activations"
                    where = f"in layer {number}, whose inputs are {seen}"
                    return f"the term '{term}' is not finite at x = {value:.4g}, {where}"
    term = max(network.layers[0].neuron.terms, key=_size)
    if _size(term) == np.inf:
        return f"the term '{term}' or its slope is not finite for some x between -10 and 10"
    return (
        f"the values overflowed, and '{term}' is the largest term; use a lower lr, standardize and stabilize"
    )


def _size(term: str) -> float:
    both = torch.cat(values_and_slopes(term, torch.arange(-40, 41, dtype=torch.float32) / 4))
    return float(both.abs().max()) if both.isfinite().all() else np.inf
