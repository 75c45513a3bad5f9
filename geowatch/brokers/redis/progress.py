"""How far a group has read, decided from what XINFO says.

Redis's own `lag` and `entries-read` go wrong without notice: once trimming has overtaken a group, 7.0
overstates its lag for good, and an XDEL ahead of it does the same. Nor does 7.0 pass the counter on to its
append-only file or its replicas, so it falls back at a restart or a failover. It is therefore believed
only as a difference from a place that was counted, within one run of the server.
"""

from typing import Any, NamedTuple, Self

from geowatch.brokers.redis.entries import position_of
from geowatch.brokers.redis.link import pairs
from geowatch.brokers.types import Log


class Stream(NamedTuple):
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
    def log(self) -> Log:
        return Log(self.removed, self.added, self.first, self.last + 1)


UNWRITTEN = Stream(0, 0, 1, 0, 0)


class Group(NamedTuple):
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


class Mark(NamedTuple):
    """A moment at which the offset of the first undelivered entry was known."""

    stream: Stream
    group: Group
    offset: int
    restarted: bool = False
    """Since then, so that `group.read` cannot be compared with today's."""


def undisturbed(then: Stream, now: Stream, position: int) -> bool:
    """Whether every entry after `position` that was there, or came since, is still there."""
    if now.added < then.added or now.last < then.last or now.first < then.first <= then.last:
        return False
    return now.removed == then.removed or (now.first <= position and now.last_deleted < position)


def delivered_offset(stream: Stream, group: Group, mark: Mark | None) -> int | None:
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
