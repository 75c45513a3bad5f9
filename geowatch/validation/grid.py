"""A grid over the areas that answers for most points by one look-up.

A tile that no edge touches lies wholly inside an area or wholly outside. Only points in the other
tiles need a test, and only against the areas whose edges pass through. The grid's lines crowd where
the vertices do, so a layer of a few distant cities is served as well as one city.
"""

from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]

_MOST_LINES = 1024
_MOST_EDGE_TILES = 2_000_000


def spread(starts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """Every integer of the given ranges, and the number of the range that each came from."""
    source = np.repeat(np.arange(len(counts)), counts)
    return np.arange(len(source)) + (starts - (np.cumsum(counts) - counts))[source], source


class Grid:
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
