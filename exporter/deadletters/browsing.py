"""Pages and single letters of one dead-letter topic, for one caller."""

import time
from collections.abc import Callable
from typing import TypeVar

from exporter.deadletters import display
from exporter.deadletters.filters import Sieve
from exporter.deadletters.ledger import Ledger
from exporter.deadletters.letter import DeadLetter, weight
from exporter.deadletters.spans import (
    Span,
    logs_of,
    narrowed,
    position_of,
    read_cursor,
    record_at,
    write_cursor,
)
from exporter.deadletters.walk import Walk
from exporter.http.route import Caller
from geowatch.api.deadletters import ExportedLetter, ExportPage, Letter, LetterDetail, Page, PageQuery
from geowatch.brokers import Broker, Partition, Record
from geowatch.errors import NotFound
from geowatch.text import printable

Kept = TypeVar("Kept")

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
        sieve = Sieve(query, self._caller)
        spans = await self._spans(query.cursor, sieve)
        await self._ledger.refresh()
        expected = max(query.limit, 1000) if sieve.narrows else query.limit
        walk = Walk(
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

    async def _spans(self, cursor: str | None, sieve: Sieve) -> dict[Partition, Span]:
        ends = read_cursor(self._broker, self._topic, cursor) if cursor else None
        spans = {}
        for partition, log in (await logs_of(self._broker, self._topic)).items():
            if ends is None or partition in ends:
                start, end = await narrowed(self._broker, partition, log, sieve)
                spans[partition] = Span(start, end if ends is None else min(end, ends[partition]))
        return spans
