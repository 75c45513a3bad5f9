"""Follows one group on one topic from poll to poll, and publishes its verdict."""

import logging
from collections.abc import Callable

import numpy as np

from exporter.monitor.poller import PolledGroup
from geowatch.analysis.lag.arrays import optional, total
from geowatch.analysis.lag.capacity import Capacity
from geowatch.analysis.lag.confirmation import Confirmation
from geowatch.analysis.lag.members import Activity, MemberHistory
from geowatch.analysis.lag.offsets import Thresholds
from geowatch.analysis.lag.summary import Details, gather_evidence, summarise
from geowatch.analysis.lag.table import LagFigures, LagTable, Signals
from geowatch.analysis.lag.verdict import Diagnosis, GroupFacts, TopicFacts, judge
from geowatch.api.state import Evidence, GroupState, level_of
from geowatch.brokers.arrays import CommitArrays

log = logging.getLogger(__name__)


class GroupTracker:
    def __init__(self, topic: str, name: str, now: float) -> None:
        self.name = name
        self.has_committed = False
        self._topic = topic
        self._first_seen = now
        self._share_group = self._was_judged = False
        self._members = MemberHistory(topic)
        self._confirmation = Confirmation()
        self._capacity = Capacity()
        self._cause: str | None = None
        self._summary = ""
        self._evidence: Evidence | None = None
        self._useful_members: int | None = None
        self._recently_lost = 0

    def facts(
        self,
        now: float,
        polled: PolledGroup,
        topic: TopicFacts,
        table: LagTable,
        row: int,
        thresholds: Thresholds,
    ) -> GroupFacts:
        """Take in one poll, and return what is now known of the group."""
        if isinstance(polled.commits, CommitArrays):
            self.has_committed, self._share_group = True, polled.commits.lags is not None
        signals, quiet_for = table.signals.row(row), optional(table.quiet_for[row])
        silent = quiet_for is None or bool(signals.overdue.any())
        activity = Activity(self.has_committed, quiet_for == 0, silent, topic.total_end)
        members = self._members.update(now, polled.membership, activity, polled.named, thresholds.stall_after)
        return GroupFacts(
            topic,
            table.figures.row(row),
            signals,
            members,
            thresholds,
            watched_for=now - self._first_seen,
            quiet_for=quiet_for,
            commit_interval=optional(table.commit_interval[row]),
            recently_lost=0 if members.left else int(table.recently_lost[row]),
            share_group=self._share_group,
        )

    def conclude(self, now: float, group: GroupFacts, explain: Callable[[Diagnosis], Details]) -> GroupState:
        """Return the group's state, without its partitions. `explain` adds what the offsets cannot show."""
        previous = self._confirmation.verdict
        finding = self._confirmation.confirm(now, judge(group, previous), group)
        if finding is not None:
            self._publish(group, finding, explain(finding), previous)
        summary = self._summary
        if finding is None and previous != "healthy":
            summary = f"This seems to be changing. Until just now: {summary}"
        self._log_loss(group.recently_lost)
        lag, (lag_seconds, at_least) = total(group.figures.lag), _longest_wait(group.figures, group.signals)
        return GroupState(
            group=self.name,
            verdict=self._confirmation.verdict,
            cause=self._cause,
            summary=summary,
            evidence=self._evidence,
            lag=None if lag is None else int(lag),
            lag_seconds=lag_seconds,
            lag_seconds_at_least=at_least,
            members=group.members.size,
            left=group.members.left,
            share_group=group.share_group,
            recently_lost=group.recently_lost,
            capacity=self._capacity.member,
            partition_capacity=self._capacity.partition,
            useful_members=self._useful_members,
            partitions=[],
            partitions_omitted=True,
        )

    def _publish(self, group: GroupFacts, finding: Diagnosis, details: Details, previous: str) -> None:
        self._capacity.update(group, finding)
        self._useful_members = self._capacity.useful_members(group, finding)
        details = details._replace(useful_members=self._useful_members)
        self._summary = summarise(group, finding, details)
        self._evidence = gather_evidence(group, finding, details)
        cause = (finding.cause == "hot_partition" and details.source.cause) or finding.cause
        if group.recently_lost and level_of(finding.verdict, cause) in ("ok", "unknown"):
            cause = "records_lost"
        problem = level_of(finding.verdict, cause) in ("critical", "warning")
        if finding.verdict != previous or (problem and cause != self._cause):
            fields = {
                "verdict": finding.verdict,
                "previous": previous,
                "cause": cause,
                "summary": self._summary,
            }
            # At a start, every group on the cluster goes from unknown to healthy.
            level = logging.DEBUG if not self._was_judged and finding.verdict == "healthy" else logging.INFO
            log.log(level, "verdict changed", extra={"topic": self._topic, "group": self.name, **fields})
            self._was_judged = True
        self._cause = cause

    def _log_loss(self, recently_lost: int) -> None:
        if recently_lost and not self._recently_lost:
            fields = {"topic": self._topic, "group": self.name, "records": recently_lost}
            log.warning("records were deleted before the group read them", extra=fields)
        self._recently_lost = recently_lost


def _longest_wait(figures: LagFigures, signals: Signals) -> tuple[float | None, bool]:
    """Return the age of the oldest waiting record, and whether it may be more."""
    longest = optional(np.fmax.reduce(figures.lag_seconds))
    undated = bool((signals.waits & np.isnan(figures.lag_seconds)).any())
    if longest is None or (undated and not longest):
        return None, False
    return longest, undated or bool(figures.lag_seconds_at_least.any())
