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
from geowatch.validation.geometry.reading import ParsedGeometry, Place, built, unreadable
from geowatch.validation.rules import InvalidEvent, quoted

_NUMBER = r"(-?[0-9]{1,3}(?:\.[0-9]+)?)"
_wkt = re.compile(rf"(?:SRID=4326;)?POINT ?\({_NUMBER} {_NUMBER}\)").fullmatch
_hex = re.compile(r"01[0-9a-fA-F]{40}(?:[0-9a-fA-F]{8})?").fullmatch
_base64 = re.compile(r"AQEAA(?:[A-Za-z0-9+/]{23}|[A-Za-z0-9+/]{29}==)").fullmatch
_HEADERS = (struct.pack("<BI", 1, 1), struct.pack("<BII", 1, 0x20000001, 4326))
_pair = struct.Struct("<2d").unpack

NOWHERE = (math.nan, math.nan)


def plain_point(text: str) -> tuple[float, float]:
    """Longitude and latitude; `NOWHERE` for any text that needs the full reader."""
    if match := _wkt(text):
        return float(match[1]), float(match[2])
    return binary_point(text)


def binary_point(text: str) -> tuple[float, float]:
    """The same for WKB alone."""
    if _hex(text):
        data = bytes.fromhex(text)
    elif _base64(text):
        data = binascii.a2b_base64(text)
    else:
        return NOWHERE
    return _pair(data[-16:]) if data[:-16] in _HEADERS else NOWHERE


_SRID = re.compile(r"SRID=(-?[0-9]{1,10})\s*;", re.IGNORECASE)
_TYPE = r"(?:(?:MULTI)?(?:POINT|LINESTRING|POLYGON)|GEOMETRYCOLLECTION)"
_KNOWN_WORD = re.compile(rf"{_TYPE}Z?M?|Z|M|ZM|EMPTY|E")
_WORD = re.compile(r"[^-+.,()0-9 \t\r\n]+")
_NOT_FINITE = re.compile(r"\b(?:NAN|INF|INFINITY)\b")
_AS_BRACKETS = bytes.maketrans(b"()", b"[]")


def read_wkt(text: str, reading: ParsedGeometry) -> Place:
    if srid := _SRID.match(text):
        reading.declare("the geometry's SRID", max(int(srid[1]), 0))
        text = text[srid.end() :]
    text, replaced = _NOT_FINITE.subn("1E999", text.upper())
    reading.finite &= not replaced
    # GEOS also reads curves, bare rings and hexadecimal numbers, and stops at a NUL.
    for word in dict.fromkeys(_WORD.findall(text)):
        if not _KNOWN_WORD.fullmatch(word):
            raise unreadable(f"unreadable WKT: {quoted(word)} is not a point, line, polygon or collection")
    reading.count(text.count(",") + 1)
    if nests_deeper(text.encode().translate(_AS_BRACKETS), reading.limits.max_depth):
        raise too_deep("the WKT", reading.limits)
    geometry = built("WKT", text)
    ordinates = shapely.get_coordinates(geometry, include_z=True, include_m=True)
    reading.finite &= not np.isinf(ordinates).any()
    return geometry


_HAS_Z, _HAS_M, _HAS_SRID = 1 << 31, 1 << 30, 1 << 29
_ISO_DIMENSIONS = (2, 3, 3, 4)


def read_wkb(data: bytes, reading: ParsedGeometry) -> Place:
    if _is_mysql(data, reading):
        reading.declare("the geometry's SRID", int.from_bytes(data[:4], "little"))
        data = data[4:]
    _Walk(data, reading).whole()
    return built("WKB", data)


def _is_mysql(data: bytes, reading: ParsedGeometry) -> bool:
    def walks(candidate: bytes) -> bool:
        try:
            _Walk(candidate, ParsedGeometry(reading.limits)).whole()
        except InvalidEvent as unfit:
            return unfit.failure.rule != UNREADABLE
        return True

    # MySQL always writes little-endian, two-dimensional WKB.
    return data[4:5] == b"\x01" and data[6:9] == bytes(3) and not walks(data) and walks(data[4:])


class _Walk:
    def __init__(self, data: bytes, reading: ParsedGeometry) -> None:
        self._data = data
        self._reading = reading
        self._at = 0

    def whole(self) -> None:
        self._geometry(1)
        if self._at != len(self._data):
            raise unreadable(f"unreadable WKB: {len(self._data) - self._at} bytes follow the geometry")

    def _geometry(self, depth: int) -> None:
        if depth > self._reading.limits.max_depth:
            raise too_deep("the WKB", self._reading.limits)
        order, kind, dimensions = self._header()
        if kind == wkb.POINT:
            self._reading.count(1)
            ordinates = self._take(f"{order}d", dimensions)
            # An empty point is written as NaN throughout.
            empty = depth == 1 and all(map(math.isnan, ordinates))
            self._reading.finite &= empty or all(map(math.isfinite, ordinates))
        elif kind == wkb.LINE:
            self._positions(order, dimensions)
        else:
            parts = self._integer(order)
            if not parts:
                self._reading.count(0)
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
            self._reading.declare("the geometry's SRID", self._integer(order))
        return order, kind, _ISO_DIMENSIONS[flavour] + flagged

    def _positions(self, order: str, dimensions: int) -> None:
        count = self._integer(order)
        self._need(8 * dimensions * count)
        self._reading.count(count)
        self._reading.finite &= all(map(math.isfinite, self._take(f"{order}d", dimensions * count)))

    def _integer(self, order: str) -> int:
        return int(self._take(f"{order}I", 1)[0])

    def _take(self, code: str, count: int) -> tuple[float, ...]:
        layout = f"{code[0]}{count}{code[1]}"
        size = struct.calcsize(layout)
        self._need(size)
        self._at += size
        return struct.unpack_from(layout, self._data, self._at - size)

    def _need(self, size: int) -> None:
        if self._at + size > len(self._data):
            raise unreadable("unreadable WKB: it ends too soon")
