"""Sends one poll's requests to the broker. Only the topics and their offsets are required."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from exporter.monitor.watchlist import Watchlist
from geowatch.brokers import (
    Broker,
    BrokerDown,
    BrokerError,
    Commit,
    Membership,
    Partition,
    Topic,
    TopicLimits,
    Watermarks,
)
from geowatch.config.monitor import StreamSettings
from geowatch.text import printable

Key = TypeVar("Key", bound=Hashable)
Result = TypeVar("Result")

GRACE = 0.25


class Calls(Generic[Key, Result]):
    """A late call runs on to its own deadline, and is not repeated meanwhile.

    Until it has once succeeded, later rounds wait for it only a moment longer than for the others.
    """

    def __init__(self) -> None:
        self._running: dict[Key, asyncio.Task[Result]] = {}
        self._late: set[Key] = set()

    async def make(
        self, calls: Mapping[Key, Callable[[], Coroutine[Any, Any, Result]]], patience: float
    ) -> dict[Key, Result | BrokerError]:
        self._late &= calls.keys()
        tasks = {key: self._start(key, call) for key, call in calls.items() if key not in self._running}
        if trusted := [task for key, task in tasks.items() if key not in self._late]:
            await asyncio.wait(trusted, timeout=patience)
        if pending := [task for task in tasks.values() if not task.done()]:
            await asyncio.wait(pending, timeout=GRACE)
        return {key: self._outcome(key, tasks.get(key)) for key in calls}

    async def close(self) -> None:
        """A client library can swallow a cancellation, so it is repeated."""
        while running := [task for task in self._running.values() if not task.done()]:
            for task in running:
                task.cancel()
            await asyncio.wait(running, timeout=1)

    def _start(self, key: Key, call: Callable[[], Coroutine[Any, Any, Result]]) -> asyncio.Task[Result]:
        task = self._running[key] = asyncio.create_task(call())
        task.add_done_callback(partial(self._ended, key))
        return task

    def _ended(self, key: Key, task: asyncio.Task[Result]) -> None:
        del self._running[key]
        if not task.cancelled() and not isinstance(task.exception(), BrokerDown):
            self._late.discard(key)

    def _outcome(self, key: Key, task: asyncio.Task[Result] | None) -> Result | BrokerError:
        if task is None or not task.done() or task.cancelled():
            self._late.add(key)
            return BrokerDown("The broker did not answer in time.")
        try:
            return task.result()
        except BrokerError as error:
            return error


RESCAN_POLLS = 6
"""A group is asked about the topics that it was not reading once in so many polls."""
LIMITS_POLLS = 12
MAX_GROUPS = 5000

Commits = Mapping[int, Commit] | BrokerError
"""By partition, or why they are not known."""


@dataclass(frozen=True)
class PolledGroup:
    """One group on one topic."""

    commits: Commits
    membership: Membership | None


@dataclass
class PolledTopic:
    topic: Topic
    streams: list[StreamSettings]
    limits: TopicLimits | None = None
    logs: list[Watermarks | None] = field(default_factory=list)
    groups: dict[str, PolledGroup] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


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
        self._seen: dict[str, str | None] = {}
        self._limits: dict[str, TopicLimits] = {}
        self._listed: list[str] = []
        self._reading: dict[str, set[str]] = {}
        """The topics on which each group had commits when it was last asked."""
        self._listing = Calls[str, list[str]]()
        self._settings = Calls[str, dict[str, TopicLimits]]()
        self._commits = Calls[str, dict[Partition, Commit]]()
        self._members = Calls[str, Membership | None]()

    def watch(self, watchlist: Watchlist) -> None:
        self._watchlist, self._polls = watchlist, 0

    async def close(self) -> None:
        for calls in (self._listing, self._settings, self._commits, self._members):
            await calls.close()

    async def survey(self, patience: float) -> Poll:
        """`patience` is how long an inessential answer is waited for."""
        topics, notes = await self._find_topics()
        seen = {name: one.topic.identity for name, one in topics.items()}
        if seen != self._seen:
            self._seen, self._polls = seen, 0
        await asyncio.gather(self._read_limits(topics, patience), self._list_groups(topics, patience))
        commits = await self._read_commits(topics, patience, notes)
        # Ends are read after commits, so that no commit is newer than the end that it is taken from.
        asked_at, wall_time = time.monotonic(), time.time()
        logs, members = await asyncio.gather(self._read_logs(topics), self._read_members(commits, patience))
        for group, by_topic in commits.items():
            for name, found in by_topic.items():
                topics[name].groups[group] = PolledGroup(found, members.get(group))
        for name, one in topics.items():
            one.logs = [logs.get(Partition(name, number)) for number in one.topic.partitions]
        self._polls += 1
        return Poll(asked_at, wall_time, topics, logs, notes)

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
        matched = {stream.topic_pattern for one in topics.values() for stream in one.streams}
        notes += [
            f"No topic is found by {printable(p, 250)}." for p in watchlist.patterns if p not in matched
        ]
        return topics, notes

    async def _read_limits(self, topics: dict[str, PolledTopic], patience: float) -> None:
        if topics and self._polls % LIMITS_POLLS == 0:
            answers = await self._settings.make({"": partial(self._broker.limits, topics)}, patience)
            if not isinstance(limits := answers[""], BrokerError):
                self._limits = limits
        for name, one in topics.items():
            one.limits = self._limits.get(name)

    async def _list_groups(self, topics: dict[str, PolledTopic], patience: float) -> None:
        open_to_all = [name for name, one in topics.items() if any(s.discovers for s in one.streams)]
        if not open_to_all:
            self._listed = []
            return
        listed = (await self._listing.make({"": partial(self._broker.groups, open_to_all)}, patience))[""]
        if isinstance(listed, BrokerError):
            for name in open_to_all:
                topics[name].notes.append(f"Groups are not discovered; name them in `groups`. {listed}")
        else:
            self._listed = listed

    async def _read_logs(self, topics: dict[str, PolledTopic]) -> dict[Partition, Watermarks]:
        logs = await self._broker.watermarks(topics) if topics else {}
        if topics and not logs:
            raise BrokerDown("No partition of any watched topic answered: check the brokers.")
        return logs

    async def _read_commits(
        self, topics: dict[str, PolledTopic], patience: float, notes: list[str]
    ) -> dict[str, dict[str, Commits]]:
        """By group, for each topic that it reads or is expected on."""
        expected: dict[str, set[str]] = {}
        for name in topics:
            for group in self._watchlist.named.get(name, ()):
                expected.setdefault(group, set()).add(name)
        asked = self._questions(topics, expected, notes)
        calls = {group: partial(self._broker.commits, group, names) for group, names in asked.items()}
        commits: dict[str, dict[str, Commits]] = {}
        for group, answer in (await self._commits.make(calls, patience)).items():
            if isinstance(answer, BrokerError):
                commits[group] = dict.fromkeys(self._reading[group] | expected.get(group, set()), answer)
                continue
            found: dict[str, dict[int, Commit]] = {}
            for (name, number), commit in answer.items():
                found.setdefault(name, {})[number] = commit
            self._reading[group] = set(found)
            commits[group] = {name: found.get(name, {}) for name in found.keys() | expected.get(group, set())}
        return commits

    async def _read_members(
        self, commits: dict[str, dict[str, Commits]], patience: float
    ) -> dict[str, Membership]:
        calls = {
            group: partial(self._broker.members, group)
            for group, by_topic in commits.items()
            if any(not isinstance(found, BrokerError) for found in by_topic.values())
        }
        answers = await self._members.make(calls, patience)
        return {group: answer for group, answer in answers.items() if isinstance(answer, Membership)}

    def _questions(
        self, topics: dict[str, PolledTopic], expected: dict[str, set[str]], notes: list[str]
    ) -> dict[str, set[str]]:
        """The topics to ask each group about. A known group stays, should a listing miss its broker."""
        named = [group for one in topics.values() for stream in one.streams for group in stream.groups or ()]
        known = [group for group, reading in self._reading.items() if reading]
        groups = list(dict.fromkeys([*expected, *named, *known, *self._listed]))
        self._reading = {group: self._reading[group] for group in groups if group in self._reading}
        by_streams: dict[tuple[int, ...], list[str]] = {}
        for name, one in topics.items():
            by_streams.setdefault(tuple(map(id, one.streams)), []).append(name)
        asked = {}
        for group in groups:
            if group in self._reading and self._polls % RESCAN_POLLS:
                wanted = set(self._reading[group])
            else:
                wanted = set()
                for names in by_streams.values():
                    if any(stream.admits(group) for stream in topics[names[0]].streams):
                        wanted.update(names)
                self._reading.setdefault(group, set()).intersection_update(
                    wanted | expected.get(group, set())
                )
            if wanted := wanted | expected.get(group, set()):
                asked[group] = wanted
        if len(asked) > MAX_GROUPS:
            notes.append(f"Only {MAX_GROUPS:,} groups are watched: narrow them with `group_pattern`.")
        return dict(list(asked.items())[:MAX_GROUPS])
