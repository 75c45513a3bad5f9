"""Reading outside any group, with a bound on bytes although Redis only takes a count."""

import math
from collections.abc import Mapping

from geowatch.brokers.redis.catalog import Catalog
from geowatch.brokers.redis.entries import (
    LAST_POSITION,
    SEQUENCE_BITS,
    Entry,
    Fields,
    id_of,
    position_of,
    size_of,
)
from geowatch.brokers.redis.failures import Missing
from geowatch.brokers.redis.link import Link, checked
from geowatch.brokers.redis.progress import UNWRITTEN, Stream
from geowatch.brokers.types import Partition, Run, Waiting

_FIRST_PAGE = 8
_LARGEST_PAGE = 1000
_BACKWARD_BYTES = 16 << 20


class Reader:
    def __init__(self, link: Link, catalog: Catalog, fields: Fields) -> None:
        self._link, self._catalog, self._fields = link, catalog, fields

    async def read(self, partition: Partition, position: int, max_bytes: int, wait: float) -> Run:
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
                return Run([], max(position, end), 0)
        records = self._fields.records(entries)
        return Run(records, records[-1].position + 1, cost)

    async def read_back(self, partition: Partition, floor: int, before: int, count: int) -> Run:
        key = await self._catalog.stream(partition)
        # One more than was asked for tells whether anything is left.
        entries, cost = await self._range(key, floor, before - 1, count + 1, _BACKWARD_BYTES, backwards=True)
        records = self._fields.records(entries[:count])
        if len(entries) <= count and cost <= _BACKWARD_BYTES:
            return Run(records, floor, cost)
        return Run(records, records[-1].position if records else before, cost)

    async def waiting(self, positions: Mapping[Partition, int], max_bytes: int) -> dict[Partition, Waiting]:
        """The time comes from the entry's id, which no producer's clock can spoil."""
        streams = await self._catalog.streams({partition.topic for partition in positions})
        asked = [partition for partition in positions if partition in streams]
        found: dict[Partition, Waiting] = {}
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
                if not isinstance(reply, Missing):
                    entries = checked(reply)
                    arrived = position_of(entries[0][0]) >> SEQUENCE_BITS if entries else None
                    found[partition] = Waiting(bool(entries), arrived)
                    spent += sum(map(size_of, entries))
            size = _next_page(size, len(found), spent, max_bytes)
        return found

    async def position_at(self, partition: Partition, timestamp_ms: int) -> int:
        key = await self._catalog.stream(partition)
        end = (await self._stream(partition, key)).last + 1
        entries, _ = await self._range(key, timestamp_ms << SEQUENCE_BITS, LAST_POSITION, 1, 1)
        return position_of(entries[0][0]) if entries else end

    async def _stream(self, partition: Partition, key: bytes) -> Stream:
        try:
            return Stream.of(await self._link.call("XINFO", "STREAM", key))
        except Missing:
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
