"""Searchers, which find a neuron for a task."""

from tnlearn.search.genetic import VecSymRegressor

Regressor = VecSymRegressor

__all__ = ["Regressor", "VecSymRegressor"]
