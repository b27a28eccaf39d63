"""From a table as it comes to the features of a formula, which keep the units and the names of its columns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils import check_array

from tnlearn.inputs.columns import Columns
from tnlearn.inputs.frames import frame_or_array
from tnlearn.search.pickles import Stored

_LEVELS = 32  # the most indicators of one category

Source = tuple[int, str, float]
"""A column's place; whether the feature is its "value", its "gap" or one "level"; and a gap's value or that level."""


@dataclass(frozen=True)
class FormulaFeatures(Stored, kind="features"):
    """A number is a feature, with its median in any gap. Its gaps and each level of a category are indicators."""

    columns: list[tuple[Any, ...]]  # as `Columns.plain` gives them
    sources: list[Source]

    @classmethod
    def of(cls, X: Any) -> tuple[FormulaFeatures | None, np.ndarray]:
        """The features of X, and their values. An array of numbers needs none, and may have no gaps."""
        table = frame_or_array(X)
        if isinstance(table, np.ndarray) and table.dtype.kind in "fiub":
            return None, read_numbers(table)
        columns, numbers = Columns.of(table)
        sources: list[Source] = []
        for place, (column, values) in enumerate(zip(columns.each, numbers.T)):
            seen = values[~np.isnan(values)]
            if column.kind == "category":
                counts = np.bincount(seen.astype(np.intp), minlength=len(column.levels))
                levels = np.sort(np.argsort(-counts, kind="stable")[:_LEVELS])
                is_implied = len(levels) == 2 and len(seen) == len(values)  # the first, by the second
                sources += [(place, "level", level) for level in levels[int(is_implied) :].tolist()]
            else:
                sources.append((place, "value", float(np.median(seen)) if len(seen) else 0.0))
                if 0 < len(seen) < len(values):
                    sources.append((place, "gap", 0.0))
        if not sources:
            raise ValueError(
                "X has no column that a formula could use: each is empty, or never repeats a label"
            )
        features = cls(columns.plain(), sources)
        return features, features._from_numbers(numbers)

    @property
    def names(self) -> list[str]:
        """Such as "age", "age is missing" and "city=Paris". A column without a name is x0, x1 and so on."""
        names: dict[str, None] = {}
        columns = Columns.from_plain(self.columns).each
        for place, role, value in self.sources:
            column = columns[place]
            name = column.name if isinstance(column.name, str) else f"x{column.name}"
            if role == "level":
                name += f"={column.levels[int(value)]}"
            elif role == "gap":
                name += " is missing"
            while name in names:
                name += "'"
            names[name] = None
        return list(names)

    def read(self, X: Any) -> np.ndarray:
        """(rows, features)."""
        return self._from_numbers(Columns.from_plain(self.columns).read(X))

    def _from_numbers(self, numbers: np.ndarray) -> np.ndarray:
        features = np.empty((len(self.sources), len(numbers)))
        for row, (place, role, value) in zip(features, self.sources):
            values = numbers[:, place]
            if role == "value":
                row[:] = np.where(np.isnan(values), value, values)
            else:
                row[:] = np.isnan(values) if role == "gap" else values == value
        return features.T


def read_numbers(X: Any) -> np.ndarray:
    """float32 stays as it is: a search widens it a chunk at a time."""
    return np.asarray(check_array(X, dtype=[np.float64, np.float32], input_name="X"))
