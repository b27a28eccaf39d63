"""The model of `PolyTensorRegressor`: projections of powers of x, and products of projections of x."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor

from tnlearn.compiler.backends.bytecode import Floats
from tnlearn.compiler.reading.printer import show
from tnlearn.compiler.symbolic import to_number
from tnlearn.search.engine.terms import power
from tnlearn.search.formula import BaseFormula, weighted_sum, with_constant


@dataclass(frozen=True, repr=False, eq=False)
class Polynomial(BaseFormula, kind="polynomial"):
    """`intercept` plus its terms, such as `<w1, x**2> + <w2, x>*<w3, x>`.

    Attributes:
        degrees: for each term, the power of x in each of its projections: (2,) and (1, 1) above.
        vectors: (projections, features), the weights w1, w2 and so on.
    """

    degrees: tuple[tuple[int, ...], ...]
    vectors: Floats
    intercept: float
    r2: float

    @property
    def weights(self) -> dict[str, Floats]:
        return {f"w{i}": vector for i, vector in enumerate(self.vectors, 1)}

    @property
    def terms(self) -> tuple[str, ...]:
        names = iter(self.weights)
        return tuple("*".join(f"<{next(names)}, {show(power(n))}>" for n in term) for term in self.degrees)

    def __call__(self, x: Tensor) -> Tensor:
        vectors, total = iter(torch.tensor(self.vectors).to(x)), x.new_full(x.shape[1:], self.intercept)
        for term in self.degrees:
            total += torch.stack([next(vectors) @ x**degree for degree in term]).prod(0)
        return total

    def __str__(self) -> str:
        return with_constant(" + ".join(self.terms), self.intercept)

    def to_sympy(self, names: Sequence[str] | None = None) -> Any:
        """Without `names`, each projection is a sum over the features j of `w1[j] * x[j]**n`."""
        x, j, weights = sympy.IndexedBase("x"), sympy.Symbol("j", integer=True), iter(self.weights.items())

        def projection(degree: int) -> Any:
            weight, vector = next(weights)
            if names:
                return weighted_sum([power(degree)], vector[None], names)
            return sympy.Sum(sympy.IndexedBase(weight)[j] * x[j] ** degree, (j, 0, len(vector) - 1))

        products = (sympy.Mul(*map(projection, term)) for term in self.degrees)
        return sympy.Add(*products, to_number(self.intercept))
