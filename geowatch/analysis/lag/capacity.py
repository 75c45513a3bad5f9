"""Measures how much one member of a group can consume, and says how many members would help."""

import math
from statistics import median

import numpy as np

from geowatch.analysis.lag.arrays import Indexes
from geowatch.analysis.lag.verdict import Diagnosis, GroupFacts, sharing_a_consumer

TARGET_LOAD = 0.8
"""Members are planned to work at this part of their capacity, so that a backlog can drain."""
DISPROVED = 1.1
"""A capacity is forgotten when a healthy group reads this many times as much. It was a passing slowdown."""


class Capacity:
    """One group's capacity on one topic, in records per second. It is measured during a backlog."""

    def __init__(self) -> None:
        self.member: float | None = None
        self.partition: float | None = None
        self._proven = 0.0
        """The most that the average member has committed while the group was healthy."""

    def update(self, group: GroupFacts, finding: Diagnosis) -> None:
        members = group.members.size
        if finding.verdict == "healthy":
            if members:
                self._proven = max(self._proven, float(np.nansum(group.figures.consume_rate)) / members)
            if self.member or self.partition:
                self._forget_if_disproved(group)
        elif finding.verdict in ("skewed", "under_scaled", "slow_consumer") or finding.cause == "backlog":
            self._measure(group, typical=finding.verdict != "slow_consumer")

    def useful_members(self, group: GroupFacts, finding: Diagnosis) -> int | None:
        """Return more than the present count only if that would help, and fewer only if they could cope."""
        members = group.members.size
        if members is None or (members == 0 and group.members.empty_for is None) or group.members.left:
            return None
        assigned = ~group.figures.not_assigned
        most = math.inf if group.share_group else max(int(assigned.sum()), 1)
        needed = self._needed(group)
        if finding.cause == "too_few_consumers":
            wanted = max(needed or 0, members + 1)
        elif finding.cause == "shared_consumer":
            wanted = members + len(sharing_a_consumer(group, finding.partitions[0])) - 1
        elif members == 0:
            wanted = needed or 1
        elif finding.verdict == "healthy":
            wanted = min(needed or members, members)
        elif finding.verdict == "behind" and (group.figures.direction[finding.partitions] == 0).all():
            wanted = max(needed or 0, members) if self._is_even(group, finding) else members
        else:
            wanted = members
        return int(min(wanted, most))

    @staticmethod
    def _is_even(group: GroupFacts, finding: Diagnosis) -> bool:
        """Whether a backlog is on most partitions of a topic without skew."""
        skews = group.topic.records.skew, group.topic.bytes.skew
        skewed = any(skew is not None and skew.exceeds() for skew in skews)
        return (
            finding.cause == "backlog"
            and not skewed
            and 2 * len(finding.partitions) > len(group.topic.numbers)
        )

    def _needed(self, group: GroupFacts) -> int | None:
        """Assignors count partitions and ignore their load, so one member may get all the busiest ones."""
        usable = TARGET_LOAD * self.member if self.member else self._proven
        rates = group.topic.records.rates[~group.figures.not_assigned] * group.topic.sustained_share
        if not usable or not len(rates) or np.isnan(rates).any():
            return None
        if group.share_group:
            return max(math.ceil(rates.sum() / usable), 1)
        each = int((np.sort(rates)[::-1].cumsum() <= usable).sum())
        return math.ceil(len(rates) / max(each, 1))

    def _forget_if_disproved(self, group: GroupFacts) -> None:
        """Only the traffic that arrives counts, so the end of a catch-up disproves nothing."""
        rates = np.nan_to_num(np.minimum(group.figures.consume_rate, group.topic.records.rates))
        if self.partition and rates.max() > DISPROVED * self.partition:
            self.partition = None
        if group.members.owners and not group.share_group:
            busiest = np.bincount(_owner_numbers(group), rates).max()
        else:
            busiest = rates.sum() / (group.members.size or math.inf)
        if self.member and busiest > DISPROVED * self.member:
            self.member = None

    def _measure(self, group: GroupFacts, *, typical: bool) -> None:
        """`typical` is false if the members with a backlog are known to be slower than the others."""
        signals = group.signals
        saturated = (signals.backlog_rate > 0) & ~signals.overdue
        if not saturated.any():
            return
        rates = np.where(saturated, signals.backlog_rate, np.fmax(group.figures.consume_rate, 0))
        if group.share_group or not group.members.owners:
            self.partition = None if group.share_group else median(rates[saturated].tolist())
            if group.members.size and 2 * saturated.sum() > len(saturated):
                self.member = float(rates.sum()) / group.members.size
            return
        owner = _owner_numbers(group)
        owned, late = np.bincount(owner), np.bincount(owner, signals.large)
        if typical:
            self.member = median(np.bincount(owner, rates)[np.bincount(owner, saturated) > 0].tolist())
        alone = saturated & ((owned == 1) | (2 * (late - 1) < owned - 1))[owner]
        self.partition = median(rates[alone].tolist()) if alone.any() else None


def _owner_numbers(group: GroupFacts) -> Indexes:
    """Number the members, and return each partition's member."""
    names = [group.members.owners.get(number, "") for number in group.topic.numbers]
    indexes = {name: index for index, name in enumerate(dict.fromkeys(names))}
    return np.array([indexes[name] for name in names])
