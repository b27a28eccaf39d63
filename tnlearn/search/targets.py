"""What a search is to explain: numbers, or class labels."""

from typing import Any

import numpy as np
from sklearn.utils import check_consistent_length, column_or_1d

from tnlearn.compiler.backends.bytecode import Floats
from tnlearn.inputs.arrays import from_torch
from tnlearn.inputs.parameters import choice

_FEW_CLASSES = 20  # more than these must each have two rows on average
_MOST_CLASSES = 1000  # the final fit takes time in their square


def read_targets(y: Any, task: Any) -> tuple[Floats, np.ndarray | None]:
    """y as numbers, and None; or the place of each row's class, and the classes."""
    task = choice("task", task, ("auto", "regression", "classification"))
    if y is None:
        raise ValueError("a search requires y to be passed, but the target y is None")
    dtypes = y.dtypes if hasattr(y, "columns") else [getattr(y, "dtype", "")]
    declared = any(str(dtype).lower().startswith(("categor", "enum")) for dtype in dtypes)
    y = column_or_1d(from_torch(y), warn=True)
    if task == "regression" or (task == "auto" and not declared):
        try:
            numbers = np.asarray(y, dtype=np.float64)
        except (ValueError, TypeError):
            if task == "regression":
                raise ValueError("y must hold numbers, with task='regression'") from None
        else:
            if not np.isfinite(numbers).all():  # None and "nan" have only now become numbers
                raise ValueError("Input y contains NaN or infinity.")
            return numbers, None
    classes, places = _classes(y)
    if len(classes) < 2 or len(classes) > max(_FEW_CLASSES, len(y) / 2):
        raise ValueError(
            f"y must hold numbers or class labels, but its {len(y)} rows have {len(classes)} different labels, "
            f"such as {classes[-3:].tolist()}"
        )
    if len(classes) > _MOST_CLASSES:
        raise ValueError(f"a search takes at most {_MOST_CLASSES} classes, but y has {len(classes)}")
    return places.astype(np.float64), classes


def _classes(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The different labels, and the place of each row's among them."""
    try:
        classes, places = np.unique(y, return_inverse=True)
    except TypeError:
        raise ValueError("the labels in y have gaps or NaN, or mix text and numbers") from None
    if (classes != classes).any():
        raise ValueError("Input y contains NaN.")
    return classes, places


def accuracy(y: np.ndarray, predicted: np.ndarray, weights: Floats) -> float:
    """The weighted share of right labels. scikit-learn's own refuses labels such as 0.5."""
    check_consistent_length(y, predicted)
    classes = _classes(y)[0]
    if isinstance(classes[0], str) != isinstance(predicted[0], str):
        raise ValueError(f"y must hold labels like those of `fit`, such as {predicted[:1].tolist()[0]!r}")
    return float(np.average(y == predicted, weights=weights))
