"""One run of `geowatch feed`: a file's rows as keyed records, and the count of what became of them."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from geowatch.brokers import Broker, BrokerSettings, ProducerRecord
from geowatch.errors import BadInput, NotFound
from geowatch.feed.events import Event, Hints, Problem
from geowatch.feed.lines import TextLines, name_of
from geowatch.feed.pipes import as_they_come, is_pipe
from geowatch.feed.publisher import publish
from geowatch.feed.reader import read_rows
from geowatch.routing import Follower, Router


@dataclass(frozen=True, slots=True)
class FeedTarget:
    broker: BrokerSettings
    topic: str
    salted_topic: str | None
    """None: do not follow the salted set."""
    partitions: int | None
    """Create the topic with so many if it is missing."""


@dataclass(slots=True)
class FeedCounts:
    published: int = 0
    """Acknowledged by the broker."""
    unkeyed: int = 0
    skipped: int = 0
    stamped: int = 0
    """Given the time of reading, for want of their own."""
    fraction: float | None = None
    """Of the file that is read, where that can be told."""


class Feeding:
    def __init__(
        self, path: Path, hints: Hints, router: Router, on_problem: Callable[[Problem], None], *, loop: bool
    ) -> None:
        self.tally = FeedCounts()
        self._path = path
        self._hints = hints
        self._router = router
        self._on_problem = on_problem
        self._loop = loop

    def records(self) -> Iterator[ProducerRecord]:
        """An event without a position goes out without a key: judging it is the validator's job."""
        for turn in count() if self._loop else (0,):
            made = 0
            for row in self._rows():
                if isinstance(row, Event):
                    key = self._router.key(row.lat, row.lon, row.entity, event_id=row.event_id)
                    made += 1
                    self.tally.stamped += row.stamped
                    yield ProducerRecord(key, row.value)
                    continue
                if turn == 0:
                    self._on_problem(row)
                if row.value is None:
                    self.tally.skipped += 1
                else:
                    self.tally.unkeyed += 1
                    made += 1
                    yield ProducerRecord(None, row.value)
            if not made:
                raise BadInput(f"{name_of(self._path)} holds no event that can be read.")

    def _rows(self) -> Iterator[Event | Problem]:
        with TextLines(self._path, self._hints.rules.max_bytes) as source:
            if self._loop and source.size is None:
                raise BadInput("--loop needs a file: a pipe can be read only once.")
            for number, row in enumerate(read_rows(source, self._hints)):
                if number % 256 == 0:
                    self.tally.fraction = source.fraction_read
                yield row
            self.tally.fraction = 1.0

    async def send(
        self, to: FeedTarget, rate: float | None, on_progress: Callable[[FeedCounts], None]
    ) -> None:
        def on_written(records: int) -> None:
            self.tally.published += records
            on_progress(self.tally)

        records: Iterator[ProducerRecord | None] = self.records()
        if is_pipe(self._path):
            records = as_they_come(self.records())
        else:
            next(self._rows(), None)  # a file that cannot be read must not leave a new topic behind
        async with to.broker.connect() as broker, contextlib.AsyncExitStack() as stack:
            await _need_topic(broker, to)
            if to.salted_topic is not None:
                follower = Follower.broker(self._router, to.topic, to.broker, salted_topic=to.salted_topic)
                stack.push_async_callback(asyncio.to_thread, follower.stop)
                await asyncio.to_thread(follower.start)
            await publish(broker, to.topic, records, rate, on_written)


async def _need_topic(broker: Broker, to: FeedTarget) -> None:
    if await broker.topics([to.topic]):
        return
    if to.partitions is None:
        raise NotFound(
            f"There is no topic {to.topic} at {broker.address}. "
            "Name another with --topic, or create it with --partitions 12."
        )
    await broker.create_topic(to.topic, to.partitions)
