"""Which piece of the Earth the map shows, and which cell lies under each of its pixels.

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
_STRAY_SHARE = 0.01
"""Traffic left outside each edge, so that a few events at (0, 0) do not shrink a city to a dot."""


def _short_way(degrees: float) -> float:
    return (degrees + 180) % 360 - 180


def _squeeze(lat: float) -> float:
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
        x = self.width / 2 + _short_way(lon - self.lon) * _squeeze(self.lat) / self.step
        y = self.height / 2 - (lat - self.lat) / self.step
        return (int(x), int(y)) if 0 <= x < self.width and 0 <= y < self.height else None

    def around(self, cell: Cell) -> "Viewport":
        return replace(self, lat=cell.lat, lon=cell.lon)

    def resembles(self, other: "Viewport") -> bool:
        """Close enough that moving the map would only distract."""
        at = self.pixel(other.lat, other.lon)
        central = at is not None and abs(at[0] / self.width - 0.5) + abs(at[1] / self.height - 0.5) < 0.25
        same_size = (self.width, self.height) == (other.width, other.height)
        return same_size and central and 0.7 < self.step / other.step < 1.4


def _extent(values: list[tuple[float, float]]) -> tuple[float, float]:
    """Of (position, weight), without the strays."""
    values.sort()
    sums = list(accumulate(weight for _, weight in values))
    low = next(n for n, total in enumerate(sums) if total >= sums[-1] * _STRAY_SHARE)
    high = next(n for n, total in enumerate(sums) if total >= sums[-1] * (1 - _STRAY_SHARE))
    return values[low][0], values[high][0]


def _cell_degrees(scheme: str | None, cell: Cell) -> float:
    """About how tall a cell is, found by walking north or south out of it."""
    grid, reach = GRIDS.get(scheme or ""), 1e-6
    if grid is None or (size := grid.size_of(cell.cell)) is None:
        return 0.01
    toward_equator = -1 if cell.lat > 0 else 1
    while reach < 45 and grid.cell(cell.lat + toward_equator * reach, cell.lon, size) == cell.cell:
        reach *= 1.2
    return 2 * reach


def framing(cells: Sequence[Cell], scheme: str | None, width: int, height: int) -> Viewport:
    """`cells` has the hottest first; longitudes are measured from it, so the antimeridian is no edge."""
    hottest, margin = cells[0], _cell_degrees(scheme, cells[0])
    south, north = _extent([(cell.lat, cell.rate) for cell in cells])
    west, east = _extent([(_short_way(cell.lon - hottest.lon), cell.rate) for cell in cells])
    lat = (south + north) / 2
    across, up = (east - west) * _squeeze(lat), north - south
    step = max((max(across, margin) + margin) / width, (max(up, margin) + margin) / height)
    return Viewport(lat, _short_way(hottest.lon + (west + east) / 2), step, width, height)


@lru_cache(maxsize=4)
def cells_under(view: Viewport, scheme: str | None, example: str) -> list[list[str | None]]:
    """For each pixel, the cell of the same grid and size as `example`. Asking the grid gives true shapes."""
    grid = GRIDS.get(scheme or "")
    size = grid.size_of(example) if grid else None
    blank: list[str | None] = [None] * view.width
    if grid is None or size is None:
        return [blank] * view.height
    easts = [(x + 0.5 - view.width / 2) * view.step / _squeeze(view.lat) for x in range(view.width)]
    lons = [_short_way(view.lon + east) if abs(east) <= 180 else None for east in easts]
    lats = (view.lat - (y + 0.5 - view.height / 2) * view.step for y in range(view.height))
    return [
        [None if lon is None else grid.cell(lat, lon, size) for lon in lons] if abs(lat) <= 90 else blank
        for lat in lats
    ]
