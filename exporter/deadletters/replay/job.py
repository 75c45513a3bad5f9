"""Runs one replay: it selects, checks, sends and records letters in small batches.

A batch is recorded only after its destination has it. So a crash loses nothing, and the next replay
repeats at most that batch.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from datetime import UTC, datetime

from exporter.deadletters.replay import ledger as stored
from exporter.deadletters.replay.lease import ReplayLease
from exporter.deadletters.replay.report import ReplayReport, Skip
from exporter.deadletters.replay.selection import ReplayContext, ReplayRecord, Selection, Triage
from exporter.deadletters.replay.sender import Sender, Throttle
from geowatch.api.deadletters import Job, Position, ReplayRequest
from geowatch.brokers import BrokerError
from geowatch.errors import GeowatchError, Unavailable
from geowatch.tasks import is_set_within
from geowatch.text import counted, printable

log = logging.getLogger(__name__)

_LEASE_POLL_SECONDS = 0.25
_LEDGER_TRIES = 3


class Replay:
    def __init__(
        self, context: ReplayContext, selection: Selection, request: ReplayRequest, who: str
    ) -> None:
        self._context, self._selection, self._request = context, selection, request
        self.job = Job(
            id=secrets.token_hex(6),
            topic=context.topic_settings.topic,
            state="running",
            dry_run=request.dry_run,
            who=who,
            started_at=datetime.now(UTC),
            why=request.why and printable(request.why),
        )
        settings = context.settings
        self.report = ReplayReport(total=selection.total)
        self._sender = Sender(context.broker)
        self._throttle = Throttle(min(request.rate or settings.rate, settings.rate), settings.lag_tolerance)
        self._polled_at: float | None = None
        self._next_batch_at = 0.0
        self._cancelled = asyncio.Event()

    def view(self) -> Job:
        return self.report.fill(self.job)

    def cancel(self) -> None:
        """Stop after the current batch has been sent and recorded."""
        self._cancelled.set()

    async def run(self) -> None:
        outcome = {"state": "failed", "error": "The exporter stopped during a batch."}
        try:
            finished = await (self._dry_run() if self._request.dry_run else self._run_with_lease())
            outcome = {"state": "done" if finished else "cancelled"}
        except GeowatchError as error:
            outcome["error"] = str(error)
        except Exception:
            log.exception("replay failed")
            outcome["error"] = "The exporter hit a bug: its log has the details."
        finally:
            self.job = self.job.model_copy(update=outcome)

    async def _dry_run(self) -> bool:
        await self._context.ledger.read_until()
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
        if (await context.ledger.limits()).deletes:
            report.expiring_ledger = context.ledger.topic
        triage = Triage(context, self._request, report)
        async for chunk in self._selection.chunks():
            if self._cancelled.is_set():
                return False
            scanned = report.scanned + chunk.scanned
            report.matched += chunk.missing
            report.skipped[Skip.NOT_FOUND] += chunk.missing
            async for records in triage.select(chunk.letters):
                if not await self._send(records, lease):
                    return False
            report.scanned = scanned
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
        result = await self._sender.send(batch, dry_run=self._request.dry_run)
        for record in result.sent:
            self.report.count_sent(record.destination, record.letter.event_ms)
        for letter in (record.letter for record in result.refused):
            offset = self._context.broker.spell_position(letter.record.position)
            self.report.count_refused(Position(partition=letter.partition.number, offset=offset))
        if result.sent and not self._request.dry_run:
            await self._write_ledger(result.sent)
        if result.error is not None:
            unsure = counted(len(batch) - len(result.sent) - len(result.refused), "letter")
            raise Unavailable(
                f"{result.error} Nothing is lost: run the replay again for what is left. "
                f"Up to {unsure} may have arrived without a ledger entry, and would then arrive twice."
            )

    async def _write_ledger(self, sent: list[ReplayRecord]) -> None:
        partition = sent[0].letter.partition
        entry = stored.Sent(
            job=self.job.id,
            topic=partition.topic,
            partition=partition.number,
            end=self._context.broker.spell_position(self._selection.watermarks[partition].end_position),
            at_ms=int(time.time() * 1000),
            who=self.job.who,
            letters=[record.identity for record in sent],
        )
        key = f"sent/{self.job.id}/{self.report.sent}".encode()
        for tries in range(1, _LEDGER_TRIES + 1):
            try:
                await self._context.ledger.append([(key, stored.encode(entry))])
                return
            except BrokerError as error:
                if tries == _LEDGER_TRIES:
                    unrecorded = counted(len(sent), "letter")
                    raise Unavailable(
                        f"{error} The next replay may send the last {unrecorded} again."
                    ) from None
                await asyncio.sleep(tries)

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
