"""The pickles of releases 1.0 and 1.1: where their classes are now, and their states in today's plain form.

Those releases pickled an estimator's attributes as they were. Later ones pickle a plain form, which names no
class of ours but the estimator's own.
"""

import sys
from importlib import import_module
from typing import Any

import numpy as np

from tnlearn.estimators import model
from tnlearn.estimators.data import targets
from tnlearn.estimators.data.features import Features
from tnlearn.estimators.data.losses import Loss
from tnlearn.estimators.data.scaling import plain_scaling
from tnlearn.estimators.model import file
from tnlearn.estimators.model.fitted import FittedModel, TrainingRecord
from tnlearn.inputs.cells import plain
from tnlearn.inputs.columns import Column
from tnlearn.inputs.frames import RawColumn

_MOVED = {
    "scaling": "data",
    "targets": "data",
    "architecture": "model",
    "portfolio": "model",
    "stabilizers": "model",
    "fitting": "training",
}


def register_old_names() -> None:
    for name, folder in _MOVED.items():
        sys.modules[f"tnlearn.estimators.{name}"] = import_module(f"tnlearn.estimators.{folder}.{name}")
    vars(model).update(Model=FittedModel, History=TrainingRecord)
    vars(targets).update(Loss=Loss)


def estimator_state(old: dict[str, Any]) -> dict[str, Any]:
    state = {name: value for name, value in old.items() if name not in ("_model", "_sklearn_version")}
    if "_model" in old:
        fields, names = dict(vars(old["_model"])), old.get("feature_names_in_")
        features = Features.of_numbers(fields.pop("scaling"), None if names is None else list(names))
        fields["history"] = TrainingRecord(**vars(fields["history"]))
        state["_model"] = file.plain(FittedModel(features=features, **fields), names)
        was_auto = isinstance(state["neurons"], str) and fields["architecture"].portfolio
        if was_auto and (state["warm_start"] or state["_just_loaded"]):
            # That was a blend of eight neurons, and a fit that goes on from it must still name those.
            state["neurons"] = list(fields["architecture"].expressions)
    return state


def preprocessor_state(old: dict[str, Any]) -> dict[str, Any]:
    """It held a fitted `ColumnTransformer`."""
    state = {name: value for name, value in old.items() if name not in ("transformer_", "_sklearn_version")}
    if transformer := old.get("transformer_"):
        names = list(getattr(transformer, "feature_names_in_", range(transformer.n_features_in_)))
        (_, numbers, _), (_, encoder, _) = transformer.transformers_[:2]
        places = transformer._transformer_to_input_indices
        columns: list[Any] = [(names[place], "number") for place in places["num"]]
        for place, levels in zip(places["cat"], getattr(encoder, "categories_", ())):
            columns.append((names[place], "category", tuple(map(plain, levels))))
        scaling = plain_scaling(numbers[0], numbers[1]) if places["num"] else []
        state.update(_columns=columns, _scaling=scaling, _names=names, n_features_in_=len(names))
    return {**state, "_dates_are_ticks": True, "version": 1}


def as_ticks(column: Column, raw: RawColumn) -> RawColumn:
    """Those releases read a date among the numbers as a count of its dtype's unit, and scaled that."""
    if column.kind != "number" or raw.kind != "date":
        return raw
    dates = raw.values.to_numpy()
    return RawColumn(raw.name, np.where(np.isnat(dates), np.nan, dates.astype(np.int64)))
