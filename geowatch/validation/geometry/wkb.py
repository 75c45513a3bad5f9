"""WKB, EWKB and MySQL's WKB behind an SRID.

The structure is walked before GEOS sees it, because GEOS ignores bytes that are left over, and so
reads MySQL's form as a point near 0, 0.
"""

import math
import struct

from geowatch.validation.document import too_deep
from geowatch.validation.geometry import reading as wkb
from geowatch.validation.geometry.reading import Place, Reading, built, unreadable
from geowatch.validation.rules import UNREADABLE, Unfit

_HAS_Z, _HAS_M, _HAS_SRID = 1 << 31, 1 << 30, 1 << 29
_ISO_DIMENSIONS = (2, 3, 3, 4)


def read_wkb(data: bytes, reading: Reading) -> Place:
    if _is_mysql(data, reading):
        reading.declare("the geometry's SRID", int.from_bytes(data[:4], "little"))
        data = data[4:]
    _Walk(data, reading).whole()
    return built("WKB", data)


def _is_mysql(data: bytes, reading: Reading) -> bool:
    def walks(candidate: bytes) -> bool:
        try:
            _Walk(candidate, Reading(reading.limits)).whole()
        except Unfit as unfit:
            return unfit.failure.rule != UNREADABLE
        return True

    # MySQL always writes little-endian, two-dimensional WKB.
    return data[4:5] == b"\x01" and data[6:9] == bytes(3) and not walks(data) and walks(data[4:])


class _Walk:
    def __init__(self, data: bytes, reading: Reading) -> None:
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
