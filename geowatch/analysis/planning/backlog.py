"""Describes what each consumer group has left to read, and how fast it reads."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from geowatch.analysis.attribution.sample import Floats, Ints, sums
from geowatch.api.state import GroupState, PartitionLag

NEAR_CAPACITY = 0.85
"""Above this share of its capacity, a reader has too little left for a burst or a backlog."""


@dataclass(frozen=True)
class GroupBacklog:
    """One group's backlog and capacity. A reader is one partition, or those that share a member's time."""

    group: str
    lag: Floats
    """By partition. It is 0 where the lag is only the next batch or the next commit."""
    reader: Ints
    """Each partition's reader."""
    capacity: Floats | None
    """The records a second that each reader can take. None until the group has had a backlog."""
    protected: bool = True
    """Whether an ordered handover waits for this group."""

    @classmethod
    def of(cls, state: GroupState, partitions: int, usual_wait: float, *, protected: bool = True) -> Self:
        """`usual_wait` is the age, in seconds, that records may reach between commits without being late."""
        rows = [row for row in state.partitions if row.partition < partitions and not row.ignored]
        commit_interval = state.evidence and state.evidence.commit_interval
        lag, reading = np.zeros(partitions), np.zeros(partitions)
        for row in rows:
            if _is_late(row, usual_wait + (commit_interval or 0)):
                lag[row.partition] = row.lag or 0
            else:
                reading[row.partition] = row.consume_rate or 0
        reader = np.arange(partitions) if state.partition_capacity else _members(rows, partitions)
        measured = state.partition_capacity or state.capacity
        # A reader that keeps up can take at least what it takes now, whatever was measured before.
        capacity = np.maximum(sums(reader, reading), measured) if measured else None
        return cls(state.group, lag, reader, capacity, protected)

    def scaled(self, sizes: Floats) -> Self:
        """Count in bytes. `sizes` has each partition's mean record size."""
        measured_on = self.lag.argmax() if self.lag.any() else sizes.argmax()
        capacity = None if self.capacity is None else self.capacity * sizes[measured_on]
        return replace(self, lag=self.lag * sizes, capacity=capacity)

    def by_reader(self, values: Floats) -> Floats:
        return sums(self.reader, values)

    @property
    def waits(self) -> Floats | None:
        """The seconds until each partition's backlog is read. None if the capacity is needed and unknown."""
        if self.capacity is None:
            return None if self.lag.any() else np.zeros(len(self.lag))
        return np.where(self.lag > 0, (self.by_reader(self.lag) / self.capacity)[self.reader], 0)

    def utilization(self, rates: Floats) -> float | None:
        """Return the share of its capacity that the busiest reader needs for these rates."""
        return None if self.capacity is None else float((self.by_reader(rates) / self.capacity).max())

    def recovery_seconds(self, rates: Floats, holds: Iterable[tuple[float, Floats]] = ()) -> float | None:
        """Predict when no backlog is left: infinite if one grows, and None if the capacity is unknown.

        Each of `holds` is a time, and the rates of the traffic that is held until then or longer. That
        traffic arrives late, and is a new backlog.
        """
        if self.capacity is None:
            return None if self.lag.any() else 0.0
        spare = self.capacity - self.by_reader(rates)
        if (spare <= 0).any():
            return math.inf
        ends = [seconds * (1 + (self.by_reader(held) / spare).max()) for seconds, held in holds]
        return float(max([(self.by_reader(self.lag) / spare).max(), *ends]))

    def allowance(self, seconds: float) -> Floats:
        """Return the rate that each partition may get, if its backlog is to be read within `seconds`."""
        if self.capacity is None:
            return np.full(len(self.lag), math.inf)
        left = np.maximum(self.capacity - self.by_reader(self.lag) / seconds, 0)
        return (left / np.bincount(self.reader))[self.reader]


def _is_late(row: PartitionLag, usual_wait: float) -> bool:
    waited = row.lag_seconds or 0
    if row.consume_rate and (row.lag_seconds is None or row.lag_seconds_at_least):
        waited = max(waited, (row.lag or 0) / row.consume_rate)
    return waited > usual_wait


def _members(rows: Iterable[PartitionLag], partitions: int) -> Ints:
    """Number the members. A partition whose owner is unknown counts as a member's only one."""
    owners = {row.partition: row.owner for row in rows}
    numbers: dict[str | int, int] = {}
    return np.array([numbers.setdefault(owners.get(n) or n, len(numbers)) for n in range(partitions)])
