"""A point in the past, as people type it."""

import re
from datetime import UTC, datetime, timedelta

from geowatch.errors import BadInput
from geowatch.text import printable

_AGO = re.compile(r"([0-9]{1,5}(?:\.[0-9]+)?) ?([smhd])")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_moment(text: str, now: datetime) -> datetime:
    """`90s`, `15m`, `2h` or `7d` ago, or ISO 8601. A time without an offset is UTC, like those shown."""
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
