"""Runs one replay or dismissal: it selects, checks, sends and records letters in small batches.

A batch is recorded only after its destination has it. So a crash loses nothing, and the next replay
repeats at most that batch.
"""

import asyncio
import contextlib
import itertools
import logging
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from exporter.deadletters.letter import DeadLetter
from exporter.deadletters.recheck import ReplayRecord
from exporter.deadletters.replay import ledger as stored
from exporter.deadletters.replay.lease import ReplayLease
from exporter.deadletters.replay.report import ReplayReport, Skip
from exporter.deadletters.replay.selection import LetterSelection
from exporter.deadletters.replay.sender import Sender, Throttle
from exporter.deadletters.replay.triage import ReplayContext, Triage
from geowatch.api.deadletters import DismissRequest, Job, Position, ReplayRequest
from geowatch.brokers import BrokerError
from geowatch.errors import GeowatchError, Unavailable
from geowatch.tasks import is_set_within
from geowatch.text import counted, printable

log = logging.getLogger(__name__)

_LEASE_POLL_SECONDS = 0.25
_LEDGER_TRIES = 3
_ENTRY_LETTERS = 500


class LetterJob(ABC):
    """Goes through a selection of letters. Unless it is a dry run, it holds the topic's lease meanwhile."""

    action: str

    def __init__(
        self,
        context: ReplayContext,
        selection: LetterSelection,
        request: ReplayRequest | DismissRequest,
        who: str,
    ) -> None:
        self._context, self._selection = context, selection
        self.job = Job(
            id=secrets.token_hex(6),
            topic=context.topic_settings.topic,
            state="running",
            action=self.action,
            dry_run=request.dry_run,
            who=who,
            started_at=datetime.now(UTC),
            why=request.why and printable(request.why),
        )
        self.report = ReplayReport(
            total=selection.total, ledger=context.ledger.topic, filtered=selection.filtered
        )
        self._cancelled = asyncio.Event()
        self._entry_numbers = itertools.count(1)

    @abstractmethod
    async def _process_chunk(self, letters: Sequence[DeadLetter], lease: ReplayLease | None) -> bool:
        """Process letters of one partition, and return False if the job was cancelled."""

    def view(self) -> Job:
        return self.report.fill(self.job)

    def cancel(self) -> None:
        """Stop after the current batch has been sent and recorded."""
        self._cancelled.set()

    async def run(self) -> None:
        outcome = {"state": "failed", "error": "The exporter stopped during a batch."}
        try:
            await self._context.ledger.read_until()
            self.report.ledger_missing = not self._context.ledger.exists
            finished = await (self._dry_run() if self.job.dry_run else self._run_with_lease())
            outcome = {"state": "done" if finished else "cancelled"}
        except GeowatchError as error:
            outcome["error"] = str(error)
        except Exception:
            log.exception("%s failed", self.action)
            outcome["error"] = "The exporter hit a bug: its log has the details."
        finally:
            self.job = self.job.model_copy(update=outcome)

    async def _dry_run(self) -> bool:
        return await self._process(None)

    async def _run_with_lease(self) -> bool:
        context = self._context
        lease = ReplayLease(
            context.broker, context.ledger, self.job.topic, self.job.id, context.settings.lease
        )
        async with lease:
            while not await lease.try_acquire():
                self.report.waiting = True
                if await is_set_within(self._cancelled, _LEASE_POLL_SECONDS):
                    return False
            self.report.waiting = False
            finished = await self._process(lease)
            with contextlib.suppress(BrokerError):
                await context.ledger.forget_expired(
                    self._selection.watermarks, context.settings.remember_days
                )
            return finished

    async def _process(self, lease: ReplayLease | None) -> bool:
        """Process all letters, and return False if the job was cancelled. A dry run has no lease."""
        context, report = self._context, self.report
        # A ledger that was created by hand, or by the broker, may have the default retention.
        report.ledger_expires = bool((await context.ledger.limits()).deletes)
        async for chunk in self._selection.chunks():
            if self._cancelled.is_set():
                return False
            scanned = report.scanned + chunk.scanned
            report.matched += chunk.missing + chunk.expired
            report.skipped.update({Skip.NOT_FOUND: chunk.missing, Skip.EXPIRED: chunk.expired})
            await self._record_lost_replays(chunk.letters, lease)
            if not await self._process_chunk(chunk.letters, lease):
                return False
            report.scanned = scanned
        return True

    async def _record_lost_replays(self, letters: Sequence[DeadLetter], lease: ReplayLease | None) -> None:
        """Write again the replays that a deleted ledger held, so that other exporters know of them."""
        lost = self._context.ledger.lost_replays(self.job.topic, letters)
        if lease:
            for start in range(0, len(lost), _ENTRY_LETTERS):
                await self._record(stored.Sent, lost[start : start + _ENTRY_LETTERS])
        self.report.lost_replays += len(lost)

    async def _record(
        self, kind: type[stored.Sent | stored.Dismissed], letters: Sequence[DeadLetter], **fields: Any
    ) -> None:
        """Write one ledger entry for letters of one partition."""
        partition = letters[0].partition
        entry = kind(
            job=self.job.id,
            topic=partition.topic,
            partition=partition.number,
            end=self._context.broker.spell_position(self._selection.watermarks[partition].end_position),
            at_ms=int(time.time() * 1000),
            who=self.job.who,
            letters=[letter.identity for letter in letters],
            **fields,
        )
        key = f"{kind.__struct_config__.tag}/{self.job.id}/{next(self._entry_numbers)}".encode()
        for tries in range(1, _LEDGER_TRIES + 1):
            try:
                await self._context.ledger.append([(key, stored.encode(entry))])
                return
            except BrokerError as error:
                if tries == _LEDGER_TRIES:
                    unrecorded = counted(len(letters), "letter")
                    raise Unavailable(
                        f"{error} The last {unrecorded} may be unrecorded, and the next replay may send them."
                    ) from None
                await asyncio.sleep(tries)


class Dismiss(LetterJob):
    action = "dismiss"

    def __init__(
        self, context: ReplayContext, selection: LetterSelection, request: DismissRequest, who: str
    ) -> None:
        super().__init__(context, selection, request, who)
        self._seen = stored.LetterIdSet()

    async def _process_chunk(self, letters: Sequence[DeadLetter], lease: ReplayLease | None) -> bool:
        ledger, report, open_letters = self._context.ledger, self.report, []
        report.matched += len(letters)
        for letter in letters:
            identity = letter.identity
            if ledger.has(self.job.topic, identity):
                report.skipped[Skip.ALREADY_REPLAYED] += 1
            elif identity in self._seen:
                report.skipped[Skip.DUPLICATE] += 1
            elif ledger.dismissal(self.job.topic, identity):
                report.skipped[Skip.DISMISSED] += 1
            else:
                self._seen.add(identity)
                open_letters.append(letter)
        for start in range(0, len(open_letters), _ENTRY_LETTERS):
            batch = open_letters[start : start + _ENTRY_LETTERS]
            if lease:
                await lease.confirm()
                await self._record(stored.Dismissed, batch, why=self.job.why)
            report.dismissed += len(batch)
        return True


class Replay(LetterJob):
    action = "replay"

    def __init__(
        self, context: ReplayContext, selection: LetterSelection, request: ReplayRequest, who: str
    ) -> None:
        super().__init__(context, selection, request, who)
        self.job = self.job.model_copy(update={"repairs": request.repairs or []})
        settings = context.settings
        self._triage = Triage(context, request, self.report)
        self._sender = Sender(context.broker)
        self._throttle = Throttle(min(request.rate or settings.rate, settings.rate), settings.lag_tolerance)
        self._polled_at: float | None = None
        self._next_batch_at = 0.0

    async def _dry_run(self) -> bool:
        finished = await super()._dry_run()
        if finished:
            await self._triage.propose()
        return finished

    async def _process_chunk(self, letters: Sequence[DeadLetter], lease: ReplayLease | None) -> bool:
        async for records in self._triage.select(letters):
            if not await self._send(records, lease):
                return False
        return True

    async def _send(self, records: list[ReplayRecord], lease: ReplayLease | None) -> bool:
        while records:
            self._watch_lag()
            size = self._throttle.batch_size if lease else len(records)
            batch, records = records[:size], records[size:]
            if lease:
                if await is_set_within(self._cancelled, self._next_batch_at - time.monotonic()):
                    return False
                await lease.confirm()
                self._next_batch_at = time.monotonic() + len(batch) / self._throttle.rate
            await self._deliver(batch)
            self.report.scanned += len(batch)
        return True

    async def _deliver(self, batch: list[ReplayRecord]) -> None:
        result = await self._sender.send(batch, dry_run=self.job.dry_run)
        for record in result.sent:
            self.report.count_sent(record.destination, record.letter.event_ms, repaired=bool(record.repairs))
        for letter in (record.letter for record in result.refused):
            offset = self._context.broker.spell_position(letter.record.position)
            self.report.count_refused(Position(partition=letter.partition.number, offset=offset))
        if result.sent and not self.job.dry_run:
            await self._record_sent(result.sent)
        if result.error is not None:
            unsure = counted(len(batch) - len(result.sent) - len(result.refused), "letter")
            raise Unavailable(
                f"{result.error} Nothing is lost: run the replay again for what is left. "
                f"Up to {unsure} may have arrived without a ledger entry, and would then arrive twice."
            )

    async def _record_sent(self, sent: list[ReplayRecord]) -> None:
        repaired = {index: ",".join(record.repairs) for index, record in enumerate(sent) if record.repairs}
        repairs = [repair.model_dump(mode="json") for repair in self.job.repairs] if repaired else []
        letters = [record.letter for record in sent]
        await self._record(
            stored.Sent, letters, repairs=repairs or msgspec.UNSET, repaired=repaired or msgspec.UNSET
        )

    def _watch_lag(self) -> None:
        snapshot, destinations = self._context.monitor.snapshot, self._context.topic_settings.destinations
        if snapshot is None or snapshot.taken_at == self._polled_at:
            return
        self._polled_at = snapshot.taken_at
        watched = [snapshot.topics[name].outline for name in destinations if name in snapshot.topics]
        self._throttle.observe(
            {
                f"{state.topic} {group.group}": group.lag
                for state in watched
                for group in state.groups
                if group.lag is not None
            }
        )
        self.report.slowed = self._throttle.share < 1
        self.report.unwatched = set(destinations) - snapshot.topics.keys()
