"""The least-squares problems in which terms are scored, and their inner constants tuned."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tnlearn.compiler.backends.bytecode import Integers, Programs
from tnlearn.ops.population import values_at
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
    roots: Tensor
    x: Tensor
    rows: float
    copies: int = 1
    floor: float = 0.0
    term_cost: float = 1.0

    @property
    def of_curves(self) -> bool:
        """Whether its points are those of `FeatureCurves`, and not the rows."""
        return self.floor > 0

    @property
    def width(self) -> int:
        """The values in the columns of one term."""
        return self.y[0].numel() * self.copies

    @classmethod
    def shared(cls, data: Data) -> Design:
        """All features share each coefficient, so a term has one column: its row sums."""
        sums = RowSums(data.inputs())
        return cls._of_rows(data, lambda programs: sums(programs)[:, None, None], sums.x, 1)

    @classmethod
    def per_feature(cls, data: Data, features: Integers) -> Design:
        """A term has a column for each of `features`."""
        x = data.inputs()[features.tolist()]
        return cls._of_rows(data, lambda programs: values_at(programs, x)[:, None], x, len(x))

    @classmethod
    def _of_rows(cls, data: Data, evaluate: Callable[[Programs], Tensor], x: Tensor, copies: int) -> Design:
        y, roots = data.targets()[None], data.unit_roots()[None, None]
        standardise(y, roots)
        return cls(evaluate, y, roots, x, data.effective_rows, copies)
