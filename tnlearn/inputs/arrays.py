"""Tensors and row weights, as NumPy arrays."""

from typing import Any

import numpy as np
import torch
from sklearn.utils import check_array


def from_torch(values: Any) -> Any:
    """A tensor of any dtype and device as an array, without its gradient. Anything else is returned as it is."""
    if not isinstance(values, torch.Tensor):
        return values
    if values.is_floating_point() and values.dtype != torch.float64:
        values = values.float()  # NumPy has no bfloat16 or float8
    return values.numpy(force=True)


def read_weights(sample_weight: Any, rows: int, name: str = "sample_weight") -> np.ndarray:
    """A weight in float64 for each of `rows`. None gives ones."""
    if sample_weight is None:
        return np.ones(rows)
    if np.isscalar(sample_weight):
        sample_weight = np.full(rows, sample_weight)
    weights = check_array(from_torch(sample_weight), ensure_2d=False, dtype=np.float64, input_name=name)
    if weights.shape != (rows,):
        raise ValueError(f"{name} has shape {weights.shape}, but X has {rows} rows")
    if weights.min() < 0 or not weights.any():
        raise ValueError(f"{name} must not be negative, and must have at least one non-zero weight")
    return weights
