"""The picture of a search."""

import textwrap
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tnlearn.search.formula import BaseFormula

_LEAST = 1e-16  # an exact fit needs a place on a logarithmic axis


def draw(history: list[dict[str, Any]], front: dict[int, BaseFormula], chosen: BaseFormula) -> Figure:
    """A figure that pyplot does not know of, so that it needs no display and changes no global state."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    progress, sizes = figure.subplots(1, 2)
    unit = next(iter(history[0]))
    progress.plot([step[unit] for step in history], [max(1 - step["r2"], _LEAST) for step in history])
    progress.set(title="The search", xlabel=unit)
    errors = {size: max(1 - formula.r2, _LEAST) for size, formula in front.items()}
    sizes.plot(list(errors), list(errors.values()), marker="o")
    sizes.plot(len(chosen.terms), max(1 - chosen.r2, _LEAST), "*", markersize=16, label="chosen")
    sizes.set(title="The best formula at each size", xlabel="terms")
    sizes.legend()
    for axes in (progress, sizes):
        axes.set(yscale="log", ylabel="1 - R²")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.suptitle(textwrap.shorten(str(chosen), 110))
    return figure
