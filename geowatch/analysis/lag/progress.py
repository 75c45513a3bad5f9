"""Tracks one group's commits on one partition, from poll to poll."""

from array import array
from collections.abc import Sequence
from operator import sub
from typing import Literal, NamedTuple, TypeAlias

from geowatch.analysis.lag.timeline import RATE_POLLS, RECENT_POLLS

Direction = Literal["growing", "steady", "shrinking"]

FEWEST_POINTS = 4
TURN_POINTS = 10
"""A turn is believed once this many of the latest points show it."""
LEAST_CHANGE = 3
LEAST_PART_OF_FLOW = 0.02


class Trend(NamedTuple):
    direction: Direction
    slope: float
    """Records a second."""


STEADY = Trend("steady", 0.0)


def judge_trend(times: Sequence[float], backlogs: Sequence[float], flow: float) -> Trend | None:
    """`flow` is the records a second that pass through, beside which a tiny slope counts for nothing.

    None while the present backlog has been seen too few times.
    """
    backlogs = list(backlogs)
    if backlogs and (first := _onset(backlogs)):
        times, backlogs = times[first:], backlogs[first:]
    if len(backlogs) < FEWEST_POINTS:
        return None
    if len(backlogs) > TURN_POINTS and (way := _way(latest := backlogs[-TURN_POINTS:])):
        recent = _between_halves(times[-TURN_POINTS:], latest, flow)
        if recent.slope * way > 0:
            return recent
    return _between_halves(times, backlogs, flow)


def _way(backlogs: Sequence[float]) -> int:
    """1 if two steps in three go up, -1 if they go down, else 0."""
    steps = sorted(_steps(backlogs))
    third = len(steps) // 3
    return (steps[third] > 0) - (steps[-1 - third] < 0)


def _onset(backlogs: Sequence[float]) -> int:
    """Where the present backlog began: the calm before a burst says nothing of how the burst drains."""
    calm = backlogs[-1] / 10
    if min(backlogs) >= calm:
        return 0
    return 1 + max(index for index, backlog in enumerate(backlogs) if backlog < calm)


def _between_halves(times: Sequence[float], backlogs: Sequence[float], flow: float) -> Trend:
    half = len(backlogs) // 2
    change = _median(backlogs[-half:]) - _median(backlogs[:half])
    seconds = times[half // 2 - half] - times[half // 2]  # Their medians: times are in order.
    if seconds <= 0 or abs(change) < max(LEAST_CHANGE, LEAST_PART_OF_FLOW * flow * seconds):
        return STEADY
    steps = _steps(backlogs)
    usual = _median(steps)
    if abs(change) < 2 * _median([abs(step - usual) for step in steps]):
        return STEADY
    return Trend("growing" if change > 0 else "shrinking", change / seconds)


def _steps(values: Sequence[float]) -> list[float]:
    return list(map(sub, values[1:], values))


def _median(values: Sequence[float]) -> float:
    """The upper one of two, which is quicker than `statistics.median` and cancels out in a difference."""
    return sorted(values)[len(values) // 2]


Packed: TypeAlias = "array[float]"
"""Thirty Python numbers for each of 10,000 partitions would weigh five times as much."""
_NONE: Packed = array("d")


class Timing(NamedTuple):
    """The lengths of time, in seconds, by which lag is judged."""

    interval: float = 5
    stall_after: float = 60
    behind_after: float = 3

    @property
    def large(self) -> float:
        """A wait that neither the consumer's batching nor the moment of the poll explains."""
        return self.behind_after + self.interval

    def patience(self, commit_gap: float) -> float:
        """How long a group that last took `commit_gap` to commit may take before it counts as late."""
        return min(max(2 * commit_gap, self.stall_after / 4, 2 * self.interval), self.stall_after)


class OffsetReading(NamedTuple):
    """One poll's offsets."""

    start: int
    end: int
    committed: int | None
    """None if the group never committed here."""
    next_offset: int
    """Of the first record that the group has yet to finish and can still read."""
    lag: int
    expired: int

    @classmethod
    def of(cls, start: int, end: int, committed: int | None) -> "OffsetReading":
        if committed is None or committed < start:
            return cls(
                start, end, committed, start, end - start, 0 if committed is None else start - committed
            )
        return cls(start, end, committed, committed, end - committed if end > committed else 0, 0)


class OffsetHistory(NamedTuple):
    """The polls that found a fresh commit. Between commits lag rises whatever the consumer does."""

    times: Packed = _NONE
    consumed: Packed = _NONE
    backlogs: Packed = _NONE
    """Arrived less consumed. Unlike lag, retention does not lessen it."""

    def extended(self, now: float, consumed: int, end: int) -> "OffsetHistory":
        return OffsetHistory(
            _shifted(self.times, now),
            _shifted(self.consumed, consumed),
            _shifted(self.backlogs, max(end - consumed, 0)),
        )

    @property
    def consume_rate(self) -> float | None:
        first = max(len(self.times) - RATE_POLLS - 1, 0)
        if len(self.times) < 2 or self.times[-1] <= self.times[first]:
            return None
        return max(self.consumed[-1] - self.consumed[first], 0) / (self.times[-1] - self.times[first])


class Progress(NamedTuple):
    reading: OffsetReading
    seen_at: float
    still_since: float
    """The last poll at which the commit had moved, or nothing waited."""
    moved_at: float | None = None
    commit_gap: float = 0
    """How long records waited for the last commit."""
    skipped: int = 0
    """Records that retention deleted and the commit has since passed."""
    rewinds: int = 0
    marks: OffsetHistory = OffsetHistory()
    trimmed: tuple[tuple[float, int], ...] = ()
    """The last few times that the log's start moved, and to where."""

    @property
    def still_for(self) -> float:
        return self.seen_at - self.still_since

    def overdue(self, timing: Timing) -> bool:
        return self.seen_at > self.still_since and self.still_for >= timing.patience(self.commit_gap)


def advance(
    past: Progress | None, reading: OffsetReading, waits: bool, now: float, timing: Timing
) -> Progress:
    """`waits` is false where the lag holds no record, such as a lone transaction marker."""
    if past is None:
        marks = (
            OffsetHistory() if waits else OffsetHistory().extended(now, reading.committed or 0, reading.end)
        )
        return Progress(reading, now, now, marks=marks)
    before, _, still_since, moved_at, gap, skipped, rewinds, marks, trimmed = past
    if now - past.seen_at > max(timing.stall_after / 2, 3 * timing.interval):
        still_since = now  # What kept the polls from the broker kept the commits from it too.
    moved = reading.committed != before.committed
    if moved:
        moved_at, gap = now, now - still_since
        if reading.committed is None or before.committed is None:
            marks = OffsetHistory()
        elif reading.committed < before.committed:
            rewinds, marks = rewinds + 1, OffsetHistory()
        else:
            skipped += min(before.expired, reading.committed - before.committed)
    if moved or not waits:
        still_since = now
    if still_since == now or now - still_since >= timing.patience(gap):
        marks = marks.extended(now, (reading.committed or 0) - skipped, reading.end)
    if reading.start > before.start:
        trimmed = (*trimmed[-3:], (now, reading.start))
    return Progress(reading, now, still_since, moved_at, gap, skipped, rewinds, marks, trimmed)


def _shifted(values: Packed, value: float) -> Packed:
    copy = values[1 - RECENT_POLLS :]
    copy.append(value)
    return copy
