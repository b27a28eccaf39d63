"""A network at run time: its description, and the bases of its layers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from tnlearn.compiler.backends import triton
from tnlearn.compiler.lower import missing
from tnlearn.compiler.network import Prologue
from tnlearn.locks import COMPILING, compiled_once
from tnlearn.runtime.basis import Basis
from tnlearn.runtime.kernels import Kernels


class CompiledNetwork(Kernels):
    """Layers, each with its prologue. `network_of` makes one; it hashes quickly, by its identity.

    Attributes:
        description: what the backends print.
        is_lone: whether it is one layer and no more, whose kernels are those of its basis.
        nodes: every function of one element in it, the activations too.
    """

    def __init__(self, layers: tuple[tuple[Prologue, Basis], ...]) -> None:
        self.layers, self.is_lone = layers, len(layers) == 1 and layers[0][0] == Prologue()
        self.description = tuple(replace(basis.description, prologue=prologue) for prologue, basis in layers)
        self.nodes = tuple(node for prologue, basis in layers for node in (prologue.activation, *basis.nodes))

    @compiled_once
    def source(self) -> str:
        """The Triton kernel of the whole forward pass."""
        return triton.network_source(self.description)

    @compiled_once
    def folded(self) -> list[Basis]:
        """For each layer, the kernels that have its prologue in them."""
        return [
            basis if prologue == Prologue() else _folded(prologue, basis) for prologue, basis in self.layers
        ]

    def all_sources(self) -> str:
        """`source`, and then the module of each distinct layer, with only its linear kernels."""
        with COMPILING:
            layers = [triton.source(description, "linear") for description in dict.fromkeys(self.description)]
        has_kernel = len(self.layers) > 1 and not missing(self.nodes, "triton")
        return "\n\n".join([self.source, *layers] if has_kernel else layers)

    def sizes(self, tensors: Sequence[Any]) -> list[int] | None:
        """Every width, given x and then each layer's weight, bias and `inner`; or None if their shapes do not fit."""
        x, *shapes = (tensor if tensor is None else tensor.shape for tensor in tensors)
        if not x:
            return None
        sizes = [x[-1]]
        for (_, basis), weight, bias, inner in zip(self.layers, shapes[::3], shapes[1::3], shapes[2::3]):
            learned, n_in, n_out = basis.description.learned_rows[-1], sizes[-1], weight[0] if weight else 0
            fits = weight == (n_out, basis.blocks * n_in) and bias in (None, (n_out,))
            if not fits or inner != ((learned, n_in) if learned else None):
                return None
            sizes.append(n_out)
        return sizes


class _Folded(Basis):
    """`basis`, whose Triton kernels apply `prologue` to their input. Its torch module does not."""

    def __init__(self, prologue: Prologue, basis: Basis) -> None:
        vars(self).update(
            (name, value) for name, value in vars(basis).copy().items() if not hasattr(Basis, name)
        )
        self.description = replace(basis.description, prologue=prologue)


_folded = lru_cache(maxsize=256)(_Folded)
network_of = lru_cache(maxsize=256)(CompiledNetwork)


@lru_cache(maxsize=256)
def lone_layer(basis: Basis) -> CompiledNetwork:
    return CompiledNetwork(((Prologue(), basis),))
