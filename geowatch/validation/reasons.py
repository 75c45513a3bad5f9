"""Reasons for misplaced coordinates that say what the mistake looks like."""

import math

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
