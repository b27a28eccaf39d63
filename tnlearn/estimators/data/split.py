"""Which rows train, which validate, and what each weighs."""

import zlib
from typing import NamedTuple

import numpy as np

from tnlearn.estimators.data.scaling import chunks

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio


class Part(NamedTuple):
    """Row numbers, and the weight of each, with a mean of 1."""

    rows: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, weights: np.ndarray) -> "Part":
        weights = weights / weights.max()
        return cls(rows, weights / weights.mean())


def shuffled(weights: np.ndarray, seed: int) -> np.ndarray:
    """The numbers of the rows that have any weight, in a random order."""
    return np.random.default_rng(seed).permutation(np.flatnonzero(weights))


def split(
    y: np.ndarray,
    weights: np.ndarray,
    share: float,
    stratify: bool,
    seed: int,
    trained: np.ndarray | None = None,
) -> tuple[Part, Part | None]:
    """The training rows in a random order, and a `share` for validation. Rows of weight 0 are in neither.

    The rows that are marked as `trained` never validate.
    """
    rows = shuffled(weights, seed)
    strata = np.unique(y[rows], return_inverse=True)[1] if stratify else np.zeros(len(rows), dtype=int)
    sizes = np.bincount(strata)
    quotas = np.minimum(np.rint(share * sizes), sizes - 1)  # even the rarest class keeps a row to train on
    held = np.ones(len(rows), dtype=bool) if trained is None else ~trained[rows]
    held[held] = _ranks(strata[held]) < quotas[strata[held]]
    train, valid = rows[~held], rows[held]
    if stratify:  # small classes fill their quotas late, which would leave the first rows unrepresentative
        train = np.random.default_rng(seed).permutation(train)
    return Part.of(train, weights[train]), Part.of(valid, weights[valid]) if len(valid) else None


def folds(
    prints: np.ndarray, rows: np.ndarray, shares: np.ndarray, count: int, seed: int
) -> list[np.ndarray]:
    """For each of `count` members, the places among `rows` that it holds out; or no list, if there are too few.

    Each row's fingerprint puts it on a circle, so a later fit holds it out from the same members. A member
    has the arc of `shares` (one for each row) from its own start. Equal rows are spread round the circle.
    """
    bits = prints.astype(np.uint64) + np.uint64(seed)
    for _ in range(2):
        bits *= _GOLDEN
        bits ^= bits >> 32
    angles = ((bits + _ranks(prints).astype(np.uint64) * _GOLDEN)[rows] >> 11) / 2.0**53
    found = [np.flatnonzero((angles - member / count) % 1 < shares) for member in range(count)]
    return found if all(0 < len(fold) < len(rows) for fold in found) else []


def _ranks(keys: np.ndarray) -> np.ndarray:
    """For each key, how many equal ones come before it."""
    order = np.argsort(keys, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return ranks


def merged(X: np.ndarray, y: np.ndarray, train: Part) -> Part:
    """One full batch, sorted and with equal rows merged: a weight of 2 is then exactly a repeated row."""
    rows = train.rows
    codes = np.unique(y[rows], return_inverse=True)[1].reshape(len(rows), -1)
    table = np.nan_to_num(np.hstack([X[rows], codes]), nan=np.inf)
    _, first, groups = np.unique(table, axis=0, return_index=True, return_inverse=True)
    return Part.of(rows[first], np.bincount(groups.ravel(), train.weights))


def fingerprints(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """A 32-bit hash of each row and its target, by which a later fit knows the rows that were trained on."""
    if y.dtype.kind not in "fiub":
        labels, places = np.unique(y, return_inverse=True)
        y = np.array([zlib.crc32(ascii(str(label)).encode()) for label in labels])[places]
    y = y.reshape(len(X), -1)
    found, width = np.empty(len(X), dtype=np.int32), X.shape[1] + y.shape[1]
    factors = _GOLDEN ** np.arange(1, width + 1, dtype=np.uint64)
    for chunk in chunks(len(X), width):
        values = np.concatenate([X[chunk], y[chunk]], axis=1, dtype=np.float64)
        values[np.isnan(values)] = np.inf  # a NaN has many bit patterns
        bits = values.view(np.uint64)
        bits ^= bits >> 32
        bits *= factors
        bits ^= bits >> 29
        found[chunk] = (np.einsum("rc->r", bits) * factors[0]) >> 32
    return found


def were_trained(prints: np.ndarray, before: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Which rows are among the sorted fingerprints `before`. Of equal rows, the last in `order` are.

    `split` holds out the first, so the same rows are split in the same way again.
    """
    own, trained = prints[order[::-1]], np.zeros(len(prints), dtype=bool)
    trained[order[::-1]] = _ranks(own) < np.searchsorted(before, own, "right") - np.searchsorted(before, own)
    return trained
