"""Detects a topic's grid and its producers' partitioners from sampled keys."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

import numpy as np

from geowatch.analysis.attribution.sample import LONGEST_KEY, Floats, Ints, Sample, sums
from geowatch.keys.partitioners import PARTITIONERS
from geowatch.keys.spelling import CellKey, read_key
from geowatch.spatial.grids import GRIDS

_RECORDS_TRIED = 400
_MIN_CELLS = 8
_SHORTEST = {"quadkey": 6, "s2": 4, "geohash": 4}


def detect_grid(sample: Sample) -> str | None:
    rows: list[int] = _pick_by_weight(sample.weight, _RECORDS_TRIED).tolist() if len(sample) else []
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


def _pick_by_weight(weight: Floats, count: int) -> Ints:
    """Pick rows at even steps of weight, so that a majority of them is a majority of the traffic."""
    running = weight.cumsum()
    return np.asarray(np.searchsorted(running, (np.arange(count) + 0.5) / count * running[-1]))


def _points_inside(sample: Sample, cells: Sequence[tuple[int, CellKey]], grid: str) -> float | None:
    """Return the share of events that lie in their key's cell, or None if few have a position."""
    inside = []
    for row, key in cells:
        lat, lon = float(sample.payloads["lat"][row]), float(sample.payloads["lon"][row])
        if not math.isnan(lat):
            inside.append(GRIDS[grid].cell(lat, lon, key.size) == key.cell)
    return sum(inside) / len(inside) if 4 * len(inside) > len(cells) else None


def _looks_like(grid: str, keys: Sequence[bytes | None]) -> bool:
    """Judge by the keys alone: many cells of one size, whose last characters vary unlike a counter's."""
    tried = [key for key in keys[:_RECORDS_TRIED] if key is not None]
    read = [cell for key in tried if (cell := read_key(key, grid))]
    size, count = Counter(cell.size for cell in read).most_common(1)[0] if read else (0, 0)
    cells = {cell.cell for cell in read if cell.size == size}
    if count < 0.95 * len(tried) or len(cells) < _MIN_CELLS or min(map(len, cells)) < _SHORTEST[grid]:
        return False
    if grid == "quadkey":
        return {cell[-1] for cell in cells} == set("0123")
    if grid == "s2":
        return any(not cell.isdigit() for cell in cells) and any(cell[-1].isalpha() for cell in cells)
    return _like_geohashes(cells)


def _like_geohashes(cells: set[str]) -> bool:
    """Geohashes end in digits and in letters after `f`, and share prefixes. Random ids do not."""
    ends = {cell[-1] for cell in cells}
    beginnings = Counter(cell[:2] for cell in cells)
    gathered = beginnings.most_common(1)[0][1] >= max(4, len(cells) / 10)
    return gathered and any(end.isdigit() for end in ends) and sum(end > "f" for end in ends) >= 3


Mix = Mapping[str, float]
"""Each partitioner's share of the keyed traffic."""

_PAIRS_TRIED = 2000
_MAX_UNEXPLAINED = 0.05
_NEGLIGIBLE = 0.005


def partitions_of(keys: Iterable[bytes], names: Iterable[str], partitions: int) -> Ints:
    """The partition of each key (rows) by each partitioner (columns)."""
    partitioners = [PARTITIONERS[name] for name in names]
    table = [partitioner(key, partitions) for key in keys for partitioner in partitioners]
    return np.array(table, int).reshape(-1, len(partitioners))


def detect_mix(sample: Sample, configured: Mix | None = None) -> Mix | None:
    """Detect the partitioners in use. Return None if none explains the keys' partitions.

    A configured mix is kept unless the sample contradicts it.
    """
    names = list(configured or PARTITIONERS)
    keys, seen_on, weight = _pairs(sample)
    if not keys:
        return configured
    matches = partitions_of(keys, names, sample.partitions) == seen_on[:, None]

    def explained(columns: Sequence[int]) -> float:
        return float(weight[matches[:, columns].any(axis=1)].sum())

    best = explained(range(len(names)))
    if best < 1 - _MAX_UNEXPLAINED:
        return None
    if configured:
        return configured
    # Any partitioner is right by chance now and then, so the fewest that explain the traffic win.
    subsets = (list(some) for size in range(len(names)) for some in combinations(range(len(names)), size + 1))
    used = next(subset for subset in subsets if explained(subset) >= best - _NEGLIGIBLE)
    shares = likeliest_shares(matches[:, used].astype(float), weight)
    return {names[column]: float(share) for column, share in zip(used, shares, strict=True)}


def likeliest_shares(matches: Floats, weight: Floats) -> Floats:
    """Expectation-maximisation: a record that several partitioners explain is divided by their shares."""
    explained = matches.any(axis=1)
    matches, weight = matches[explained], weight[explained] / weight[explained].sum()
    shares = np.full(matches.shape[1], 1 / matches.shape[1])
    for _ in range(30):
        shares = shares * ((weight / (matches @ shares)) @ matches)
    return np.asarray(shares / shares.sum())


def _pairs(sample: Sample) -> tuple[list[bytes], Ints, Floats]:
    """List keys, their partitions and their shares. If there are many, pick some by weight."""
    whole = np.array([key is not None and len(key) <= LONGEST_KEY for key in sample.keys], bool)
    hashable = whole[sample.key]
    if not hashable.any():
        return [], np.array([], int), np.array([])
    pair, weight = (sample.key * sample.partitions + sample.partition)[hashable], sample.weight[hashable]
    if len(sample.keys) > _PAIRS_TRIED:
        pair, weight = pair[_pick_by_weight(weight, _PAIRS_TRIED)], np.ones(_PAIRS_TRIED)
    pairs, index = np.unique(pair, return_inverse=True)
    keys = [sample.keys[number] or b"" for number in pairs // sample.partitions]
    return keys, pairs % sample.partitions, sums(index, weight) / weight.sum()
