"""Whether a term is finite on all reals, so that a block of zero weights takes it out of a layer."""

import math
from functools import cache

import torch
from torch import Tensor

from tnlearn.compiler.ir import Node, walk
from tnlearn.runtime.basis import basis_of

REACH = 65504.0
"""How far from zero terms are tried: the largest float16. In float64, powers up to 63 stay finite there."""


@cache
def where_not_finite(term: Node) -> float | None:
    """An x at which `term` is undefined, overflows or has a pole; None if the search finds none.

    The term is tried on a grid that holds its own constants. Each peak is then narrowed down to adjacent
    floats, since a pole such as that of tan(x) falls between them.
    """
    function = basis_of((term,)).torch.terms

    def size(x: Tensor) -> Tensor:
        return function(x)[0].abs().nan_to_num(math.inf, math.inf)

    x = _grid(term)
    y = size(x)
    bad = x[y.isinf()]
    if not len(bad):
        peaks = ((y[1:-1] > y[:-2]) & (y[1:-1] >= y[2:])).nonzero()[:, 0]
        low, high = x[peaks, None], x[peaks + 2, None]
        steps = torch.linspace(0, 1, 33, dtype=x.dtype, device=x.device)
        for _ in range(14):
            points = torch.lerp(low, high, steps)
            best = size(points).argmax(1, keepdim=True)
            low, high = (points.gather(1, (best + side).clamp(0, 32)) for side in (-1, 1))
        top = points.gather(1, best)
        around = size(top * (1 + 1e-10 * (steps[::2] - 0.47))).amax(1, keepdim=True)
        bad = top[size(top).isinf() | (size(top) > 1.1 * around + 1)]
    return float(bad[bad.abs().argmin()]) if len(bad) else None


def _grid(term: Node) -> Tensor:
    exact: dict = {"dtype": torch.float64, "device": "cpu"}
    constants = torch.tensor([abs(node.value) for node in walk([term])], **exact)
    spread = torch.logspace(-8, math.log10(REACH), 1024, **exact)
    half = torch.cat([torch.arange(0, 16, 1 / 64, **exact), spread, constants[constants <= REACH]])
    return torch.cat([half, -half]).unique() + 0.0  # no -0.0
