"""The operating areas, and which of them holds a place."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

from geowatch.validation.grid import Floats, Grid, Ints

TOLERANCE = 1e-9
"""Degrees, about 0.1 mm. Few points of a sloping edge can be written exactly, so near counts as on."""

SPAN_TOLERANCE = 1e-6
"""For lines and polygons, about 10 cm. Rounding leaves slivers between the adjoining areas of real layers."""

_MOST_JOINED_VERTICES = 500_000
"""A layer up to this size is joined whole, once. Of a larger one only the areas near a shape are."""

_holds = shapely.contains_properly
"""Unlike `covers` it stays quick where a shape meets an edge. A joined layer's margin holds its own edge."""


class Areas:
    """An immutable layer of valid polygons within ±180°, in the order of its file.

    Where several areas hold a point the smallest wins, and among equals the first. Threads may share
    one: its methods take turns, because GEOS builds its indexes lazily.
    """

    def __init__(
        self,
        ids: Sequence[str],
        names: Sequence[str],
        geometries: Sequence[shapely.Geometry],
        warnings: Sequence[str] = (),
    ) -> None:
        self.ids = tuple(ids)
        self.names = tuple(names)
        """The id, where an area has no name."""
        self.geometries = tuple(geometries)
        self.warnings = tuple(warnings)
        """What was repaired or left out on loading, as sentences."""

        order = np.argsort(shapely.area(self.geometries), kind="stable")
        self._index_of_rank = np.append(order, -1)
        self._rank_of_index = np.argsort(order)
        # Copies, so that callers can use `geometries` without the lock.
        self._ranked = shapely.force_2d(np.array(self.geometries)[order])
        shapely.prepare(self._ranked)
        self._grid = Grid(self._ranked, 2 * TOLERANCE)
        self._tree = shapely.STRtree(self._ranked)
        small = shapely.get_num_coordinates(self._ranked).sum() <= _MOST_JOINED_VERTICES
        self._all_ranks = tuple(range(len(order))) if small else ()
        self._joined: dict[tuple[int, ...], shapely.Geometry] = {}
        self._joined_vertices = 0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self.ids)

    def __reduce__(self) -> tuple[Any, ...]:
        return Areas, (self.ids, self.names, self.geometries, self.warnings)

    def locate(self, lons: ArrayLike, lats: ArrayLike) -> Ints:
        """For each point the index of the area that holds it, or -1. NaN lies in no area."""
        xs, ys = np.asarray(lons, np.float64), np.asarray(lats, np.float64)
        with self._lock:
            ranks = self._ranks(xs, ys)
            seam = np.flatnonzero((np.abs(xs) == 180) & (ranks == len(self)))
            if len(seam):
                ranks[seam] = self._ranks(-xs[seam], ys[seam])
        return self._index_of_rank[ranks]

    def each_covers(self, indexes: Ints, shapes: NDArray[Any]) -> NDArray[np.bool_]:
        """True for small valid shapes that are quickly seen to be covered; `cover` settles the others.

        `indexes` gives the likeliest area for each.
        """
        with self._lock:
            covered = _holds(self._ranked[self._rank_of_index[indexes]], shapes)
            if self._all_ranks and not covered.all():
                covered[~covered] = _holds(self._join(self._all_ranks), shapes[~covered])
            return covered

    def cover(self, parts: NDArray[Any]) -> bool:
        """Whether the areas together hold all of these valid lines and polygons."""
        with self._lock:
            ranks = self._all_ranks or self._ranks_near(parts)
            if not ranks:
                return False
            return bool(_holds(self._join(ranks), parts).all())

    def _ranks_near(self, parts: NDArray[Any]) -> tuple[int, ...]:
        near = self._tree.query(parts, predicate="dwithin", distance=SPAN_TOLERANCE)[1]
        return tuple(np.unique(near).tolist())

    def _ranks(self, xs: Floats, ys: Floats) -> Ints:
        ranks, points, nearby = self._grid.look_up(xs, ys)
        held = shapely.intersects_xy(self._ranked[nearby], xs[points], ys[points])
        np.minimum.at(ranks, points[held], nearby[held])
        left = ranks[points] == len(self)
        if left.any():
            points, nearby = points[left], nearby[left]
            close = shapely.dwithin(self._ranked[nearby], shapely.points(xs[points], ys[points]), TOLERANCE)
            np.minimum.at(ranks, points[close], nearby[close])
        return ranks

    def _join(self, ranks: tuple[int, ...]) -> shapely.Geometry:
        """Made at first need and kept, since shapes keep spanning the same neighbours."""
        if ranks not in self._joined:
            if self._joined_vertices > _MOST_JOINED_VERTICES:
                self._joined.clear()
                self._joined_vertices = 0
            union = shapely.buffer(shapely.union_all(self._ranked[list(ranks)]), SPAN_TOLERANCE, quad_segs=1)
            shapely.prepare(union)
            self._joined[ranks] = union
            self._joined_vertices += int(shapely.get_num_coordinates(union)) + 100
        return self._joined[ranks]
