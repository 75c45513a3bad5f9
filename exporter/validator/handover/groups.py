"""Finds the groups that a handover protects, and reads how far they have got."""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeVar

from exporter.validator.handover.pacing import ReadRate, ReleaseInputs, rooms
from exporter.validator.handover.policy import HandoverPolicy
from exporter.validator.handover.protocol import GroupPositions
from geowatch.brokers import Broker, BrokerError, Commit, Denied, Partition, Unsupported, Watermarks
from geowatch.config.validator import ValidatorSettings

FIRST_LOOK_SECONDS = 15
"""How long a group without members is watched for a commit. A consumer that uses `assign()` has none."""
_DISCOVERY_SECONDS = 30
_MEMBERS_SECONDS = 2
_STALE_SECONDS = 60
"""After a longer gap between two looks, a commit that has moved does not show that a group reads now."""
_STILL_SECONDS = 1
_CONCURRENT_CALLS = 16
_WALL_CLOCK_OFFSET = time.time() - time.monotonic()

Item = TypeVar("Item")
Result = TypeVar("Result")


def clock() -> float:
    """Return the seconds since 1970. Unlike `time.time`, it never goes back."""
    return _WALL_CLOCK_OFFSET + time.monotonic()


@dataclass
class _Group:
    commits: dict[int, Commit] = field(default_factory=dict)
    owned: frozenset[int] = frozenset()
    has_members: bool = False
    seen_at: float = -math.inf
    members_seen_at: float = -math.inf
    new_until: float = -math.inf
    """Until this time it is not yet known whether, and which partitions, the group reads."""
    reading_until: float = -math.inf
    moved_at: dict[int, float] = field(default_factory=dict)
    next_records: dict[int, tuple[int, int]] = field(default_factory=dict)
    """By partition: a commit's position, and the position of the first record at or after it."""
    rates: defaultdict[int, ReadRate] = field(default_factory=lambda: defaultdict(ReadRate))

    def record(self, commits: dict[int, Commit], now: float, timeout: float) -> None:
        """A group that was seen reading stays protected for `timeout`, so that it may restart."""
        moved = [number for number, commit in commits.items() if commit != self.commits.get(number)]
        is_stale = now - self.seen_at > _STALE_SECONDS
        if is_stale and (moved or not commits):
            self.new_until = now + min(FIRST_LOOK_SECONDS, timeout / 2)
        if (commits and self.has_members) or (moved and not is_stale):
            self.reading_until = now + timeout
        self.moved_at |= dict.fromkeys(moved, now)
        self.commits, self.seen_at = commits, now

    def partitions_read(self, partitions: Iterable[int], now: float) -> list[int]:
        if now < self.new_until and (self.commits or self.owned):
            return list(partitions)
        if now < self.reading_until:
            return [number for number in partitions if number in self.commits or number in self.owned]
        return []


class ProtectedGroups:
    """Reads the progress of the groups on the validator's output."""

    def __init__(self, broker: Broker, settings: ValidatorSettings) -> None:
        self._broker, self._settings, self._topic = broker, settings, settings.output_topic
        self._groups: dict[str, _Group] = {}
        self._discovered_at = -math.inf

    async def read(
        self, policy: HandoverPolicy, fenced: frozenset[int] | None, discover_after: float
    ) -> tuple[GroupPositions, ReleaseInputs]:
        """Read the ends and the commits.

        Transaction markers and gaps are skipped only on the `fenced` partitions, because that takes a fetch;
        None means all. Groups are looked for again if the last search began before `discover_after`.
        """
        started, source = clock(), self._settings.input_topic
        watermarks = await self._broker.watermarks([self._topic, source])
        output, inputs = by_number(watermarks, self._topic), by_number(watermarks, source)
        if policy.protect is not None:
            names = list(policy.protect)
        elif self._discovered_at < max(discover_after, started - _DISCOVERY_SECONDS):
            names = await self._discover(policy)
            self._discovered_at = started
        else:
            names = list(self._groups)
        try:
            await self._update(list(filter(policy.protects, names)), policy)
        except BaseException:
            self._discovered_at = -math.inf
            raise

        now = clock()
        positions: dict[str, dict[int, int]] = {}
        room: dict[int, float] = {}
        for name, group in self._groups.items():
            counted: dict[int, int] = {}
            for number in output if policy.protect is not None else group.partitions_read(output, now):
                marks = output[number]
                position = await self._first_unread(group, number, marks, fenced is None or number in fenced)
                positions.setdefault(name, {})[number] = position
                commit = group.commits.get(number)
                if (offset := commit.offset if commit else marks.start) is not None:
                    group.rates[number].record(now, max(offset, marks.start))
                    counted[number] = marks.end
            for number, own in rooms(group.rates, counted, now).items():
                room[number] = min(own, room.get(number, own))
        ends = {number: marks.end_position for number, marks in output.items()}
        input_ends = {number: marks.end for number, marks in inputs.items()}
        return GroupPositions(started, ends, positions), ReleaseInputs(
            started, room, input_ends, await self._lags(inputs)
        )

    async def _discover(self, policy: HandoverPolicy) -> list[str]:
        names = {name for stream in policy.streams for name in stream.groups or ()}
        if not policy.streams or any(stream.discovers for stream in policy.streams):
            with contextlib.suppress(Denied, Unsupported):  # The monitor then sees only the named groups too.
                names.update(await self._broker.all_groups([self._topic]))
        return sorted(names)

    async def _update(self, names: list[str], policy: HandoverPolicy) -> None:
        groups = {name: self._groups.get(name) or _Group() for name in names}

        async def update(name: str) -> bool:
            try:
                await self._update_group(name, groups[name], policy)
            except Denied:
                if policy.protect is not None:
                    raise
                return False  # The monitor cannot watch this group either.
            return policy.protect is not None or bool(groups[name].commits or groups[name].owned)

        uses_topic = await for_each(update, names)
        self._groups = {name: groups[name] for name, used in zip(names, uses_topic, strict=True) if used}

    async def _update_group(self, name: str, group: _Group, policy: HandoverPolicy) -> None:
        commits = by_number(await self._broker.commits(name, [self._topic]), self._topic)
        if policy.protect is None and clock() - group.members_seen_at > _MEMBERS_SECONDS:
            membership = None
            with contextlib.suppress(BrokerError):
                membership = await self._broker.members(name)
            group.owned = frozenset(by_number(membership.owners, self._topic) if membership else ())
            may_own = membership is not None and not membership.complete and membership.members > 0
            group.has_members, group.members_seen_at = bool(group.owned) or may_own, clock()
        group.record(commits, clock(), policy.timeout)

    async def _first_unread(self, group: _Group, number: int, marks: Watermarks, fenced: bool) -> int:
        """Return the position of the first record that a group has not committed.

        Many consumers never commit past a transaction's marker or an aborted record, so a commit that stands
        still before the end is followed to the next real record.
        """
        commit = group.commits.get(number)
        committed = position = max(commit.position if commit else 0, marks.start_position)
        if (known := group.next_records.get(number)) and known[0] == committed:
            return known[1]
        if not fenced or clock() - group.moved_at.get(number, -math.inf) < _STILL_SECONDS:
            return committed
        with contextlib.suppress(Denied):
            while position < marks.end_position:
                fetched = await self._broker.read(Partition(self._topic, number), position, max_bytes=1)
                if fetched.records:
                    group.next_records[number] = committed, fetched.records[0].position
                    return fetched.records[0].position
                if fetched.next_position <= position:
                    break  # A transaction is open there.
                position = fetched.next_position
        return position

    async def _lags(self, inputs: Mapping[int, Watermarks]) -> dict[int, int]:
        source = self._settings.input_topic
        commits = by_number(await self._broker.commits(self._settings.reading_group, [source]), source)
        return input_lags(inputs, commits)


def input_lags(watermarks: Mapping[int, Watermarks], commits: Mapping[int, Commit]) -> dict[int, int]:
    return {
        number: max(0, marks.end - max(commit.offset, marks.start))
        for number, marks in watermarks.items()
        if (commit := commits.get(number)) and commit.offset is not None
    }


def by_number(values: Mapping[Partition, Result], topic: str) -> dict[int, Result]:
    return {partition.number: value for partition, value in values.items() if partition.topic == topic}


async def for_each(call: Callable[[Item], Awaitable[Result]], items: Iterable[Item]) -> list[Result]:
    """Make a call for each item, a few at a time."""
    results: list[Result] = []
    remaining = iter(items)
    while some := list(islice(remaining, _CONCURRENT_CALLS)):
        results += await asyncio.gather(*map(call, some))
    return results
