"""A network of given widths, laid out for the native kernels, with the machine code that runs it."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import accumulate
from typing import Any

import torch

from tnlearn.compiler.backends.native import (
    Tiling,
    formula_source,
    live_pieces,
    shared_source,
    slots_of,
    terms_source,
)
from tnlearn.compiler.description import UNWEIGHTED, Description, describe
from tnlearn.compiler.ir import X, walk
from tnlearn.compiler.network import Network, Prologue
from tnlearn.runtime.native import library, records, threads

# Numbers between a spline's weights and their gradient. A load waits for a store that is a multiple of 4 KB away.
_APART = 320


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
    if len(layer.terms) < 2 or layer.sizes[0] > 1 or not layer.is_sum or any(live_pieces(layer)):
        return None
    first = Description(layer.terms[:1], layer.uses[:1], layer.formula, layer.learned[: len(own)])
    return first if own == set(first.declared) and not layer.learned_by(0) else None


def _modules(layer: Description, tiling: Tiling, has_simple: bool, shared: Sequence[str]) -> list[str]:
    """The texts of a layer's activation, terms, formula and simple inputs. Each is "" if it needs none."""
    activation, own = _bases(layer)
    first = first_term_of(own) if has_simple else None
    terms = partial(terms_source, tiling=tiling, gradients="blend" not in shared)  # a blend only predicts
    return [
        terms(activation) if activation.terms != (X,) else "",
        terms(own) if own.terms != (X,) else "",
        "" if own.is_sum else formula_source(own, tiling),
        terms(first) if first else "",
    ]


def sources_of(network: Network, dtype: torch.dtype, *shared: str, simple: int = 0) -> list[str]:
    """Every text that such a `Program` runs: those of its layers, and then the shared ones."""
    tiling = tiling_of(dtype)
    layers = [_modules(layer, tiling, simple > 0 and i == 0, shared) for i, layer in enumerate(network)]
    own = [text for texts in layers for text in texts]
    names = ["forward", *shared, *["splines"] * any(any(live_pieces(layer)) for layer in network)]
    return list(dict.fromkeys([*filter(None, own), *(shared_source(name, tiling) for name in names)]))


def _runs(layer: Description, n_in: int, n_out: int, pitch: int) -> list[records.Run]:
    """All of a layer's products but those of its `live_pieces`, joined where they can be."""
    slots, pieces = slots_of(layer), live_pieces(layer)
    projections, terms = {0} if any(pieces) else set(), set()
    runs: list[records.Run] = []
    for projection, term, block in layer.uses:
        if pieces[term]:
            continue
        run = records.Run(
            terms_at=slots[term] * n_in * pitch,
            columns=layer.sizes[term] * n_in,
            is_weighted=block != UNWEIGHTED,
            column=block * n_in,
            projection_at=projection * n_out * pitch,
            is_kept=projection in layer.kept,
            adds=projection in projections,
            shares=term in terms,
        )
        projections.add(projection)
        terms.add(term)
        if runs and run == _following(runs[-1], run.columns, pitch):
            runs[-1] = runs[-1]._replace(columns=runs[-1].columns + run.columns)
        else:
            runs.append(run)
    return runs or [records.Run(0, 0, True, 0, 0, False, True, False)]  # with no terms, it adds the bias


def _following(run: records.Run, columns: int, pitch: int) -> records.Run:
    """The run that would go on where `run` ends."""
    terms_at, column = run.terms_at + run.columns * pitch, run.column + run.columns
    return run._replace(terms_at=terms_at, columns=columns, column=column, adds=True)


class Program:
    """`address` is that of a `records.Network`, and `record` is a copy of it. It holds while this object lives.

    Args:
        sizes: every width, from the input's to the output's.
        shared: the shared modules that the caller needs besides "forward".
        simple: how many inputs, the last, have only `first_term_of` the first layer. Only an epoch runs such a network.

    Attributes:
        cost: about how many multiply-adds a row takes in the forward pass.
    """

    def __init__(
        self, network: Network, sizes: Sequence[int], dtype: torch.dtype, *shared: str, simple: int = 0
    ) -> None:
        if simple and not (first_term_of(network[0]) and simple < sizes[0]):
            raise ValueError(f"this network cannot give {simple} of its inputs the first term alone")
        tiling = tiling_of(dtype)
        self.sizes, self.tiling, self._needs = sizes, tiling, shared
        sources = sources_of(network, dtype, *shared, simple=simple)
        self._libraries = dict(zip(sources, library.load(*sources)))
        self._memory: list[array[int]] = []
        self._one = array("f" if tiling.itemsize == 4 else "d", [1])
        self.cost = self._packed = self._terms = self._projections = 0
        self._layers: list[records.Layer] = []
        *places, saved = accumulate([0, 0, *((width + 1) * tiling.pitch for width in sizes[1:-1])])
        for layer, n_in, n_out, place in zip(network, sizes, sizes[1:], places):
            self._layers.append(self._layer(layer, n_in, n_out, place, 0 if self._layers else simple))
        self.record = self._network(saved)
        self.address = self._keep([self.record])

    def entry(self, module: str, name: str) -> Any:
        return threads.Entry(self._shared(module, name)[name])

    def tensors_in(self, address: int) -> array[int]:
        """Each layer's `records.Tensors`, for parameters that lie at `address` in the order of the gradient."""
        starts = [(layer.weight_at, layer.bias_at, layer.inner_at) for layer in self._layers]
        size = self.tiling.itemsize
        return records.packed(records.Tensors(*(address + at * size for at in own)) for own in starts)

    def _network(self, saved: int) -> records.Network:
        """The record of the layers so far, with the places in a thread's working memory."""
        size, widest = self._layers[-1].end_at, (max(self.sizes) + 1) * self.tiling.pitch
        across = (self._padded(max(self.sizes[1:])) + 4) * self.tiling.rows if self._packed else 0
        areas = dict.fromkeys(["input_at", "output_at", "spare_at", "active_at"], widest)
        areas |= {"terms_at": self._terms, "projections_at": self._projections, "across_at": across}
        areas |= {"saved_at": saved, "sums_at": size}
        *starts, work = accumulate(map(self._padded, [self._packed, *areas.values()]))
        places = dict(zip(areas, starts))
        # In the backward pass, the output tile and the spare one swap at each layer that has no activation.
        swaps = sum(not layer.contract_activation for layer in self._layers)
        return records.Network(
            **self._shared("forward", "forward_tile", "multiply", "normalise"),
            **self._shared("backward", "backward_tile"),
            **self._shared("splines", "pack_splines", "unpack_splines", "spline_forward", "spline_backward"),
            null=0,
            one=records.address(self._one),
            layers=self._keep(self._layers),
            depth=len(self._layers),
            saved=saved,
            size=size,
            work=work,
            dx_at=places["spare_at" if swaps % 2 else "output_at"],
            **places,
        )

    def _layer(self, layer: Description, width: int, n_out: int, saved_at: int, simple: int) -> records.Layer:
        """The next layer's record. The working memory grows to what it needs."""
        n_in, pitch, prologue = width - simple, self.tiling.pitch, layer.prologue
        runs, splines = _runs(layer, n_in, n_out, pitch), self._splines(layer, n_in, n_out)
        runs[0] = runs[0]._replace(columns=runs[0].columns + simple)
        terms, columns = slots_of(layer)[-1] * n_in, len(layer.block_members) * n_in + simple
        self._terms = max(self._terms, (terms + simple) * pitch)
        self._projections = max(self._projections, 0 if layer.is_sum else len(layer.slopes) * n_out * pitch)
        products = sum(run.columns for run in runs) + sum(3 * spline.pieces * n_in for spline in splines)
        self.cost += products * (n_out + 8)
        learned, first = layer.learned_rows[-1] * n_in, first_term_of(layer)
        weight_at = self._layers[-1].end_at if self._layers else 0
        bias_at = weight_at + n_out * columns
        activation, own, formula, alone = _modules(layer, self.tiling, simple > 0, self._needs)
        return records.Layer(
            expand_activation=self._address(activation, "expand"),
            contract_activation=self._address(activation, "contract"),
            expand=self._address(own, "expand"),
            contract=self._address(own, "contract"),
            combine=self._address(formula, "combine"),
            separate=self._address(formula, "separate"),
            n_in=n_in,
            n_out=n_out,
            columns=columns,
            centres=prologue.norm == "layer",
            epsilon=prologue.epsilon if prologue.norm else 0.0,
            runs=self._keep(runs),
            run_count=len(runs),
            splines=self._keep(splines),
            spline_count=len(splines),
            saved_at=saved_at,
            weight_at=weight_at,
            bias_at=bias_at,
            inner_at=bias_at + n_out,
            end_at=bias_at + n_out + learned + (len(first.learned) * simple if first else 0),
            simple=simple,
            simple_terms_at=terms * pitch,
            simple_inner_at=learned,
            expand_simple=self._address(alone, "expand"),
            contract_simple=self._address(alone, "contract"),
        )

    def _splines(self, layer: Description, n_in: int, n_out: int) -> list[records.Spline]:
        splines, slots = [], slots_of(layer)
        for term, pieces in enumerate(live_pieces(layer)):
            if pieces:
                terms_at, column = slots[term] * n_in * self.tiling.pitch, layer.offsets[term] * n_in
                pitch = (layer.sizes[term] + 2 * pieces) * self._padded(n_out)
                size = n_in * pitch + _APART
                places = self._packed, self._packed + size
                splines.append(records.Spline(terms_at, column, layer.sizes[term], pieces, pitch, *places))
                self._packed += 2 * size
        return splines

    def _keep(self, rows: Sequence[Any]) -> int:
        """The address of these records."""
        self._memory.append(records.packed(rows))
        return records.address(self._memory[-1])

    def _address(self, source: str, name: str) -> int:
        """That of an entry, or 0 if this program does not run its source."""
        return self._libraries[source].address(name) if source in self._libraries else 0

    def _shared(self, module: str, *names: str) -> dict[str, int]:
        return {name: self._address(shared_source(module, self.tiling), name) for name in names}

    def _padded(self, count: int) -> int:
        return -(-count // self.tiling.wide) * self.tiling.wide
