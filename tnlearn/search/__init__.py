"""Searchers, which find a neuron for a task."""

from tnlearn.search.genetic import VecSymRegressor
from tnlearn.search.llm import LLMSymRegressor
from tnlearn.search.llm.providers import Config, LLMError
from tnlearn.search.pickles import moved
from tnlearn.search.polytensor import PolyTensorRegressor
from tnlearn.search.polytensor.polynomial import Polynomial
from tnlearn.search.reinforcement import RLRegressor

# Released pickles also name each searcher in its folder's `__init__`, so it must stay there.
moved("tnlearn.search.polynomial", Polynomial=Polynomial)
moved("tnlearn.search.providers", Config=Config, LLMError=LLMError)

Regressor = VecSymRegressor

__all__ = [
    "LLMError",
    "LLMSymRegressor",
    "PolyTensorRegressor",
    "RLRegressor",
    "Regressor",
    "VecSymRegressor",
]
