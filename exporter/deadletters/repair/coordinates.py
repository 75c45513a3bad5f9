"""Moves every coordinate of an event. The geometry keeps its encoding, so consumers can still read it."""

import base64
import copy
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, Literal

import msgspec
import numpy as np
import shapely

from geowatch.config.rules import RuleSettings
from geowatch.validation.codecs.json import parse
from geowatch.validation.fields import crs_name, find, is_wgs84
from geowatch.validation.geometry.encodings import read_geometry
from geowatch.validation.geometry.reading import ParsedGeometry
from geowatch.validation.rules import InvalidEvent

Move = Callable[[Any, Any], tuple[Any, Any]]
"""Takes the first two ordinates of a position, and returns the new ones."""

WGS84 = 4326
_WKB_FLAVORS: tuple[Literal["extended", "iso"], ...] = ("extended", "iso")
_EWKT = re.compile(r"SRID=(-?[0-9]{1,10})\s*;", re.IGNORECASE)
_HEX = re.compile(r"(0[xX]|\\x)?((?:[0-9a-fA-F]{2})+)")


class CannotRepair(Exception):
    """The event cannot be read, or cannot hold the change."""


def move_event(event: dict[str, Any], rules: RuleSettings, move: Move, *, reprojects: bool = False) -> bool:
    """Move the event's position in place, and return whether it has one.

    With `reprojects`, every CRS that the event names becomes WGS 84.
    """
    values = [find(event, path) for path in rules.place_fields]
    if None in values:
        return False
    moved = move(*values) if len(values) == 2 else [_Mover(rules, move, reprojects).geometry(values[0])]
    changes = dict(zip(rules.place_fields, moved, strict=True))
    if reprojects and (crs := find(event, rules.crs_field)) is not None and not is_wgs84(crs):
        changes[rules.crs_field] = WGS84 if isinstance(crs, int) else f"EPSG:{WGS84}"
    for path, value in changes.items():
        parent, _, name = path.rpartition(".")
        (find(event, parent) if parent else event)[name] = value
    return True


def first_position(event: dict[str, Any], rules: RuleSettings) -> tuple[float, float] | None:
    """Return the event's first position as it is written, even if that is out of range."""
    positions = []

    def record(x: Any, y: Any) -> tuple[Any, Any]:
        positions.append((float(x), float(y)))
        return x, y

    try:
        move_event(copy.deepcopy(event), rules, record)
    except (CannotRepair, TypeError, ValueError, OverflowError):
        return None
    return positions[0] if positions else None


def declared_crs(event: dict[str, Any], rules: RuleSettings) -> object:
    """Return the CRS that the event or its geometry names, or None if that is only WGS 84."""
    names = [find(event, rules.crs_field)]
    geometry = None if rules.lon_field else find(event, rules.geometry_field)
    if isinstance(geometry, dict):
        names += [geometry.get("crs"), geometry.get("srid")]
        geometry = geometry.get("wkb")
    if isinstance(geometry, str):
        names.append(_crs_in_text(geometry.strip(), rules))
    return next((crs_name(name) for name in names if name and not is_wgs84(name)), None)


def _crs_in_text(text: str, rules: RuleSettings) -> object:
    if srid := _EWKT.match(text):
        return max(int(srid[1]), 0)
    try:
        if text.startswith("{"):
            return find(parse(text.encode(errors="replace"), rules), "crs")
        return int(shapely.get_srid(_read_text(text, rules)))
    except (InvalidEvent, CannotRepair):
        return None


def _read_text(text: str, rules: RuleSettings) -> shapely.Geometry:
    """Read WKT or WKB within the limits of the rules."""
    try:
        place = read_geometry(text, ParsedGeometry(rules))
    except InvalidEvent as error:
        raise CannotRepair(error.failure.reason) from None
    return shapely.Point(place) if isinstance(place, tuple) else place


class _Mover:
    """Returns a moved copy of one geometry."""

    def __init__(self, rules: RuleSettings, move: Move, reprojects: bool) -> None:
        self._rules, self._move, self._reprojects = rules, move, reprojects
        self._moved: list[tuple[Any, Any]] = []

    def geometry(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(value.strip())
        if not isinstance(value, dict):
            raise CannotRepair("the geometry is not GeoJSON, WKT or WKB")
        return self._debezium(value) if "wkb" in value and "type" not in value else self._geojson(value)

    def _position(self, x: Any, y: Any) -> tuple[Any, Any]:
        if len(self._moved) >= self._rules.max_vertices:
            raise CannotRepair("the geometry has too many vertices")
        if not all(type(ordinate) in (int, float, Decimal) for ordinate in (x, y)):
            raise CannotRepair("a coordinate is not a number")
        self._moved.append(self._move(x, y))
        return self._moved[-1]

    def _geojson(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise CannotRepair("the geometry is not GeoJSON")
        moved, first = dict(value), len(self._moved)
        if value.get("type") == "Feature":
            moved["geometry"] = self._geojson(value.get("geometry"))
        elif isinstance(value.get("geometries"), list):
            moved["geometries"] = [self._geojson(member) for member in value["geometries"]]
        else:
            moved["coordinates"] = self._coordinates(value.get("coordinates"))
        if isinstance(box := value.get("bbox"), list) and len(box) >= 4 and len(self._moved) > first:
            xs, ys = zip(*self._moved[first:], strict=True)
            half = len(box) // 2
            moved["bbox"] = [min(xs), min(ys), *box[2:half], max(xs), max(ys), *box[half + 2 :]]
        if self._reprojects:
            moved.pop("crs", None)
        return moved

    def _coordinates(self, items: Any) -> list[Any]:
        if not isinstance(items, list):
            raise CannotRepair("the geometry has no array of coordinates")
        if len(items) >= 2 and not isinstance(items[0], list):
            return [*self._position(*items[:2]), *items[2:]]
        return [self._coordinates(item) for item in items]

    def _debezium(self, value: dict[str, Any]) -> dict[str, Any]:
        moved = value | {"wkb": self.geometry(value["wkb"])}
        if value.get("x") is not None and value.get("y") is not None:
            moved["x"], moved["y"] = self._position(value["x"], value["y"])
        if self._reprojects and value.get("srid"):
            moved["srid"] = WGS84
        return moved

    def _text(self, text: str) -> str:
        if text.startswith("{"):
            try:
                embedded = parse(text.encode(errors="replace"), self._rules)
            except InvalidEvent as error:
                raise CannotRepair(error.failure.reason) from None
            return msgspec.json.encode(self._geojson(embedded)).decode()
        geometry = _read_text(text, self._rules)
        if shapely.has_m(geometry):
            raise CannotRepair("the geometry has measures (M), which would be lost")
        if shapely.is_empty(geometry):
            return text
        moved = shapely.transform(geometry, self._vertices, include_z=bool(shapely.has_z(geometry)))
        if "(" in text:
            return self._wkt(moved, text)
        return self._wkb(moved, int(shapely.get_srid(geometry)), text)

    def _vertices(self, vertices: Any) -> Any:
        return np.array([[*self._position(x, y), *rest] for x, y, *rest in vertices.tolist()])

    def _wkt(self, geometry: shapely.Geometry, original: str) -> str:
        srid = _EWKT.match(original)
        prefix = "" if srid is None else f"SRID={WGS84};" if self._reprojects else srid[0]
        return prefix + shapely.to_wkt(geometry, rounding_precision=-1)

    def _wkb(self, geometry: shapely.Geometry, srid: int, original: str) -> str:
        digits = _HEX.fullmatch(original)
        if digits:
            old = bytes.fromhex(digits[2])
        else:
            old = base64.b64decode(original.replace("-", "+").replace("_", "/") + "==")
        geometry = shapely.set_srid(geometry, WGS84 if srid and self._reprojects else srid)
        # The new bytes must have the header of the old, and that shows which dialect of WKB it is.
        for flavor in _WKB_FLAVORS[:1] if srid else _WKB_FLAVORS:
            new = shapely.to_wkb(geometry, byte_order=old[0] % 2, include_srid=bool(srid), flavor=flavor)
            if new[:5] == old[:5] and len(new) == len(old):
                break
        else:
            raise CannotRepair("this dialect of WKB can be read, but not written")
        if digits is None:
            return base64.b64encode(new).decode()
        return (digits[1] or "") + (new.hex() if digits[2].islower() else new.hex().upper())
