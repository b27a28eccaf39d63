"""Where the classes that releases 1.0 and 1.1 name in their pickles are now.

Those releases pickled an estimator's attributes as they were. Later ones pickle a plain form, which names no
class of ours but the estimator's own.
"""

import sys
from importlib import import_module

from tnlearn.estimators import model
from tnlearn.estimators.model.fitted import FittedModel, TrainingRecord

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
