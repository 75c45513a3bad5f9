"""The common spellings of a lone point as text, read without GEOS."""

import binascii
import math
import re
import struct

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
