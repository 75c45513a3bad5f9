"""Reading outside any group, with a bound on bytes although Redis only takes a count."""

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
    Fields,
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
_PAGES_A_CALL = 32
_REMEMBERED = 1024
_SURVEY = script("split_range")


class EntryRange(NamedTuple):
    first: int
    paged: int
    """How many entries were counted one by one. The rest share the last one's millisecond."""
    last_paged: int
    last: int

    @property
    def entries(self) -> int:
        return self.paged + self.last - self.last_paged


def place(stretches: Sequence[EntryRange], at: float) -> tuple[int, int]:
    """Where to read from, and how many entries to skip there."""
    total = sum(stretch.entries for stretch in stretches)
    index = min(int(at * total), total - 1)
    for stretch in stretches:
        if index < stretch.entries:
            break
        index -= stretch.entries
    if index < stretch.paged:
        return stretch.first, index
    return stretch.last_paged + 1 + index - stretch.paged, 0


class RangeSampler:
    def __init__(self, link: RedisConnection, fields: Fields) -> None:
        self._link, self._fields = link, fields
        self._surveys: dict[bytes, tuple[tuple[int, int], list[EntryRange]]] = {}
        self._surveying = asyncio.Lock()

    async def sample(
        self, key: bytes, earlier: Watermarks, later: Watermarks, at: float, count: int
    ) -> FetchResult:
        low, high = max(earlier.end_position, later.start_position), later.end_position - 1
        if low > high or count < 1:
            return FetchResult([], later.end_position, 0)
        stretches = await self._stretches(key, low, high, later.end - earlier.end, at)
        start, skip = place(stretches, at) if stretches else (_by_time(low, high, at), 0)
        entries = await self._link.call("XRANGE", key, id_of(start), id_of(high), "COUNT", skip + count)
        records = self._fields.records(entries[skip:])
        return FetchResult(
            records, records[-1].position + 1 if records else high + 1, sum(map(size_of, entries))
        )

    async def _stretches(self, key: bytes, low: int, high: int, written: int, at: float) -> list[EntryRange]:
        async with self._surveying:
            window, stretches = self._surveys.pop(key, (None, []))
            if window != (low, high):
                # A range that may be too long is surveyed from a random time on, and round to its start.
                pivot = low if written <= _PAGE * _PAGES else _by_time(low, high, at)
                stretches = await self._survey(key, pivot, high, _PAGES)
                stretches = await self._survey(key, low, pivot - 1, _PAGES - len(stretches)) + stretches
            self._surveys[key] = ((low, high), stretches)
            if len(self._surveys) > _REMEMBERED:
                del self._surveys[next(iter(self._surveys))]
            return stretches

    async def _survey(self, key: bytes, low: int, high: int, pages: int) -> list[EntryRange]:
        """Empty where the user may not run scripts. Each call is short, since it holds up the server."""
        stretches: list[EntryRange] = []
        while low <= high and (asked := min(pages - len(stretches), _PAGES_A_CALL)):
            try:
                found = await self._link.call(
                    "EVAL_RO", _SURVEY, 1, key, id_of(low), id_of(high), _PAGE, asked
                )
            except (Denied, Unsupported):
                return []
            stretches += [
                EntryRange(position_of(a), n, position_of(b), position_of(c)) for a, n, b, c in found
            ]
            if len(found) < asked:
                break
            low = stretches[-1].last + 1
        return stretches


def _by_time(low: int, high: int, at: float) -> int:
    first, last = low >> SEQUENCE_BITS, high >> SEQUENCE_BITS
    return max(low, first + int(at * (last - first)) << SEQUENCE_BITS)


_FIRST_PAGE = 8
_LARGEST_PAGE = 1000
_BACKWARD_BYTES = 16 << 20


class StreamReader:
    def __init__(self, link: RedisConnection, catalog: Catalog, fields: Fields) -> None:
        self._link, self._catalog, self._fields = link, catalog, fields

    async def read(self, partition: Partition, position: int, max_bytes: int, wait: float) -> FetchResult:
        key = await self._catalog.stream(partition)
        entries, cost = await self._range(key, position, LAST_POSITION, math.inf, max_bytes)
        if not entries:
            # The end is read before the entries, so that nothing written meanwhile is stepped over.
            end = (await self._stream(partition, key)).last + 1
            if wait > 0:
                options = ("COUNT", 1, "BLOCK", math.ceil(wait * 1000))
                await self._link.call("XREAD", *options, "STREAMS", key, id_of(position - 1), blocks=wait)
            entries, cost = await self._range(key, position, LAST_POSITION, math.inf, max_bytes)
            if not entries:
                return FetchResult([], max(position, end), 0)
        records = self._fields.records(entries)
        return FetchResult(records, records[-1].position + 1, cost)

    async def read_back(self, partition: Partition, floor: int, before: int, count: int) -> FetchResult:
        key = await self._catalog.stream(partition)
        # One more than was asked for tells whether anything is left.
        entries, cost = await self._range(key, floor, before - 1, count + 1, _BACKWARD_BYTES, backwards=True)
        records = self._fields.records(entries[:count])
        if len(entries) <= count and cost <= _BACKWARD_BYTES:
            return FetchResult(records, floor, cost)
        return FetchResult(records, records[-1].position if records else before, cost)

    async def head_records(
        self, positions: Mapping[Partition, int], max_bytes: int
    ) -> dict[Partition, HeadRecord]:
        """The time comes from the entry's id, which no producer's clock can spoil."""
        streams = await self._catalog.streams({partition.topic for partition in positions})
        asked = [partition for partition in positions if partition in streams]
        found: dict[Partition, HeadRecord] = {}
        spent, size = 0, 1
        while asked and spent < max_bytes:
            now, asked = asked[:size], asked[size:]
            replies = await self._link.each(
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
            return StreamInfo.of(await self._link.call("XINFO", "STREAM", key))
        except StreamMissing:
            (await self._catalog.layout(partition.topic, fresh=True)).stream(partition.number)
            return UNWRITTEN

    async def _range(
        self, key: bytes, low: int, high: int, count: float, max_bytes: int, *, backwards: bool = False
    ) -> tuple[list[Entry], int]:
        """Pages that grow while the entries prove small. Stopping for bytes leaves a cost above the bound."""
        entries: list[Entry] = []
        cost, size = 0, _FIRST_PAGE
        while max(low, 0) <= high and len(entries) < count:
            size = int(min(size, count - len(entries)))
            ends = (id_of(high), id_of(low)) if backwards else (id_of(low), id_of(high))
            page = await self._link.call("XREVRANGE" if backwards else "XRANGE", key, *ends, "COUNT", size)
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
