"""Runs the expensive checks of a geometry, with limits so that no shape takes long."""

from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from geowatch.config.rules import LIMIT
from geowatch.validation.areas.index import Areas
from geowatch.validation.geometry.antimeridian import cut, simple_parts
from geowatch.validation.geometry.reading import Position
from geowatch.validation.rules import InvalidEvent

SMALL = 256
"""Vertices up to which even quadratic work is quick."""

MAX_EDGE_PAIRS = 10_000_000
MAX_CROSSINGS = 100


def check_edge_pairs(geometry: shapely.Geometry) -> None:
    """Refuse a polygon that is too slow to validate. GEOS compares all edges whose boxes overlap."""
    if shapely.get_num_coordinates(geometry) ** 2 <= 2 * MAX_EDGE_PAIRS:
        return
    rings = shapely.get_rings(simple_parts(geometry))
    edges = _edges(rings)
    pairs = min(_overlaps(edges[:, :, 0]), _overlaps(edges[:, :, 1]))
    if pairs > MAX_EDGE_PAIRS:
        raise InvalidEvent(
            LIMIT,
            f"the polygon is too intricate to check: {pairs:,} pairs of edges lie side by side, "
            f"past the limit of {MAX_EDGE_PAIRS:,}",
        )


def check_crossings(geometry: shapely.Geometry) -> None:
    """Refuse too many crossings of the antimeridian. Each needs a cut, which is slow."""
    parts = simple_parts(geometry)
    paths = np.concatenate([shapely.get_rings(parts), parts[shapely.get_dimensions(parts) == 1]])
    if (np.abs(np.diff(_edges(paths)[:, :, 0])) > 180).sum() > MAX_CROSSINGS:
        raise InvalidEvent(
            LIMIT, f"the geometry crosses the antimeridian past the limit of {MAX_CROSSINGS} times"
        )


def _edges(paths: NDArray[Any]) -> NDArray[np.float64]:
    vertices, path = shapely.get_coordinates(paths, return_index=True)
    starts = np.flatnonzero(np.diff(path) == 0)
    return np.stack([vertices[starts], vertices[starts + 1]], axis=1)


def _overlaps(intervals: NDArray[np.float64]) -> int:
    lows, highs = np.sort(intervals.min(axis=1)), intervals.max(axis=1)
    return int(lows.searchsorted(highs, side="right").sum()) - len(lows) * (len(lows) + 1) // 2


def point_on(geometry: shapely.Geometry, *, valid: bool) -> Position:
    """Return a representative point: inside a polygon, or at a middle vertex of a line."""
    if isinstance(geometry, shapely.GeometryCollection):
        # GEOS would look on the members of the highest dimension, even if they are empty.
        parts = simple_parts(geometry)
        geometry = parts[np.argmax(shapely.get_dimensions(parts))]
    lon, lat = shapely.get_coordinates(shapely.point_on_surface(geometry) if valid else geometry)[0].tolist()
    return lon if abs(lon) <= 180 else (lon + 180) % 360 - 180, lat


def covered(geometry: shapely.Geometry, areas: Areas) -> bool:
    """Return whether the areas contain all of a valid, unwrapped geometry."""
    parts = simple_parts(geometry)
    dimensions = shapely.get_dimensions(parts)
    if not vertices_covered(parts[dimensions == 0], areas):
        return False
    # Test single segments. For a whole line, GEOS would first find every self-intersection.
    edges = _edges(parts[dimensions == 1])
    segments = shapely.linestrings(edges[(edges[:, 0] != edges[:, 1]).any(axis=1)])
    spans = np.concatenate([segments, parts[dimensions == 2]])
    beyond = (np.abs(shapely.bounds(spans)) > 180).any(axis=1)
    pieces = np.array([*spans[~beyond], *(piece for span in spans[beyond] for piece in cut(span))], object)
    return not len(pieces) or areas.cover(pieces)


def vertices_covered(geometry: shapely.Geometry | NDArray[Any], areas: Areas) -> bool:
    vertices = shapely.get_coordinates(geometry)
    return not len(vertices) or bool((areas.locate(vertices[:, 0], vertices[:, 1]) >= 0).all())


def are_small_and_simple(geometries: NDArray[Any]) -> NDArray[np.bool_]:
    """Mark the geometries that are small, in range, not empty, not collections and at most 180° wide."""
    vertices, owner = shapely.get_coordinates(geometries, return_index=True)
    counts = np.bincount(owner, minlength=len(geometries))
    ordinary = (counts > 0) & (counts <= SMALL)
    ordinary[owner[~(np.abs(vertices) <= (180, 90)).all(axis=1)]] = False
    ordinary &= shapely.get_type_id(geometries) != shapely.GeometryType.GEOMETRYCOLLECTION
    bounds = shapely.bounds(geometries[ordinary])
    ordinary[ordinary] = bounds[:, 2] - bounds[:, 0] <= 180
    return ordinary
