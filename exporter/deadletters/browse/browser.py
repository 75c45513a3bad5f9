"""Pages and single letters of one dead-letter topic, for one caller."""

import asyncio
import heapq
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from exporter.deadletters.browse import display
from exporter.deadletters.letter import DeadLetter, LetterFilter, weight
from exporter.deadletters.ranges import (
    PartitionRange,
    logs_of,
    narrowed,
    position_of,
    read_cursor,
    record_at,
    write_cursor,
)
from exporter.deadletters.replay.ledger import Ledger
from exporter.http.route import Caller
from geowatch.api.deadletters import ExportedLetter, ExportPage, Letter, LetterDetail, Page, PageQuery
from geowatch.brokers import Broker, Partition, Record
from geowatch.errors import NotFound, Unavailable
from geowatch.text import printable

Kept = TypeVar("Kept")

_READS_AT_ONCE = 16
_MOST_RECORDS = 2000
_READ_BYTES = 4 << 20


class _Waiting(NamedTuple, Generic[Kept]):
    timestamp_ms: int
    position: int
    kept: Kept


@dataclass(slots=True)
class _Lane(Generic[Kept]):
    partition: Partition
    floor: int
    before: int
    count: int
    waiting: deque[_Waiting[Kept]] = field(default_factory=deque)


class ReverseScan(Generic[Kept]):
    """Merges the partitions by time. Of each letter only what `keep` gives is held, not its payload."""

    def __init__(
        self,
        broker: Broker,
        spans: Mapping[Partition, PartitionRange],
        keep: Callable[[DeadLetter], Kept],
        expected: int,
    ) -> None:
        self._broker, self._keep = broker, keep
        spans = {partition: span for partition, span in spans.items() if span.start < span.end}
        count = min(expected, 2 * expected // max(len(spans), 1) + 2, 128)
        self._lanes = [_Lane[Kept](partition, *span, count) for partition, span in spans.items()]
        self._unread = list(range(len(self._lanes)))
        self._heads: list[tuple[int, int]] = []
        self.passed = 0
        self.bytes_read = 0

    def __aiter__(self) -> "ReverseScan[Kept]":
        return self

    async def __anext__(self) -> Kept:
        while self._unread:
            some, self._unread = self._unread[:_READS_AT_ONCE], self._unread[_READS_AT_ONCE:]
            for failure in await asyncio.gather(*map(self._fill, some), return_exceptions=True):
                if failure is not None:
                    raise failure
        if not self._heads:
            raise StopAsyncIteration
        _, index = heapq.heappop(self._heads)
        lane = self._lanes[index]
        kept = lane.waiting.popleft().kept
        if lane.waiting:
            heapq.heappush(self._heads, (-lane.waiting[0].timestamp_ms, index))
        else:
            self._unread.append(index)
        self.passed += 1
        return kept

    def rest(self) -> dict[Partition, PartitionRange]:
        """What has not been handed out yet."""
        return {
            lane.partition: PartitionRange(lane.floor, end)
            for lane in self._lanes
            if (end := lane.waiting[0].position + 1 if lane.waiting else lane.before) > lane.floor
        }

    async def _fill(self, index: int) -> None:
        lane = self._lanes[index]
        while not lane.waiting and lane.before > lane.floor:
            run = await self._broker.read_back(lane.partition, lane.floor, lane.before, lane.count)
            if run.next_position >= lane.before:
                raise Unavailable(f"Partition {lane.partition.number} gave no records: try again shortly.")
            lane.before = run.next_position
            letters = [DeadLetter.of(lane.partition, record) for record in run.records]
            lane.waiting.extend(
                _Waiting(letter.timestamp_ms or 0, letter.record.position, self._keep(letter))
                for letter in letters
            )
            size = sum(map(weight, run.records))
            self.bytes_read += size
            fitting = _READ_BYTES * len(letters) // size if size else _MOST_RECORDS
            lane.count = max(1, min(2 * lane.count, _MOST_RECORDS, fitting))
        if lane.waiting:
            heapq.heappush(self._heads, (-lane.waiting[0].timestamp_ms, index))


SCAN_BYTES = 64 << 20
SCAN_SECONDS = 3
EXPORT_BYTES = 8 << 20
_HELD_BYTES = 16 << 10
"""A larger record is not held while partitions are merged, but read again when its turn comes."""


class Browser:
    def __init__(self, broker: Broker, ledger: Ledger, topic: str, caller: Caller, scan_records: int) -> None:
        self._broker, self._ledger, self._topic, self._caller = broker, ledger, topic, caller
        self._scan_records = scan_records
        self._content = "payloads" in caller.scopes

    async def page(self, query: PageQuery) -> Page:
        lines, cursor, scanned = await self._scan(query, self._line, lambda _: 0)
        return Page(records=lines, next=cursor, scanned=scanned)

    async def export(self, query: PageQuery) -> ExportPage:
        def keep(letter: DeadLetter) -> tuple[Letter, Record | None, int]:
            size = weight(letter.record)
            return self._line(letter), letter.record if size <= _HELD_BYTES else None, size

        found, cursor, _ = await self._scan(query, keep, lambda kept: kept[2])
        letters = []
        for line, held, _ in found:
            partition, position = (
                Partition(self._topic, line.partition),
                self._broker.parse_position(line.offset),
            )
            if record := held or await record_at(self._broker, partition, position):
                letters.append(display.exported(record, line))
        return ExportPage(records=letters, next=cursor)

    async def detail(self, partition: str, offset: str) -> LetterDetail:
        letter = await self._one(partition, offset)
        return display.detailed(letter, self._line(letter), content=self._content)

    async def export_one(self, partition: str, offset: str) -> ExportedLetter:
        letter = await self._one(partition, offset)
        return display.exported(letter.record, self._line(letter))

    def _line(self, letter: DeadLetter) -> Letter:
        offset = self._broker.spell_position(letter.record.position)
        replayed = self._ledger.replayed(self._topic, letter.identity)
        return display.listed(letter, offset, replayed, content=self._content)

    async def _one(self, number: str, offset: str) -> DeadLetter:
        position = position_of(self._broker, offset)
        for partition, log in (await logs_of(self._broker, self._topic)).items():
            if str(partition.number) != number or not log.start_position <= position < log.end_position:
                continue
            if record := await record_at(self._broker, partition, position):
                await self._ledger.refresh()
                return DeadLetter.of(partition, record)
        where = printable(f"partition {number}, offset {offset}", 120)
        raise NotFound(f"{self._topic} has no letter at {where}: it may have expired.")

    async def _scan(
        self, query: PageQuery, keep: Callable[[DeadLetter], Kept], size: Callable[[Kept], int]
    ) -> tuple[list[Kept], str | None, int]:
        sieve = LetterFilter(query, self._caller)
        spans = await self._spans(query.cursor, sieve)
        await self._ledger.refresh()
        expected = max(query.limit, 1000) if sieve.narrows else query.limit
        walk = ReverseScan(
            self._broker, spans, lambda letter: keep(letter) if sieve.passes(letter) else None, expected
        )
        found: list[Kept] = []
        held, deadline = 0, time.monotonic() + SCAN_SECONDS
        async for kept in walk:
            if kept is not None:
                found.append(kept)
                held += size(kept)
            spent = walk.passed >= self._scan_records or walk.bytes_read > SCAN_BYTES
            if len(found) == query.limit or held > EXPORT_BYTES:
                break
            if sieve.narrows and (spent or time.monotonic() > deadline):
                break
        ends = {partition: span.end for partition, span in walk.rest().items()}
        return found, write_cursor(self._broker, self._topic, ends) if ends else None, walk.passed

    async def _spans(self, cursor: str | None, sieve: LetterFilter) -> dict[Partition, PartitionRange]:
        ends = read_cursor(self._broker, self._topic, cursor) if cursor else None
        spans = {}
        for partition, log in (await logs_of(self._broker, self._topic)).items():
            if ends is None or partition in ends:
                start, end = await narrowed(self._broker, partition, log, sieve)
                spans[partition] = PartitionRange(start, end if ends is None else min(end, ends[partition]))
        return spans
