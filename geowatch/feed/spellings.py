"""Parses degrees and dates as people and spreadsheets write them."""

import contextlib
import math
import re
from collections.abc import Callable
from datetime import date, datetime
from functools import lru_cache

from geowatch.errors import BadInput
from geowatch.feed.events import DateOrder, Unreadable
from geowatch.text import printable
from geowatch.validation.fields import read_time
from geowatch.validation.rules import quoted

_DEGREES = re.compile(r"([NSEW]?) ?([-+]?(?:\d+\.?\d*|\.\d+)(?:E[-+]?\d+)?) ?°? ?([NSEW]?)", re.ASCII)
_AS_ASCII = str.maketrans({"−": "-", "–": "-", ",": "."})

_HEMISPHERE_WORDS = {
    word + ending: word[0] for word in ("NORTH", "SOUTH", "EAST", "WEST") for ending in ("", "ERN")
}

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
    """Parse a coordinate. `hemispheres` is `EW` or `NS`. A comma is always a decimal mark."""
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


def hemisphere_letters(text: str) -> str:
    """Parse the cell of a hemisphere column, such as `S`, `west` or `SW`. A number gives no letters."""
    if _DEGREES.fullmatch(text) and text[0] not in "NSEW" and text[-1].isdigit():
        return ""
    letters = _HEMISPHERE_WORDS.get(text.upper(), text.upper())
    if not re.fullmatch("[NS]|[NS]?[EW]", letters):
        raise Unreadable(f"the hemisphere is {quoted(text) if text else 'empty'}, not N, S, E or W")
    return letters


def in_hemisphere(degrees: float, letters: str, what: str, hemispheres: str) -> float:
    """Give a coordinate the sign of its hemisphere, if `letters` has one for its axis."""
    positive, negative = (letter in letters for letter in hemispheres)
    if positive and (negative or degrees < 0):
        raise Unreadable(f"the {what} {degrees:g} does not agree with the hemisphere {hemispheres[0]}")
    return -abs(degrees) if negative else degrees


def order_shown_by(text: str) -> DateOrder | None:
    """Return whether the day or the month comes first, or None if this date does not show it."""
    match = _match(text)
    if match is None or not (match["a"] + match["b"]).isdigit() or len(match["a"]) > 2:
        return None
    first, second = int(match["a"]), int(match["b"])
    return "dmy" if first > 12 >= second else "mdy" if second > 12 >= first else None


def read_date(text: str, order: Callable[[str], DateOrder]) -> datetime:
    """Parse a date with an optional time. `order` is called only for a date such as 01/02/2024."""
    # As epoch milliseconds, 202401310830 would fall in 1976 and 20240131083000 in 2611.
    compact = _COMPACT.fullmatch(text)
    if time := read_time(f"{compact[1]}T{compact[2]}" if compact else text):
        return time
    if match := _match(text):
        with contextlib.suppress(ValueError):
            if time := read_time(f"{_calendar_date(match, order)}{_iso_time(match)}"):
                return time
    shown = quoted(text) if text else "empty"
    raise Unreadable(
        f"the time is {shown}; write it as 2024-01-31T08:30:00Z or in epoch seconds, or pass --no-time"
    )


def _match(text: str) -> re.Match[str] | None:
    return _DATE.fullmatch(" ".join(text.lower().split())) if len(text) < 100 else None


def _calendar_date(match: re.Match[str], order: Callable[[str], DateOrder]) -> date:
    a, b, c = match.group("a", "b", "c")
    numeric = (a + b).isdigit()
    month, year = "%m" if numeric else "%b", "%Y" if len(c) == 4 else "%y"
    if a.isdigit() and len(a) > 2:
        return _strptime((a, b, c), f"%Y {month} %d")
    # A date with dots has the day first in every country.
    day_first = a.isdigit() and (
        not numeric or int(a) == int(b) or "." in match["mark"] or order(match[0]) == "dmy"
    )
    return _strptime((a, b, c), f"%d {month} {year}" if day_first else f"{month} %d {year}")


@lru_cache(1024)
def _strptime(parts: tuple[str, ...], layout: str) -> date:
    """Parse a date in one layout. A lenient parser would swap the day and the month without a warning."""
    day = datetime.strptime(" ".join(part if part.isdigit() else part[:3] for part in parts), layout).date()
    if not all(part.isdigit() or f"{day:%B}".lower().startswith(part) for part in parts):
        raise ValueError("not an English month name")
    return day


def _iso_time(match: re.Match[str]) -> str:
    if match["hour"] is None:
        return ""
    hour, half = match.group("hour", "half")
    hour = datetime.strptime(f"{hour}{half[0]}m", "%I%p").hour if half else int(hour)
    return f"T{hour:02}:{match['rest']}{(match['zone'] or '').upper()}"


def ambiguous_date(file: str, text: str) -> BadInput:
    return BadInput(
        f"{file}: in {printable(text)} the day could come first, or the month. "
        "Say which with --date-order dmy or --date-order mdy."
    )
