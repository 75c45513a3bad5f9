"""Tests whether adjoining areas together contain a line or a polygon.

Only the polygons that a shape meets are joined, so the cost does not depend on the size of the layer.
"""

from collections import OrderedDict, defaultdict
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from geowatch.config.rules import LIMIT
from geowatch.validation.rules import InvalidEvent

SPAN_TOLERANCE = 1e-6
"""Degrees, about 10 cm. Rounding leaves slivers between the adjoining areas of real layers."""

MAX_JOINED_POLYGONS, MAX_JOINED_VERTICES = 20_000, 2_000_000
"""The most that is joined for one shape. That takes some seconds."""
MAX_PAIRS = 500_000
"""The most pairs of a part of a shape and a polygon whose bounding boxes overlap."""

_MAX_CACHED_VERTICES = 500_000
_SMALL_PART_VERTICES = _CHUNK_PARTS = 256
_ENTRY_VERTICES = 30
"""The fixed memory of a prepared geometry, as a number of vertices."""
_FEW_POLYGONS, _FEW_VERTICES = 8, 20_000
"""A union of up to this size is quick enough to be made for every shape of a batch."""

Members = tuple[int, ...]


class Coverage:
    """It is not safe for threads, because GEOS builds its indexes lazily."""

    def __init__(self, areas: NDArray[Any]) -> None:
        self._polygons = areas
        several = shapely.get_num_geometries(areas) > 1
        if several.any():
            # An area can have thousands of separate polygons. The others keep their prepared indexes.
            self._polygons = np.concatenate([areas[~several], shapely.get_parts(areas[several])])
            shapely.prepare(self._polygons)
        self._vertices = shapely.get_num_coordinates(self._polygons)
        self._tree = shapely.STRtree(self._polygons)
        self._chunk = min(_CHUNK_PARTS, MAX_PAIRS // len(self._polygons) + 1)
        """The most shapes in one query of the tree. Each shape can match every polygon."""
        self._unions: OrderedDict[Members, shapely.Geometry] = OrderedDict()
        self._cached_vertices = 0

    def is_near_all(self, points: Any) -> bool:
        """Return False if a point is clearly outside every polygon."""
        return len(set(self._pairs_near(points, 2 * SPAN_TOLERANCE)[0].tolist())) == len(points)

    def contains(self, parts: NDArray[Any]) -> bool:
        """Test the parts of one shape. Raise `InvalidEvent` if they meet too many polygons."""
        members = self._polygons_near(parts)
        if len(members) == 1 and shapely.contains_properly(self._polygons[members[0]], parts).all():
            return True
        if len(members) > MAX_JOINED_POLYGONS or self._vertices[members].sum() > MAX_JOINED_VERTICES:
            raise _too_many(f"{MAX_JOINED_POLYGONS:,} polygons or {MAX_JOINED_VERTICES:,} vertices")
        return len(members) > 0 and bool(self._inside(tuple(members.tolist()), parts).all())

    def each_contains(self, shapes: NDArray[Any]) -> NDArray[np.bool_]:
        """Test many small shapes. One that meets many polygons gives False, and needs `contains`."""
        near: defaultdict[int, list[int]] = defaultdict(list)
        small = np.flatnonzero(self._has_few_candidates(shapes))
        for shape, polygon in zip(*self._pairs_near(shapes[small], SPAN_TOLERANCE).tolist(), strict=True):
            near[small[shape]].append(polygon)
        by_members = defaultdict(list)
        for shape, polygons in near.items():
            by_members[tuple(sorted(polygons))].append(shape)
        contained = np.zeros(len(shapes), bool)
        for members, indexes in by_members.items():
            if 1 < len(members) <= _FEW_POLYGONS and self._vertices[list(members)].sum() <= _FEW_VERTICES:
                contained[indexes] = self._inside(members, shapes[indexes])
        return contained

    def _polygons_near(self, parts: NDArray[Any]) -> NDArray[np.intp]:
        is_near, pair_count = np.zeros(len(self._polygons), bool), 0
        is_large = shapely.get_num_coordinates(parts) > _SMALL_PART_VERTICES
        shapely.prepare(parts[is_large])
        boxes = _boxes(parts, SPAN_TOLERANCE)
        for start in range(0, len(parts), self._chunk):
            found, candidates = self._tree.query(boxes[start : start + self._chunk])
            pair_count += len(found)
            if pair_count > MAX_PAIRS:
                raise _too_many(f"{MAX_PAIRS:,} pairs of a segment and a polygon")
            found, candidates = start + found[~is_near[candidates]], candidates[~is_near[candidates]]
            # GEOS uses the index of the first geometry, so that should be the larger one.
            pair = np.array([self._polygons[candidates], parts[found]])
            first, second = np.where(is_large[found], pair[::-1], pair)
            is_near[candidates[shapely.dwithin(first, second, SPAN_TOLERANCE)]] = True
        return np.flatnonzero(is_near)

    def _has_few_candidates(self, shapes: NDArray[Any]) -> NDArray[np.bool_]:
        counts = np.zeros(len(shapes), np.intp)
        for start in range(0, len(shapes), self._chunk):
            np.add.at(counts, start + self._tree.query(shapes[start : start + self._chunk])[0], 1)
        return counts <= 4 * _FEW_POLYGONS

    def _pairs_near(self, shapes: NDArray[Any], distance: float) -> NDArray[np.intp]:
        """Return the indexes of shapes, and those of the polygons that are near them."""
        pairs = self._tree.query(_boxes(shapes, distance))
        return pairs[:, shapely.dwithin(self._polygons[pairs[1]], shapes[pairs[0]], distance)]

    def _inside(self, members: Members, shapes: NDArray[Any]) -> NDArray[np.bool_]:
        # This is faster than `covers`, and a union contains the edges of its polygons.
        return shapely.contains_properly(self._union(members), shapes)

    def _union(self, members: Members) -> shapely.Geometry:
        """Return the union of these polygons, grown by the tolerance. Shapes often meet the same ones."""
        if members in self._unions:
            self._unions.move_to_end(members)
            return self._unions[members]
        # Grow each polygon alone: GEOS takes quadratic time to grow many separate ones together.
        if len(members) > _FEW_POLYGONS or len(members) == 1:
            grown = shapely.buffer(self._polygons[list(members)], SPAN_TOLERANCE, quad_segs=1)
        else:
            grown = np.array([self._union((member,)) for member in members])
        union = grown[0] if len(grown) == 1 else shapely.union_all(grown)
        shapely.prepare(union)
        self._unions[members] = union
        self._cached_vertices += _size(union)
        while self._cached_vertices > _MAX_CACHED_VERTICES and len(self._unions) > 1:
            self._cached_vertices -= _size(self._unions.popitem(last=False)[1])
        return union


def _too_many(limit: str) -> InvalidEvent:
    return InvalidEvent(LIMIT, f"the geometry meets too many areas to check: past the limit of {limit}")


def _size(union: shapely.Geometry) -> int:
    return int(shapely.get_num_coordinates(union)) + _ENTRY_VERTICES


def _boxes(shapes: NDArray[Any], margin: float) -> Any:
    return shapely.box(*(shapely.bounds(shapes) + np.array([-margin, -margin, margin, margin])).T)
