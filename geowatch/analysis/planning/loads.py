"""The load on each partition, as cells are taken off and put back under other keys."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from h3.api.basic_int import latlng_to_cell

from geowatch.analysis.attribution.cells import Attribution
from geowatch.analysis.attribution.detection import Mix, homes
from geowatch.analysis.attribution.sample import NO_ENTITY, Floats, Ints, Mask, sums
from geowatch.analysis.planning.adoption import carries_salt, following, in_force_since
from geowatch.keys.salted import CHILDREN, By, Entry, SaltedSet, child_index, salt_key
from geowatch.spatial.grids import h3_resolution


class SaltChoice(NamedTuple):
    by: By
    salts: tuple[int, ...]
    separator: str = ":"

    @classmethod
    def of(cls, entry: Entry) -> "SaltChoice":
        return cls(entry.by, entry.salts, entry.separator)

    @property
    def spreads(self) -> bool:
        return len(set(self.salts)) > 1


@dataclass(frozen=True)
class Hashing:
    """Who turns keys into partitions."""

    producers: Mix
    rekeyed: bool = False
    """The validator writes the salted keys, by murmur2, whatever the producers use."""

    @property
    def salted(self) -> Mix:
        return {"murmur2": 1.0} if self.rekeyed else self.producers


class CellTraffic:
    """A cell's sampled records, and any traffic expected on top. A *footprint* is a rate by partition."""

    def __init__(
        self, traffic: Attribution, hashing: Hashing, cell: str, expected: float = 0, rows: Ints | None = None
    ) -> None:
        self.cell = cell
        self.rows = traffic.rows(cell) if rows is None else rows
        self._traffic = traffic
        self._sample = traffic.sample
        self._hashing = hashing
        self._expected = expected
        self._weight = self._sample.weight[self.rows]
        self._tables: dict[str, Ints] = {}
        self.rate = float(self._weight.sum()) + expected

    def only(self, which: Mask) -> "CellTraffic":
        return CellTraffic(self._traffic, self._hashing, self.cell, rows=self.rows[which])

    @cached_property
    def prefix(self) -> str:
        usual = self._traffic.usual_key(self.cell)
        return usual.prefix if usual else ""

    @cached_property
    def seen(self) -> Floats:
        return sums(self._sample.partition[self.rows], self._weight, self._sample.partitions)

    def footprint(self, choice: SaltChoice | None) -> Floats:
        """With None, under the bare key."""
        if choice is None:
            mix, keys = self._hashing.producers, [self._traffic.bare_key(self.cell)]
            pieces = self._shares.T @ self._weight + self._expected * np.array(list(mix.values()))
        else:
            mix = self._hashing.salted
            keys = [salt_key(self.cell, salt, choice.separator, self.prefix) for salt in choice.salts]
            pieces = self.pieces(choice.by, len(keys))
        count = self._sample.partitions
        return sums(homes(keys, mix, count).ravel(), pieces.ravel(), count)

    def pieces(self, by: By, count: int) -> Floats:
        """The rate that takes each of `count` salts (rows) through each partitioner (columns)."""
        entity = self._sample.payloads["entity"][self.rows]
        # An event without an entity is salted by its own id, so such traffic divides evenly.
        even = entity == NO_ENTITY if by == "entity" else np.zeros(len(entity), bool)
        index = entity % count if by == "entity" else self._children
        shares = np.ones((len(entity), 1)) if self._hashing.rekeyed else self._shares
        weights = shares * self._weight[:, None]
        pieces = np.stack([sums(index[~even], column[~even], count) for column in weights.T], axis=1)
        expected = self._expected * np.array(list(self._hashing.salted.values()))
        return pieces + (weights[even].sum(axis=0) + expected) / count  # type: ignore[no-any-return]

    def table(self, salts: int, separator: str) -> Ints:
        """The partition that each of the first salts (rows) has by each partitioner (columns)."""
        if len(self._tables.get(separator, ())) < salts:
            keys = (salt_key(self.cell, salt, separator, self.prefix) for salt in range(salts))
            self._tables[separator] = homes(keys, self._hashing.salted, self._sample.partitions)
        return self._tables[separator][:salts]

    @property
    def can_split(self) -> bool:
        placed = np.isfinite(self._sample.payloads["lat"][self.rows])
        return h3_resolution(self.cell) not in (None, 15) and self._weight[placed].sum() > 0.9 * self.rate

    @property
    def largest_entity(self) -> float:
        entity = self._sample.payloads["entity"][self.rows]
        known = entity != NO_ENTITY
        return float(sums(np.unique(entity[known], return_inverse=True)[1], self._weight[known], 1).max())

    @cached_property
    def _children(self) -> Ints:
        """An event without a point counts as being at the centre, as in the router."""
        resolution = h3_resolution(self.cell) or 0
        payloads = self._sample.payloads[self.rows]
        placed = np.isfinite(payloads["lat"])
        points = zip(payloads["lat"][placed].tolist(), payloads["lon"][placed].tolist(), strict=True)
        children = np.zeros(len(payloads), int)
        children[placed] = [
            child_index(latlng_to_cell(*point, resolution + 1), resolution) for point in points
        ]
        return children % CHILDREN

    @cached_property
    def _shares(self) -> Floats:
        """How likely each record (rows) is to have come through each partitioner (columns)."""
        mix = self._hashing.producers
        prior = np.array(list(mix.values()))
        if len(mix) == 1:
            return np.ones((len(self.rows), 1))
        numbers, index = np.unique(self._sample.key[self.rows], return_inverse=True)
        table = homes((self._sample.keys[n] or b"" for n in numbers), mix, self._sample.partitions)
        fits = table[index] == self._sample.partition[self.rows, None]
        likely = np.where(fits.any(axis=1, keepdims=True), fits * prior, prior)
        return likely / likely.sum(axis=1, keepdims=True)  # type: ignore[no-any-return]


SMALLEST_CELL = 0.02
"""Of the mean partition. A smaller cell is not worth a change."""


class PartitionLoads:
    """It starts as the load under the current set, also while the window still holds older keys.

    An entry that producers are seen to ignore counts as its traffic really arrives.
    """

    def __init__(self, traffic: Attribution, hashing: Hashing, current: SaltedSet) -> None:
        self.traffic = traffic
        self.hashing = hashing
        self.current = current
        self.entries = current.by_cell()
        self.following = following(traffic, current)
        self.load = traffic.sample.rates.copy()
        self.mean = float(self.load.mean())
        self._demands: dict[str, CellTraffic] = {}
        self._footprints: dict[str, Floats] = {}
        self._tenants = self._notable_tenants()
        for entry in current.entries:
            self._take_up(entry)
        self._take_back_removals()
        self.errors = self._errors()
        """The standard error of each partition's load."""

    def demand(self, cell: str) -> CellTraffic:
        if cell not in self._demands:
            self._demands[cell] = CellTraffic(self.traffic, self.hashing, cell)
        return self._demands[cell]

    def footprint(self, cell: str) -> Floats:
        return self._footprints[cell] if cell in self._footprints else self.demand(cell).seen

    def without(self, cell: str) -> Floats:
        return self.load - self.footprint(cell)

    def put(self, cell: str, footprint: Floats) -> None:
        old = self.footprint(cell)
        self.load = np.maximum(self.load - old + footprint, 0)
        self._footprints[cell] = footprint
        for partition in np.flatnonzero(old).tolist():
            self._tenants[partition].pop(cell, None)
        for partition in np.flatnonzero(footprint >= SMALLEST_CELL * self.mean).tolist():
            self._tenants[partition][cell] = float(footprint[partition])

    def route(self, cell: str, choice: SaltChoice | None) -> None:
        self.put(cell, self.demand(cell).footprint(choice))

    def expect(self, cell: str, rate: float) -> None:
        """Add traffic that has not come yet, under the cell's present key."""
        entry = self.entries.get(cell)
        present = self.footprint(cell)
        extra = CellTraffic(self.traffic, self.hashing, cell, rate, rows=self.demand(cell).rows[:0])
        self._demands[cell] = CellTraffic(self.traffic, self.hashing, cell, rate)
        self.put(cell, present + extra.footprint(SaltChoice.of(entry) if entry else None))
        self.mean = float(self.load.mean())

    def tenants(self, partition: int) -> list[str]:
        """The cells that are worth changing, by their rate on this partition."""
        rates = self._tenants[partition]
        return sorted(rates, key=lambda cell: (-rates[cell], cell))

    def _notable_tenants(self) -> dict[int, dict[str, float]]:
        """A cell whose rate is within its margin of nothing may be a fluke of the sample."""
        tally = self.traffic.by_cell
        sure = (tally.rate > tally.margin)[tally.pair_group]
        tenants: dict[int, dict[str, float]] = defaultdict(dict)
        for pair in np.flatnonzero(sure & (tally.pair_rate >= SMALLEST_CELL * self.mean)):
            cell = self.traffic.cells[tally.pair_group[pair]]
            tenants[int(tally.pair_partition[pair])][cell] = float(tally.pair_rate[pair])
        return tenants

    def _take_up(self, entry: Entry) -> None:
        if self.following[entry.cell].state in ("none", "partial"):
            return
        demand = self.demand(entry.cell)
        if (stale := self._stale(entry)).any():
            old = demand.only(stale)
            self.put(entry.cell, demand.seen - old.seen + old.footprint(SaltChoice.of(entry)))

    def _take_back_removals(self) -> None:
        """Salts without an entry are left from a demotion, unless they still come, as hand-made ones do."""
        sample, since = self.traffic.sample, in_force_since(self.current)
        if sample.start >= since:
            return
        for number in np.flatnonzero(self.traffic.salted_rate):
            if (cell := self.traffic.cells[number]) not in self.entries:
                rows = self.traffic.rows(cell)
                if not carries_salt(self.traffic, rows[sample.since[rows] >= since]).any():
                    self.route(cell, None)

    def _errors(self) -> Floats:
        """Counts are exact but traffic is itself random; whatever was replayed adds sampling error."""
        sample = self.traffic.sample
        if not len(sample):
            return np.zeros(sample.partitions)
        replayed = np.minimum(np.abs(self.load - sample.rates), self.load)
        return np.sqrt(self.traffic.by_cell.clump * self.load / sample.seconds + replayed * self.grain)

    @cached_property
    def grain(self) -> float:
        """The rate that one independent sighting stands for."""
        weight = self.traffic.sample.weight
        return self.traffic.by_cell.clump * float(np.average(weight, weights=weight))

    @property
    def doubt(self) -> Floats:
        """How far each load could be out by chance. Among many partitions some will be far out."""
        return self.errors * max(2.0, math.sqrt(2 * math.log(len(self.load))))

    @cached_property
    def unforeseen(self) -> set[str]:
        """Spread cells whose traffic does not land where its replay does.

        New salts for them would miss in the same way, plan after plan.
        """
        return {cell for cell, entry in self.entries.items() if self._misses(entry)}

    def _misses(self, entry: Entry) -> bool:
        if self.following[entry.cell].state != "full" or not SaltChoice.of(entry).spreads:
            return False
        fresh = self.demand(entry.cell).only(~self._stale(entry))
        gap = np.abs(fresh.seen - fresh.footprint(SaltChoice.of(entry)))
        return bool((gap > 0.1 * fresh.rate + 3 * np.sqrt(fresh.seen * self.grain)).any())

    def _stale(self, entry: Entry) -> Mask:
        """Which of the cell's records may be from before the entry."""
        return self.traffic.sample.since[self.demand(entry.cell).rows] < in_force_since(self.current, entry)
