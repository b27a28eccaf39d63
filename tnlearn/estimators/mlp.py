"""The regressor and the classifier, which differ only in their targets and predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, column_or_1d
from sklearn.utils.class_weight import compute_sample_weight

from tnlearn.estimators.base import BaseMLP, FilePath
from tnlearn.estimators.data.losses import LOSSES, Loss
from tnlearn.estimators.data.split import Part
from tnlearn.estimators.data.targets import Labels, Values
from tnlearn.estimators.model.fitted import FittedModel
from tnlearn.inputs.cells import plain
from tnlearn.inputs.columns import Column
from tnlearn.inputs.parameters import choice, number

_LINKS = {"bce": "sigmoid", "crossentropy": "softmax", "poisson": "exp"}
_CLASS_LOSSES = ("crossentropy", "bce", "mse", "l1")


def _quantiles(quantile: Any) -> tuple[float, ...]:
    given = list(quantile) if np.ndim(quantile) else [0.5 if quantile is None else quantile]
    quantiles = tuple(number("quantile", each, positive=True, below=1) for each in given)
    if not quantiles or len(set(quantiles)) < len(quantiles):
        raise ValueError(f"quantile must be a number or a list of different numbers, not {quantile!r}")
    return quantiles


def _class_factors(class_weight: Any, y: np.ndarray, own: int) -> np.ndarray:
    """The factor on each row's weight. "balanced" counts the first `own` rows.

    A dict's keys are matched to the labels as cells are to levels, so 1 and "1" both name the label "1".
    """
    if y.ndim == 1:
        classes, y = np.unique(y, return_inverse=True)
        if isinstance(class_weight, Mapping):
            labels = Column("y", "category", tuple(map(plain, classes)))
            places = {key: labels.place(plain(key)) for key in class_weight}
            given = {int(place): class_weight[key] for key, place in places.items() if not np.isnan(place)}
            # A rare class may be absent from one fold of a cross-validation, but then the others are all named.
            if len(given) < min(len(class_weight), len(classes)):
                raise ValueError(
                    f"class_weight names {list(class_weight)[:10]}, but the labels are {classes.tolist()[:10]}"
                )
            return np.array([given.get(place, 1) for place in range(len(classes))], dtype=float)[y]
    return compute_sample_weight(
        class_weight, y, indices=np.arange(own) if class_weight == "balanced" else None
    )


def _with_parameters(cls: Any) -> Any:
    cls.__doc__ = f"{cls.__doc__}{BaseMLP.__doc__}"
    return cls


@_with_parameters
class MLPRegressor(RegressorMixin, BaseMLP):
    """A multilayer perceptron of task-based neurons, for one real target or several.

    >>> X = np.random.default_rng(0).normal(size=(400, 3))
    >>> y = (X**2).sum(1)
    >>> MLPRegressor("x + x**2", max_iter=50).fit(X, y).score(X, y) > 0.9
    True
    """

    _targets = Values
    quantile: Any
    score = BaseMLP.score

    def __init__(
        self,
        neurons: Any = "x",
        layers_list: Sequence[int] | None = None,
        activation_funcs: str | Sequence[str] | None = None,
        loss_function: str | None = None,
        optimizer_name: str = "adam",
        random_state: int | np.random.RandomState | None = 1,
        max_iter: int = 300,
        batch_size: int = 128,
        valid_size: float = 0.2,
        lr: float = 0.01,
        visual: bool = False,
        save: bool | FilePath = False,
        visual_interval: int = 100,
        gpu: int | Sequence[int | str | torch.device] | None = None,
        interval: int | None = None,
        scheduler: str | dict[str, float] | None = None,
        l1_reg: bool | float | None = None,
        l2_reg: bool | float | None = None,
        *,
        standardize: bool = True,
        stabilize: bool = True,
        warm_start: bool = False,
        n_iter_no_change: int | None = None,
        tol: float = 1e-4,
        mixed_precision: bool = False,
        quantile: float | Sequence[float] | None = None,
    ) -> None:
        self._keep(locals())

    def _checked_y(self, y: np.ndarray) -> np.ndarray:
        return check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")

    def _task(self, y: np.ndarray, train: Part, start: FittedModel | None) -> tuple[Values | Labels, Loss]:
        default = "mse" if self.quantile is None else "quantile"
        name = default if self.loss_function is None else choice("loss_function", self.loss_function, LOSSES)
        loss = Loss(
            name, _LINKS.get(name, "identity"), _quantiles(self.quantile) if name == "quantile" else ()
        )
        if start:
            return start.targets, loss
        values = Values.of(y, *train, self.standardize, loss)
        return replace(values, flat=False) if loss.quantiles and np.ndim(self.quantile) else values, loss

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


@_with_parameters
class MLPClassifier(ClassifierMixin, BaseMLP):
    """A multilayer perceptron of task-based neurons, for labels of any type, or a 0/1 matrix of several.

    >>> X = np.random.default_rng(0).normal(size=(400, 2))
    >>> y = np.where((X**2).sum(1) < 1, "inside", "outside")
    >>> MLPClassifier("x + x**2", max_iter=50).fit(X, y).predict([[0, 0], [2, 2]]).tolist()
    ['inside', 'outside']
    """

    _targets = Labels
    class_weight: Any
    score = BaseMLP.score

    def __init__(
        self,
        neurons: Any = "x",
        layers_list: Sequence[int] | None = None,
        activation_funcs: str | Sequence[str] | None = None,
        loss_function: str | None = None,
        optimizer_name: str = "adam",
        random_state: int | np.random.RandomState | None = 1,
        max_iter: int = 300,
        batch_size: int = 128,
        valid_size: float = 0.2,
        lr: float = 0.01,
        visual: bool = False,
        save: bool | FilePath = False,
        visual_interval: int = 100,
        gpu: int | Sequence[int | str | torch.device] | None = None,
        interval: int | None = None,
        scheduler: str | dict[str, float] | None = None,
        l1_reg: bool | float | None = None,
        l2_reg: bool | float | None = None,
        *,
        standardize: bool = True,
        stabilize: bool = True,
        warm_start: bool = False,
        n_iter_no_change: int | None = None,
        tol: float = 1e-4,
        mixed_precision: bool = False,
        class_weight: str | Mapping[Any, float] | None = None,
    ) -> None:
        self._keep(locals())

    def _row_weights(self, y: np.ndarray, weights: np.ndarray, own: int) -> np.ndarray:
        if y.ndim == 1 and own < len(y) and (new := set(y[own:].tolist()) - set(y[:own].tolist())):
            raise ValueError(f"y_val has labels that y lacks: {sorted(new)[:10]}")
        if self.class_weight is None:
            return weights
        factors = _class_factors(self.class_weight, y, own)
        weights = weights * factors
        if not (np.isfinite(factors).all() and factors.min() >= 0 and weights[:own].any()):
            raise ValueError("class_weight must be finite, not negative, and not 0 for every row")
        return weights

    def _checked_y(self, y: np.ndarray) -> np.ndarray:
        if y.dtype == object and not all(isinstance(label, str) for label in y.flat):
            kinds = ", ".join(sorted({type(label).__name__ for label in y.flat}))
            raise ValueError(
                f"Unknown label type: y holds objects of {kinds}; make them all strings, or use y.astype(int)"
            )
        y = check_array(y, ensure_2d=False, dtype=None, input_name="y")
        return column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y

    def _task(self, y: np.ndarray, train: Part, start: FittedModel | None) -> tuple[Values | Labels, Loss]:
        labels: Any = start.targets if start else Labels.of(y)
        name = "crossentropy" if self.loss_function is None else self.loss_function
        name = choice("loss_function", name, _CLASS_LOSSES)
        if labels.multilabel or labels.n_out == 1 or name == "bce":
            return labels, Loss("bce" if name == "crossentropy" else name, "sigmoid")
        return labels, Loss(name, "softmax")

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_` for each row of X, as (rows, classes)."""
        labels = self._fitted().targets
        assert isinstance(labels, Labels)
        return self._predict(X, labels.probabilities)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
