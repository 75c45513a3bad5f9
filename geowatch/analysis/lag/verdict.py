"""Chooses the first verdict that applies to a group on a topic, and keeps it from flapping."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from geowatch.analysis.lag.partition import PartitionStatus
from geowatch.analysis.lag.progress import Timing
from geowatch.analysis.lag.skew import Skew
from geowatch.api.state import Verdict

CONFIRMING_POLLS = 3
BUSY = 1.2
"""A partition is busy from this many times the mean rate."""
STILL_SKEWED = 0.8
"""A group that is `skewed` stays so until skew falls below this part of its thresholds."""


@dataclass(frozen=True)
class Evidence:
    partitions: Sequence[PartitionStatus]
    timing: Timing
    skew: Skew | None = None
    members: int | None = None
    quiet_for: float | None = None
    """Seconds since any commit moved; None if none has been seen to."""
    left: bool = False
    """The group's members now read other topics only."""

    def busy(self) -> list[PartitionStatus]:
        mean = sum(one.rate or 0 for one in self.partitions) / len(self.partitions)
        return [one for one in self.partitions if (one.rate or 0) > BUSY * mean]

    @property
    def standing_still(self) -> bool:
        """Records wait, and no commit has come for longer than this group usually takes."""
        late = [one.still_for for one in self.partitions if one.overdue]
        return bool(late) and (self.quiet_for is None or self.quiet_for >= min(late))


class Judgement(NamedTuple):
    verdict: Verdict
    culprits: Sequence[PartitionStatus] = ()
    """The partitions that it rests on, worst first."""


class Settled(NamedTuple):
    verdict: Verdict = "unknown"
    summary: str = ""
    doubts: int = 0
    """Consecutive polls that found another verdict."""

    @property
    def told(self) -> str:
        """A complaint that the latest figures contradict must not pass for today's."""
        if self.doubts and self.verdict != "healthy":
            return f"This seems to be changing. Until just now: {self.summary}"
        return self.summary


def judge(evidence: Evidence, previous: Verdict = "unknown") -> Judgement:
    measured = [one for one in evidence.partitions if one.figures.lag is not None]
    waiting = sorted((one for one in measured if one.waits), key=_badness, reverse=True)
    if not measured or evidence.left:
        return Judgement("unknown")
    if evidence.members == 0 and evidence.standing_still:
        return Judgement("stopped", waiting)
    if stuck := [one for one in waiting if one.still_for >= evidence.timing.stall_after]:
        return Judgement("stalled", stuck)
    if previous == "unknown" and _too_early(evidence, waiting):
        return Judgement("unknown", waiting)
    large = [one for one in waiting if one.large]
    if large and evidence.standing_still:
        return Judgement("behind", large)  # With no commits at all, nothing shows what consumers can do.
    if falling := [one for one in waiting if one.figures.falling_behind]:
        return _cause(evidence, falling, previous)
    if large:
        return _outlook(large)
    # All that can be seen is well, which says nothing of a partition that cannot.
    return Judgement("healthy" if len(measured) == len(evidence.partitions) else "unknown")


def settle(past: Settled, verdict: Verdict, summary: str) -> Settled:
    """A verdict gives way only when several polls in a row disagree with it."""
    if past.verdict in (verdict, "unknown") or past.doubts + 1 >= CONFIRMING_POLLS:
        return Settled(verdict, summary)
    return past._replace(doubts=past.doubts + 1)


def sole_owner(partitions: Sequence[PartitionStatus]) -> str | None:
    owners = {one.figures.owner for one in partitions}
    return owners.pop() if len(owners) == 1 else None


def _badness(one: PartitionStatus) -> tuple[float, int]:
    return one.figures.lag_seconds or 0, one.figures.lag or 0


def _too_early(evidence: Evidence, waiting: list[PartitionStatus]) -> bool:
    """For a first verdict: no commit has been seen, or the backlogs that matter have no trend yet."""
    deciding = [one for one in waiting if one.large] or waiting
    judged = sum(one.figures.trend is not None for one in deciding)
    return bool(waiting) and (evidence.quiet_for is None or 2 * judged <= len(deciding))


def _cause(evidence: Evidence, falling: list[PartitionStatus], previous: Verdict) -> Judgement:
    most = 2 * len(falling) > len(evidence.partitions)
    if evidence.skew is not None and evidence.skew.exceeds(STILL_SKEWED if previous == "skewed" else 1):
        busy = {one.figures.partition for one in evidence.busy()}
        hot = [one for one in falling if one.figures.partition in busy]
        # A busy partition starves the others of its consumer, which is no fault of theirs.
        swamped = set() if most else {one.figures.owner for one in hot} - {None}
        cool = [o for o in falling if o.figures.partition not in busy and o.figures.owner not in swamped]
        if len(hot) > len(cool) or (len(hot) == len(cool) and not most):
            return Judgement("skewed", sorted(hot, key=lambda one: -(one.figures.lag or 0)))
    owner = sole_owner(falling)
    others_cope = owner is not None and any(o.figures.owner not in (owner, None) for o in evidence.partitions)
    active = sum(1 for one in evidence.partitions if one.rate or one.waits)
    few = 2 * len(falling) <= active
    return Judgement("slow_consumer" if few or others_cope else "under_scaled", falling)


def _outlook(large: list[PartitionStatus]) -> Judgement:
    judged = [one for one in large if one.figures.trend is not None]
    if not judged:
        return Judgement("behind", large)
    shrinking = [one for one in judged if one.figures.trend == "shrinking"]
    if 2 * _lag(shrinking) > _lag(judged):
        return Judgement("draining", shrinking)
    return Judgement("behind", [one for one in judged if one.figures.trend != "shrinking"])


def _lag(partitions: Sequence[PartitionStatus]) -> int:
    return sum(one.figures.lag or 0 for one in partitions)
