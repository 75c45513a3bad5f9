"""Computes one group's lag and rates on one partition."""

import math
from typing import NamedTuple

from geowatch.analysis.lag.progress import FEWEST_POINTS, STEADY, Progress, Timing, Trend, judge_trend
from geowatch.analysis.lag.timeline import Bracket
from geowatch.api.state import PartitionLag

CLOCK_SLACK = 1
"""Seconds by which a timestamp may disagree with the polls and still be believed."""


class Age(NamedTuple):
    """Of the first waiting record."""

    seconds: float | None
    at_least: bool = False
    waits: bool = True
    """Whether there is such a record."""


NOTHING_WAITS = Age(0.0, waits=False)
UNKNOWN_AGE = Age(None)
MAYBE_A_MARKER = Age(None, waits=False)
"""A lag of one that lasts and cannot be looked at: every transaction leaves the same."""


class PartitionStatus(NamedTuple):
    """What a verdict needs to know of a partition."""

    figures: PartitionLag
    rate: float | None
    waits: bool = False
    large: bool = False
    """More than a few seconds' worth wait, and not merely for the next commit."""
    still_for: float = 0
    overdue: bool = False


def polls_tell(bracket: Bracket, timing: Timing) -> bool:
    """Whether two consecutive polls enclose the record, so that its timestamp is not needed."""
    return bracket.most is not None and bracket.most - bracket.least <= 1.5 * timing.interval


def age_of(bracket: Bracket, stamped_age: float | None, timing: Timing) -> Age:
    """`stamped_age` is by the record's own timestamp, which counts only where the polls allow it."""
    least, most, likely = bracket
    oldest = math.inf if most is None else most
    if stamped_age is not None and least - CLOCK_SLACK <= stamped_age <= oldest + CLOCK_SLACK:
        return Age(max(stamped_age, least))
    if polls_tell(bracket, timing):
        return Age(likely)
    return Age(least, at_least=True) if least > 0 else UNKNOWN_AGE


def stand(
    number: int,
    progress: Progress,
    age: Age,
    timing: Timing,
    *,
    rate: float | None = None,
    retention: float | None = None,
    owner: str | None = None,
) -> PartitionStatus:
    reading, marks, waits = progress.reading, progress.marks, age.waits
    consume_rate, overdue = marks.consume_rate, progress.overdue(timing)
    large = waits and _is_large(progress, age, rate, overdue, timing)
    if large:
        trend = judge_trend(marks.times, marks.backlogs, max(rate or 0, consume_rate or 0))
        if trend == STEADY and rate and _until_trimmed(progress) < timing.large:
            trend = Trend("growing", 0)  # Retention pushes the commit along, and only it holds the lag level.
    else:
        trend = STEADY if len(marks.times) >= FEWEST_POINTS or not waits else None
    figures = PartitionLag(
        partition=number,
        committed=reading.committed,
        lag=reading.lag,
        lag_seconds=None if age.seconds is None else round(age.seconds, 3),
        lag_seconds_at_least=age.at_least,
        consume_rate=consume_rate,
        trend=trend and trend.direction,
        falling_behind=trend is not None and trend.direction == "growing",
        catch_up_seconds=_catch_up(reading.lag, trend) if waits else 0,
        retention_seconds=_until_deleted(progress, age, retention) if waits else None,
        lost=progress.skipped + reading.expired,
        rewinds=progress.rewinds,
        owner=owner,
    )
    return PartitionStatus(figures, rate, waits, large, progress.still_for, overdue)


def unread(number: int, committed: int | None, rate: float | None, owner: str | None) -> PartitionStatus:
    """A partition whose lag this poll could not tell."""
    figures = PartitionLag(partition=number, committed=committed, lag=None, lag_seconds=None, owner=owner)
    return PartitionStatus(figures, rate)


def _is_large(progress: Progress, age: Age, rate: float | None, overdue: bool, timing: Timing) -> bool:
    seconds = age.seconds or 0
    if rate and (age.at_least or age.seconds is None):
        seconds = max(seconds, progress.reading.lag / rate)
    # Sparse traffic hides how rarely a group commits, and Kafka Streams does so every 30 s.
    hung = overdue and progress.still_for > timing.stall_after / 2
    return (seconds if hung else seconds - progress.still_for) > timing.large


def _catch_up(lag: int, trend: Trend | None) -> float | None:
    return lag / -trend.slope if trend is not None and trend.slope < 0 else None


def _until_deleted(progress: Progress, age: Age, retention: float | None) -> float | None:
    """By the time limit, or by the pace of a size limit, whichever is sooner, if the group stopped now."""
    if progress.reading.expired:
        return 0
    by_time = math.inf if retention is None or age.seconds is None else max(retention - age.seconds, 0)
    soonest = min(by_time, _until_trimmed(progress))
    return soonest if soonest < math.inf else None


def _until_trimmed(progress: Progress) -> float:
    reading, trimmed = progress.reading, progress.trimmed
    if len(trimmed) < 2:
        return math.inf
    pace = (trimmed[-1][1] - trimmed[0][1]) / (progress.seen_at - trimmed[0][0])
    return (reading.next_offset - reading.start) / pace
