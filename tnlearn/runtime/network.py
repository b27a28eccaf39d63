"""A network at run time: its description, and the bases of its layers."""

from dataclasses import replace
from functools import lru_cache

from tnlearn.compiler.network import Prologue
from tnlearn.runtime.basis import Basis


class CompiledNetwork:
    """Layers, each with its prologue. `network_of` makes one; it hashes quickly, by its identity.

    Attributes:
        description: what the backends print.
        nodes: every function of one element in it, the activations too.
    """

    def __init__(self, layers: tuple[tuple[Prologue, Basis], ...]) -> None:
        self.layers = layers
        self.description = tuple(replace(basis.description, prologue=prologue) for prologue, basis in layers)
        self.nodes = tuple(node for prologue, basis in layers for node in (prologue.activation, *basis.nodes))


network_of = lru_cache(maxsize=256)(CompiledNetwork)


@lru_cache(maxsize=256)
def lone_layer(basis: Basis) -> CompiledNetwork:
    return CompiledNetwork(((Prologue(), basis),))
