"""Decides which letters a replay sends, and to which topic."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from exporter.deadletters.letter import DeadLetter, LetterFilter, LetterId, record_bytes
from exporter.deadletters.ranges import filtered_range, parse_offset, positions, record_at, record_count
from exporter.deadletters.replay.ledger import Ledger, LetterIdSet
from exporter.deadletters.replay.report import ReplayReport, Skip
from exporter.monitor.service import Monitor
from geowatch.api.deadletters import Position, ReplayRequest
from geowatch.brokers import Broker, BrokerDown, BrokerError, Partition, Record, Watermarks
from geowatch.config.rules import LIMIT, OUTSIDE, RULES
from geowatch.config.validator import DeadLetterSettings, DeadLetterTopicSettings, ValidatorSettings
from geowatch.deadletters.reading import exceeded_setting, points_at, without_errors
from geowatch.deadletters.writing import retry_count
from geowatch.errors import Unavailable
from geowatch.validation.checker import Checker

_READ_BYTES = 512 << 10
_MIN_CHUNK_LETTERS = 200


class ReplayRecord(NamedTuple):
    """An event that a replay will send, with its letter and its destination topic."""

    letter: DeadLetter
    identity: LetterId
    event: Record
    """The event with only its own headers."""
    destination: str


class Recheck:
    def __init__(self, settings: ValidatorSettings | None, checker: Checker | None) -> None:
        self._settings, self._checker = settings, checker

    def __call__(self, records: Sequence[ReplayRecord]) -> list[bool | None]:
        """Check the events by today's rules. The result is None where the rules did not cause the letter."""
        results: list[bool | None] = [None] * len(records)
        if self._settings is None or self._checker is None:
            return results
        checkable = [
            index
            for index, (letter, *_) in enumerate(records)
            if letter.why.writer == "geowatch" and letter.why.topic == self._settings.input_topic
        ]
        outcomes = self._checker.check([records[index].event.value for index in checkable])
        # An exporter without workers may lack the areas that the validating exporter has.
        areas_unknown = self._checker.areas is None and self._settings.workers == 0
        for index, failure in zip(checkable, outcomes.failures, strict=True):
            if failure is not None:
                results[index] = False
            elif _caused_by_rules(records[index].letter, without_areas=areas_unknown):
                results[index] = True
        return results


def _caused_by_rules(letter: DeadLetter, *, without_areas: bool) -> bool:
    if letter.rule == LIMIT:
        return exceeded_setting(letter.why) is not None
    return letter.rule in RULES and not (letter.rule == OUTSIDE and without_areas)


class Chunk(NamedTuple):
    letters: list[DeadLetter]
    scanned: int
    missing: int = 0
    """How many of the chosen positions hold no letter."""


class Selection:
    """Reads the letters of a job. It stops at the job's first watermarks, so a replay cannot loop."""

    def __init__(
        self,
        broker: Broker,
        topic: str,
        watermarks: Mapping[Partition, Watermarks],
        letter_filter: LetterFilter,
        chosen: Sequence[Position] | None,
    ) -> None:
        self._broker, self._filter = broker, letter_filter
        self.watermarks = watermarks
        self._is_whole_topic = chosen is None
        self._chosen: defaultdict[Partition, set[int]] = defaultdict(set)
        for position in chosen or ():
            self._chosen[Partition(topic, position.partition)].add(parse_offset(broker, position.offset))
        self.total = record_count(watermarks) if chosen is None else sum(map(len, self._chosen.values()))

    async def chunks(self) -> AsyncIterator[Chunk]:
        read = self._read_all if self._is_whole_topic else self._read_chosen
        for partition in self.watermarks if self._is_whole_topic else sorted(self._chosen):
            async for chunk in read(partition):
                yield chunk._replace(letters=list(filter(self._filter.matches, chunk.letters)))

    async def _read_all(self, partition: Partition) -> AsyncIterator[Chunk]:
        marks = self.watermarks[partition]
        bounds = await filtered_range(self._broker, partition, marks, self._filter)
        position, unscanned = bounds.start, marks.end - marks.start
        while position < bounds.stop:
            letters, position = await self._read_many(partition, position, bounds.stop)
            unscanned -= len(letters)
            yield Chunk(letters, len(letters))
        yield Chunk([], max(unscanned, 0))

    async def _read_chosen(self, partition: Partition) -> AsyncIterator[Chunk]:
        chosen = self._chosen[partition]
        stored = positions(self.watermarks.get(partition, Watermarks(0, 0, 0, 0)))
        wanted = sorted((position for position in chosen if position in stored), reverse=True)
        yield Chunk([], len(chosen) - len(wanted), len(chosen) - len(wanted))
        while wanted:
            letters, reached = await self._read(partition, wanted[-1], wanted[0] + 1)
            found, passed = [letter for letter in letters if letter.record.position in chosen], 0
            while wanted and wanted[-1] < reached:
                wanted.pop()
                passed += 1
            yield Chunk(found, passed, passed - len(found))

    async def _read_many(self, partition: Partition, position: int, end: int) -> tuple[list[DeadLetter], int]:
        """Join small fetches, because each chunk costs a check, a write and a ledger entry."""
        letters: list[DeadLetter] = []
        size = 0
        while position < end and len(letters) < _MIN_CHUNK_LETTERS and size < _READ_BYTES // 4:
            more, position = await self._read(partition, position, end)
            letters += more
            size += sum(record_bytes(letter.record) for letter in more)
        return letters, position

    async def _read(self, partition: Partition, position: int, end: int) -> tuple[list[DeadLetter], int]:
        fetched = await self._broker.read(partition, position, max_bytes=_READ_BYTES)
        if fetched.next_position <= position:
            raise Unavailable(
                f"Partition {partition.number} of {partition.topic} ends early: "
                "a transaction may be open on it. Run the replay again for what is left."
            )
        letters = [DeadLetter.of(partition, record) for record in fetched.records if record.position < end]
        return letters, fetched.next_position


@dataclass(frozen=True)
class ReplayContext:
    """The services and settings of a job, as they were when it began."""

    broker: Broker
    ledger: Ledger
    monitor: Monitor
    settings: DeadLetterSettings
    topic_settings: DeadLetterTopicSettings
    recheck: Recheck


class Triage:
    """Turns each letter into a ReplayRecord, or counts in the report why it is skipped."""

    def __init__(self, context: ReplayContext, request: ReplayRequest, report: ReplayReport) -> None:
        self._context, self._request, self._report = context, request, report
        self._seen = LetterIdSet()

    async def select(self, letters: Sequence[DeadLetter]) -> AsyncIterator[list[ReplayRecord]]:
        """Yield batches of the records to send, in the order of their letters."""
        records: list[ReplayRecord] = []
        for letter in letters:
            self._report.matched += 1
            replay_record = await self._prepare(letter)
            if isinstance(replay_record, Skip):
                self._report.skipped[replay_record] += 1
                continue
            records.append(replay_record)
            if letter.pointer:
                # A pointer is small, but its event is large. Do not keep many in memory.
                yield await self._recheck(records)
                records = []
        yield await self._recheck(records)

    async def _prepare(self, letter: DeadLetter) -> ReplayRecord | Skip:
        identity, record, source = letter.identity, letter.record, letter.why.topic
        settings = self._context.topic_settings
        if not self._request.force and self._context.ledger.has(settings.topic, identity):
            return Skip.ALREADY_REPLAYED
        if identity in self._seen:
            return Skip.DUPLICATE
        if retry_count(record.headers) >= self._context.settings.max_retries:
            return Skip.RETRY_LIMIT
        destination = settings.retry_topic or (source if source in settings.sources else None)
        if destination is None:
            return Skip.NO_DESTINATION
        event = await self._read_source(letter) if letter.pointer else record
        if event is None:
            return Skip.SOURCE_GONE
        self._seen.add(identity)
        headers = without_errors(event.headers, None if letter.pointer else letter.why.writer)
        return ReplayRecord(letter, identity, Record(0, None, event.key, event.value, headers), destination)

    async def _read_source(self, letter: DeadLetter) -> Record | None:
        """Read a pointer's event, if its topic is configured and it still matches the pointer."""
        why, broker, sources = letter.why, self._context.broker, self._context.topic_settings.sources
        if why.topic not in sources or why.partition is None or why.offset is None:
            return None
        try:
            partition, position = Partition(why.topic, why.partition), broker.parse_position(why.offset)
            marks = (await broker.watermarks([why.topic])).get(partition)
            if marks is None or position not in positions(marks):
                return None
            record = await record_at(broker, partition, position)
        except BrokerDown:
            raise
        except (ValueError, BrokerError):
            return None
        return record if record is not None and points_at(letter.record.headers, record) else None

    async def _recheck(self, records: list[ReplayRecord]) -> list[ReplayRecord]:
        if not records:
            return []
        results = await asyncio.to_thread(self._context.recheck, records)
        self._report.would_pass += results.count(True)
        if self._request.include_failing:
            return records
        self._report.skipped[Skip.STILL_FAILING] += results.count(False)
        self._report.skipped[Skip.UNCHECKED] += results.count(None)
        return [replay_record for replay_record, passes in zip(records, results, strict=True) if passes]
