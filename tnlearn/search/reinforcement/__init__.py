"""The search by a policy-gradient agent."""

from tnlearn.search.reinforcement.searcher import RLRegressor

__all__ = ["RLRegressor"]
