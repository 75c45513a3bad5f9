"""The input of the lag analysis: one poll's offsets on one topic, and the thresholds of its groups."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from geowatch.analysis.lag.arrays import Flags, Floats

ASSUMED_COMMIT_INTERVAL = 5
"""In units of `stall_after`. By default this is 5 minutes, which covers common sinks and checkpoints."""
TRANSACTION_TIMEOUT = 15
"""In units of `stall_after`. With the default this is Kafka's own limit for a transaction."""


class Thresholds(NamedTuple):
    """One group's settings, in seconds."""

    stall_after: float = 60
    behind_after: float = 3
    commit_interval: float | None = None
    transaction_timeout: float | None = None


class ThresholdColumns(NamedTuple):
    """The thresholds of all groups on a topic, each as one column."""

    interval: float
    stall_after: Floats
    large_after: Floats
    """A wait that neither the consumer's batching nor the moment of the poll explains."""
    commit_interval: Floats

    @classmethod
    def of(cls, interval: float, groups: Sequence[Thresholds]) -> Self:
        table = np.array(groups, dtype=float).reshape(len(groups), len(Thresholds._fields))
        return cls(interval, table[:, 0:1], table[:, 1:2] + interval, table[:, 2:3])


class Logs(NamedTuple):
    """The offsets of each partition."""

    start: Floats
    end: Floats
    stable: Floats
    """Where the oldest open transaction starts, or the end."""


class Commits(NamedTuple):
    """What the broker says of each group on each partition."""

    offset: Floats
    """NaN where the group has no commit."""
    readable: Flags
    """False where the broker could not tell whether there is a commit, or where it is."""
    past_end: Flags
    lag: Floats
    """The broker's own count, which a share group has."""
    lost: Floats
    """The broker's own count of records that were deleted unread, which Redis has."""

    @classmethod
    def empty(cls, groups: int, partitions: int) -> Self:
        shape = groups, partitions
        offset, lag, lost = (np.full(shape, np.nan) for _ in range(3))
        return cls(offset, np.ones(shape, bool), np.zeros(shape, bool), lag, lost)


class Scope(NamedTuple):
    """Which records each group is expected to read now."""

    assigned: Flags
    """False where the group's settings leave the partition out."""
    held: Flags
    """True where the group holds the partition on purpose."""
    from_start: Flags
    """A column. True if old records count even on a partition where the group has no commit."""
