"""Searchers that find a neuron for a data set."""
