"""Computes the area that the map shows, and the cell at each pixel.

A character is two pixels high, which makes pixels about square.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate

from geowatch.api.cells import Cell
from geowatch.spatial.grids import GRIDS

KM_PER_DEGREE = 111.2
_OUTLIER_SHARE = 0.01
"""This share of traffic may lie beyond each edge, so that events at (0, 0) do not shrink a city to a dot."""


def _wrap_degrees(degrees: float) -> float:
    return (degrees + 180) % 360 - 180


def _lon_scale(lat: float) -> float:
    return max(math.cos(math.radians(lat)), 0.1)


@dataclass(frozen=True)
class Viewport:
    lat: float
    lon: float
    step: float
    """Degrees of latitude in a pixel."""
    width: int
    height: int

    def pixel(self, lat: float, lon: float) -> tuple[int, int] | None:
        x = self.width / 2 + _wrap_degrees(lon - self.lon) * _lon_scale(self.lat) / self.step
        y = self.height / 2 - (lat - self.lat) / self.step
        return (int(x), int(y)) if 0 <= x < self.width and 0 <= y < self.height else None

    def around(self, cell: Cell) -> "Viewport":
        return replace(self, lat=cell.lat, lon=cell.lon)

    def resembles(self, other: "Viewport") -> bool:
        """Whether two viewports are so similar that the map should not move."""
        at = self.pixel(other.lat, other.lon)
        central = at is not None and abs(at[0] / self.width - 0.5) + abs(at[1] / self.height - 0.5) < 0.25
        same_size = (self.width, self.height) == (other.width, other.height)
        return same_size and central and 0.7 < self.step / other.step < 1.4


def _extent(values: list[tuple[float, float]]) -> tuple[float, float]:
    """Return the lowest and highest of (position, weight) pairs, without the outliers."""
    values.sort()
    sums = list(accumulate(weight for _, weight in values))
    low = next(n for n, total in enumerate(sums) if total >= sums[-1] * _OUTLIER_SHARE)
    high = next(n for n, total in enumerate(sums) if total >= sums[-1] * (1 - _OUTLIER_SHARE))
    return values[low][0], values[high][0]


def _cell_degrees(scheme: str | None, cell: Cell) -> float:
    """Estimate a cell's height in degrees, by stepping north or south from its centre to its edge."""
    grid, reach = GRIDS.get(scheme or ""), 1e-6
    if grid is None or (size := grid.size_of(cell.cell)) is None:
        return 0.01
    toward_equator = -1 if cell.lat > 0 else 1
    while reach < 45 and grid.cell(cell.lat + toward_equator * reach, cell.lon, size) == cell.cell:
        reach *= 1.2
    return 2 * reach


def fit_viewport(cells: Sequence[Cell], scheme: str | None, width: int, height: int) -> Viewport:
    """Fit a viewport to cells, which are sorted busiest first.

    Longitudes are measured from the first cell, so the antimeridian does not split the map.
    """
    hottest, margin = cells[0], _cell_degrees(scheme, cells[0])
    south, north = _extent([(cell.lat, cell.rate) for cell in cells])
    west, east = _extent([(_wrap_degrees(cell.lon - hottest.lon), cell.rate) for cell in cells])
    lat = (south + north) / 2
    across, up = (east - west) * _lon_scale(lat), north - south
    step = max((max(across, margin) + margin) / width, (max(up, margin) + margin) / height)
    return Viewport(lat, _wrap_degrees(hottest.lon + (west + east) / 2), step, width, height)


@lru_cache(maxsize=4)
def cells_under(view: Viewport, scheme: str | None, example: str) -> list[list[str | None]]:
    """Return the cell at each pixel, in the grid and size of `example`.

    This gives cells their true shapes.
    """
    grid = GRIDS.get(scheme or "")
    size = grid.size_of(example) if grid else None
    blank: list[str | None] = [None] * view.width
    if grid is None or size is None:
        return [blank] * view.height
    easts = [(x + 0.5 - view.width / 2) * view.step / _lon_scale(view.lat) for x in range(view.width)]
    lons = [_wrap_degrees(view.lon + east) if abs(east) <= 180 else None for east in easts]
    lats = (view.lat - (y + 0.5 - view.height / 2) * view.step for y in range(view.height))
    return [
        [None if lon is None else grid.cell(lat, lon, size) for lon in lons] if abs(lat) <= 90 else blank
        for lat in lats
    ]
