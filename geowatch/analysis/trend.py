"""Which way a backlog is going, judged over many polls so that no single one decides."""

from collections.abc import Sequence
from operator import sub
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
