"""Searchers, which find a neuron for a task."""

from tnlearn.search.genetic import VecSymRegressor
from tnlearn.search.llm import LLMSymRegressor
from tnlearn.search.polytensor import PolyTensorRegressor
from tnlearn.search.providers import LLMError
from tnlearn.search.reinforcement import RLRegressor

Regressor = VecSymRegressor

__all__ = [
    "LLMError",
    "LLMSymRegressor",
    "PolyTensorRegressor",
    "RLRegressor",
    "Regressor",
    "VecSymRegressor",
]
