"""The search by a language model."""

from tnlearn.search.llm.searcher import LLMSymRegressor

__all__ = ["LLMSymRegressor"]
