"""The regressor and the classifier, which differ only in their targets and predictions."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, column_or_1d

from tnlearn.estimators.base import BaseMLP
from tnlearn.estimators.data.split import Part
from tnlearn.estimators.data.targets import LOSSES, Labels, Loss, Values
from tnlearn.estimators.model.fitted import FittedModel
from tnlearn.inputs.parameters import choice


def _loss_name(given: str | None, default: str) -> str:
    return default if given is None else choice("loss_function", given, LOSSES)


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

    def _checked_y(self, y: np.ndarray) -> np.ndarray:
        return check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")

    def _task(self, y: np.ndarray, train: Part, start: FittedModel | None) -> tuple[Values | Labels, Loss]:
        name = _loss_name(self.loss_function, "mse")
        loss = Loss(name, {"bce": "sigmoid", "crossentropy": "softmax"}.get(name, "identity"))
        standardize = self.standardize and loss.link == "identity"
        return start.targets if start else Values.of(y, *train, standardize), loss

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
        name = _loss_name(self.loss_function, "crossentropy")
        if labels.multilabel or labels.n_out == 1 or name == "bce":
            return labels, Loss("bce" if name == "crossentropy" else name, "sigmoid")
        return labels, Loss(name, "softmax")

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`, as (rows, classes)."""
        outputs = self._outputs(X)
        assert isinstance(self._model.targets, Labels)
        return self._model.targets.probabilities(outputs, self._model.loss)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
