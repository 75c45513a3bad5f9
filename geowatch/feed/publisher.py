"""Publishes a file or a pipe of events to a topic, at a chosen rate."""

import asyncio
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TypeVar

from geowatch.brokers import Broker, BrokerSettings, ProducerRecord
from geowatch.errors import BadInput, NotFound
from geowatch.feed.events import Event, Hints, Problem
from geowatch.feed.lines import STANDARD_INPUT, TextLines, name_of
from geowatch.feed.reader import read_rows
from geowatch.routing import Follower, Router

TICK = 0.2
"""Seconds between writes at a set rate."""

_MAX_BATCH_RECORDS = 5000
_MAX_BATCH_BYTES = 4 << 20
_MAX_CATCH_UP_SECONDS = 2.0
_READ_AHEAD = 128
_READ_TIMEOUT = 0.05

_Item = TypeVar("_Item")


async def publish(
    broker: Broker,
    topic: str,
    records: Iterator[ProducerRecord | None],
    rate: float | None,
    on_written: Callable[[int], None],
) -> None:
    """Write the records in batches, at `rate` records a second. A None sends the current batch at once.

    Records are read just before they are written, so their keys follow a changing salted set. After a stall
    it catches up by at most two seconds of records, to avoid a burst.
    """
    size = _MAX_BATCH_RECORDS if rate is None else int(min(max(rate * TICK, 1), _MAX_BATCH_RECORDS))
    due = time.monotonic()
    while True:
        batch: list[ProducerRecord] = []
        try:
            ended = _fill(batch, records, size)
        finally:
            # If the file has an error, still send every record before the line of the error.
            if batch:
                await broker.write(topic, batch)
                on_written(len(batch))
        if ended and not batch:
            return
        if rate is not None:
            due = max(due + len(batch) / rate, time.monotonic() - _MAX_CATCH_UP_SECONDS)
        await asyncio.sleep(due - time.monotonic())


def _fill(batch: list[ProducerRecord], records: Iterator[ProducerRecord | None], size: int) -> bool:
    """Fill the batch, and return whether the records have ended. A slow pipe gets small batches."""
    deadline = time.monotonic() + TICK
    batch_bytes = 0
    for record in records:
        if record is None:
            return False
        batch.append(record)
        batch_bytes += len(record.value or b"")
        if len(batch) == size or batch_bytes >= _MAX_BATCH_BYTES or time.monotonic() > deadline:
            return False
    return True


def is_pipe(path: Path) -> bool:
    """Return whether the path can be read only once, as a pipe or a terminal can."""
    # Unlike the methods of `Path`, these never raise. Opening the file reports any problem.
    return path == STANDARD_INPUT or (
        os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    )


def read_in_thread(items: Iterator[_Item]) -> Iterator[_Item | None]:
    """Yield the items, and None whenever the next one is not ready. `items` must not contain None.

    A daemon thread reads them, because a read cannot be interrupted and `tail -f` may be idle for hours.
    """
    buffer: queue.Queue[_Item | Exception | None] = queue.Queue(_READ_AHEAD)

    def read() -> None:
        try:
            for item in items:
                buffer.put(item)
        except Exception as error:  # raised again in the caller's thread
            buffer.put(error)
        else:
            buffer.put(None)

    threading.Thread(target=read, name="pipe", daemon=True).start()
    while True:
        try:
            result = buffer.get(timeout=_READ_TIMEOUT)
        except queue.Empty:
            yield None
            continue
        if isinstance(result, Exception):
            raise result
        if result is None:
            return
        yield result


@dataclass(frozen=True, slots=True)
class FeedTarget:
    broker: BrokerSettings
    topic: str
    salted_topic: str | None
    """None: do not follow the salted set."""
    partitions: int | None
    """Create the topic with this many partitions if it is missing."""


@dataclass(slots=True)
class FeedCounts:
    published: int = 0
    """Acknowledged by the broker."""
    unkeyed: int = 0
    skipped: int = 0
    stamped: int = 0
    """Events that had no time, and got the time of reading."""
    numbered: int = 0
    """Events that got their row number as id, because the column `id` repeats."""
    fraction: float | None = None
    """The share of the file that has been read. It is None for a pipe."""


class FileFeed:
    """Turns a file's rows into keyed records, sends them, and counts the results."""

    def __init__(
        self, path: Path, hints: Hints, router: Router, on_problem: Callable[[Problem], None], *, loop: bool
    ) -> None:
        self.counts = FeedCounts()
        self._path = path
        self._hints = hints
        self._router = router
        self._on_problem = on_problem
        self._loop = loop

    def records(self) -> Iterator[ProducerRecord]:
        """Yield the records. An event without a position has no key, and is left for the validator."""
        for repeat in count() if self._loop else (0,):
            produced = 0
            for row in self._rows():
                if isinstance(row, Event):
                    key = self._router.key(row.lat, row.lon, row.entity, event_id=row.event_id)
                    produced += 1
                    self.counts.stamped += row.stamped
                    self.counts.numbered += row.numbered
                    yield ProducerRecord(key, row.value)
                    continue
                if repeat == 0:
                    self._on_problem(row)
                if row.value is None:
                    self.counts.skipped += 1
                else:
                    self.counts.unkeyed += 1
                    produced += 1
                    yield ProducerRecord(None, row.value)
            if not produced:
                raise BadInput(f"{name_of(self._path)} holds no event that can be read.")

    def _rows(self) -> Iterator[Event | Problem]:
        with TextLines(self._path, self._hints.rules.max_bytes) as source:
            if self._loop and source.size is None:
                raise BadInput("--loop needs a file: a pipe can be read only once.")
            for number, row in enumerate(read_rows(source, self._hints)):
                if number % 256 == 0:
                    self.counts.fraction = source.fraction_read
                yield row
            self.counts.fraction = 1.0

    async def send(
        self, target: FeedTarget, rate: float | None, on_progress: Callable[[FeedCounts], None]
    ) -> None:
        def on_written(records: int) -> None:
            self.counts.published += records
            on_progress(self.counts)

        records: Iterator[ProducerRecord | None] = self.records()
        if is_pipe(self._path):
            records = read_in_thread(self.records())
        else:
            next(self._rows(), None)  # a file that cannot be read must not create a topic
        async with target.broker.connect() as broker, contextlib.AsyncExitStack() as stack:
            await _ensure_topic(broker, target)
            if target.salted_topic is not None:
                follower = Follower.broker(
                    self._router, target.topic, target.broker, salted_topic=target.salted_topic
                )
                stack.push_async_callback(asyncio.to_thread, follower.stop)
                await asyncio.to_thread(follower.start)
            await publish(broker, target.topic, records, rate, on_written)


async def _ensure_topic(broker: Broker, target: FeedTarget) -> None:
    if await broker.topics([target.topic]):
        return
    if target.partitions is None:
        raise NotFound(
            f"There is no topic {target.topic} at {broker.address}. "
            "Name another with --topic, or create it with --partitions 12."
        )
    await broker.create_topic(target.topic, target.partitions)
