"""The description of a network: a list of kernel descriptions, each with a prologue."""

from typing import TYPE_CHECKING, Literal, NamedTuple

from tnlearn.compiler.ir import Node, X

if TYPE_CHECKING:
    from tnlearn.compiler.description import Description


class Prologue(NamedTuple):
    """What a layer does to each row of its input before it takes the terms. The default does nothing.

    Attributes:
        activation: a function of x with nothing to learn, applied after the normalisation.
        norm: "rms" divides the row by sqrt(mean(x**2) + epsilon); "layer" subtracts the row's mean first.
        epsilon: positive, if there is a `norm`.
    """

    activation: Node = X
    norm: Literal["", "layer", "rms"] = ""
    epsilon: float = 0.0


Network = tuple["Description", ...]
"""Widths are not part of it: they come with the weights."""
