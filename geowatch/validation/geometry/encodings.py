"""Detects a geometry's encoding, and calls the reader for it."""

import base64
import re
from typing import Any

from geowatch.config.rules import PARSE
from geowatch.validation.codecs.json import parse
from geowatch.validation.fields import as_degrees, find
from geowatch.validation.geometry.geojson import read_geojson, read_pair
from geowatch.validation.geometry.reading import ParsedGeometry, Place, unreadable
from geowatch.validation.geometry.wellknown import read_wkb, read_wkt
from geowatch.validation.rules import InvalidEvent, quoted

_HEX = re.compile(r"(?:0[xX]|\\x)?([0-9a-fA-F]+)")
_BASE64 = re.compile(r"[A-Za-z0-9+/_\r\n-]{12,}={0,2}")


def place_of(event: dict[str, Any], parsed: ParsedGeometry) -> Place:
    """Read an event's geometry from the field, or the pair of fields, that the settings name."""
    paths = parsed.limits.place_fields
    values = [find(event, path) for path in paths]
    if None in values:
        raise unreadable(f"there is no geometry: {quoted(paths[values.index(None)])} is missing or null")
    if len(values) == 1:
        return read_geometry(values[0], parsed)
    return read_pair(list(map(as_degrees, values)) if parsed.limits.quoted_degrees else values, parsed)


def read_geometry(value: Any, parsed: ParsedGeometry) -> Place:
    """Read any encoding. Raise `InvalidEvent` for a geometry that is unreadable or past a limit."""
    if isinstance(value, str):
        return _read_text(value.strip(), parsed)
    if not isinstance(value, dict):
        raise unreadable(f"the geometry is {quoted(value)}, not GeoJSON, WKT or WKB")
    if "wkb" not in value or "type" in value:
        return read_geojson(value, parsed)
    parsed.check_crs("the geometry's SRID", value.get("srid"))
    data = _binary(value["wkb"]) if isinstance(value["wkb"], str) else None
    if data is None:
        raise unreadable(f'the "wkb" member is {quoted(value["wkb"])}, not base64 or hex')
    return read_wkb(data, parsed)


def _read_text(text: str, parsed: ParsedGeometry) -> Place:
    if text.startswith("{"):
        return read_geojson(_embedded_json(text, parsed), parsed)
    if (data := _binary(text)) is not None:
        return read_wkb(data, parsed)
    if "(" in text or text[-5:].upper() == "EMPTY":
        return read_wkt(text, parsed)
    raise unreadable(f"the geometry {quoted(text)} is not GeoJSON, WKT, or WKB in hex or base64")


def _embedded_json(text: str, parsed: ParsedGeometry) -> Any:
    """Parse GeoJSON that was sent as a string, such as the result of `ST_AsGeoJSON`."""
    try:
        return parse(text.encode(errors="surrogatepass"), parsed.limits)
    except InvalidEvent as error:
        if error.failure.rule != PARSE:
            raise
        raise unreadable(f"the geometry's text is {error.failure.reason}") from None


def _binary(text: str) -> bytes | None:
    try:
        if (digits := _HEX.fullmatch(text)) and len(digits[1]) % 2 == 0:
            return bytes.fromhex(digits[1])
        if _BASE64.fullmatch(text):
            # Either alphabet: `urlsafe_b64decode` is to drop `+` and `/`, and warns from Python 3.15.
            return base64.b64decode(text.replace("-", "+").replace("_", "/") + "==")
    except ValueError:
        pass
    return None
