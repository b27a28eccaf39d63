"""What a search finds: a formula with fitted coefficients, which prints as the very model that it computes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import sympy
from torch import Tensor

from tnlearn.compiler.backends.bytecode import encode
from tnlearn.compiler.canonical import canonical
from tnlearn.compiler.ir import Node
from tnlearn.compiler.reading.parser import parse
from tnlearn.compiler.reading.printer import number, show, show_term
from tnlearn.compiler.symbolic import to_number, to_sympy
from tnlearn.ops.population import row_sums
from tnlearn.search.pickles import Stored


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
        """(features, rows) to (rows,), in float64."""

    @abstractmethod
    def to_sympy(self) -> Any: ...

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
        total = x.new_zeros(x.shape[1])
        for coefficient, sums in zip(self.coefficients, row_sums(encode(self.nodes), x)):
            if coefficient:
                total += coefficient * sums
        return total + self.intercept

    def __str__(self) -> str:
        parts = [f"{number(c)}@{term.removeprefix('1@')}" for c, term in zip(self.coefficients, self.terms)]
        first, *rest = parts + [number(self.intercept)] * bool(self.intercept)
        return first + "".join(f" - {part[1:]}" if part[0] == "-" else f" + {part}" for part in rest)

    def to_sympy(self) -> Any:
        products = (to_number(c) * to_sympy(node) for c, node in zip(self.coefficients, self.nodes))
        return sympy.Add(*products, to_number(self.intercept))
