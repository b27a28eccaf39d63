"""Which rows train, which validate, and what each weighs."""

import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tnlearn.estimators.data.scaling import chunks

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio
FOLDS = 5
_ARC, _STRIDE = 1000, 619  # a fold's seats, and a step that visits them all and leaves no wide gap


class Part(NamedTuple):
    """Row numbers, and the weight of each, with a mean of 1."""

    rows: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, weights: np.ndarray) -> "Part":
        weights = weights / weights.max()
        return cls(rows, weights / weights.mean())


class Examples(NamedTuple):
    """The rows of a fit, read and checked. The last `held_out` are those of X_val."""

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    held_out: int
    stratify: bool


class Seen(NamedTuple):
    """The rows that a model was trained on, which a later fit must keep from validating.

    Attributes:
        fingerprints: theirs, sorted.
        seats: with folds, the seat of each, which decides the folds that hold it out.
        share: with folds, the share of the seats that each member has never trained on.
    """

    fingerprints: Tensor = torch.empty(0, dtype=torch.int32, device="cpu")
    seats: Tensor = torch.empty(0, dtype=torch.int16, device="cpu")
    share: float = 0.0


class Division(NamedTuple):
    """The rows of a fit, divided.

    Attributes:
        folds: in place of `valid`, the places among the training rows that each fold holds out.
        trained: marks the rows of X that an earlier fit trained on.
        seen: the training rows of this fit and of those before it.
    """

    train: Part
    valid: Part | None
    folds: list[np.ndarray]
    trained: np.ndarray
    seen: Seen


def divide(examples: Examples, share: float, seed: int, in_folds: bool, before: Seen) -> Division:
    """Hold out the rows of X_val, or else a `share` of the rows: once, or with `in_folds` for each fold."""
    X, y, weights, held_out, stratify = examples
    own, known = len(X) - held_out, before.fingerprints.numpy()
    prints, places = _fingerprints(X[:own], y[:own]), np.full(own, -1)
    if len(known):
        places = _places_among(prints, known, _shuffled(weights[:own], seed))
    trained, share = places >= 0, 0 if held_out else share
    train, valid = split(y, weights[:own], 0 if in_folds else share, stratify, seed, trained)
    if held_out:
        rows = own + _shuffled(weights[own:], seed)
        valid = Part.of(rows, weights[rows])
    new = train.rows[~trained[train.rows]]
    prints = np.concatenate([known, prints[new]])
    if not in_folds:
        return Division(train, valid, [], trained, Seen(torch.from_numpy(np.sort(prints))))
    seats = np.concatenate([before.seats.numpy(), _new_seats(_strata(y[new], stratify), len(known))])
    places[new] = np.arange(len(known), len(prints))
    least = min(share, before.share) if len(known) else share
    folds = _folds(seats[places[train.rows]], np.where(trained[train.rows], least, share))
    order = np.argsort(prints, kind="stable")
    seen = Seen(torch.from_numpy(prints[order]), torch.from_numpy(seats[order]), least if folds else 0.0)
    return Division(train, valid, folds, trained, seen)


def _shuffled(weights: np.ndarray, seed: int) -> np.ndarray:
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
    rows = _shuffled(weights, seed)
    strata = _strata(y[rows], stratify)
    sizes = np.bincount(strata)
    quotas = np.minimum(np.rint(share * sizes), sizes - 1)  # even the rarest class keeps a row to train on
    held = np.ones(len(rows), dtype=bool) if trained is None else ~trained[rows]
    held[held] = _ranks(strata[held]) < quotas[strata[held]]
    train, valid = rows[~held], rows[held]
    if stratify:  # small classes fill their quotas late, which would leave the first rows unrepresentative
        train = np.random.default_rng(seed).permutation(train)
    return Part.of(train, weights[train]), Part.of(valid, weights[valid]) if len(valid) else None


def _new_seats(strata: np.ndarray, taken: int) -> np.ndarray:
    """A seat at a round table for each row, after so many `taken` ones. The rows are in a random order.

    The rows of each stratum are dealt to the folds in turn, and spread evenly over each fold's seats.
    """
    turns = np.empty(len(strata), dtype=np.int64)
    turns[np.argsort(strata, kind="stable")] = taken + np.arange(len(strata))
    rounds, fold = np.divmod(turns, FOLDS)
    return (fold * _ARC + rounds * _STRIDE % _ARC).astype(np.int16)


def _folds(seats: np.ndarray, shares: np.ndarray) -> list[np.ndarray]:
    """For each fold, the places of the rows that it holds out; or no list, if there are too few rows.

    A fold has the seats from its own first one on, for a share of the table. Each row has its own of `shares`.
    """
    table = FOLDS * _ARC
    found = [np.flatnonzero((seats - fold * _ARC) % table < np.rint(shares * table)) for fold in range(FOLDS)]
    return found if all(0 < len(fold) < len(seats) for fold in found) else []


def _strata(y: np.ndarray, stratify: bool) -> np.ndarray:
    return np.unique(y, return_inverse=True)[1] if stratify else np.zeros(len(y), dtype=int)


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


def _fingerprints(X: np.ndarray, y: np.ndarray) -> np.ndarray:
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


def _places_among(prints: np.ndarray, before: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Each row's place among the sorted fingerprints `before`, or -1. Of equal rows, the last in `order` get one.

    `split` holds out the first, so the same rows are split in the same way again.
    """
    own, places = prints[order[::-1]], np.full(len(prints), -1)
    found = np.searchsorted(before, own) + _ranks(own)
    places[order[::-1]] = np.where(found < np.searchsorted(before, own, "right"), found, -1)
    return places
