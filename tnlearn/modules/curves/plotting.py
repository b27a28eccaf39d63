"""`plot`: a picture of the curves of a small network."""

from itertools import pairwise, product
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from torch import Tensor, nn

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

    for depth, layer in enumerate(layers):
        _draw_layer(ax, layer, inputs[layer], width, depth * storey, storey)
    for depth, count in enumerate([layers[0].in_features, *(layer.out_features for layer in layers)]):
        ax.scatter(_spread(count, width), np.full(count, depth * storey), color="black", zorder=3)
    for i, place in enumerate(_spread(layers[0].in_features, width)):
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


def _spread(count: int, width: float) -> np.ndarray:
    return (np.arange(count) + 0.5) * width / count


def _draw_layer(ax: Axes, layer: TNLinear, rows: Tensor, width: float, bottom: float, height: float) -> None:
    """Each edge as a line from its input up to a box with its curve, and from there on to its output."""
    steps = torch.linspace(0, 1, _POINTS, dtype=rows.dtype, device=rows.device)
    curves = layer.edges(torch.lerp(*rows.aminmax(dim=0), steps[:, None])).double().cpu().numpy()
    strengths = layer.edges(rows).double().std(-1, correction=0).nan_to_num(0, 0).cpu().numpy()
    darkness = 0.1 + 0.9 * (strengths.T.flatten() / (strengths.max() or 1))
    edges = product(
        enumerate(_spread(layer.in_features, width)), enumerate(_spread(layer.out_features, width))
    )
    low, high = bottom + (height - _BOX) / 2, bottom + (height + _BOX) / 2
    frames, lines = [], []
    for middle, ((i, start), (o, end)) in zip(_spread(strengths.size, width), edges):
        left, right = middle - _BOX / 2, middle + _BOX / 2
        box = [(middle, low), (left, low), (left, high), (right, high), (right, low), (middle, low)]
        frames.append([(start, bottom), *box, (np.nan, np.nan), (middle, high), (end, bottom + height)])
        lines.append((left, low) + _BOX * _in_unit_square(curves[o, i]))
    ax.add_collection(LineCollection(frames, colors="black", linewidths=0.8, alpha=darkness))
    ax.add_collection(LineCollection(lines, colors="navy", linewidths=1.6, alpha=darkness))


def _in_unit_square(curve: np.ndarray) -> np.ndarray:
    """The points of a curve, (points, 2), scaled to fill the square but for a margin. A value of NaN is a gap."""
    values = np.ma.masked_invalid(curve)
    heights = 0.5 + 0.8 * (values - (values.min() + values.max()) / 2) / (np.ma.ptp(values) or 1)
    return np.column_stack([np.linspace(0.08, 0.92, len(curve)), heights.filled(np.nan)])
