"""Parameters as people type them: names, flags, numbers and seeds. Each error names the parameter."""

import math
import re
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np


def choice(name: str, value: Any, known: Collection[str]) -> str:
    """One of `known`, whatever its case, spaces, hyphens and underscores."""
    key = re.sub(r"[\s_-]", "", value.lower()) if isinstance(value, str) else None
    if key is None or key not in known:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(map(repr, known))}")
    return key


def flag(name: str, value: Any) -> bool:
    """True or False. None and 0 are False, and 1 is True."""
    if not (value is None or (isinstance(value, Integral | np.bool_) and value in (0, 1))):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def count(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """A whole number from `least` to `most`. It may be written as a float, such as 1e3."""
    if not _is_number(value) or value % 1 or not least <= value <= most:
        limits = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a whole number, {limits}, not {value!r}")
    return int(value)


def number(
    name: str, value: Any, positive: bool = False, below: float = math.inf, most: float = math.inf
) -> float:
    """A number that is 0 or more (above 0 if `positive`), less than `below`, and at most `most`."""
    if not _is_number(value) or not 0 <= value < below or value > most or (positive and value == 0):
        low = "(0" if positive else "[0"
        high = f"{most}]" if most < below else f"{below})"
        raise ValueError(f"{name} must be a number in {low}, {high}, not {value!r}")
    return float(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def read_seed(random_state: Any) -> int:
    """The seed for a `random_state`. None draws fresh entropy, and leaves NumPy's global generator alone."""
    if random_state is None:
        return int(np.random.default_rng().integers(1 << 32))
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(4))
    return count("random_state", random_state, least=0) % (1 << 63)


def read_generator(random_state: Any) -> np.random.Generator:
    """A generator of its own for a `random_state`."""
    return np.random.default_rng(
        np.random.RandomState(read_seed(random_state) % (1 << 32)).randint(2**31, size=4)
    )
