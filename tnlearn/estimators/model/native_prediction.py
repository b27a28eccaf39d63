"""Fitted networks, with their scaling and their trend, as one call of native code."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tnlearn.estimators.data.scaling import Scaling
from tnlearn.modules.whole import as_network
from tnlearn.ops.network.native_route import is_native
from tnlearn.runtime.native import blends
from tnlearn.runtime.network import CompiledNetwork, lone_layer
from tnlearn.runtime.private_torch import has_global_hooks, matcher_of, registries_of

_ROWS = 256  # the route is chosen as for so many, so that it does not depend on their number
_REALS = (torch.float32, torch.float64)
_CPU = torch.device("cpu")

Members = Sequence[tuple[Any, float]]
"""Each `TNMLP` with its share."""


class Snapshot:
    """Tells whether modules still have the same parts, settings and hooks, and their tensors the same memory.

    Users may change `network_` at any time, and reading it anew would take twice as long as predicting a row.
    """

    def __init__(self, networks: Sequence[Any]) -> None:
        modules = {module: None for network in networks for module in network.modules()}
        self._registries: list[Any] = [own.values() for module in modules for own in registries_of(module)]
        self._registries.append([object()])  # so that one more entry anywhere shifts one that is compared
        self._entries = list(chain.from_iterable(self._registries))
        self._tensors = list({id(each): each for each in self._entries if isinstance(each, Tensor)}.values())
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._matches, self._hooked = matcher_of(self._tensors), has_global_hooks()

    def holds(self) -> bool:
        return (
            all(map(is_, chain.from_iterable(self._registries), self._entries))
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            and self._matches(*self._tensors)
            and has_global_hooks() == self._hooked
        )


class NativePrediction:
    """A function from encoded rows to the blended outputs, with the values that the parameters have at each call.

    A trend that native code cannot compute is left to the caller; `is_whole` is False then.
    """

    def __init__(self, blend: blends.Blend, tensors: list[Tensor], is_whole: bool) -> None:
        self._blend, self.is_whole = blend, is_whole
        self._views = [tensor.detach().numpy().ravel() for tensor in tensors]

    @classmethod
    def of(cls, members: Members, scaling: Scaling, forced: str) -> NativePrediction | None:
        """The members in native code, or None if they do not take that route."""
        standard = scaling.standardizing
        networks, tensors = [], [standard.matrix(scaling.settings)]
        for member, _ in members:
            if not (found := as_network(member.layers, member.activations)):
                return None
            networks.append(found[0])
            for layer in member.layers:
                own = [layer.weight, layer.bias, *(layer.inner[name] for name in layer.neuron.learned)]
                if not all(isinstance(each, nn.Parameter) for each in own):
                    return None  # a parametrization computes it anew
                tensors += own
        sizes, shares = [member.layer_sizes for member, _ in members], [share for _, share in members]
        if not all(_is_native(network, own, forced) for network, own in zip(networks, sizes)):
            return None
        trend, ends = getattr(members[0][0], "trend", None), (sizes[0][0], sizes[0][-1])
        is_whole = trend is None
        if trend and (layer := trend.as_layer()) and _is_native(lone_layer(layer[0]), ends, forced):
            networks.append(lone_layer(layer[0]))
            sizes.append(ends)
            shares.append(1.0)
            tensors += layer[1]
            is_whole = True
        if not all(map(_is_plain, tensors)):
            return None
        blend = blends.Blend(standard.basis.description, [net.description for net in networks], sizes, shares)
        if sum(tensor.numel() for tensor in tensors) != len(blend.parameters):
            return None
        return cls(blend, tensors, is_whole)

    def __call__(self, X: np.ndarray) -> np.ndarray:
        np.concatenate(self._views, out=self._blend.parameters)
        return self._blend(X)


def _is_native(network: CompiledNetwork, sizes: Sequence[int], forced: str) -> bool:
    return is_native(network, forced, _CPU, _ROWS, sizes, torch.float64)


def _is_plain(tensor: Tensor) -> bool:
    """Whether NumPy can read it where it lies."""
    return tensor.is_cpu and tensor.is_contiguous() and tensor.dtype in _REALS and not tensor.is_neg()
