"""WKT and EWKT."""

import re

import numpy as np
import shapely

from geowatch.validation.document import nests_deeper, too_deep
from geowatch.validation.geometry.reading import Place, Reading, built, unreadable
from geowatch.validation.rules import quoted

_SRID = re.compile(r"SRID=(-?[0-9]{1,10})\s*;", re.IGNORECASE)
_TYPE = r"(?:(?:MULTI)?(?:POINT|LINESTRING|POLYGON)|GEOMETRYCOLLECTION)"
_KNOWN_WORD = re.compile(rf"{_TYPE}Z?M?|Z|M|ZM|EMPTY|E")
_WORD = re.compile(r"[^-+.,()0-9 \t\r\n]+")
_NOT_FINITE = re.compile(r"\b(?:NAN|INF|INFINITY)\b")
_AS_BRACKETS = bytes.maketrans(b"()", b"[]")


def read_wkt(text: str, reading: Reading) -> Place:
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
