"""Compares keying strategies on one set of events, by skew and by the order that they keep."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from math import floor
from typing import Protocol

from geowatch.keys.salted import id_bytes
from geowatch.keys.spelling import window_key
from geowatch.spatial.grids import GRIDS
from geowatch.text import duration

SIZES = {"h3": (5, 6, 7, 8, 9), "geohash": (4, 5, 6, 7), "s2": (9, 11, 13, 15), "quadkey": (10, 12, 14, 16)}
EVEN_CV = 0.3
EVEN_PEAK = 2.0
ENOUGH_PER_PARTITION = 100
"""With fewer events, chance alone gives a CV above 0.1."""


class EventPoint(Protocol):
    @property
    def lat(self) -> float: ...
    @property
    def lon(self) -> float: ...
    @property
    def time(self) -> datetime | None: ...
    @property
    def entity(self) -> str | None: ...


@dataclass(frozen=True, slots=True)
class Partitioning:
    partitioner: Callable[[bytes, int], int]
    count: int
    grown: int
    """The count after partitions are added."""


@dataclass(frozen=True, slots=True)
class Score:
    strategy: str
    size: int | None
    keys: int | None
    cv: float
    peak: float
    """The busiest partition over the mean."""
    in_order: str
    moved_share: float | None
    """The share of keys that change partition when partitions are added."""

    @property
    def name(self) -> str:
        return self.strategy if self.size is None else f"{self.strategy} {self.size}"

    @property
    def even(self) -> bool:
        return self.cv < EVEN_CV and self.peak <= EVEN_PEAK


class KeyingComparison:
    """Counts events by key, for every strategy. Memory grows with distinct keys, not with events."""

    def __init__(self, window_seconds: int, regions: str = "1° square") -> None:
        self.events = 0
        self._window = window_seconds
        self._region_name = regions
        # H3's cells do not nest exactly. The other grids' do, so their finest cells give the rest.
        finest = [(name, sizes[-1]) for name, sizes in SIZES.items() if name != "h3"]
        counted = [*(("h3", size) for size in SIZES["h3"]), *finest]
        self._cells: dict[tuple[str, int], Counter[str]] = {grid: Counter() for grid in counted}
        self._regions: Counter[str] = Counter()
        self._entities: Counter[bytes] = Counter()
        self._windows: Counter[bytes] = Counter()

    def add(self, events: Sequence[EventPoint], regions: Sequence[str] | None = None) -> None:
        """Count events. `regions` has each event's region; without it, regions are squares of one degree."""
        self.events += len(events)
        for (name, size), cells in self._cells.items():
            cell = GRIDS[name].cell
            cells.update(cell(event.lat, event.lon, size) for event in events)
        self._regions.update(regions or (f"{floor(event.lat)},{floor(event.lon)}" for event in events))
        for event in events:
            if event.entity is not None:
                self._entities[id_bytes(event.entity)] += 1
                if event.time is not None:
                    self._windows[window_key(event.entity, event.time, self._window)] += 1

    def scores(self, over: Partitioning) -> Iterator[Score]:
        if self._entities:
            yield _score("entity", None, self._entities, "each entity", over)
        if self._windows:
            order = f"each entity, within {duration(self._window)}"
            yield _score("entity + window", None, self._windows, order, over)
        for name, sizes in SIZES.items():
            for size in sizes:
                yield _score(name, size, self._keys(name, size), "each cell", over)
        regions = {id_bytes(region): count for region, count in self._regions.items()}
        yield _score("region", None, regions, f"each {self._region_name}", over)
        each, spare = divmod(self.events, over.count)
        loads = [each + (number < spare) for number in range(over.count)]
        yield Score("round robin", None, None, *_skew(loads), "nothing", None)

    def caveats(self, over: Partitioning) -> Iterator[str]:
        if not self._entities:
            yield "No event has an entity, so keying by entity is left out: name it with --entity-field."
        elif missing := self.events - self._entities.total():
            yield f"Events without an entity ({missing:,}) are left out of the entity rows."
        if untimed := self._entities.total() - self._windows.total():
            yield f"Events without a time ({untimed:,}) are left out of keying by entity and window."
        if self._windows:
            yield "Windowed keys are scored over the whole file; in one window they skew like entity keys."
        if self.events < ENOUGH_PER_PARTITION * over.count:
            yield f"So few events show skew by chance: give at least {ENOUGH_PER_PARTITION * over.count:,}."

    def _keys(self, name: str, size: int) -> dict[bytes, int]:
        cells = self._cells.get((name, size))
        if cells is None:
            grid, cells = GRIDS[name], Counter()
            for fine, count in self._cells[name, SIZES[name][-1]].items():
                cells[grid.cell(*grid.centre(fine), size)] += count
        return {cell.encode(): count for cell, count in cells.items()}


def _skew(loads: Sequence[int]) -> tuple[float, float]:
    mean = statistics.fmean(loads)
    return statistics.pstdev(loads) / mean, max(loads) / mean


def _score(
    strategy: str, size: int | None, keys: Mapping[bytes, int], order: str, over: Partitioning
) -> Score:
    loads, moved = [0] * over.count, 0
    for key, count in keys.items():
        partition = over.partitioner(key, over.count)
        loads[partition] += count
        moved += partition != over.partitioner(key, over.grown)
    return Score(strategy, size, len(keys), *_skew(loads), order, moved / len(keys))


def recommendation(scores: Sequence[Score]) -> str:
    """Recommend the even strategy with the fewest keys, since larger cells keep more events in order."""
    spatial = [score for score in scores if score.strategy in SIZES and score.even]
    if spatial:
        best = min(spatial, key=lambda score: (score.keys, score.cv))
        advice = f"The largest cells that spread evenly are {best.name} (CV {best.cv:.2f})."
        advice += " Larger ones need salts, which `geowatch plan` places."
    else:
        advice = "No cell size spreads these events evenly: salt the hot cells, as `geowatch plan` does."
    if any(score.strategy == "entity" and score.even for score in scores):
        advice += " If only each entity's order matters, key by entity."
    return advice
