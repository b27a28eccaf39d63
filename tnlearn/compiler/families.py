"""The table of families: calls such as chebyshev(x, 8) that stand for many terms, each with a block of weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from tnlearn.compiler.functions import Function


@dataclass(frozen=True)
class Family(Function):
    """One row. Its members come from a loop over the steps m = 0, 1, ..., which the compiler differentiates.

    Formulas are written in the language, in `u`, `m` and the settings; several are separated by ";".
    A row has `members`, a `recurrence`, both, or `pieces`.

    Args:
        steps: how many steps the loop has.
        members: the members that step m gives.
        learnable: values of each step that `members` may name. With `learn=True` they become parameters.
        state: for each value that a step hands to the next, its start and what it becomes.
        recurrence: the members in terms of `state`. A kernel prefers these to `members`, unless it learns.
        slopes: their derivatives, where those are cheaper than the state's.
        position: where `u` lies, counted in members. Past 0 and the last piece of the last member, all are 0.
        pieces: given the settings, the members that are not zero there, as formulas in the fraction `u`.
    """

    steps: str = "n"
    members: str = ""
    learnable: dict[str, str] = field(default_factory=dict)
    state: dict[str, str] = field(default_factory=dict)
    recurrence: str = ""
    slopes: str = ""
    position: str = ""
    pieces: Callable[[dict[str, float]], list[str]] | None = None


def _spline_pieces(settings: dict[str, float]) -> list[str]:
    """The B-splines that meet on one interval of even knots, from left to right, by Horner's rule."""
    order, pieces = int(settings["order"]), []
    for interval in range(order, -1, -1):  # the leftmost spline is on its last interval
        text = "0"
        for power in range(order, -1, -1):
            total = sum(
                (-1) ** j * math.comb(order + 1, j) * (interval - j) ** (order - power)
                for j in range(interval + 1)
            )
            factor = math.comb(order, power) * total / math.factorial(order)
            added = f" + {factor!r}" if factor else ""
            text = repr(factor) if text == "0" else f"({text})*u{added}"
        pieces.append(text if order else "1 + 0*u")  # NaN comes through
    return pieces


_COUNT = "n >= 1; n == floor(n)"
# Past these limits, the squares of a distance or of one over the spacing would overflow float32.
_RANGE = "lo < hi; lo >= -1e15; hi <= 1e15; (hi - lo)/{} >= 1e-9"

# fmt: off
TABLE: tuple[Family, ...] = (
    Family("bspline", signature="u, grid=5, order=3, lo=-1, hi=1",
           requires=f"grid >= 1; grid == floor(grid); 0 <= order <= 10; order == floor(order); {_RANGE.format('grid')}",
           steps="grid + order", position="u*(grid/(hi - lo)) + (order - lo*(grid/(hi - lo)))", pieces=_spline_pieces),
    Family("chebyshev", signature="u, n!", requires=_COUNT,
           state={"before": "1; now", "now": "u; 2*u*now - before",
                  "second_before": "0; second", "second": "1; 2*u*second - second_before"},  # of the second kind
           recurrence="now", slopes="(m + 1)*second"),
    Family("legendre", signature="u, n!", requires=_COUNT,
           state={"before": "1; now", "now": "u; u*now + (m + 1)/(m + 2)*(u*now - before)"}, recurrence="now"),
    Family("fourier", signature="u, n!, learn=0", requires=_COUNT,
           members="sin(frequencies*u); cos(frequencies*u)", learnable={"frequencies": "m + 1"},
           state={"s": "sin(u); s*cos(u) + c*sin(u)", "c": "cos(u); c*cos(u) - s*sin(u)"},
           recurrence="s; c", slopes="(m + 1)*c; -(m + 1)*s"),
    Family("rbf", signature="u, n!, lo=-2, hi=2, learn=0", requires=f"n >= 2; n == floor(n); {_RANGE.format('n')}",
           members="exp((u - centres)**2*(-1/widths**2))",
           learnable={"centres": "lo + m*((hi - lo)/(n - 1))", "widths": "(hi - lo)/(n - 1)"}),
    Family("waves", signature="u, n!, learn=0", requires=_COUNT,
           members="heights*sin(frequencies*u + phases)",
           learnable={"heights": "1", "frequencies": "m + 1", "phases": "m"}),
    Family("steps", signature="u, n!, lo=-2, hi=2, sharpness=8, learn=0",
           requires=f"{_COUNT}; {_RANGE.format('n')}; abs(sharpness) <= 1e15",
           members="heights*tanh(slopes*(u - knots))",
           learnable={"heights": "1", "slopes": "sharpness", "knots": "lo + (m + 0.5)*((hi - lo)/n)"}),
)
# fmt: on

FAMILIES: dict[str, Family] = {row.name: row for row in TABLE}
"""The rows by name. A family's node has that name as its `op`, and `u` and the settings as its arguments."""
