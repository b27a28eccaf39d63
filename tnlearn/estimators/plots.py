"""The figures: training curves, and the members of a blend."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tnlearn.estimators.portfolio import Member


class Curves:
    """Losses by epoch, in a window or a notebook cell if `live`, and in a file if there is a `path`."""

    def __init__(self, live: bool, path: Path | None) -> None:
        self.live, self.path = live, path
        self.figure = plt.figure("tnlearn training", clear=True) if live else Figure()
        self.axes = self.figure.add_subplot()
        self.cell: Any = None
        if (
            path
            and path.suffix
            and path.suffix[1:].lower() not in self.figure.canvas.get_supported_filetypes()
        ):
            raise ValueError(
                f"save={str(path)!r} is where the training figure goes, so it must name an image file"
            )

    def draw(self, train_loss: Sequence[float], valid_loss: Sequence[float]) -> None:
        self.axes.clear()
        for label, losses in (("training", train_loss), ("validation", valid_loss)):
            if losses:
                epochs = range(len(train_loss) - len(losses) + 1, len(train_loss) + 1)
                self.axes.plot(epochs, losses, label=label)
        self.axes.set(xlabel="epoch", ylabel="loss", yscale="log" if min(train_loss) > 0 else "linear")
        self.axes.legend()
        if self.live:
            self._show()

    def _show(self) -> None:
        if self.figure.canvas.required_interactive_framework:
            plt.pause(0.001)
        elif "inline" in matplotlib.get_backend():
            from IPython.display import DisplayHandle

            if self.cell is None:
                plt.close(self.figure)  # or the notebook would show it once more when the cell ends
                self.cell = DisplayHandle()
                self.cell.display(self.figure)
            else:
                self.cell.update(self.figure)

    def save(self) -> None:
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.figure.savefig(self.path, dpi=150)


def plot_members(members: Sequence[Member], ax: Axes | None) -> Axes:
    ax = ax or plt.figure(figsize=(9, 1 + 0.55 * len(members)), layout="constrained").add_subplot()
    bars = ax.barh(range(len(members)), [member.weight for member in members])
    ax.bar_label(
        bars,
        [f"score {member.score:.3f}" if member.score == member.score else "" for member in members],
        padding=3,
    )
    ax.set_yticks(
        range(len(members)), [textwrap.fill(member.expression, 60) for member in members], fontsize=8
    )
    ax.set(xlabel="weight in the blend", ylim=(len(members) - 0.5, -0.5))
    ax.margins(x=0.25)
    return ax
