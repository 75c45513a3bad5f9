"""One job: pick, check, send and record, a small batch at a time.

A batch is recorded only after its destination has it. So a crash loses nothing, and the next replay
repeats at most that batch.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from dataclasses import dataclass
from datetime import UTC, datetime

from exporter.deadletters.replay import ledger as stored
from exporter.deadletters.replay.lease import ReplayLease, is_set_within
from exporter.deadletters.replay.ledger import Ledger
from exporter.deadletters.replay.report import ReplayReport, Skip
from exporter.deadletters.replay.selection import Recheck, ReplayRecord, Selection, Triage
from exporter.deadletters.replay.sender import Sender, Throttle
from exporter.monitor.service import Monitor
from geowatch.api.deadletters import Job, Position, ReplayRequest
from geowatch.brokers import Broker, BrokerError
from geowatch.config.validator import DeadLetterSettings, DeadLetterTopicSettings
from geowatch.errors import GeowatchError, Unavailable
from geowatch.text import counted, printable

log = logging.getLogger(__name__)

_QUEUE_PAUSE = 0.25
_RECORD_TRIES = 3


@dataclass(frozen=True)
class ReplayContext:
    """What a job works with, as it was when the job began."""

    broker: Broker
    ledger: Ledger
    monitor: Monitor
    settings: DeadLetterSettings
    own: DeadLetterTopicSettings
    recheck: Recheck


class Replay:
    def __init__(self, around: ReplayContext, selection: Selection, request: ReplayRequest, who: str) -> None:
        self._around, self._selection, self._request = around, selection, request
        self.job = Job(
            id=secrets.token_hex(6),
            topic=around.own.topic,
            state="running",
            dry_run=request.dry_run,
            who=who,
            started_at=datetime.now(UTC),
            why=request.why and printable(request.why),
        )
        settings = around.settings
        self.report = ReplayReport(total=selection.total)
        self._sender = Sender(around.broker)
        self._pace = Throttle(min(request.rate or settings.rate, settings.rate), settings.lag_tolerance)
        self._polled_at: float | None = None
        self._due = 0.0
        self._cancelled = asyncio.Event()

    def view(self) -> Job:
        return self.report.fill(self.job)

    def cancel(self) -> None:
        """The batch in hand is finished and recorded first."""
        self._cancelled.set()

    async def run(self) -> None:
        ending: dict[str, str] = {"state": "failed", "error": "The exporter stopped in mid-batch."}
        try:
            finished = await (self._rehearse() if self._request.dry_run else self._perform())
            ending = {"state": "done" if finished else "cancelled"}
        except GeowatchError as error:
            ending["error"] = str(error)
        except Exception:
            log.exception("replay failed")
            ending["error"] = "The exporter hit a bug: its log has the details."
        finally:
            self.job = self.job.model_copy(update=ending)

    async def _rehearse(self) -> bool:
        await self._around.ledger.read()
        return await self._work(None)

    async def _perform(self) -> bool:
        around = self._around
        async with ReplayLease(
            around.broker, around.ledger, self.job.topic, self.job.id, around.settings.lease
        ) as turn:
            while not await turn.has_come():
                self.report.waiting = True
                if await is_set_within(self._cancelled, _QUEUE_PAUSE):
                    return False
            self.report.waiting = False
            finished = await self._work(turn)
            with contextlib.suppress(BrokerError):
                await around.ledger.forget_expired(self._selection.logs, around.settings.remember_days)
            return finished

    async def _work(self, turn: ReplayLease | None) -> bool:
        """False if it was cancelled."""
        around, report = self._around, self.report
        if await around.ledger.expires():
            report.expiring_ledger = around.ledger.topic
        triage = Triage(
            around.broker,
            around.ledger,
            around.own,
            self._request,
            around.recheck,
            around.settings.max_retries,
            report,
        )
        async for chunk in self._selection.chunks():
            if self._cancelled.is_set():
                return False
            scanned = report.scanned + chunk.scanned
            report.matched += chunk.missing
            report.skipped[Skip.NOT_FOUND] += chunk.missing
            async for parcels in triage.sort(chunk.letters):
                if not await self._send(parcels, turn):
                    return False
            report.scanned = scanned
        return True

    async def _send(self, parcels: list[ReplayRecord], turn: ReplayLease | None) -> bool:
        while parcels:
            self._watch_lag()
            size = self._pace.batch if turn else len(parcels)
            batch, parcels = parcels[:size], parcels[size:]
            if turn:
                if await is_set_within(self._cancelled, self._due - time.monotonic()):
                    return False
                await turn.confirm()
                self._due = time.monotonic() + len(batch) / self._pace.rate
            await self._deliver(batch)
            self.report.scanned += len(batch)
        return True

    async def _deliver(self, batch: list[ReplayRecord]) -> None:
        delivery = await self._sender.send(batch, dry_run=self._request.dry_run)
        for parcel in delivery.sent:
            self.report.count_sent(parcel.destination, parcel.letter.event_ms)
        for letter in (parcel.letter for parcel in delivery.refused):
            offset = self._around.broker.spell_position(letter.record.position)
            self.report.count_refused(Position(partition=letter.partition.number, offset=offset))
        if delivery.sent and not self._request.dry_run:
            await self._record(delivery.sent)
        if delivery.error is not None:
            unsure = counted(len(batch) - len(delivery.sent) - len(delivery.refused), "letter")
            raise Unavailable(
                f"{delivery.error} Nothing is lost: run the replay again for what is left. "
                f"Up to {unsure} may have arrived unrecorded, and would then arrive twice."
            )

    async def _record(self, sent: list[ReplayRecord]) -> None:
        partition = sent[0].letter.partition
        entry = stored.Sent(
            job=self.job.id,
            topic=partition.topic,
            partition=partition.number,
            end=self._around.broker.spell_position(self._selection.logs[partition].end_position),
            at_ms=int(time.time() * 1000),
            who=self.job.who,
            letters=[parcel.identity for parcel in sent],
        )
        for tries in range(1, _RECORD_TRIES + 1):
            try:
                await self._around.ledger.append([(f"sent/{self.job.id}/{self.report.sent}".encode(), entry)])
                return
            except BrokerError as error:
                if tries == _RECORD_TRIES:
                    unrecorded = counted(len(sent), "letter")
                    raise Unavailable(
                        f"{error} The next replay may send the last {unrecorded} again."
                    ) from None
                await asyncio.sleep(tries)

    def _watch_lag(self) -> None:
        snapshot, destinations = self._around.monitor.snapshot, self._around.own.destinations
        if snapshot is None or snapshot.taken_at == self._polled_at:
            return
        self._polled_at = snapshot.taken_at
        watched = [snapshot.topics[name].state for name in destinations if name in snapshot.topics]
        self._pace.observe(
            {
                f"{one.topic} {group.group}": group.lag
                for one in watched
                for group in one.groups
                if group.lag is not None
            }
        )
        self.report.slowed = self._pace.share < 1
        self.report.unwatched = set(destinations) - snapshot.topics.keys()
