"""Tracks the load on each partition while the planner tries other keys for cells."""

import copy
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from h3.api.basic_int import latlng_to_cell

from geowatch.analysis.attribution.cells import Attribution, estimate_rates
from geowatch.analysis.attribution.detection import Mix, detect_mix, partitions_of
from geowatch.analysis.attribution.sample import NO_ENTITY, Floats, Ints, Mask, Sample, sums
from geowatch.analysis.planning.adoption import carries_salt, following, in_force_since
from geowatch.keys.partitioners import PARTITIONERS
from geowatch.keys.salted import CHILDREN, By, Entry, SaltedSet, child_index, entity_hash, salt_key
from geowatch.spatial.grids import h3_resolution


class SaltChoice(NamedTuple):
    by: By
    salts: tuple[int, ...]
    separator: str = ":"
    partitioner: str | None = None
    """What a stored entry was placed for. The validator places the entry's keys with it."""

    @classmethod
    def of(cls, entry: Entry) -> "SaltChoice":
        return cls(entry.by, entry.salts, entry.separator, entry.partitioner)

    def same_keys(self, other: "SaltChoice") -> bool:
        return self._replace(partitioner=other.partitioner) == other

    @property
    def spreads(self) -> bool:
        return len(set(self.salts)) > 1


@dataclass(frozen=True)
class Hashing:
    """The partitioners that place bare keys and salted keys."""

    producers: Mix
    rekeyed: bool = False
    """The validator writes the salted keys, by murmur2, whatever the producers use."""

    @classmethod
    def of(cls, traffic: Attribution, rekeyed: bool) -> Self | None:
        """Return None if no partitioner is known. Under `rekey`, only bare keys show the producers' own."""
        mix = traffic.mix
        if rekeyed and traffic.salted_rate.any():
            bare = ~carries_salt(traffic, np.arange(len(traffic.sample)))
            mix = detect_mix(_only(traffic.sample, bare)) if bare.any() else mix
        return None if mix is None else cls(mix, rekeyed)

    @property
    def salted(self) -> Mix:
        return {"murmur2": 1.0} if self.rekeyed else self.producers

    def placing(self, choice: SaltChoice | None) -> Mix:
        """Return the partitioners that place the keys of these salts; with None, the bare key."""
        if choice is None:
            return self.producers
        if self.rekeyed and choice.partitioner in PARTITIONERS:
            return {choice.partitioner or "": 1.0}
        return self.salted


def _only(sample: Sample, rows: Mask) -> Sample:
    columns = ("key", "partition", "fetch", "since", "weight", "payloads")
    return replace(sample, **{name: getattr(sample, name)[rows] for name in columns})


def reweighted(traffic: Attribution, factors: Floats) -> Attribution:
    """Multiply each record's weight by its factor. A record whose factor is 0 is left out."""
    old, kept = traffic.sample, factors > 0
    sample = _only(replace(old, weight=old.weight * factors), kept)
    unsampled = sums(old.partition, old.weight, old.partitions) == 0
    rates = np.where(unsampled, old.rates, sums(sample.partition, sample.weight, old.partitions))
    sample, cell = replace(sample, rates=rates), traffic.cell[kept]
    return replace(
        traffic, sample=sample, cell=cell, by_cell=estimate_rates(sample, cell, len(traffic.cells))
    )


class CellTraffic:
    """A cell's sampled records, and any extra traffic that is expected."""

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

    def cell_load(self, choice: SaltChoice | None) -> Floats:
        """Predict the cell's rate on each partition with these salts; with None, under its bare key."""
        if choice is None:
            prior = np.array(list(self._hashing.producers.values()))
            pieces = self._shares.T @ self._weight + self._expected * prior
        else:
            pieces = self.pieces(choice.by, len(choice.salts))
        return sums(self._partitions(choice).ravel(), pieces.ravel(), self._sample.partitions)

    def record_partitions(self, choice: SaltChoice | None) -> Ints:
        """Predict each record's partition. Records that are salted by their own id take the salts in turn."""
        table = self._partitions(choice)
        index, by_id = self._salt_indexes(choice.by if choice else "entity", len(table))
        index = np.where(by_id, np.arange(len(index)) % len(table), index)
        return np.asarray(table[index, self._shares.argmax(axis=1) if table.shape[1] > 1 else 0])

    def _partitions(self, choice: SaltChoice | None) -> Ints:
        """The partition of each key (rows) by each partitioner (columns)."""
        if choice is None:
            keys = [self._traffic.bare_key(self.cell)]
        else:
            keys = [salt_key(self.cell, salt, choice.separator, self.prefix) for salt in choice.salts]
        return partitions_of(keys, self._hashing.placing(choice), self._sample.partitions)

    def _salt_indexes(self, by: By, count: int) -> tuple[Ints, Mask]:
        """Return the salt that each record takes, and which records take theirs by their own id instead."""
        if by == "child":
            return self.children, np.zeros(len(self.rows), bool)
        entity = np.where(self.anonymous, entity_hash(None), self._sample.payloads["entity"][self.rows])
        return entity % count, entity == NO_ENTITY

    @cached_property
    def anonymous(self) -> Mask:
        """Which records the validator finds neither an entity nor an id in. They all take the same salt.

        A producer can give its router an id that is not in the event.
        """
        payloads = self._sample.payloads[self.rows]
        readable = np.isfinite(payloads["lat"]) & self._hashing.rekeyed
        anonymous: Mask = readable & (payloads["entity"] == NO_ENTITY) & ~payloads["has_id"]
        return anonymous

    def pieces(self, by: By, count: int) -> Floats:
        """The rate that takes each of `count` salts (rows) through each partitioner (columns)."""
        # Traffic that is salted by each event's own id divides evenly.
        index, even = self._salt_indexes(by, count)
        shares = np.ones((len(index), 1)) if self._hashing.rekeyed else self._shares
        weights = shares * self._weight[:, None]
        pieces = np.stack([sums(index[~even], column[~even], count) for column in weights.T], axis=1)
        expected = self._expected * np.array(list(self._hashing.salted.values()))
        return pieces + (weights[even].sum(axis=0) + expected) / count  # type: ignore[no-any-return]

    def table(self, salts: int, separator: str) -> Ints:
        """The partition that each of the first salts (rows) has by each partitioner (columns)."""
        if len(self._tables.get(separator, ())) < salts:
            keys = (salt_key(self.cell, salt, separator, self.prefix) for salt in range(salts))
            self._tables[separator] = partitions_of(keys, self._hashing.salted, self._sample.partitions)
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
    def children(self) -> Ints:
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
        table = partitions_of((self._sample.keys[n] or b"" for n in numbers), mix, self._sample.partitions)
        matches = table[index] == self._sample.partition[self.rows, None]
        likely = np.where(matches.any(axis=1, keepdims=True), matches * prior, prior)
        return likely / likely.sum(axis=1, keepdims=True)  # type: ignore[no-any-return]


SMALLEST_CELL = 0.02
"""A share of the mean partition load. A smaller cell is not worth a change."""


class PartitionLoads:
    """The predicted load on each partition. It starts as the load under the current set.

    Records from before a change count under their new keys, unless producers are seen to ignore the entry.
    """

    def __init__(self, traffic: Attribution, hashing: Hashing, current: SaltedSet) -> None:
        self.traffic = traffic
        self.hashing = hashing
        self.current = current
        self.entries = current.by_cell()
        self.following = following(traffic, current)
        self.load = traffic.sample.rates.copy()
        self.mean = float(self.load.mean())
        self._cell_traffic: dict[str, CellTraffic] = {}
        self._cell_loads: dict[str, Floats] = {}
        self._cells_on = self._significant_cells()
        for entry in current.entries:
            self._apply_entry(entry)
        self._apply_removals()
        self.errors = self._errors()
        """The standard error of each partition's load."""

    def copy(self) -> Self:
        """Return loads on which other changes can be tried."""
        other = copy.copy(self)
        other.load, other._cell_loads = self.load.copy(), dict(self._cell_loads)
        other._cells_on = defaultdict(dict, {number: dict(on) for number, on in self._cells_on.items()})
        return other

    @cached_property
    def record_partitions(self) -> Ints:
        """The partition that each sampled record has under the current set."""
        partitions = self.traffic.sample.partition.copy()
        for cell, entry in self.entries.items():
            if not self.following[cell].is_ignored:
                stale = self.cell_traffic(cell).only(self._stale(entry))
                partitions[stale.rows] = stale.record_partitions(SaltChoice.of(entry))
        return partitions

    def cell_traffic(self, cell: str) -> CellTraffic:
        if cell not in self._cell_traffic:
            self._cell_traffic[cell] = CellTraffic(self.traffic, self.hashing, cell)
        return self._cell_traffic[cell]

    def cell_load(self, cell: str) -> Floats:
        return self._cell_loads[cell] if cell in self._cell_loads else self.cell_traffic(cell).seen

    def without(self, cell: str) -> Floats:
        return self.load - self.cell_load(cell)

    def put(self, cell: str, cell_load: Floats) -> None:
        old = self.cell_load(cell)
        self.load = np.maximum(self.load - old + cell_load, 0)
        self._cell_loads[cell] = cell_load
        for partition in np.flatnonzero(old).tolist():
            self._cells_on[partition].pop(cell, None)
        for partition in np.flatnonzero(cell_load >= SMALLEST_CELL * self.mean).tolist():
            self._cells_on[partition][cell] = float(cell_load[partition])

    def route(self, cell: str, choice: SaltChoice | None) -> None:
        self.put(cell, self.cell_traffic(cell).cell_load(choice))

    def expect(self, cell: str, rate: float) -> None:
        """Add traffic that has not come yet, under the cell's present key."""
        entry = self.entries.get(cell)
        present = self.cell_load(cell)
        extra = CellTraffic(self.traffic, self.hashing, cell, rate, rows=self.cell_traffic(cell).rows[:0])
        self._cell_traffic[cell] = CellTraffic(self.traffic, self.hashing, cell, rate)
        self.put(cell, present + extra.cell_load(SaltChoice.of(entry) if entry else None))
        self.mean = float(self.load.mean())

    def entry(
        self, cell: str, choice: SaltChoice, pinned_until: datetime | None = None, why: str | None = None
    ) -> Entry:
        """Make the cell's entry. Its `partitioner` is such as `murmur2+crc32`, the larger share first."""
        mix = self.hashing.salted
        return Entry(
            topic=self.current.topic,
            cell=cell,
            by=choice.by,
            salts=choice.salts,
            separator=choice.separator,
            partitions=len(self.load),
            partitioner="+".join(sorted(mix, key=lambda name: -mix[name])),
            prefix=self.cell_traffic(cell).prefix,
            pinned_until=pinned_until,
            why=why,
        )

    def cells_on(self, partition: int) -> list[str]:
        """The cells that are worth changing, by their rate on this partition."""
        rates = self._cells_on[partition]
        return sorted(rates, key=lambda cell: (-rates[cell], cell))

    def _significant_cells(self) -> dict[int, dict[str, float]]:
        """Leave out small cells, and cells whose rate is less than its margin of error."""
        estimates = self.traffic.by_cell
        sure = (estimates.rate > estimates.margin)[estimates.pair_group]
        cells_on: dict[int, dict[str, float]] = defaultdict(dict)
        for pair in np.flatnonzero(sure & (estimates.pair_rate >= SMALLEST_CELL * self.mean)):
            cell = self.traffic.cells[estimates.pair_group[pair]]
            cells_on[int(estimates.pair_partition[pair])][cell] = float(estimates.pair_rate[pair])
        return cells_on

    def _apply_entry(self, entry: Entry) -> None:
        if self.following[entry.cell].is_ignored:
            return
        cell_traffic = self.cell_traffic(entry.cell)
        if (stale := self._stale(entry)).any():
            old = cell_traffic.only(stale)
            self.put(entry.cell, cell_traffic.seen - old.seen + old.cell_load(SaltChoice.of(entry)))

    def _apply_removals(self) -> None:
        """Count salted keys that have no entry as bare, unless producers still send them."""
        sample, since = self.traffic.sample, in_force_since(self.current)
        if sample.start >= since:
            return
        for number in np.flatnonzero(self.traffic.salted_rate):
            if (cell := self.traffic.cells[number]) not in self.entries:
                rows = self.traffic.rows(cell)
                if not carries_salt(self.traffic, rows[sample.since[rows] >= since]).any():
                    self.route(cell, None)

    def _errors(self) -> Floats:
        """Combine the random variation of traffic with the sampling error of the rerouted part."""
        sample = self.traffic.sample
        if not len(sample):
            return np.zeros(sample.partitions)
        rerouted = np.minimum(np.abs(self.load - sample.rates), self.load)
        return np.sqrt(
            self.traffic.by_cell.cluster_size * self.load / sample.seconds + rerouted * self.observation_rate
        )

    @cached_property
    def observation_rate(self) -> float:
        """The rate that one independent observation represents."""
        weight = self.traffic.sample.weight
        return self.traffic.by_cell.cluster_size * float(np.average(weight, weights=weight))

    @property
    def margin(self) -> Floats:
        """Each load's margin of error. It is wider for many partitions, which have more outliers."""
        return self.errors * max(2.0, math.sqrt(2 * math.log(len(self.load))))

    @cached_property
    def unpredictable(self) -> set[str]:
        """The divided cells whose traffic does not arrive on the predicted partitions.

        New salts for them would be wrong in the same way, in every plan.
        """
        return {cell for cell in self.misplaced if SaltChoice.of(self.entries[cell]).spreads}

    @cached_property
    def misplaced(self) -> set[str]:
        """The cells whose traffic has their salts, but does not arrive on the predicted partitions."""
        return {cell for cell, entry in self.entries.items() if self._misses(entry)}

    def _misses(self, entry: Entry) -> bool:
        small = self.traffic.rate(entry.cell) < SMALLEST_CELL * self.mean
        if small or self.following[entry.cell].state != "full":
            return False
        fresh = self.cell_traffic(entry.cell).only(~self._stale(entry))
        predicted = fresh.cell_load(SaltChoice.of(entry))
        # Every partition of every entry is tested at every poll, so chance needs a wide margin.
        chance = 4 * np.sqrt(np.maximum(fresh.seen, predicted) * self.observation_rate)
        return bool((np.abs(fresh.seen - predicted) > 0.1 * fresh.rate + chance).any())

    def _stale(self, entry: Entry) -> Mask:
        """Which of the cell's records may be from before the entry."""
        return self.traffic.sample.since[self.cell_traffic(entry.cell).rows] < in_force_since(
            self.current, entry
        )
