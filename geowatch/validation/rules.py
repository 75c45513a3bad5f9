"""Defines a rule's failure, and the wording of its reason."""

import json
import math
from typing import NamedTuple

from geowatch.text import printable

_MERCATOR_MAX_METRES = 20_100_000
_AIS_NO_LON, _AIS_NO_LAT = 181, 91
_SWAPPED = "the axes look swapped; longitude comes first"

AT_NULL_ISLAND = "the position is (0, 0): it looks like a missing GPS fix (null island)"


class Failure(NamedTuple):
    rule: str
    reason: str
    """One short printable line."""

    @property
    def axes_look_swapped(self) -> bool:
        return self.reason.endswith(_SWAPPED)


class InvalidEvent(Exception):
    """A failed rule that ends the checks of an event."""

    def __init__(self, rule: str, reason: str) -> None:
        super().__init__(reason)
        self.failure = Failure(rule, reason)


def _format_position(lon: float, lat: float) -> str:
    return f"lon {lon:.10g}, lat {lat:.10g}"


def in_range(lon: float, lat: float) -> bool:
    """Return whether a position is within ±180° and ±90°. NaN is not."""
    return -180 <= lon <= 180 and -90 <= lat <= 90


def looks_swapped(lon: float, lat: float) -> bool:
    """Return whether only swapping brings a position into range. A placeholder for no fix does not count."""
    return not in_range(lon, lat) and in_range(lat, lon) and lat != _AIS_NO_LAT and lon != 0


def out_of_range(lon: float, lat: float) -> str:
    if not (math.isfinite(lon) and math.isfinite(lat)):
        return "a coordinate is not finite (NaN or infinity)"
    reason = f"{_format_position(lon, lat)} is out of range (±180, ±90)"
    if lon == _AIS_NO_LON or lat == _AIS_NO_LAT:
        return f'{reason}: in AIS, longitude 181 and latitude 91 mean "not available"'
    if looks_swapped(lon, lat):
        return f"{reason}: {_SWAPPED}"
    if 180 < lon <= 360 and abs(lat) <= 90:
        return f"{reason}: it looks like a longitude from 0 to 360"
    if 1000 < max(abs(lon), abs(lat)) < _MERCATOR_MAX_METRES:
        return f"{reason}: it looks like metres in a projected CRS"
    return reason


def outside(lon: float, lat: float, *, inside_if_swapped: bool) -> str:
    if lon == 0 and lat == 0:
        return "no operating area covers (0, 0): it looks like a missing GPS fix (null island)"
    reason = f"no operating area covers {_format_position(lon, lat)}"
    return f"{reason}: {_SWAPPED}" if inside_if_swapped else reason


def partly_outside(lon: float, lat: float) -> str:
    return f"the operating areas cover only part of the geometry near {_format_position(lon, lat)}"


def quoted(value: object) -> str:
    """Return a value from an event as short, printable text for a reason."""
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list):
        return "an array"
    if isinstance(value, str):
        return f'"{printable(value, 60)}"'
    return printable(json.dumps(value), 60)
