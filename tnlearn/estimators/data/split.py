"""Which rows train, which validate, and what each weighs."""

from typing import NamedTuple

import numpy as np


class Part(NamedTuple):
    """Row numbers, and the weight of each, with a mean of 1."""

    rows: np.ndarray
    weights: np.ndarray


def _part(rows: np.ndarray, weights: np.ndarray) -> Part:
    weights = weights / weights.max()
    return Part(rows, weights / weights.mean())


def split(
    X: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    share: float,
    stratify: bool,
    batch_size: int,
    seed: int,
) -> tuple[Part, Part | None]:
    """The training rows in a random order, and a `share` for validation. Rows of weight 0 are in neither."""
    rows = np.flatnonzero(weights)
    if not share and len(rows) <= batch_size:
        return _merged(X, y, weights, rows), None
    rows = np.random.default_rng(seed).permutation(rows)
    strata = np.unique(y[rows], return_inverse=True)[1] if stratify else np.zeros(len(rows), dtype=int)
    sizes = np.bincount(strata)
    quotas = np.minimum(np.rint(share * sizes), sizes - 1)  # even the rarest class keeps a row to train on
    ranks = np.empty_like(rows)
    ranks[np.argsort(strata, kind="stable")] = np.arange(len(rows)) - np.repeat(sizes.cumsum() - sizes, sizes)
    held = ranks < quotas[strata]
    train, valid = rows[~held], rows[held]
    if stratify:  # small classes fill their quotas late, which would leave the first rows unrepresentative
        train = np.random.default_rng(seed).permutation(train)
    return _part(train, weights[train]), _part(valid, weights[valid]) if len(valid) else None


def _merged(X: np.ndarray, y: np.ndarray, weights: np.ndarray, rows: np.ndarray) -> Part:
    """One full batch, sorted and with equal rows merged: a weight of 2 is then exactly a repeated row."""
    codes = np.unique(y[rows], return_inverse=True)[1].reshape(len(rows), -1)
    _, first, groups = np.unique(np.hstack([X[rows], codes]), axis=0, return_index=True, return_inverse=True)
    return _part(rows[first], np.bincount(groups.ravel(), weights[rows]))
