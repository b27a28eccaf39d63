"""Scaled numbers and one-hot categories, from a table."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler
from sklearn.utils.validation import check_is_fitted

from tnlearn.inputs.parameters import choice


def _columns(names: Any) -> list[Any]:
    return [] if names is None else [names] if np.isscalar(names) else list(names)


class DataPreprocessor(TransformerMixin, BaseEstimator):
    """Fills and scales `num_features`, one-hot encodes `cat_features`, and drops the other columns.

    Both list column names or numbers. `num_scaler` is "standard", or "minmax" to `feature_range`.
    A missing number becomes the column's mean, and a category that `fit` never saw becomes zeros.

    >>> DataPreprocessor([0], [1], "minmax").fit_transform([[1, "a"], [3, "b"]]).tolist()
    [[0.0, 1.0, 0.0], [1.0, 0.0, 1.0]]
    """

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
        scalers = {"standard": StandardScaler(), "minmax": MinMaxScaler(tuple(self.feature_range))}
        scaler = scalers[choice("num_scaler", self.num_scaler, scalers)]
        numbers, categories = _columns(self.num_features), _columns(self.cat_features)
        if not numbers and not categories:
            raise ValueError("name at least one column, in num_features or cat_features")
        steps = [
            ("num", make_pipeline(SimpleImputer(keep_empty_features=True), scaler), numbers),
            ("cat", OneHotEncoder(handle_unknown="ignore", sparse_output=False), categories),
        ]
        self.transformer_ = ColumnTransformer(steps, verbose_feature_names_out=False).fit(X)
        return self

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.transformer_.transform(X)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        check_is_fitted(self)
        return self.transformer_.get_feature_names_out(input_features)
