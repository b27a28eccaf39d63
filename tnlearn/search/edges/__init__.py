"""Formulas from a trained layer or network, by a search on each of its edges."""

from tnlearn.search.edges.network import formula

__all__ = ["formula"]
