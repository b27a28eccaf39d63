"""Fitted networks run in chunks of rows, and the term to blame when one is not finite."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tnlearn.estimators.data.features import Features
from tnlearn.estimators.model.layers import Layer, through
from tnlearn.estimators.model.native_prediction import Members, NativePrediction, Snapshot
from tnlearn.estimators.model.stabilizers import term_values, values_and_slopes
from tnlearn.neuron import CompiledNeuron
from tnlearn.runtime.router import backend, forced_route, without_compiling

CHUNK = {"cpu": 1 << 18, "cuda": 1 << 25}  # elements of the widest layer of a chunk
_LEAST_ROWS = 256
_MANY_ROWS = 1 << 15  # of all members together; fewer are predicted sooner than anything could be compiled


def own_modes() -> ExitStack:
    """Set aside the caller's `inference_mode`, `autocast` and default device. Each costs time, if it is set."""
    modes = ExitStack()
    if torch.is_inference_mode_enabled():
        modes.enter_context(torch.inference_mode(False))
    for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
        modes.enter_context(torch.autocast(kind, enabled=False))
    if torch.get_default_device().type != "cpu":
        modes.enter_context(torch.device("cpu"))
    return modes


def _layers_like(x: Tensor, network: Any) -> Iterator[Layer]:
    """Those of a `TNMLP`, with the dtype and the device of `x`."""
    for activation, layer in zip([None, *network.activations], network.layers):
        inner = {name: layer.inner[name].to(x) for name in layer.neuron.learned}
        yield Layer(activation, layer.neuron, layer.weight.to(x), layer.bias.to(x), inner)


class Predictor:
    """The weighted sum of the outputs of `networks`. One of weight 0 does not run.

    A CPU computes in float64, so that a row's prediction does not depend on the rows beside it, nor on the route.
    Few rows run in torch and compile nothing, unless the predictor `compiles` for any number.
    """

    def __init__(
        self, networks: Sequence[Any], weights: Sequence[float], features: Features, compiles: bool
    ) -> None:
        self._members: Members = [(network, share) for network, share in zip(networks, weights) if share]
        self._features, self._compiles = features, compiles
        self._known: tuple[str, Snapshot, NativePrediction | None] | None = None

    def __call__(
        self, X: np.ndarray, device: torch.device, decode: Callable[[Tensor], np.ndarray]
    ) -> np.ndarray:
        """The outputs for the rows X, decoded a chunk at a time from float64 on the CPU."""
        forced, is_many = forced_route(), len(X) * len(self._members) >= _MANY_ROWS
        may_compile = is_many or self._compiles or forced == "native"
        native = self._native(forced) if may_compile and device.type == "cpu" else None
        sizes = self._members[0][0].layer_sizes
        rows = max(_LEAST_ROWS, CHUNK[device.type] // max((sizes[0], sizes[-1]) if native else sizes))
        first = decode(self._summed(X[:rows], 0, native, device, is_many))
        if len(X) <= rows:
            return first
        found = np.empty((len(X), *first.shape[1:]), first.dtype)
        found[:rows] = first
        for start in range(rows, len(X), rows):
            chunk = slice(start, start + rows)
            found[chunk] = decode(self._summed(X[chunk], start, native, device, is_many))
        return found

    def _native(self, forced: str) -> NativePrediction | None:
        known = self._known
        if known is None or known[0] != forced or not known[1].holds():
            snapshot = Snapshot([network for network, _ in self._members])
            with own_modes():
                native = NativePrediction.of(self._members, self._features.scaling, forced)
            self._known = known = forced, snapshot, native
        return known[2]

    def _encoded(self, chunk: np.ndarray) -> np.ndarray:
        encoding = self._features.encoding
        if encoding.only_fills and not math.isnan(chunk.min()):
            return chunk
        return encoding(torch.from_numpy(chunk.copy())).numpy()

    def _summed(
        self,
        chunk: np.ndarray,
        start: int,
        native: NativePrediction | None,
        device: torch.device,
        is_many: bool,
    ) -> Tensor:
        """The outputs for the rows of X from `start` on. If native code finds one that is not finite, torch names the term."""
        total: Any = 0
        members = self._members
        if native and np.isfinite(found := native(self._encoded(chunk))).all():
            total, members = torch.from_numpy(found), []
            if native.is_whole:
                return total
        with (
            own_modes(),
            backend(forced_route() if is_many else without_compiling(device)),
            torch.inference_mode(),
        ):
            rows = torch.from_numpy(chunk.copy())  # torch refuses some of NumPy's views
            x = self._features(rows.to(device))
            x = x.float() if x.is_cuda else x
            if trend := getattr(self._members[0][0], "trend", None):
                total = total + trend.forward(x).cpu().double()
            for network, share in members:
                total = total + share * _finite_outputs(network, x, start)
        return total


def _finite_outputs(network: Any, x: Tensor, start: int) -> Tensor:
    *_, outputs = through(_layers_like(x, network), x)
    outputs = outputs.cpu().double()
    if not (finite := np.isfinite(outputs.numpy())).all():
        row = int(finite.all(1).argmin())
        raise ValueError(
            f"row {start + row} of X has no finite prediction: {blame(network, x[row : row + 1])}"
        )
    return outputs


@backend("torch")
@torch.no_grad()
def blame(network: Any, x: Tensor) -> str:
    """Why `network` is not finite on the scaled rows `x`, or did not stay so while it trained on them."""
    for chunk in x.split(4096):
        each = zip(network.layers, through(_layers_like(chunk, network), chunk))
        for number, (layer, inputs) in enumerate(each, 1):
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
