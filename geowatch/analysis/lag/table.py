"""Turns the offsets of each poll into a table of lag figures, for all groups on a topic at once."""

from typing import NamedTuple

import numpy as np

from geowatch.analysis.lag.ages import Ages, Heads, Positions
from geowatch.analysis.lag.arrays import Flags, Floats, Indexes, divide
from geowatch.analysis.lag.offsets import Commits, Logs, Scope, ThresholdColumns
from geowatch.analysis.lag.progress import Cadence, CommitInterval, Movement, Progress, Rewinds, ShareProgress
from geowatch.analysis.lag.retention import Deletions, Losses
from geowatch.analysis.lag.timeline import AgeRange, Flow, Timeline
from geowatch.analysis.lag.trend import CommitPoints


class LagFigures(NamedTuple):
    """The published figures: a table for a topic, or one row of it for a group. See `PartitionLag`."""

    committed: Floats
    lag: Floats
    lag_seconds: Floats
    lag_seconds_at_least: Flags
    consume_rate: Floats
    direction: Floats
    """1 if the backlog grows, -1 if it shrinks, 0 if it is steady."""
    falling_behind: Flags
    catch_up_seconds: Floats
    retention_seconds: Floats
    lost: Floats
    rewinds: Floats
    not_assigned: Flags
    no_commit: Flags
    held: Flags

    def row(self, group: int) -> "LagFigures":
        return LagFigures(*[table[group] for table in self])


class Signals(NamedTuple):
    """What else a verdict needs, as a table or as one row of it."""

    waits: Flags
    """A record waits that the group can read now, and is expected to."""
    large: Flags
    """Records wait longer than the group's commits and the producers' transactions explain."""
    backlog: Floats
    backlog_rate: Floats
    """The records committed per second since the lag became large."""
    still_for: Floats
    overdue: Flags
    """The commit is later than usual."""
    stall_limit: Floats
    blocked: Flags
    """The group has read everything before an open transaction."""
    looping: Flags
    past_end: Flags
    skipping: Flags
    """Records have arrived while the commit was past the end."""

    def row(self, group: int) -> "Signals":
        return Signals(*[table[group] for table in self])


class LagTable(NamedTuple):
    figures: LagFigures
    signals: Signals
    quiet_for: Floats
    """This and the following have one value for each group. See `Progress.quiet_for`."""
    commit_interval: Floats
    """NaN while it is only assumed."""
    recently_lost: Floats


class Reading(NamedTuple):
    """One poll of a topic."""

    now: float
    wall_time: float
    logs: Logs
    commits: Commits
    scope: Scope
    thresholds: ThresholdColumns
    timeline: Timeline
    flow: Flow
    transaction_seconds: float
    retention_seconds: float | None


class LagMeter:
    """For each poll, call `begin`, then `note_head` for the records that were fetched, then `finish`."""

    def __init__(self, partitions: int) -> None:
        self._partitions = partitions
        self._deletions = Deletions(partitions)
        self._heads = Heads(0, partitions)
        self._progress = Progress(0, partitions)
        self._share_progress = ShareProgress(0, partitions)
        self._cadence = Cadence(0, partitions)
        self._rewinds = Rewinds(0, partitions)
        self._losses = Losses(0, partitions)
        self._points = CommitPoints(0, partitions)
        self._first_poll = np.inf
        self._last_poll: float | None = None
        self._reading: Reading
        self.positions: Positions
        self._polled: AgeRange

    def set_groups(self, old_rows: Indexes) -> None:
        """Change the list of groups. `old_rows` has each group's old row, or -1 if it is new."""
        self._heads = self._heads.with_rows(old_rows, self._partitions)
        self._progress = self._progress.with_rows(old_rows, self._partitions)
        self._share_progress = self._share_progress.with_rows(old_rows, self._partitions)
        self._cadence = self._cadence.with_rows(old_rows, self._partitions)
        self._rewinds = self._rewinds.with_rows(old_rows, self._partitions)
        self._losses = self._losses.with_rows(old_rows, self._partitions)
        self._points = self._points.with_rows(old_rows, self._partitions)

    def begin(self, reading: Reading) -> Flags:
        """Return where the head record is worth fetching."""
        reading = reading._replace(commits=self._share_progress.update(reading.commits, reading.logs.end))
        self._reading, thresholds = reading, reading.thresholds
        self._first_poll = min(self._first_poll, reading.now)
        self._deletions.update(reading.now, reading.logs.start)
        self.positions = self._heads.locate(reading.logs, reading.commits, reading.scope)
        self._polled = reading.timeline.ages(self.positions.head)
        wanted = self._heads.in_doubt(self._polled, thresholds.interval, thresholds.large_after)
        if reading.retention_seconds is not None:
            wanted |= self._deletions.needs_timestamp & (self._polled.least > thresholds.large_after)
        return wanted & self._heads.unfetched(self.positions, reading.logs)

    def note_head(self, row: int, column: int, exists: bool, timestamp_ms: int | None) -> None:
        """Note what a fetch found. It also holds for other groups that have the same head."""
        offset = self.positions.head[row, column]
        if not exists:
            self._heads.note_empty(column, offset, self._reading.logs.stable[column])
            return
        timestamp = timestamp_ms / 1000 if timestamp_ms else np.nan
        self._heads.note_record(column, offset, timestamp)
        backdated = self._reading.wall_time - timestamp - self._polled.most[row, column]
        if backdated == backdated:
            self._deletions.note_timestamp(column, backdated)

    def finish(self) -> LagTable:
        """Work out what waits, then how the commits move, then the trend, and return it all."""
        now, _, logs, commits, scope, thresholds, _, (rates, _), _, retention = self._reading
        measured, lag = self.positions.measured, self.positions.lag
        counts, held = measured & scope.assigned, scope.held & measured
        ages = self._ages()
        waits = ages.waits & ~held
        movement = self._progress.update(now, commits.offset, measured, waits, thresholds)
        interval = self._cadence.update(movement, thresholds)
        looping = self._rewinds.update(now, commits.offset, movement, thresholds.stall_after)
        quiet_for = self._progress.quiet_for(now)
        stall_limit = self._stall_limit(ages, interval, quiet_for)
        least_late = np.maximum(thresholds.stall_after / 4, 2 * thresholds.interval)
        late_after = np.minimum(np.maximum(2 * interval.seconds, least_late), stall_limit)
        overdue = waits & (movement.still_for >= late_after)
        large = waits & self._is_large(ages, movement, interval, overdue)
        loss = self._losses.update(
            now, logs, commits, movement, self._deletions, counts, large, thresholds.stall_after
        )

        self._add_points(movement, loss.skipped, waits, large, held)
        consume_rate = np.where(measured, self._points.consume_rates(overdue, thresholds.interval), np.nan)
        flow = np.fmax(np.fmax(rates, consume_rate), 0)
        slope = self._points.slopes(large & ~overdue, flow, thresholds.interval)
        slope = np.where(large & overdue, rates, slope)
        direction = np.where(~large & measured & (self._points.enough | ~waits), 0, np.sign(slope))
        # Where retention pushes the commit along, the lag is level although the group is too slow.
        direction[large & (slope == 0) & (rates > 0) & (loss.until_trimmed < thresholds.large_after)] = 1

        unread, until_deleted = ages.waits | ages.blocked, loss.until_trimmed
        if retention is not None:
            until_deleted = np.fmin(until_deleted, self._deletions.until_expired(ages.seconds, retention))
        figures = LagFigures(
            committed=commits.offset,
            lag=lag,
            lag_seconds=ages.seconds.round(3),
            lag_seconds_at_least=ages.at_least,
            consume_rate=consume_rate.round(3),
            direction=direction,
            falling_behind=direction > 0,
            catch_up_seconds=np.where(measured & ~unread, 0, divide(lag, -slope)).round(1),
            retention_seconds=np.where(unread, until_deleted, np.nan).round(3),
            lost=np.where(measured, loss.lost, np.nan),
            rewinds=self._rewinds.count.astype(float),
            not_assigned=~scope.assigned,
            no_commit=counts & (lag > 0) & np.isnan(commits.offset) & ~self.positions.pending,
            held=held,
        )
        past_end = commits.past_end & counts
        signals = Signals(
            waits=waits,
            large=large,
            backlog=self._points.backlog,
            backlog_rate=self._points.backlog_rates(),
            still_for=movement.still_for,
            overdue=overdue,
            stall_limit=stall_limit,
            blocked=ages.blocked & ~held,
            looping=looping & counts,
            past_end=past_end,
            skipping=self._progress.skipping(past_end, measured, logs.end),
        )
        known_interval = np.where(interval.known[:, 0], interval.seconds.max(axis=1), np.nan)
        return LagTable(figures, signals, quiet_for, known_interval, loss.recent)

    def _ages(self) -> Ages:
        reading, polled = self._reading, self._polled
        first = self._heads.first_record(reading.logs)
        if (first > self.positions.head).any():
            polled = reading.timeline.ages(first)
        polled = self._heads.sharpen(polled, reading.now, reading.thresholds.interval)
        return self._heads.ages(
            self.positions, reading.logs, polled, reading.wall_time, reading.thresholds.interval
        )

    def _stall_limit(self, ages: Ages, interval: CommitInterval, quiet_for: Floats) -> Floats:
        """A backlog that is already older than the limit gets no benefit of an assumed commit interval.

        Otherwise a restart of the exporter would hide a stall for many minutes. A group that appears later
        keeps the benefit: it has just made its first commit.
        """
        reading, stall_after = self._reading, self._reading.thresholds.stall_after
        # A restart can cost two intervals: one before it, and one after. Polls overstate a short interval.
        limit = stall_after + 2 * np.maximum(interval.seconds - reading.thresholds.interval, 0)
        unproven = ~interval.known & np.isnan(quiet_for)[:, None] & ~np.isnan(reading.commits.offset)
        unproven &= self._progress.first_seen_at - self._first_poll <= stall_after
        old = (ages.seconds >= limit) & ~(self.positions.lag < limit * reading.flow.rates)
        return np.where(unproven & old, stall_after, limit)

    def _is_large(self, ages: Ages, movement: Movement, interval: CommitInterval, overdue: Flags) -> Flags:
        reading, thresholds = self._reading, self._reading.thresholds
        seconds = np.fmax(ages.seconds, 0)
        undated = ages.at_least | np.isnan(ages.seconds)
        seconds = np.where(undated, np.fmax(seconds, divide(self.positions.lag, reading.flow.rates)), seconds)
        # The time since the last commit says nothing of the consumer, unless the next one is well overdue.
        hung = overdue & (movement.still_for > thresholds.stall_after / 2)
        seconds = np.where(hung, seconds, seconds - movement.still_for)
        # A slow commit also trails the consumer. Before the first, a whole interval may have passed unseen.
        trailing = np.maximum(interval.usual_wait - thresholds.interval, 0) / 2
        explained = np.where(movement.seen_to_move, trailing, interval.seconds) + reading.transaction_seconds
        return hung | (seconds > thresholds.large_after + explained)

    def _add_points(
        self, movement: Movement, skipped: Floats, waits: Flags, large: Flags, held: Flags
    ) -> None:
        reading = self._reading
        committed, first_poll = reading.commits.offset, np.isnan(movement.waited) & ~movement.moved
        consumed = np.where(np.isnan(committed), self.positions.head, committed - skipped)
        is_point = self.positions.measured & (movement.still_for == 0) & ~held
        is_point &= ~(first_poll & self.positions.pending)
        restart = movement.rewound | (movement.moved & np.isnan(movement.before)) | held
        seconds = 0 if self._last_poll is None else reading.now - self._last_poll
        backlog = np.where(waits, np.maximum(reading.logs.end - consumed, 0), 0)
        self._points.update(seconds, consumed, backlog, is_point, large, restart)
        self._last_poll = reading.now
