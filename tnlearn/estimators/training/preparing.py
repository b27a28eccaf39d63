"""From the rows of a fit to what the network trains on: its features, its trend, and tables of both parts."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnlearn.estimators.data.encoding import Encoding, fit_encoding, looked_up
from tnlearn.estimators.data.features import Features
from tnlearn.estimators.data.losses import ROBUST, Loss
from tnlearn.estimators.data.robust import given_scaling, quantiles, robust_moments, robust_scaling
from tnlearn.estimators.data.scaling import Scaling, chunks, moments
from tnlearn.estimators.data.split import Part
from tnlearn.estimators.data.targets import summary
from tnlearn.estimators.model.architecture import Architecture
from tnlearn.estimators.model.trend import Trend
from tnlearn.inputs.columns import Columns
from tnlearn.neuron import compile
from tnlearn.runtime.router import backend

_SAMPLE = 4096  # rows on which the scaling is chosen and the trend is fitted
_WIDE = 512  # inputs; with more, a trend is fitted on a quarter of those rows, since its cost is cubic
_ANY_CURVE = "x**2 + x**3"  # a network learns what these terms explain with no help
_ROWS_PER_TERM = 16  # enough to compare fits by
_GAIN, _EXACT = 0.05, 0.02  # shares of the targets' variance


class Encoded(NamedTuple):
    """The `rows` of X, encoded. For training rows, `means` replace the encoding's own, which know their targets."""

    encoding: Encoding
    X: np.ndarray
    rows: np.ndarray
    means: np.ndarray | None = None

    def take(self, chunk: slice) -> Tensor:
        x = self.encoding(torch.from_numpy(self.X[self.rows[chunk]]))
        if self.means is not None and self.encoding.means:
            x[:, [place for place, *_ in self.encoding.means]] = torch.from_numpy(self.means[chunk])
        return x

    def scaled(self, scaling: Scaling) -> Tensor:
        """(rows, inputs) in float32. A level's inputs are scaled once, and not again for each of its rows."""
        numbers = replace(self.encoding, lookups=[])
        start = len(numbers.sources)
        of_numbers, lookups = scaling.part(0, start), []
        for column, table in self.encoding.lookups:
            lookups.append((column, scaling.part(start, table.shape[1])(table).float()))
            start += table.shape[1]
        inputs = torch.from_numpy(np.empty((len(self.rows), start), dtype=np.float32))
        for chunk in chunks(len(self.rows), self.X.shape[1]):
            x = torch.from_numpy(self.X[self.rows[chunk]])
            levels = (looked_up(table, x[:, column]) for column, table in lookups)
            torch.cat([of_numbers(numbers(x)).float(), *levels], 1, out=inputs[chunk])
        for (place, *_), means in zip(self.encoding.means, () if self.means is None else self.means.T):
            inputs[:, place] = scaling.part(place, 1)(torch.from_numpy(means)[:, None])[:, 0]
        return inputs


class Prepared(NamedTuple):
    """What a fit learns before the network trains, and the network's inputs for the training rows."""

    features: Features
    trend: Trend | None
    x: Tensor


def _tamed(y: Tensor) -> np.ndarray:
    """Targets whose outliers would not swamp a level's mean."""
    columns = summary(y)
    median, spread = robust_moments(columns[:_SAMPLE].numpy())
    reach = torch.where(spread > 0, 10 * spread, torch.inf)
    return columns.clamp(median - reach, median + reach).numpy()


def encode(columns: Columns, X: np.ndarray, train: Part, y: Tensor) -> Encoded:
    """The training rows in a new encoding, for their encoded targets `y`."""
    encoding, means = fit_encoding(columns, X, train.rows, _tamed(y))
    return Encoded(encoding, X, train.rows, means)


@backend("torch")  # on the host, whichever route is forced for training
def prepare(
    columns: Columns, rows: Encoded, y: Tensor, weights: Tensor, architecture: Architecture, loss: Loss | None
) -> Prepared:
    """Standardise `rows`. A regressor gives its `loss`, and gets a trend if that has no link."""
    sample = rows.take(slice(_SAMPLE))
    trend = None
    if architecture.stabilize:
        guide = summary(y[:_SAMPLE])
        scaling = robust_scaling(sample.numpy(), guide.numpy())
        few = trend_rows(sample.shape[1])
        scaling, expression = _for_neuron(architecture, scaling, sample[:few], guide[:few], weights[:few])
    else:
        every = rows.take(slice(None)).numpy()
        scaling = Scaling(*moments(every, np.arange(len(every)), weights.numpy()))
    x = rows.scaled(scaling)
    # A column that never varies must not matter later. One that varies outside the sample keeps its own unit.
    scaling = replace(scaling, std=torch.where((scaling.std == 0) & ~_varies(x), torch.inf, scaling.std))
    x[:, scaling.std.isinf().nonzero()[:, 0]] = 0
    if architecture.lifted and scaling.compress:
        scaling = replace(scaling, lift=1 - x.amin(0).double())
        x = rows.scaled(scaling)
    if architecture.stabilize and loss and loss.link == "identity":
        inputs = scaling(sample[:few])
        trend = Trend.unfitted(inputs, scaling, expression)
        trend.fit(inputs, y[:few].double(), weights[:few], robust=loss.name in ROBUST)
        if loss.quantiles:  # a network would take thousands of steps to get from the median to a far tail
            trend.get_buffer("bias").add_(quantiles(y[:few] - trend(inputs), weights[:few], loss.quantiles))
    return Prepared(Features(columns, rows.encoding, scaling), trend, x)


def trend_rows(inputs: int) -> int:
    """The most rows that a trend is fitted on. They are the first."""
    return _SAMPLE if inputs <= _WIDE else _SAMPLE // 4


def _varies(x: Tensor) -> Tensor:
    return x.amax(0) - x.amin(0) > 1e-12


def _for_neuron(
    architecture: Architecture, scaled: Scaling, sample: Tensor, targets: Tensor, weights: Tensor
) -> tuple[Scaling, str | None]:
    """The scaling under which a lone neuron's terms explain the targets, and the neuron if they do so well.

    A searcher finds a formula of the features as they are given, and sin(x) means nothing once x is scaled.
    """
    expression = architecture.expressions[0]
    if architecture.portfolio or expression == "x":
        return scaled, None

    rows = max(_SAMPLE // 4, _ROWS_PER_TERM * sample.shape[1] * (compile(expression).blocks + 1))
    sample, targets, weights = sample[:rows], targets[:rows], weights[:rows]

    def error(scaling: Scaling, expression: str) -> float:
        x = scaling(sample)
        if not x.float().isfinite().all():
            return torch.inf
        return Trend.unfitted(x, scaling, expression).error(x, targets, weights)

    given = given_scaling(sample.numpy())
    on_scaled, on_given = error(scaled, expression), error(given, expression)
    enough = max(error(scaled, _ANY_CURVE) - _GAIN, _EXACT)
    if on_given < min(enough, on_scaled - _GAIN):
        return given, expression
    return scaled, expression if on_scaled < enough else None


def prepare_again(
    features: Features, trend: Trend | None, X: np.ndarray, train: Part, y: Tensor, trained: np.ndarray
) -> Prepared:
    """Keep the features and the trend of the fit that this one goes on from. `trained` marks that fit's rows."""
    encoding, scaling = features.encoding, features.scaling
    rows = Encoded(encoding, X, train.rows)
    if encoding.means:
        places = [place for place, *_ in encoding.means]
        means = np.concatenate([rows.take(chunk)[:, places] for chunk in chunks(len(y), X.shape[1])])
        known = trained[train.rows]
        means[known] = encoding.held_out_means(X, train.rows[known], _tamed(y)[known])
        rows = rows._replace(means=means)
    sample = rows.take(slice(_SAMPLE))
    # A column that was constant and now varies starts to count, from its old value.
    spread = (sample - scaling.mean).abs().amax(0)
    woken = scaling.std.isinf() & (sample.amax(0) > sample.amin(0))
    scaling = replace(scaling, std=torch.where(woken, spread, scaling.std))
    return Prepared(replace(features, scaling=scaling), trend, rows.scaled(scaling))
