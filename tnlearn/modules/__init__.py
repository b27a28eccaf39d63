"""Layers with task-based neurons."""

from tnlearn.modules.linear import TNLinear as TNLinear
from tnlearn.modules.mlp import TNMLP as TNMLP
