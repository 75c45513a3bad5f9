"""Reads GeoJSON strictly, as RFC 7946 defines it. shapely's `shape()` accepts much more."""

import math
import struct
from array import array
from itertools import chain
from typing import Any

from geowatch.validation.fields import is_number
from geowatch.validation.geometry import reading as wkb
from geowatch.validation.geometry.reading import ParsedGeometry, Place, Position, build_geometry, unreadable
from geowatch.validation.rules import quoted

_CODES = {
    "Point": wkb.POINT,
    "LineString": wkb.LINE,
    "Polygon": wkb.POLYGON,
    "MultiPoint": wkb.MULTIPOINT,
    "MultiLineString": wkb.MULTILINE,
    "MultiPolygon": wkb.MULTIPOLYGON,
    "GeometryCollection": wkb.COLLECTION,
}
_NUMBERS = {int, float}
_NATIVE_ORDER = struct.pack("=H", 1)[:1]
_count = struct.Struct("=I").pack


def read_geojson(value: dict[str, Any], parsed: ParsedGeometry) -> Place:
    if value.get("type") == "Feature":
        value = _geometry_of(value, parsed)
    if value.get("type") == "Point" and value.get("coordinates"):
        _check_members(value, parsed)
        return read_pair(value["coordinates"], parsed)
    # One call with WKB builds a geometry several times faster than shapely's constructors do.
    return build_geometry("GeoJSON", _geometry(value, parsed))


def read_pair(position: Any, parsed: ParsedGeometry) -> Position:
    lon, lat = _ordinates([position], parsed)
    return lon, lat


def _geometry_of(feature: dict[str, Any], parsed: ParsedGeometry) -> dict[str, Any]:
    _check_members(feature, parsed)
    for member in ("geometry", "properties"):
        if not isinstance(feature.get(member, ...), dict | None):
            raise unreadable(f'a Feature needs a "{member}" member that is an object or null')
    if "id" in feature and not (isinstance(feature["id"], str) or is_number(feature["id"])):
        raise unreadable(f"a Feature's id is a string or a number, not {quoted(feature['id'])}")
    geometry: dict[str, Any] | None = feature["geometry"]
    return {"type": "GeometryCollection", "geometries": []} if geometry is None else geometry


def _check_members(value: dict[str, Any], parsed: ParsedGeometry) -> None:
    parsed.check_crs("the geometry's own crs", value.get("crs"))
    box = value.get("bbox")
    if box is not None and not (type(box) is list and len(box) in (4, 6, 8) and all(map(is_number, box))):
        raise unreadable("a bbox is an array of two numbers for each dimension")


def _geometry(value: Any, parsed: ParsedGeometry) -> bytes:
    if not isinstance(value, dict):
        raise unreadable(f"a geometry is an object, not {quoted(value)}")
    kind = value.get("type")
    if not isinstance(kind, str) or kind not in _CODES:
        what = "has no type" if kind is None else f"has the type {quoted(kind)}"
        raise unreadable(f"the geometry {what}; GeoJSON's are {', '.join(_CODES)}")
    _check_members(value, parsed)
    member = "geometries" if _CODES[kind] == wkb.COLLECTION else "coordinates"
    if type(value.get(member)) is not list:
        raise unreadable(f'a {kind} needs an array of "{member}"')
    return _encode(_CODES[kind], value[member], parsed)


def _encode(code: int, items: Any, parsed: ParsedGeometry) -> bytes:
    if type(items) is not list:
        raise unreadable(f"the coordinates are nested wrongly for the type: {quoted(items)} is no array")
    head = _NATIVE_ORDER + _count(code)
    if not items:
        parsed.count(0)
        return head + (struct.pack("=2d", math.nan, math.nan) if code == wkb.POINT else _count(0))
    if code == wkb.POINT:
        return head + _ordinates([items], parsed).tobytes()
    if code == wkb.LINE:
        body = [_ordinates(items, parsed).tobytes()]
        if len(items) < 2:
            raise unreadable("a line needs at least two positions")
    elif code == wkb.POLYGON:
        body = [_ring(ring, parsed) for ring in items]
    elif code == wkb.COLLECTION:
        body = [_geometry(member, parsed) for member in items]
    elif [] in items:
        raise unreadable("a part of a multi-part geometry has no coordinates")
    else:
        body = [_encode(code - 3, part, parsed) for part in items]
    return b"".join([head, _count(len(items)), *body])


def _ring(positions: Any, parsed: ParsedGeometry) -> bytes:
    if type(positions) is not list:
        raise unreadable(f"a ring is an array of positions, not {quoted(positions)}")
    flat = _ordinates(positions, parsed)
    if len(positions) < 4:
        raise unreadable(f"a ring needs at least four positions, not {len(positions)}")
    if flat[:2] != flat[-2:]:
        raise unreadable("a ring is not closed: its last position must repeat its first")
    return _count(len(positions)) + flat.tobytes()


def _ordinates(positions: list[Any], parsed: ParsedGeometry) -> "array[float]":
    """Return a flat array of longitude, latitude, longitude, and so on."""
    parsed.count(len(positions))
    for position in positions:
        if type(position) is not list or len(position) < 2:
            raise unreadable("a position is an array of two or more numbers; check the nesting for the type")
    numbers = list(chain.from_iterable(positions))
    if not _NUMBERS.issuperset(map(type, numbers)):
        invalid = next(number for number in numbers if not is_number(number))
        raise unreadable(f"a coordinate is {quoted(invalid)}, not a number")
    try:
        flat = array("d", numbers)
    except OverflowError:
        parsed.finite = False
        return array("d", [math.inf, math.inf] * len(positions))
    parsed.finite &= all(map(math.isfinite, flat))
    if len(flat) > 2 * len(positions):
        return array("d", [ordinate for position in positions for ordinate in position[:2]])
    return flat
