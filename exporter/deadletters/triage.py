"""Which letters go back, and where to."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from exporter.deadletters.dialects import without_errors
from exporter.deadletters.ledger import Ledger
from exporter.deadletters.letter import DeadLetter, Identity
from exporter.deadletters.marks import Marks
from exporter.deadletters.recheck import Recheck
from exporter.deadletters.report import Report, Skip
from exporter.deadletters.settings import TopicSettings
from exporter.deadletters.spans import record_at
from exporter.validator.letters import PAYLOAD_OMITTED, retry_count
from geowatch.api.deadletters import ReplayRequest
from geowatch.brokers import Broker, BrokerDown, BrokerError, Partition, Record


class Parcel(NamedTuple):
    """An event on its way back."""

    letter: DeadLetter
    identity: Identity
    event: Record
    """With its own headers only."""
    destination: str


class Triage:
    def __init__(
        self,
        broker: Broker,
        ledger: Ledger,
        own: TopicSettings,
        request: ReplayRequest,
        recheck: Recheck,
        max_retries: int,
        report: Report,
    ) -> None:
        self._broker, self._ledger, self._own, self._request = broker, ledger, own, request
        self._recheck, self._max_retries, self._report = recheck, max_retries, report
        self._met = Marks()

    async def sort(self, letters: Sequence[DeadLetter]) -> AsyncIterator[list[Parcel]]:
        """The letters to send, in their order. All others are counted in the report."""
        parcels: list[Parcel] = []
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

    async def _pack(self, letter: DeadLetter) -> Parcel | Skip:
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
        return Parcel(letter, identity, Record(0, None, event.key, event.value, headers), destination)

    async def _pointed_at(self, letter: DeadLetter) -> Record | None:
        """The source record, if it is in a configured topic and still the one that the letter describes."""
        why = letter.why
        if why.topic not in self._own.sources or why.partition is None or why.offset is None:
            return None
        try:
            partition, position = Partition(why.topic, why.partition), self._broker.parse_position(why.offset)
            log = (await self._broker.logs([why.topic])).get(partition)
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

    async def _checked(self, parcels: list[Parcel]) -> list[Parcel]:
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
