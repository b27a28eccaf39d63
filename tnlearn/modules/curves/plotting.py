"""`plot`: a picture of the curves of a small network."""

from itertools import pairwise, product
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import nn

from tnlearn.modules.curves.edges import inputs_of_layers
from tnlearn.modules.linear import TNLinear

_MOST_EDGES = 144  # in one layer
_POINTS = 101
_BOX = 0.8  # the side of a curve's box; the boxes of the widest layer are 1 apart


@torch.no_grad()
def plot(model: nn.Module, x: Any, ax: Axes | None = None) -> Figure:
    """Draw a chain of `TNLinear` layers from the bottom up, with each edge's curve in a box, and return the figure.

    A curve spans the values that its input takes when `model` runs on `x`, and is scaled to fill its box. An edge
    is the darker the more its curve varies over those values, beside the other edges of its layer.

    Args:
        model: a layer or a model, with at most 144 edges in a layer.
        x: an input of `model`, or a tuple of its arguments.
        ax: the axes to draw in; by default, those of a new figure.

    >>> from tnlearn import TNMLP
    >>> plot(TNMLP((2, 3, 1), "identity", "silu(x) + bspline(x)"), torch.randn(100, 2)).savefig("curves.png")
    """
    inputs = inputs_of_layers(model, x, 4096)
    layers = _chain(list(inputs))
    width = max(6, *(layer.in_features * layer.out_features for layer in layers))
    storey = 2 + width / 8  # the height of a layer
    if ax is None:
        inches = min(0.7, 20 / width)
        size = (inches * width, inches * (storey * len(layers) + 1))
        ax = plt.figure(figsize=size, layout="constrained").add_subplot()

    def across(count: int) -> np.ndarray:
        return (np.arange(count) + 0.5) * width / count

    for depth, layer in enumerate(layers):
        rows, bottom = inputs[layer], depth * storey
        steps = torch.linspace(0, 1, _POINTS, dtype=rows.dtype, device=rows.device)
        curves = layer.edges(torch.lerp(*rows.aminmax(dim=0), steps[:, None])).double().cpu().numpy()
        strengths = layer.edges(rows).double().std(-1, correction=0).nan_to_num(0, 0).cpu().numpy()
        darkness = 0.1 + 0.9 * (strengths / (strengths.max() or 1))
        starts, ends = across(layer.in_features), across(layer.out_features)
        for middle, (i, o) in zip(across(strengths.size), product(range(len(starts)), range(len(ends)))):
            heights = bottom + np.array([0, storey - _BOX, storey + _BOX, 2 * storey]) / 2
            style: dict[str, Any] = {"alpha": darkness[o, i], "color": "black", "linewidth": 0.8}
            ax.plot([starts[i], middle, np.nan, middle, ends[o]], np.insert(heights, 2, np.nan), **style)
            _draw_curve(ax, curves[o, i], middle - _BOX / 2, heights[1], style)
    for depth, count in enumerate([layers[0].in_features, *(layer.out_features for layer in layers)]):
        ax.scatter(across(count), np.full(count, depth * storey), color="black", zorder=3)
    for i, place in enumerate(across(layers[0].in_features)):
        ax.text(place, -0.2, f"$x_{{{i + 1}}}$", ha="center", va="top")
    ax.set(xlim=(0, width), ylim=(-0.7, storey * len(layers) + 0.3), aspect="equal")
    ax.set_axis_off()
    return ax.figure.figure


def _chain(layers: list[Any]) -> list[TNLinear]:
    for layer in layers:
        if not isinstance(layer, TNLinear):
            raise ValueError(f"plot draws TNLinear layers, not {type(layer).__name__}; use its `edges`")
        layer._edge_weights()  # this refuses products before there is a figure
        if not 0 < layer.in_features * layer.out_features <= _MOST_EDGES:
            raise ValueError(
                f"plot draws 1 to {_MOST_EDGES} edges in a layer, not {layer.in_features} x "
                f"{layer.out_features}; use `layer.edges(points)` to draw some of them"
            )
    for lower, upper in pairwise(layers):
        if lower.out_features != upper.in_features:
            raise ValueError(
                f"plot draws a chain of layers, but one with {lower.out_features} outputs is followed by one with "
                f"{upper.in_features} inputs; plot them one at a time"
            )
    return layers


def _draw_curve(ax: Axes, curve: np.ndarray, left: float, bottom: float, style: dict[str, Any]) -> None:
    ax.add_patch(Rectangle((left, bottom), _BOX, _BOX, fill=False, **style))
    values = np.ma.masked_invalid(curve)
    heights = 0.5 + 0.8 * (values - (values.min() + values.max()) / 2) / (np.ma.ptp(values) or 1)
    places = np.linspace(0.08, 0.92, len(curve))
    ax.plot(left + _BOX * places, bottom + _BOX * heights, **{**style, "color": "navy", "linewidth": 1.6})
