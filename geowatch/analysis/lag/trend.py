"""Measures how fast each group consumes, and whether its backlog grows.

Both use only *points*: the polls that found a new commit, or nothing to commit. Between commits, lag rises
whatever the consumer does.
"""

import numpy as np

from geowatch.analysis.lag.arrays import Flags, Floats, GroupArrays, Indexes, divide, push
from geowatch.analysis.lag.timeline import RATE_POLLS, RECENT_POLLS

FEWEST_POINTS = 4
TURN_POINTS = 10
"""A change of direction counts once this many of the latest points show it."""
LEAST_CHANGE = 3
LEAST_PART_OF_FLOW = 0.02
_CHUNK = 10_000
"""Slopes are computed for this many partitions at a time, which limits the temporary arrays."""


class CommitPoints(GroupArrays):
    """The last points, oldest first. Times and counts are relative to now, so single precision is enough."""

    def __init__(self, groups: int, partitions: int) -> None:
        self._ago: Floats = np.full((groups, partitions, RECENT_POLLS), np.nan, np.float32)
        self._backlogs: Floats = np.full((groups, partitions, RECENT_POLLS), np.nan, np.float32)
        self._consumed_since: Floats = np.full((groups, partitions, RATE_POLLS + 1), np.nan, np.float32)
        self._consumed = np.full((groups, partitions), np.nan)
        self._large_points = np.zeros((groups, partitions), np.int8)

    def update(
        self, seconds: float, consumed: Floats, backlog: Floats, is_point: Flags, large: Flags, restart: Flags
    ) -> None:
        """Take in a poll, `seconds` after the last. `restart` says where the old points no longer apply."""
        self._ago[restart] = self._backlogs[restart] = self._consumed_since[restart] = np.nan
        self._ago += np.float32(seconds)
        step = np.where(is_point, np.fmax(consumed - self._consumed, 0), 0)
        self._consumed_since += step.astype(np.float32)[..., None]
        self._consumed = np.where(is_point, consumed, self._consumed)
        self._large_points = np.minimum(self._large_points + is_point, RATE_POLLS + 1) * (large & ~restart)
        push(self._ago, is_point, 0)
        push(self._consumed_since, is_point, 0)
        push(self._backlogs, is_point, backlog)

    @property
    def backlog(self) -> Floats:
        """The records that were written but not consumed at the last point. Retention does not lower it."""
        return self._backlogs[..., -1].copy()

    @property
    def enough(self) -> Flags:
        return ~np.isnan(self._backlogs[..., -FEWEST_POINTS])

    def consume_rates(self, overdue: Flags, interval: float) -> Floats:
        """Measure up to the last point, or up to now where a commit is overdue."""
        ago = self._ago[..., -RATE_POLLS - 1 :]
        until = np.where(overdue, 0, ago[..., -1])
        recent = ago <= (until + (RATE_POLLS + 0.5) * interval)[..., None]
        recent[..., -2] |= ~overdue
        recent[..., -1] = True
        return self._rates(recent.argmax(axis=-1), until)

    def backlog_rates(self) -> Floats:
        """Measure over the points of the present backlog only, when the consumer works as fast as it can."""
        first = RATE_POLLS + 1 - np.maximum(self._large_points, 1).astype(np.intp)
        return np.where(self._large_points >= 3, self._rates(first, self._ago[..., -1]), np.nan)

    def _rates(self, first: Indexes, until: Floats) -> Floats:
        rows, columns = np.arange(first.shape[0])[:, None], np.arange(first.shape[1])
        seconds = self._ago[rows, columns, first - RATE_POLLS - 1] - until
        return divide(self._consumed_since[rows, columns, first].astype(float), seconds)

    def slopes(self, wanted: Flags, flow: Floats, interval: float) -> Floats:
        """Return the growth of the wanted backlogs in records per second: 0 if steady, NaN if unknown.

        `flow` is the records per second that pass through. A slope that is tiny beside it counts as steady.
        """
        slopes = np.full(wanted.shape, np.nan)
        rows, columns = np.nonzero(wanted & self.enough)
        for start in range(0, len(rows), _CHUNK):
            chunk = rows[start : start + _CHUNK], columns[start : start + _CHUNK]
            slopes[chunk] = _slopes(self._ago[chunk], self._backlogs[chunk], flow[chunk], interval)
        return slopes


def _slopes(ago: Floats, backlogs: Floats, flow: Floats, interval: float) -> Floats:
    # The calm before a burst says nothing of how the burst drains, so only the present backlog counts.
    present = backlogs >= backlogs[:, -1:] / 10
    points = np.where(present.all(axis=1), backlogs.shape[1], present[:, ::-1].argmin(axis=1))
    whole = _slope_between_halves(ago, backlogs, np.maximum(points, 2), flow, interval)
    latest = backlogs[:, -TURN_POINTS:]
    recent = _slope_between_halves(
        ago[:, -TURN_POINTS:], latest, np.full(len(ago), TURN_POINTS), flow, interval
    )
    steps = np.diff(latest)
    agreeing = (steps * np.sign(recent)[:, None] > 0).sum(axis=1)
    turned = (points > TURN_POINTS) & (3 * agreeing >= 2 * (TURN_POINTS - 1))
    return np.where(points >= FEWEST_POINTS, np.where(turned, recent, whole), np.nan)


def _slope_between_halves(
    ago: Floats, backlogs: Floats, points: Indexes, flow: Floats, interval: float
) -> Floats:
    """Compare the medians of the two halves of each row's last `points` values, which ignores one dip."""
    width, rows = backlogs.shape[1], np.arange(len(backlogs))
    first, half = width - points, points // 2
    change = _median(backlogs, width - half, half) - _median(backlogs, first, half)
    seconds = ago[rows, first + half // 2] - ago[rows, width - half + half // 2]
    steps = np.diff(backlogs)
    noise = _median(np.abs(steps - _median(steps, first, points - 1)[:, None]), first, points - 1)
    # A point is up to one poll later than its commit, and that alone changes the backlog.
    least = np.maximum(flow * np.maximum(LEAST_PART_OF_FLOW * seconds, interval / 2), 2 * noise)
    return np.where(
        (np.abs(change) >= np.maximum(least, LEAST_CHANGE)) & (seconds > 0), divide(change, seconds), 0
    )


def _median(values: Floats, first: Indexes, count: Indexes) -> Floats:
    """Return the upper median of `count` values in each row, from the column `first` on."""
    columns = np.arange(values.shape[1], dtype=np.int8)
    start = first.astype(np.int8)[:, None]
    chosen = np.where((columns >= start) & (columns < start + count.astype(np.int8)[:, None]), values, np.inf)
    chosen.sort(axis=1)
    medians: Floats = chosen[np.arange(len(values)), count // 2]
    return medians
