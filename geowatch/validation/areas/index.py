"""Indexes the operating areas, to find the area of a point or a shape."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

from geowatch.validation.areas.coverage import Coverage

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]

_MAX_GRID_LINES = 1024
_AXIS_BINS = 1 << 15
_MAX_EDGE_TILES = 2_000_000

TOLERANCE = 1e-9
"""Degrees, about 0.1 mm. A point this near an edge is on it, because floats cannot follow a slope exactly."""

_MAX_PROBES = 64


def _expand_ranges(starts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Return every integer of the given ranges, and the index of the range that each came from."""
    source = np.repeat(np.arange(len(counts)), counts)
    return np.arange(len(source)) + (starts - (np.cumsum(counts) - counts))[source], source


class _Axis:
    """Finds the tile of each ordinate. A table of equal bins is faster than a search of the grid lines."""

    def __init__(self, lines: Floats) -> None:
        self._lines, self._scale = lines, _AXIS_BINS / max(lines[-1] - lines[0], TOLERANCE)
        # A bin without a grid line lies in one tile. The other bins get -1, and their points need a search.
        counts = np.bincount(self._bins(lines), minlength=_AXIS_BINS + 1)
        self._tiles = np.where(counts > 0, -1, np.cumsum(counts)).astype(np.int16)

    def tiles(self, ordinates: Floats) -> Ints:
        tiles = self._tiles[self._bins(ordinates)].astype(np.intp)
        unsure = np.flatnonzero(tiles < 0)
        tiles[unsure] = self._lines.searchsorted(ordinates[unsure])
        return tiles

    def _bins(self, ordinates: Floats) -> Ints:
        inside = np.fmax(np.fmin(ordinates, self._lines[-1]), self._lines[0])  # NaN goes to the last line.
        return np.asarray((inside - self._lines[0]) * self._scale, np.intp)


class AreaRaster:
    """A grid of tiles that locates most points without a polygon test. `len(polygons)` means no area."""

    def __init__(self, polygons: NDArray[Any], margin: float) -> None:
        self._none = len(polygons)
        starts, ends, owners = _edges(polygons)
        self._choose_grid_lines(starts, ends)
        self._x_axis, self._y_axis = _Axis(self._xs), _Axis(self._ys)
        tile_count = self._width * (len(self._ys) + 1)
        areas, tiles = np.divmod(self._edge_tiles(starts, ends, owners, margin, tile_count), tile_count)
        self._inside = self._fill(polygons, areas, tiles, tile_count)

        relevant = areas < self._inside[tiles]
        self._nearby = areas[relevant][np.argsort(tiles[relevant], kind="stable")]
        self._first = np.zeros(tile_count + 1, np.int32)
        np.cumsum(np.bincount(tiles[relevant], minlength=tile_count), out=self._first[1:])

    def look_up(self, lons: Floats, lats: Floats) -> tuple[Ints, Ints, Ints]:
        """Return each point's first certain area, then the pairs of point and earlier area to test."""
        tiles = self._y_axis.tiles(lats) * self._width + self._x_axis.tiles(lons)
        first = self._first[tiles]
        slots, points = _expand_ranges(
            first.astype(np.intp), (self._first[tiles + 1] - first).astype(np.intp)
        )
        return self._inside[tiles].astype(np.intp), points, self._nearby[slots]

    def _choose_grid_lines(self, starts: Floats, ends: Floats) -> None:
        """Use as many grid lines as keep the index small, however long the edges are."""
        lines = int(np.clip(8 * np.sqrt(len(starts)), 64, _MAX_GRID_LINES))
        while True:
            self._xs, self._ys = _lines(starts[:, 0], lines), _lines(starts[:, 1], lines)
            self._width = len(self._xs) + 1
            if lines <= 8 or np.abs(self._tile_of(starts) - self._tile_of(ends)).sum() < _MAX_EDGE_TILES:
                return
            lines //= 2

    def _tile_of(self, points: Floats) -> Ints:
        return np.column_stack([self._xs.searchsorted(points[:, 0]), self._ys.searchsorted(points[:, 1])])

    def _edge_tiles(self, starts: Floats, ends: Floats, owners: Ints, margin: float, tile_count: int) -> Ints:
        """Return `area * tile_count + tile`, sorted, for each tile that may be near an area's edge."""
        found = []
        while len(starts):
            low = self._tile_of(np.minimum(starts, ends) - margin)
            size = self._tile_of(np.maximum(starts, ends) + margin) - low + 1
            # Halve each edge until its bounding box is a good approximation of it.
            done = (size.min(axis=1) == 1) | (size.max(axis=1) <= 2)
            done |= np.abs(ends - starts).min(axis=1) < margin
            low, size = low[done], size[done]
            nth, edge = _expand_ranges(np.zeros(len(size), np.intp), size.prod(axis=1))
            row, column = np.divmod(nth, size[edge, 0])
            tiles = (low[edge, 1] + row) * self._width + low[edge, 0] + column
            found.append(owners[done][edge] * tile_count + tiles)
            starts, ends, owners = starts[~done], ends[~done], np.tile(owners[~done], 2)
            middles = (starts + ends) / 2
            starts, ends = np.vstack([starts, middles]), np.vstack([middles, ends])
        keys = np.sort(np.concatenate(found))
        return keys[np.diff(keys, prepend=-1) > 0]

    def _fill(self, polygons: NDArray[Any], areas: Ints, tiles: Ints, tile_count: int) -> NDArray[np.int32]:
        """Find each tile's area. One point decides for all tiles in a row between two edge tiles."""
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
    """Return grid lines: half evenly spaced, half at the vertices. The outermost are outside every area."""
    even = np.linspace(ordinates.min() - 1e-6, ordinates.max() + 1e-6, count // 2)
    lines = np.sort(np.concatenate([even, np.quantile(ordinates, np.linspace(0, 1, count // 2))]))
    # Lines that differ only by rounding would put each edge along them in many more tiles.
    return lines[np.diff(lines, prepend=-np.inf) > 10 * TOLERANCE]


class Areas:
    """An immutable layer of valid polygons within ±180°, in the order of its file.

    If several areas contain a point, the smallest wins, and among equals the first. Threads may share a
    layer: its methods take a lock, because GEOS builds its indexes lazily.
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
        self._coverage = Coverage(self._ranked)
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self.ids)

    def __reduce__(self) -> tuple[Any, ...]:
        return Areas, (self.ids, self.names, self.geometries, self.warnings)

    def locate(self, lons: ArrayLike, lats: ArrayLike) -> Ints:
        """Return the index of each point's area, or -1. NaN is in no area."""
        xs, ys = np.asarray(lons, np.float64), np.asarray(lats, np.float64)
        with self._lock:
            ranks = self._ranks(xs, ys)
            seam = np.flatnonzero((np.abs(xs) == 180) & (ranks == len(self)))
            if len(seam):
                ranks[seam] = self._ranks(-xs[seam], ys[seam])
        return self._index_of_rank[ranks]

    def each_covers(self, indexes: Ints, shapes: NDArray[Any]) -> NDArray[np.bool_]:
        """Test quickly which small valid shapes are covered. Use `cover` for those that give False.

        `indexes` gives the most likely area of each shape.
        """
        with self._lock:
            covered = shapely.contains_properly(self._ranked[self._rank_of_index[indexes]], shapes)
            if not covered.all():
                covered[~covered] = self._coverage.each_contains(shapes[~covered])
            return covered

    def cover(self, parts: NDArray[Any]) -> bool:
        """Return whether the areas together contain all of these valid lines and polygons.

        Raise `InvalidEvent` if they meet so many areas that the test would take too long.
        """
        # Most shapes that leave the areas have one of these points outside, and need no union of areas.
        probes = shapely.get_coordinates(shapely.segmentize(parts, _probe_spacing(parts)))
        outside = probes[self.locate(probes[:, 0], probes[:, 1]) < 0]
        outside = outside[:: len(outside) // _MAX_PROBES + 1]
        with self._lock:
            return self._coverage.is_near_all(shapely.points(outside)) and self._coverage.contains(parts)

    def _ranks(self, xs: Floats, ys: Floats) -> Ints:
        ranks, points, nearby = self._grid.look_up(xs, ys)
        inside = shapely.intersects_xy(self._ranked[nearby], xs[points], ys[points])
        np.minimum.at(ranks, points[inside], nearby[inside])
        left = ranks[points] == len(self)
        if left.any():
            points, nearby = points[left], nearby[left]
            close = shapely.dwithin(self._ranked[nearby], shapely.points(xs[points], ys[points]), TOLERANCE)
            np.minimum.at(ranks, points[close], nearby[close])
        return ranks


def _probe_spacing(parts: NDArray[Any]) -> float:
    return max(float(shapely.length(parts).sum()) / _MAX_PROBES, TOLERANCE)
