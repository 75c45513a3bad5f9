"""Formats text and numbers for people, and parses the times that they type."""

import re
from datetime import UTC, datetime, timedelta

from geowatch.errors import BadInput

# Control characters, line separators, bidirectional overrides and lone surrogates.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_AGO = re.compile(r"([0-9]{1,5}(?:\.[0-9]+)?) ?([smhd])")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def printable(text: str | bytes, limit: int | None = None, *, newlines: bool = False) -> str:
    """Escape the characters that control a terminal, and cut the result to `limit` characters.

    Markup is not escaped: give the result to a widget as plain text.
    """
    if limit is not None:
        text = text[: 4 * limit + 4]
    if isinstance(text, bytes):
        text = text.decode("utf-8", "backslashreplace")

    def escape(match: re.Match[str]) -> str:
        return match[0] if newlines and match[0] == "\n" else match[0].encode("unicode_escape").decode()

    text = _UNSAFE.sub(escape, text)
    return text if limit is None or len(text) <= limit else text[: limit - 1] + "…"


def duration(seconds: float) -> str:
    """Format a duration: `45 s`, `6 min`, `2.5 h`, `3.0 d`."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    if seconds < 48 * 3600:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86400:.1f} d"


def compact(number: float) -> str:
    """Format a number in at most five characters: `0.4`, `950`, `12.3k`, `4.5M`."""
    for size, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(number) >= size * 0.9995:
            scaled = number / size
            return f"{scaled:.{0 if abs(scaled) >= 99.95 else 1}f}{suffix}"
    return f"{number:.{1 if abs(number) < 9.95 and number != int(number) else 0}f}"


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """Format a count with its noun: `1 cell`, `2,000 cells`."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def parse_moment(text: str, now: datetime) -> datetime:
    """Parse ISO 8601, or a time ago: `90s`, `15m`, `2h`, `7d`. A time without an offset is UTC."""
    text = text.strip()
    if ago := _AGO.fullmatch(text):
        return now - timedelta(seconds=float(ago[1]) * _SECONDS[ago[2]])
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise BadInput(
            f"{printable(text, 60)} is not a time: write 15m, 2h, 7d or 2030-01-01T02:00Z."
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
