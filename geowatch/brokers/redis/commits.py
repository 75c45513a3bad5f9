"""Each group's place on each stream: lag is its undelivered plus its pending entries."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from geowatch.brokers.errors import BrokerError
from geowatch.brokers.redis.entries import id_of, position_of
from geowatch.brokers.redis.failures import KeyDenied, Missing
from geowatch.brokers.redis.link import Command, Link, checked, script
from geowatch.brokers.redis.progress import Group, Mark, Stream, delivered_offset, undisturbed
from geowatch.brokers.types import Commit, Partition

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

    stream: Stream
    group: Group
    reached: int
    entries: int = 0


@dataclass(slots=True)
class _Place:
    """What is remembered of one group on one stream."""

    seen: float
    mark: Mark | None = None
    count: _Count | None = None


@dataclass(slots=True)
class _Budget:
    pages: int


class Commits:
    def __init__(self, link: Link) -> None:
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
            if any(isinstance(reply, Missing | KeyDenied) for reply in own):
                self._places.pop((key, name), None)
                continue
            pending, groups, info = map(checked, own)
            if group := Group.named(name, groups):
                stream = Stream.of(info)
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

    async def _pending_behind(self, key: bytes, name: bytes, group: Group) -> int | None:
        """After a rewind, entries ahead of the group are both pending and undelivered, and count once."""
        listing = ("XPENDING", key, name, id_of(group.delivered + 1), "+", _MOST_LISTED_PENDING)
        (ahead,) = await self._link.each([listing])
        if isinstance(ahead, BrokerError) or len(ahead) == _MOST_LISTED_PENDING:
            return None
        return max(group.pending - len(ahead), 0)

    async def _commit(
        self, key: bytes, name: bytes, stream: Stream, group: Group, offset: int | None, oldest: bytes | None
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
        self, key: bytes, place: _Place, stream: Stream, group: Group, budget: _Budget
    ) -> int | None:
        offset = delivered_offset(stream, group, place.mark)
        if offset is None and (mark := await self._count(key, place, stream, group, budget)):
            same_moment = (mark.stream, mark.group) == (stream, group)
            offset = mark.offset if same_moment else delivered_offset(stream, group, mark)
        if offset is not None:
            place.mark, place.count = Mark(stream, group, offset), None
        return offset

    async def _count(
        self, key: bytes, place: _Place, stream: Stream, group: Group, budget: _Budget
    ) -> Mark | None:
        """Count what is undelivered, or what was delivered where that is quicker."""
        count = place.count
        if count is None or not undisturbed(count.stream, stream, count.group.delivered):
            count = place.count = _Count(stream, group, group.delivered)
            near_start = group.delivered - stream.first < stream.last - group.delivered
            if near_start and (page := await self._page(key, 0, group.delivered, budget)):
                entries, _, _, removed = page
                if entries < PAGE:
                    return Mark(stream, group, removed + entries)
        while page := await self._page(key, count.reached + 1, count.stream.last, budget):
            entries, last, first, _ = page
            if position_of(first) > count.reached:
                place.count = None
                return None
            count.entries += entries
            count.reached = position_of(last)
            if entries < PAGE:
                place.count = None
                return Mark(count.stream, count.group, count.stream.added - count.entries)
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
