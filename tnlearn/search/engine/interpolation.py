"""Row sums of smooth terms from their values at a few points, however many values the data has.

Such a term equals its Chebyshev interpolant, whose row sums are one fixed matrix times its values at the nodes.
"""

import math
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tnlearn.compiler.backends.bytecode import Programs
from tnlearn.compiler.functions import FUNCTIONS
from tnlearn.ops.population import row_sums

_CHECKS = 16  # values of the data, its extremes among them, at which an interpolant must be right
_TOLERANCE = 1e-10  # its error there, as a share of the range of its row sums
_NODES = 240
_WORTHWHILE = 1 << 15  # values to compute, below which interpolation saves nothing
# Any other function may have cases, and no check is sure to meet each: x*(x != 1) is x at every node.
_ANALYTIC = (
    "add mul div neg pow sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinc "
    "sinh cosh tanh asinh acosh atanh erf erfc ndtr sigmoid logsigmoid silu gelu gelu_tanh tanhshrink"
)
_WITH_CASES = frozenset(FUNCTIONS) - set(_ANALYTIC.split())


class Interpolation:
    """At `count` nodes that span x, of (features, rows).

    Attributes:
        weights: (count, rows), from a term's values at the nodes to its row sums.
    """

    def __init__(self, x: Tensor, count: int) -> None:
        distinct = np.unique(x.cpu().numpy())
        checks = x.new_tensor(distinct[np.linspace(0, len(distinct) - 1, _CHECKS).astype(int)])
        centre, radius = checks[-1] / 2 + checks[0] / 2, checks[-1] / 2 - checks[0] / 2
        degrees = torch.arange(count).to(x)
        angles = (degrees + 0.5) * (math.pi / count)
        series = torch.outer(angles, degrees).cos() * (2 / count)  # from values to Chebyshev coefficients
        series[:, 0] /= 2
        self.points = torch.cat([centre + radius * angles.cos(), checks])[None]
        self.weights, self.at_checks = (
            series @ _chebyshev_sums((part - centre) / radius.clamp(min=1e-300), count)
            for part in (x, checks[None])
        )

    def apply(self, programs: Programs, weights: Tensor) -> tuple[Tensor, NDArray[np.bool_]]:
        """Each program's values at the nodes times `weights`, and whether those values stand for it."""
        values, checks = row_sums(programs, self.points).split([len(weights), _CHECKS], 1)
        sums, errors = values @ weights, (values @ self.at_checks - checks).abs().amax(1)
        close = errors < _TOLERANCE * (sums.amax(1) - sums.amin(1)).nan_to_num(0, 0)
        return sums, close.cpu().numpy() & ~programs.call_any(_WITH_CASES)


class RowSums:
    """`row_sums` on one x, by interpolation for each program that allows it."""

    def __init__(self, x: Tensor) -> None:
        self.x = x

    @cached_property
    def _interpolation(self) -> Interpolation:
        return Interpolation(self.x, _NODES)

    def __call__(self, programs: Programs) -> Tensor:
        analytic = np.count_nonzero(~programs.call_any(_WITH_CASES))
        if self.x.numel() < 4 * _NODES or analytic * self.x.numel() < _WORTHWHILE:
            return row_sums(programs, self.x)
        sums, smooth = self._interpolation.apply(programs, self._interpolation.weights)
        if len(rough := np.flatnonzero(~smooth)):
            sums[torch.from_numpy(rough).to(sums.device)] = row_sums(programs.take(rough), self.x)
        return sums


def _chebyshev_sums(t: Tensor, count: int) -> Tensor:
    """(count, rows): the row sums of the first `count` Chebyshev polynomials."""
    sums, ones = t.new_empty((count, t.shape[1])), t.new_ones(len(t))
    before, now = t.clone(), torch.ones_like(t)
    for out in sums:
        torch.mv(now.T, ones, out=out)
        before, now = now, before.neg_().addcmul_(t, now, value=2)
    return sums
