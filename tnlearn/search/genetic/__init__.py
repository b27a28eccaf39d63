"""The search by genetic programming."""

from tnlearn.search.genetic.searcher import VecSymRegressor

__all__ = ["VecSymRegressor"]
