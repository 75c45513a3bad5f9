"""Each group's place on each stream: lag is its undelivered plus its pending entries."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from geowatch.brokers.errors import BrokerError, Denied
from geowatch.brokers.redis.connection import Command, RedisConnection, checked, pairs, script
from geowatch.brokers.redis.entries import id_of, position_of
from geowatch.brokers.redis.errors import KeyDenied, StreamMissing
from geowatch.brokers.redis.topics import FORMAT, TopicKeys, key_of
from geowatch.brokers.types import Commit, Membership, Partition, Watermarks
from geowatch.text import printable


class StreamInfo(NamedTuple):
    added: int
    length: int
    first: int
    last: int
    """The last id given out, whether or not its entry is still there."""
    last_deleted: int

    @classmethod
    def of(cls, reply: list[Any]) -> Self:
        info = pairs(reply)
        last = position_of(info[b"last-generated-id"])
        first = position_of(info[b"first-entry"][0]) if info[b"first-entry"] else last + 1
        deleted = position_of(info[b"max-deleted-entry-id"])
        return cls(info[b"entries-added"], info[b"length"], first, last, deleted)

    @property
    def removed(self) -> int:
        return self.added - self.length

    @property
    def log(self) -> Watermarks:
        return Watermarks(self.removed, self.added, self.first, self.last + 1)


UNWRITTEN = StreamInfo(0, 0, 1, 0, 0)


class GroupInfo(NamedTuple):
    delivered: int
    """The position of the last entry handed to any consumer."""
    read: int | None
    """Redis's count of entries handed out."""
    pending: int

    @classmethod
    def named(cls, name: bytes, reply: list[Any]) -> Self | None:
        for info in map(pairs, reply):
            if info[b"name"] == name:
                return cls(
                    position_of(info[b"last-delivered-id"]), info.get(b"entries-read"), info[b"pending"]
                )
        return None


class KnownOffset(NamedTuple):
    """A moment at which the offset of the first undelivered entry was known."""

    stream: StreamInfo
    group: GroupInfo
    offset: int
    restarted: bool = False
    """Since then, so that `group.read` cannot be compared with today's."""


def undisturbed(then: StreamInfo, now: StreamInfo, position: int) -> bool:
    """Whether every entry after `position` that was there, or came since, is still there."""
    if now.added < then.added or now.last < then.last or now.first < then.first <= then.last:
        return False
    return now.removed == then.removed or (now.first <= position and now.last_deleted < position)


def delivered_offset(stream: StreamInfo, group: GroupInfo, mark: KnownOffset | None) -> int | None:
    """Entries added less those that wait for delivery; None where only counting can tell."""
    if group.delivered >= stream.last:
        return stream.added
    if group.delivered < stream.first:
        # All that is left waits. The distance to the log's start is what was removed unread.
        if mark is not None and mark.group.delivered == group.delivered and mark.stream.added <= stream.added:
            return min(mark.offset, stream.removed)
        if group.read is None or (mark is not None and mark.restarted):
            return stream.removed
        drift = mark.offset - mark.group.read if mark and mark.group.read is not None else 0
        return min(group.read + max(drift, 0), stream.removed)
    if mark is None or not undisturbed(mark.stream, stream, mark.group.delivered):
        return None
    if mark.group.delivered > mark.stream.last:
        # The group was set past the end, so it skips some of what came since.
        return None
    if group.delivered == mark.group.delivered:
        return mark.offset
    if mark.restarted or group.read is None or mark.group.read is None or group.read <= mark.group.read:
        return None
    if stream.last_deleted >= mark.group.delivered or stream.first > mark.group.delivered:
        return None
    offset = mark.offset + group.read - mark.group.read
    return offset if stream.removed <= offset < stream.added else None


def roster_key(topic: str, group: str) -> bytes:
    return key_of(topic, f"owners:{group}")


async def membership(
    link: RedisConnection, group: str, layouts: list[TopicKeys], silence: float
) -> Membership | None:
    members: set[bytes] = set()
    owners: dict[Partition, str] = {}
    for layout in layouts:
        found = await _from_roster(link, group, layout) or await _from_consumers(link, group, layout, silence)
        if found is None:
            return None
        members |= found[0]
        owners |= {Partition(layout.name, number): printable(name) for number, name in found[1].items()}
    return Membership(len(members), owners, complete=False)


async def _from_roster(
    link: RedisConnection, group: str, layout: TopicKeys
) -> tuple[set[bytes], Mapping[int, bytes]] | None:
    """geowatch's own workers hold leases, which tell exactly."""
    reply, clock = await link.each([("HGETALL", roster_key(layout.name, group)), ("TIME",)])
    if isinstance(reply, BrokerError) or isinstance(clock, BrokerError):
        return None
    roster = pairs(reply)
    if roster.get(b"geowatch") != FORMAT:
        return None
    now = int(clock[0]) * 1000 + int(clock[1]) // 1000
    alive = {
        field.removeprefix(b"member:")
        for field, expiry in roster.items()
        if field.startswith(b"member:") and int(expiry) >= now
    }
    holders = {number: roster.get(b"shard:%d" % number) for number in layout.streams}
    return (alive, {number: name for number, name in holders.items() if name in alive}) if alive else None


async def _from_consumers(
    link: RedisConnection, group: str, layout: TopicKeys, silence: float
) -> tuple[set[bytes], Mapping[int, bytes]] | None:
    """Those heard from lately. Silence proves nothing while there is nothing to read."""
    name = key_of(group)
    replies = await link.each([("XINFO", "CONSUMERS", key, name) for key in layout.streams.values()])
    heard: dict[int, list[bytes]] = {}
    for number, reply in zip(layout.streams, replies, strict=True):
        if isinstance(reply, list) and reply:
            heard[number] = [each[b"name"] for each in map(pairs, reply) if each[b"idle"] < silence * 1000]
    if any(isinstance(reply, Denied) for reply in replies):
        return None
    alive = {consumer for consumers in heard.values() for consumer in consumers}
    if (
        heard
        and not alive
        and not await _work_waits(link, name, [layout.streams[number] for number in heard])
    ):
        return None
    return alive, {number: consumers[0] for number, consumers in heard.items() if len(consumers) == 1}


async def _work_waits(link: RedisConnection, name: bytes, keys: list[bytes]) -> bool:
    commands: list[Command] = [("XINFO", what, key) for key in keys for what in ("STREAM", "GROUPS")]
    replies = await link.each(commands)
    for info, groups in zip(replies[::2], replies[1::2], strict=True):
        group = GroupInfo.named(name, groups) if isinstance(info, list) and isinstance(groups, list) else None
        if group and (group.pending or group.delivered < StreamInfo.of(info).last):
            return True
    return False


PAGE = 500
PAGES_A_POLL = 200
"""What one group's poll may count. A longer count goes on at the next poll, with lag unknown meanwhile."""
_MOST_LISTED_PENDING = 10_000
_FORGET_AFTER_SECONDS = 3600
_COUNT = script("count")
_RUN_ID = re.compile(rb"run_id:(\w+)")


@dataclass(slots=True)
class _Count:
    """A count of the entries that were undelivered at one moment."""

    stream: StreamInfo
    group: GroupInfo
    reached: int
    entries: int = 0


@dataclass(slots=True)
class _Place:
    """What is remembered of one group on one stream."""

    seen: float
    mark: KnownOffset | None = None
    count: _Count | None = None


@dataclass(slots=True)
class _Budget:
    pages: int


class CommitReader:
    def __init__(self, link: RedisConnection) -> None:
        self._link = link
        self._places: dict[tuple[bytes, bytes], _Place] = {}
        self._swept = time.monotonic()
        self._run_id: bytes | None = None

    async def of(self, name: bytes, streams: Mapping[Partition, bytes]) -> dict[Partition, Commit]:
        commands: list[Command] = []
        for key in streams.values():
            # The group comes before the stream, so it is never seen ahead of the stream's end.
            commands += [("XPENDING", key, name), ("XINFO", "GROUPS", key), ("XINFO", "STREAM", key)]
        *replies, server = await self._link.each([*commands, ("INFO", "server")])
        self._notice_restart(server)
        budget, commits = _Budget(PAGES_A_POLL), {}
        for index, (partition, key) in enumerate(streams.items()):
            own = replies[3 * index : 3 * index + 3]
            if any(isinstance(reply, StreamMissing | KeyDenied) for reply in own):
                self._places.pop((key, name), None)
                continue
            pending, groups, info = map(checked, own)
            if group := GroupInfo.named(name, groups):
                stream = StreamInfo.of(info)
                offset = await self._offset(key, self._place(key, name), stream, group, budget)
                _, oldest, newest, _ = pending
                if newest and position_of(newest) > group.delivered:
                    behind = await self._pending_behind(key, name, group)
                    group, offset = group._replace(pending=behind or 0), None if behind is None else offset
                commits[partition] = await self._commit(key, name, stream, group, offset, oldest)
        return commits

    def _notice_restart(self, info: bytes | BrokerError) -> None:
        found = _RUN_ID.search(info) if isinstance(info, bytes) else None
        if found and found[1] != self._run_id:
            self._run_id = found[1]
            for place in self._places.values():
                place.mark, place.count = place.mark and place.mark._replace(restarted=True), None

    def _place(self, key: bytes, name: bytes) -> _Place:
        now = time.monotonic()
        if now - self._swept > _FORGET_AFTER_SECONDS:
            self._places = {at: place for at, place in self._places.items() if place.seen > self._swept}
            self._swept = now
        place = self._places.setdefault((key, name), _Place(now))
        place.seen = now
        return place

    async def _pending_behind(self, key: bytes, name: bytes, group: GroupInfo) -> int | None:
        """After a rewind, entries ahead of the group are both pending and undelivered, and count once."""
        listing = ("XPENDING", key, name, id_of(group.delivered + 1), "+", _MOST_LISTED_PENDING)
        (ahead,) = await self._link.each([listing])
        if isinstance(ahead, BrokerError) or len(ahead) == _MOST_LISTED_PENDING:
            return None
        return max(group.pending - len(ahead), 0)

    async def _commit(
        self,
        key: bytes,
        name: bytes,
        stream: StreamInfo,
        group: GroupInfo,
        offset: int | None,
        oldest: bytes | None,
    ) -> Commit:
        position = min(position_of(oldest), group.delivered + 1) if oldest else group.delivered + 1
        if offset is None:
            return Commit(None, position)
        if not oldest or position >= stream.first or group.delivered < stream.first:
            return Commit(max(offset - group.pending, 0), position)
        # Pending entries that were trimmed away can never be read again, so they are not lag.
        first = id_of(stream.first)
        gone, kept = await self._link.each(
            [
                ("XPENDING", key, name, "-", f"({first}", _MOST_LISTED_PENDING),
                ("XPENDING", key, name, first, "+", 1),
            ]
        )
        if isinstance(gone, BrokerError) or isinstance(kept, BrokerError):
            return Commit(None, position)
        position = min(position_of(kept[0][0]), group.delivered + 1) if kept else group.delivered + 1
        if kept and len(gone) == _MOST_LISTED_PENDING:
            return Commit(None, position)
        return Commit(offset - (max(group.pending - len(gone), 0) if kept else 0), position)

    async def _offset(
        self, key: bytes, place: _Place, stream: StreamInfo, group: GroupInfo, budget: _Budget
    ) -> int | None:
        offset = delivered_offset(stream, group, place.mark)
        if offset is None and (mark := await self._count(key, place, stream, group, budget)):
            same_moment = (mark.stream, mark.group) == (stream, group)
            offset = mark.offset if same_moment else delivered_offset(stream, group, mark)
        if offset is not None:
            place.mark, place.count = KnownOffset(stream, group, offset), None
        return offset

    async def _count(
        self, key: bytes, place: _Place, stream: StreamInfo, group: GroupInfo, budget: _Budget
    ) -> KnownOffset | None:
        """Count what is undelivered, or what was delivered where that is quicker."""
        count = place.count
        if count is None or not undisturbed(count.stream, stream, count.group.delivered):
            count = place.count = _Count(stream, group, group.delivered)
            near_start = group.delivered - stream.first < stream.last - group.delivered
            if near_start and (page := await self._page(key, 0, group.delivered, budget)):
                entries, _, _, removed = page
                if entries < PAGE:
                    return KnownOffset(stream, group, removed + entries)
        while page := await self._page(key, count.reached + 1, count.stream.last, budget):
            entries, last, first, _ = page
            if position_of(first) > count.reached:
                place.count = None
                return None
            count.entries += entries
            count.reached = position_of(last)
            if entries < PAGE:
                place.count = None
                return KnownOffset(count.stream, count.group, count.stream.added - count.entries)
        return None

    async def _page(self, key: bytes, start: int, last: int, budget: _Budget) -> list[Any] | None:
        """None when the budget is spent, or the user may not run scripts. Short pages are free."""
        if budget.pages <= 0:
            return None
        (reply,) = await self._link.each([("EVAL_RO", _COUNT, 1, key, id_of(start), id_of(last), PAGE)])
        if not isinstance(reply, list):
            return None
        budget.pages -= reply[0] == PAGE
        return reply
