"""Puts a finding into words: what is wrong, the next step, and the evidence."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from geowatch.analysis.lag.arrays import Indexes, optional, total
from geowatch.analysis.lag.verdict import Diagnosis, GroupFacts, sharing_a_consumer
from geowatch.api.state import Evidence
from geowatch.brokers.types import OpenTransaction
from geowatch.text import compact, counted, duration, printable

NAMED_PARTITIONS = 4
LISTED_PARTITIONS = 10


class TrafficSource(NamedTuple):
    """Where the traffic of an overloaded partition comes from, and what to do about it."""

    step: str = "apply the plan"
    sentence: str | None = None
    cause: str | None = None
    """`hot_cell` or `hot_key`, if one of them is a large part of the traffic."""
    cell: str | None = None
    place: str | None = None
    key: str | None = None
    share: float | None = None


class Details(NamedTuple):
    """What is known of a finding beyond the offsets."""

    source: TrafficSource = TrafficSource()
    transaction: OpenTransaction | None = None
    validator: str | None = None
    """The validator's own account of its pause or handover."""
    rule: str | None = None
    useful_members: int | None = None


class _Case(NamedTuple):
    group: GroupFacts
    finding: Diagnosis
    details: Details

    @property
    def worst(self) -> int:
        return int(self.finding.partitions[0])

    def named(self, columns: Indexes | None = None) -> str:
        columns = self.finding.partitions if columns is None else columns
        return name_partitions([self.group.topic.numbers[column] for column in columns.tolist()])

    @property
    def how_far(self) -> str:
        figures, worst = self.group.figures, self.worst
        if not figures.lag_seconds[worst] > 0:
            return counted(int(figures.lag[worst]), "record")
        bound = "at least " if figures.lag_seconds_at_least[worst] else ""
        return bound + duration(figures.lag_seconds[worst])

    @property
    def is_behind(self) -> str:
        return f"Partition {self.group.topic.numbers[self.worst]} is {self.how_far} behind"

    @property
    def waiting(self) -> str:
        records = int(np.nansum(self.group.figures.lag[self.finding.partitions]))
        return f"{counted(records, 'record')} wait{'s' if records == 1 else ''}"

    @property
    def check(self) -> str:
        owner, *others = self.group.owners(self.finding.partitions)
        return f"Check consumer {_member(owner)}" if owner and not others else "Check the consumers"

    @property
    def no_commit(self) -> str:
        seconds = self.group.signals.still_for[self.finding.partitions].min()
        return f"No commit on {self.named()} for {duration(seconds)}, and {self.waiting}."


def summarise(group: GroupFacts, finding: Diagnosis, details: Details) -> str:
    sentences = _WORDS[finding.cause](_Case(group, finding, details))
    if group.recently_lost and not group.members.left:
        loss = f"Retention has deleted {counted(group.recently_lost, 'record')} unread."
        if finding.verdict == "healthy":
            return f"{loss} The group keeps up now. Raise the topic's retention, or keep the lag lower."
        sentences.append(loss)
    return " ".join(sentences)


def name_partitions(numbers: Sequence[int]) -> str:
    """`partition 4`, `partitions 1, 4 and 7`, `partitions 1, 2, 3, 4 and 9 more`."""
    names = [str(number) for number in sorted(numbers[:NAMED_PARTITIONS])]
    if len(numbers) == 1:
        return f"partition {names[0]}"
    last = f"{len(numbers) - len(names):,} more" if len(numbers) > len(names) else names.pop()
    return f"partitions {', '.join(names)} and {last}"


def _member(name: str) -> str:
    return printable(name, 120)


def _healthy(case: _Case) -> list[str]:
    group = case.group
    records, skipped = group.topic.records, group.figures.no_commit
    if (records.rates == 0).all() and not group.signals.waits.any():
        sentences = ["Caught up, and the topic is idle."]
    elif records.skew is not None and records.skew.exceeds():
        sentences = ["Keeping up, although the topic is skewed."]
    else:
        sentences = ["Keeping up."]
    if skipped.any():
        named = case.named(skipped.nonzero()[0])
        sentences.append(f"It has no commit on {named}, and probably started after the old records there.")
    return sentences


def _restarting(case: _Case) -> list[str]:
    limit = duration(case.group.thresholds.stall_after)
    return [
        f"The group has no members at the moment, and {case.waiting}. After {limit} it counts as stopped."
    ]


def _learning(case: _Case) -> list[str]:
    if case.group.quiet_for is None:
        return [f"{case.waiting}, and no commit has been seen yet. A verdict needs more polls."]
    return [f"{case.waiting}. A verdict needs a few more polls."]


def _unreadable(case: _Case) -> list[str]:
    if not len(case.finding.partitions):
        return ["The group's lag cannot be read: the topic's notes say why."]
    return [f"The lag of {case.named()} cannot be read; the rest keep up. Check the brokers."]


def _left_topic(_: _Case) -> list[str]:
    return [
        "The group has left this topic: its members read only others.",
        "If that is intended, delete its offsets here. If not, start the consumers of this topic.",
    ]


def _no_members(case: _Case) -> list[str]:
    return [f"The group has no members and {case.waiting}.", f"{case.is_behind}.", "Start its consumers."]


def _topic_abandoned(case: _Case) -> list[str]:
    return [
        f"No member reads this topic any more, and {case.waiting}. The other members read other topics.",
        "Start the service that reads this one. If it was retired, delete the group's offsets here.",
    ]


def _no_commits(case: _Case) -> list[str]:
    return [case.no_commit, f"{case.check} for a hang or a crash loop."]


def _stuck_partition(case: _Case) -> list[str]:
    offset = case.group.figures.committed[case.worst]
    if len(case.finding.partitions) > 1 or np.isnan(offset):
        return _no_commits(case)
    return [case.no_commit, f"{case.check}: it may be stuck on the record at offset {offset:.0f}."]


def _never_committed(case: _Case) -> list[str]:
    if case.finding.verdict == "unknown":
        return [
            f"The group has never committed here, and {case.waiting}. No new record has arrived.",
            "It either started at the latest offset, or hung before its first commit.",
        ]
    cause = f"No commit on {case.named()} ever, and {case.waiting}."
    if case.group.members.size:
        return [cause, f"{case.check}: it may have hung before its first commit, or it may never commit."]
    return [cause, f"{case.check}, and that the group's name is right."]


def _unread_partitions(case: _Case) -> list[str]:
    return [
        f"The group has never committed on {case.named()}, and {case.waiting}.",
        "If it should read only some partitions, list them as `partitions` in `[[streams.per_group]]`.",
        "If not, check what its consumers assign.",
    ]


def _rewinding(case: _Case) -> list[str]:
    rewinds = counted(int(case.group.figures.rewinds[case.worst]), "time")
    return [
        f"The commit on {case.named()} keeps rewinding ({rewinds} so far) and gets no further.",
        f"{case.check} for a crash loop.",
    ]


def _commit_past_end(case: _Case) -> list[str]:
    number, skipping = case.group.topic.numbers[case.worst], case.finding.verdict == "stalled"
    return [
        f"The commit on {case.named()} is past the end of the log",
        f"(partition {number} ends at offset {case.group.topic.end[case.worst]:.0f}).",
        f"New records {'are being' if skipping else 'will be'} skipped. Reset the group's offsets.",
    ]


def _open_transaction(case: _Case) -> list[str]:
    topic, worst, transaction = case.group.topic, case.worst, case.details.transaction
    name, broker = "A transaction", "N"
    if transaction is not None:
        name, broker = f"A transaction of producer {transaction.producer_id}", str(transaction.broker_id)
        if transaction.transactional_id:
            name += f" ({printable(transaction.transactional_id, 120)})"
    return [
        f"{name} has been open for {duration(topic.transaction_open_for[worst])}",
        f"at offset {topic.transaction_offset[worst]:.0f} of partition {topic.numbers[worst]}.",
        f"The group cannot read past it, and {case.waiting}. The consumer is not at fault:",
        f"check the producer, and run `kafka-transactions find-hanging --broker-id {broker}`.",
    ]


def _from_validator(case: _Case) -> list[str]:
    return [case.details.validator or "", f"{case.waiting}."]


def _skewed(case: _Case) -> list[str]:
    group, columns, source = case.group, case.finding.partitions, case.details.source
    also = (
        f", as {'is' if len(columns) == 2 else 'are'} {case.named(columns[1:])}" if len(columns) > 1 else ""
    )
    sentences = [f"{case.is_behind} and growing{also}."]
    in_bytes = case.finding.cause == "bytes"
    if in_bytes or not source.sentence:
        rates = (group.topic.bytes if in_bytes else group.topic.records).rates
        ratio = rates[case.worst] / rates.mean()
        sentences.append(
            f"It takes {ratio:.1f} times the mean partition's {'bytes' if in_bytes else 'traffic'}."
        )
    if source.sentence:
        sentences.append(source.sentence)
    if case.finding.cause != "shared_consumer":
        return [*sentences, f"More consumers will not help: {source.step}."]
    sharing, owner = sharing_a_consumer(group, case.worst), group.owner(case.worst) or ""
    return [
        *sentences,
        f"Busy {case.named(sharing)} share consumer {_member(owner)}:",
        f"give each its own. Failing that, {source.step}.",
    ]


def _slow_member(case: _Case) -> list[str]:
    group, owner = case.group, case.group.owner(case.worst)
    theirs = [column for column in case.finding.partitions.tolist() if group.owner(column) == owner]
    who = f"Consumer {_member(owner)}" if owner else "The consumer"
    slow = f"{who} is too slow on {case.named(np.array(theirs))}: check its host and what it waits for."
    if np.isnan(group.topic.bytes.rates).any():
        unknown = "Record sizes are not sampled, so larger records could also be the cause."
        return [f"{case.is_behind} and growing, though skew in records is not the cause.", slow, unknown]
    return [f"{case.is_behind} and growing, though skew is not the cause.", slow]


def _under_scaled(case: _Case) -> list[str]:
    group, columns = case.group, case.finding.partitions
    count, members = int((~group.figures.not_assigned).sum()), group.members.size
    arriving, consumed = (
        np.nansum(group.topic.records.rates[columns]),
        np.nansum(group.figures.consume_rate[columns]),
    )
    now = f"{members} now" if members else None
    if arriving * group.topic.sustained_share <= consumed < arriving:
        step = "The burst seems to be over: wait a minute before you change anything."
    elif case.finding.cause == "partition_limit":
        step = "Each partition has a consumer to itself: make them faster, or add partitions."
    else:
        limit = "a share group has no limit" if group.share_group else f"up to {count} can work"
        step = f"Add consumers ({', '.join(filter(None, (now, limit)))})."
    return [
        f"{len(columns):,} of {counted(count, 'partition')} {'is' if len(columns) == 1 else 'are'} falling",
        f"behind, the worst by {case.how_far}:",
        f"{arriving:,.0f} records a second arrive and {consumed:,.0f} are committed.",
        step,
    ]


def _commit_overdue(case: _Case) -> list[str]:
    seconds = case.group.signals.still_for[case.worst]
    return [f"{case.is_behind}, with no commit for {duration(seconds)}. Check its consumer."]


def _backlog(case: _Case) -> list[str]:
    figures = case.group.figures
    if case.finding.verdict == "draining":
        seconds = max(figures.catch_up_seconds[case.finding.partitions].max(), 1)
        return [
            f"{case.is_behind} and catching up.",
            f"At this pace the backlog is gone in {duration(seconds)}: nothing to do.",
        ]
    if figures.direction[case.worst] == 0:
        return [
            f"{case.is_behind} and steady.",
            "The backlog will stay until its consumer has spare capacity.",
        ]
    return [f"{case.is_behind}. A few more commits will show which way it is going."]


_WORDS: dict[str | None, Callable[[_Case], list[str]]] = {
    None: _healthy,
    "restarting": _restarting,
    "learning": _learning,
    "unreadable": _unreadable,
    "left_topic": _left_topic,
    "no_members": _no_members,
    "topic_abandoned": _topic_abandoned,
    "no_commits": _no_commits,
    "stuck_partition": _stuck_partition,
    "never_committed": _never_committed,
    "unread_partitions": _unread_partitions,
    "rewinding": _rewinding,
    "commit_past_end": _commit_past_end,
    "open_transaction": _open_transaction,
    "breaker": _from_validator,
    "handover": _from_validator,
    "hot_partition": _skewed,
    "bytes": _skewed,
    "shared_consumer": _skewed,
    "slow_member": _slow_member,
    "too_few_consumers": _under_scaled,
    "partition_limit": _under_scaled,
    "commit_overdue": _commit_overdue,
    "backlog": _backlog,
}


def gather_evidence(group: GroupFacts, finding: Diagnosis, details: Details) -> Evidence:
    topic, columns, source = group.topic, finding.partitions, details.source
    chosen = columns if len(columns) else slice(None)
    offsets = topic.transaction_offset if finding.cause == "open_transaction" else group.figures.committed
    offset = optional(offsets[columns[0]]) if finding.verdict == "stalled" or details.transaction else None
    arrival_rate, consume_rate = total(topic.records.rates[chosen]), total(group.figures.consume_rate[chosen])
    stall_limit = float(group.signals.stall_limit[chosen].min())
    lines = [*_traffic_lines(_Case(group, finding, details), arrival_rate, consume_rate)]
    lines += _commit_lines(group, stall_limit)
    lines += _member_lines(group, details)
    return Evidence(
        lines=lines,
        partitions=[topic.numbers[column] for column in columns[:LISTED_PARTITIONS].tolist()],
        commit_interval=group.commit_interval,
        stall_limit=stall_limit,
        seconds_since_commit=group.quiet_for,
        arrival_rate=arrival_rate,
        consume_rate=consume_rate,
        cell=source.cell,
        place=source.place,
        key=source.key,
        share=source.share,
        offset=None if offset is None else int(offset),
        producer_id=details.transaction.producer_id if details.transaction else None,
        rule=details.rule,
    )


def _traffic_lines(case: _Case, arrival_rate: float | None, consume_rate: float | None) -> Iterator[str]:
    topic = case.group.topic
    if arrival_rate is not None and consume_rate is not None:
        where = case.named() if len(case.finding.partitions) else "all partitions"
        arriving, consumed = compact(arrival_rate), compact(consume_rate)
        yield f"On {where}, {arriving} records a second arrive and {consumed} are committed."
    if case.finding.verdict in ("skewed", "slow_consumer", "under_scaled"):
        for unit, skew in (("records", topic.records.skew), ("bytes", topic.bytes.skew)):
            if skew is not None:
                peak = f"{skew.peak_ratio:.1f} times the mean"
                yield f"In {unit}, the busiest partition gets {peak}, and the CV is {skew.cv:.2f}."
    if case.details.source.sentence:
        yield f"Partition {topic.numbers[case.worst]}: {case.details.source.sentence}"
    if blocked := int(case.group.signals.blocked.sum()):
        yield f"On {counted(blocked, 'partition')} the group waits for a producer's open transaction."


def _commit_lines(group: GroupFacts, stall_limit: float) -> Iterator[str]:
    if group.quiet_for is None:
        yield f"No commit has moved in the {duration(group.watched_for)} that the group has been watched."
    else:
        yield f"A commit last moved {duration(group.quiet_for)} ago."
    if group.commit_interval is None:
        rhythm = "The commit interval is not known yet"
    else:
        origin = "configured" if group.thresholds.commit_interval else "learned"
        rhythm = f"The {origin} commit interval is {duration(max(group.commit_interval, 1))} or less"
    yield f"{rhythm}, so {duration(stall_limit)} without a commit is a stall."


def _member_lines(group: GroupFacts, details: Details) -> Iterator[str]:
    members, useful = group.members.size, details.useful_members
    if members is None:
        yield "The broker does not report the group's members."
    elif useful is not None and useful > members:
        yield f"The group has {counted(members, 'member')}, and {useful:,} would help."
    else:
        yield f"The group has {counted(members, 'member')}."
