"""Sends one poll's requests to the broker. Only the topics and their offsets are required."""

import asyncio
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from exporter.monitor.calls import Calls
from exporter.monitor.watchlist import Watchlist
from geowatch.analysis.lag.arrays import Indexes
from geowatch.analysis.lag.offsets import Commits, Logs
from geowatch.brokers import (
    Broker,
    BrokerDown,
    BrokerError,
    Membership,
    Partition,
    Topic,
    TopicLimits,
    Watermarks,
)
from geowatch.brokers.arrays import UNKNOWN, CommitArrays
from geowatch.config.monitor import StreamSettings
from geowatch.text import printable

RESCAN_POLLS = 6
"""A group is asked about the topics that it was not reading once in this many polls."""
ABSENT_POLLS = 12
"""A group without a commit stays on a topic for this many polls after its last member, which may restart."""
LIMITS_POLLS = 12
MAX_GROUPS = 5000

GroupCommits = dict[str, dict[str, CommitArrays] | BrokerError]
"""By group, then by topic."""


@dataclass
class PolledGroup:
    """One group on one topic."""

    commits: CommitArrays | BrokerError | None
    """None if it has no commit here."""
    membership: Membership | None
    named: bool
    """Whether the config expects the group on this topic."""


@dataclass
class PolledTopic:
    topic: Topic
    streams: list[StreamSettings]
    limits: TopicLimits | None = None
    watermarks: list[Watermarks | None] = field(default_factory=list)
    logs: Logs = field(init=False)
    groups: dict[str, PolledGroup] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def set_logs(self, watermarks: Mapping[Partition, Watermarks], stable: Mapping[Partition, int]) -> None:
        partitions = [Partition(self.topic.name, number) for number in self.topic.partitions]
        self.watermarks = [watermarks.get(partition) for partition in partitions]
        self.logs = Logs(
            np.array([marks and marks.start for marks in self.watermarks], dtype=float),
            np.array([marks and marks.end for marks in self.watermarks], dtype=float),
            np.array([stable.get(partition) for partition in partitions], dtype=float),
        )

    def columns(self, commits: CommitArrays) -> tuple[Indexes, Indexes]:
        """Return the columns of a group's commits, and their indexes. Unknown partitions are left out."""
        columns = self._column_of.take(commits.partitions, mode="clip")
        indexes = (columns >= 0).nonzero()[0]
        return columns[indexes], indexes

    def commits(self, groups: Collection[str]) -> Commits:
        """Put these groups' commits in a table."""
        table = Commits.empty(len(groups), len(self.topic.partitions))
        for row, name in enumerate(groups):
            commits = self.groups[name].commits
            if isinstance(commits, BrokerError):
                table.readable[row] = False
            elif commits is not None:
                columns, indexes = self.columns(commits)
                table.offset[row, columns] = commits.offsets[indexes]
                if commits.positions is not commits.offsets:
                    table.past_end[row, columns] = commits.positions[indexes] > self._end_positions[columns]
                if commits.lags is not None:
                    table.lag[row, columns] = commits.lags[indexes]
                if commits.lost is not None:
                    table.lost[row, columns] = commits.lost[indexes]
        table.readable[table.offset == UNKNOWN] = False
        table.past_end[table.offset > self.logs.end] = True
        for values in (table.offset, table.lag):
            values[values == UNKNOWN] = np.nan
        return table

    def position(self, group: str, column: int, offset: int) -> int | None:
        """Return the position from which to fetch the record at a group's head, if there is a known one."""
        marks, commits = self.watermarks[column], self.groups[group].commits
        if marks is None or marks.end_position == marks.end:
            return offset
        if isinstance(commits, CommitArrays):
            for position in commits.positions[commits.partitions == self.topic.partitions[column]]:
                return max(int(position), marks.start_position)
        return marks.start_position if offset == marks.start else None

    def below_start(self, commits: CommitArrays) -> Indexes:
        """Return the indexes of the commits that lie below their log's start."""
        columns, indexes = self.columns(commits)
        offsets = commits.offsets[indexes]
        below: Indexes = indexes[(offsets < self.logs.start[columns]) & (offsets != UNKNOWN)]
        return below

    @cached_property
    def _column_of(self) -> Indexes:
        numbers = self.topic.partitions
        columns = np.full(max(numbers) + 2, -1)
        columns[list(numbers)] = range(len(numbers))
        return columns

    @cached_property
    def _end_positions(self) -> "np.ndarray[tuple[int], np.dtype[np.object_]]":
        return np.array([marks.end_position if marks else np.inf for marks in self.watermarks], object)


@dataclass(frozen=True)
class Poll:
    taken_at: float
    """When the end offsets were read, on the monotonic clock."""
    wall_time: float
    topics: dict[str, PolledTopic]
    logs: dict[Partition, Watermarks]
    notes: list[str]


class Poller:
    def __init__(self, broker: Broker, watchlist: Watchlist) -> None:
        self._broker = broker
        self._watchlist = watchlist
        self._polls = 0
        self._identities: dict[str, str | None] = {}
        self._limits: dict[str, TopicLimits] = {}
        self._listed: list[str] = []
        self._reading: dict[str, set[str]] = {}
        """The topics on which each group had commits or members when it was last asked."""
        self._joined: dict[str, dict[str, int]] = {}
        """For each group and topic, for how many more polls it counts as having members there."""
        self._listing_calls = Calls[list[str]]()
        self._limits_calls = Calls[dict[str, TopicLimits]]()
        self._commits_calls = Calls[GroupCommits]()
        self._recheck_calls = Calls[GroupCommits]()
        self._members_calls = Calls[dict[str, Membership | BrokerError | None]]()
        self._stable_calls = Calls[dict[Partition, int]]()

    def watch(self, watchlist: Watchlist) -> None:
        self._watchlist, self._polls = watchlist, 0

    async def close(self) -> None:
        for calls in vars(self).values():
            if isinstance(calls, Calls):
                await calls.close()

    async def poll(self, timeout: float) -> Poll:
        """`timeout` is how long to wait for each answer that the poll can do without."""
        topics, notes = await self._find_topics()
        identities = {name: polled.topic.identity for name, polled in topics.items()}
        if identities != self._identities:
            self._identities, self._polls = identities, 0
        await asyncio.gather(self._read_limits(topics, timeout), self._list_groups(topics, timeout))
        named: dict[str, set[str]] = {}
        for name in topics:
            for group in self._watchlist.named.get(name, ()):
                named.setdefault(group, set()).add(name)
        asked = self._topics_to_ask(topics, named, notes)
        commits = await self._read_commits(self._commits_calls, asked, timeout)
        # Ends are read after commits, so that no commit is newer than the end that it is subtracted from.
        taken_at, wall_time = time.monotonic(), time.time()
        logs, members = await asyncio.gather(
            self._read_logs(topics, timeout), self._read_members(commits, timeout)
        )
        for group, answer in commits.items():
            membership, expected = members.get(group), named.get(group, set())
            if not isinstance(answer, BrokerError):
                self._reading[group] = asked[group] & {*answer, *self._joined_topics(group, membership)}
            for name in self._reading[group] | expected:
                found = answer if isinstance(answer, BrokerError) else answer.get(name)
                topics[name].groups[group] = PolledGroup(found, membership, name in expected)
        await self._recheck_losses(topics, timeout)
        self._polls += 1
        return Poll(taken_at, wall_time, topics, logs, notes)

    def _joined_topics(self, group: str, membership: Membership | None) -> Collection[str]:
        joined = {topic: polls - 1 for topic, polls in self._joined.pop(group, {}).items() if polls > 1}
        if membership is not None:
            joined |= dict.fromkeys([*membership.subscribers, *membership.owners_by_topic], ABSENT_POLLS)
        self._joined[group] = joined
        return joined

    async def _find_topics(self) -> tuple[dict[str, PolledTopic], list[str]]:
        watchlist = self._watchlist
        found = await self._broker.topics(None if watchlist.patterns else list(watchlist.named))
        if watchlist.patterns and (hidden := watchlist.named.keys() - found.keys()):
            found |= await self._broker.topics(hidden)
        topics = {
            name: PolledTopic(topic, streams)
            for name, topic in sorted(found.items())
            if topic.partitions and (streams := watchlist.streams(name))
        }
        notes = [
            f"Topic {printable(name, 250)} does not exist, or this principal may not describe it."
            for name in watchlist.named
            if name not in topics
        ]
        matched = {stream.topic_pattern for polled in topics.values() for stream in polled.streams}
        notes += [
            f"No topic is found by {printable(pattern, 250)}."
            for pattern in watchlist.patterns
            if pattern not in matched
        ]
        return topics, notes

    async def _read_limits(self, topics: dict[str, PolledTopic], timeout: float) -> None:
        if topics and self._polls % LIMITS_POLLS == 0:
            limits = await self._limits_calls.make(partial(self._broker.limits, topics), timeout)
            if not isinstance(limits, BrokerError):
                self._limits = limits
        for name, polled in topics.items():
            polled.limits = self._limits.get(name)

    async def _list_groups(self, topics: dict[str, PolledTopic], timeout: float) -> None:
        names = [name for name, polled in topics.items() if any(s.discovers for s in polled.streams)]
        if not names:
            self._listed = []
            return
        listed = await self._listing_calls.make(partial(self._broker.groups, names), timeout)
        if isinstance(listed, BrokerError):
            for name in names:
                topics[name].notes.append(f"Groups are not discovered; name them in `groups`. {listed}")
        else:
            self._listed = listed

    async def _read_logs(self, topics: dict[str, PolledTopic], timeout: float) -> dict[Partition, Watermarks]:
        if not topics:
            return {}
        logs = await self._broker.watermarks(topics)
        if not logs:
            raise BrokerDown("No partition of any watched topic answered: check the brokers.")
        stable = await self._stable_calls.make(partial(self._broker.stable_ends, logs), timeout)
        for polled in topics.values():
            polled.set_logs(logs, {} if isinstance(stable, BrokerError) else stable)
        return logs

    async def _read_commits(
        self, calls: Calls[GroupCommits], asked: dict[str, set[str]], timeout: float
    ) -> GroupCommits:
        answers = await calls.make(partial(self._broker.group_commits, asked), timeout) if asked else {}
        return dict.fromkeys(asked, answers) if isinstance(answers, BrokerError) else answers

    async def _read_members(self, commits: GroupCommits, timeout: float) -> dict[str, Membership]:
        groups = [group for group, answer in commits.items() if not isinstance(answer, BrokerError)]
        call = partial(self._broker.group_members, groups)
        answers = await self._members_calls.make(call, timeout) if groups else {}
        if isinstance(answers, BrokerError):
            return {}
        return {group: answer for group, answer in answers.items() if isinstance(answer, Membership)}

    async def _recheck_losses(self, topics: dict[str, PolledTopic], timeout: float) -> None:
        """Read a commit again if it lies below the log's start, which was read later.

        A group that commits and then deletes its records would otherwise seem to have lost them.
        """
        doubtful: dict[str, dict[str, CommitArrays]] = {}
        for name, polled in topics.items():
            for group, found in polled.groups.items() if polled.logs.start.any() else ():
                if isinstance(found.commits, CommitArrays) and len(polled.below_start(found.commits)):
                    doubtful.setdefault(group, {})[name] = found.commits
        asked = {group: set(by_topic) for group, by_topic in doubtful.items()}
        for group, answer in (await self._read_commits(self._recheck_calls, asked, timeout)).items():
            for name, first in doubtful[group].items():
                second = answer if isinstance(answer, BrokerError) else answer.get(name)
                if isinstance(second, CommitArrays):
                    second = _raised_to_start(topics[name], first, second)
                topics[name].groups[group].commits = second

    def _topics_to_ask(
        self, topics: dict[str, PolledTopic], named: dict[str, set[str]], notes: list[str]
    ) -> dict[str, set[str]]:
        """Return the topics to ask each group about. A known group stays, even if a listing misses it."""
        configured = [group for polled in topics.values() for s in polled.streams for group in s.groups or ()]
        known = [group for group, reading in self._reading.items() if reading]
        groups = list(dict.fromkeys([*named, *configured, *known, *self._listed]))
        self._reading = {group: self._reading[group] for group in groups if group in self._reading}
        self._joined = {group: self._joined[group] for group in groups if group in self._joined}
        by_streams: dict[tuple[int, ...], list[str]] = {}
        for name, polled in topics.items():
            by_streams.setdefault(tuple(map(id, polled.streams)), []).append(name)
        asked = {}
        for group in groups:
            wanted = set(named.get(group, ()))
            if group in self._reading and self._polls % RESCAN_POLLS:
                wanted |= self._reading[group]
            else:
                for names in by_streams.values():
                    if any(stream.admits(group) for stream in topics[names[0]].streams):
                        wanted.update(names)
                self._reading.setdefault(group, set()).intersection_update(wanted)
            if wanted:
                asked[group] = wanted
        if len(asked) > MAX_GROUPS:
            notes.append(f"Only {MAX_GROUPS:,} groups are watched: narrow them with `group_pattern`.")
        return dict(list(asked.items())[:MAX_GROUPS])


def _raised_to_start(polled: PolledTopic, first: CommitArrays, second: CommitArrays) -> CommitArrays:
    """Move the commits below the start up to their second reading, but not past the start."""
    later = np.full(len(polled.topic.partitions), UNKNOWN)
    columns, indexes = polled.columns(second)
    later[columns] = second.offsets[indexes]
    columns, indexes = polled.columns(first)
    offsets = first.offsets.copy()
    raised = np.maximum(offsets[indexes], np.fmin(later, polled.logs.start)[columns])
    offsets[indexes] = np.where(np.isin(indexes, polled.below_start(first)), raised, offsets[indexes])
    return first._replace(offsets=offsets)
