"""The figures: training curves, the members of a blend, and the features' effects."""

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
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tnlearn.estimators.data.targets import Values
from tnlearn.estimators.model.effects import Effect, importances
from tnlearn.estimators.model.fitted import FittedModel
from tnlearn.estimators.model.portfolio import Member
from tnlearn.inputs.columns import Column
from tnlearn.inputs.parameters import count

_MOST_CURVES = 10
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # a name may hold $ and _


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


def plot_effects(model: FittedModel, effects: Sequence[Effect], features: Any) -> Figure:
    columns, shares = model.features.columns.each, importances(effects)
    if isinstance(features, str) or np.ndim(features):
        places = {key: place for place, column in enumerate(columns) for key in (column.name, place)}
        names = [features] if isinstance(features, str) else list(features)
        if not names or not set(names) <= set(places):
            raise ValueError(f"features must list columns of X by name or number, not {features!r}")
        chosen = [places[name] for name in names]
    else:
        chosen = np.argsort(-shares, kind="stable")[: count("features", features)].tolist()
    across = min(3, len(chosen))
    down = math.ceil(len(chosen) / across)
    figure, first = plt.figure(figsize=(4 * across, 3 * down), layout="constrained"), None
    for number, place in enumerate(chosen, 1):
        ax = figure.add_subplot(down, across, number, sharey=first)
        first = first or ax
        _draw_effect(ax, model, columns[place], effects[place])
        name = columns[place].name
        ax.set_title(name if isinstance(name, str) else f"x{name}", **_AS_TEXT)
        ax.set_xlabel(f"importance {shares[place]:.2f}")
    figure.supylabel("mean prediction" if isinstance(model.targets, Values) else "mean probability")
    return figure


def _draw_effect(ax: Axes, model: FittedModel, column: Column, effect: Effect) -> None:
    if isinstance(model.targets, Values):
        curves = model.targets.scaling.invert(effect.curve)
        names: Any = model.loss.quantiles if len(model.loss.quantiles) > 1 else range(curves.shape[1])
    else:
        curves = effect.curve.numpy()
        names = model.targets.classes[-curves.shape[1] :]  # of two classes, the second
    shown = np.sort(np.argsort(-np.ptp(curves, axis=0))[:_MOST_CURVES])
    values, gap = effect.values, np.isnan(effect.values)
    if column.kind == "category":
        lines = ax.plot(curves[:, shown], "o")
        levels = [
            "other or missing" if np.isnan(value) else str(column.levels[int(value)]) for value in values
        ]
        labels = [level if len(level) <= 20 else level[:19] + "…" for level in levels]
        ax.set_xticks(range(len(values)), labels, rotation=45, ha="right", **_AS_TEXT)
    else:
        x = values[~gap] if column.kind == "number" else (values[~gap] * 86_400e6).astype("datetime64[us]")
        lines = ax.plot(x, curves[~gap][:, shown], ".-")
        ax.tick_params("x", labelrotation=0 if column.kind == "number" else 45)
        for line, level in zip(lines, curves[gap][:, shown].ravel()):
            ax.axhline(level, color=line.get_color(), linestyle=":")  # the prediction for a gap
    if len(lines) > 1 or not isinstance(model.targets, Values):
        for text in ax.legend(lines, [str(names[place]) for place in shown], fontsize=8).get_texts():
            text.set(**_AS_TEXT)
