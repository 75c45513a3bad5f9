"""The rules' ids, and how one fails."""

import json
import math
from typing import NamedTuple

from geowatch.text import printable

_MERCATOR_REACH = 20_100_000


def _spelled(lon: float, lat: float) -> str:
    return f"lon {lon:.10g}, lat {lat:.10g}"


def in_range(lon: float, lat: float) -> bool:
    """False for NaN."""
    return -180 <= lon <= 180 and -90 <= lat <= 90


def out_of_range(lon: float, lat: float) -> str:
    if not (math.isfinite(lon) and math.isfinite(lat)):
        return "a coordinate is not finite (NaN or infinity)"
    reason = f"{_spelled(lon, lat)} is out of range (±180, ±90)"
    if in_range(lat, lon):
        return f"{reason}: the axes look swapped; longitude comes first"
    if 180 < lon <= 360 and abs(lat) <= 90:
        return f"{reason}: it looks like a longitude from 0 to 360"
    if 1000 < max(abs(lon), abs(lat)) < _MERCATOR_REACH:
        return f"{reason}: it looks like metres in a projected CRS"
    return reason


def outside(lon: float, lat: float, *, inside_if_swapped: bool) -> str:
    if lon == 0 and lat == 0:
        return "no operating area covers (0, 0): it looks like a missing GPS fix (null island)"
    reason = f"no operating area covers {_spelled(lon, lat)}"
    return f"{reason}: the axes look swapped; longitude comes first" if inside_if_swapped else reason


def partly_outside(lon: float, lat: float) -> str:
    return f"the operating areas cover only part of the geometry near {_spelled(lon, lat)}"


class Failure(NamedTuple):
    rule: str
    reason: str
    """One short printable line."""


class InvalidEvent(Exception):
    """Raised where a failed rule leaves nothing more to read."""

    def __init__(self, rule: str, reason: str) -> None:
        super().__init__(reason)
        self.failure = Failure(rule, reason)


def quoted(value: object) -> str:
    """A piece of an event, short and harmless enough for a reason."""
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list):
        return "an array"
    if isinstance(value, str):
        return f'"{printable(value, 60)}"'
    return printable(json.dumps(value), 60)
