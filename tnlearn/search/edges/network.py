"""`formula`: a trained layer or network, written out."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch import nn

from tnlearn.compiler.backends.bytecode import Floats, Integers
from tnlearn.compiler.ir import X
from tnlearn.errors import InputError
from tnlearn.inputs.arrays import from_torch
from tnlearn.inputs.parameters import number
from tnlearn.modules.linear import TNLinear
from tnlearn.runtime.router import backend
from tnlearn.search.edges.fitting import POINTS, Component, EdgeFit, fit_edges
from tnlearn.search.edges.stages import Stage, activation_of, edge_values, outputs_of, stages_of, steps_of
from tnlearn.search.edges.sums import NodeSum, ScaledTerm
from tnlearn.search.symbols import symbol, unambiguous

_ROWS, _EDGES, _BINS = 4096, 1024, 32
_LEEWAY = 10  # times the tolerance, for an edge that matters little and for the whole formula


@backend("torch")  # all of it is too small to be worth a compile
def formula(
    model: nn.Module, x: Any, names: Sequence[str] | None = None, tolerance: float = 1e-3
) -> list[Any]:
    """A SymPy expression for each output of a small trained layer or network.

    Edges that do nothing on `x` are dropped, and a short formula is searched for all others in one batch. An
    edge that none fits stays as an undefined function, such as `edge_0_2_1(x1)` for layer 0, output 2 and
    input 1, and a warning says so.

    Args:
        model: a `TNLinear`, a `TNMLP`, or an `nn.Sequential` of those, `nn.Linear` and common activations.
        x: (rows, inputs), the inputs on which the formula is to hold.
        names: of the inputs. The default is a frame's columns, or x0, x1 and so on.
        tolerance: the share of an output's variance that one edge's formula may get wrong. It also sets the digits.

    Raises:
        ValueError: if the whole formula is ten times further from the model than that, or the model has over 1024 edges.

    >>> layer = TNLinear(2, 1, "x + sin(3*x)", bias=False)
    >>> layer.weight.data = torch.tensor([[2.0, 0.0, 0.0, 0.5]])
    >>> formula(layer, torch.rand(200, 2) * 4 - 2)
    [2*x0 + 0.5*sin(3*x1)]
    """
    tolerance, steps = number("tolerance", tolerance, positive=True, below=1), list(steps_of(model))
    layers = [step for step in steps if isinstance(step, TNLinear | nn.Linear)]
    if not 0 < (edges := sum(layer.in_features * layer.out_features for layer in layers)) <= _EDGES:
        raise ValueError(f"a formula needs a model with 1 to {_EDGES} edges, and this one has {edges}")
    rows, names = _read_rows(x, names, layers[0].in_features)
    inputs = torch.from_numpy(rows).to(layers[0].weight)
    stages, outputs = stages_of(steps, inputs), outputs_of(model, inputs)
    fits, precision = _search(stages, tolerance), 0.15 * tolerance**0.5

    nodes = [NodeSum({symbol(name): ScaledTerm(1.0, values)}) for name, values in zip(names, rows.T)]
    numbered = enumerate(stages)
    misses: dict[str, float] = {}
    for step in steps:
        if isinstance(step, TNLinear | nn.Linear):
            place, stage = next(numbered)
            nodes = _through_layer(nodes, stage, place, fits[place], tolerance, precision, misses)
        elif (function := activation_of(step)) is not X:
            slacks = (precision * min(float(node.values(len(rows)).std()), 1) for node in nodes)
            nodes = [node.rounded(slack).through(function, len(rows)) for node, slack in zip(nodes, slacks)]
    rounding = min(torch.finfo(inputs.dtype).eps ** 0.7, 1e-5)  # the model's own, as a share of an output
    spreads = outputs.std(0) + rounding * np.abs(outputs).max(0) + 1e-300
    nodes = [node.rounded(precision * spread) for node, spread in zip(nodes, spreads)]

    for place, (node, truth, spread) in enumerate(zip(nodes, outputs.T, spreads)):
        error = np.mean(np.square((node.values(len(rows)) - truth) / spread))
        if not error <= _LEEWAY * tolerance:
            raise ValueError(
                f"no short formula fits output {place}: put together, those of its edges have an R² of "
                f"{1 - error:.4g}. Train with a penalty that prunes edges, or change the tolerance."
            )
    forms = [node.to_sympy() for node in nodes]
    if left := [name for name in misses if any(form.has(sympy.Function(name, real=True)) for form in forms)]:
        listed = ", ".join(f"{name} (R² {1 - misses[name]:.4f} at best)" for name in left[:8])
        warnings.warn(
            f"no short formula fits {len(left)} of the edges, which stay undefined: {listed}", stacklevel=2
        )
    renamed = {symbol(old): symbol(new) for old, new in zip(names, unambiguous(names, forms))}
    return [form.xreplace(renamed) for form in forms]


def _read_rows(x: Any, names: Sequence[str] | None, inputs: int) -> tuple[Floats, list[str]]:
    """A sample of the rows that covers each input's range, and the inputs' names."""
    rows = np.asarray(from_torch(x), dtype=np.float64)
    if rows.ndim != 2 or rows.shape[1] != inputs or len(rows) < 2 or not np.isfinite(rows).all():
        raise InputError(
            f"x must be two or more rows of {inputs} finite numbers, and its shape is {rows.shape}"
        )
    labels = list(getattr(x, "columns", [])) if names is None else list(names)
    if names is None and not (labels and all(isinstance(label, str) for label in labels)):
        labels = [f"x{j}" for j in range(inputs)]
    if not len(set(map(str, labels))) == len(labels) == inputs:
        raise ValueError(f"names must be {inputs} different names, not {labels}")
    if len(rows) > _ROWS:
        rare = np.unique(np.concatenate([_spread_over(values) for values in rows.T]))
        rows = rows[np.r_[np.random.default_rng(0).choice(len(rows), _ROWS, replace=False), rare]]
    return np.array(rows), list(map(str, labels))


def _spread_over(values: Floats) -> Integers:
    """The places of the extremes, and of the first value in each bin between them, which a sample may miss."""
    bins = np.digitize(values, np.linspace(values.min(), values.max(), _BINS))
    return np.append(np.unique(bins, return_index=True)[1], [values.argmin(), values.argmax()])


def _allowed(effect: float, tolerance: float) -> float:
    """The share of its own variance that an edge's formula may get wrong."""
    return tolerance / max(effect, 1 / _LEEWAY)


def _search(stages: Sequence[Stage], tolerance: float) -> list[dict[tuple[int, int], EdgeFit]]:
    """For each layer, the fit of each edge that matters, in the units of its input."""
    effects = np.sort(np.concatenate([stage.effects.ravel() for stage in stages]))
    least = effects[effects.cumsum() > tolerance / 2].min(initial=np.inf)  # all below it do nothing together
    curves, weights, edges = [], [], []
    for place, stage in enumerate(stages):
        low, high = stage.inputs.min(0), stage.inputs.max(0)
        middles, radii = (high + low) / 2, (high - low) / 2
        values = edge_values(stage.layer, middles + radii * POINTS.numpy()[:, None])
        for out, j in np.argwhere((stage.effects >= least) & (radii > 0)).tolist():
            shares = (stage.inputs[:, j] - low[j]) / (2 * radii[j])
            nearest = np.rint(shares * (len(POINTS) - 1)).astype(np.intp)
            curves.append(values[out, j])
            weights.append(np.bincount(nearest, minlength=len(POINTS)))
            edges.append((place, out, j, middles[j], radii[j]))
    fits: list[dict[tuple[int, int], EdgeFit]] = [{} for _ in stages]
    if not edges:
        return fits
    allowed = [_allowed(stages[place].effects[out, j], tolerance) for place, out, j, *_ in edges]
    device = stages[0].layer.weight.device
    y, mass = (torch.tensor(np.array(it), dtype=torch.float64, device=device) for it in (curves, weights))
    for (place, out, j, middle, radius), fit in zip(edges, fit_edges(y.nan_to_num(0, 0, 0), mass, allowed)):
        parts = (Component(it.function, it.a / radius, it.b - it.a * middle / radius) for it in fit.parts)
        fits[place][out, j] = EdgeFit(tuple(parts), fit.unexplained)
    return fits


def _through_layer(
    nodes: Sequence[NodeSum],
    stage: Stage,
    place: int,
    fits: dict[tuple[int, int], EdgeFit],
    tolerance: float,
    precision: float,
    misses: dict[str, float],
) -> list[NodeSum]:
    """The layer's outputs. Each edge's coefficients are fitted to the rows, which judge it. `misses` gains the rest."""
    rows, layer = len(stage.inputs), stage.layer
    curves = edge_values(layer, np.column_stack([node.values(rows) for node in nodes]))
    biases = np.zeros(layer.out_features) if layer.bias is None else from_torch(layer.bias)
    outputs = []
    for out, bias in enumerate(biases.tolist()):
        edges = []
        for j, node in enumerate(nodes):
            if (out, j) not in fits or not node.terms:
                bias += float(stage.means[out, j])
                continue
            effect, curve = float(stage.effects[out, j]), curves[out, j]
            parts = [
                node.through_part(part, rows, precision / max(effect, 1) ** 0.5)
                for part in fits[out, j].parts
            ]
            edge, unexplained = _fitted(parts, curve)
            if not unexplained <= _allowed(effect, tolerance):
                misses[name := f"edge_{place}_{out}_{j}"] = unexplained
                argument = node.rounded(precision * float(node.values(rows).std()))
                edge = argument.wrapped(sympy.Function(name, real=True)(argument.to_sympy()), curve)
            edges.append(edge)
        outputs.append(NodeSum.of(edges, [1.0] * len(edges), bias))
    return outputs


def _fitted(parts: Sequence[NodeSum], curve: Floats) -> tuple[NodeSum, float]:
    """The least-squares fit of `parts` and a constant, and the share of the variance that it leaves."""
    columns = np.column_stack([part.values(len(curve)) for part in parts])
    if not (np.isfinite(columns).all() and np.isfinite(curve).all()):
        return NodeSum({}), 1.0
    means, spreads = columns.mean(0), columns.std(0) + 1e-300
    factors = np.linalg.lstsq((columns - means) / spreads, curve - curve.mean())[0] / spreads
    edge = NodeSum.of(parts, factors.tolist(), float(curve.mean() - means @ factors))
    return edge, float(np.var(edge.values(len(curve)) - curve) / (curve.var() or 1))
