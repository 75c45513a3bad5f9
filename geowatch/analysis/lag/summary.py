"""Puts a verdict into words: the cause, and the next step."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from geowatch.analysis.lag.partition import PartitionStatus
from geowatch.analysis.lag.verdict import Evidence, Judgement, sole_owner
from geowatch.api.state import Verdict
from geowatch.text import counted, duration, printable

NAMED_PARTITIONS = 4


class Remedy(NamedTuple):
    """What is known of a hot partition beyond its offsets."""

    source: str | None = None
    """A sentence on where its traffic comes from."""
    step: str = "apply the plan"


def summarise(judgement: Judgement, evidence: Evidence, remedy: Callable[[int], Remedy]) -> str:
    verdict, culprits = judgement
    if verdict == "skewed":
        sentences = _skewed(culprits, evidence, remedy(culprits[0].figures.partition))
    else:
        sentences = _WORDS[verdict](culprits, evidence)
    if expired := sum(one.figures.lost or 0 for one in culprits):
        sentences.append(f"Retention has deleted {counted(expired, 'record')} unread.")
    return " ".join(sentences)


def name_partitions(numbers: Sequence[int]) -> str:
    """`partition 4`, `partitions 1, 4 and 7`, `partitions 1, 2, 3, 4 and 9 more`."""
    names = [str(number) for number in sorted(numbers[:NAMED_PARTITIONS])]
    if len(numbers) == 1:
        return f"partition {names[0]}"
    last = f"{len(numbers) - len(names):,} more" if len(numbers) > len(names) else names.pop()
    return f"partitions {', '.join(names)} and {last}"


def _named(partitions: Sequence[PartitionStatus]) -> str:
    return name_partitions([one.figures.partition for one in partitions])


def _how_far(one: PartitionStatus) -> str:
    figures = one.figures
    if not figures.lag_seconds:
        return counted(figures.lag or 0, "record")
    return f"{'at least ' if figures.lag_seconds_at_least else ''}{duration(figures.lag_seconds)}"


def _is_behind(one: PartitionStatus) -> str:
    return f"Partition {one.figures.partition} is {_how_far(one)} behind"


def _waiting(partitions: Sequence[PartitionStatus]) -> str:
    records = sum(one.figures.lag or 0 for one in partitions)
    return f"{counted(records, 'record')} wait{'s' if records == 1 else ''}"


def _member(name: str) -> str:
    return printable(name, 120)


def _unknown(culprits: Sequence[PartitionStatus], evidence: Evidence) -> list[str]:
    if evidence.left:
        return ["The group has left this topic: its members read others. Delete its offsets here, if meant."]
    unread = [one for one in evidence.partitions if one.figures.lag is None]
    if len(unread) == len(evidence.partitions):
        return ["The group's lag cannot be read: the topic's notes say why."]
    if not culprits:
        return [f"The lag of {_named(unread)} cannot be read; the rest keep up. Check the brokers."]
    if evidence.quiet_for is None:
        return [f"{_waiting(culprits)}, and no commit has been seen yet. A verdict needs more polls."]
    return [f"{_waiting(culprits)}. A verdict needs a few more polls."]


def _stopped(culprits: Sequence[PartitionStatus], _: Evidence) -> list[str]:
    return [
        f"The group has no members and {_waiting(culprits)}.",
        f"{_is_behind(culprits[0])}.",
        "Start its consumers.",
    ]


def _stalled(culprits: Sequence[PartitionStatus], evidence: Evidence) -> list[str]:
    worst, owner = culprits[0], sole_owner(culprits)
    seconds = min(one.still_for for one in culprits)
    never = all(one.figures.committed is None for one in culprits)
    since = "ever" if never else f"for {duration(seconds)}"
    cause = f"No commit on {_named(culprits)} {since}, and {_waiting(culprits)}."
    check = f"Check consumer {_member(owner)}" if owner else "Check the consumers"
    if never:
        return [cause, f"{check}, and that the group's name is right."]
    if len(culprits) == 1:
        return [cause, f"{check}: it may be stuck on the record at offset {worst.figures.committed}."]
    return [cause, f"{check} for a hang or a crash loop."]


def _skewed(culprits: Sequence[PartitionStatus], evidence: Evidence, remedy: Remedy) -> list[str]:
    worst = culprits[0]
    also = f", as {'is' if len(culprits) == 2 else 'are'} {_named(culprits[1:])}" if culprits[1:] else ""
    mean = sum(one.rate or 0 for one in evidence.partitions) / len(evidence.partitions)
    sentences = [
        f"{_is_behind(worst)} and growing{also}.",
        remedy.source or f"It takes {(worst.rate or 0) / mean:.1f} times the mean partition's traffic.",
    ]
    if sharing := _sharing_a_consumer(worst, evidence):
        return [
            *sentences,
            f"Busy {_named(sharing)} share consumer {_member(worst.figures.owner or '')}:",
            f"give each its own. Failing that, {remedy.step}.",
        ]
    return [*sentences, f"More consumers will not help: {remedy.step}."]


def _sharing_a_consumer(worst: PartitionStatus, evidence: Evidence) -> list[PartitionStatus]:
    """The busy partitions of a consumer that has shown it could keep up with the worst alone."""
    owner = worst.figures.owner
    sharing = [one for one in evidence.busy() if one.figures.owner == owner]
    capacity = sum(one.figures.consume_rate or 0 for one in evidence.partitions if one.figures.owner == owner)
    return sharing if owner is not None and len(sharing) > 1 and capacity > (worst.rate or 0) else []


def _slow_consumer(culprits: Sequence[PartitionStatus], _: Evidence) -> list[str]:
    worst, owner = culprits[0], sole_owner(culprits) or culprits[0].figures.owner
    theirs = [one for one in culprits if one.figures.owner == owner]
    who = f"Consumer {_member(owner)}" if owner else "The consumer"
    return [
        f"{_is_behind(worst)} and growing, though skew is not the cause.",
        f"{who} is too slow on {_named(theirs)}: check its host and what it waits for.",
    ]


def _under_scaled(culprits: Sequence[PartitionStatus], evidence: Evidence) -> list[str]:
    count, members = len(evidence.partitions), evidence.members
    arriving = sum(one.rate or 0 for one in culprits)
    consumed = sum(one.figures.consume_rate or 0 for one in culprits)
    if count == 1 or (members or 0) >= count:
        step = "Each partition has a consumer to itself: make them faster, or add partitions."
    else:
        step = f"Add consumers ({f'{members} now, ' if members else ''}up to {count} can work)."
    return [
        f"{len(culprits):,} of {counted(count, 'partition')} {'is' if len(culprits) == 1 else 'are'} falling",
        f"behind, the worst by {_how_far(culprits[0])}:",
        f"{arriving:,.0f} records a second arrive and {consumed:,.0f} are committed.",
        step,
    ]


def _draining(culprits: Sequence[PartitionStatus], _: Evidence) -> list[str]:
    seconds = max(one.figures.catch_up_seconds or 0 for one in culprits)
    return [
        f"{_is_behind(culprits[0])} and catching up.",
        f"At this pace the backlog is gone in {duration(max(seconds, 1))}: nothing to do.",
    ]


def _behind(culprits: Sequence[PartitionStatus], _: Evidence) -> list[str]:
    worst = culprits[0]
    if worst.overdue:
        return [f"{_is_behind(worst)}, with no commit for {duration(worst.still_for)}. Check its consumer."]
    if worst.figures.trend is None:
        return [f"{_is_behind(worst)}. A few more polls will show which way it is going."]
    return [
        f"{_is_behind(worst)} and steady.",
        "The backlog will stay until its consumer has spare capacity.",
    ]


def _healthy(_: Sequence[PartitionStatus], evidence: Evidence) -> list[str]:
    if all(one.rate == 0 and not one.waits for one in evidence.partitions):
        return ["Caught up, and the topic is idle."]
    if evidence.skew is not None and evidence.skew.exceeds():
        return ["Keeping up, although the topic is skewed."]
    return ["Keeping up."]


_WORDS: dict[Verdict, Callable[[Sequence[PartitionStatus], Evidence], list[str]]] = {
    "unknown": _unknown,
    "stopped": _stopped,
    "stalled": _stalled,
    "slow_consumer": _slow_consumer,
    "under_scaled": _under_scaled,
    "draining": _draining,
    "behind": _behind,
    "healthy": _healthy,
}
