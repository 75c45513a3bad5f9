"""Which way a backlog is going, judged over many polls so that no single one decides."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import Literal, NamedTuple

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
    first = _onset(backlogs)
    times, backlogs = times[first:], backlogs[first:]
    if len(backlogs) < FEWEST_POINTS:
        return None
    if min(backlogs) == max(backlogs):
        return STEADY
    latest = backlogs[-TURN_POINTS:]
    recent = _between_halves(times[-TURN_POINTS:], latest, flow)
    agreeing = sum((after - before) * recent.slope > 0 for before, after in pairwise(latest))
    if len(backlogs) <= TURN_POINTS or agreeing >= (TURN_POINTS - 1) * 2 / 3:
        return recent
    return _between_halves(times, backlogs, flow)


def _onset(backlogs: Sequence[float]) -> int:
    """Where the present backlog began: the calm before a burst says nothing of how the burst drains."""
    for index in range(len(backlogs) - 2, -1, -1):
        if backlogs[index] < backlogs[-1] / 10:
            return index + 1
    return 0


def _between_halves(times: Sequence[float], backlogs: Sequence[float], flow: float) -> Trend:
    half = len(backlogs) // 2
    change = median(backlogs[-half:]) - median(backlogs[:half])
    seconds = median(times[-half:]) - median(times[:half])
    steps = [after - before for before, after in pairwise(backlogs)]
    usual = median(steps)
    jitter = median([abs(step - usual) for step in steps])
    if seconds <= 0 or abs(change) < max(LEAST_CHANGE, 2 * jitter, LEAST_PART_OF_FLOW * flow * seconds):
        return STEADY
    return Trend("growing" if change > 0 else "shrinking", change / seconds)
