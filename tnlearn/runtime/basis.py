"""A neuron at run time: its description, and the modules that are generated from it."""

from collections.abc import Sequence
from functools import lru_cache
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from tnlearn.compiler.backends.torch import source as torch_source
from tnlearn.compiler.backends.triton import source as triton_source
from tnlearn.compiler.canonical import read_terms
from tnlearn.compiler.description import UNWEIGHTED, describe
from tnlearn.compiler.ir import Node, X
from tnlearn.compiler.reading.printer import show_neuron
from tnlearn.locks import COMPILING, compiled_once
from tnlearn.runtime.kernels import Kernels
from tnlearn.runtime.loader import load


class Basis(Kernels):
    """The canonical terms `written`, with their kernels.

    Attributes:
        nodes: the distinct functions of one element.
        size: how many values they give for each element; a family gives one for each member.
        blocks: how many blocks of weights a layer has. Without products of projections, that is `size`.
        use_members: by the first block of each use, in order, how many blocks it has.
        added: the projections that the formula only adds, so that a bias may join one.
        summed, projections: with products of elementary terms, the plain sum of all `nodes`, and that of each
            projection's. A convolution is put together from those.
        torch: the generated torch module.
    """

    def __init__(self, written: tuple[Node, ...]) -> None:
        self.expression = show_neuron(written)
        self.description = description = describe(written)
        self.nodes, self.size = description.terms, description.offsets[-1]
        self.blocks = len(description.block_members)
        uses = sorted((block, k) for _, k, block in description.uses if block != UNWEIGHTED)
        self.use_members = {block: description.sizes[k] for block, k in uses}
        self.is_identity = written == (X,)
        self.is_sum, self.is_elementary = description.is_sum, description.is_elementary
        self.learns = bool(description.learned)
        self.added = [p for p, slope in enumerate(description.slopes) if slope.op == "var"]
        self.torch_source = torch_source(description)
        self.torch = load(self.torch_source)
        if self.is_elementary and not self.is_sum:
            self.summed = basis_of(self.nodes)
            self.projections = [
                basis_of(tuple(self.nodes[use.term] for use in description.uses if use.projection == p))
                for p in range(len(description.slopes))
            ]

    @compiled_once
    def source(self) -> str:
        return triton_source(self.description)

    def split(self, joined: Tensor, axis: int = -1) -> Sequence[Tensor]:
        """Each term's part of a tensor that has all their values side by side on `axis`, as views."""
        width = joined.shape[axis] // self.size
        return joined.split_with_sizes([size * width for size in self.description.sizes], axis)

    def split_weight(self, weight: Tensor, axis: int = 1) -> dict[int, Tensor]:
        """The weights of each use, by its `block`, as views. A family's has those of all its members."""
        members, width = self.use_members, weight.shape[axis] // max(self.blocks, 1)
        if not members:
            return {}
        return dict(zip(members, weight.split_with_sizes([n * width for n in members.values()], axis)))

    def join_learned(self, learned: Sequence[Tensor]) -> Tensor | None:
        """The learned parameters as the one matrix, (rows, features), that an operation takes as `inner`."""
        return torch.vstack(list(learned)) if learned else None

    def split_learned(self, inner: Tensor | None) -> list[Tensor]:
        """The inverse of `join_learned`."""
        if inner is None:
            return []
        parts = zip(self.description.learned, inner.split([found.rows for found in self.description.learned]))
        return [part.squeeze(0) if found.term is None else part for found, part in parts]


_IN_USE: WeakValueDictionary[tuple[Node, ...], Basis] = WeakValueDictionary()


@lru_cache(maxsize=256)
def basis_of(written: tuple[Node, ...]) -> Basis:
    """The one basis with these terms. It lives while something uses it, and the latest ones a little longer."""
    with COMPILING:
        return _IN_USE.get(written) or _IN_USE.setdefault(written, Basis(written))


@lru_cache(maxsize=256)
def basis_named(expression: str) -> Basis:
    """The basis with that `.expression`, which is how a compiled graph refers to it."""
    with COMPILING:
        return basis_of(read_terms(expression))
