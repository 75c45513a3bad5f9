"""The operating areas, and which of them holds a place."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]

_MOST_LINES = 1024
_MOST_EDGE_TILES = 2_000_000


def spread(starts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Every integer of the given ranges, and the number of the range that each came from."""
    source = np.repeat(np.arange(len(counts)), counts)
    return np.arange(len(source)) + (starts - (np.cumsum(counts) - counts))[source], source


class AreaRaster:
    """Areas are known by their place in `polygons`; `len(polygons)` stands for none."""

    def __init__(self, polygons: NDArray[Any], margin: float) -> None:
        self._none = len(polygons)
        starts, ends, owners = _edges(polygons)
        self._draw_lines(starts, ends)
        tile_count = self._width * (len(self._ys) + 1)
        areas, tiles = np.divmod(self._touched(starts, ends, owners, margin, tile_count), tile_count)
        self._inside = self._fill(polygons, areas, tiles, tile_count)

        matters = areas < self._inside[tiles]
        self._nearby = areas[matters][np.argsort(tiles[matters], kind="stable")]
        self._first = np.zeros(tile_count + 1, np.int32)
        np.cumsum(np.bincount(tiles[matters], minlength=tile_count), out=self._first[1:])

    def look_up(self, lons: Floats, lats: Floats) -> tuple[Ints, Ints, Ints]:
        """For each point the first area sure to hold it; then pairs of point and earlier area to test."""
        tiles = self._ys.searchsorted(lats) * self._width + self._xs.searchsorted(lons)
        first = self._first[tiles]
        slots, points = spread(first.astype(np.intp), (self._first[tiles + 1] - first).astype(np.intp))
        return self._inside[tiles].astype(np.intp), points, self._nearby[slots]

    def _draw_lines(self, starts: Floats, ends: Floats) -> None:
        """As many as keep the index small, however long the edges are."""
        lines = int(np.clip(8 * np.sqrt(len(starts)), 64, _MOST_LINES))
        while True:
            self._xs, self._ys = _lines(starts[:, 0], lines), _lines(starts[:, 1], lines)
            self._width = len(self._xs) + 1
            if lines <= 8 or np.abs(self._tile_of(starts) - self._tile_of(ends)).sum() < _MOST_EDGE_TILES:
                return
            lines //= 2

    def _tile_of(self, points: Floats) -> Ints:
        return np.column_stack([self._xs.searchsorted(points[:, 0]), self._ys.searchsorted(points[:, 1])])

    def _touched(self, starts: Floats, ends: Floats, owners: Ints, margin: float, tile_count: int) -> Ints:
        """`area * tile_count + tile`, sorted, for each tile that an area's edge may come near."""
        found = []
        while len(starts):
            low = self._tile_of(np.minimum(starts, ends) - margin)
            size = self._tile_of(np.maximum(starts, ends) + margin) - low + 1
            # An edge is halved until the box round it is a fair stand-in for it.
            done = (size.min(axis=1) == 1) | (size.max(axis=1) <= 2)
            done |= np.abs(ends - starts).max(axis=1) < margin
            low, size = low[done], size[done]
            nth, edge = spread(np.zeros(len(size), np.intp), size.prod(axis=1))
            row, column = np.divmod(nth, size[edge, 0])
            tiles = (low[edge, 1] + row) * self._width + low[edge, 0] + column
            found.append(owners[done][edge] * tile_count + tiles)
            starts, ends, owners = starts[~done], ends[~done], np.tile(owners[~done], 2)
            middles = (starts + ends) / 2
            starts, ends = np.vstack([starts, middles]), np.vstack([middles, ends])
        keys = np.sort(np.concatenate(found))
        return keys[np.diff(keys, prepend=-1) > 0]

    def _fill(self, polygons: NDArray[Any], areas: Ints, tiles: Ints, tile_count: int) -> NDArray[np.int32]:
        """Between two of an area's edge tiles in a row all tiles are alike, so one point decides."""
        rows, columns = np.divmod(tiles, self._width)
        gaps = np.flatnonzero((np.diff(areas) == 0) & (np.diff(rows) == 0) & (np.diff(tiles) > 1))
        lons = self._xs[columns[gaps] + 1]
        lats = self._ys[np.minimum(rows[gaps], len(self._ys) - 1)]
        gaps = gaps[shapely.intersects_xy(polygons[areas[gaps]], lons, lats)][::-1]
        inside = np.full(tile_count, self._none, np.int32)
        for area, after, before in np.column_stack([areas[gaps], tiles[gaps], tiles[gaps + 1]]).tolist():
            inside[after + 1 : before] = area
        return inside


def _edges(polygons: NDArray[Any]) -> tuple[Floats, Floats, Ints]:
    parts, area_of_part = shapely.get_parts(polygons, return_index=True)
    rings, part_of_ring = shapely.get_rings(parts, return_index=True)
    vertices, ring_of_vertex = shapely.get_coordinates(rings, return_index=True)
    edges = np.flatnonzero(np.diff(ring_of_vertex) == 0)
    return vertices[edges], vertices[edges + 1], area_of_part[part_of_ring[ring_of_vertex[edges]]]


def _lines(ordinates: Floats, count: int) -> Floats:
    """Half of them evenly spaced, half where the vertices are; the outermost lie clear of every area."""
    even = np.linspace(ordinates.min() - 1e-6, ordinates.max() + 1e-6, count // 2)
    return np.unique(np.concatenate([even, np.quantile(ordinates, np.linspace(0, 1, count // 2))]))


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
        self._grid = AreaRaster(self._ranked, 2 * TOLERANCE)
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
