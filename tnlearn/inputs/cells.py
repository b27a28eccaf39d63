"""What one cell of a table stands for, whichever type a reader gave it."""

import re
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

Plain = bool | int | float | str | None
"""A cell as a model file holds it. None is a gap."""

_WHOLE = re.compile(r"[-+]?\d{1,30}")
_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|inf|infinity)", re.IGNORECASE)
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_FORMATTED = re.compile(r"[<>~]?\s?[-+]?[$€£]?\s?[-+]?\d+([, ]\d{3})*([.,]\d+)?\s?[%$€£]?")
_GAP_WORDS = {
    "?",
    "-",
    "--",
    ".",
    "na",
    "n/a",
    "n.a.",
    "#n/a",
    "<na>",
    "nan",
    "nat",
    "null",
    "none",
    "missing",
}


def plain(cell: Any) -> Plain:
    """A cell as a built-in value. A date becomes its ISO text, and a duration its seconds."""
    if isinstance(cell, str):
        return str.__str__(cell)  # not a subclass
    if isinstance(cell, np.datetime64 | np.timedelta64):
        cell = cell.astype(f"{cell.dtype.kind}8[us]").item()
    if cell is None or type(cell).__name__ in ("NAType", "NaTType"):  # pandas need not be installed
        return None
    if isinstance(cell, bool | np.bool_):
        return bool(cell)
    if isinstance(cell, Integral):
        return int(cell)
    if isinstance(cell, Real | Decimal):
        return float(cell) if cell == cell else None
    if isinstance(cell, date | time):
        return cell.isoformat()
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    raise TypeError(f"each argument must be a string, a date or a number, not {type(cell).__name__}")


def meaning(cell: Plain) -> Plain | datetime:
    """The number or the moment that a text spells, or else the text without its margins.

    So 3, 3.0 and " 3" are equal, as are True and "true", and a blank is a gap.
    """
    if not isinstance(cell, str):
        return cell
    text = cell.strip()
    if _NUMBER.fullmatch(text):
        return int(text) if _WHOLE.fullmatch(text) else float(text)
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if _DATE.match(text):
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            return text
    return text or None


def is_gap(value: Plain | datetime) -> bool:
    """Whether a cell's meaning says "no value" among numbers or dates."""
    return value is None or (isinstance(value, str) and value.lower() in _GAP_WORDS)


def is_formatted(value: Plain | datetime) -> bool:
    """Whether a cell's meaning is a number written for people, such as "1,250" or "$3", which is ambiguous."""
    return isinstance(value, str) and bool(_FORMATTED.fullmatch(value))


def days(moment: datetime) -> float:
    """Days since 1970 began, in UTC if the moment has a zone."""
    since = moment - datetime(1970, 1, 1, tzinfo=UTC if moment.tzinfo else None)
    return float(since // timedelta(microseconds=1)) / 86_400e6
