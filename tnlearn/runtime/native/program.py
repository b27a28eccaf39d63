"""A network of given widths, laid out for the native kernels, with the machine code that runs it."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

import torch

from tnlearn.compiler.backends.native import Tiling, margin, pieces_of, shared_source, slots_of, terms_source
from tnlearn.compiler.description import Description, describe
from tnlearn.compiler.ir import X, walk
from tnlearn.compiler.network import Network, Prologue
from tnlearn.runtime.native import library, records, threads

_ZERO = array("q", [0])


@cache
def tiling_of(dtype: torch.dtype) -> Tiling:
    return Tiling(dtype.itemsize, 64 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 32)


@lru_cache(maxsize=1024)
def _bases(layer: Description) -> tuple[Description, Description]:
    """The activation as a basis of one term, and the layer's own. They are compiled apart, and so only once."""
    return describe([layer.prologue.activation]), replace(layer, prologue=Prologue())


def first_term_of(layer: Description) -> Description | None:
    """The basis of a layer's first term, if the kernels can give some inputs that term alone."""
    own = set(walk(layer.terms[:1])) & set(layer.declared)
    if len(layer.terms) < 2 or layer.sizes[0] > 1 or any(map(pieces_of, layer.terms)):
        return None
    first = Description(layer.terms[:1], layer.uses[:1], layer.formula, layer.learned[: len(own)])
    return first if own == set(first.declared) and not layer.learned_by(0) else None


def sources_of(
    network: Network, dtype: torch.dtype, *shared: str, simple: int = 0
) -> dict[Description | str, str]:
    """Every text that runs: one for each basis and activation but the identity, then the shared ones by name."""
    tiling = tiling_of(dtype)
    bases = [basis for layer in network for basis in _bases(layer)]
    splines = any(pieces_of(term) for basis in bases for term in basis.terms)
    sources: dict[Description | str, str] = {b: terms_source(b, tiling) for b in bases if b.terms != (X,)}
    if simple and (first := first_term_of(network[0])):
        sources["simple"] = terms_source(first, tiling)
    return sources | {
        name: shared_source(name, tiling) for name in ("forward", *["splines"] * splines, *shared)
    }


class Program:
    """`address` is that of a `records.Network`, and `record` is a copy of it. It holds while this object lives.

    Args:
        sizes: every width, from the input's to the output's.
        shared: the shared modules that the caller needs besides "forward".
        dropout: the share of each later layer's activations that training drops.
        simple: how many inputs, the last, have only `first_term_of` the first layer. Only an epoch runs such a network.
    """

    def __init__(
        self,
        network: Network,
        sizes: Sequence[int],
        dtype: torch.dtype,
        *shared: str,
        dropout: float = 0.0,
        simple: int = 0,
    ) -> None:
        self.sizes, self.tiling = sizes, tiling_of(dtype)
        sources = sources_of(network, dtype, *shared, simple=simple)
        first = first_term_of(network[0]) if simple else None
        if simple and not (first and simple < sizes[0]):
            raise ValueError(f"this network cannot give {simple} of its inputs the first term alone")
        self._libraries = dict(zip(sources, library.load(*sources.values())))
        self._runs: list[object] = []
        self._packed = saved = size = 0
        layers: list[records.Layer] = []
        for i, (layer, n_in, n_out) in enumerate(zip(network, sizes, sizes[1:])):
            prologue, (activation, description) = layer.prologue, _bases(layer)
            more = 0 if i else simple
            n_in -= more
            runs, learned = self._lay_out(description, n_in, n_out), description.learned_rows[-1]
            self._runs.append(memory := records.packed(runs))
            blocks, slots = description.offsets[-1], slots_of(description)[-1]
            fields: list[Any] = [
                n_in,
                n_out,
                prologue.norm == "layer",
                prologue.epsilon if prologue.norm else 0.0,
            ]
            fields += [*self._addresses(activation, "expand", "contract"), dropout if i else 0.0]
            fields += [*self._addresses(description, "expand", "contract"), blocks, slots, learned]
            fields += [records.address(memory), len(runs), saved, size, more]
            layers.append(records.Layer._make([*fields, *self._addresses("simple", "expand", "contract")]))
            saved += (n_in + 1) * self.tiling.pitch if i else 0
            size += n_out * (blocks * n_in + more + 1) + learned * n_in
            size += len(first.learned) * more if first else 0
        self.layers = layers
        self._layers = records.packed(layers)
        widest = (max(sizes) + 1) * self.tiling.pitch
        terms = max(layer.slots * layer.n_in + layer.simple for layer in layers) * self.tiling.pitch
        across = (self._padded(max(sizes[1:])) + 4) * self.tiling.rows if self._packed else 0
        areas = [self._packed, widest, widest, widest, widest, terms, across, saved, size]
        *starts, work = accumulate(map(self._padded, areas))
        self.record = records.Network(
            *self._addresses("forward", "forward_tile"),
            *self._addresses("backward", "backward_tile"),
            *self._addresses("splines", "move_splines", "spline_forward", "spline_backward"),
            *(records.address(_ZERO), records.address(self._layers), len(layers), saved, size, work, *starts),
        )
        self._network = records.packed([self.record])
        self.address = records.address(self._network)
        self.cost = sum((layer.slots * layer.n_in + layer.simple) * (layer.n_out + 8) for layer in layers)
        """About how many multiply-adds a row takes in the forward pass."""

    def entry(self, module: str, name: str) -> Any:
        return threads.Entry(*self._addresses(module, name))

    def tensors_in(self, address: int) -> array[int]:
        """Each layer's `records.Tensors`, for parameters that lie at `address` in the order of the gradient."""
        found = []
        for layer in self.layers:
            weights = layer.n_out * (layer.blocks * layer.n_in + layer.simple)
            starts = accumulate([layer.sums_at, weights, layer.n_out])
            found.append(records.Tensors(*(address + start * self.tiling.itemsize for start in starts)))
        return records.packed(found)

    def _addresses(self, module: Description | str, *names: str) -> list[int]:
        own = self._libraries.get(module)
        return [own.address(name) if own else 0 for name in names]

    def _padded(self, count: int) -> int:
        return -(-count // self.tiling.wide) * self.tiling.wide

    def _lay_out(self, description: Description, n_in: int, n_out: int) -> list[records.Run]:
        """A layer's runs. Its splines' packed weights go at the start of the working memory."""
        splines: list[records.Run] = []
        plain: list[records.Run] = []
        for term, block, size, slot in zip(
            description.terms, description.offsets, description.sizes, slots_of(description)
        ):
            if pieces := pieces_of(term):
                splines.append(records.Run(block, size, slot, pieces, self._packed))
                self._packed += 2 * n_in * (size + 2 * margin(pieces)) * self._padded(n_out)
            elif plain and plain[-1].block + plain[-1].blocks == block:
                plain[-1] = plain[-1]._replace(blocks=plain[-1].blocks + size)
            else:
                plain.append(records.Run(block, size, slot, 0, 0))
        return splines + (plain or [records.Run(0, 0, 0, 0, 0)])  # the empty one adds the bias
