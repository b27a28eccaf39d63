"""Row sums as short columns, whose length does not grow with the rows, for an evolution to score terms on.

The row sums of all polynomials up to some degree lie in one small space with y. A column is its coordinates there,
which one fixed matrix gives from the term's values at a few points. Only other terms are evaluated on the rows.
"""

import numpy as np
import torch
from torch import Tensor

from tnlearn.compiler.backends.bytecode import Programs
from tnlearn.ops.population import row_sums
from tnlearn.search.engine.design import Design
from tnlearn.search.engine.interpolation import Interpolation
from tnlearn.search.engine.least_squares import centre, one_blas_thread, standardise, triangle

_FEW_DEGREES, _DEGREES = 24, 112
_SKETCH = 16  # random directions that stand for what a column has outside the space
_VALUES = 1 << 20  # of the whole columns that are held at once


class PolynomialColumns:
    """Exact and very short, for as long as all terms are as smooth as polynomials.

    Attributes:
        y: (1, length), the target of the design as such a column.
    """

    def __init__(self, design: Design) -> None:
        self.interpolation = Interpolation(design.x, _FEW_DEGREES)
        with one_blas_thread():
            coordinates = design.y.new_tensor(triangle(_spanning(self.interpolation, design)).T)
        self.from_nodes, self.y = coordinates[:-1], coordinates[-1:]

    def __call__(self, programs: Programs) -> Tensor | None:
        """(programs, length), or None if a term is not that smooth."""
        columns, smooth = self.interpolation.apply(programs, self.from_nodes)
        return columns if smooth.all() else None


class EstimatedColumns:
    """For any term. The score of a candidate with a rough one is an estimate, but an exact fit is still exact.

    A rough term is evaluated at every value of the data. No grid of values can stand for them: a pole, a step or a
    fast wave between its points hides the true term.
    """

    def __init__(self, design: Design) -> None:
        self.design, self.interpolation = design, Interpolation(design.x, _DEGREES)
        with one_blas_thread():
            basis, factor = np.linalg.qr(_spanning(self.interpolation, design))
            sketch = np.random.default_rng(0).normal(size=(len(basis), _SKETCH)) / _SKETCH**0.5
            self.from_rows = design.y.new_tensor(np.hstack([basis, sketch - basis @ (basis.T @ sketch)]))
        coordinates = design.y.new_tensor(np.pad(factor.T, ((0, 0), (0, _SKETCH))))
        self.from_nodes, self.y = coordinates[:-1], coordinates[-1:]

    def __call__(self, programs: Programs) -> Tensor:
        columns, smooth = self.interpolation.apply(programs, self.from_nodes)
        rough, step = np.flatnonzero(~smooth), max(1, _VALUES // self.design.width)
        for start in range(0, len(rough), step):
            part = rough[start : start + step]
            whole = row_sums(programs.take(part), self.design.x)
            standardise(whole, self.design.roots[0])
            columns[torch.from_numpy(part).to(whole.device)] = whole @ self.from_rows
        return columns


def _spanning(interpolation: Interpolation, design: Design) -> np.ndarray:
    """(rows, degrees + 1), for NumPy: torch's QR rounds differently for each number of threads, and a seed would too."""
    return torch.vstack([centre(interpolation.weights, design.roots[0]), design.y[0]]).cpu().numpy().T
