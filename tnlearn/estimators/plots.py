"""The figures: training curves, and the members of a blend."""

import io
import math
import os
import sys
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tnlearn.estimators.model.portfolio import Member


class Curves:
    """Losses by epoch, in a window or a notebook cell if `live`, and in a file if there is a `path`."""

    def __init__(self, live: bool, path: Path | None) -> None:
        self.figure, self.path, self.shown = Figure(), path, False
        self.window: int | str | None = None
        self.cell: Any = None
        if path:  # a mistake in it must show before training, not after
            if path.suffix[1:].lower() not in ("", *self.figure.canvas.get_supported_filetypes()):
                raise ValueError(
                    f"save={str(path)!r} is where the training figure goes, so it must name an image file"
                )
            path.parent.mkdir(parents=True, exist_ok=True)
            if not os.access(path if path.exists() else path.parent, os.W_OK):
                raise PermissionError(f"save={str(path)!r} cannot be written")
        if live:
            self._open()
        self.figure.set_layout_engine("constrained")
        self.axes = self.figure.add_subplot()

    def _open(self) -> None:
        figure, ipython = plt.figure("tnlearn training", clear=True), sys.modules.get("IPython")
        if figure.canvas.required_interactive_framework:
            self.figure, self.window = figure, figure.number
            figure.show()
            figure.canvas.flush_events()
        elif ipython and hasattr(ipython.get_ipython(), "kernel"):
            # A notebook's own figures appear or redraw only when the cell ends, so it is sent images.
            plt.close(figure)
            self.cell = ipython.display.DisplayHandle()
        else:
            self.figure = figure
            message = f"visual=True has no window in matplotlib's {plt.get_backend()} backend; use save=True"
            warnings.warn(message, stacklevel=6)

    def draw(self, train_loss: Sequence[float], valid_loss: Sequence[float]) -> None:
        self.axes.clear()
        for label, losses in (("training", train_loss), ("validation", valid_loss)):
            if losses:
                epochs = range(len(train_loss) - len(losses) + 1, len(train_loss) + 1)
                self.axes.plot(epochs, losses, label=label)
        self.axes.set(xlabel="epoch", ylabel="loss", yscale="log" if min(train_loss) > 0 else "linear")
        self.axes.legend()
        if self.cell:
            self.figure.savefig(image := io.BytesIO(), format="png")
            self.cell.display({"image/png": image.getvalue()}, raw=True, update=self.shown)
            self.shown = True
        elif self.window is not None and plt.fignum_exists(self.window):
            self.figure.canvas.draw()  # not plt.pause, which would raise every window each time
            self.figure.canvas.flush_events()

    def save(self) -> None:
        if self.path:
            self.figure.savefig(self.path, dpi=150)


def plot_members(members: Sequence[Member], ax: Axes | None) -> Axes:
    ax = ax or plt.figure(figsize=(9, 1 + 0.55 * len(members)), layout="constrained").add_subplot()
    bars = ax.barh(range(len(members)), [member.weight for member in members])
    ax.bar_label(
        bars,
        ["" if math.isnan(member.score) else f"score {member.score:.3f}" for member in members],
        padding=3,
    )
    ax.set_yticks(
        range(len(members)), [textwrap.fill(member.expression, 60) for member in members], fontsize=8
    )
    ax.set(xlabel="weight in the blend", ylim=(len(members) - 0.5, -0.5))
    ax.margins(x=0.25)
    return ax
