"""Follows one topic from poll to poll."""

from collections.abc import Callable, Iterator

from exporter.monitor.group import GroupTracker, TopicPoll
from exporter.monitor.history import TopicHistory
from exporter.monitor.lookups import LookupKey, Lookups
from exporter.monitor.poller import Poll, PolledTopic
from geowatch.analysis.lag.progress import Timing
from geowatch.analysis.lag.skew import measure_skew
from geowatch.analysis.lag.summary import Remedy, name_partitions
from geowatch.analysis.lag.timeline import Timeline
from geowatch.api.state import GroupState, PartitionState, TopicState
from geowatch.brokers import BrokerError, Topic
from geowatch.text import printable


class TopicTracker:
    """Holds for one life of a topic at one partition count; `continues` tells when that has ended."""

    def __init__(self, topic: Topic, epoch: int) -> None:
        self.epoch = epoch
        self.chronicle = TopicHistory(topic.name, topic.partitions)
        self._topic = topic
        self._timeline = Timeline.empty(len(topic.partitions))
        self._groups: dict[str, GroupTracker] = {}
        self._deleted: set[str] = set()
        self._scene: TopicPoll

    def continues(self, survey: PolledTopic) -> bool:
        was, now = self._topic, survey.topic
        remade = None not in (was.identity, now.identity) and was.identity != now.identity
        return (
            not remade and was.partitions == now.partitions and not self._timeline.contradicts(_ends(survey))
        )

    def observe(self, poll: Poll, timing: Timing) -> Iterator[tuple[LookupKey, int]]:
        """Yields the spots that are worth a look before `conclude`."""
        survey = poll.topics[self._topic.name]
        self._timeline = self._timeline.extended(poll.taken_at, _ends(survey))
        flow = self._timeline.flow()
        skew = measure_skew(*flow)
        self._scene = TopicPoll(
            survey, poll.taken_at, poll.wall_time, timing, self._timeline, flow.rates, skew
        )
        self._follow_groups(survey)
        for group in self._groups.values():
            yield from group.observe(self._scene)

    def conclude(self, lookups: Lookups, remedy: Callable[[int], Remedy]) -> TopicState:
        scene = self._scene
        survey, skew = scene.survey, scene.skew
        groups = [group.conclude(scene, lookups.sightings, remedy) for group in self._groups.values()]
        rates = [rate for rate in scene.rates if rate is not None]
        state = TopicState(
            topic=survey.topic.name,
            rate=sum(rates) if rates else None,
            skew_cv=skew and skew.cv,
            peak_ratio=skew and skew.peak_ratio,
            skewed=skew and skew.exceeds(),
            compacted=survey.limits.compacted if survey.limits else None,
            notes=[*survey.notes, *self._topic_notes(survey), *self._group_notes(survey, groups, lookups)],
            partitions=[
                PartitionState(
                    partition=number,
                    label=survey.topic.labels.get(number),
                    start_offset=log and log.start,
                    end_offset=log and log.end,
                    rate=rate,
                )
                for number, log, rate in zip(survey.topic.partitions, survey.logs, scene.rates, strict=True)
            ],
            groups=groups,
        )
        self.chronicle.note(scene.now, scene.wall_time, state)
        return state

    def _follow_groups(self, survey: PolledTopic) -> None:
        """A named group is shown before its first commit, but not after its offsets were deleted."""
        self._deleted &= survey.groups.keys()
        for name, group in survey.groups.items():
            if isinstance(group.commits, BrokerError):
                continue
            if group.commits or (group.membership and group.membership.members):
                self._deleted.discard(name)
            elif name in self._groups and self._groups[name].has_committed:
                self._deleted.add(name)
        shown = sorted(survey.groups.keys() - self._deleted)
        self._groups = {name: self._groups.get(name) or GroupTracker(name) for name in shown}

    def _topic_notes(self, survey: PolledTopic) -> Iterator[str]:
        numbers = survey.topic.partitions
        if silent := [number for number, log in zip(numbers, survey.logs, strict=True) if log is None]:
            yield f"No answer from {name_partitions(silent)}: a leader may be down. Totals cover the rest."
        if survey.limits is None:
            yield "The topic's settings cannot be read, so retention and compaction are unknown."
        elif survey.limits.compacted:
            yield "The topic is compacted: lag counts offsets, of which fewer may still hold a record."

    def _group_notes(self, survey: PolledTopic, groups: list[GroupState], lookups: Lookups) -> Iterator[str]:
        for name in sorted(self._deleted):
            yield f"Group {printable(name, 250)} no longer has offsets here: it was deleted, or they expired."
        for name, group in survey.groups.items():
            if isinstance(group.commits, BrokerError):
                yield f"The commits of group {printable(name, 250)} cannot be read. {group.commits}"
        if any(group.members is None for group in groups):
            yield "The broker does not tell every group's members, so owners and `stopped` may be missing."
        figures = (one for group in groups for one in group.partitions)
        if any(one.lag_seconds_at_least or (one.lag and one.lag_seconds is None) for one in figures):
            refusal = lookups.refusals.get(survey.topic.name)
            why = refusal.why if refusal else "The record has no usable timestamp, or was not fetched."
            yield f"Some lags in seconds are lower bounds or unknown. {why}"


def _ends(survey: PolledTopic) -> list[int | None]:
    return [None if log is None else log.end for log in survey.logs]
