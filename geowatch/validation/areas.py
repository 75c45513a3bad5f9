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

_MOST_JOINED_VERTICES = 1_000_000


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
        """Whether each shape lies wholly in the one area given for it."""
        with self._lock:
            return shapely.covers(self._ranked[self._rank_of_index[indexes]], shapes)

    def cover(self, parts: NDArray[Any]) -> bool:
        """Whether the areas together hold all of these valid lines and polygons."""
        with self._lock:
            near = self._tree.query(parts, predicate="dwithin", distance=TOLERANCE)[1]
            ranks = tuple(np.unique(near).tolist())
            return bool(ranks) and bool(shapely.covers(self._join(ranks), parts).all())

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
        """Shapes keep spanning the same few neighbours, so their unions are kept."""
        if ranks not in self._joined:
            if self._joined_vertices > _MOST_JOINED_VERTICES:
                self._joined.clear()
                self._joined_vertices = 0
            union = shapely.buffer(shapely.union_all(self._ranked[list(ranks)]), TOLERANCE, quad_segs=1)
            shapely.prepare(union)
            self._joined[ranks] = union
            self._joined_vertices += int(shapely.get_num_coordinates(union)) + 100
        return self._joined[ranks]
