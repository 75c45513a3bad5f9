"""Attributes a sample's records to cells, and estimates each cell's rate with its margin of error."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from geowatch.analysis.attribution.detection import Mix, detect_grid, detect_mix
from geowatch.analysis.attribution.sample import NO_CELL, Floats, Ints, Sample, sums
from geowatch.keys.spelling import CellKey, read_key, spell
from geowatch.spatial.grids import GRIDS

Trend = Literal["rising", "steady", "falling"]

Z = 1.96
_MIN_CHANGE = 0.25
_POLLS_FOR_A_TREND = 4


@dataclass(frozen=True)
class RateEstimates:
    """Estimated rates of groups of records. A group is a cell or a key, not a consumer group.

    `rate`, `margin` and `change` are indexed by group. A pair is a group on a partition, sorted by group.
    """

    rate: Floats
    margin: Floats
    """Half the 95% interval."""
    change: Floats | None
    """The rate in the window's second half, less that in its first."""
    pair_group: Ints
    pair_partition: Ints
    pair_rate: Floats
    cluster_size: float
    """Records per independent observation: 1 on mixed traffic, a whole run if each batch holds one group."""

    def trend(self, group: int) -> Trend | None:
        if self.change is None:
            return None
        change = self.change[group]
        # A difference of two halves has twice the error of the whole.
        if abs(change) <= max(2 * self.margin[group], _MIN_CHANGE * self.rate[group]):
            return "steady"
        return "rising" if change > 0 else "falling"

    def partitions(self, group: int) -> list[tuple[int, float]]:
        """Where the group was seen, and at what rate, busiest first."""
        first, last = np.searchsorted(self.pair_group, [group, group + 1])
        return self._ranked(self.pair_partition, np.arange(first, last))

    def busiest(self, limit: int, partition: int | None = None) -> list[int]:
        """Groups by their rate, in all or on one partition."""
        if partition is None:
            order = np.argsort(-self.rate, kind="stable")[:limit]
            return [int(group) for group in order if self.rate[group] > 0]
        pairs = np.flatnonzero(self.pair_partition == partition)
        return [group for group, _ in self._ranked(self.pair_group, pairs)[:limit]]

    def busiest_by_partition(self) -> dict[int, tuple[int, float]]:
        """Each partition's busiest group, and its rate there."""
        order = np.argsort(-self.pair_rate, kind="stable")
        firsts = order[np.unique(self.pair_partition[order], return_index=True)[1]]
        return {
            int(self.pair_partition[n]): (int(self.pair_group[n]), float(self.pair_rate[n])) for n in firsts
        }

    def _ranked(self, labels: Ints, pairs: Ints) -> list[tuple[int, float]]:
        order = pairs[np.argsort(-self.pair_rate[pairs], kind="stable")]
        return list(zip(labels[order].tolist(), self.pair_rate[order].tolist(), strict=True))


def estimate_rates(sample: Sample, group: Ints, groups: int) -> RateEstimates:
    """`group` holds each record's group, or -1.

    A partition is a stratum and a fetch is a cluster, so a group's variance comes from how its share
    differs between the fetches of a partition.
    """
    count = sample.partitions
    fetch_rate = sums(sample.fetch, sample.weight)
    fetch_partition = np.zeros(len(fetch_rate), int)
    fetch_partition[sample.fetch] = sample.partition
    # Fetches of unequal weight count as fewer.
    squares = sums(fetch_partition, fetch_rate**2, count)
    effective = np.divide(sample.rates**2, squares, out=np.ones(count), where=squares > 0)

    counted = group >= 0
    stride = max(len(fetch_rate), 1)
    hits, index = np.unique(group[counted] * stride + sample.fetch[counted], return_inverse=True)
    hit_rate, hit_fetch = sums(index, sample.weight[counted]), hits % stride
    pairs, pair = np.unique(hits // stride * count + fetch_partition[hit_fetch], return_inverse=True)
    pair_group, on, pair_rate = pairs // count, pairs % count, sums(pair, hit_rate)

    share = np.minimum(pair_rate / sample.rates[on], 1)
    cross = sums(pair, hit_rate * fetch_rate[hit_fetch])
    scatter = np.maximum(sums(pair, hit_rate**2) - 2 * share * cross + share**2 * squares[on], 0)
    repeated = effective[on] > 1.5
    all_or_nothing = share * (1 - share) * squares[on]
    variance = np.where(
        repeated, scatter * effective[on] / np.maximum(effective[on] - 1, 0.5), all_or_nothing
    )

    run = len(sample) / stride
    most = all_or_nothing[repeated].sum()
    # Until some partition has shown two groups, nothing says that its batches are mixed.
    mixing_seen = most > 1e-9 * squares.sum()
    correlation = min(max(variance[repeated].sum() / most, 1 / run), 1.0) if mixing_seen else 1.0
    rate = sums(pair_group, pair_rate, groups)
    # What one more independent observation would add to the group's rate.
    step = correlation * sums(pair_group, pair_rate * sample.rates[on] / effective[on], groups)
    margin = _margin(rate, sums(pair_group, variance, groups), step)
    return RateEstimates(
        rate, margin, _change(sample, group, groups), pair_group, on, pair_rate, max(correlation * run, 1)
    )


def _margin(rate: Floats, variance: Floats, step_by_rate: Floats) -> Floats:
    """Take the wider side of a score interval, which stays wide if a few fetches agree by chance."""
    step = np.divide(np.maximum(step_by_rate, variance), rate, out=np.zeros(len(rate)), where=rate > 0)
    unseen = Z**2 * step / 2
    return unseen + np.sqrt(Z**2 * variance + unseen**2)


def _change(sample: Sample, group: Ints, groups: int) -> Floats | None:
    polls = np.unique(sample.since)
    if len(polls) < _POLLS_FOR_A_TREND:
        return None
    middle = polls[len(polls) // 2]
    early = (middle - sample.start) / sample.seconds
    if not 0.2 < early < 0.8:
        return None
    signed = sample.weight * np.where(sample.since >= middle, 1 / (1 - early), -1 / early)
    return sums(group[group >= 0], signed[group >= 0], groups)


_KEYS_FOR_A_SPELLING = 200


@dataclass(frozen=True)
class Attribution:
    """A sample in which each record has a cell, from its key or else from its position."""

    sample: Sample
    source: Literal["key", "payload"] | None
    grid: str | None
    cells: list[str]
    cell: Ints
    """Each record's index into `cells`, or -1."""
    cell_keys: list[CellKey | None]
    """The sample's keys, parsed; empty unless keys are cells."""
    by_cell: RateEstimates
    by_key: RateEstimates | None
    """Set only if keys are not cells."""
    mix: Mix | None

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {cell: number for number, cell in enumerate(self.cells)}

    @cached_property
    def salted_rate(self) -> Floats:
        """Each cell's rate of records with a salted key."""
        if not self.cell_keys:
            return np.zeros(len(self.cells))
        has_salt = np.array([key is not None and key.salt is not None for key in self.cell_keys])
        salted = has_salt[self.sample.key]
        return sums(self.cell[salted], self.sample.weight[salted], len(self.cells))

    @cached_property
    def in_bytes(self) -> "Attribution":
        """The same traffic with every rate in bytes a second."""
        sample = self.sample.in_bytes()
        by_key = self.by_key and estimate_rates(sample, sample.key, len(sample.keys))
        return replace(
            self, sample=sample, by_cell=estimate_rates(sample, self.cell, len(self.cells)), by_key=by_key
        )

    @cached_property
    def size(self) -> int | None:
        """The cell size that carries the most traffic."""
        rates: dict[int | None, float] = {}
        for cell in self.by_cell.busiest(_KEYS_FOR_A_SPELLING):
            size = GRIDS[self.grid or "h3"].size_of(self.cells[cell])
            rates[size] = rates.get(size, 0) + self.by_cell.rate[cell]
        return max(rates, key=rates.__getitem__, default=None)

    @cached_property
    def _by_cell_order(self) -> tuple[Ints, Ints]:
        order = np.argsort(self.cell, kind="stable")
        return order, np.searchsorted(self.cell[order], np.arange(len(self.cells) + 1))

    def rows(self, cell: str) -> Ints:
        """The cell's records; none for a cell that was not seen."""
        order, starts = self._by_cell_order
        number = self.numbers.get(cell)
        return order[:0] if number is None else order[starts[number] : starts[number + 1]]

    def rate(self, cell: str) -> float:
        return float(self.by_cell.rate[self.numbers[cell]]) if cell in self.numbers else 0.0

    def rehashed(self, partitions: int) -> "Attribution":
        """The same traffic on a topic of another size, written by murmur2."""
        return attribute(self.sample.rehashed(partitions), self.grid if self.source == "key" else "none")

    def usual_key(self, cell: str) -> CellKey | None:
        """A key that shows the prefix and spelling of this cell's producers, else of the topic's."""
        if not self.cell_keys:
            return None
        rows = self.rows(cell)
        for some in (self.sample.key[rows], self.sample.key):
            numbers: list[int] = some[:: len(some) // _KEYS_FOR_A_SPELLING + 1].tolist()
            keys = (self.cell_keys[number] for number in numbers)
            if bare := Counter(key for key in keys if key and key.salt is None):
                return bare.most_common(1)[0][0]
        return next(filter(None, self.cell_keys), None)

    def bare_key(self, cell: str) -> bytes:
        usual = self.usual_key(cell)
        if usual is None:
            return cell.encode()
        known = GRIDS[self.grid or "h3"].size_of(cell) is not None
        return spell(cell, usual.spelling if known else "plain", usual.prefix)


def attribute(sample: Sample, grid: str | None = None, partitioners: Mix | None = None) -> Attribution:
    """`grid` and `partitioners` are detected unless given. The grid `none` says that keys are not cells."""
    grid = grid or detect_grid(sample)
    mix = detect_mix(sample, partitioners)
    cell_keys = [read_key(key, grid) for key in sample.keys] if grid in GRIDS and grid else []
    if any(cell_keys):
        numbers: dict[str, int] = {}
        of_key = [numbers.setdefault(key.cell, len(numbers)) if key else -1 for key in cell_keys]
        cell = np.array(of_key, int)[sample.key]
        by_cell = estimate_rates(sample, cell, len(numbers))
        return Attribution(sample, "key", grid, list(numbers), cell, cell_keys, by_cell, None, mix)
    cells, cell = _payload_cells(sample)
    by_cell = estimate_rates(sample, cell, len(cells))
    by_key = estimate_rates(sample, sample.key, len(sample.keys))
    if not cells:
        return Attribution(sample, None, None, cells, cell, [], by_cell, by_key, mix)
    return Attribution(sample, "payload", "h3", cells, cell, [], by_cell, by_key, mix)


def _payload_cells(sample: Sample) -> tuple[list[str], Ints]:
    placed = sample.payloads["cell"] != NO_CELL
    numbers, index = np.unique(sample.payloads["cell"][placed], return_inverse=True)
    cell = np.full(len(sample), -1)
    cell[placed] = index
    return [f"{number:x}" for number in numbers.tolist()], cell
