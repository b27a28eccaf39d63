"""What each column of a table holds, decided once in `fit`, and tables read as numbers by that decision."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from datetime import datetime, timedelta
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from tnlearn.inputs.cells import Plain, is_formatted, is_gap, meaning, unit_of
from tnlearn.inputs.dates import are_seasons, days, is_day_first, looks_like_date, may_be_minutes
from tnlearn.inputs.frames import RawColumn, column_names, frame_or_array, plain_numbers, raw_columns

FEW_LEVELS = 16
_MOSTLY = 0.9  # of the rows of a text column
_FEW_WORDS = 3  # so many different words among numbers stand for gaps


@dataclass(frozen=True)
class Column:
    """A column's name or position, its kind, and the levels of a category.

    The kinds are "number", "date", "zoned date" and "category". Numbers that are `timed` are seconds.
    `day_first` is the order of dates such as 01/03/2024, if the column showed one.
    """

    name: str | int
    kind: str
    levels: tuple[Plain, ...] = ()
    timed: bool = False
    day_first: bool | None = None

    @classmethod
    def of(cls, raw: RawColumn, kind: str | None = None) -> Column:
        """The column that `raw` is an example of. Its levels are sorted, and a gap is not one of them."""
        kind, day_first = kind or raw.kind, None
        if not kind:
            texts = [cell.strip() for cell in raw.cells.distinct if isinstance(cell, str)]
            day_first = is_day_first(texts)
            kind = _kind_of_cells(raw, day_first)
            if kind == "number" and (short := may_be_minutes(texts)):
                raise ValueError(_ambiguous(raw.name, short))
        if kind == "category":
            return cls(raw.name, kind, _levels(raw.cells.distinct))
        return cls(raw.name, kind, timed=kind == "number" and raw.is_timed, day_first=day_first)

    def read(self, raw: RawColumn) -> np.ndarray:
        """A number for each row: the value, a date's days since 1970, or a level's place. A gap is NaN."""
        if self.kind == "category":
            return np.array([self.place(cell) for cell in raw.cells.distinct], float)[raw.cells.rows]
        values = raw.numbers() if raw.kind == self.kind else self._parse(raw.cells.distinct)[raw.cells.rows]
        if np.isinf(values).any():
            raise ValueError(f"Input X contains infinity, in column {self.name!r}; use NaN for a gap")
        return values

    @cached_property
    def _places(self) -> dict[Any, int]:
        return {level: place for place, level in enumerate(self.levels)}

    @cached_property
    def _places_by_meaning(self) -> dict[Any, int]:
        return {meaning(level): place for level, place in self._places.items()} | self._places

    def place(self, cell: Plain) -> float:
        """Its place among the levels, or NaN."""
        place = self._places.get(cell)
        return self._places_by_meaning.get(meaning(cell), np.nan) if place is None else place

    def _parse(self, cells: list[Plain]) -> np.ndarray:
        values, words = np.full(len(cells), np.nan), []
        for place, cell in enumerate(cells):
            value = meaning(cell, self.day_first)
            if is_gap(value):
                continue
            if isinstance(value, timedelta):
                if not self.timed:
                    raise ValueError(_ambiguous(self.name, cell))
                value = value.total_seconds()
            if is_formatted(value) or (self.kind != "number" and _has_digits(value)):
                raise ValueError(_ambiguous(self.name, value))
            if isinstance(value, str):
                words.append(value)
            elif (kind := _kind_of(value)) != self.kind:
                raise ValueError(f"column {self.name!r} holds {self.kind}s, but {cell!r} is a {kind}")
            else:
                values[place] = days(value) if isinstance(value, datetime) else value
        if len(words) > _FEW_WORDS:
            raise ValueError(f"column {self.name!r} holds {self.kind}s, but has text such as {words[:4]}")
        if words:
            warnings.warn(
                f"column {self.name!r} holds {self.kind}s, so {words} are read as gaps", stacklevel=2
            )
        return values


def _has_digits(value: Any) -> bool:
    return isinstance(value, str) and any(map(str.isdigit, value))


def _kind_of(value: Any) -> str:
    if isinstance(value, datetime):
        return "zoned date" if value.tzinfo else "date"
    return "category" if isinstance(value, str) else "number"


def _kind_of_cells(raw: RawColumn, day_first: bool | None) -> str:
    """Text that spells numbers or dates is read as such, though a few words stand among them."""
    cells, index = raw.cells
    values = [meaning(cell, day_first) for cell in cells]
    kinds = np.array(["gap" if is_gap(value) else _kind_of(value) for value in values])
    counts = np.bincount(index) * (kinds != "gap")
    if not counts.any():
        return "category" if any(values) else "number"
    words = [value for value, kind in zip(values, kinds) if kind == "category"]
    kind = max(("number", "date", "zoned date"), key=lambda kind: counts[kinds == kind].sum())
    mostly = counts[kinds == kind].sum() >= _MOSTLY * counts.sum()
    padded = any(isinstance(cell, str) and re.fullmatch(r"0\d+", cell) for cell in cells)
    if padded and not any(isinstance(value, float) for value in values):
        return "category"  # codes, such as "02139"
    if kind == "date" and are_seasons([str(cell).strip() for cell in compress(cells, kinds == kind)]):
        return "category"
    plain_words = len(words) <= _FEW_WORDS and not any(map(_has_digits, words))
    if plain_words and (mostly or (kinds == kind).sum() > FEW_LEVELS):
        return kind
    unread = np.array([isinstance(value, str) and looks_like_date(value) for value in values])
    if unread.any() and counts[unread | np.char.endswith(kinds, "date")].sum() >= _MOSTLY * counts.sum():
        raise ValueError(_ambiguous(raw.name, values[unread.argmax()]))
    units = list(map(unit_of, values))
    usual = Counter(filter(None, units)).most_common(1)
    written = [
        is_formatted(value) or bool(usual and unit == usual[0][0]) for value, unit in zip(values, units)
    ]
    numeric = (kinds == kind) | np.array(written)
    if numeric.sum() > FEW_LEVELS and counts[numeric].sum() >= _MOSTLY * counts.sum():
        raise ValueError(_ambiguous(raw.name, words[0]))
    return "category"


def _ambiguous(name: str | int, cell: object) -> str:
    is_date = isinstance(cell, str) and looks_like_date(cell)
    how = ", as with pandas.to_datetime and a format" if is_date else ""
    return (
        f"column {name!r} looks like numbers or dates, but {cell!r} is ambiguous or cannot be read as one; "
        f"convert the column{how}, or give it a categorical dtype if its values are labels"
    )


def _levels(cells: list[Plain]) -> tuple[Plain, ...]:
    """Cells that differ only in their type or their margins are one level. "07" and "7" are two."""
    texts = {cell.strip() for cell in cells if isinstance(cell, str)} - {""}
    others = {cell for cell in cells if cell is not None and not isinstance(cell, str)}
    if others:
        others -= {meaning(text) for text in texts}
    return (*sorted(others), *sorted(texts))


@dataclass(frozen=True)
class Columns:
    """The columns of a table, as `fit` saw them.

    >>> columns, numbers = Columns.of([[1.5, "b"], ["?", "a"]])
    >>> numbers.tolist(), columns.read([["2", "c"]]).tolist()
    ([[1.5, 1.0], [nan, 0.0]], [[2.0, nan]])
    """

    each: tuple[Column, ...]

    @classmethod
    def of(cls, X: Any) -> tuple[Columns, np.ndarray]:
        """The columns of a frame, an array, a tensor or a list of rows, and X as `read` gives it.

        Among many levels, one that occurs once is read as a gap. So an identifier takes no room.
        """
        table = frame_or_array(X)
        raws = raw_columns(table)
        columns = cls(tuple(_without_single_levels(Column.of(raw), raw) for raw in raws))
        needs_cells = any(raw.kind != "number" for raw in raws)  # which `raws` have found already
        return columns, columns.read_raw(raws) if needs_cells else columns.read(table)

    @classmethod
    def numbers(cls, names: Sequence[str | int]) -> Columns:
        return cls(tuple(Column(name, "number") for name in names))

    @cached_property
    def all_numbers(self) -> bool:
        return all(column.kind == "number" for column in self.each)

    def read(self, X: Any) -> np.ndarray:
        """(rows, columns) in float64 or float32. A gap and a level that `fit` never saw are NaN."""
        table = frame_or_array(X)
        if table.shape[1] != len(self.each):
            raise ValueError(f"X has {table.shape[1]} features, but {len(self.each)} were fitted")
        for column, name in zip(self.each, () if isinstance(table, np.ndarray) else column_names(table)):
            if isinstance(column.name, str) and isinstance(name, str) and name != column.name:
                raise ValueError(f"X has the column {name!r} where {column.name!r} was fitted")
        numbers = plain_numbers(table) if self.all_numbers else None
        if numbers is None or np.isinf(numbers).any():  # which is refused by the column's name
            return self.read_raw(raw_columns(table))
        return numbers

    def read_raw(self, raws: Sequence[RawColumn]) -> np.ndarray:
        numbers = np.empty((len(raws), len(raws[0].values)))
        for row, column, raw in zip(numbers, self.each, raws, strict=True):
            row[:] = column.read(raw)
        return np.ascontiguousarray(numbers.T)

    def plain(self) -> list[tuple[Any, ...]]:
        """Built-in values alone, for a file or a pickle."""
        return [tuple(vars(column)[field.name] for field in fields(column)) for column in self.each]

    @classmethod
    def from_plain(cls, columns: list[tuple[Any, ...]]) -> Columns:
        return cls(tuple(Column(*each) for each in columns))


def _without_single_levels(column: Column, raw: RawColumn) -> Column:
    if len(column.levels) <= FEW_LEVELS:
        return column
    places = column.read(raw)
    counts = np.bincount(places[~np.isnan(places)].astype(np.intp), minlength=len(column.levels))
    return replace(column, levels=tuple(level for level, n in zip(column.levels, counts) if n > 1))
