"""Degrees and dates as people and spreadsheets write them."""

import math
import re
from collections.abc import Callable
from datetime import datetime

from geowatch.feed.events import DateOrder, Unreadable
from geowatch.validation.fields import read_time
from geowatch.validation.rules import quoted

_DEGREES = re.compile(r"([NSEW]?) ?([-+]?(?:\d+\.?\d*|\.\d+)(?:E[-+]?\d+)?) ?°? ?([NSEW]?)", re.ASCII)
_AS_ASCII = str.maketrans({"−": "-", "–": "-", ",": "."})

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_COMPACT = re.compile(r"((?:19|20)\d{6})(\d{4}|\d{6})", re.ASCII)
_DATE = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?P<a>\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?(?P<mark>\. ?|[-/ ])"
    r"(?P<b>\d{1,2}|[a-z]{3,9})(?:st|nd|rd|th)?(?:[.,] ?|[-/ ])(?P<c>\d{4}|\d{1,2})"
    r"(?:(?:,? |t| at )(?P<hour>\d{1,2}):(?P<rest>\d{2}(?::\d{2}(?:[.,]\d+)?)?)"
    r" ?(?P<half>[ap]\.?m\.?)? ?(?P<zone>z|utc|gmt|[-+]\d{2}(?::?\d{2})?)?)?",
    re.ASCII,
)


def read_degrees(text: str, what: str, hemispheres: str) -> float:
    """`hemispheres` is `EW` or `NS`. A comma is a decimal mark: no coordinate has thousands."""
    try:
        degrees = float(text)
    except ValueError:
        degrees = _spelled_degrees(text.upper().translate(_AS_ASCII), hemispheres)
    if math.isfinite(degrees) and "_" not in text:
        return degrees
    raise Unreadable(f"the {what} is {quoted(text) if text else 'empty'}, not a number of degrees")


def _spelled_degrees(text: str, hemispheres: str) -> float:
    match = _DEGREES.fullmatch(text) if len(text) < 100 else None
    if match is None:
        return math.nan
    letter, degrees = match[1] + match[3], float(match[2])
    if not letter:
        return degrees
    if letter not in tuple(hemispheres) or degrees < 0:
        return math.nan
    return -degrees if letter == hemispheres[1] else degrees


def order_shown_by(text: str) -> DateOrder | None:
    """Whether the day or the month comes first, where this one date can tell."""
    match = _match(text)
    if match is None or not (match["a"] + match["b"]).isdigit() or len(match["a"]) > 2:
        return None
    first, second = int(match["a"]), int(match["b"])
    return "dmy" if first > 12 >= second else "mdy" if second > 12 >= first else None


def read_date(text: str, order: Callable[[str], DateOrder]) -> datetime:
    """`order` is asked only about a date such as 01/02/2024."""
    # As epoch milliseconds, 202401310830 would fall in 1976 and 20240131083000 in 2611.
    compact = _COMPACT.fullmatch(text)
    if time := read_time(f"{compact[1]}T{compact[2]}" if compact else text):
        return time
    if match := _match(text):
        try:
            year, month, day = _calendar(match, order)
            if time := read_time(f"{year:04}-{month:02}-{day:02}{_clock(match)}"):
                return time
        except ValueError:
            pass
    shown = quoted(text) if text else "empty"
    raise Unreadable(f"the time is {shown}; write it as 2024-01-31T08:30:00Z, or in epoch seconds")


def _match(text: str) -> re.Match[str] | None:
    return _DATE.fullmatch(" ".join(text.lower().split())) if len(text) < 100 else None


def _calendar(match: re.Match[str], order: Callable[[str], DateOrder]) -> tuple[int, int, int]:
    a, b, c = match["a"], match["b"], match["c"]
    if a.isdigit() and len(a) > 2:
        return int(a), _month(b), int(c)
    if not (a + b).isdigit():
        day_first = a.isdigit()
    else:
        # Dates with dots have the day first everywhere.
        day_first = int(a) == int(b) or "." in match["mark"] or order(match[0]) == "dmy"
    day, month = (a, b) if day_first else (b, a)
    return int(c) if len(c) == 4 else datetime.strptime(c, "%y").year, _month(month), int(day)


def _month(text: str) -> int:
    return int(text) if text.isdigit() else [name.startswith(text) for name in _MONTHS].index(True) + 1


def _clock(match: re.Match[str]) -> str:
    if match["hour"] is None:
        return ""
    hour = int(match["hour"])
    if match["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(hour)
        hour = hour % 12 + 12 * match["half"].startswith("p")
    return f"T{hour:02}:{match['rest']}{(match['zone'] or '').upper()}"
