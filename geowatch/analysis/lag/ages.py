"""Finds out whether a record waits for each group, and how old it is.

The polls date most records. For the others, the monitor fetches the first unread record, the *head*.
"""

from typing import NamedTuple

import numpy as np

from geowatch.analysis.lag.arrays import Flags, Floats, GroupArrays
from geowatch.analysis.lag.offsets import Commits, Logs, Scope
from geowatch.analysis.lag.timeline import AgeRange

CLOCK_SLACK = 1
"""Seconds by which a timestamp may disagree with the polls and still be used."""


class Positions(NamedTuple):
    """Where each group is in each partition."""

    measured: Flags
    lag: Floats
    head: Floats
    """The offset of the first record that the group is expected to read."""
    readable_end: Floats
    """The stable end, unless the group has shown that it reads past it."""
    pending: Flags
    """Whether any offset from `head` on is written and expected."""


class Ages(NamedTuple):
    seconds: Floats
    at_least: Flags
    waits: Flags
    """Whether there is a record that the group can read now."""
    blocked: Flags
    """Whether the group has read everything before an open transaction."""


class Heads(GroupArrays):
    """What is known of each head. It is kept while the head stays, so a stuck partition costs one fetch."""

    def __init__(self, groups: int, partitions: int) -> None:
        shape = groups, partitions
        self._first_end = np.full(shape, np.nan)
        self._head = np.full(shape, np.nan)
        self._readable_end = np.full(shape, np.nan)
        self._same_head = np.zeros(shape, bool)
        self._same_end = np.zeros(shape, bool)
        self._found = np.zeros(shape, bool)
        self._timestamp = np.full(shape, np.nan)
        self._empty_until = np.full(shape, np.nan)
        self._written_at = np.full(shape, np.nan)

    def locate(self, logs: Logs, commits: Commits, scope: Scope) -> Positions:
        """Take in one poll.

        Without a commit, a group may have started at the latest record. It is then expected to read only
        what arrives after the first poll, although its lag counts from the log's start.
        """
        measured = commits.readable & ~np.isnan(logs.end)
        first_unread = np.fmax(commits.offset, logs.start)
        lag = np.where(np.isnan(commits.lag), np.maximum(logs.end - first_unread, 0), commits.lag)
        lag[~measured] = np.nan
        uncommitted = np.isnan(commits.offset)
        first_end = np.where(uncommitted, np.fmin(self._first_end, logs.end), np.nan)
        self._first_end = np.where(measured, first_end, self._first_end)
        head = np.where(scope.from_start, first_unread, np.fmax(first_unread, first_end))
        readable_end = np.where(head <= logs.stable, logs.stable, logs.end)
        self._same_head, self._same_end = head == self._head, readable_end == self._readable_end
        changed = measured & ~self._same_head
        self._found[changed] = False
        self._timestamp[changed] = self._empty_until[changed] = self._written_at[changed] = np.nan
        self._head, self._readable_end = np.where(measured, head, self._head), readable_end
        return Positions(measured, lag, head, readable_end, (lag > 0) & (head < logs.end) & scope.assigned)

    def unfetched(self, positions: Positions, logs: Logs) -> Flags:
        """Return where a fetch could tell something new. A fetch reads only up to the stable end."""
        unanswered: Flags = ~self._found & (self._empty_until != logs.stable)
        return positions.pending & (positions.head < logs.stable) & unanswered

    def in_doubt(self, polled: AgeRange, interval: float, large_after: Floats) -> Flags:
        """Return where the polls cannot date the head, or where a lasting lag may hold only markers."""
        lingers = self._same_head & (self._same_end | (polled.least > large_after))
        return ~_is_exact(polled, interval) | lingers

    def note_record(self, column: int, offset: float, timestamp: float) -> None:
        rows = self._head[:, column] == offset
        self._found[rows, column], self._timestamp[rows, column] = True, timestamp

    def note_empty(self, column: int, offset: float, until: float) -> None:
        rows = self._head[:, column] == offset
        self._empty_until[rows, column], self._written_at[rows, column] = until, np.nan

    def first_record(self, logs: Logs) -> Floats:
        """Return the heads, moved past the offsets that are known to hold no record."""
        # A fetch that runs into an open transaction reports a record without a timestamp.
        hidden = self._found & np.isnan(self._timestamp) & (logs.stable < logs.end)
        self._found[hidden], self._written_at[hidden] = False, np.nan
        self._empty_until = np.where(hidden, logs.stable, self._empty_until)
        first: Floats = np.fmax(self._head, self._empty_until)
        return first

    def sharpen(self, polled: AgeRange, now: float, interval: float) -> AgeRange:
        """Keep a record's exact age after the polls that gave it have been thinned out."""
        exact, written = _is_exact(polled, interval), polled.most > polled.least
        self._written_at = np.where(exact & written, now - polled.likely, self._written_at)
        age, kept = now - self._written_at, ~exact & ~np.isnan(self._written_at)
        around = age - interval / 2, age + interval / 2, age
        return AgeRange(*(np.where(kept, new, old) for new, old in zip(around, polled, strict=True)))

    def ages(
        self, positions: Positions, logs: Logs, polled: AgeRange, wall_time: float, interval: float
    ) -> Ages:
        """`polled` dates `first_record`. A timestamp is used only where the polls do not contradict it."""
        first = np.fmax(self._head, self._empty_until)
        remains, readable = positions.pending & (first < logs.end), first < positions.readable_end
        stamped = wall_time - self._timestamp
        plausible = (stamped >= polled.least - CLOCK_SLACK) & ~(stamped > polled.most + CLOCK_SLACK)
        exact = _is_exact(polled, interval)
        seconds = np.where(exact, polled.likely, np.where(polled.least > 0, polled.least, np.nan))
        seconds = np.where(plausible, np.maximum(stamped, polled.least), seconds)
        # Every transaction leaves a lag of one. If that lasts and is not fetched, assume a marker.
        unseen = ~self._found & np.isnan(self._empty_until)
        marker = unseen & (positions.readable_end - first == 1) & (first > 0) & (polled.least > 0)
        seconds[marker] = np.nan
        seconds = np.where(remains, seconds, np.where(positions.measured, 0, np.nan))
        waits = remains & readable & ~marker
        blocked = remains & ~waits & (positions.readable_end < logs.end)
        return Ages(seconds, remains & ~exact & ~plausible & ~np.isnan(seconds), waits, blocked)


def _is_exact(polled: AgeRange, interval: float) -> Flags:
    """Whether two consecutive polls enclose the record, so that its timestamp is not needed."""
    return polled.most - polled.least <= 1.5 * interval
