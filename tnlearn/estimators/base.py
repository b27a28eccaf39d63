"""What the regressor and the classifier share: parameters, `fit`, and model files."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from tnlearn.estimators.data.split import Part
from tnlearn.estimators.data.targets import Labels, Loss, Values
from tnlearn.estimators.model import file as model_file
from tnlearn.estimators.model.fitted import FittedModel
from tnlearn.estimators.model.imported import imported_model
from tnlearn.estimators.model.portfolio import Blend
from tnlearn.estimators.options import architecture_params
from tnlearn.estimators.training.devices import read_devices
from tnlearn.estimators.training.fitting import Fit, Memory
from tnlearn.inputs.arrays import read_weights
from tnlearn.inputs.parameters import flag
from tnlearn.modules.importer.mlp import is_mlp_state

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FilePath = str | os.PathLike[str]
_FLOATS = (np.float64, np.float32)


def _own_modes() -> ExitStack:
    """Set aside the caller's `inference_mode`, `autocast` and default device. Each costs time, if it is set."""
    modes = ExitStack()
    if torch.is_inference_mode_enabled():
        modes.enter_context(torch.inference_mode(False))
    for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
        modes.enter_context(torch.autocast(kind, enabled=False))
    if torch.get_default_device().type != "cpu":
        modes.enter_context(torch.device("cpu"))
    return modes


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
            "auto" is a portfolio of eight.
        layers_list: the hidden widths; None is [50, 30, 10].
        activation_funcs: "relu" (None), "leakyrelu", "sigmoid", "tanh" or "softmax", or one for each layer.
        loss_function: "mse", "l1", "crossentropy" or "bce"; None suits the task.
        optimizer_name: "adam", "adamw", "rmsprop" or "sgd".
        random_state: the seed of the weights, the validation rows and the batches.
        max_iter: epochs.
        batch_size: rows in a step, over all devices together.
        valid_size: the share of rows held out to choose the best weights; 0 trains on all.
        lr: the learning rate.
        visual: draw the training curves while fitting, every `visual_interval` epochs.
        save: write that figure, to "training_curves.png" or to the file or folder given.
        gpu: None is the CPU, n is n GPUs, and a list names devices.
        interval: print the losses every so many epochs.
        scheduler: None, "cosine", or StepLR's {"step_size": 30, "gamma": 0.2}.
        l1_reg, l2_reg: the factor on the sum of the absolute or squared weights; True is 1e-5 and 1e-4.
        standardize: scale features and regression targets to mean 0 and deviation 1.
        stabilize: use the measures that keep polynomial neurons finite. False gives the plain network.
        warm_start: go on from the last fit.
        n_iter_no_change: stop after so many epochs in which the validation loss fell by less than `tol`.
        mixed_precision: multiply in bfloat16 while training.

    Attributes:
        network_: the `TNMLP`, on the CPU; for a portfolio, a module with `members` and `weights`.
        scaling_: the function from a tensor of features to the network's inputs.
        neurons_: the expression, weight in the blend and validation score of each neuron.
        loss_curve_, validation_loss_curve_: the losses of each epoch.
        n_iter_, best_iter_: the epochs run, and the one whose weights were kept.
        best_validation_score_: R² or accuracy on the validation rows; None without any.
    """

    _targets: ClassVar[type]
    _memory: Memory | None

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
    ) -> None:
        self.neurons = neurons
        self.layers_list = layers_list
        self.activation_funcs = activation_funcs
        self.loss_function = loss_function
        self.optimizer_name = optimizer_name
        self.random_state = random_state
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.valid_size = valid_size
        self.lr = lr
        self.visual = visual
        self.save = save
        self.visual_interval = visual_interval
        self.gpu = gpu
        self.interval = interval
        self.scheduler = scheduler
        self.l1_reg = l1_reg
        self.l2_reg = l2_reg
        self.standardize = standardize
        self.stabilize = stabilize
        self.warm_start = warm_start
        self.n_iter_no_change = n_iter_no_change
        self.tol = tol
        self.mixed_precision = mixed_precision

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        # Never deep: a searcher in `neurons` is a finished result, whose parameters change nothing here.
        return {**super().get_params(deep=False), "save": vars(self)["save"]}

    def __sklearn_clone__(self) -> Self:
        """A clone keeps a searcher in `neurons` fitted."""
        shell = copy.copy(self)
        shell.neurons = None
        twin = BaseEstimator.__sklearn_clone__(shell)
        twin.neurons = list(self.neurons) if isinstance(self.neurons, list) else self.neurons
        return twin

    def _task(self, y: np.ndarray, train: Part, start: FittedModel | None) -> tuple[Values | Labels, Loss]:
        raise NotImplementedError

    def _checked_y(self, y: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on X of (rows, features). A fit that fails leaves the estimator as it was.

        Ctrl-C ends training, and keeps the best weights so far.
        """
        goes_on = flag("warm_start", self.warm_start) or getattr(self, "_just_loaded", False)
        start: FittedModel | None = getattr(self, "_model", None) if goes_on else None
        draft = copy.copy(self)  # validate_data records the features on what it is given
        X, y = validate_data(draft, X, y, reset=not start, dtype=_FLOATS, multi_output=True)
        y, weights = self._checked_y(y), read_weights(sample_weight, len(X))
        with _own_modes(), torch.enable_grad():
            fit = Fit(
                self.get_params(), X, y, weights, self._task, is_classifier(self) and y.ndim == 1, start
            )
            model, memory = fit.run(self._memory if start else None)
        self._adopt(model, getattr(draft, "feature_names_in_", None), memory, just_loaded=False)
        fit.progress.finish()
        return self

    def _adopt(
        self, model: FittedModel, feature_names: Any, memory: Memory | None, just_loaded: bool
    ) -> None:
        self._model, self._memory, self._just_loaded = model, memory, just_loaded
        self.n_features_in_, self.n_outputs_ = model.architecture.sizes[0], model.architecture.sizes[-1]
        self.__dict__.pop("feature_names_in_", None)
        if feature_names is not None:
            self.feature_names_in_ = np.asarray(feature_names, dtype=object)
        if isinstance(model.targets, Labels):
            self.classes_ = model.targets.classes
        weights = [member.weight for member in model.members]
        self.network_ = Blend(model.networks, weights) if model.architecture.portfolio else model.networks[0]
        self.scaling_, self.neurons_ = model.scaling, list(model.members)
        history = model.history
        self.loss_curve_, self.validation_loss_curve_ = list(history.train_loss), list(history.valid_loss)
        self.n_iter_, self.best_iter_ = len(history.train_loss), history.best_epoch
        self.best_validation_score_ = history.valid_score

    def _outputs(self, X: Any) -> Tensor:
        # For a few rows, scikit-learn's checks take longer than the network. A clean array needs none of them.
        clean = type(X) is np.ndarray and X.dtype in _FLOATS and not hasattr(self, "feature_names_in_")
        width = getattr(self, "n_features_in_", None)
        if not (clean and X.shape[1:] == (width,) and X.size and np.isfinite(X).all()):
            check_is_fitted(self)
            X = validate_data(self, X, reset=False, dtype=_FLOATS)
        with _own_modes():
            return self._model.outputs(X, read_devices(self.gpu)[0])

    def predict(self, X: Any) -> np.ndarray:
        """A value or the most probable label for each row, in the form that y had."""
        outputs = self._outputs(X)
        return self._model.targets.decode(outputs, self._model.loss)

    def plot_neurons(self, ax: Axes | None = None) -> Axes:
        """Draw `neurons_`: a bar for each neuron's weight, marked with its validation score."""
        from tnlearn.estimators.plots import plot_members

        check_is_fitted(self)
        return plot_members(self.neurons_, ax)

    @_FlagAndMethod
    def save(self, path: FilePath, filename: FilePath | None = None) -> None:
        """Write the fitted model to `path`, or to `filename` in the folder `path`. Folders are made."""
        check_is_fitted(self)
        model_file.write(_file(path, filename), self._model, getattr(self, "feature_names_in_", None))

    def load(
        self,
        path: FilePath,
        filename: FilePath | None = None,
        input_dim: int | None = None,
        output_dim: int | None = None,
    ) -> Self:
        """Read a file that `save` wrote. The next `fit` goes on from its weights.

        The parameters that describe the network are set from the file. The sizes are optional, and checked.
        A file of tnlearn 0.2 records neither `neurons` nor `activation_funcs`: set them as they were there.
        """
        file = _file(path, filename)
        with _own_modes():
            contents = model_file.read_contents(file)
            if is_old := is_mlp_state(contents):
                model, feature_names = imported_model(contents, self.get_params()), None
            else:
                model, feature_names = model_file.read(file, contents)
        if not isinstance(model.targets, self._targets):
            held = "classifier" if isinstance(model.targets, Labels) else "regressor"
            raise ValueError(f"{file} holds a {held}, which {type(self).__name__} cannot load")
        n_in, *_, n_out = model.architecture.sizes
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
        self._adopt(model, feature_names, None, just_loaded=True)
        return self


def _file(path: FilePath, filename: FilePath | None) -> Path:
    file = Path(path, filename or "").expanduser()
    if file.is_dir() or os.fspath(filename or path).endswith(("/", os.sep)):
        raise IsADirectoryError(f"{file} is a folder; give a filename too")
    return file
