"""Reads the commits of consumer groups. Lag is undelivered plus pending entries."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from geowatch.brokers.errors import BrokerError
from geowatch.brokers.redis.connection import Command, RedisConnection, checked, pairs, script
from geowatch.brokers.redis.entries import id_of, position_of
from geowatch.brokers.redis.errors import KeyDenied, StreamMissing
from geowatch.brokers.types import Commit, Partition, Watermarks

PAGE = 500
PAGES_PER_POLL = 200
"""The most pages that one poll counts for a group. A longer count continues at the next poll; lag is None."""
_MAX_LISTED_PENDING = 10_000
_FORGET_AFTER_SECONDS = 3600
_COUNT = script("count")
_RUN_ID = re.compile(rb"run_id:(\w+)")


class StreamInfo(NamedTuple):
    added: int
    length: int
    first: int
    last: int
    """The last generated id, whether or not its entry is still there."""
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
    def watermarks(self) -> Watermarks:
        return Watermarks(self.removed, self.added, self.first, self.last + 1)


UNWRITTEN = StreamInfo(0, 0, 1, 0, 0)


class GroupInfo(NamedTuple):
    delivered: int
    """The position of the last entry delivered to any consumer."""
    read: int | None
    """Redis's count of delivered entries."""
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
    """The offset of the first undelivered entry at one moment, with the state at that moment."""

    stream: StreamInfo
    group: GroupInfo
    offset: int
    restarted: bool = False
    """True if Redis has restarted since. `group.read` then cannot be compared with a later value."""


def intact_after(then: StreamInfo, now: StreamInfo, position: int) -> bool:
    """Return True if no entry after `position` was removed between the two states."""
    if now.added < then.added or now.last < then.last or now.first < then.first <= then.last:
        return False
    return now.removed == then.removed or (now.first <= position and now.last_deleted < position)


def delivered_offset(stream: StreamInfo, group: GroupInfo, known: KnownOffset | None) -> int | None:
    """Return the number of added entries minus the undelivered ones, or None if they must be counted."""
    if group.delivered >= stream.last:
        return stream.added
    if group.delivered < stream.first:
        # All remaining entries are undelivered. The distance to the stream's start was removed unread.
        if (
            known is not None
            and known.group.delivered == group.delivered
            and known.stream.added <= stream.added
        ):
            return min(known.offset, stream.removed)
        if group.read is None or (known is not None and known.restarted):
            return stream.removed
        drift = known.offset - known.group.read if known and known.group.read is not None else 0
        return min(group.read + max(drift, 0), stream.removed)
    if known is None or not intact_after(known.stream, stream, known.group.delivered):
        return None
    if known.group.delivered > known.stream.last:
        # The group was set past the end, so it skips some of what came since.
        return None
    if group.delivered == known.group.delivered:
        return known.offset
    if known.restarted or group.read is None or known.group.read is None or group.read <= known.group.read:
        return None
    if stream.last_deleted >= known.group.delivered or stream.first > known.group.delivered:
        return None
    offset = known.offset + group.read - known.group.read
    return offset if stream.removed <= offset < stream.added else None


def trimmed_unread(stream: StreamInfo, group: GroupInfo, offset: int) -> int:
    """Return how many entries were trimmed between a group and the stream's start.

    Trimming does not move `last_deleted`. If that is past the group, somebody deleted entries on purpose.
    """
    if group.delivered >= stream.first or stream.last_deleted > group.delivered:
        return 0
    return max(stream.removed - offset, 0)


def skipped_since(known: KnownOffset, stream: StreamInfo, group: GroupInfo, offset: int) -> int:
    """Return how many trimmed entries a group has moved past, unread, since an earlier poll.

    This finds entries that were trimmed and passed between two polls, as far as Redis's counter shows them.
    """
    before = known.group.read
    if known.restarted or before is None or group.read is None or group.read <= before:
        return 0
    if stream.last_deleted > known.group.delivered:
        return 0
    not_delivered = (offset - known.offset) - (group.read - before)
    return max(min(not_delivered, stream.removed - known.offset), 0)


@dataclass(slots=True)
class _Count:
    """A count of the entries that were undelivered at one moment."""

    stream: StreamInfo
    group: GroupInfo
    reached: int
    entries: int = 0


@dataclass(slots=True)
class _GroupState:
    """What earlier polls found out about one group on one stream."""

    seen: float
    known: KnownOffset | None = None
    count: _Count | None = None
    lost_passed: int = 0
    """Entries that were trimmed unread, and that the group has since moved past."""
    lost_ahead: int = 0
    """Entries that were trimmed unread, and that lie between the group and the stream's start."""


@dataclass(slots=True)
class _Budget:
    pages: int


class CommitReader:
    """Works out commit offsets.

    Redis's own counter is unreliable after deletions, so it may count entries.
    """

    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis
        self._states: dict[tuple[bytes, bytes], _GroupState] = {}
        self._cleaned_at = time.monotonic()
        self._run_id: bytes | None = None

    async def of(self, name: bytes, streams: Mapping[Partition, bytes]) -> dict[Partition, Commit]:
        commands: list[Command] = []
        for key in streams.values():
            # The group comes before the stream, so it is never seen ahead of the stream's end.
            commands += [("XPENDING", key, name), ("XINFO", "GROUPS", key), ("XINFO", "STREAM", key)]
        *replies, server = await self._redis.pipeline([*commands, ("INFO", "server")])
        self._detect_restart(server)
        budget, commits = _Budget(PAGES_PER_POLL), {}
        for index, (partition, key) in enumerate(streams.items()):
            own = replies[3 * index : 3 * index + 3]
            if any(isinstance(reply, StreamMissing | KeyDenied) for reply in own):
                self._states.pop((key, name), None)
                continue
            pending, groups, info = map(checked, own)
            if group := GroupInfo.named(name, groups):
                stream, state = StreamInfo.of(info), self._state(key, name)
                before, offset = state.known, await self._offset(key, state, stream, group, budget)
                if offset is not None:
                    await self._count_lost(key, name, state, before, KnownOffset(stream, group, offset))
                _, oldest, newest, _ = pending
                if newest and position_of(newest) > group.delivered:
                    delivered = await self._pending_delivered(key, name, group)
                    group, offset = (
                        group._replace(pending=delivered or 0),
                        None if delivered is None else offset,
                    )
                commits[partition] = await self._commit(key, name, stream, group, offset, oldest)
        return commits

    def lost(self, name: bytes, key: bytes) -> int:
        """Return how many entries the polls so far have found trimmed before a group read them."""
        state = self._states.get((key, name))
        return state.lost_passed + state.lost_ahead if state else 0

    async def _count_lost(
        self, key: bytes, name: bytes, state: _GroupState, before: KnownOffset | None, now: KnownOffset
    ) -> None:
        stream, group, offset, _ = now
        if before and before.group.delivered != group.delivered:
            state.lost_passed += max(state.lost_ahead, skipped_since(before, stream, group, offset))
            state.lost_ahead = 0
        if (ahead := trimmed_unread(stream, group, offset)) > state.lost_ahead:
            # The stream was read after the group, which may have read and trimmed these entries in between.
            (groups,) = await self._redis.pipeline([("XINFO", "GROUPS", key)])
            again = GroupInfo.named(name, groups) if isinstance(groups, list) else None
            if again and again.delivered == group.delivered:
                state.lost_ahead = ahead

    def _detect_restart(self, info: bytes | BrokerError) -> None:
        found = _RUN_ID.search(info) if isinstance(info, bytes) else None
        if found and found[1] != self._run_id:
            self._run_id = found[1]
            for state in self._states.values():
                state.known, state.count = state.known and state.known._replace(restarted=True), None

    def _state(self, key: bytes, name: bytes) -> _GroupState:
        now = time.monotonic()
        if now - self._cleaned_at > _FORGET_AFTER_SECONDS:
            self._states = {at: state for at, state in self._states.items() if state.seen > self._cleaned_at}
            self._cleaned_at = now
        state = self._states.setdefault((key, name), _GroupState(now))
        state.seen = now
        return state

    async def _pending_delivered(self, key: bytes, name: bytes, group: GroupInfo) -> int | None:
        """Count the pending entries up to the group's position.

        After a rewind, later ones are undelivered.
        """
        listing = ("XPENDING", key, name, id_of(group.delivered + 1), "+", _MAX_LISTED_PENDING)
        (ahead,) = await self._redis.pipeline([listing])
        if isinstance(ahead, BrokerError) or len(ahead) == _MAX_LISTED_PENDING:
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
        gone, kept = await self._redis.pipeline(
            [
                ("XPENDING", key, name, "-", f"({first}", _MAX_LISTED_PENDING),
                ("XPENDING", key, name, first, "+", 1),
            ]
        )
        if isinstance(gone, BrokerError) or isinstance(kept, BrokerError):
            return Commit(None, position)
        position = min(position_of(kept[0][0]), group.delivered + 1) if kept else group.delivered + 1
        if kept and len(gone) == _MAX_LISTED_PENDING:
            return Commit(None, position)
        return Commit(offset - (max(group.pending - len(gone), 0) if kept else 0), position)

    async def _offset(
        self, key: bytes, state: _GroupState, stream: StreamInfo, group: GroupInfo, budget: _Budget
    ) -> int | None:
        offset = delivered_offset(stream, group, state.known)
        if offset is None and (known := await self._count_entries(key, state, stream, group, budget)):
            same_moment = (known.stream, known.group) == (stream, group)
            offset = known.offset if same_moment else delivered_offset(stream, group, known)
        if offset is not None:
            state.known, state.count = KnownOffset(stream, group, offset), None
        return offset

    async def _count_entries(
        self, key: bytes, state: _GroupState, stream: StreamInfo, group: GroupInfo, budget: _Budget
    ) -> KnownOffset | None:
        """Count the undelivered entries, or the delivered ones if that is faster."""
        count = state.count
        if count is None or not intact_after(count.stream, stream, count.group.delivered):
            count = state.count = _Count(stream, group, group.delivered)
            near_start = group.delivered - stream.first < stream.last - group.delivered
            if near_start and (page := await self._page(key, 0, group.delivered, budget)):
                entries, _, _, removed = page
                if entries < PAGE:
                    return KnownOffset(stream, group, removed + entries)
        while page := await self._page(key, count.reached + 1, count.stream.last, budget):
            entries, last, first, _ = page
            if position_of(first) > count.reached:
                state.count = None
                return None
            count.entries += entries
            count.reached = position_of(last)
            if entries < PAGE:
                state.count = None
                return KnownOffset(count.stream, count.group, count.stream.added - count.entries)
        return None

    async def _page(self, key: bytes, start: int, last: int, budget: _Budget) -> list[Any] | None:
        """Count one page. Return None if the budget is spent or scripts are denied. Short pages are free."""
        if budget.pages <= 0:
            return None
        (reply,) = await self._redis.pipeline([("EVAL_RO", _COUNT, 1, key, id_of(start), id_of(last), PAGE)])
        if not isinstance(reply, list):
            return None
        budget.pages -= reply[0] == PAGE
        return reply
