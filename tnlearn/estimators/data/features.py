"""An estimator's `scaling_`: all that lies between a table and the network."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tnlearn.estimators.data.encoding import Encoding
from tnlearn.estimators.data.scaling import Scaling
from tnlearn.inputs.columns import Columns


@dataclass(frozen=True)
class Features:
    """A function from X to the network's inputs: it reads the columns, encodes them and scales them."""

    columns: Columns
    encoding: Encoding
    scaling: Scaling

    @classmethod
    def of_numbers(cls, scaling: Scaling, names: Sequence[str] | None) -> Features:
        """The features of a model that was fitted on numbers alone. A gap is taken for the mean."""
        columns = Columns.numbers(range(len(scaling.mean)) if names is None else names)
        return cls(columns, Encoding.of_numbers(scaling.mean), scaling)

    def __call__(self, x: Any) -> Tensor:
        """A tensor of (..., columns), or any table that `predict` takes, to (..., inputs) in float64.

        In a tensor, a date is its days since 1970, and a level is its place among the sorted levels.
        """
        if not isinstance(x, Tensor):
            x = torch.from_numpy(self.columns.read(x).copy())
        return self.scaling(self.encoding(x))
