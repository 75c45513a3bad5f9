"""The worker's main loop: poll, validate, produce, and only then commit."""

import asyncio
import logging
import pickle
import time
from collections import Counter, deque
from collections.abc import Coroutine
from typing import Any, TypeVar

from exporter.validator.messages import WorkerConfig, WorkerCounts, WorkerReport, WorkerState
from exporter.validator.worker.output import (
    OutputTopic,
    ValidatedBatch,
    as_failure,
    find_output_topics,
    produce_accepted,
)
from exporter.validator.worker.rekey import FollowingRekeyer
from geowatch.brokers import Batch, Broker, BrokerError, ConsumerOptions, ProducerRecord, Record, Refused
from geowatch.deadletters.writing import SourcePosition
from geowatch.errors import GeowatchError
from geowatch.tasks import cancel_and_wait
from geowatch.validation.checker import Checker

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
LINGER_SECONDS = 0.03
LINGER_BELOW_RECORDS = 1000
"""After a smaller poll, the next waits `LINGER_SECONDS`, because small batches cost more CPU."""
HEARTBEAT_SECONDS = 0.25
METADATA_SECONDS = 5
BISECT_SECONDS = 60
"""For this long after the broker refuses a write, writes are bisected to find the refused records."""
PAUSE_SECONDS = 30
RETRY_BACKOFF = (0.1, 2.0)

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

    def __init__(self, broker: Broker, config: WorkerConfig, member: str) -> None:
        self._broker = broker
        settings = config.settings
        self._consumer = broker.group_consumer(settings.input_topic, settings.reading_group, member)
        self._consumer.options = ConsumerOptions(settings.start)
        self._config = config
        self._applied_config: WorkerConfig | None = None
        self._rekeyer = FollowingRekeyer(config) if settings.rekey and not settings.shadow else None
        self._topics: tuple[OutputTopic, OutputTopic] | None = None
        self._metadata_due = self._bisect_until = self._paused_until = self._next_poll = 0.0
        self._stopping: asyncio.Future[None] = asyncio.Future()
        self._wake_up = asyncio.Event()
        self._state: WorkerState = "starting"
        self._error: str | None = None
        self._counts = WorkerCounts()

    def apply_config(self, config: WorkerConfig) -> None:
        """Use `config` from the next batch on. This also ends a pause."""
        self._config = config
        self._wake_up.set()

    def stop(self) -> None:
        """Make `run` return after it has finished the current batch."""
        if not self._stopping.done():
            self._stopping.set_result(None)
        self._wake_up.set()

    def report(self) -> WorkerReport:
        counts, self._counts = self._counts, WorkerCounts()
        rekeyer = self._rekeyer
        error = self._error or (rekeyer.problem if rekeyer else None)
        applied_serial = self._applied_config.serial if self._applied_config else None
        return WorkerReport(self._state, error, counts, rekeyer.version if rekeyer else None, applied_serial)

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
        batches = await self._unless_stopped(self._poll())
        if batches is None:
            return
        if batches:
            await self._deliver(await self._validate(batches))
        else:
            await self._consumer.produce_and_commit({})
        # After a pause the same records are polled again. An empty poll does not show that they now pass.
        if batches or self._state != "paused" or time.monotonic() > self._paused_until:
            self._state, self._error = "running", None

    async def _poll(self) -> list[Batch]:
        await self._load_config()
        if not self._config.settings.shadow and time.monotonic() >= self._metadata_due:
            self._topics = await find_output_topics(self._broker, self._config.settings)
            self._metadata_due = time.monotonic() + METADATA_SECONDS
        if self._rekeyer is not None:
            await self._rekeyer.ready()
        await asyncio.sleep(max(0, self._next_poll - time.monotonic()))
        batches = await self._consumer.poll(POLL_SECONDS)
        if sum(len(batch.records) for batch in batches) < LINGER_BELOW_RECORDS:
            self._next_poll = time.monotonic() + LINGER_SECONDS
        return batches

    async def _load_config(self) -> None:
        self._wake_up.clear()
        config, previous = self._config, self._applied_config
        if config is previous:
            return
        if previous is not None and previous.pickled_areas == config.pickled_areas:
            areas = self._checker.areas
        else:
            areas = await asyncio.to_thread(pickle.loads, config.pickled_areas)
        settings, rekey = config.settings, self._rekeyer is not None
        entity_field = config.entity_field if rekey else None
        self._checker: Checker = Checker(settings, areas, entities=rekey, entity_field=entity_field)
        self._breaker = Breaker(None if settings.shadow else settings.breaker_share, settings.breaker_window)
        self._applied_config = config

    async def _validate(self, batches: list[Batch]) -> ValidatedBatch:
        """Validate records, with heartbeats between steps.

        Slow geometry would otherwise exceed the session timeout, and the same batch would be polled forever.
        """
        heartbeat_at = time.monotonic()
        steps = self._checker.in_steps([record.value for polled in batches for record in polled.records])
        for partial in steps:
            outcomes = partial
            if time.monotonic() - heartbeat_at >= HEARTBEAT_SECONDS:
                await self._consumer.heartbeat()
                heartbeat_at = time.monotonic()
        return ValidatedBatch(batches, outcomes)

    async def _deliver(self, batch: ValidatedBatch) -> None:
        self._check_breaker(batch)
        try:
            if self._topics is None:
                await self._consumer.produce_and_commit({})
            else:
                await self._produce_and_commit(batch, *self._topics)
        except BrokerError as error:
            self._counts.delivery_errors += 1
            if isinstance(error, Refused):
                self._bisect_until = time.monotonic() + BISECT_SECONDS
            raise
        self._breaker.record(len(batch), len(batch.failures))
        self._counts += batch.count_outcomes()

    async def _produce_and_commit(self, batch: ValidatedBatch, output: OutputTopic, dlq: OutputTopic) -> None:
        copies = batch.copies(output)
        if self._rekeyer is not None:
            batch.rekeyed = self._rekeyer.apply(copies, batch.outcomes, output)
        valid = batch.valid(copies)
        letters = [batch.letter(index, dlq, self._source) for index in batch.failures]
        within_limits = output.is_within_limit(valid) and dlq.is_within_limit(letters)
        if within_limits and time.monotonic() >= self._bisect_until:
            await self._consumer.produce_and_commit({output.topic: valid, dlq.topic: letters})
        else:
            await self._produce_bisecting(batch, copies, output, dlq)
            await self._consumer.produce_and_commit({})

    async def _produce_bisecting(
        self, batch: ValidatedBatch, copies: list[ProducerRecord], output: OutputTopic, dlq: OutputTopic
    ) -> None:
        """Write a refused event as a dead letter, and a refused letter as a pointer. If that fails, raise."""
        valid = {index: copy for index, copy in enumerate(copies) if index not in batch.failures}
        refused = await produce_accepted(self._consumer, output.topic, valid)
        batch.failures |= {index: as_failure(refusal) for index, refusal in refused.items()}
        self._check_breaker(batch)
        letters = {index: batch.letter(index, dlq, self._source) for index in sorted(batch.failures)}
        unsent = await produce_accepted(self._consumer, dlq.topic, letters)
        batch.pointers.update(unsent)
        if unsent:
            pointers = [batch.letter(index, dlq, self._source) for index in unsent]
            await self._consumer.produce(dlq.topic, pointers)

    def _check_breaker(self, batch: ValidatedBatch) -> None:
        if reason := self._breaker.trip_reason(len(batch), len(batch.failures)):
            [(rule, _)] = Counter(failure.rule for failure in batch.failures.values()).most_common(1)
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
