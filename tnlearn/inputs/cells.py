"""What one cell of a table stands for, whichever type a reader gave it."""

import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from numbers import Integral, Real
from typing import Any
from uuid import UUID

import numpy as np

from tnlearn.inputs.dates import read_date, read_duration

Plain = bool | int | float | str | None
"""A cell as a model file holds it. None is a gap."""
Meaning = Plain | datetime | timedelta

_WHOLE = re.compile(r"[-+]?\d{1,30}")
_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|inf|infinity)", re.IGNORECASE)
_INTERVAL = re.compile(r"[(\[][-\w.]+, [-\w.]+[)\]]")
_FORMATTED = re.compile(r"[<>~(]?\s?[-+]?[$€£]?\s?[-+]?\d+([,.'\s]\d{3})*([.,]\d+)?\s?[%$€£]?\)?|\d+:\d\d")
_WITH_UNIT = re.compile(r"[-+]?[\d.,]*\d\s?([^\W\d_]{1,12}|°[CF]?)")
_GAP_WORDS = {
    *("?", "-", "--", ".", "na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "none", "missing"),
    *("#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"),  # a spreadsheet's errors
    *("0000-00-00", "0000-00-00 00:00:00"),  # MySQL's missing dates
}


def plain(cell: Any) -> Plain:
    """A cell as a built-in value. A date, a period or a duration becomes its text."""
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
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    if type(cell).__name__ == "Period":
        return plain(cell.start_time)
    is_interval = type(cell).__name__ == "Interval"  # as `pandas.cut` gives
    if is_interval or isinstance(cell, timedelta | Enum | UUID | tuple):
        return str(cell)
    raise TypeError(f"one is of type {type(cell).__name__}")


def meaning(cell: Plain, day_first: bool | None = None) -> Meaning:
    """The number, moment or duration that a text spells, or else the text without its margins.

    So 3, 3.0 and " 3" are equal, as are True and "true", and a blank is a gap. A time of day is a duration.
    `day_first` says how to read 01/03/2024; without it, that stays text.
    """
    if not isinstance(cell, str):
        return cell
    text = cell.strip()
    if not text:
        return None
    if _NUMBER.fullmatch(number := text.replace("\N{MINUS SIGN}", "-")):
        return int(number) if _WHOLE.fullmatch(number) else float(number)
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if moment := read_date(text, day_first):
        return moment
    if (duration := read_duration(text)) is not None:
        return duration
    if _INTERVAL.fullmatch(text):  # pandas writes whole ends as floats if the column has a gap
        return re.sub(r"\.0\b", "", text)
    return text


def is_gap(value: Meaning) -> bool:
    """Whether a cell's meaning says "no value" among numbers or dates."""
    return value is None or (isinstance(value, str) and value.lower() in _GAP_WORDS)


def is_formatted(value: Meaning) -> bool:
    """Whether a cell's meaning is a number written for people, such as "1,250" or "59:30", which is ambiguous."""
    return isinstance(value, str) and bool(_FORMATTED.fullmatch(value))


def unit_of(value: Meaning) -> str | None:
    """The "kg" of a cell whose meaning is the text "12 kg"."""
    found = isinstance(value, str) and _WITH_UNIT.fullmatch(value)
    return found[1] if found else None
