"""Counts the records that were deleted unread, and predicts when the next ones will be."""

from typing import NamedTuple

import numpy as np

from geowatch.analysis.lag.arrays import Flags, Floats, GroupArrays, divide, push
from geowatch.analysis.lag.offsets import Commits, Logs
from geowatch.analysis.lag.progress import Movement

LOSS_REPORTED_FOR = 60
"""In units of `stall_after`. With the default this is an hour."""
TIMESTAMP_POLLS = 12
"""A partition's timestamps are compared with the clock at most once in this many polls."""
DELETION_DELAY = 600
"""Kafka looks for expired segments every 5 minutes by default. This is twice that."""


class Deletions:
    """Tracks how records leave each partition of a topic."""

    def __init__(self, partitions: int) -> None:
        self.trimmed = np.zeros(partitions, bool)
        """Where the log's start moved since the last poll."""
        self.pace: Floats = np.full(partitions, np.nan)
        """The records per second by which the start has moved, over its last few moves."""
        self._start = np.full(partitions, np.nan)
        self._times = np.full((partitions, 4), np.nan)
        self._starts = np.full((partitions, 4), np.nan)
        self._backdated = np.zeros(partitions)
        self._timestamp_polls = np.full(partitions, TIMESTAMP_POLLS)

    def update(self, now: float, start: Floats) -> None:
        self.trimmed, self._start = start > self._start, np.fmax(start, self._start)
        self._timestamp_polls += 1
        if self.trimmed.any():
            push(self._times, self.trimmed, now)
            push(self._starts, self.trimmed, start)
        moved = self._starts[:, -1] - np.fmin.reduce(self._starts, axis=1)
        self.pace = divide(moved, now - np.fmin.reduce(self._times, axis=1))

    @property
    def needs_timestamp(self) -> Flags:
        return self._timestamp_polls >= TIMESTAMP_POLLS

    def note_timestamp(self, column: int, backdated: float) -> None:
        """Note by how many seconds a record's timestamp is older than its arrival."""
        self._backdated[column], self._timestamp_polls[column] = max(backdated, 0), 0

    def until_expired(self, ages: Floats, retention: float) -> Floats:
        """Return the time left for records of these ages. Kafka deletes by timestamp, not by arrival."""
        by_timestamp = retention - ages - self._backdated
        # A record that has long outlived its timestamp is kept by newer records in its segment.
        outlived = (by_timestamp < -DELETION_DELAY) & (ages > DELETION_DELAY)
        return np.maximum(np.where(outlived, retention - ages, by_timestamp), 0)


class Loss(NamedTuple):
    lost: Floats
    skipped: Floats
    """The lost records that the commit has since passed."""
    recent: Floats
    """For each group, the records lost since its last long period without a loss."""
    until_trimmed: Floats
    """The time until a size limit reaches the commit. It is 0 if the log's start has passed the commit."""


class Losses(GroupArrays):
    def __init__(self, groups: int, partitions: int) -> None:
        shape = groups, partitions
        self._expired = np.zeros(shape)
        self._skipped = np.zeros(shape)
        self._lost = np.zeros(shape)
        self._recent = np.zeros(groups)
        self._lost_at = np.full(groups, np.nan)
        self._commit_at_last_trim = np.full(shape, np.nan)
        self._trimmed_by_others = np.zeros(shape, bool)

    def update(
        self,
        now: float,
        logs: Logs,
        commits: Commits,
        movement: Movement,
        deletions: Deletions,
        counts: Flags,
        large: Flags,
        stall_after: Floats,
    ) -> Loss:
        """Take in one poll. `counts` says where the offsets are known and the group is expected to read."""
        passed = np.where(movement.moved, np.fmax(commits.offset - movement.before, 0), 0)
        self._skipped += np.minimum(self._expired, passed)
        self._expired = np.where(counts, np.fmax(logs.start - commits.offset, 0), self._expired)
        by_offsets = np.isnan(commits.lost)
        lost = np.where(counts, np.where(by_offsets, self._skipped + self._expired, commits.lost), self._lost)
        # When an idle partition expires, its last transaction marker looks like one lost record.
        marker = by_offsets & (self._expired == 1) & (logs.start == logs.end)
        new = np.where(marker, 0, np.maximum(lost - self._lost, 0)).sum(axis=1)
        self._recent[now - self._lost_at > LOSS_REPORTED_FOR * stall_after[:, 0]] = 0
        self._recent += new
        self._lost, self._lost_at[new > 0] = lost, now
        if deletions.trimmed.any():
            self._note_trimming(counts & deletions.trimmed, logs.start, commits.offset, large)
            self._commit_at_last_trim[:, deletions.trimmed] = movement.before[:, deletions.trimmed]
        until_trimmed = divide(np.fmax(commits.offset - logs.start, 0), deletions.pace)
        until_trimmed[~self._trimmed_by_others] = np.nan
        until_trimmed[(self._expired > 0) & (lost > 0)] = 0
        return Loss(lost, self._skipped, self._recent.copy(), until_trimmed)

    def _note_trimming(self, trimmed: Flags, start: Floats, committed: Floats, large: Flags) -> None:
        """A group that deletes what it has finished moves the start up to its commit, and never past it.

        A size limit that has nearly reached a large lag looks the same, so there the earlier finding stays.
        """
        own = (start <= committed) & ~(start < self._commit_at_last_trim)
        self._trimmed_by_others[trimmed] = (~own | (self._trimmed_by_others & large))[trimmed]
