"""Converts cells and areas to GeoJSON features."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import shapely
from shapely.affinity import translate
from shapely.geometry import mapping
from shapely.geometry.base import BaseGeometry

from geowatch.api.cells import Cell, Cells
from geowatch.keys.salted import Entry, SaltedSet
from geowatch.spatial.grids import GRIDS, Point

Feature = dict[str, Any]

_WORLD = shapely.box(-180, -90, 180, 90)
_AREA_VERTICES = 40_000


def cell_shape(corners: Sequence[Point]) -> BaseGeometry:
    """Return a cell's polygon. It is cut at the antimeridian, as RFC 7946 asks, and closed over a pole."""
    ring = [(corners[0][1], corners[0][0])]
    for lat, lon in (*corners[1:], corners[0]):
        ring.append((lon + 360 * round((ring[-1][0] - lon) / 360), lat))
    if abs(ring[-1][0] - ring[0][0]) > 180:
        pole = 90 if ring[0][1] > 0 else -90
        ring += [(ring[-1][0], pole), (ring[0][0], pole)]
    shape: BaseGeometry = shapely.Polygon(ring)
    if not _WORLD.covers(shape):
        shape = shapely.make_valid(shape)
        pieces = shapely.get_parts([translate(shape, turn) & _WORLD for turn in (-360, 0, 360)])
        # The grid closes the seam that rounding leaves where a ring around a pole meets itself.
        shape = shapely.union_all([piece for piece in pieces if piece.area > 0], grid_size=1e-7)
    return shapely.orient_polygons(shape)


def cell_collection(cells: Cells, salted: SaltedSet | None) -> dict[str, Any]:
    """Return the sampled cells, hottest first, then any salted cell that is not among them."""
    entries = {entry.cell: entry for entry in salted.entries} if salted else {}
    grid = GRIDS[cells.scheme or "h3"]
    sampled = {cell.cell: cell for cell in cells.cells}
    features = [
        feature(cell_shape(grid.outline(name)), _properties(name, sampled.get(name), entries.get(name)))
        for name in dict.fromkeys(itertools.chain(sampled, entries))
        if grid.size_of(name) is not None
    ]
    return {"type": "FeatureCollection", "features": features}


def _properties(name: str, cell: Cell | None, entry: Entry | None) -> dict[str, Any]:
    """Return a cell's properties. They are flat, so that GIS programs show each as a column."""
    seen = sorted(cell.partitions, key=lambda part: -part.share) if cell else []
    return {
        "cell": name,
        **{key: getattr(cell, key, None) for key in ("place", "rate", "margin", "share", "fair_shares")},
        "partitions": [part.partition for part in seen],
        "salted": entry.kind if entry else None,
    }


def area_features(names: Iterable[str], geometries: Sequence[shapely.Geometry]) -> list[Feature]:
    """Return the areas' outlines, simplified so that the page stays small."""
    shapes = shapely.simplify(geometries, 1e-5)
    for tolerance in (1e-4, 1e-3, 1e-2):
        if shapely.get_num_coordinates(shapes).sum() > _AREA_VERTICES:
            shapes = shapely.simplify(shapes, tolerance)
    return [feature(shape, {"name": name}) for name, shape in zip(names, shapes, strict=True)]


def feature(shape: BaseGeometry, properties: dict[str, Any]) -> Feature:
    rounded = shapely.transform(shape, lambda points: points.round(7))
    return {"type": "Feature", "geometry": mapping(rounded), "properties": properties}
