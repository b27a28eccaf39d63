"""The description of a kernel: all that a backend needs in order to print a layer's forward and backward passes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, count
from typing import NamedTuple

from tnlearn.compiler.canonical import canonical_term
from tnlearn.compiler.ir import Node, learned_in, make, replaced, var, walk
from tnlearn.compiler.loops import is_family, learnable_starts, size_of
from tnlearn.compiler.lower import gradient
from tnlearn.compiler.network import Prologue
from tnlearn.compiler.projections import projections_in
from tnlearn.locks import compiled_once

UNWEIGHTED = -1


class Use(NamedTuple):
    """One term times its weights, summed over the features into one projection.

    `block` is the term's first block of weights, since a family has one for each member; or it is UNWEIGHTED.
    """

    projection: int
    term: int
    block: int


@dataclass(frozen=True)
class Learned:
    """A parameter with a value for each feature: one that was declared, or a family's, which has a row for each step.

    Attributes:
        starts: the starting value of each row.
        term: the family that it belongs to, or None.
    """

    name: str
    rows: int
    term: int | None
    starts: tuple[float, ...] = field(compare=False)


@dataclass(frozen=True)
class Description:
    """What a layer computes from its inputs: x, the weight, the bias, and the `learned` parameters.

    Neurons that differ only in the names of their weights, or in starting values, have equal descriptions.

    Attributes:
        terms: the distinct functions of one element. They read x, and a0, a1, ... for the declared parameters.
        uses: which terms meet which blocks of the weight, in the order of the projections.
        formula: the output, but for the bias, in the projections p0, p1, ...
        learned: the declared parameters, then those of the families. A kernel takes all their rows as one matrix.
        prologue: what comes before the terms, in a layer of a network.
    """

    terms: tuple[Node, ...]
    uses: tuple[Use, ...]
    formula: Node
    learned: tuple[Learned, ...] = ()
    prologue: Prologue = Prologue()  # noqa: RUF009

    @compiled_once
    def sizes(self) -> tuple[int, ...]:
        """How many values each term gives for one element."""
        return tuple(map(size_of, self.terms))

    @compiled_once
    def offsets(self) -> tuple[int, ...]:
        """Where each term starts when all are laid side by side, and then where they end."""
        return (0, *accumulate(self.sizes))

    @compiled_once
    def block_members(self) -> tuple[int, ...]:
        """For each block of weights, the place among all terms' values of the one that it meets first."""
        places: dict[int, int] = {}
        for _, term, block in self.uses:
            if block != UNWEIGHTED:
                for member in range(self.sizes[term]):
                    places.setdefault(block + member, self.offsets[term] + member)
        return tuple(places[block] for block in range(len(places)))

    @compiled_once
    def is_sum(self) -> bool:
        """Whether the output is one product of the terms, side by side, with the whole weight."""
        in_order = tuple(Use(0, k, offset) for k, offset in enumerate(self.offsets[:-1]))
        return self.formula is var("p0") and self.uses == in_order

    @compiled_once
    def is_elementary(self) -> bool:
        """Whether every term is one fixed function: there is no family, and nothing is learned."""
        return not self.learned and not any(map(is_family, self.terms))

    @compiled_once
    def slopes(self) -> tuple[Node, ...]:
        """The gradient of each projection, given the gradient g of the formula."""
        projections = range(self.uses[-1].projection + 1)
        return tuple(gradient(self.formula, var("g"), var(f"p{i}")) for i in projections)

    @compiled_once
    def kept(self) -> tuple[int, ...]:
        """The projections that `slopes` read."""
        read = set(walk(self.slopes))
        return tuple(i for i in range(len(self.slopes)) if var(f"p{i}") in read)

    @compiled_once
    def unweighted(self) -> tuple[int, ...]:
        """The projections without weights. They have one value for all outputs."""
        return tuple(use.projection for use in self.uses if use.block == UNWEIGHTED)

    @compiled_once
    def declared(self) -> tuple[Node, ...]:
        """The variables a0, a1, ...; they are the first rows of the learned matrix too."""
        return tuple(var(f"a{i}") for i, learned in enumerate(self.learned) if learned.term is None)

    @compiled_once
    def learned_rows(self) -> tuple[int, ...]:
        """The row at which each learned parameter starts in their matrix, and then the number of rows."""
        return (0, *accumulate(learned.rows for learned in self.learned))

    def learned_by(self, term: int) -> list[int]:
        """The positions in `learned` of what that family learns itself, in the order of its loop's `own`."""
        return [i for i, learned in enumerate(self.learned) if learned.term == term]


def describe(written: Sequence[Node]) -> Description:
    """The description of canonical terms. Blocks are in written order, and all plain terms share one projection."""
    blocks: dict[str | Node, int] = {}
    next_block = 0

    def weighted(node: Node) -> tuple[Node, int]:
        """The function that a term or projection sums, and its first block."""
        nonlocal next_block
        if node.op == "project" and not node.name:
            return canonical_term(make("mul", *node.args)), UNWEIGHTED
        key, function = (node.name, node.args[0]) if node.op == "project" else (node, node)
        if key not in blocks:
            blocks[key] = next_block
            next_block += size_of(function)
        return function, blocks[key]

    plain: dict[Node, int] = {}
    products: list[Node] = []
    factors: dict[Node, tuple[Node, int]] = {}
    for term in written:
        found = projections_in(term)
        # A projection has each function once, so a second use of one is a projection by itself.
        if (not found or (term.op == "project" and term.name)) and weighted(term)[0] not in plain:
            plain.update([weighted(term)])
        else:
            products.append(term)
            factors.update({node: weighted(node) for node in found or [term]})
    summands = [var("p0")] if plain else []
    numbers = {node: i for i, node in enumerate(factors, start=len(summands))}
    summands += replaced(products, {node: var(f"p{i}") for node, i in numbers.items()})
    pairs = [(0, *pair) for pair in plain.items()] + [(numbers[node], *factors[node]) for node in factors]
    terms = list(dict.fromkeys(function for _, function, _ in pairs))
    names = {node: var(f"a{i}") for i, node in enumerate(learned_in(terms))}
    return Description(
        tuple(replaced(terms, names)),
        tuple(Use(projection, terms.index(function), block) for projection, function, block in pairs),
        make("add", *summands) if len(summands) > 1 else summands[0],
        _learned(terms),
    )


def _learned(terms: Sequence[Node]) -> tuple[Learned, ...]:
    found = {node.name: Learned(node.name, 1, None, (node.value,)) for node in learned_in(terms)}
    for k, term in enumerate(terms):
        for stem, starts in learnable_starts(term).items():
            numbered = (f"{stem}_{n}" for n in count(2))
            name = next(name for name in chain([stem], numbered) if name not in found)
            found[name] = Learned(name, len(starts), k, starts)
    return tuple(found.values())
