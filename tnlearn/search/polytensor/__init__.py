"""The search among powers and products of projections."""

from tnlearn.search.polytensor.searcher import PolyTensorRegressor

__all__ = ["PolyTensorRegressor"]
