"""What the regressor and the classifier share: parameters, `fit`, and model files."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Tags, check_array, check_consistent_length
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from tnlearn.estimators import pickles, race
from tnlearn.estimators.data.losses import Loss
from tnlearn.estimators.data.split import Examples, Part
from tnlearn.estimators.data.targets import Labels, Values
from tnlearn.estimators.formats import VERSION, check_version
from tnlearn.estimators.model import file as model_file
from tnlearn.estimators.model.effects import Effect, importances
from tnlearn.estimators.model.fitted import FittedModel
from tnlearn.estimators.model.imported import imported_model
from tnlearn.estimators.model.inference import own_modes
from tnlearn.estimators.options import architecture_params
from tnlearn.estimators.training.devices import read_devices
from tnlearn.estimators.training.fitting import Fit, Memory
from tnlearn.inputs.arrays import from_torch, read_weights
from tnlearn.inputs.columns import Columns
from tnlearn.inputs.frames import frame_or_array
from tnlearn.inputs.parameters import flag
from tnlearn.modules.importer.mlp import is_mlp_state

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FilePath = str | os.PathLike[str]
_FITTED = (
    "n_features_in_",
    "n_outputs_",
    "feature_names_in_",
    "classes_",
    "network_",
    "scaling_",
    "neurons_",
    "loss_curve_",
    "validation_loss_curve_",
    "n_iter_",
    "best_iter_",
    "best_validation_score_",
)


class _FlagAndMethod:
    """`save` is set as a parameter and called as a method. `get_params` reads the parameter."""

    def __init__(self, method: Callable[..., None]) -> None:
        self.method = method

    def __get__(self, instance: Any, owner: type) -> Callable[..., None]:
        return self.method.__get__(instance, owner)

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)["save"] = value


class BaseMLP(BaseEstimator):
    """
    Args:
        neurons: an expression, a compiled neuron or a fitted searcher, for every hidden layer. A list of
            those is a portfolio: one network for each, with it in the first layer, blended by validation.
            A searcher that is not fitted searches inside `fit`, and its best few neurons race plain x.
            "auto" blends ten networks that learn each feature's curve; it chooses the parameters that
            are at their defaults.
        layers_list: the hidden widths; None is [50, 30, 10].
        activation_funcs: "relu" (None), "leakyrelu", "sigmoid", "tanh" or "softmax", or one for each layer.
        loss_function: "mse", "l1", "crossentropy" or "bce", and for a regressor "huber", "poisson" or
            "quantile". None suits the task.
        optimizer_name: "adam", "adamw", "rmsprop" or "sgd".
        random_state: the seed of the weights, the validation rows and the batches.
        max_iter: epochs; for "auto" and a race, the most.
        batch_size: rows in a step, over all devices together.
        valid_size: the share of rows held out to choose the best weights; 0 trains on all.
        lr: the learning rate.
        visual: draw the training curves while fitting, every `visual_interval` epochs.
        save: write that figure, to "training_curves.png" or to the file or folder given.
        gpu: None is the CPU, n is n GPUs, and a list names devices.
        interval: print the losses every so many epochs.
        scheduler: None, "cosine", or StepLR's {"step_size": 30, "gamma": 0.2}.
        l1_reg, l2_reg: the factor on the sum of the absolute or squared weights; True is 1e-5 and 1e-4.
        standardize: bring features and regression targets to a common size.
        stabilize: use the measures that keep polynomial neurons finite. False gives the plain network.
        warm_start: go on from the last fit.
        n_iter_no_change: stop after so many epochs in which the validation loss fell by less than `tol`.
        mixed_precision: multiply in bfloat16 while training.
        quantile: a regressor's, for that loss: a number between 0 and 1 (None is 0.5), or a list of them.
        class_weight: a classifier's: "balanced", or a dict from a label to a factor on its rows' weights.

    Attributes:
        network_: the `TNMLP`, on the CPU; for a portfolio or "auto", a module with `members` and `weights`.
        scaling_: the function from X, as a tensor or a frame, to the network's inputs.
        feature_importances_: a share for each column of X.
        neurons_: the expression, weight in the blend and validation score of each neuron.
        loss_curve_, validation_loss_curve_: the losses of each epoch.
        n_iter_, best_iter_: the epochs run, and the one whose weights were kept.
        best_validation_score_: R² or accuracy on the validation rows; None without any.
    """

    _targets: ClassVar[type]
    _memory: Memory | None
    neurons: Any
    loss_function: str | None
    gpu: Any
    standardize: bool
    warm_start: bool

    def _keep(self, arguments: dict[str, Any]) -> None:
        self.__dict__.update({name: arguments[name] for name in self._get_param_names()})

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        # A fitted searcher in `neurons` is a finished result, whose parameters change nothing here.
        deep = deep and race.will_search(self.neurons)
        return {**super().get_params(deep=deep), "save": vars(self)["save"]}

    def __sklearn_clone__(self) -> Self:
        """A clone keeps a fitted searcher in `neurons` fitted."""
        if race.will_search(self.neurons):
            return super().__sklearn_clone__()
        shell = self._draft()
        shell.neurons = None
        twin = BaseEstimator.__sklearn_clone__(shell)
        twin.neurons = list(self.neurons) if isinstance(self.neurons, list) else self.neurons
        return twin

    def _draft(self) -> Self:
        """A shallow copy. `copy.copy` would go through the plain form."""
        draft = object.__new__(type(self))
        draft.__dict__.update(vars(self))
        return draft

    def __getstate__(self) -> dict[str, Any]:
        """The parameters, and a fitted model in the plain form of a model file."""
        state = {name: value for name, value in vars(self).items() if name not in _FITTED}
        if "_model" in state:
            state.update(_model=self._plain(), _memory=self._memory and tuple(self._memory))
        return {**state, "version": VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state) if "version" in state else pickles.estimator_state(state)
        check_version("this pickle", state.pop("version", 1))
        # A parameter that is newer than the pickle has its default.
        defaults = inspect.signature(type(self)).parameters.values()
        self.__dict__.update(
            {each.name: each.default for each in defaults if each.default is not each.empty} | state
        )
        if contents := state.get("_model"):
            memory = state["_memory"] and Memory(*state["_memory"])
            with own_modes():
                self._adopt(
                    model_file.from_plain(contents), contents["feature_names"], memory, state["_just_loaded"]
                )

    def _plain(self) -> dict[str, Any]:
        return model_file.plain(self._model, getattr(self, "feature_names_in_", None))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _row_weights(self, y: np.ndarray, weights: np.ndarray, own: int) -> np.ndarray:
        """The weights that training uses. The first `own` rows are those of X, and the rest those of X_val."""
        return weights

    def _task(self, y: np.ndarray, train: Part, start: FittedModel | None) -> tuple[Values | Labels, Loss]:
        raise NotImplementedError

    def _checked_y(self, y: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train the network, and return the estimator.

        A fit that fails leaves the estimator as it was. Ctrl-C ends training, and keeps the best weights so far.

        Args:
            X: (rows, features): a frame, an array, a tensor or a list of rows. It may have text, dates and gaps.
            y: (rows,), or (rows, targets) for several targets or labels.
            sample_weight: (rows,), each row's weight in the loss.
            X_val, y_val, sample_weight_val: validation rows of your own, in place of a `valid_size` share of X.
        """
        goes_on = flag("warm_start", self.warm_start) or getattr(self, "_just_loaded", False)
        start: FittedModel | None = getattr(self, "_model", None) if goes_on else None
        draft = self._draft()  # validate_data records the features on what it is given
        validate_data(draft, X, y, reset=not start, skip_check_array=True)
        columns, X = (start.features.columns, start.features.columns.read(X)) if start else Columns.of(X)
        (y, weights), own = self._labelled(X, y, sample_weight, ""), len(X)
        if X_val is not None and y_val is not None:
            X_val = draft._read(X_val, columns)
            y_val, weights_val = self._labelled(X_val, y_val, sample_weight_val, "_val")
            if y_val.shape[1:] != y.shape[1:] or (y_val.dtype.kind in "OU") != (y.dtype.kind in "OU"):
                raise ValueError(f"y_val is {y_val.dtype} of {y_val.shape}, unlike y, {y.dtype} of {y.shape}")
            X, y, weights = map(np.concatenate, [(X, X_val), (y, y_val), (weights, weights_val)])
        elif not (X_val is None and y_val is None and sample_weight_val is None):
            raise ValueError("X_val and y_val must be given together, and sample_weight_val only with them")
        stratify = is_classifier(self) and y.ndim == 1
        examples = Examples(X, y, self._row_weights(y, weights, own), len(X) - own, stratify)
        with own_modes(), torch.enable_grad():
            fit = Fit(self.get_params(deep=False), columns, examples, self._task, start)
            model, memory = fit.run(self._memory if start else None)
        self._adopt(model, getattr(draft, "feature_names_in_", None), memory, just_loaded=False)
        fit.progress.finish()
        return self

    def _labelled(
        self, X: np.ndarray, y: Any, sample_weight: Any, suffix: str
    ) -> tuple[np.ndarray, np.ndarray]:
        y = check_array(from_torch(y), ensure_2d=False, dtype=None, input_name="y" + suffix)
        if y.dtype.kind in "mM" and np.isnat(y).any():  # as a number it would be -9.2e18
            raise ValueError(f"Input y{suffix} contains NaT")
        check_consistent_length(X, y)
        return self._checked_y(y), read_weights(sample_weight, len(X), "sample_weight" + suffix)

    def _adopt(
        self, model: FittedModel, feature_names: Any, memory: Memory | None, just_loaded: bool
    ) -> None:
        self._model, self._memory, self._just_loaded = model, memory, just_loaded
        self.n_features_in_, self.n_outputs_ = len(model.features.columns.each), model.architecture.sizes[-1]
        self.__dict__.pop("feature_names_in_", None)
        if feature_names is not None:
            self.feature_names_in_ = np.asarray(feature_names, dtype=object)
        if isinstance(model.targets, Labels):
            self.classes_ = model.targets.classes
        self.network_, self.scaling_, self.neurons_ = model.module(), model.features, list(model.members)
        history = model.history
        self.loss_curve_, self.validation_loss_curve_ = list(history.train_loss), list(history.valid_loss)
        self.n_iter_, self.best_iter_ = len(history.train_loss), history.best_epoch
        self.best_validation_score_ = history.valid_score

    def _read(self, X: Any, columns: Columns) -> np.ndarray:
        # For a few rows, scikit-learn's checks take longer than the network. The usual inputs need none of them.
        table = frame_or_array(X)
        names = getattr(self, "feature_names_in_", None)
        if isinstance(table, np.ndarray):
            is_as_fitted = names is None and table.shape[1] == len(columns.each)
        else:
            is_as_fitted = names is not None and table.columns == names.tolist()
        if not is_as_fitted:
            validate_data(self, X, reset=False, skip_check_array=True)
        return columns.read(table)

    def _fitted(self) -> FittedModel:
        if not hasattr(self, "_model"):
            check_is_fitted(self, "_model")
        return self._model

    def _predict(self, X: Any, decode: Callable[[Tensor, Loss], np.ndarray]) -> np.ndarray:
        X = self._read(X, self._model.features.columns)
        return self._model.predict(X, read_devices(self.gpu)[0], decode)

    def predict(self, X: Any) -> np.ndarray:
        """A value or the most probable label for each row of X: (rows,) or (rows, targets), as y was."""
        return self._predict(X, self._fitted().targets.decode)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """How well the predictions for X match y, with rows weighted by `sample_weight`.

        It is a regressor's R², or for several quantiles their mean D², and a classifier's accuracy.
        """
        predicted, model = self.predict(X), self._model
        return model.targets.score(from_torch(y), predicted, from_torch(sample_weight), model.loss)

    def _effects(self) -> list[Effect]:
        if (effects := self._fitted().effects) is None:
            raise AttributeError("this model was saved before features' effects were recorded; fit it again")
        return effects

    @property
    def feature_importances_(self) -> np.ndarray:
        """For each column of X, its share of the variance that the columns cause in the predictions."""
        return importances(self._effects())

    def plot_features(self, features: int | str | Sequence[int | str] = 6) -> Figure:
        """A figure of the mean prediction against each of some columns of X.

        `features` is how many of the most important columns to draw, or a name, or a list of names or indices.
        """
        from tnlearn.estimators.plots import plot_effects

        return plot_effects(self._fitted(), self._effects(), features)

    def plot_neurons(self, ax: Axes | None = None) -> Axes:
        """Draw `neurons_`: a bar for each neuron's weight, marked with its validation score.

        It draws on the Matplotlib axes `ax`, or on new ones, and returns them.
        """
        from tnlearn.estimators.plots import plot_members

        check_is_fitted(self)
        return plot_members(self.neurons_, ax)

    @_FlagAndMethod
    def save(self, path: FilePath, filename: FilePath | None = None) -> None:
        """Write the fitted model to `path`, or to `filename` in the folder `path`. Folders are made."""
        check_is_fitted(self)
        model_file.write(_file(path, filename), self._plain())

    def load(
        self,
        path: FilePath,
        filename: FilePath | None = None,
        input_dim: int | None = None,
        output_dim: int | None = None,
    ) -> Self:
        """Read a file that `save` wrote. The next `fit` goes on from its weights.

        The parameters that describe the network are set from the file. A file of tnlearn 0.2 records neither
        `neurons` nor `activation_funcs`: set them as they were there.

        Args:
            path, filename: the file, or a folder and the name of the file in it.
            input_dim, output_dim: the features and outputs that you expect. If given, they are checked.
        """
        file = _file(path, filename)
        with own_modes():
            contents = model_file.read_contents(file)
            if is_old := is_mlp_state(contents):
                model, feature_names = imported_model(contents, self.get_params()), None
            else:
                model, feature_names = model_file.read(file, contents)
        if not isinstance(model.targets, self._targets):
            held = "classifier" if isinstance(model.targets, Labels) else "regressor"
            raise ValueError(f"{file} holds a {held}, which {type(self).__name__} cannot load")
        n_in, n_out = len(model.features.columns.each), model.architecture.sizes[-1]
        classes = len(model.targets.classes) if isinstance(model.targets, Labels) else n_out
        if input_dim not in (None, n_in) or output_dim not in (None, n_out, classes):
            raise ValueError(
                f"{file} has input_dim={n_in} and output_dim={n_out}, not {input_dim} and {output_dim}; "
                "both may be left out"
            )
        written = {"neurons": self.neurons} if is_old else {}  # the next such file needs its factors too
        self.set_params(**architecture_params(model.architecture) | written)
        # For two classes or several labels, "bce" is only what the default comes to.
        binary = isinstance(model.targets, Labels) and (n_out == 1 or model.targets.multilabel)
        loss = None if binary and model.loss.name == "bce" else model.loss.name
        self.set_params(standardize=model.standardized, loss_function=loss)
        if quantiles := model.loss.quantiles:
            self.set_params(quantile=list(quantiles) if len(quantiles) > 1 else quantiles[0])
        self._adopt(model, feature_names, None, just_loaded=True)
        return self


def _file(path: FilePath, filename: FilePath | None) -> Path:
    file = Path(path, filename or "").expanduser()
    if file.is_dir() or os.fspath(filename or path).endswith(("/", os.sep)):
        raise IsADirectoryError(f"{file} is a folder; give a filename too")
    return file
