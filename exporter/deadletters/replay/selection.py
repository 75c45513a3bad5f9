"""Which letters go back, and where to."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import NamedTuple

from exporter.deadletters.letter import DeadLetter, LetterFilter, LetterId, weight
from exporter.deadletters.ranges import narrowed, position_of, record_at
from exporter.deadletters.replay.ledger import Ledger, LetterIdSet
from exporter.deadletters.replay.report import ReplayReport, Skip
from geowatch.api.deadletters import Position, ReplayRequest
from geowatch.brokers import Broker, BrokerDown, BrokerError, Partition, Record, Watermarks
from geowatch.config.rules import LIMIT, OUTSIDE, RULES
from geowatch.config.validator import DeadLetterTopicSettings, ValidatorSettings
from geowatch.deadletters.reading import without_errors
from geowatch.deadletters.writing import PAYLOAD_OMITTED, retry_count
from geowatch.errors import Unavailable
from geowatch.validation.checker import Checker

_LIMIT_SETTINGS = ("(max_bytes)", "(max_depth)", "(max_vertices)")
"""How a reason ends when the limit was the rules' own, and not a topic's."""


class Recheck:
    def __init__(self, settings: ValidatorSettings | None, checker: Checker | None) -> None:
        self._settings, self._checker = settings, checker

    def __call__(self, cases: Sequence[tuple[DeadLetter, Record]]) -> list[bool | None]:
        """None where passing the rules would say nothing about why the letter was written."""
        verdicts: list[bool | None] = [None] * len(cases)
        if self._settings is None or self._checker is None:
            return verdicts
        ours = [
            index
            for index, (letter, _) in enumerate(cases)
            if letter.why.writer == "geowatch" and letter.why.topic == self._settings.input_topic
        ]
        outcomes = self._checker.check([cases[index][1].value for index in ours])
        # With no workers here, a missing layer may only mean that it is configured elsewhere.
        blind = self._checker.areas is None and self._settings.workers == 0
        for index, failure in zip(ours, outcomes.failures, strict=True):
            if failure is not None:
                verdicts[index] = False
            elif _judged_by_the_rules(cases[index][0], without_areas=blind):
                verdicts[index] = True
        return verdicts


def _judged_by_the_rules(letter: DeadLetter, *, without_areas: bool) -> bool:
    if letter.rule == LIMIT:
        return (letter.why.reason or "").endswith(_LIMIT_SETTINGS)
    return letter.rule in RULES and not (letter.rule == OUTSIDE and without_areas)


_READ_BYTES = 512 << 10
_FEWEST_LETTERS = 200


class Chunk(NamedTuple):
    letters: list[DeadLetter]
    scanned: int
    missing: int = 0
    """Chosen positions that hold no letter."""


class Selection:
    """`logs` were read when the job began, so it never meets the letters that it causes itself."""

    def __init__(
        self,
        broker: Broker,
        topic: str,
        logs: Mapping[Partition, Watermarks],
        sieve: LetterFilter,
        chosen: Sequence[Position] | None,
    ) -> None:
        self._broker, self._sieve = broker, sieve
        self.logs = logs
        self._chosen: defaultdict[Partition, set[int]] | None = None
        self.total = sum(log.end - log.start for log in logs.values())
        if chosen is not None:
            self._chosen = defaultdict(set)
            for one in chosen:
                self._chosen[Partition(topic, one.partition)].add(position_of(broker, one.offset))
            self.total = sum(map(len, self._chosen.values()))

    async def chunks(self) -> AsyncIterator[Chunk]:
        for partition in self.logs if self._chosen is None else sorted(self._chosen):
            own = (
                self._all(partition)
                if self._chosen is None
                else self._some(partition, self._chosen[partition])
            )
            async for chunk in own:
                yield chunk._replace(letters=list(filter(self._sieve.passes, chunk.letters)))

    async def _all(self, partition: Partition) -> AsyncIterator[Chunk]:
        log = self.logs[partition]
        position, end = await narrowed(self._broker, partition, log, self._sieve)
        unscanned = log.end - log.start
        while position < end:
            letters, position = await self._gather(partition, position, end)
            unscanned -= len(letters)
            yield Chunk(letters, len(letters))
        yield Chunk([], max(unscanned, 0))

    async def _some(self, partition: Partition, chosen: set[int]) -> AsyncIterator[Chunk]:
        log = self.logs.get(partition, Watermarks(0, 0, 0, 0))
        wanted = sorted((one for one in chosen if log.start_position <= one < log.end_position), reverse=True)
        yield Chunk([], len(chosen) - len(wanted), len(chosen) - len(wanted))
        while wanted:
            letters, reached = await self._read(partition, wanted[-1], wanted[0] + 1)
            found, passed = [letter for letter in letters if letter.record.position in chosen], 0
            while wanted and wanted[-1] < reached:
                wanted.pop()
                passed += 1
            yield Chunk(found, passed, passed - len(found))

    async def _gather(self, partition: Partition, position: int, end: int) -> tuple[list[DeadLetter], int]:
        """A broker may give one small batch a read, and each chunk costs a check, a write and a record."""
        letters: list[DeadLetter] = []
        size = 0
        while position < end and len(letters) < _FEWEST_LETTERS and size < _READ_BYTES // 4:
            more, position = await self._read(partition, position, end)
            letters += more
            size += sum(weight(letter.record) for letter in more)
        return letters, position

    async def _read(self, partition: Partition, position: int, end: int) -> tuple[list[DeadLetter], int]:
        run = await self._broker.read(partition, position, max_bytes=_READ_BYTES)
        if run.next_position <= position:
            raise Unavailable(
                f"Partition {partition.number} of {partition.topic} ends early: "
                "a transaction may be open on it. Run the replay again for what is left."
            )
        letters = [DeadLetter.of(partition, record) for record in run.records if record.position < end]
        return letters, run.next_position


class ReplayRecord(NamedTuple):
    """An event on its way back."""

    letter: DeadLetter
    identity: LetterId
    event: Record
    """With its own headers only."""
    destination: str


class Triage:
    def __init__(
        self,
        broker: Broker,
        ledger: Ledger,
        own: DeadLetterTopicSettings,
        request: ReplayRequest,
        recheck: Recheck,
        max_retries: int,
        report: ReplayReport,
    ) -> None:
        self._broker, self._ledger, self._own, self._request = broker, ledger, own, request
        self._recheck, self._max_retries, self._report = recheck, max_retries, report
        self._met = LetterIdSet()

    async def sort(self, letters: Sequence[DeadLetter]) -> AsyncIterator[list[ReplayRecord]]:
        """The letters to send, in their order. All others are counted in the report."""
        parcels: list[ReplayRecord] = []
        for letter in letters:
            self._report.matched += 1
            parcel = await self._pack(letter)
            if isinstance(parcel, Skip):
                self._report.skipped[parcel] += 1
                continue
            parcels.append(parcel)
            if letter.pointer:
                # Its event is large, however small the letter: do not gather many.
                yield await self._checked(parcels)
                parcels = []
        yield await self._checked(parcels)

    async def _pack(self, letter: DeadLetter) -> ReplayRecord | Skip:
        identity, record, source = letter.identity, letter.record, letter.why.topic
        if not self._request.force and self._ledger.has(self._own.topic, identity):
            return Skip.ALREADY_REPLAYED
        if identity in self._met:
            return Skip.DUPLICATE
        if retry_count(record.headers) >= self._max_retries:
            return Skip.RETRY_LIMIT
        destination = self._own.retry_topic or (source if source in self._own.sources else None)
        if destination is None:
            return Skip.NO_DESTINATION
        event = await self._pointed_at(letter) if letter.pointer else record
        if event is None:
            return Skip.SOURCE_GONE
        self._met.add(identity)
        headers = without_errors(event.headers, None if letter.pointer else letter.why.writer)
        return ReplayRecord(letter, identity, Record(0, None, event.key, event.value, headers), destination)

    async def _pointed_at(self, letter: DeadLetter) -> Record | None:
        """The source record, if it is in a configured topic and still the one that the letter describes."""
        why = letter.why
        if why.topic not in self._own.sources or why.partition is None or why.offset is None:
            return None
        try:
            partition, position = Partition(why.topic, why.partition), self._broker.parse_position(why.offset)
            log = (await self._broker.watermarks([why.topic])).get(partition)
            if log is None or not log.start_position <= position < log.end_position:
                return None
            record = await record_at(self._broker, partition, position)
        except BrokerDown:
            raise
        except (ValueError, BrokerError):
            return None
        if record is None or letter.header(PAYLOAD_OMITTED) != b"%d" % len(record.value or b""):
            return None
        return (
            record if letter.header("source_timestamp") in (None, str(record.timestamp_ms).encode()) else None
        )

    async def _checked(self, parcels: list[ReplayRecord]) -> list[ReplayRecord]:
        if not parcels:
            return []
        verdicts = await asyncio.to_thread(
            self._recheck, [(parcel.letter, parcel.event) for parcel in parcels]
        )
        self._report.would_pass += verdicts.count(True)
        if self._request.include_failing:
            return parcels
        self._report.skipped[Skip.STILL_FAILING] += verdicts.count(False)
        self._report.skipped[Skip.UNCHECKED] += verdicts.count(None)
        return [parcel for parcel, passes in zip(parcels, verdicts, strict=True) if passes]
