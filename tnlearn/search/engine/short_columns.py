"""Row sums as short columns, whose length does not grow with the rows, for an evolution to score terms on.

The row sums of all polynomials up to some degree lie in one small space with y. A column is its coordinates there,
which one fixed matrix gives from the term's values at a few points. No term is evaluated on the rows.
"""

import numpy as np
import torch
from torch import Tensor

from tnlearn.compiler.backends.bytecode import Programs
from tnlearn.ops.population import values_at
from tnlearn.search.engine.design import Design
from tnlearn.search.engine.interpolation import Interpolation, linear_interpolation
from tnlearn.search.engine.least_squares import centre, one_blas_thread, triangle

_FEW_DEGREES, _DEGREES = 24, 56
_SKETCH = 16  # random directions that stand for what a column has outside the space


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
    """For any term, from straight lines between its values at some of the data's own."""

    def __init__(self, design: Design) -> None:
        points, weights = linear_interpolation(design.x.cpu().numpy())
        with one_blas_thread():
            basis = np.linalg.qr(_spanning(Interpolation(design.x, _DEGREES), design)).Q
            sketch = np.random.default_rng(0).normal(size=(len(basis), _SKETCH)) / _SKETCH**0.5
            axes = np.hstack([basis, sketch - basis @ (basis.T @ sketch)])
            # The same axes for row sums that are not yet centred and weighted.
            roots = design.roots.cpu().numpy().ravel()
            from_rows = roots[:, None] * (axes - np.outer(roots, roots @ axes))
        self.points, self.from_points = design.y.new_tensor(points), design.y.new_tensor(weights @ from_rows)
        self.y = design.y[0] @ design.y.new_tensor(axes)

    def __call__(self, programs: Programs) -> Tensor:
        values = values_at(programs, self.points)
        return values.sub_(values[:, :1].clone()) @ self.from_points  # a constant gives exact zeros


def _spanning(interpolation: Interpolation, design: Design) -> np.ndarray:
    """(rows, degrees + 1), for NumPy: torch's QR rounds differently for each number of threads, and a seed would too."""
    return torch.vstack([centre(interpolation.weights, design.roots[0]), design.y[0]]).cpu().numpy().T
