"""Which grid, if any, a topic's keys are cells of.

An H3 id is long and checks itself. The other grids accept nearly any short text (`bus123` is a
geohash, `12` a quadkey, `101` an S2 token), so they need evidence.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from geowatch.analysis.attribution.sample import Sample
from geowatch.analysis.attribution.spelling import CellKey, read_key
from geowatch.routing.grids import GRIDS

_RECORDS_TRIED = 400
_FEWEST_CELLS = 8
_SHORTEST = {"quadkey": 6, "s2": 4, "geohash": 4}


def detect_grid(sample: Sample) -> str | None:
    rows = _by_traffic(sample)
    keyed = [(row, key) for row in rows if (key := sample.keys[sample.key[row]]) is not None]
    for grid in ("h3", *_SHORTEST):
        cells = [(row, cell) for row, key in keyed if (cell := read_key(key, grid))]
        if 2 * len(cells) <= len(keyed):
            continue
        if grid == "h3":
            return grid
        inside = _points_inside(sample, cells, grid)
        if _looks_like(grid, sample.keys) if inside is None else inside > 0.5:
            return grid
    return None


def _by_traffic(sample: Sample) -> list[int]:
    """Rows at even steps of weight, so that a majority of them is a majority of the traffic."""
    if not len(sample):
        return []
    running = sample.weight.cumsum()
    steps = (np.arange(_RECORDS_TRIED) + 0.5) / _RECORDS_TRIED * running[-1]
    return [int(row) for row in np.searchsorted(running, steps)]


def _points_inside(sample: Sample, cells: Sequence[tuple[int, CellKey]], grid: str) -> float | None:
    """The share of events that lie in the cell their key names; None where few have a position."""
    inside = []
    for row, key in cells:
        lat, lon = float(sample.payloads["lat"][row]), float(sample.payloads["lon"][row])
        if not math.isnan(lat):
            inside.append(GRIDS[grid].cell(lat, lon, key.size) == key.cell)
    return sum(inside) / len(inside) if 4 * len(inside) > len(cells) else None


def _looks_like(grid: str, keys: Sequence[bytes | None]) -> bool:
    """Without positions: many cells of one size, whose ends vary as a grid's do and a counter's do not."""
    tried = [key for key in keys[:_RECORDS_TRIED] if key is not None]
    read = [cell for key in tried if (cell := read_key(key, grid))]
    size, count = Counter(cell.size for cell in read).most_common(1)[0] if read else (0, 0)
    cells = {cell.cell for cell in read if cell.size == size}
    if count < 0.95 * len(tried) or len(cells) < _FEWEST_CELLS or min(map(len, cells)) < _SHORTEST[grid]:
        return False
    if grid == "quadkey":
        return {cell[-1] for cell in cells} == set("0123")
    if grid == "s2":
        return any(not cell.isdigit() for cell in cells) and any(cell[-1].isalpha() for cell in cells)
    return _like_geohashes(cells)


def _like_geohashes(cells: set[str]) -> bool:
    """Both digits and letters past `f` at the end, and shared beginnings, which random ids lack."""
    ends = {cell[-1] for cell in cells}
    beginnings = Counter(cell[:2] for cell in cells)
    gathered = beginnings.most_common(1)[0][1] >= max(4, len(cells) / 10)
    return gathered and any(end.isdigit() for end in ends) and sum(end > "f" for end in ends) >= 3
