"""The search inside `fit`: an unfitted searcher names a few neurons, which then race plain x in real networks."""

from typing import Any

from sklearn.base import clone

from tnlearn.estimators.data.scaling import is_indicator
from tnlearn.neuron import compile
from tnlearn.runtime.native.epochs import Table

_ENTRANTS = 3
_ROWS = 4096  # enough to choose terms by, so the search costs no more on a longer table


def will_search(neurons: Any) -> bool:
    """Whether `neurons` is a searcher that is not fitted."""
    return hasattr(neurons, "_propose") and not hasattr(neurons, "formula_")


def entrants(searcher: Any, train: Table, classes: int, seed: int) -> tuple[str, ...]:
    """Plain x, and the searcher's best neurons for the training rows, as the network sees them.

    With the number of `classes`, the targets are class numbers. A searcher with no seed of its own takes `seed`.
    """
    x, y, weights = (tensor[:_ROWS] for tensor in train)
    x = x[:, ~is_indicator(x)]
    if not x.shape[1] or (y == y[0]).all():
        return ("x",)
    if searcher.random_state is None:
        searcher = clone(searcher).set_params(random_state=seed)
    found = searcher._propose(x.double().numpy(), y.numpy(), weights.numpy(), classes, _ENTRANTS)
    return tuple(dict.fromkeys(["x", *(compile(neuron).expression for neuron in found)]))
