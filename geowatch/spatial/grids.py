"""Converts between points and the cells of H3, geohash, S2 and quadkey grids."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import h3

from geowatch.errors import BadInput
from geowatch.spatial.s2 import s2_level, s2_point, s2_token

_H3_SPELLING = re.compile("8[0-9a-fA-F]{14}")

GridName = Literal["h3", "geohash", "s2", "quadkey"]
Point = tuple[float, float]
"""Latitude, then longitude."""

_BASE32 = "0123456789bcdefghjkmnpqrstuvwxyz"
_GEOHASH = re.compile(f"[{_BASE32}]{{1,12}}")
_QUADKEY = re.compile("[0-3]{1,23}")
_MERCATOR_LIMIT = 85.05112878
_CORNERS = ((0, 0), (1, 0), (1, 1), (0, 1))


def h3_resolution(cell: str) -> int | None:
    """Return the resolution of an H3 cell written in hex, or None for any other text."""
    if _H3_SPELLING.fullmatch(cell) and h3.is_valid_cell(cell):
        return int(cell[1], 16)
    return None


def check_point(lat: float, lon: float) -> None:
    """Refuse a point that is out of range. h3 would accept it and return a wrong cell."""
    if not (-90 <= lat <= 90 and -180 <= lon <= 180):
        raise BadInput(
            f"({lat}, {lon}) is not a point: give latitude (-90 to 90), then longitude (-180 to 180)."
        )


def _step(fraction: float, bits: int) -> int:
    """Return which of 2**bits equal steps from 0 to 1 holds the fraction, clamped to the outer steps."""
    return min(max(int(fraction * (1 << bits)), 0), (1 << bits) - 1)


def _along(bits: str, within: float) -> float:
    """Reverse `_step`. `within` is the position inside the step, from 0 to 1."""
    return (int(bits, 2) + within) / (1 << len(bits))


def _interleave_zeros(number: int) -> int:
    """Move bit n to position 2n, by reading the binary digits in base four."""
    return int(f"{number:b}", 4)


def geohash(lat: float, lon: float, length: int) -> str:
    interleaved = _interleave_zeros(_step((lon + 180) / 360, 30)) << 1 | _interleave_zeros(
        _step((lat + 90) / 180, 30)
    )
    return "".join([_BASE32[interleaved >> shift & 31] for shift in range(55, 55 - 5 * length, -5)])


def geohash_length(cell: str) -> int | None:
    return len(cell) if _GEOHASH.fullmatch(cell) else None


def _geohash_point(cell: str, across: float, up: float) -> Point:
    bits = "".join(f"{_BASE32.index(letter):05b}" for letter in cell)
    return _along(bits[1::2], up) * 180 - 90, _along(bits[::2], across) * 360 - 180


def quadkey(lat: float, lon: float, zoom: int) -> str:
    """Return the Web Mercator tile. A point beyond the map's latitude limit is in the outer row."""
    sine = math.sin(math.radians(min(max(lat, -_MERCATOR_LIMIT), _MERCATOR_LIMIT)))
    row = _step(0.5 - math.atanh(sine) / (2 * math.pi), zoom)
    column = _step((lon + 180) / 360, zoom)
    # Each digit is the column's bit plus twice the row's, so decimal addition never carries.
    return str(int(f"{column:b}") + 2 * int(f"{row:b}")).zfill(zoom)


def quadkey_zoom(cell: str) -> int | None:
    return len(cell) if _QUADKEY.fullmatch(cell) else None


def _quadkey_point(cell: str, across: float, up: float) -> Point:
    bits = f"{int(cell, 4):0{2 * len(cell)}b}"
    south, east = _along(bits[::2], 1 - up), _along(bits[1::2], across)
    return math.degrees(math.atan(math.sinh(math.pi * (1 - 2 * south)))), east * 360 - 180


@dataclass(frozen=True, slots=True)
class Grid:
    name: GridName
    size_name: str
    """The grid's own word for a cell's size."""
    sizes: range
    cell: Callable[[float, float, int], str]
    """The cell of a latitude and longitude, which must be in range, at a size."""
    size_of: Callable[[str], int | None]
    """A cell's size, or None if the text is not a cell of this grid."""
    centre: Callable[[str], Point]
    """The centre of a cell that `size_of` accepts."""
    outline: Callable[[str], Sequence[Point]]
    """The corners, counter-clockwise; the first is not repeated."""

    def __reduce__(self) -> tuple[object, ...]:
        """Pickled by name, so that a router can be handed to a worker process."""
        return grid_at, (self.name, self.sizes[0])


def _shapes(
    point: Callable[[str, float, float], Point],
) -> tuple[Callable[[str], Point], Callable[[str], Sequence[Point]]]:
    """Build `centre` and `outline` for four-sided cells, from a function that gives a point in a cell."""
    return lambda cell: point(cell, 0.5, 0.5), lambda cell: [point(cell, *corner) for corner in _CORNERS]


GRIDS: dict[str, Grid] = {
    grid.name: grid
    for grid in (
        Grid(
            "h3",
            "resolution",
            range(16),
            h3.latlng_to_cell,
            h3_resolution,
            h3.cell_to_latlng,
            h3.cell_to_boundary,
        ),
        Grid("geohash", "length", range(1, 13), geohash, geohash_length, *_shapes(_geohash_point)),
        Grid("s2", "level", range(31), s2_token, s2_level, *_shapes(s2_point)),
        Grid("quadkey", "zoom", range(1, 24), quadkey, quadkey_zoom, *_shapes(_quadkey_point)),
    )
}


def grid_at(name: str, size: int) -> Grid:
    """Return the named grid. Raise `BadInput` if it is unknown, or has no cells of this size."""
    if name not in GRIDS:
        raise BadInput(f"There is no grid {name!r}: choose one of {', '.join(GRIDS)}.")
    grid = GRIDS[name]
    if not isinstance(size, int) or size not in grid.sizes:
        span = f"{grid.sizes[0]} to {grid.sizes[-1]}"
        raise BadInput(f"{name} has no {grid.size_name} {size!r}: choose a whole number from {span}.")
    return grid
