"""Tracks how each group's commits move, and learns how often the group commits."""

from typing import NamedTuple

import numpy as np

from geowatch.analysis.lag.arrays import Flags, Floats, GroupArrays, push
from geowatch.analysis.lag.offsets import ASSUMED_COMMIT_INTERVAL, Commits, ThresholdColumns

LOOP_ENDS_AFTER = 2.5
"""A loop has ended when no rewind has come for this many of its cycles."""
LONGEST_CYCLE = 12
"""In units of `stall_after`. Rewinds that are further apart are separate resets."""


class Movement(NamedTuple):
    """What happened to each commit since the last poll."""

    before: Floats
    moved: Flags
    rewound: Flags
    still_for: Floats
    """How long records have waited without a commit."""
    waited: Floats
    """Where the commit moved: how long records had waited for it."""
    period: Floats
    """Where the commit moved: the time since it last moved."""
    seen_to_move: Flags


class Progress(GroupArrays):
    def __init__(self, groups: int, partitions: int) -> None:
        shape = groups, partitions
        self._committed = np.full(shape, np.nan)
        self.first_seen_at = np.full((groups, 1), np.nan)
        self._seen_at = np.full(shape, np.nan)
        self._still_since = np.full(shape, np.nan)
        self._moved_at = np.full(shape, np.nan)
        self._end_when_passed = np.full(shape, np.nan)

    def update(
        self, now: float, committed: Floats, measured: Flags, waits: Flags, thresholds: ThresholdColumns
    ) -> Movement:
        self.first_seen_at = np.fmin(self.first_seen_at, now)
        before, unseen_for = self._committed, now - self._seen_at
        moved = measured & (unseen_for >= 0) & (committed != before) & ~np.isnan(committed)
        # An outage that stopped the polls probably stopped the commits too, so that time does not count.
        continuous = unseen_for <= np.maximum(thresholds.stall_after / 2, 3 * thresholds.interval)
        waited = np.where(continuous, now - self._still_since, np.nan)
        period = np.where(continuous, now - self._moved_at, np.nan)
        self._still_since[measured & (moved | ~waits | ~continuous)] = now
        self._moved_at[moved] = self._seen_at[measured] = now
        self._committed = np.where(measured, committed, before)
        still_for = np.where(measured, now - self._still_since, 0)
        rewound = moved & (committed < before)
        return Movement(before, moved, rewound, still_for, waited, period, ~np.isnan(self._moved_at))

    def quiet_for(self, now: float) -> Floats:
        """Return the time since any commit of each group moved. NaN if none has been seen to move."""
        quiet: Floats = now - np.fmax.reduce(self._moved_at, axis=1)
        return quiet

    def skipping(self, past_end: Flags, measured: Flags, end: Floats) -> Flags:
        """Return where records have arrived while the commit was past the end."""
        first_end = np.where(past_end, np.fmin(self._end_when_passed, end), np.nan)
        self._end_when_passed = np.where(measured, first_end, self._end_when_passed)
        return end > first_end


class ShareProgress(GroupArrays):
    """Gives a share group an offset that works like a commit: the end minus the broker's count of its lag.

    Its own start offset is stored late, and stays at the oldest unfinished record.
    """

    def __init__(self, groups: int, partitions: int) -> None:
        self._offset = np.full((groups, partitions), np.nan)
        self._end = np.full((groups, partitions), np.nan)

    def update(self, commits: Commits, end: Floats) -> Commits:
        counted = ~np.isnan(commits.lag + end)
        if not counted.any():
            return commits
        offset, written = np.maximum(end - commits.lag, 0), end - self._end
        # The lag was counted a moment before the end was read. What arrived in between is not progress.
        unchanged = (offset - self._offset <= written / 4) & (self._offset - offset <= written)
        self._offset = np.where(counted & ~(unchanged & (commits.lag > 0)), offset, self._offset)
        self._end = np.where(counted, end, self._end)
        return commits._replace(offset=np.where(counted, self._offset, commits.offset))


class CommitInterval(NamedTuple):
    seconds: Floats
    """The usual time between commits on each partition: configured, learned or assumed."""
    known: Flags
    """A column. False while the interval is only assumed."""
    usual_wait: Floats
    """How long records usually wait for a commit on each partition."""


class Cadence(GroupArrays):
    """Learns commit intervals from two bounds, each the median of three, so that one stall teaches nothing.

    A group commits at least as often as the commit of its busiest partition moves. A partition gets commits
    at most as often as its records' waits show, which matters for sinks that write a file for each partition.
    """

    def __init__(self, groups: int, partitions: int) -> None:
        self._periods: Floats = np.full((groups, partitions, 3), np.inf, np.float32)
        # With these start values the median is 0, then the first wait, then the longer of the first two.
        self._waits: Floats = np.tile(np.array([0, 0, np.inf], np.float32), (groups, partitions, 1))

    def update(self, movement: Movement, thresholds: ThresholdColumns) -> CommitInterval:
        push(self._periods, movement.moved & (movement.period > 0), movement.period)
        push(self._waits, movement.moved & (movement.waited > 0), movement.waited)
        period = _median_of_three(self._periods).min(axis=1, keepdims=True)
        usual_wait = _median_of_three(self._waits)
        learned = np.maximum(np.minimum(period, ASSUMED_COMMIT_INTERVAL * thresholds.stall_after), usual_wait)
        configured = ~np.isnan(thresholds.commit_interval)
        seconds = np.where(configured, thresholds.commit_interval, learned)
        return CommitInterval(seconds, configured | np.isfinite(period), np.minimum(usual_wait, seconds))


class Rewinds(GroupArrays):
    """Tells a crash loop from a deliberate reset: the loop goes back repeatedly and never gets further."""

    def __init__(self, groups: int, partitions: int) -> None:
        shape = groups, partitions
        self.count = np.zeros(shape, np.int32)
        self._highest = np.full(shape, -1.0)
        self._highest_at = np.full(shape, np.nan)
        self._rewound_at = np.full(shape, np.nan)
        self._looping_until = np.full(shape, np.nan)

    def update(self, now: float, committed: Floats, movement: Movement, stall_after: Floats) -> Flags:
        """Return where the commit is in a loop."""
        further = committed > self._highest
        self._highest[further], self._highest_at[further] = committed[further], now
        self._rewound_at[further] = self._looping_until[further] = np.nan
        if movement.rewound.any():
            cycle = now - self._rewound_at
            # A replay that goes back again long before its old position is judged from where it got to.
            peak = movement.before
            replaying = movement.rewound & (cycle >= stall_after) & (self._highest - peak > peak - committed)
            self._highest[replaying] = peak[replaying]
            again = movement.rewound & ~replaying & (cycle <= LONGEST_CYCLE * stall_after)
            self._looping_until[again] = now + np.maximum(LOOP_ENDS_AFTER * cycle, stall_after)[again]
            self._rewound_at[movement.rewound] = now
            self.count += movement.rewound
        looping: Flags = (now < self._looping_until) & (now - self._highest_at >= stall_after)
        return looping


def _median_of_three(recent: Floats) -> Floats:
    first, second, third = recent[..., 0], recent[..., 1], recent[..., 2]
    return np.maximum(np.minimum(first, second), np.minimum(np.maximum(first, second), third))
