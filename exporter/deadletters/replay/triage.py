"""Decides which letters a replay sends, with which repairs, and to which topic."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from exporter.deadletters.letter import DeadLetter
from exporter.deadletters.ranges import parse_offset, positions, record_at
from exporter.deadletters.recheck import Checked, ReplayRecord
from exporter.deadletters.repair.coordinates import CannotRepair
from exporter.deadletters.repair.proposals import FailingSample
from exporter.deadletters.repair.repairer import Repairer
from exporter.deadletters.replay.ledger import Ledger, LetterIdSet
from exporter.deadletters.replay.report import ReplayReport, Skip
from exporter.monitor.service import Monitor
from geowatch.api.deadletters import ReplayRequest
from geowatch.brokers import Broker, BrokerDown, BrokerError, Partition, Record
from geowatch.config.validator import DeadLetterSettings, DeadLetterTopicSettings
from geowatch.deadletters.reading import points_at, without_errors
from geowatch.deadletters.writing import retry_count


@dataclass(frozen=True)
class ReplayContext:
    """The services and settings of a job, as they were when it began."""

    broker: Broker
    ledger: Ledger
    monitor: Monitor
    settings: DeadLetterSettings
    topic_settings: DeadLetterTopicSettings
    repairer: Repairer


class Triage:
    """Turns each letter into a ReplayRecord, or counts in the report why it is skipped."""

    def __init__(self, context: ReplayContext, request: ReplayRequest, report: ReplayReport) -> None:
        self._context, self._request, self._report = context, request, report
        self._seen = LetterIdSet()
        self._failing = FailingSample()
        self._replacements = {
            (replacement.partition, parse_offset(context.broker, replacement.offset)): replacement
            for replacement in request.replacements or ()
        }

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
                yield await self._keep_sendable(records)
                records = []
        yield await self._keep_sendable(records)

    async def propose(self) -> None:
        """Put in the report the repairs that would rescue the failing letters."""
        if self._failing.failing:
            self._report.proposals = await asyncio.to_thread(self._failing.proposals, self._context.repairer)

    async def _prepare(self, letter: DeadLetter) -> ReplayRecord | Skip:
        identity, record, source = letter.identity, letter.record, letter.why.topic
        settings, ledger = self._context.topic_settings, self._context.ledger
        if not self._request.force and ledger.has(settings.topic, identity):
            return Skip.ALREADY_REPLAYED
        if not self._request.force and ledger.dismissal(settings.topic, identity):
            return Skip.DISMISSED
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

    async def _keep_sendable(self, records: list[ReplayRecord]) -> list[ReplayRecord]:
        if not records:
            return []
        request, report, sendable = self._request, self._report, []
        for result in await asyncio.to_thread(self._repair_and_check, records):
            report.would_pass += result.status == "valid"
            if result.status == "unrepairable":
                report.count_unrepairable(result.reason)
            elif result.status == "valid" or request.include_failing:
                # Nothing shows that a move was right if the event still fails, and it cannot be taken back.
                sendable.append(result.unmoved or result.record)
            else:
                report.skipped[Skip.STILL_FAILING if result.status == "invalid" else Skip.UNCHECKED] += 1
            if request.dry_run:
                await self._note_for_dry_run(result)
        return sendable

    def _repair_and_check(self, records: Sequence[ReplayRecord]) -> list[Checked]:
        repairer, replaced, unrepairable = self._context.repairer, [], []
        for record in records:
            replacement = self._replacements.get(
                (record.letter.partition.number, record.letter.record.position)
            )
            try:
                replaced.append(repairer.replaced(record, replacement) if replacement else record)
            except CannotRepair as error:
                unrepairable.append(Checked(record, "unrepairable", str(error)))
        return repairer.repair_and_check(replaced, self._request.repairs or ()) + unrepairable

    async def _note_for_dry_run(self, result: Checked) -> None:
        record, example = result.record, self._report.example
        if result.status == "invalid" and not (self._request.repairs or self._replacements):
            self._failing.add(record)
        if record.repairs and (example is None or (example.still_fails and not result.reason)):
            offset = self._context.broker.spell_position(record.letter.record.position)
            self._report.example = await asyncio.to_thread(self._context.repairer.example, result, offset)
