"""scikit-learn estimators with task-based neurons."""

from tnlearn.estimators.mlp import MLPClassifier, MLPRegressor
from tnlearn.estimators.pickles import register_old_names
from tnlearn.estimators.preprocessing import DataPreprocessor

__all__ = ["DataPreprocessor", "MLPClassifier", "MLPRegressor"]

register_old_names()
