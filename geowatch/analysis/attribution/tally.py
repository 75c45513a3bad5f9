"""Rates of groups of sampled records, such as cells, with margins of error that count fetches."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from geowatch.analysis.attribution.sample import Floats, Ints, Sample, sums

Trend = Literal["rising", "steady", "falling"]

Z = 1.96
_LEAST_CHANGE = 0.25
_POLLS_FOR_A_TREND = 4


@dataclass(frozen=True)
class Tally:
    """`rate`, `margin` and `change` are by group. A *pair* is a group on a partition; pairs are by group."""

    rate: Floats
    margin: Floats
    """Half the 95% interval."""
    change: Floats | None
    """The rate in the window's second half, less that in its first."""
    pair_group: Ints
    pair_partition: Ints
    pair_rate: Floats
    clump: float
    """How many records arrive as one: 1 on mixed traffic, and a whole run where batches hold one group."""

    def trend(self, group: int) -> Trend | None:
        if self.change is None:
            return None
        change = self.change[group]
        # A difference of two halves has twice the error of the whole.
        if abs(change) <= max(2 * self.margin[group], _LEAST_CHANGE * self.rate[group]):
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

    def leaders(self) -> dict[int, tuple[int, float]]:
        """Each partition's busiest group, and its rate there."""
        order = np.argsort(-self.pair_rate, kind="stable")
        firsts = order[np.unique(self.pair_partition[order], return_index=True)[1]]
        return {
            int(self.pair_partition[n]): (int(self.pair_group[n]), float(self.pair_rate[n])) for n in firsts
        }

    def _ranked(self, labels: Ints, pairs: Ints) -> list[tuple[int, float]]:
        order = pairs[np.argsort(-self.pair_rate[pairs], kind="stable")]
        return list(zip(labels[order].tolist(), self.pair_rate[order].tolist(), strict=True))


def tally(sample: Sample, group: Ints, groups: int) -> Tally:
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
    lumpiness = min(max(variance[repeated].sum() / most, 1 / run), 1.0) if mixing_seen else 1.0
    rate = sums(pair_group, pair_rate, groups)
    # What one more independent sighting would add to the group's rate.
    step = lumpiness * sums(pair_group, pair_rate * sample.rates[on] / effective[on], groups)
    margin = _margin(rate, sums(pair_group, variance, groups), step)
    return Tally(
        rate, margin, _change(sample, group, groups), pair_group, on, pair_rate, max(lumpiness * run, 1)
    )


def _margin(rate: Floats, variance: Floats, step_by_rate: Floats) -> Floats:
    """The wider side of a score interval, which stays honest where a few fetches happen to agree."""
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
