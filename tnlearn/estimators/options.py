"""From an estimator's parameters, as people type them, to the checked settings of a fit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError

from tnlearn.estimators import auto, race
from tnlearn.estimators.model.architecture import Architecture
from tnlearn.estimators.training.optimizers import OPTIMIZERS, Optimizer
from tnlearn.inputs.parameters import choice, count, flag, number
from tnlearn.modules.mlp import ACTIVATIONS
from tnlearn.neuron import CompiledNeuron, compile

LAYERS = (50, 30, 10)
L1, L2 = 1e-5, 1e-4  # what True means
_BATCH_SIZE, _LR = 128, 0.01  # the defaults


@dataclass(frozen=True)
class Settings:
    """How to train.

    `rates` is None for a constant rate, "cosine", StepLR's (step_size, gamma), or "plateaus": a cut at the loss's
    first plateau, and an end at its second. Training also ends after `patience` epochs without a gain.
    """

    optimizer_name: str
    optimizer: Optimizer
    epochs: int
    batch_size: int
    lr: float
    rates: str | tuple[int, float] | None
    l1: float
    l2: float
    patience: int | None
    tol: float
    mixed_precision: bool

    def rate(self, epoch: int) -> float:
        """The learning rate of an epoch, counted from 0."""
        if isinstance(self.rates, tuple):
            return self.lr * self.rates[1] ** (epoch // self.rates[0])
        if self.rates == "cosine":
            return self.lr * (1 + math.cos(math.pi * epoch / self.epochs)) / 2
        return self.lr


def read_settings(params: Mapping[str, Any], rows: int, recipe: str) -> Settings:
    """The settings for so many `rows`. A `recipe` chooses those that are at their defaults."""
    patience = params["n_iter_no_change"]
    optimizer = choice("optimizer_name", params["optimizer_name"], OPTIMIZERS)
    settings = Settings(
        optimizer_name=optimizer,
        optimizer=OPTIMIZERS[optimizer],
        epochs=count("max_iter", params["max_iter"]),
        batch_size=count("batch_size", params["batch_size"]),
        lr=number("lr", params["lr"], positive=True),
        rates=_rates(params["scheduler"]),
        l1=_penalty("l1_reg", params["l1_reg"], L1),
        l2=_penalty("l2_reg", params["l2_reg"], L2),
        patience=None if patience is None else count("n_iter_no_change", patience),
        tol=number("tol", params["tol"]),
        mixed_precision=flag("mixed_precision", params["mixed_precision"]),
    )
    if recipe and patience is None and settings.rates is None:
        settings = replace(settings, rates="plateaus")
    if recipe == "auto" and settings.batch_size == _BATCH_SIZE:
        settings = replace(settings, batch_size=auto.batch_size(rows))
    if recipe == "auto" and optimizer == "adam":
        settings = replace(
            settings, optimizer=auto.optimizer(rows), lr=auto.RATE if settings.lr == _LR else settings.lr
        )
    return settings


def _penalty(name: str, value: Any, mild: float) -> float:
    if value is None or isinstance(value, bool | np.bool_):
        return mild if value else 0.0
    return number(name, value)


def _rates(scheduler: Any) -> str | tuple[int, float] | None:
    if scheduler is None:
        return None
    if isinstance(scheduler, str) and scheduler.strip().lower() == "cosine":
        return "cosine"
    if isinstance(scheduler, Mapping) and {"step_size"} <= set(scheduler) <= {"step_size", "gamma"}:
        gamma = number("the scheduler's gamma", scheduler.get("gamma", 0.1), positive=True)
        return count("the scheduler's step_size", scheduler["step_size"]), gamma
    raise ValueError(
        f"unknown scheduler {scheduler!r}; give None, 'cosine', or StepLR's {{'step_size': 30, 'gamma': 0.2}}"
    )


def read_recipe(neurons: Any) -> str:
    """The `recipe` of an `Architecture`."""
    if isinstance(neurons, str) and neurons.strip().lower() == "auto":
        return "auto"
    return "race" if race.will_search(neurons) else ""


def read_architecture(params: Mapping[str, Any], n_in: int, n_out: int) -> Architecture:
    """The networks that the parameters describe. A race has only plain x, until its search adds the others."""
    recipe = read_recipe(params["neurons"])
    layers, activation = (auto.LAYERS, auto.ACTIVATION) if recipe == "auto" else (LAYERS, "relu")
    layers = layers if params["layers_list"] is None else params["layers_list"]
    hidden = [count("each width in layers_list", width) for width in _listed(layers)]
    names = _listed(activation if params["activation_funcs"] is None else params["activation_funcs"])
    activations = [choice("activation_funcs", name, ACTIVATIONS) for name in names]
    if len(activations) not in (1, len(hidden)):
        raise ValueError(
            f"activation_funcs has {len(activations)} names, but there are {len(hidden)} hidden layers"
        )
    neurons = {"auto": auto.neurons(), "race": ["x"]}.get(recipe, params["neurons"])
    if not _listed(neurons):
        raise ValueError("neurons is an empty list; give at least one expression")
    return Architecture(
        expressions=tuple(_neuron(neuron).expression for neuron in _listed(neurons)),
        portfolio=_is_list(neurons),
        sizes=(n_in, *hidden, n_out),
        activations=tuple(activations * len(hidden) if len(activations) == 1 else activations),
        stabilize=flag("stabilize", params["stabilize"]),
        recipe=recipe,
    )


def architecture_params(architecture: Architecture) -> dict[str, Any]:
    """The parameters that `read_architecture` turns into `architecture`. A race's are those of a blend."""
    expressions, activations = architecture.expressions, architecture.activations
    neurons = list(expressions) if architecture.portfolio else expressions[0]
    return {
        "neurons": "auto" if architecture.recipe == "auto" else neurons,
        "layers_list": list(architecture.sizes[1:-1]),
        "activation_funcs": activations[0] if len(set(activations)) == 1 else list(activations) or None,
        "stabilize": architecture.stabilize,
    }


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range | np.ndarray)


def _listed(value: Any) -> list[Any]:
    return list(value) if _is_list(value) else [value]


def _neuron(neuron: Any) -> CompiledNeuron:
    if hasattr(neuron, "get_neuron"):
        try:
            neuron = neuron.get_neuron()
        except NotFittedError as error:
            raise NotFittedError(
                f"neurons has a {type(neuron).__name__} that is not fitted; fit it first. "
                "Only one of tnlearn's searchers, given alone, searches inside fit."
            ) from error
    if not isinstance(neuron, str | CompiledNeuron):
        raise ValueError(
            "neurons must be an expression, a compiled neuron, a searcher, a list of those, "
            f"or 'auto'; got {neuron!r}"
        )
    compiled = compile(neuron)
    if not compiled.blocks:
        raise ValueError(
            f"neurons has '{compiled.expression}', which has no weights to learn; add a term such as x"
        )
    return compiled
