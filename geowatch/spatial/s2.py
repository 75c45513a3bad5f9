"""S2 cell tokens: a point is projected on a cube, and each face is numbered along a Hilbert curve."""

import math
import re

_LEVELS = 30
_TOKEN = re.compile("[0-9a-b][0-9a-f]{0,15}")

# For each of the curve's four orientations, the quadrants (2 * i + j) in the order it visits them.
_VISITS = ((0, 1, 3, 2), (0, 2, 3, 1), (3, 2, 0, 1), (3, 1, 0, 2))
_POSITIONS = tuple(tuple(visits.index(quadrant) for quadrant in range(4)) for visits in _VISITS)
# How the orientation changes inside the first to fourth quadrant visited: 1 swaps the axes, 2 inverts them.
_ORIENTATION_CHANGES = (1, 0, 0, 3)


def _on_cube(lat: float, lon: float) -> tuple[int, float, float]:
    phi, theta = math.radians(lat), math.radians(lon)
    x, y, z = math.cos(theta) * math.cos(phi), math.sin(theta) * math.cos(phi), math.sin(phi)
    if abs(x) > abs(y) and abs(x) > abs(z):
        return (0, y / x, z / x) if x > 0 else (3, z / x, y / x)
    if abs(y) > abs(z):
        return (1, -x / y, z / y) if y > 0 else (4, z / y, -x / y)
    return (2, -x / z, -y / z) if z > 0 else (5, -y / z, -x / z)


def _off_cube(face: int, u: float, v: float) -> tuple[float, float]:
    x, y, z = ((1, u, v), (-u, 1, v), (-u, -v, 1), (-1, -v, -u), (v, -1, -u), (v, u, -1))[face]
    return math.degrees(math.atan2(z, math.hypot(x, y))), math.degrees(math.atan2(y, x))


def _leaf(u: float) -> int:
    """Return the leaf cell on one axis of a face, after the transform that makes cell areas similar."""
    s = 0.5 * math.sqrt(1 + 3 * u) if u >= 0 else 1 - 0.5 * math.sqrt(1 - 3 * u)
    return int(s * (1 << _LEVELS)) if s < 1 else (1 << _LEVELS) - 1


def _unwarp(s: float) -> float:
    return (4 * s * s - 1) / 3 if s >= 0.5 else (1 - 4 * (1 - s) ** 2) / 3


def _three_levels(orientation: int, i: int, j: int) -> tuple[int, int]:
    """Return the curve positions for three bits of each axis, and the orientation after them."""
    positions = 0
    for bit in (2, 1, 0):
        position = _POSITIONS[orientation][(i >> bit & 1) << 1 | j >> bit & 1]
        positions = positions << 2 | position
        orientation ^= _ORIENTATION_CHANGES[position]
    return positions, orientation


# A lookup of three levels at a time makes each key faster to compute.
_LOOKUP = [[[_three_levels(way, i, j) for j in range(8)] for i in range(8)] for way in range(4)]


def s2_token(lat: float, lon: float, level: int) -> str:
    face, u, v = _on_cube(lat, lon)
    i, j = _leaf(u), _leaf(v)
    number, orientation = face, face & 1
    for bit in range(_LEVELS - 3, _LEVELS - 3 - level, -3):
        positions, orientation = _LOOKUP[orientation][i >> bit & 7][j >> bit & 7]
        number = number << 6 | positions
    number >>= 2 * (-level % 3)
    return f"{(number << 1 | 1) << 2 * (_LEVELS - level):016x}".rstrip("0")


def _number(token: str) -> int:
    return int(token.ljust(16, "0"), 16)


def s2_level(token: str) -> int | None:
    """Return a token's level, or None if the text is not a token."""
    if not _TOKEN.fullmatch(token) or token.endswith("0"):
        return None
    number = _number(token)
    spare_levels, odd = divmod((number & -number).bit_length() - 1, 2)
    return None if odd or spare_levels > _LEVELS else _LEVELS - spare_levels


def s2_point(token: str, across: float, up: float) -> tuple[float, float]:
    """Return the latitude and longitude at the given fractions of a cell's two sides."""
    level = s2_level(token)
    if level is None:
        raise ValueError(f"{token!r} is not an S2 token")
    number = _number(token)
    face = number >> 61
    i, j, orientation = 0, 0, face & 1
    for depth in range(level):
        position = number >> 59 - 2 * depth & 3
        quadrant = _VISITS[orientation][position]
        i, j = i << 1 | quadrant >> 1, j << 1 | quadrant & 1
        orientation ^= _ORIENTATION_CHANGES[position]
    return _off_cube(face, _unwarp((i + across) / (1 << level)), _unwarp((j + up) / (1 << level)))
