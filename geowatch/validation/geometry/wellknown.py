"""Reads WKT and WKB, with their extended and MySQL forms."""

import binascii
import math
import re
import struct

import numpy as np
import shapely

from geowatch.config.rules import UNREADABLE
from geowatch.validation.codecs.json import nests_deeper, too_deep
from geowatch.validation.geometry import reading as wkb
from geowatch.validation.geometry.reading import ParsedGeometry, Place, build_geometry, unreadable
from geowatch.validation.rules import InvalidEvent, quoted

_NUMBER = r"(-?[0-9]{1,3}(?:\.[0-9]+)?)"
_wkt = re.compile(rf"(?:SRID=4326;)?POINT ?\({_NUMBER} {_NUMBER}\)").fullmatch
_hex = re.compile(r"01[0-9a-fA-F]{40}(?:[0-9a-fA-F]{8})?").fullmatch
_base64 = re.compile(r"AQEAA(?:[A-Za-z0-9+/]{23}|[A-Za-z0-9+/]{29}==)").fullmatch
_HEADERS = (struct.pack("<BI", 1, 1), struct.pack("<BII", 1, 0x20000001, 4326))
_pair = struct.Struct("<2d").unpack

NO_POSITION = (math.nan, math.nan)

_SRID = re.compile(r"SRID=(-?[0-9]{1,10})\s*;", re.IGNORECASE)
_TYPE = r"(?:(?:MULTI)?(?:POINT|LINESTRING|POLYGON)|GEOMETRYCOLLECTION)"
_KNOWN_WORD = re.compile(rf"{_TYPE}Z?M?|Z|M|ZM|EMPTY|E")
_WORD = re.compile(r"[^-+.,()0-9 \t\r\n]+")
_NOT_FINITE = re.compile(r"\b(?:NAN|INF|INFINITY)\b")
_AS_BRACKETS = bytes.maketrans(b"()", b"[]")

_HAS_Z, _HAS_M, _HAS_SRID = 1 << 31, 1 << 30, 1 << 29
_ISO_DIMENSIONS = (2, 3, 3, 4)


def plain_point(text: str) -> tuple[float, float]:
    """Quickly read a simple WKT or WKB point. Return `NO_POSITION` if the text needs the full reader."""
    if match := _wkt(text):
        return float(match[1]), float(match[2])
    return binary_point(text)


def binary_point(text: str) -> tuple[float, float]:
    """Do the same as `plain_point`, for WKB only."""
    if _hex(text):
        return wkb_point(bytes.fromhex(text))
    return wkb_point(binascii.a2b_base64(text)) if _base64(text) else NO_POSITION


def wkb_point(data: bytes) -> tuple[float, float]:
    """Do the same as `plain_point`, for WKB as bytes."""
    return _pair(data[-16:]) if data[:-16] in _HEADERS else NO_POSITION


def read_wkt(text: str, parsed: ParsedGeometry) -> Place:
    if srid := _SRID.match(text):
        parsed.check_crs("the geometry's SRID", max(int(srid[1]), 0))
        text = text[srid.end() :]
    text, replaced = _NOT_FINITE.subn("1E999", text.upper())
    parsed.finite &= not replaced
    # GEOS also reads curves, bare rings and hexadecimal numbers, and stops at a NUL.
    for word in dict.fromkeys(_WORD.findall(text)):
        if not _KNOWN_WORD.fullmatch(word):
            raise unreadable(f"unreadable WKT: {quoted(word)} is not a point, line, polygon or collection")
    parsed.count(text.count(",") + 1)
    if nests_deeper(text.encode().translate(_AS_BRACKETS), parsed.limits.max_depth):
        raise too_deep("the WKT", parsed.limits)
    geometry = build_geometry("WKT", text)
    ordinates = shapely.get_coordinates(geometry, include_z=True, include_m=True)
    parsed.finite &= not np.isinf(ordinates).any()
    return geometry


def read_wkb(data: bytes, parsed: ParsedGeometry) -> Place:
    if _is_mysql(data, parsed):
        parsed.check_crs("the geometry's SRID", int.from_bytes(data[:4], "little"))
        data = data[4:]
    _WkbScanner(data, parsed).scan()
    return build_geometry("WKB", data)


def _is_mysql(data: bytes, parsed: ParsedGeometry) -> bool:
    def is_wkb(candidate: bytes) -> bool:
        try:
            _WkbScanner(candidate, ParsedGeometry(parsed.limits)).scan()
        except InvalidEvent as error:
            return error.failure.rule != UNREADABLE
        return True

    # MySQL always writes little-endian, two-dimensional WKB.
    return data[4:5] == b"\x01" and data[6:9] == bytes(3) and not is_wkb(data) and is_wkb(data[4:])


class _WkbScanner:
    """Checks the structure, size and depth of WKB before GEOS reads it."""

    def __init__(self, data: bytes, parsed: ParsedGeometry) -> None:
        self._data = data
        self._parsed = parsed
        self._offset = 0

    def scan(self) -> None:
        self._geometry(1)
        if self._offset != len(self._data):
            raise unreadable(f"unreadable WKB: {len(self._data) - self._offset} bytes follow the geometry")

    def _geometry(self, depth: int) -> None:
        if depth > self._parsed.limits.max_depth:
            raise too_deep("the WKB", self._parsed.limits)
        order, kind, dimensions = self._header()
        if kind == wkb.POINT:
            self._parsed.count(1)
            ordinates = self._take(f"{order}d", dimensions)
            # An empty point is written as NaN throughout.
            empty = depth == 1 and all(map(math.isnan, ordinates))
            self._parsed.finite &= empty or all(map(math.isfinite, ordinates))
        elif kind == wkb.LINE:
            self._positions(order, dimensions)
        else:
            parts = self._integer(order)
            if not parts:
                self._parsed.count(0)
            for _ in range(parts):
                if kind == wkb.POLYGON:
                    self._positions(order, dimensions)
                else:
                    self._geometry(depth + 1)

    def _header(self) -> tuple[str, int, int]:
        (mark,) = self._take("<B", 1)
        if mark > 1:
            raise unreadable("unreadable WKB: it does not start with a byte-order mark of 0 or 1")
        order = "<" if mark else ">"
        code = self._integer(order)
        flavour, kind = divmod(code & ~(_HAS_Z | _HAS_M | _HAS_SRID), 1000)
        flagged = bool(code & _HAS_Z) + bool(code & _HAS_M)
        if not wkb.POINT <= kind <= wkb.COLLECTION or flavour > 3 or (flavour and flagged):
            raise unreadable(f"unreadable WKB: type {code} is not a point, line, polygon or collection")
        if code & _HAS_SRID:
            self._parsed.check_crs("the geometry's SRID", self._integer(order))
        return order, kind, _ISO_DIMENSIONS[flavour] + flagged

    def _positions(self, order: str, dimensions: int) -> None:
        count = self._integer(order)
        self._require(8 * dimensions * count)
        self._parsed.count(count)
        self._parsed.finite &= all(map(math.isfinite, self._take(f"{order}d", dimensions * count)))

    def _integer(self, order: str) -> int:
        return int(self._take(f"{order}I", 1)[0])

    def _take(self, code: str, count: int) -> tuple[float, ...]:
        layout = f"{code[0]}{count}{code[1]}"
        size = struct.calcsize(layout)
        self._require(size)
        self._offset += size
        return struct.unpack_from(layout, self._data, self._offset - size)

    def _require(self, size: int) -> None:
        if self._offset + size > len(self._data):
            raise unreadable("unreadable WKB: it ends too soon")
