"""Fitted networks, with their scaling and their trend, as one call of native code."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from tnlearn.estimators.data.features import Features
from tnlearn.modules.whole import as_network
from tnlearn.ops.network.native_route import is_native
from tnlearn.runtime.native import library
from tnlearn.runtime.native.blends import Blend, blend_sources
from tnlearn.runtime.network import CompiledNetwork, lone_layer
from tnlearn.runtime.private_torch import matcher_of
from tnlearn.runtime.router import forced_route

_ROWS = 256  # the route is chosen as for so many, so that it does not depend on their number
_REALS = (torch.float32, torch.float64)

Members = Sequence[tuple[Any, float]]
"""Each `TNMLP` with its share."""


class NativePrediction:
    """A function from X to the blended outputs. It reads the parameters anew in each `refresh`.

    A trend that has a neuron's terms is left to the caller; `is_whole` is False then.
    """

    def __init__(
        self, members: Members, networks: list[CompiledNetwork], features: Features, forced: str
    ) -> None:
        self.features, self._trend = features, (trend := members[0][0]._modules.get("trend"))
        sizes, shares = [member.layer_sizes for member, _ in members], [share for _, share in members]
        self.is_whole = not (trend and trend.neuron)
        if trend and self.is_whole:
            networks = [*networks, lone_layer(trend.straightening.basis)]
            sizes, shares = [*sizes, (sizes[0][0], sizes[0][-1])], [*shares, 1.0]
        cpu, standard = torch.device("cpu"), features.scaling.standardizing
        self._arguments = (
            standard.basis.description,
            [network.description for network in networks],
            sizes,
            shares,
        )
        wins = all(
            is_native(net, forced, cpu, _ROWS, own, torch.float64) for net, own in zip(networks, sizes)
        )
        self.sources = blend_sources(*self._arguments[:2]) if wins else []
        self._settings = standard.matrix(features.scaling.settings).numpy().ravel()
        self.blend: Blend | None = None
        self._addresses: list[int] = []
        self._matches: Any = None

    def refresh(self, tensors: list[Tensor]) -> bool:
        """Take the present values of the parameters. It is False if they cannot be read as they lie."""
        addresses = [*map(Tensor.data_ptr, tensors)]
        self.blend = blend = self.blend or Blend(*self._arguments)
        if addresses != self._addresses or not self._matches(*tensors):
            is_plain = all(
                t.is_cpu and t.is_contiguous() and t.dtype in _REALS and not t.is_neg() for t in tensors
            )
            if not is_plain or len(self._settings) + sum(t.numel() for t in tensors) != len(blend.parameters):
                return False
            # These views follow every change in place, and keep the addresses from being used again.
            self._views = [self._settings, *(tensor.detach().numpy().ravel() for tensor in tensors)]
            self._matches, self._addresses = matcher_of(tensors), addresses
        np.concatenate(self._views, out=blend.parameters)
        return True

    def __call__(self, X: np.ndarray) -> np.ndarray:
        assert self.blend
        encoding, scaling = self.features.encoding, self.features.scaling
        if not (encoding.only_fills and scaling.is_standard) or math.isnan(X.min()):
            X = scaling.shaped(encoding(torch.from_numpy(X.copy()))).numpy()
        return self.blend(X)


_known: WeakKeyDictionary[Any, tuple[Any, NativePrediction]] = WeakKeyDictionary()


def native_prediction(members: Members, features: Features, compiles: bool) -> NativePrediction | None:
    """The members in native code, if they take that route. Unless it `compiles`, "auto" needs the code at hand."""
    forced, networks = forced_route(), []
    tensors: list[Tensor] = []
    for member, _ in members:
        layers = member._modules["layers"]  # an attribute costs a microsecond
        if not (found := as_network(layers, member._modules["activations"])):
            return None
        networks.append(found[0])
        for layer, weight, bias in zip(layers, found[1][::3], found[1][1::3]):
            tensors += weight, bias
            for name in layer.neuron.learned:
                tensors.append(layer.inner[name])
    first = members[0][0]
    trend = first._modules.get("trend")
    key = forced, networks, [share for _, share in members], id(features), id(trend)
    before, prediction = _known.get(first, (None, None))
    if prediction is None or before != key:
        prediction = NativePrediction(members, networks, features, forced)
        _known[first] = key, prediction
    if not prediction.sources:
        return None
    if not (prediction.blend or compiles or forced == "native" or library.is_compiled(*prediction.sources)):
        return None
    if trend and prediction.is_whole:
        tensors += trend.tensors()
    return prediction if prediction.refresh(tensors) else None
