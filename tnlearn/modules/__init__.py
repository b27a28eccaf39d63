"""Layers with task-based neurons."""

from tnlearn.modules.linear import TNLinear as TNLinear
