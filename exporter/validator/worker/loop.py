"""The worker's main loop: poll, validate, produce, and only then commit."""

import asyncio
import logging
import pickle
import time
from collections import Counter, deque
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any, TypeVar

from exporter.validator.messages import WorkerConfig, WorkerCounts, WorkerReport, WorkerState
from exporter.validator.worker.handover import Rekeying
from exporter.validator.worker.journal import CrashJournal
from exporter.validator.worker.output import (
    OutputTopic,
    ValidatedBatch,
    find_output_topics,
)
from geowatch.brokers import Broker, BrokerError, Record
from geowatch.brokers.columns import HeaderList, PolledColumns
from geowatch.deadletters.writing import WORKER_DIED, SourcePosition
from geowatch.errors import GeowatchError
from geowatch.tasks import cancel_and_wait
from geowatch.validation.checker import Checker
from geowatch.validation.outcomes import Outcomes
from geowatch.validation.rules import Failure

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
LINGER_SECONDS = 0.03
LINGER_BELOW_RECORDS = 1000
"""After a smaller poll, the next waits `LINGER_SECONDS`, because small batches cost more CPU."""
HEARTBEAT_SECONDS = 0.25
METADATA_SECONDS = 5
PAUSE_SECONDS = 30
RETRY_BACKOFF = (0.1, 2.0)

_WORKERS_DIED = Failure(WORKER_DIED, "two workers crashed or hung while they checked this event")

Result = TypeVar("Result")


class Breaker:
    """Pauses the validator when too many recent events fail. It checks a batch before anything is written."""

    def __init__(self, share: float | None, window: int) -> None:
        self._share, self._window = share, window
        self._batches: deque[tuple[int, int]] = deque()
        self._events = self._rejected = 0

    def trip_reason(self, events: int, rejected: int) -> str | None:
        """Return why the batch trips the breaker, or None. A batch within the limit always passes."""
        if self._share is None or rejected <= self._share * events:
            return None
        events, rejected = events + self._events, rejected + self._rejected
        if rejected <= self._share * max(events, self._window):
            return None
        return f"{rejected:,} of the last {events:,} events fail, over the limit of {self._share * 100:g}%"

    def record(self, events: int, rejected: int) -> None:
        if not events:
            return
        self._batches.append((events, rejected))
        self._events, self._rejected = self._events + events, self._rejected + rejected
        while self._events - self._batches[0][0] >= self._window:
            events, rejected = self._batches.popleft()
            self._events, self._rejected = self._events - events, self._rejected - rejected


class BreakerTripped(GeowatchError):
    """Too many events fail, so the batch is not written."""


class WorkerLoop:
    """Validates the partitions that the group assigns to this worker.

    After an error it rewinds and retries.
    """

    def __init__(
        self, broker: Broker, config: WorkerConfig, member: str, journal: CrashJournal | None = None
    ) -> None:
        self._broker, self._journal = broker, journal or CrashJournal()
        settings = config.settings
        self._consumer = broker.group_consumer(settings.input_topic, settings.reading_group, member)
        self._consumer.options = replace(
            config.consumer_options, bounded_reads=self._journal.predecessor_ran_out_of_memory
        )
        self._config = config
        self._applied_config: WorkerConfig | None = None
        self._rekeyer = Rekeying(broker, self._consumer, config) if settings.rewrites_keys else None
        self._topics: tuple[OutputTopic, OutputTopic] | None = None
        self._metadata_due = self._paused_until = self._next_poll = self._heartbeat_at = 0.0
        self._pause_rule: str | None = None
        self._stopping: asyncio.Future[None] = asyncio.Future()
        self._wake_up = asyncio.Event()
        self._state: WorkerState = "starting"
        self._error: str | None = None
        self._notice: str | None = None
        self._counts = WorkerCounts()

    def apply_config(self, config: WorkerConfig) -> None:
        """Use `config` from the next batch on. This also ends a pause."""
        self._config = config
        self._wake_up.set()

    @property
    def loaded_config(self) -> WorkerConfig | None:
        """The config in use, or None while a newer one is still to be loaded."""
        return self._applied_config if self._applied_config is self._config else None

    def stop(self) -> None:
        """Make `run` return after it has finished the current batch."""
        if not self._stopping.done():
            self._stopping.set_result(None)
        self._wake_up.set()

    def report(self) -> WorkerReport:
        counts, self._counts = self._counts, WorkerCounts()
        counts.count_events(self._consumer.take_events())
        rekeyer = self._rekeyer
        error = self._error or (rekeyer.problem if rekeyer else None) or self._consumer.notice
        pause_rule = self._pause_rule if self._state == "paused" else None
        applied_serial = self._applied_config.serial if self._applied_config else None
        return WorkerReport(
            self._state, error, counts, rekeyer.version if rekeyer else None, applied_serial, pause_rule
        )

    async def run(self) -> None:
        shortest, longest = RETRY_BACKOFF
        backoff = shortest
        try:
            while not self._stopping.done():
                try:
                    await self._process_batch()
                    backoff = shortest
                except BreakerTripped as error:
                    await self._rewind_and_wait("paused", error, PAUSE_SECONDS)
                except GeowatchError as error:
                    self._metadata_due = 0
                    await self._rewind_and_wait("waiting", error, backoff)
                    backoff = min(2 * backoff, longest)
        finally:
            await self._consumer.close()
            if self._rekeyer is not None:
                await self._rekeyer.close()

    async def _process_batch(self) -> None:
        polled = await self._unless_stopped(self._poll())
        if polled is None:
            return
        if polled:
            await self._deliver(await self._validate(polled))
        else:
            await self._consumer.produce_and_commit({})
        # After a pause the same records are polled again. An empty poll does not show that they now pass.
        if polled or self._state != "paused" or time.monotonic() > self._paused_until:
            self._state, self._error = "running", None
        if (notice := self._consumer.notice) != self._notice:
            self._notice = notice
            log.warning("%s", notice) if notice else log.info("the quota no longer slows the validator")

    async def _poll(self) -> PolledColumns:
        await self._load_config()
        if not self._config.settings.shadow and time.monotonic() >= self._metadata_due:
            self._topics = await find_output_topics(self._broker, self._config.settings)
            self._metadata_due = time.monotonic() + METADATA_SECONDS
        if self._rekeyer is not None and self._topics is not None:
            await self._rekeyer.prepare(self._config, self._topics[0])
        await asyncio.sleep(max(0, self._next_poll - time.monotonic()))
        polled = await self._consumer.poll_columns(POLL_SECONDS)
        self._heartbeat_at = time.monotonic()
        if len(polled) < LINGER_BELOW_RECORDS:
            self._next_poll = time.monotonic() + LINGER_SECONDS
        return polled if self._rekeyer is None else await self._rekeyer.select(polled, self._validate)

    async def _load_config(self) -> None:
        self._wake_up.clear()
        config, previous = self._config, self._applied_config
        if config is previous:
            return
        if previous is not None and previous.pickled_areas == config.pickled_areas:
            areas = self._checker.areas
        else:
            areas = await asyncio.to_thread(pickle.loads, config.pickled_areas)
        settings = config.settings
        rekey = settings.rekey and not settings.shadow
        entity_field = config.entity_field if rekey else None
        self._checker: Checker = Checker(
            settings, areas, entities=rekey, entity_field=entity_field, registry=config.registry
        )
        self._breaker = Breaker(None if settings.shadow else settings.breaker_share, settings.breaker_window)
        self._applied_config = config

    async def _validate(self, polled: PolledColumns) -> ValidatedBatch:
        """Validate a poll. The events that were in hand when a worker died are first checked one by one."""
        journal, values, headers = self._journal, polled.values, polled.headers
        culprits = set()
        for event, row in journal.suspects(polled):
            if journal.is_culprit(event):
                culprits.add(row)
            else:
                with journal.checking(event):
                    await self._check([values[row]], [headers[row]])
        if culprits:
            values = [None if row in culprits else value for row, value in enumerate(values)]
            headers = [None if row in culprits else own for row, own in enumerate(headers)]
        with journal.checking(polled):
            outcomes = await self._check(values, headers)
        batch = ValidatedBatch(polled, outcomes, pass_tombstones=self._config.settings.tombstones == "pass")
        batch.failures |= dict.fromkeys(culprits, _WORKERS_DIED)
        return batch

    async def _check(self, values: list[bytes | None], headers: list[HeaderList]) -> Outcomes:
        """Check records, with heartbeats between steps.

        Slow geometry would otherwise exceed the session timeout, and the same batch would be polled forever.
        """
        checker = self._checker
        for partial in checker.in_steps(values, headers if checker.decoder.reads_binary else None):
            outcomes = partial
            if time.monotonic() - self._heartbeat_at >= HEARTBEAT_SECONDS:
                await self._consumer.heartbeat()
                self._heartbeat_at = time.monotonic()
        return outcomes

    async def _deliver(self, batch: ValidatedBatch) -> None:
        self._check_breaker(batch)
        try:
            if self._topics is not None:
                await self._produce(batch, *self._topics)
            await self._consumer.produce_and_commit({})
        except BrokerError:
            self._counts.delivery_errors += 1
            for partition in batch.polled.counts():
                self._counts.count_error(partition, "delivery")
            raise
        self._journal.committed(batch.polled)
        self._breaker.record(len(batch), len(batch.failures))
        self._counts += batch.count_outcomes()

    async def _produce(self, batch: ValidatedBatch, output: OutputTopic, dlq: OutputTopic) -> None:
        """Write a refused event as a dead letter, and a refused letter as a pointer. If that fails, raise."""
        copies = batch.copies(output)
        if self._rekeyer is not None:
            batch.rekeyed = self._rekeyer.apply(copies, batch)
        if refusals := await self._consumer.produce_columns(output.topic, copies):
            self._counts.delivery_errors += 1
            batch.refuse(refusals)
            self._check_breaker(batch)
        failed = sorted(batch.failures)
        letters = [batch.letter(index, dlq, self._source) for index in failed]
        if unsent := [failed[at] for at in sorted(await self._consumer.produce_accepted(dlq.topic, letters))]:
            batch.pointers.update(unsent)
            await self._consumer.produce(
                dlq.topic, [batch.letter(index, dlq, self._source) for index in unsent]
            )

    def _check_breaker(self, batch: ValidatedBatch) -> None:
        if reason := self._breaker.trip_reason(len(batch), len(batch.failures)):
            [(rule, _)] = Counter(failure.rule for failure in batch.failures.values()).most_common(1)
            self._pause_rule = rule
            self._paused_until = time.monotonic() + 2 * PAUSE_SECONDS
            raise BreakerTripped(
                f"The breaker is open: {reason}, mostly by {rule}. Nothing is committed. "
                "Fix the rules or the areas, or raise breaker_share, and reload."
            )

    def _source(self, partition: int, record: Record) -> SourcePosition:
        offset = str(self._broker.spell_position(record.position))
        return SourcePosition(self._config.settings.input_topic, partition, offset)

    async def _rewind_and_wait(self, state: WorkerState, error: GeowatchError, seconds: float) -> None:
        self._state, self._error = state, str(error)
        log.warning("validator %s", state, extra={"error": self._error})
        await self._consumer.rewind()
        await self._unless_stopped(self._wake_up.wait(), seconds)

    async def _unless_stopped(
        self, job: Coroutine[Any, Any, Result], seconds: float | None = None
    ) -> Result | None:
        task = asyncio.create_task(job)
        either: list[asyncio.Future[Any]] = [task, self._stopping]
        await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        await cancel_and_wait([task])
        return None if task.cancelled() else task.result()
