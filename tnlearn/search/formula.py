"""What a search finds: a formula with fitted coefficients, which prints as the very model that it computes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
import sympy
import torch
from torch import Tensor

from tnlearn.compiler.backends.bytecode import Floats, encode
from tnlearn.compiler.canonical import canonical
from tnlearn.compiler.ir import Node, make
from tnlearn.compiler.reading.parser import parse
from tnlearn.compiler.reading.printer import number, show, show_term
from tnlearn.compiler.symbolic import to_number, to_sympy
from tnlearn.ops.population import row_sums, values_at
from tnlearn.search.pickles import Stored
from tnlearn.search.symbols import symbol

Pair = tuple[Node, int]
"""A term, and a feature that it is applied to."""

Fit = TypeVar("Fit")


class BaseFormula(Stored, ABC):
    """A fitted neuron. `str` gives its expression.

    Attributes:
        r2: its R² on the data that it was fitted to.
    """

    r2: float

    @property
    @abstractmethod
    def terms(self) -> tuple[str, ...]:
        """Its terms, without their coefficients. Their number is its size."""

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor:
        """(features, rows) to (rows,), or to (classes, rows), in float64."""

    @abstractmethod
    def to_sympy(self, names: Sequence[str] | None = None) -> Any:
        """With `names`, it is written out in a real symbol for each feature."""

    @property
    def weights(self) -> dict[str, Floats]:
        """Each vector of weights, under its name in the expression."""
        return {}

    def __repr__(self) -> str:
        return f"<{self}; R²={self.r2:.6g}>"

    def __getstate__(self) -> dict[str, Any]:
        """Its fields, with the terms as text."""
        state = dict(vars(self))
        if "nodes" in state:
            state["terms"] = list(map(show, state.pop("nodes")))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "terms" in state:  # 1.0 and 1.1 stored the nodes themselves
            vars(self)["nodes"] = tuple(canonical(parse(term)) for term in vars(self).pop("terms"))


@dataclass(frozen=True, repr=False)
class Formula(BaseFormula, kind="shared"):
    """`intercept + Σ_k coefficients[k] Σ_j nodes[k](x_j)`."""

    nodes: tuple[Node, ...]
    coefficients: tuple[float, ...]
    intercept: float
    r2: float
    mse: float

    @property
    def terms(self) -> tuple[str, ...]:
        return tuple(map(show_term, self.nodes))

    def __call__(self, x: Tensor) -> Tensor:
        coefficients, sums = x.new_tensor(self.coefficients), row_sums(encode(self.nodes), x)
        sums.masked_fill_(coefficients[:, None] == 0, 0)  # they may not be finite
        return coefficients @ sums + self.intercept

    def __str__(self) -> str:
        parts = [f"{number(c)}@{term.removeprefix('1@')}" for c, term in zip(self.coefficients, self.terms)]
        rest = "".join(f" - {part[1:]}" if part[0] == "-" else f" + {part}" for part in parts[1:])
        return with_constant(parts[0] + rest, self.intercept)

    def to_sympy(self, names: Sequence[str] | None = None) -> Any:
        weights = np.outer(self.coefficients, np.ones(len(names or "x")))
        return weighted_sum(self.nodes, weights, names or "x") + to_number(self.intercept)


@dataclass(frozen=True, repr=False, eq=False)
class Projections(BaseFormula, kind="per feature"):
    """`intercept + Σ_k Σ_j coefficients[k, j] nodes[k](x_j)`, printed as `<w1, x**2> + <w2, sin(3*x)>`.

    With three or more classes, `coefficients` is (terms, classes, features), and each class has an intercept.
    """

    nodes: tuple[Node, ...]
    coefficients: Floats
    intercept: float | Floats
    r2: float
    mse: float

    @property
    def terms(self) -> tuple[str, ...]:
        return tuple(show(make("project", node, name=name)) for name, node in zip(self.weights, self.nodes))

    @property
    def weights(self) -> dict[str, Floats]:
        return {f"w{i}": vector for i, vector in enumerate(self.coefficients, 1)}

    @property
    def used(self) -> np.ndarray:
        """(terms, features): which of them have a weight."""
        return np.asarray(self.coefficients.reshape(len(self.nodes), -1, self.coefficients.shape[-1]).any(1))

    @property
    def pairs(self) -> list[Pair]:
        """Those that have a weight. A term may not be finite at the other features."""
        return [(self.nodes[k], j) for k, j in np.argwhere(self.used).tolist()]

    def __call__(self, x: Tensor) -> Tensor:
        weights = np.moveaxis(self.coefficients, 0, -2)[..., self.used]
        return x.new_tensor(weights) @ pair_columns(self.pairs)(x) + x.new_tensor(self.intercept)[..., None]

    def __str__(self) -> str:
        constant = self.intercept if isinstance(self.intercept, float) else 0
        return with_constant(" + ".join(self.terms), constant)

    def to_sympy(self, names: Sequence[str] | None = None) -> Any:
        """In x0, x1 and so on, unless there are `names`. With classes, it is a column of their scores."""
        names = names or [f"x{j}" for j in range(self.coefficients.shape[-1])]
        if isinstance(self.intercept, float):
            return weighted_sum(self.nodes, self.coefficients, names) + to_number(self.intercept)
        classes = zip(self.coefficients.swapaxes(0, 1), self.intercept.tolist())
        return sympy.Matrix([weighted_sum(self.nodes, own, names) + to_number(b) for own, b in classes])


def best_of_each_size(
    ranked: Iterable[Fit], size: Callable[[Any], int] = lambda it: len(it.terms)
) -> list[Fit]:
    """The first of `ranked` at each size, in their order.

    Raises:
        ValueError: if there is none, as when no formula had finite coefficients.
    """
    best: dict[int, Fit] = {}
    for fit in ranked:
        best.setdefault(size(fit), fit)
    if not best:
        raise ValueError("the formula is past the range of float64; scale X or y")
    return list(best.values())


def pair_columns(pairs: Sequence[Pair]) -> Callable[[Tensor], Tensor]:
    """The function from x to the (pairs, rows) values of `pairs`."""
    runs = [(encode([node]), [j for _, j in run]) for node, run in groupby(pairs, key=lambda pair: pair[0])]

    def columns(x: Tensor) -> Tensor:
        return torch.cat([x[:0], *(values_at(program, x[features])[0] for program, features in runs)])

    return columns


def weighted_sum(nodes: Sequence[Node], weights: Floats, names: Sequence[str]) -> Any:
    """`Σ_k Σ_j weights[k, j] nodes[k](names[j])` in SymPy."""
    return sympy.Add(
        *(
            to_number(weight) * to_sympy(node, {"x": symbol(name)})
            for node, row in zip(nodes, weights.tolist())
            for weight, name in zip(row, names)
            if weight
        )
    )


def with_constant(text: str, constant: float) -> str:
    return f"{text} {'-' if constant < 0 else '+'} {number(abs(constant))}" if constant else text
