"""Dates, times and durations as people and programs write them."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_NUMBERS = {name[:end]: number for number, name in enumerate(_MONTHS, 1) for end in (3, 4, None)}

_CLOCK = r"(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>\d\d(?:\.\d+)?))?\s?(?P<half>[ap]m)?"
_TIME = rf"(?:(?:T|,? ){_CLOCK}\s?(?P<zone>Z|UTC|GMT|[-+]\d\d:?\d\d)?)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_MONTH = rf"(?P<month>{'|'.join(_MONTH_NUMBERS)})\.?"
# A code such as 45-67-89 or 4711-01 has the shape of a date, and only its numbers tell that it is none.
_TO_12, _TO_31, _MODERN = r"(?:0?[1-9]|1[0-2])", r"(?:0?[1-9]|[12]\d|3[01])", r"(?:1[6-9]|2[01])\d\d"
_DAY, _YEAR = rf"(?P<day>{_TO_31})(?:st|nd|rd|th|\.)?", r"(?P<year>\d{4}|\d\d)"
_FORMS = (
    rf"(?P<day>{_TO_31})[-/.](?P<month>{_TO_31})[-/.](?P<year>\d{{4}})",  # or the month first
    rf"(?P<year>\d{{4}})[-/.](?P<month>{_TO_12})[-/.](?P<day>{_TO_31})",
    rf"(?P<year>{_MODERN})-(?P<month>0[1-9]|1[0-2])",
    rf"{_MONTH},?[- ]?(?P<year>{_MODERN}|\d\d)",
    rf"{_WEEKDAY}{_DAY}[- ]?{_MONTH},?[- ]?{_YEAR}",
    rf"{_WEEKDAY}{_MONTH} {_DAY},? {_YEAR}",
    # A year of two digits, at either end. With dots all three have two, unlike a version such as 1.2.10.
    rf"(?=\d+[-/]|\d\d\.\d\d\.)(?:\d\d?[-/.]{_TO_12}|{_TO_12}[-/.]{_TO_31})[-/.](?P<year>\d\d)",
)
_DATES = [re.compile(form + _TIME, re.IGNORECASE) for form in _FORMS]
_YEAR_LAST = _DATES[0]
# All forms without their groups' names. One match then rules out each of a million identifiers.
_ANY_DATE = re.compile(re.sub(r"P<\w+>", ":", f"(?:{'|'.join(_FORMS)}){_TIME}"), re.IGNORECASE)
_ISO = re.compile(r"\d{4}-\d\d-\d\d")
_DURATION = re.compile(rf"(?:(?P<days>-?\d{{1,8}}) days?,? ?\+?)?(?:{_CLOCK})?", re.IGNORECASE)


def looks_like_date(text: str) -> bool:
    """Whether a text has the form of a date, though it may be ambiguous or impossible, as 30/02/24 is."""
    return bool(_ANY_DATE.fullmatch(text))


def is_day_first(texts: Iterable[str]) -> bool | None:
    """Whether the dates such as 01/03/2024 among `texts` have the day first. None if no date tells, or they differ."""
    pairs = [(int(found["day"]), int(found["month"])) for found in map(_YEAR_LAST.fullmatch, texts) if found]
    orders = {first > second for first, second in pairs if min(first, second) <= 12 < max(first, second)}
    return orders.pop() if len(orders) == 1 else None


def read_date(text: str, day_first: bool | None) -> datetime | None:
    """The moment that a text spells, or None if it spells none or could mean two.

    A year of two digits is ambiguous. So is 01/03/2024, unless `day_first` is given.
    """
    if _ISO.match(text):
        with suppress(ValueError):  # it may have another form of time, such as 2:30 PM
            return datetime.fromisoformat(text)
    if not looks_like_date(text):
        return None
    found = next(filter(None, (form.fullmatch(text) for form in _DATES)))
    if len(found["year"]) < 4:
        return None
    day = int(found.groupdict().get("day") or 1)
    month = _MONTH_NUMBERS.get(found["month"].lower()) or int(found["month"])
    if found.re is _YEAR_LAST:
        day_first = is_day_first([text]) if day_first is None else day_first
        if day_first is None and day != month:
            return None
        if not day_first:
            day, month = month, day
    zone = found["zone"] or ""
    offset = "Z" if zone.isalpha() else zone
    try:
        return datetime.fromisoformat(f"{found['year']}-{month:02}-{day:02}T00{offset}") + _clock(found)
    except (ValueError, OverflowError):
        return None


def read_duration(text: str) -> timedelta | None:
    """The duration or time of day that a text spells, such as "2 days 08:30:00", "8:30" or "8:30 PM"."""
    found = _DURATION.fullmatch(text)
    if not found or (_clock(found) > timedelta(hours=24) and not found["second"]):  # 59:30 may be minutes
        return None
    return timedelta(int(found["days"] or 0)) + _clock(found)


def are_seasons(texts: list[str]) -> bool:
    """Whether there are several texts, and each names two years in a row, as 2009-10 does. Those are no months."""
    years = (re.fullmatch(r"\d\d(\d\d)-(\d\d)", text) for text in texts)
    return all(found and int(found[2]) == int(found[1]) + 1 for found in years) and len(set(texts)) > 1


def may_be_minutes(texts: list[str]) -> str | None:
    """A text such as 3:45 that stands beside one such as 1:02:03, as among the lengths of videos."""
    if not any(re.fullmatch(r"\d+:\d\d:\d\d", text) for text in texts):
        return None
    return next((text for text in texts if re.fullmatch(r"\d:\d\d", text)), None)


def _clock(found: re.Match[str]) -> timedelta:
    hour, minute, second = (float(found[name] or 0) for name in ("hour", "minute", "second"))
    if half := found["half"]:
        hour = hour % 12 + (12 if half.lower() == "pm" else 0)
    return timedelta(hours=hour, minutes=minute, seconds=second)


def days(moment: datetime) -> float:
    """Days since 1970 began, in UTC if the moment has a zone."""
    since = moment - datetime(1970, 1, 1, tzinfo=UTC if moment.tzinfo else None)
    return float(since // timedelta(microseconds=1)) / 86_400e6
