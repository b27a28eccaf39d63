"""The columns of a frame, an array or a list of rows, before anything is known of what they mean."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.utils import check_array

from tnlearn.inputs.arrays import from_torch
from tnlearn.inputs.cells import Plain, meaning, plain

FrameOrArray: TypeAlias = "nw.DataFrame[Any] | np.ndarray"


class Cells(NamedTuple):
    """The different cells of a column, and for each row the place of its own among them."""

    distinct: list[Plain]
    rows: np.ndarray


class RawColumn:
    """A column as it was given. `name` is its label, or in an array its position. `values` is an array or a series.

    Attributes:
        kind: what its dtype declares: "number", "date", "zoned date" or "category". It is None for text
            and objects, which must be read cell by cell.
    """

    def __init__(self, name: str | int, values: Any) -> None:
        self.name, self.values = name, values
        self.kind: str | None = None
        if isinstance(values, np.ndarray):
            self.kind = "number" if _is_numeric(values.dtype) else None
        elif (dtype := values.dtype).is_numeric() or dtype in (nw.Boolean, nw.Duration):
            self.kind = "number"
        elif dtype in (nw.Date, nw.Datetime):
            self.kind = "zoned date" if getattr(dtype, "time_zone", None) else "date"
        elif dtype in (nw.Categorical, nw.Enum):
            self.kind = "category"

    @property
    def is_timed(self) -> bool:
        """Whether it holds durations, and no plain numbers."""
        if self.kind == "number":
            return not isinstance(self.values, np.ndarray) and self.values.dtype == nw.Duration
        types = {type(meaning(cell)) for cell in self.cells.distinct}
        return timedelta in types and not types & {int, float}

    def numbers(self) -> np.ndarray:
        """Numbers, durations in seconds, or dates in days, with NaN for a gap."""
        values = self.values
        if isinstance(values, np.ndarray):
            return values
        if values.dtype == nw.Duration:
            return values.to_numpy() / np.timedelta64(1, "s")
        if self.kind == "number":
            return values.cast(nw.Float64).to_numpy()
        return values.dt.timestamp("us").cast(nw.Float64).to_numpy() / 86_400e6

    @cached_property
    def cells(self) -> Cells:
        try:
            distinct, rows = self._factorized()
            return Cells([plain(cell) for cell in distinct], rows)
        except TypeError as error:
            raise TypeError(
                f"column {self.name!r} holds objects that cannot be read ({error}); "
                "each argument must be a string, a date or a number"
            ) from None

    def _factorized(self) -> tuple[Iterable[Any], np.ndarray]:
        values = self.values
        if isinstance(values, np.ndarray) and self.kind == "number":
            distinct, rows = np.unique(values, return_inverse=True)
            return distinct.tolist(), rows
        if isinstance(values, np.ndarray):
            cells = list(values) if values.dtype.kind in "mM" else values.tolist()
        elif values.implementation.is_pandas():  # narwhals has no such method, and this is ten times quicker
            rows, distinct = values.to_native().factorize(use_na_sentinel=False)
            return distinct.tolist(), rows
        else:
            cells = values.to_list()
        places: dict[Any, int] = defaultdict(itertools.count().__next__)
        return places, np.fromiter(map(places.__getitem__, cells), np.intp, len(cells))


def frame_or_array(X: Any) -> FrameOrArray:
    """X as a frame or a 2-D array, with at least one row and one column."""
    if type(X) is np.ndarray and X.dtype.kind == "f" and X.ndim == 2 and X.size:
        return X  # checking it would take longer than predicting a row
    frame = (
        X
        if isinstance(X, np.ndarray | nw.DataFrame)
        else nw.from_native(X, eager_only=True, pass_through=True)
    )
    if isinstance(frame, nw.DataFrame):
        if 0 in frame.shape:
            raise ValueError(f"X has the shape {frame.shape}, and needs at least one row and one column")
        return frame
    if type(X).__name__ in ("dict", "LazyFrame"):  # a sparse matrix may be a kind of dict too
        raise TypeError(f"X is a {type(X).__name__}; make a DataFrame of it first")
    X = from_torch(X)
    if isinstance(X, list | tuple):
        array = np.asarray(X)
        X = np.array(X, dtype=object) if array.dtype.kind in "US" else array  # numbers stay numbers
    if isinstance(X, np.ma.MaskedArray):
        X = np.where(X.mask, np.nan if X.dtype.kind in "fiub" else None, X.data)  # type: ignore[arg-type]
    return check_array(X, dtype=None, ensure_all_finite=False, input_name="X")


def _is_numeric(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "fiub"


def plain_numbers(table: FrameOrArray) -> np.ndarray | None:
    """The table in float64 or float32, if all its columns are NumPy's numbers. Then none needs reading."""
    if isinstance(table, np.ndarray):
        kept = np.float32 if table.dtype == np.float32 else np.float64
        return np.asarray(table, kept) if _is_numeric(table.dtype) else None
    frame = table.to_native()
    is_plain = table.implementation.is_pandas() and all(map(_is_numeric, frame.dtypes))
    return np.ascontiguousarray(frame.to_numpy(np.float64)) if is_plain else None


def column_names(table: FrameOrArray) -> list[str | int]:
    """Each column's label, or its position if it has no text for one."""
    if isinstance(table, np.ndarray):
        return list(range(table.shape[1]))
    return [str.__str__(name) if isinstance(name, str) else place for place, name in enumerate(table.columns)]


def raw_columns(table: FrameOrArray) -> list[RawColumn]:
    columns: Iterable[Any]
    if isinstance(table, np.ndarray):
        columns = table.T
    elif table.implementation.is_pandas():  # narwhals takes longer to wrap a column than to read a short one
        columns = [
            series.to_numpy() if _is_numeric(series.dtype) else nw.from_native(series, series_only=True)
            for _, series in table.to_native().items()
        ]
    else:
        columns = table.iter_columns()
    return list(map(RawColumn, column_names(table), columns))
