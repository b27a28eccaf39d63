"""Scaled numbers and one-hot categories, from a table."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from tnlearn.estimators import pickles
from tnlearn.estimators.data.scaling import plain_scaling
from tnlearn.estimators.formats import check_version
from tnlearn.inputs.cells import meaning
from tnlearn.inputs.columns import Column, Columns
from tnlearn.inputs.frames import RawColumn, frame_or_array, raw_columns
from tnlearn.inputs.parameters import choice

_VERSION = 1
_MOST_LEVELS = 32  # of a category that was found, not named


class DataPreprocessor(TransformerMixin, BaseEstimator):
    """Fills and scales `num_features`, one-hot encodes `cat_features`, and drops the other columns.

    Both list column names or numbers. Given neither, it takes every column: numbers and dates as numbers, and
    the rest as categories, with at most the 32 commonest levels of each.
    `num_scaler` is "standard", or "minmax" to `feature_range`. A missing number becomes the column's mean.
    A missing category has a column if `fit` saw one, and a category that `fit` never saw becomes zeros.

    >>> DataPreprocessor([0], [1], "minmax").fit_transform([[1, "a"], [3, "b"]]).tolist()
    [[0.0, 1.0, 0.0], [1.0, 0.0, 1.0]]
    """

    _dates_are_ticks = False  # true of one that release 1.0 or 1.1 fitted

    def __init__(
        self,
        num_features: Sequence[str | int] | None = None,
        cat_features: Sequence[str | int] | None = None,
        num_scaler: str = "standard",
        feature_range: tuple[float, float] = (0, 1),
    ) -> None:
        self.num_features = num_features
        self.cat_features = cat_features
        self.num_scaler = num_scaler
        self.feature_range = feature_range

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the means, scales and levels from X, a frame, an array or a list of rows. `y` is ignored."""
        scalers = {"standard": StandardScaler(), "minmax": MinMaxScaler(tuple(self.feature_range))}
        scaler = scalers[choice("num_scaler", self.num_scaler, scalers)]
        raws = raw_columns(frame_or_array(X))
        numbers = [(_number(raw), raw) for raw in _chosen(raws, self.num_features)]
        categories = [_category(Column.of(raw, "category"), raw) for raw in _chosen(raws, self.cat_features)]
        if not numbers and not categories:
            found = [(Column.of(raw), raw) for raw in raws]
            numbers = [(column, raw) for column, raw in found if column.kind != "category"]
            categories = [_commonest(_category(c, raw), raw) for c, raw in found if c.kind == "category"]
        scaling = []
        if numbers:
            imputer = SimpleImputer(keep_empty_features=True).set_output(transform="default")
            scaler.fit(imputer.fit_transform(np.array([c.read(raw) for c, raw in numbers], dtype=float).T))
            scaling = plain_scaling(imputer, scaler)
        self._columns, self._scaling = Columns((*(column for column, _ in numbers), *categories)), scaling
        self._names, self._dates_are_ticks = [raw.name for raw in raws], False
        self.n_features_in_ = len(raws)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """X as an array of (rows, outputs): the scaled numbers, then a column of 0 and 1 for each level."""
        check_is_fitted(self)
        raws = raw_columns(frame_or_array(X))
        by_name: dict[str | int, RawColumn] = {raw.name: raw for raw in raws if isinstance(raw.name, str)}
        if not by_name or not all(isinstance(column.name, str) for column in self._columns.each):
            if len(raws) != self.n_features_in_:
                raise ValueError(
                    f"X has {len(raws)} features, but DataPreprocessor is expecting {self.n_features_in_} features as input"
                )
            by_name = dict(zip(self._names, raws))
        if missing := [column.name for column in self._columns.each if column.name not in by_name]:
            raise ValueError(f"columns are missing: {missing}")
        chosen = [by_name[column.name] for column in self._columns.each]
        if self._dates_are_ticks:
            chosen = list(map(pickles.as_ticks, self._columns.each, chosen))
        read = self._columns.read_raw(chosen)
        count = len(self._scaling)
        fill, centre, factor, offset = np.reshape(self._scaling, (count, 4)).T
        numbers = (np.where(np.isnan(read[:, :count]), fill, read[:, :count]) - centre) * factor + offset
        levels = zip(read.T[count:], self._columns.each[count:])
        return np.hstack([numbers, *(places[:, None] == np.arange(len(c.levels)) for places, c in levels)])

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The name of each output, such as "town_north". `input_features` replaces the names of X's columns."""
        check_is_fitted(self)
        shown = [name if isinstance(name, str) else f"x{name}" for name in self._names]
        given = dict(zip(self._names, shown if input_features is None else input_features, strict=True))
        names = []
        for column in self._columns.each:
            levels = [f"_{'nan' if level is None else level}" for level in column.levels]
            names += [
                given[column.name] + suffix for suffix in (levels if column.kind == "category" else [""])
            ]
        return np.array(names, dtype=object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "version": _VERSION}
        return state | {"_columns": self._columns.plain()} if "_columns" in state else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state) if "version" in state else pickles.preprocessor_state(state)
        check_version("this pickle", state.pop("version"), _VERSION)
        if "_columns" in state:
            state["_columns"] = Columns.from_plain(state["_columns"])
        self.__dict__.update(state)


def _chosen(raws: list[RawColumn], names: Any) -> list[RawColumn]:
    names = [] if names is None else [names] if np.isscalar(names) else list(names)
    if len(names) == len(raws) and all(isinstance(name, bool | np.bool_) for name in names):
        return [raw for raw, wanted in zip(raws, names) if wanted]
    by_name = {raw.name: raw for raw in raws} | dict(enumerate(raws)) | dict(enumerate(raws, -len(raws)))
    if unknown := [name for name in names if not isinstance(name, str | Integral) or name not in by_name]:
        raise ValueError(f"X has no column {unknown[0]!r}")
    return [by_name[name] for name in names]


def _number(raw: RawColumn) -> Column:
    column = Column.of(raw)
    if column.kind != "category":
        return column
    if any(isinstance(meaning(level), int | float) for level in column.levels):
        return Column(raw.name, "number")
    raise ValueError(f"num_features names column {raw.name!r}, which holds text such as {column.levels[:3]}")


def _category(column: Column, raw: RawColumn) -> Column:
    has_gaps = any(meaning(cell) is None for cell in raw.cells.distinct)
    return replace(column, levels=(*column.levels, None)) if has_gaps else column


def _commonest(column: Column, raw: RawColumn) -> Column:
    if len(column.levels) <= _MOST_LEVELS:
        return column
    counts = np.bincount(column.read(raw).astype(np.intp))
    kept = np.sort(np.argsort(-counts, kind="stable")[:_MOST_LEVELS])
    return replace(column, levels=tuple(column.levels[place] for place in kept if counts[place] > 1))
