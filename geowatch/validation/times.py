"""Times as producers write them."""

import re
from datetime import UTC, datetime, timedelta

MAX_EPOCH = 1e14
"""Milliseconds up to the year 5138. Larger numbers are microseconds, or no time."""
MIN_EPOCH = -1e13
_MAX_SECONDS = 1e11
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_NUMBER = re.compile(r"-?[0-9]{9,14}(\.[0-9]+)?")
_ORDINAL = re.compile(r"([0-9]{4})-([0-9]{3})(?![0-9])")
# What `datetime.fromisoformat` lacks: a spelling, what to read in its place, and the time this leaves out.
_RESPELLINGS = (
    (re.compile(r"\[[\w/+-]+\]$"), "", timedelta()),
    (re.compile(r" ?(z|Z|UTC|GMT)$"), "Z", timedelta()),
    (re.compile(r" (?=[+-][0-9]{2}:?[0-9]{2}$)"), "", timedelta()),
    (re.compile(r"(?<=[Tt ][0-9]{2}:[0-9]{2}:)60"), "59", timedelta(seconds=1)),
    (re.compile(r"(?<=[Tt ])24(?=:00(:00(\.0+)?)?($|[Z+-]))"), "00", timedelta(days=1)),
)


def read_time(value: object) -> datetime | None:
    """From ISO 8601, or epoch seconds or milliseconds. A time without an offset stays without."""
    if type(value) is int or type(value) is float:
        return _from_epoch(value)
    if not isinstance(value, str):
        return None
    if _NUMBER.fullmatch(value) and (time := _from_epoch(float(value))):
        return time
    try:
        return datetime.fromisoformat(value)
    except ValueError:
        return _from_rarer_iso(value.strip()) if len(value) < 100 else None


def _from_epoch(number: float) -> datetime | None:
    if not MIN_EPOCH < number < MAX_EPOCH:
        return None
    return _EPOCH + timedelta(seconds=number if -_MAX_SECONDS / 10 < number < _MAX_SECONDS else number / 1000)


def _from_rarer_iso(text: str) -> datetime | None:
    if not text[:4].isdigit():
        return None
    left_out = timedelta()
    for spelling, instead, difference in _RESPELLINGS:
        text, found = spelling.subn(instead, text, count=1)
        left_out += found * difference
    try:
        if ordinal := _ORDINAL.match(text):
            day = datetime.strptime(ordinal[0], "%Y-%j").date()
            if day.year != int(ordinal[1]):
                return None
            text = day.isoformat() + text[ordinal.end() :]
        return datetime.fromisoformat(text) + left_out
    except (ValueError, OverflowError):
        return None
