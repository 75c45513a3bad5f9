"""Chooses a group's verdict and cause on a topic, from the evidence of one poll."""

from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import numpy as np

from geowatch.analysis.lag.arrays import Flags, Floats, Indexes
from geowatch.analysis.lag.members import Members
from geowatch.analysis.lag.offsets import TRANSACTION_TIMEOUT, Thresholds
from geowatch.analysis.lag.skew import Skew
from geowatch.analysis.lag.table import LagFigures, Signals
from geowatch.api.state import Verdict

BUSY = 1.2
"""A partition is busy above this many times the mean rate."""
BUSY_OVER_MEDIAN = 1.5
"""It must also be above this many times the median. A few idle partitions do not make all others busy."""
MINOR_LAG = 0.25
"""A partition with less than this part of the worst lag does not help to choose the cause. A burst puts every
partition behind for a moment, and must not hide the one that has been behind for long."""
LONG_TRANSACTION = 2.5
"""An open transaction is worth a warning after this many times the usual length."""
STILL_SKEWED = 0.8
"""A group that is `skewed` stays so until skew falls below this part of its thresholds."""


class Load(NamedTuple):
    """The traffic of each partition, in records or in bytes per second."""

    rates: Floats
    skew: Skew | None

    @property
    def busy(self) -> Flags:
        rates: Floats = np.fmax(self.rates, 0)
        return rates > max(BUSY * float(rates.mean()), BUSY_OVER_MEDIAN * median(rates.tolist()))


class TopicFacts(NamedTuple):
    """What all groups on a topic have in common at one poll."""

    numbers: tuple[int, ...]
    """The partition number of each column."""
    records: Load
    bytes: Load
    sustained_share: float
    end: Floats
    total_end: float
    transaction_offset: Floats
    transaction_open_for: Floats
    transaction_seconds: float
    """How long transactions usually stay open."""


class GroupFacts(NamedTuple):
    """Everything that is known of one group on one topic."""

    topic: TopicFacts
    figures: LagFigures
    signals: Signals
    members: Members
    thresholds: Thresholds
    watched_for: float
    quiet_for: float | None
    """The time since any commit moved. None if none has been seen to move."""
    commit_interval: float | None
    recently_lost: int
    share_group: bool = False
    paused: bool = False
    """True for the validator's group while the validator is paused."""

    def owner(self, column: int) -> str | None:
        return self.members.owners.get(self.topic.numbers[column])

    def owners(self, columns: Indexes) -> set[str | None]:
        return {self.owner(column) for column in columns.tolist()}

    def owned_by(self, owners: set[str | None]) -> Flags:
        """Return the partitions of these members. A partition without a known owner is never one of them."""
        names, by_number = owners - {None}, self.members.owners
        return np.array([by_number.get(number) in names for number in self.topic.numbers])

    def worst_first(self, chosen: Flags) -> Indexes:
        columns = chosen.nonzero()[0]
        seconds = np.fmax(self.figures.lag_seconds[columns], 0)
        return columns[np.lexsort((-self.figures.lag[columns], -seconds))]

    def quiet_since(self, chosen: Flags) -> bool:
        """Whether no commit at all has moved since records began to wait on these partitions."""
        return self.quiet_for is None or bool(self.quiet_for >= self.signals.still_for[chosen].min())

    @property
    def never_committed(self) -> bool:
        return self.quiet_for is None and bool(np.isnan(self.figures.committed).all())


class Diagnosis(NamedTuple):
    verdict: Verdict
    cause: str | None = None
    partitions: Indexes = np.empty(0, np.intp)
    """The columns that the verdict is about, worst first."""


def judge(group: GroupFacts, previous: Verdict = "unknown") -> Diagnosis:
    """Apply the first check that finds something. Facts that explain a symptom come before the symptom."""
    for check in _CHECKS:
        if finding := check(group, previous):
            return finding
    return Diagnosis("healthy")


def _absent(group: GroupFacts, _: Verdict) -> Diagnosis | None:
    if np.isnan(group.figures.lag).all():
        return Diagnosis("unknown", "unreadable")
    return Diagnosis("unknown", "left_topic") if group.members.left else None


def _cannot_progress(group: GroupFacts, _: Verdict) -> Diagnosis | None:
    signals = group.signals
    if group.paused and signals.waits.any():
        return Diagnosis("stalled", "breaker", group.worst_first(signals.waits))
    if signals.skipping.any():
        return Diagnosis("stalled", "commit_past_end", group.worst_first(signals.skipping))
    if signals.looping.any():
        return Diagnosis("stalled", "rewinding", group.worst_first(signals.looping))
    return None


def _not_committing(group: GroupFacts, _: Verdict) -> Diagnosis | None:
    signals, members, stall_after = group.signals, group.members, group.thresholds.stall_after
    if signals.still_for.max() < stall_after:
        return None
    if members.abandoned:
        return Diagnosis("stopped", "topic_abandoned", group.worst_first(signals.waits))
    stuck = signals.still_for >= signals.stall_limit
    all_stuck = stuck.any() and group.quiet_since(stuck)
    if (members.empty_for or 0) >= stall_after or (members.size == 0 and all_stuck):
        return Diagnosis("stopped", "no_members", group.worst_first(signals.waits))
    if not stuck.any():
        return None
    columns = group.worst_first(stuck)
    if group.never_committed:
        return Diagnosis("stalled", "never_committed", columns)
    if np.isnan(group.figures.committed[stuck]).all() and group.owners(columns) == {None}:
        return Diagnosis("stalled", "unread_partitions", columns)
    whole_group = all_stuck and signals.waits.sum() > 1
    return Diagnosis("stalled", "no_commits" if whole_group else "stuck_partition", columns)


def _hung_transaction(group: GroupFacts, _: Verdict) -> Diagnosis | None:
    thresholds = group.thresholds
    timeout = thresholds.transaction_timeout or TRANSACTION_TIMEOUT * thresholds.stall_after
    return _blocked(group, "stalled", timeout)


def _long_transaction(group: GroupFacts, _: Verdict) -> Diagnosis | None:
    return _blocked(
        group, "behind", max(LONG_TRANSACTION * group.topic.transaction_seconds, group.thresholds.stall_after)
    )


def _blocked(group: GroupFacts, verdict: Verdict, seconds: float) -> Diagnosis | None:
    blocked = group.signals.blocked & (group.topic.transaction_open_for >= seconds)
    return Diagnosis(verdict, "open_transaction", group.worst_first(blocked)) if blocked.any() else None


def _restarting(group: GroupFacts, previous: Verdict) -> Diagnosis | None:
    if previous != "healthy" or group.members.size != 0:
        return None
    # A group that reads without joining is always empty, so only its commits can show that it is away.
    waiting = group.signals.overdue if group.members.empty_for is None else group.signals.waits
    return Diagnosis("healthy", "restarting", group.worst_first(waiting)) if waiting.any() else None


def _too_early(group: GroupFacts, previous: Verdict) -> Diagnosis | None:
    """A first verdict waits for a commit, and for a short time also for the trend of large backlogs."""
    signals = group.signals
    if not signals.waits.any() or (previous != "unknown" and not group.never_committed):
        return None
    if large := signals.large.sum():
        judged = (signals.large & ~np.isnan(group.figures.direction)).sum()
        early = 2 * judged <= large and group.watched_for < group.thresholds.stall_after
    else:
        early = group.quiet_for is None
    return Diagnosis("unknown", "learning", group.worst_first(signals.waits)) if early else None


def _large_lag(group: GroupFacts, previous: Verdict) -> Diagnosis | None:
    figures, signals = group.figures, group.signals
    if not signals.large.any():
        return None
    # Without commits, nothing shows how fast the consumer is.
    overdue, moving = signals.large & signals.overdue, signals.large & ~signals.overdue
    if (falling := figures.falling_behind & moving).any():
        return _overload(group, falling, previous)
    if overdue.any():
        return Diagnosis("behind", "commit_overdue", group.worst_first(overdue))
    shrinking, steady = moving & (figures.direction < 0), moving & (figures.direction == 0)
    if figures.lag[shrinking].sum() > figures.lag[steady].sum():
        return Diagnosis("draining", "backlog", group.worst_first(shrinking))
    return Diagnosis("behind", "backlog", group.worst_first(steady if steady.any() else moving))


def _overload(group: GroupFacts, falling: Flags, previous: Verdict) -> Diagnosis:
    """Find out why some partitions fall behind: skew, one slow member, or too little capacity in all."""
    seconds = group.figures.lag_seconds
    falling = falling & ~(seconds < MINOR_LAG * np.fmax.reduce(seconds[falling]))
    columns, topic = group.worst_first(falling), group.topic
    if group.share_group:
        return Diagnosis("under_scaled", "too_few_consumers", columns)
    for load, cause in ((topic.records, "hot_partition"), (topic.bytes, "bytes")):
        if load.skew is not None and load.skew.exceeds(STILL_SKEWED if previous == "skewed" else 1):
            hot = _overloaded_by_skew(group, falling, load.busy)
            if len(hot):
                shared = load is topic.records and len(sharing_a_consumer(group, hot[0]))
                return Diagnosis("skewed", "shared_consumer" if shared else cause, hot)
    owners = group.owners(columns)
    one_member = len(owners) == 1 and None not in owners and len(set(group.members.owners.values())) > 1
    active = ((topic.records.rates > 0) | group.signals.waits) & ~group.figures.not_assigned
    if one_member or 2 * len(columns) <= active.sum():
        return Diagnosis("slow_consumer", "slow_member", columns)
    at_limit = (group.members.size or 1) >= (~group.figures.not_assigned).sum()
    return Diagnosis("under_scaled", "partition_limit" if at_limit else "too_few_consumers", columns)


def _overloaded_by_skew(group: GroupFacts, falling: Flags, busy: Flags) -> Indexes:
    """Return the busy partitions that fall behind, if they and not the others are the problem."""
    hot, cool = (falling & busy).nonzero()[0], falling & ~busy
    most = 2 * falling.sum() > len(falling)
    if not most:
        # A busy partition also delays the other partitions of its consumer.
        cool &= ~group.owned_by(group.owners(hot))
    if len(hot) > cool.sum() or (len(hot) == cool.sum() and not most):
        return hot[np.argsort(-group.figures.lag[hot], kind="stable")]
    return hot[:0]


def sharing_a_consumer(group: GroupFacts, worst: int) -> Indexes:
    """Return the busy partitions of the worst one's consumer, if it could keep up with the worst alone."""
    records, owned = group.topic.records, group.owned_by({group.owner(worst)})
    sharing = (owned & records.busy).nonzero()[0]
    enough = np.nansum(group.figures.consume_rate[owned]) > records.rates[worst]
    return sharing if len(sharing) > 1 and enough else sharing[:0]


def _held(group: GroupFacts, _: Verdict) -> Diagnosis | None:
    held = group.figures.held & (group.figures.lag > 0)
    return Diagnosis("behind", "handover", group.worst_first(held)) if held.any() else None


def _unclear(group: GroupFacts, _: Verdict) -> Diagnosis | None:
    """All that can be judged is well, but something cannot be judged."""
    figures = group.figures
    if group.signals.past_end.any():
        return Diagnosis("unknown", "commit_past_end", group.signals.past_end.nonzero()[0])
    if (unreadable := np.isnan(figures.lag) & ~figures.not_assigned).any():
        return Diagnosis("unknown", "unreadable", unreadable.nonzero()[0])
    if figures.no_commit.any() and group.never_committed:
        return Diagnosis("unknown", "never_committed", group.worst_first(figures.no_commit))
    return None


_CHECKS: tuple[Callable[[GroupFacts, Verdict], Diagnosis | None], ...] = (
    _absent,
    _cannot_progress,
    _not_committing,
    _hung_transaction,
    _restarting,
    _long_transaction,
    _too_early,
    _large_lag,
    _held,
    _unclear,
)
