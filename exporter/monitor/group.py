"""Follows one group on one topic from poll to poll."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from exporter.monitor.lookups import UNSEEN, LookupKey, LookupResult
from exporter.monitor.poller import PolledGroup, PolledTopic
from geowatch.analysis.lag.partition import (
    MAYBE_A_MARKER,
    NOTHING_WAITS,
    Age,
    PartitionStatus,
    age_of,
    polls_tell,
    stand,
    unread,
)
from geowatch.analysis.lag.progress import OffsetReading, Progress, Timing, advance
from geowatch.analysis.lag.skew import Skew
from geowatch.analysis.lag.summary import Remedy, summarise
from geowatch.analysis.lag.timeline import Bracket, Timeline
from geowatch.analysis.lag.verdict import Evidence, Settled, judge, settle
from geowatch.api.state import GroupState
from geowatch.brokers import BrokerError, Membership, Partition


@dataclass(frozen=True)
class TopicPoll:
    """A topic at one poll, as all its groups share it."""

    survey: PolledTopic
    now: float
    wall_time: float
    timing: Timing
    timeline: Timeline
    rates: list[float | None]
    skew: Skew | None


class GroupPartition(NamedTuple):
    """Where a group stands in one partition."""

    reading: OffsetReading
    spot: LookupKey


class GroupTracker:
    def __init__(self, name: str) -> None:
        self.name = name
        self.has_committed = False
        self._progress: dict[int, Progress] = {}
        self._settled = Settled()
        self._left = False
        self._places: dict[int, GroupPartition] = {}
        self._brackets: dict[int, Bracket] = {}
        """Both by column, from `observe` to `conclude`."""

    def observe(self, scene: TopicPoll) -> Iterator[tuple[LookupKey, int]]:
        """Yields each spot whose first record is worth a look, with the lag there."""
        self._places = dict(_places(scene.survey, scene.survey.groups[self.name]))
        lagging = {column: place for column, place in self._places.items() if place.reading.lag}
        brackets = scene.timeline.ages(list(lagging), [one.reading.next_offset for one in lagging.values()])
        self._brackets = dict(zip(lagging, brackets, strict=True))
        for (reading, spot), bracket in zip(lagging.values(), brackets, strict=True):
            if not polls_tell(bracket, scene.timing) or self._lingers(spot, reading, bracket, scene.timing):
                yield spot, reading.lag

    def conclude(
        self, scene: TopicPoll, sightings: Mapping[LookupKey, LookupResult], remedy: Callable[[int], Remedy]
    ) -> GroupState:
        membership = scene.survey.groups[self.name].membership
        standings = list(self._standings(scene, self._ages(scene, sightings)))
        self._places, self._brackets = {}, {}
        moves = [one.moved_at for one in self._progress.values() if one.moved_at is not None]
        quiet_for = scene.now - max(moves) if moves else None
        members = membership.members if membership else None
        self._left = self._has_left(membership, standings, quiet_for)
        evidence = Evidence(standings, scene.timing, scene.skew, members, quiet_for, self._left)
        judgement = judge(evidence, self._settled.verdict)
        self._settled = settle(self._settled, judgement.verdict, summarise(judgement, evidence, remedy))
        figures = [one.figures for one in standings]
        lags = [one.lag for one in figures if one.lag is not None]
        return GroupState(
            group=self.name,
            verdict=self._settled.verdict,
            summary=self._settled.told,
            lag=sum(lags) if lags else None,
            lag_seconds=_longest_wait(standings),
            members=members,
            left=self._left,
            partitions=figures,
        )

    def _lingers(self, spot: LookupKey, reading: OffsetReading, bracket: Bracket, timing: Timing) -> bool:
        """A young lag is the consumer's next batch. One that lingers may be a marker and no record."""
        past = self._progress.get(spot.partition.number)
        if past is None or past.reading.committed != reading.committed:
            return False
        return past.reading.end == reading.end or bracket.least > timing.large

    def _ages(self, scene: TopicPoll, sightings: Mapping[LookupKey, LookupResult]) -> dict[int, Age]:
        """For the columns in which a record waits, or may."""
        ages = {}
        for column, bracket in self._brackets.items():
            reading, spot = self._places[column]
            seen = sightings.get(spot, UNSEEN)
            if seen.empty_until >= reading.end:
                continue
            if seen.empty_until > reading.next_offset:
                (bracket,) = scene.timeline.ages([column], [seen.empty_until])
            if seen is UNSEEN and reading.lag == 1 and reading.committed and bracket.least > 0:
                ages[column] = MAYBE_A_MARKER
            else:
                stamped_age = scene.wall_time - seen.timestamp_ms / 1000 if seen.timestamp_ms else None
                ages[column] = age_of(bracket, stamped_age, scene.timing)
        return ages

    def _standings(self, scene: TopicPoll, ages: Mapping[int, Age]) -> Iterator[PartitionStatus]:
        survey, timing = scene.survey, scene.timing
        group = survey.groups[self.name]
        owners = group.membership.owners if group.membership else {}
        commits = {} if isinstance(group.commits, BrokerError) else group.commits
        self.has_committed |= bool(commits)
        limits = survey.limits
        retention = limits.retention_seconds if limits and limits.deletes is not False else None
        for column, number in enumerate(survey.topic.partitions):
            rate, place = scene.rates[column], self._places.get(column)
            if place is None:
                commit = commits.get(number)
                owner = owners.get(Partition(survey.topic.name, number))
                yield unread(number, commit.offset if commit else None, rate, owner)
                continue
            age = ages.get(column, NOTHING_WAITS)
            progress = advance(self._progress.get(number), place.reading, age.waits, scene.now, timing)
            self._progress[number] = progress
            owner = owners.get(place.spot.partition)
            yield stand(number, progress, age, timing, rate=rate, retention=retention, owner=owner)

    def _has_left(
        self, membership: Membership | None, standings: list[PartitionStatus], quiet_for: float | None
    ) -> bool:
        """It stays so while the group rebalances or restarts, until it owns or commits here again."""
        if quiet_for == 0 or not self.has_committed or any(one.figures.owner for one in standings):
            return False
        elsewhere = membership is not None and membership.complete and bool(membership.owners)
        return self._left or (elsewhere and (quiet_for is None or any(one.overdue for one in standings)))


def _places(topic: PolledTopic, group: PolledGroup) -> Iterator[tuple[int, GroupPartition]]:
    if isinstance(group.commits, BrokerError):
        return
    for column, (number, log) in enumerate(zip(topic.topic.partitions, topic.logs, strict=True)):
        commit = group.commits.get(number)
        if log is None or (commit is not None and commit.offset is None):
            continue
        position = log.start_position if commit is None else max(commit.position, log.start_position)
        reading = OffsetReading.of(log.start, log.end, None if commit is None else commit.offset)
        yield column, GroupPartition(reading, LookupKey(Partition(topic.topic.name, number), position))


def _longest_wait(standings: list[PartitionStatus]) -> float | None:
    ages = [one.figures.lag_seconds for one in standings if one.figures.lag_seconds is not None]
    hidden = any(one.waits and one.figures.lag_seconds is None for one in standings)
    return None if not ages or (hidden and not any(ages)) else max(ages)
