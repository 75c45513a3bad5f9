"""Reads a dead-letter topic for one caller: pages of letters, newest first, and single letters."""

import asyncio
import heapq
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from exporter.deadletters import ranges
from exporter.deadletters.browse import display
from exporter.deadletters.letter import DeadLetter, LetterFilter, record_bytes
from exporter.deadletters.payloads import Payloads
from exporter.deadletters.replay.ledger import Ledger
from exporter.http.route import Caller
from geowatch.api.deadletters import ExportedLetter, ExportPage, Letter, LetterDetail, Page, PageQuery
from geowatch.brokers import Broker, Partition, Record
from geowatch.errors import GeowatchError, NotFound, Unavailable
from geowatch.text import printable

Item = TypeVar("Item")

SCAN_BYTES = 64 << 20
SCAN_SECONDS = 3
EXPORT_BYTES = 8 << 20
_MAX_BUFFERED_BYTES = 16 << 10
"""An export does not buffer a larger record while it merges partitions. It reads the record again."""
_CONCURRENT_READS = 16
_MAX_READ_RECORDS = 2000
_READ_BYTES = 4 << 20


class _BufferedItem(NamedTuple, Generic[Item]):
    timestamp_ms: int
    position: int
    item: Item | None


@dataclass(slots=True)
class _PartitionScan(Generic[Item]):
    partition: Partition
    floor: int
    before: int
    count: int
    buffer: deque[_BufferedItem[Item]] = field(default_factory=deque)


class ReverseScan(Generic[Item]):
    """Reads partitions backwards and merges them by time. It buffers only what `extract` returns.

    It yields None for a letter that does not match the filter, so that the caller can limit the scan.
    """

    def __init__(
        self,
        broker: Broker,
        to_scan: Mapping[Partition, range],
        extract: Callable[[DeadLetter], Item],
        expected: int,
        letter_filter: LetterFilter | None = None,
    ) -> None:
        self._broker, self._extract, self._filter = broker, extract, letter_filter
        non_empty = {partition: bounds for partition, bounds in to_scan.items() if bounds}
        count = min(expected, 2 * expected // max(len(non_empty), 1) + 2, 128)
        self._partitions = [
            _PartitionScan[Item](partition, bounds.start, bounds.stop, count)
            for partition, bounds in non_empty.items()
        ]
        self._unread = list(range(len(self._partitions)))
        self._heads: list[tuple[int, int]] = []
        self.scanned = 0
        self.bytes_read = 0

    def __aiter__(self) -> "ReverseScan[Item]":
        return self

    async def __anext__(self) -> Item | None:
        while self._unread:
            indexes, self._unread = self._unread[:_CONCURRENT_READS], self._unread[_CONCURRENT_READS:]
            for failure in await asyncio.gather(*map(self._fill, indexes), return_exceptions=True):
                if failure is not None:
                    raise failure
        if not self._heads:
            raise StopAsyncIteration
        _, index = heapq.heappop(self._heads)
        part = self._partitions[index]
        item = part.buffer.popleft().item
        if part.buffer:
            heapq.heappush(self._heads, (-part.buffer[0].timestamp_ms, index))
        else:
            self._unread.append(index)
        self.scanned += 1
        return item

    def remaining(self) -> dict[Partition, range]:
        """Return the ranges that the scan has not yielded yet."""
        return {
            part.partition: range(part.floor, end)
            for part in self._partitions
            if (end := part.buffer[0].position + 1 if part.buffer else part.before) > part.floor
        }

    async def _fill(self, index: int) -> None:
        part = self._partitions[index]
        while not part.buffer and part.before > part.floor:
            fetched = await self._broker.read_back(part.partition, part.floor, part.before, part.count)
            if fetched.next_position >= part.before:
                raise Unavailable(f"Partition {part.partition.number} gave no records: try again shortly.")
            part.before = fetched.next_position
            letters = [DeadLetter.of(part.partition, record) for record in fetched.records]
            matching = await self._filter.select(letters) if self._filter else letters
            items = {letter.record.position: self._extract(letter) for letter in matching}
            part.buffer.extend(
                _BufferedItem(
                    letter.timestamp_ms or 0, letter.record.position, items.get(letter.record.position)
                )
                for letter in letters
            )
            size = sum(map(record_bytes, fetched.records))
            self.bytes_read += size
            affordable = _READ_BYTES * len(letters) // size if size else _MAX_READ_RECORDS
            part.count = max(1, min(2 * part.count, _MAX_READ_RECORDS, affordable))
        if part.buffer:
            heapq.heappush(self._heads, (-part.buffer[0].timestamp_ms, index))


class Browser:
    def __init__(
        self,
        broker: Broker,
        ledger: Ledger,
        payloads: Payloads,
        topic: str,
        caller: Caller,
        scan_records: int,
    ) -> None:
        self._broker, self._ledger, self._topic, self._caller = broker, ledger, topic, caller
        self._payloads, self._scan_records = payloads, scan_records
        self._show_content = "payloads" in caller.scopes

    async def page(self, query: PageQuery) -> Page:
        letters, cursor, scanned = await self._scan(query, self._list_item, lambda _: 0)
        return Page(records=letters, next=cursor, scanned=scanned)

    async def export(self, query: PageQuery) -> ExportPage:
        def extract(letter: DeadLetter) -> tuple[Letter, Record | None, int]:
            size = record_bytes(letter.record)
            return self._list_item(letter), letter.record if size <= _MAX_BUFFERED_BYTES else None, size

        found, cursor, _ = await self._scan(query, extract, lambda item: item[2])
        letters = []
        for listed, buffered, _ in found:
            partition = Partition(self._topic, listed.partition)
            position = self._broker.parse_position(listed.offset)
            if record := buffered or await ranges.record_at(self._broker, partition, position):
                letters.append((DeadLetter.of(partition, record), listed))
        return ExportPage(records=await asyncio.to_thread(self._exported, letters), next=cursor)

    async def detail(self, partition: str, offset: str) -> LetterDetail:
        letter = await self._read_letter(partition, offset)
        decoding = await asyncio.to_thread(self._decode, letter) if self._show_content else display.Decoding()
        return display.detailed(letter, self._list_item(letter), decoding, content=self._show_content)

    async def export_one(self, partition: str, offset: str) -> ExportedLetter:
        letter = await self._read_letter(partition, offset)
        return (await asyncio.to_thread(self._exported, [(letter, self._list_item(letter))]))[0]

    def _exported(self, letters: list[tuple[DeadLetter, Letter]]) -> list[ExportedLetter]:
        return [display.exported(letter.record, listed, self._decode(letter)) for letter, listed in letters]

    def _decode(self, letter: DeadLetter) -> display.Decoding:
        """Decode a value that has a schema. Without the registry, the bytes can still be shown."""
        try:
            decoded = self._payloads.decoded(letter)
        except GeowatchError as error:
            return display.Decoding(error=str(error))
        return display.Decoding(*decoded) if decoded else display.Decoding()

    def _list_item(self, letter: DeadLetter) -> Letter:
        offset = self._broker.spell_position(letter.record.position)
        identity = letter.identity
        replayed = self._ledger.replayed(self._topic, identity)
        dismissal = self._ledger.dismissal(self._topic, identity)
        return display.listed(letter, offset, replayed, dismissal, content=self._show_content)

    async def _read_letter(self, number: str, offset: str) -> DeadLetter:
        position = ranges.parse_offset(self._broker, offset)
        for partition, watermarks in (await ranges.read_watermarks(self._broker, self._topic)).items():
            if str(partition.number) != number or position not in ranges.positions(watermarks):
                continue
            if record := await ranges.record_at(self._broker, partition, position):
                await self._ledger.refresh()
                return DeadLetter.of(partition, record)
        where = printable(f"partition {number}, offset {offset}", 120)
        raise NotFound(f"{self._topic} has no letter at {where}: it may have expired.")

    async def _scan(
        self, query: PageQuery, extract: Callable[[DeadLetter], Item], size: Callable[[Item], int]
    ) -> tuple[list[Item], str | None, int]:
        letter_filter = LetterFilter(query, self._caller, self._payloads.as_json)
        to_scan = await self._ranges(query.cursor, letter_filter)
        await self._ledger.refresh()
        expected = max(query.limit, 1000) if letter_filter.is_active else query.limit
        scan = ReverseScan(self._broker, to_scan, extract, expected, letter_filter)
        found: list[Item] = []
        total_bytes, deadline = 0, time.monotonic() + SCAN_SECONDS
        async for item in scan:
            if item is not None:
                found.append(item)
                total_bytes += size(item)
            over_budget = scan.scanned >= self._scan_records or scan.bytes_read > SCAN_BYTES
            if len(found) == query.limit or total_bytes > EXPORT_BYTES:
                break
            if letter_filter.is_active and (over_budget or time.monotonic() > deadline):
                break
        ends = {partition: bounds.stop for partition, bounds in scan.remaining().items()}
        return found, ranges.write_cursor(self._broker, self._topic, ends) if ends else None, scan.scanned

    async def _ranges(self, cursor: str | None, letter_filter: LetterFilter) -> dict[Partition, range]:
        ends = ranges.read_cursor(self._broker, self._topic, cursor) if cursor else None
        to_scan = {}
        for partition, watermarks in (await ranges.read_watermarks(self._broker, self._topic)).items():
            if ends is None or partition in ends:
                bounds = await ranges.filtered_range(self._broker, partition, watermarks, letter_filter)
                to_scan[partition] = (
                    range(bounds.start, min(bounds.stop, ends[partition])) if ends else bounds
                )
        return to_scan
