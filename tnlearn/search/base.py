"""What every searcher is to its user: a scikit-learn regressor whose model is a neuron."""

from __future__ import annotations

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import sympy
import torch
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from tnlearn.compiler.backends.bytecode import Floats
from tnlearn.compiler.symbolic import latex_text
from tnlearn.inputs.arrays import from_torch, read_weights
from tnlearn.inputs.frames import frame_or_array
from tnlearn.inputs.parameters import read_generator
from tnlearn.inputs.progress import ProgressBar
from tnlearn.search.engine.data import Data, choose_device, slices, transposed
from tnlearn.search.features import FormulaFeatures, read_numbers
from tnlearn.search.formula import BaseFormula, best_of_each_size
from tnlearn.search.pickles import Stored
from tnlearn.search.symbols import symbol, unambiguous
from tnlearn.search.targets import accuracy, read_targets

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Limits = dict[str, Callable[[str, Any], Any]]
"""For each parameter, the function that checks and reads it."""


class History(list[dict[str, Any]]):
    """A record for each step of a search, shown as a progress bar while it grows."""

    def __init__(self, unit: str, steps: int, verbose: int | None) -> None:
        self.unit = unit
        hidden = None if verbose is None else not verbose  # None is shown in a terminal
        self.bar = ProgressBar(total=steps, unit=unit, disable=hidden)

    def add(self, r2: float, **figures: Any) -> None:
        self.append({self.unit: len(self) + 1, "r2": float(r2), **figures})
        self.bar.set_postfix_str(f"R²={r2:.6f}", refresh=False)
        self.bar.update()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()


class Found(NamedTuple):
    """The outcome of a search. `attributes` are those that only this searcher has.

    `ranked` has formulas of the searcher's kind, the best first. `error` cut the search short. It is raised once the
    searcher holds what had been found by then.
    """

    ranked: Sequence[Any]
    history: History
    attributes: dict[str, Any]
    error: BaseException | None = None

    @property
    def best(self) -> Any:
        return self.ranked[0]

    @property
    def front(self) -> dict[int, Any]:
        """The best formula at each size, from the shortest."""
        return dict(sorted((len(formula.terms), formula) for formula in best_of_each_size(self.ranked)))

    @property
    def proposed(self) -> list[Any]:
        """The best formula, and then the others of the front."""
        return [self.best, *self.front.values()]


class Searcher(Stored, RegressorMixin, BaseEstimator, ABC):
    """The interface of all searchers.

    Attributes:
        formula_: the model that was found. `str` gives `neuron`, and `.terms` its terms.
        front_: the best formula at each size, as {number of terms: formula}.
        history_: a dict for each step of the search; "r2" is the score that it had reached.
        weights_: the vector for each name in `neuron`. With shared coefficients there is none.
        classes_: the labels, if y held any.
    """

    device: str | torch.device | None
    random_state: Any
    task: str
    _limits: ClassVar[Limits]

    @abstractmethod
    def _search(self, data: Data, rng: np.random.Generator) -> Found: ...

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Search for the neuron that explains y from X.

        Args:
            X: (rows, features). A frame may have text, categories, dates and gaps.
            y: (rows,), numbers or class labels.
            sample_weight: (rows,), each row's weight in the squared error.
        """
        checked, (y, classes) = self._checked(), read_targets(y, self.task)
        features, values = FormulaFeatures.of(X)
        # This refuses bad column names before the search.
        validate_data(checked, from_torch(X), skip_check_array=True)
        data = self._data(values, y, sample_weight, 0 if classes is None else len(classes))
        with torch.inference_mode():
            found = checked._search(data, read_generator(self.random_state))
        # Nothing is set until now, so a fit that fails leaves the earlier model whole.
        validate_data(self, from_torch(X), skip_check_array=True)
        self.formula_: BaseFormula = found.best
        self.history_, self.weights_ = list(found.history), found.best.weights
        self.front_ = found.front
        self._features = features
        if classes is not None:
            self.classes_ = classes
        elif hasattr(self, "classes_"):  # of an earlier fit
            del self.classes_
        for name, value in found.attributes.items():
            setattr(self, name, value)
        if found.error:
            raise found.error
        return self

    def _propose(
        self, X: np.ndarray, y: np.ndarray, sample_weight: Any = None, classes: int = 0, most: int = 3
    ) -> list[str]:
        """The best few neurons for a network on these rows, as text, the likeliest first. The searcher is unchanged.

        Each has the term x and more, and learns its inner constants: "x + sin(a1*x + a2); a1=2.1, a2=0".

        Args:
            X: (rows, features), finite, as the network sees them.
            y: (rows,) or (rows, targets); or, with the number of `classes`, each row's class from 0.
        """
        y = np.asarray(y, dtype=np.float64).reshape(len(y), -1)
        if y.shape[1] > 1:  # what the targets have most in common
            y = np.linalg.svd(y - y.mean(0), full_matrices=False).U
        data = self._data(X, y[:, 0], sample_weight, classes)
        with torch.inference_mode():
            neurons = self._checked()._neurons(data, read_generator(self.random_state))
        return [neuron for neuron in dict.fromkeys(neurons) if neuron != "x"][:most]

    @abstractmethod
    def _neurons(self, data: Data, rng: np.random.Generator) -> list[str]:
        """What `_propose` chooses from."""

    def _checked(self) -> Self:
        """A copy whose parameters have been read."""
        checked = copy.copy(self)
        for name, read in self._limits.items():
            setattr(checked, name, read(name, getattr(self, name)))
        return checked

    def _data(self, X: np.ndarray, y: Floats, sample_weight: Any, classes: int) -> Data:
        check_consistent_length(X, y)
        weights = None if sample_weight is None else read_weights(sample_weight, len(X))
        data = Data.of(X, y, choose_device(self.device), weights, classes)
        if len(data) < 2:
            raise ValueError(f"a search needs two rows or more with a weight, but got {len(data)} sample")
        return data

    def predict(self, X: Any) -> np.ndarray:
        """(rows,): the formula on each row of X; or, if y held labels, the class whose score is highest."""
        check_is_fitted(self)
        table = frame_or_array(X)
        validate_data(self, from_torch(X), skip_check_array=True, reset=False)
        values = self._features.read(table) if self._features else read_numbers(from_torch(X))
        device, y = choose_device(self.device), np.empty(len(values))
        for rows in slices(len(values), (values.shape[1] + 1) * len(self.formula_.terms), device):
            scores = self.formula_(transposed(values[rows], device))
            y[rows] = (scores if scores.dim() == 1 else scores.argmax(0)).cpu().numpy()
        if not hasattr(self, "classes_"):
            return y
        return self.classes_[(y if len(self.classes_) > 2 else y > 0.5).astype(np.intp)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² of the predictions for X against y, or for class labels the accuracy. `sample_weight` weighs the rows."""
        predicted = self.predict(X)
        weights = read_weights(sample_weight, len(predicted))
        y = column_or_1d(from_torch(y))
        if hasattr(self, "classes_"):
            return accuracy(y, predicted, weights)
        return float(r2_score(read_targets(y, "regression")[0], predicted, sample_weight=weights))

    @property
    def neuron(self) -> str:
        """The formula, as an expression for `MLPRegressor`, `TNLinear` or `tnlearn.compile`."""
        check_is_fitted(self)
        return str(self.formula_)

    def get_neuron(self) -> str:
        """`neuron`, as a method."""
        return self.neuron

    def to_sympy(self) -> Any:
        """The formula as a SymPy expression, in real symbols that have the names of a frame's columns.

        Without names, a formula with shared coefficients is in x, and one with weights in x0, x1 and so on.
        """
        check_is_fitted(self)
        return self.formula_.to_sympy(self._names() and self.get_formula_features())

    def to_latex(self) -> str:
        """The formula in LaTeX, with the columns' names as text."""
        check_is_fitted(self)
        texts = {symbol(name): latex_text(name) for name in self._names()}
        return sympy.latex(self.formula_.to_sympy(self._names()), symbol_names=texts)

    def _names(self) -> list[str]:
        """Of the features, if X had any."""
        if self._features:
            return self._features.names
        return self.feature_names_in_.tolist() if hasattr(self, "feature_names_in_") else []

    def get_formula_features(self) -> list[str]:
        """The name of each feature in `to_sympy()`, in the order of the vectors in `weights_`."""
        check_is_fitted(self)
        if names := self._names():
            return unambiguous(names, [self.formula_.to_sympy(names)])
        return [f"x{j}" for j in range(self.n_features_in_)]

    def plot(self, path: Any = None) -> Figure:
        """The progress of the search and the best formula at each size. It is saved to `path`, if one is given."""
        from tnlearn.search.plot import draw

        check_is_fitted(self)
        figure = draw(self.history_, self.front_, self.formula_)
        if path is not None:
            figure.savefig(path)
        return figure

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))  # without scikit-learn's version, on which nothing here depends

    def __setstate__(self, state: dict[str, Any]) -> None:
        # What 1.0 and 1.1 did not store is at its default.
        defaults = {name: it.default for name, it in inspect.signature(type(self)).parameters.items()}
        added: dict[str, Any] = {
            name: defaults[name] for name in ("coefficients", "task") if name in defaults
        }
        if "formula_" in state:
            added |= {"weights_": {}, "_features": None}
        for name, value in (added | state).items():
            if name != "_sklearn_version":
                setattr(self, name, value)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # it is a short formula
        return tags
