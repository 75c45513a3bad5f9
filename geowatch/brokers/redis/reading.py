"""Reads and samples streams outside any group. It limits bytes, although Redis only accepts a count."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from geowatch.brokers.errors import Denied, Unsupported
from geowatch.brokers.redis.connection import RedisConnection, checked, script
from geowatch.brokers.redis.entries import (
    LAST_POSITION,
    SEQUENCE_BITS,
    Entry,
    EntryCodec,
    id_of,
    position_of,
    size_of,
)
from geowatch.brokers.redis.errors import StreamMissing
from geowatch.brokers.redis.groups import UNWRITTEN, StreamInfo
from geowatch.brokers.redis.topics import Catalog
from geowatch.brokers.types import FetchResult, HeadRecord, Partition, Watermarks

_PAGE = 32
_PAGES = 256
_PAGES_PER_CALL = 32
_MAX_CACHED_STREAMS = 1024
_SPLIT_RANGE = script("split_range")

_FIRST_PAGE = 8
_LARGEST_PAGE = 1000
_BACKWARD_BYTES = 16 << 20


class EntryRange(NamedTuple):
    first: int
    paged: int
    """How many entries were counted one by one. The rest share the last one's millisecond."""
    last_paged: int
    last: int

    @property
    def entries(self) -> int:
        return self.paged + self.last - self.last_paged


def locate(ranges: Sequence[EntryRange], at: float) -> tuple[int, int]:
    """Find the fraction `at` of the entries. Return where to read, and how many entries to skip there."""
    total = sum(part.entries for part in ranges)
    index = min(int(at * total), total - 1)
    for part in ranges:
        if index < part.entries:
            break
        index -= part.entries
    if index < part.paged:
        return part.first, index
    return part.last_paged + 1 + index - part.paged, 0


class RangeSampler:
    """Samples by entry count and not by time, so that a burst gets its true weight."""

    def __init__(self, redis: RedisConnection, codec: EntryCodec) -> None:
        self._redis, self._codec = redis, codec
        self._cache: dict[bytes, tuple[tuple[int, int], list[EntryRange]]] = {}
        self._lock = asyncio.Lock()

    async def sample(
        self, key: bytes, earlier: Watermarks, later: Watermarks, at: float, count: int
    ) -> FetchResult:
        low, high = max(earlier.end_position, later.start_position), later.end_position - 1
        if low > high or count < 1:
            return FetchResult([], later.end_position, 0)
        ranges = await self._cached_ranges(key, low, high, later.end - earlier.end, at)
        start, skip = locate(ranges, at) if ranges else (_by_time(low, high, at), 0)
        entries = await self._redis.call("XRANGE", key, id_of(start), id_of(high), "COUNT", skip + count)
        records = self._codec.records(entries[skip:])
        return FetchResult(
            records, records[-1].position + 1 if records else high + 1, sum(map(size_of, entries))
        )

    async def _cached_ranges(
        self, key: bytes, low: int, high: int, written: int, at: float
    ) -> list[EntryRange]:
        async with self._lock:
            window, ranges = self._cache.pop(key, (None, []))
            if window != (low, high):
                # A range that may be too long is split from a random time to its end, then from its start.
                pivot = low if written <= _PAGE * _PAGES else _by_time(low, high, at)
                ranges = await self._split(key, pivot, high, _PAGES)
                ranges = await self._split(key, low, pivot - 1, _PAGES - len(ranges)) + ranges
            self._cache[key] = ((low, high), ranges)
            if len(self._cache) > _MAX_CACHED_STREAMS:
                del self._cache[next(iter(self._cache))]
            return ranges

    async def _split(self, key: bytes, low: int, high: int, pages: int) -> list[EntryRange]:
        """Split a range into counted parts; [] if scripts are denied. Calls are short: they block Redis."""
        ranges: list[EntryRange] = []
        while low <= high and (asked := min(pages - len(ranges), _PAGES_PER_CALL)):
            try:
                found = await self._redis.call(
                    "EVAL_RO", _SPLIT_RANGE, 1, key, id_of(low), id_of(high), _PAGE, asked
                )
            except (Denied, Unsupported):
                return []
            ranges += [EntryRange(position_of(a), n, position_of(b), position_of(c)) for a, n, b, c in found]
            if len(found) < asked:
                break
            low = ranges[-1].last + 1
        return ranges


def _by_time(low: int, high: int, at: float) -> int:
    first, last = low >> SEQUENCE_BITS, high >> SEQUENCE_BITS
    return max(low, first + int(at * (last - first)) << SEQUENCE_BITS)


class StreamReader:
    def __init__(self, redis: RedisConnection, catalog: Catalog, codec: EntryCodec) -> None:
        self._redis, self._catalog, self._codec = redis, catalog, codec

    async def read(self, partition: Partition, position: int, max_bytes: int, wait: float) -> FetchResult:
        key = await self._catalog.stream(partition)
        entries, cost = await self._range(key, position, LAST_POSITION, math.inf, max_bytes)
        if not entries:
            # The end is read before the entries, so that nothing written meanwhile is skipped.
            end = (await self._stream(partition, key)).last + 1
            if wait > 0:
                options = ("COUNT", 1, "BLOCK", math.ceil(wait * 1000))
                await self._redis.call("XREAD", *options, "STREAMS", key, id_of(position - 1), blocks=wait)
            entries, cost = await self._range(key, position, LAST_POSITION, math.inf, max_bytes)
            if not entries:
                return FetchResult([], max(position, end), 0)
        records = self._codec.records(entries)
        return FetchResult(records, records[-1].position + 1, cost)

    async def read_back(self, partition: Partition, floor: int, before: int, count: int) -> FetchResult:
        key = await self._catalog.stream(partition)
        # One more than was asked for tells whether anything is left.
        entries, cost = await self._range(key, floor, before - 1, count + 1, _BACKWARD_BYTES, backwards=True)
        records = self._codec.records(entries[:count])
        if len(entries) <= count and cost <= _BACKWARD_BYTES:
            return FetchResult(records, floor, cost)
        return FetchResult(records, records[-1].position if records else before, cost)

    async def head_records(
        self, positions: Mapping[Partition, int], max_bytes: int
    ) -> dict[Partition, HeadRecord]:
        """Look up the next entries. The time comes from the entry id, so producers' clocks do not matter."""
        streams = await self._catalog.streams({partition.topic for partition in positions})
        asked = [partition for partition in positions if partition in streams]
        found: dict[Partition, HeadRecord] = {}
        spent, size = 0, 1
        while asked and spent < max_bytes:
            now, asked = asked[:size], asked[size:]
            replies = await self._redis.pipeline(
                [
                    ("XRANGE", streams[partition], id_of(positions[partition]), "+", "COUNT", 1)
                    for partition in now
                ]
            )
            for partition, reply in zip(now, replies, strict=True):
                if not isinstance(reply, StreamMissing):
                    entries = checked(reply)
                    arrived = position_of(entries[0][0]) >> SEQUENCE_BITS if entries else None
                    found[partition] = HeadRecord(bool(entries), arrived)
                    spent += sum(map(size_of, entries))
            size = _next_page(size, len(found), spent, max_bytes)
        return found

    async def position_at(self, partition: Partition, timestamp_ms: int) -> int:
        key = await self._catalog.stream(partition)
        end = (await self._stream(partition, key)).last + 1
        entries, _ = await self._range(key, timestamp_ms << SEQUENCE_BITS, LAST_POSITION, 1, 1)
        return position_of(entries[0][0]) if entries else end

    async def _stream(self, partition: Partition, key: bytes) -> StreamInfo:
        try:
            return StreamInfo.of(await self._redis.call("XINFO", "STREAM", key))
        except StreamMissing:
            (await self._catalog.layout(partition.topic, fresh=True)).stream(partition.number)
            return UNWRITTEN

    async def _range(
        self, key: bytes, low: int, high: int, count: float, max_bytes: int, *, backwards: bool = False
    ) -> tuple[list[Entry], int]:
        """Read a range in growing pages. If the byte limit ends the read, the returned cost exceeds it."""
        entries: list[Entry] = []
        cost, size = 0, _FIRST_PAGE
        while max(low, 0) <= high and len(entries) < count:
            size = int(min(size, count - len(entries)))
            ends = (id_of(high), id_of(low)) if backwards else (id_of(low), id_of(high))
            page = await self._redis.call("XREVRANGE" if backwards else "XRANGE", key, *ends, "COUNT", size)
            for index, entry in enumerate(page):
                cost += size_of(entry)
                if cost > max_bytes:
                    return entries + page[:index] or page[:1], cost + sum(map(size_of, page[index + 1 :]))
            entries += page
            if len(page) < size:
                break
            reached = position_of(page[-1][0])
            low, high = (low, reached - 1) if backwards else (reached + 1, high)
            size = _next_page(size, len(entries), cost, max_bytes)
        return entries, cost


def _next_page(size: int, entries: int, spent: int, max_bytes: int) -> int:
    fitting = (max_bytes - spent) * entries // max(spent, 1) + 1
    return max(1, min(8 * size, _LARGEST_PAGE, fitting))
