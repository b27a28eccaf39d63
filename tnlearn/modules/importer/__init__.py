"""Reads the weights that the tnlearn 0.2 on PyPI saved."""
