"""One worker's round: take, check, write, and only then commit."""

import asyncio
import logging
import pickle
import time
from collections import Counter, deque
from collections.abc import Coroutine
from typing import Any, TypeVar

from exporter.validator.messages import State, WorkerConfig, WorkerCounts, WorkerReport
from exporter.validator.worker.output import (
    OutputTopic,
    ValidatedBatch,
    as_failure,
    find_output_topics,
    write_what_fits,
)
from exporter.validator.worker.rekey import Rekeying
from geowatch.brokers import Batch, Broker, BrokerError, ProducerRecord, Record, Refused
from geowatch.deadletters.writing import SourcePosition
from geowatch.errors import GeowatchError
from geowatch.validation.checker import Checker


class Breaker:
    """Judges a batch together with those just before it, before any of its outcomes is written."""

    def __init__(self, share: float | None, window: int) -> None:
        self._share, self._window = share, window
        self._passed: deque[tuple[int, int]] = deque()
        self._events = self._rejected = 0

    def objection(self, events: int, rejected: int) -> str | None:
        """Why the batch must wait. One that is within the limit by itself always passes."""
        if self._share is None or rejected <= self._share * events:
            return None
        events, rejected = events + self._events, rejected + self._rejected
        if rejected <= self._share * max(events, self._window):
            return None
        return f"{rejected:,} of the last {events:,} events fail, over the limit of {self._share * 100:g}%"

    def passed(self, events: int, rejected: int) -> None:
        if not events:
            return
        self._passed.append((events, rejected))
        self._events, self._rejected = self._events + events, self._rejected + rejected
        while self._events - self._passed[0][0] >= self._window:
            events, rejected = self._passed.popleft()
            self._events, self._rejected = self._events - events, self._rejected - rejected


log = logging.getLogger(__name__)

TAKE_WAIT = 0.5
LINGER = 0.03
FULL_ENOUGH = 1000
"""After a take of fewer records, the next comes no sooner than `LINGER` later: tiny batches are dear."""
HOLD_SECONDS = 0.25
OUTLETS_SECONDS = 5
WARY_SECONDS = 60
"""How long after a refusal each write is made ready to find the records at fault."""
PAUSE_SECONDS = 30
RETRY_PAUSES = (0.1, 2.0)

Result = TypeVar("Result")


class BreakerTripped(GeowatchError):
    """The breaker holds a batch back."""


class WorkerLoop:
    def __init__(self, broker: Broker, orders: WorkerConfig, member: str) -> None:
        self._broker = broker
        self._consumer = broker.group_consumer(
            orders.settings.input_topic, orders.settings.reading_group, member
        )
        self._orders = orders
        self._obeyed: WorkerConfig | None = None
        self._rekeying = Rekeying(orders) if orders.settings.rekey and not orders.settings.shadow else None
        self._outlets: tuple[OutputTopic, OutputTopic] | None = None
        self._outlets_due = self._wary_until = self._paused_until = self._next_take = 0.0
        self._stopping: asyncio.Future[None] = asyncio.Future()
        self._news = asyncio.Event()
        self._state: State = "starting"
        self._error: str | None = None
        self._tally = WorkerCounts()

    def order(self, orders: WorkerConfig) -> None:
        """They take effect between two batches, and end a pause."""
        self._orders = orders
        self._news.set()

    def stop(self) -> None:
        """`run` returns once the batch in hand is settled."""
        if not self._stopping.done():
            self._stopping.set_result(None)
        self._news.set()

    def report(self) -> WorkerReport:
        tally, self._tally = self._tally, WorkerCounts()
        rekeying = self._rekeying
        error = self._error or (rekeying.problem if rekeying else None)
        obeyed = self._obeyed.serial if self._obeyed else None
        return WorkerReport(self._state, error, tally, rekeying.version if rekeying else None, obeyed)

    async def run(self) -> None:
        shortest, longest = RETRY_PAUSES
        pause = shortest
        try:
            while not self._stopping.done():
                try:
                    await self._round()
                    pause = shortest
                except BreakerTripped as objection:
                    await self._rest("paused", objection, PAUSE_SECONDS)
                except GeowatchError as error:
                    self._outlets_due = 0
                    await self._rest("waiting", error, pause)
                    pause = min(2 * pause, longest)
        finally:
            await self._consumer.close()
            if self._rekeying is not None:
                await self._rekeying.close()

    async def _round(self) -> None:
        batches = await self._unless_stopped(self._take())
        if batches is None:
            return
        if batches:
            await self._deliver(await self._check(batches))
        else:
            await self._consumer.produce_and_commit({})
        # After a pause the same records come again, and only they can show that all is well.
        if batches or self._state != "paused" or time.monotonic() > self._paused_until:
            self._state, self._error = "running", None

    async def _take(self) -> list[Batch]:
        await self._obey()
        if not self._orders.settings.shadow and time.monotonic() >= self._outlets_due:
            self._outlets = await find_output_topics(self._broker, self._orders.settings)
            self._outlets_due = time.monotonic() + OUTLETS_SECONDS
        if self._rekeying is not None:
            await self._rekeying.ready()
        await asyncio.sleep(max(0, self._next_take - time.monotonic()))
        batches = await self._consumer.poll(TAKE_WAIT)
        if sum(len(batch.records) for batch in batches) < FULL_ENOUGH:
            self._next_take = time.monotonic() + LINGER
        return batches

    async def _obey(self) -> None:
        self._news.clear()
        orders, before = self._orders, self._obeyed
        if orders is before:
            return
        same_layer = before is not None and before.layer == orders.layer
        areas = self._checker.areas if same_layer else await asyncio.to_thread(pickle.loads, orders.layer)
        settings, rekey = orders.settings, self._rekeying is not None
        entity_field = orders.entity_field if rekey else None
        self._checker: Checker = Checker(settings, areas, entities=rekey, entity_field=entity_field)
        self._breaker = Breaker(None if settings.shadow else settings.breaker_share, settings.breaker_window)
        self._obeyed = orders

    async def _check(self, batches: list[Batch]) -> ValidatedBatch:
        """Hard shapes can outlast the group's patience, and the batch would then come again for ever."""
        held_at = time.monotonic()
        steps = self._checker.in_steps([record.value for batch in batches for record in batch.records])
        for so_far in steps:
            outcomes = so_far
            if time.monotonic() - held_at >= HOLD_SECONDS:
                await self._consumer.heartbeat()
                held_at = time.monotonic()
        return ValidatedBatch(batches, outcomes)

    async def _deliver(self, consignment: ValidatedBatch) -> None:
        self._ask_breaker(consignment)
        try:
            if self._outlets is None:
                await self._consumer.produce_and_commit({})
            else:
                await self._settle(consignment, *self._outlets)
        except BrokerError as error:
            self._tally.delivery_errors += 1
            if isinstance(error, Refused):
                self._wary_until = time.monotonic() + WARY_SECONDS
            raise
        self._breaker.passed(len(consignment), len(consignment.failures))
        self._tally += consignment.tally()

    async def _settle(self, consignment: ValidatedBatch, output: OutputTopic, dlq: OutputTopic) -> None:
        copies = consignment.copies(output)
        if self._rekeying is not None:
            consignment.rekeyed = self._rekeying.apply(copies, consignment.outcomes, output)
        fit = consignment.fit(copies)
        letters = [consignment.letter(index, dlq, self._source) for index in consignment.failures]
        if time.monotonic() >= self._wary_until and output.surely_takes(fit) and dlq.surely_takes(letters):
            await self._consumer.produce_and_commit({output.topic: fit, dlq.topic: letters})
        else:
            await self._write_warily(consignment, copies, output, dlq)
            await self._consumer.produce_and_commit({})

    async def _write_warily(
        self, consignment: ValidatedBatch, copies: list[ProducerRecord], output: OutputTopic, dlq: OutputTopic
    ) -> None:
        """A refused event becomes a letter, and a refused letter a pointer. A refused pointer is an error."""
        fit = {index: copy for index, copy in enumerate(copies) if index not in consignment.failures}
        refused = await write_what_fits(self._consumer, output.topic, fit)
        consignment.failures |= {index: as_failure(refusal) for index, refusal in refused.items()}
        self._ask_breaker(consignment)
        letters = {
            index: consignment.letter(index, dlq, self._source) for index in sorted(consignment.failures)
        }
        unsent = await write_what_fits(self._consumer, dlq.topic, letters)
        consignment.pointers.update(unsent)
        if unsent:
            await self._consumer.produce(
                dlq.topic, [consignment.letter(index, dlq, self._source) for index in unsent]
            )

    def _ask_breaker(self, consignment: ValidatedBatch) -> None:
        if objection := self._breaker.objection(len(consignment), len(consignment.failures)):
            [(rule, _)] = Counter(failure.rule for failure in consignment.failures.values()).most_common(1)
            self._paused_until = time.monotonic() + 2 * PAUSE_SECONDS
            raise BreakerTripped(
                f"The breaker is open: {objection}, mostly by {rule}. Nothing is committed. "
                "Mend the rules or the areas, or raise breaker_share, and reload."
            )

    def _source(self, partition: int, record: Record) -> SourcePosition:
        offset = str(self._broker.spell_position(record.position))
        return SourcePosition(self._orders.settings.input_topic, partition, offset)

    async def _rest(self, state: State, error: GeowatchError, seconds: float) -> None:
        self._state, self._error = state, str(error)
        log.warning("validator %s", state, extra={"error": self._error})
        await self._consumer.rewind()
        await self._unless_stopped(self._news.wait(), seconds)

    async def _unless_stopped(
        self, job: Coroutine[Any, Any, Result], seconds: float | None = None
    ) -> Result | None:
        task = asyncio.create_task(job)
        either: list[asyncio.Future[Any]] = [task, self._stopping]
        await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        while not task.done():
            task.cancel()
            await asyncio.wait([task], timeout=1)
        return None if task.cancelled() else task.result()
