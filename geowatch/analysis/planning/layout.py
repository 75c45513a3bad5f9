"""The load on each partition, as cells are taken off and put back under other keys."""

import math
from collections import defaultdict
from functools import cached_property

import numpy as np

from geowatch.analysis.attribution.sample import Floats, Mask
from geowatch.analysis.attribution.traffic import Attribution
from geowatch.analysis.planning.adoption import carries_salt, following, in_force_since
from geowatch.analysis.planning.demand import Choice, Demand, Hashing
from geowatch.routing.salted import Entry, SaltedSet

SMALLEST_CELL = 0.02
"""Of the mean partition. A smaller cell is not worth a change."""


class Layout:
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
        self._demands: dict[str, Demand] = {}
        self._footprints: dict[str, Floats] = {}
        self._tenants = self._notable_tenants()
        for entry in current.entries:
            self._take_up(entry)
        self._take_back_removals()
        self.errors = self._errors()
        """The standard error of each partition's load."""

    def demand(self, cell: str) -> Demand:
        if cell not in self._demands:
            self._demands[cell] = Demand(self.traffic, self.hashing, cell)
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

    def route(self, cell: str, choice: Choice | None) -> None:
        self.put(cell, self.demand(cell).footprint(choice))

    def expect(self, cell: str, rate: float) -> None:
        """Add traffic that has not come yet, under the cell's present key."""
        entry = self.entries.get(cell)
        present = self.footprint(cell)
        extra = Demand(self.traffic, self.hashing, cell, rate, rows=self.demand(cell).rows[:0])
        self._demands[cell] = Demand(self.traffic, self.hashing, cell, rate)
        self.put(cell, present + extra.footprint(Choice.of(entry) if entry else None))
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
            self.put(entry.cell, demand.seen - old.seen + old.footprint(Choice.of(entry)))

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
        if self.following[entry.cell].state != "full" or not Choice.of(entry).spreads:
            return False
        fresh = self.demand(entry.cell).only(~self._stale(entry))
        gap = np.abs(fresh.seen - fresh.footprint(Choice.of(entry)))
        return bool((gap > 0.1 * fresh.rate + 3 * np.sqrt(fresh.seen * self.grain)).any())

    def _stale(self, entry: Entry) -> Mask:
        """Which of the cell's records may be from before the entry."""
        return self.traffic.sample.since[self.demand(entry.cell).rows] < in_force_since(self.current, entry)
