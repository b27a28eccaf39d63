"""The least-squares problems in which terms are scored, and their inner constants tuned."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tnlearn.compiler.backends.bytecode import Integers, Programs
from tnlearn.ops.population import row_sums
from tnlearn.search.engine.data import Data
from tnlearn.search.engine.interpolation import RowSums
from tnlearn.search.engine.least_squares import standardise


@dataclass(frozen=True)
class Design:
    """Groups of points, in each of which a term has coefficients of its own. Their residuals add up.

    Attributes:
        evaluate: from programs to their columns, (programs, groups, columns of a term, points).
        y: (targets, groups, points), as `centre` leaves it. Most designs have one target.
        roots: of the points' weights, as for `centre`, in the shape of y.
        x: the values at which terms are evaluated.
        rows: how many rows of data it stands for.
        copies: the columns of a term.
        floor: the share of the variance that no term can explain.
        term_cost: what a term's coefficients cost in `criterion`.
    """

    evaluate: Callable[[Programs], Tensor]
    y: Tensor
    roots: Tensor | None
    x: Tensor
    rows: float
    copies: int = 1
    floor: float = 0.0
    term_cost: float = 1.0

    @property
    def width(self) -> int:
        """The values in the columns of one term."""
        return self.y[0].numel() * self.copies

    @classmethod
    def shared(cls, data: Data) -> Design:
        """All features share each coefficient, so a term has one column: its row sums."""
        x, y, roots = weighted(data)
        sums = RowSums(x)
        return cls(lambda programs: sums(programs)[:, None, None], y[None], roots, x, data.effective_rows)

    @classmethod
    def per_feature(cls, data: Data, features: Integers) -> Design:
        """A term has a column for each of `features`."""
        x, y, roots = weighted(data)
        x = x[features.tolist()]
        return cls(
            lambda programs: values_at(programs, x)[:, None], y[None], roots, x, data.effective_rows, len(x)
        )


def weighted(data: Data) -> tuple[Tensor, Tensor, Tensor | None]:
    """x, each target standardised, and the roots of the weights as (1, 1, rows)."""
    (x, y), roots = data.tensors(), data.roots()
    if roots is not None:
        roots = roots / roots.norm()
    standardise(y, roots)
    return x, y, None if roots is None else roots[None, None]


def values_at(programs: Programs, x: Tensor) -> Tensor:
    """(programs, *x.shape): each program at each value of x."""
    return row_sums(programs, x.reshape(1, -1)).view(-1, *x.shape)
