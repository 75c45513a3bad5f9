"""Handles the antimeridian. An edge takes the shorter way: from 179° to -179° is 2 degrees, not 358."""

from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import affinity

Coordinates = NDArray[np.float64]

_BAND_HEIGHT, _BAND_SHAPE = 10, 10
"""A box is a band around the world if it is this many degrees high, and this many times as high as the gap
between its sides."""


def simple_parts(geometry: shapely.Geometry) -> NDArray[Any]:
    """Return the geometry's points, lines and polygons that are not empty."""
    parts = np.array([geometry])
    while (shapely.get_type_id(parts) >= shapely.GeometryType.MULTIPOINT).any():
        parts = shapely.get_parts(parts)
    return parts[~shapely.is_empty(parts)]


def spans_over_180_degrees(geometry: shapely.Geometry) -> bool:
    west, _, east, _ = shapely.bounds(geometry).tolist()
    return bool(east - west > 180)


def unwrapped(geometry: Any) -> shapely.Geometry:
    """Return the geometry with longitudes that continue past ±180° where it crosses the antimeridian."""
    if geometry.is_empty or not spans_over_180_degrees(geometry):
        return geometry  # type: ignore[no-any-return]
    if isinstance(geometry, shapely.LineString):
        return shapely.LineString(_unwrap(shapely.get_coordinates(geometry)))
    if isinstance(geometry, shapely.Polygon):
        return _unwrap_polygon(geometry)
    if isinstance(geometry, shapely.MultiPoint):
        return geometry
    return type(geometry)([unwrapped(part) for part in geometry.geoms if not part.is_empty])  # type: ignore[no-any-return]


def cut(part: shapely.Geometry) -> list[shapely.Geometry]:
    """Cut a valid unwrapped geometry at the antimeridian, and move each piece to within ±180°."""
    west, _, east, _ = shapely.bounds(part).tolist()
    if west >= -180 and east <= 180:
        return [part]
    pieces = []
    for turn in range(int((west + 180) // 360), int((east + 180) // 360) + 1):
        piece = shapely.intersection(part, shapely.box(360 * turn - 180, -91, 360 * turn + 180, 91))
        pieces += [
            affinity.translate(simple, -360 * turn)
            for simple in simple_parts(piece)
            if shapely.get_dimensions(simple) == shapely.get_dimensions(part)
        ]
    return pieces


def _unwrap(path: Coordinates) -> Coordinates:
    steps = np.diff(path[:, 0])
    crossing = np.abs(steps) > 180
    # An edge from -180° to 180° beside one that runs along the antimeridian is the side of a band
    # around the world, as in a box of the whole map or in Antarctica.
    along = (np.abs(path[:-1, 0]) == 180) & (steps == 0) & (np.diff(path[:, 1]) != 0)
    crossing &= ~((np.abs(steps) == 360) & (np.roll(along, 1) | np.roll(along, -1)))
    if _is_band(path, crossing):
        return path
    moved = path.copy()
    moved[1:, 0] -= 360 * np.cumsum(np.sign(steps) * crossing)
    return moved


def _is_band(path: Coordinates, crossing: NDArray[np.bool_]) -> bool:
    """Return whether a ring stops just short of the antimeridian on both sides, as from -179.99° to 179.99°.

    The short way would make it a very tall, thin strip, which nobody draws.
    """
    if not crossing.any() or (path[0] != path[-1]).any():
        return False
    steps = np.diff(path, axis=0)
    heights = np.where(steps[:, 0] == 0, np.abs(steps[:, 1]), 0)
    sides = np.maximum(np.roll(heights, 1), np.roll(heights, -1))[crossing]
    gaps = 360 - np.abs(steps[crossing, 0])
    return bool((sides >= np.maximum(_BAND_HEIGHT, _BAND_SHAPE * gaps)).all())


def _unwrap_ring(ring: Coordinates) -> Coordinates:
    path = _unwrap(ring)
    if path[0, 0] == path[-1, 0]:
        return path
    # The ring circles the globe, so it encloses the nearer pole.
    pole = 90.0 if path[:, 1].mean() > 0 else -90.0
    nearest = int(np.argmax(path[:-1, 1] * pole))
    path = np.vstack([path[nearest:-1], path[: nearest + 1] + (path[-1] - path[0])])
    return np.vstack([path, [path[-1, 0], pole], [path[0, 0], pole], path[0]])


def _unwrap_polygon(polygon: shapely.Polygon) -> shapely.Polygon:
    written = [shapely.get_coordinates(ring) for ring in shapely.get_rings(polygon) if not ring.is_empty]
    shell, *holes = map(_unwrap_ring, written)
    middle = (shell[:, 0].min() + shell[:, 0].max()) / 2
    for hole in holes:
        hole[:, 0] += 360 * np.round((middle - hole[:, 0].mean()) / 360)
    # Holes that lie within the shell only as it is written show which side of it is the inside.
    if not _spans(shell, holes) and _spans(written[0], written[1:]):
        return polygon
    return shapely.Polygon(shell, holes)


def _spans(shell: Coordinates, holes: list[Coordinates]) -> bool:
    """Return whether all holes are between the shell's least and greatest longitude."""
    west, east = shell[:, 0].min(), shell[:, 0].max()
    return all(west <= hole[:, 0].min() and hole[:, 0].max() <= east for hole in holes)
