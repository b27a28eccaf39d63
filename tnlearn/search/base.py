"""What every searcher is to its user: a scikit-learn regressor whose model is a neuron."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import sympy
import torch
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_X_y
from sklearn.utils.validation import check_is_fitted, validate_data
from tqdm.std import TqdmDefaultWriteLock, tqdm

from tnlearn.compiler.backends.bytecode import Floats
from tnlearn.inputs.arrays import from_torch
from tnlearn.inputs.parameters import read_generator
from tnlearn.search.engine.data import Data, choose_device, slices, transposed
from tnlearn.search.formula import BaseFormula
from tnlearn.search.pickles import Stored

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DTYPES = [np.float64, np.float32]  # float32 is widened a chunk at a time, not copied whole

Limits = dict[str, Callable[[str, Any], Any]]
"""For each parameter, the function that checks and reads it."""


class ProgressBar(tqdm):
    """tqdm's own lock is one for processes, and making it would fix the start method of `multiprocessing`."""

    monitor_interval = 0  # and no thread is left behind


ProgressBar.set_lock(TqdmDefaultWriteLock.th_lock)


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

    `error` cut the search short. It is raised once the searcher holds what had been found by then.
    """

    front: Sequence[BaseFormula]
    best: BaseFormula
    history: History
    attributes: dict[str, Any]
    error: BaseException | None = None


class Searcher(Stored, RegressorMixin, BaseEstimator, ABC):
    """The interface of all searchers.

    Attributes:
        formula_: the model that was found. `str` gives `neuron`, and `.terms` its terms.
        front_: the best formula at each size, as {number of terms: formula}.
        history_: a dict for each step of the search; "r2" is the score that it had reached.
    """

    device: str | torch.device | None
    random_state: Any
    _limits: ClassVar[Limits]

    @abstractmethod
    def _search(self, data: Data, rng: np.random.Generator) -> Found: ...

    def fit(self, X: Any, y: Any) -> Self:
        """Search for the neuron that explains y, of (rows,), from X, of (rows, features)."""
        checked = copy.copy(self)
        for name, read in self._limits.items():
            setattr(checked, name, read(name, getattr(self, name)))
        device, X = choose_device(self.device), from_torch(X)
        values, y = check_X_y(
            X, from_torch(y), dtype=_DTYPES, y_numeric=True, ensure_min_samples=2, estimator=self
        )
        validate_data(checked, X, skip_check_array=True)  # refuses bad column names before the search
        try:
            y = np.asarray(y, dtype=np.float64)
        except ValueError:
            raise ValueError("y must hold numbers; encode class labels as numbers first") from None
        if not np.isfinite(y).all():  # None and "nan" have only now become numbers
            raise ValueError("Input y contains NaN or infinity.")
        with torch.inference_mode():
            found = checked._search(Data.of(values, y, device), read_generator(self.random_state))
        # Nothing is set until now, so a fit that fails leaves the earlier model whole.
        validate_data(self, X, skip_check_array=True)
        self.formula_, self.history_ = found.best, list(found.history)
        self.front_ = {len(formula.terms): formula for formula in found.front}
        for name, value in found.attributes.items():
            setattr(self, name, value)
        if found.error:
            raise found.error
        return self

    def predict(self, X: Any) -> Floats:
        """The formula on each row of X, with each term summed over the features and the constant added once."""
        check_is_fitted(self)
        X = validate_data(self, from_torch(X), dtype=_DTYPES, reset=False)
        device, y = choose_device(self.device), np.empty(len(X))
        for rows in slices(len(X), X.shape[1] + len(self.formula_.terms), device):
            y[rows] = self.formula_(transposed(X[rows], device)).cpu().numpy()
        return y

    @property
    def neuron(self) -> str:
        """The formula, as an expression for `MLPRegressor`, `TNLinear` or `tnlearn.compile`."""
        check_is_fitted(self)
        return str(self.formula_)

    def get_neuron(self) -> str:
        """`neuron`, as a method."""
        return self.neuron

    def to_sympy(self) -> Any:
        """The formula as a SymPy expression in the real symbol x."""
        check_is_fitted(self)
        return self.formula_.to_sympy()

    def to_latex(self) -> str:
        """The formula in LaTeX."""
        return sympy.latex(self.to_sympy())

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
        for name, value in state.items():
            if name != "_sklearn_version":
                setattr(self, name, value)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # all features share one formula
        return tags
