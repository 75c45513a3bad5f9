"""Follows, creates and writes a compacted topic. The salted set and the replay ledger are stored in one."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from geowatch.brokers.errors import BrokerDown, BrokerError, NoSuchTopic
from geowatch.brokers.interface import READ_BYTES, Broker
from geowatch.brokers.types import Partition, ProducerRecord, Record, TopicLimits

_RETRY_SECONDS = 0.1
_MISSING_TOPIC_POLL_SECONDS = 0.5


class CompactedLog(ABC):
    """Reads a topic's partition 0, whose order is the same for every reader, into a subclass's state.

    The state is kept while the topic is missing, because a topic can be invisible for a moment.
    """

    atomic = True
    """Whether a failed read changes nothing. If False, each fetch is applied at once, to save memory."""
    fetch_bytes = READ_BYTES
    retry_seconds = 15

    def __init__(self, broker: Broker, topic: str) -> None:
        self.topic = topic
        self.exists: bool | None = None
        """None until the first `catch_up` has succeeded."""
        self.up_to_date = False
        """Whether the last `catch_up` reached the end of the topic."""
        self._broker, self._partition = broker, Partition(topic, 0)
        self._topic_id: str | None = None
        self._position = 0
        self._lock = asyncio.Lock()

    @abstractmethod
    def _apply(self, records: Sequence[Record], start_position: int, recreated: bool) -> None:
        """Add the next records to the state. If the topic was recreated, they replace the state."""

    def _is_usable(self) -> bool:
        """Whether `read_until` may return. A subclass can wait for more, or raise an error."""
        return True

    async def catch_up(self) -> None:
        """Read everything that was written before this call."""
        async with self._lock:
            reached_end = False
            try:
                topic = (await self._broker.topics([self.topic])).get(self.topic)
                reached_end = topic is None or await self._read_to_end(topic.identity)
                self.exists = topic is not None
            finally:
                self.up_to_date = reached_end

    async def read_until(self, condition: Callable[[], bool] = lambda: True) -> None:
        """Catch up until the condition is true. It retries, as a new topic has no leader at first."""
        deadline = time.monotonic() + self.retry_seconds
        while True:
            cause = "Check the broker, and whether a transaction is open on the topic."
            try:
                await self.catch_up()
            except (NoSuchTopic, BrokerDown) as error:
                cause = str(error)
            if self._is_usable() and condition():
                return
            if time.monotonic() > deadline:
                raise BrokerDown(f"{self.topic} cannot be read to its end. {cause}")
            await asyncio.sleep(_RETRY_SECONDS)

    async def wait(self, seconds: float) -> None:
        """Return when there may be a new record or a new topic, or after `seconds`."""
        if self.exists:
            await self._broker.read(self._partition, self._position, max_bytes=1, wait=seconds)
        else:
            await asyncio.sleep(min(seconds, _MISSING_TOPIC_POLL_SECONDS))

    async def create(self) -> None:
        """Create the topic, unless the last read found it."""
        if not self.exists:
            await self._broker.create_topic(self.topic, 1, compacted=True)
            await self.read_until(lambda: bool(self.exists))

    async def write(self, entries: Sequence[tuple[bytes, bytes | None]]) -> int:
        """Write keys and values, and return the last one's position. A value of None deletes its key."""
        records = [ProducerRecord(key, value, partition=0) for key, value in entries]
        return (await self._broker.write(self.topic, records))[-1].position

    async def append(self, entries: Sequence[tuple[bytes, bytes | None]]) -> int:
        """Write and read back, so that the state also holds every earlier record of other writers."""
        position = await self.write(entries)
        await self.read_until(lambda: bool(self.exists) and self._position > position)
        return position

    async def limits(self) -> TopicLimits:
        """Return the topic's retention settings, as far as they can be read."""
        with contextlib.suppress(BrokerError):
            if self.exists:
                return (await self._broker.limits([self.topic])).get(self.topic, TopicLimits())
        return TopicLimits()

    async def _read_to_end(self, topic_id: str | None) -> bool:
        """Return False if the broker gives no more records before the end, as with an open transaction."""
        watermarks = (await self._broker.watermarks([self.topic])).get(self._partition)
        if watermarks is None:
            raise BrokerDown(f"{self.topic} does not answer: its partition may have no leader.")
        start, end = watermarks.start_position, watermarks.end_position
        recreated = len({topic_id, self._topic_id} - {None}) > 1 or end < self._position
        if recreated:
            self.up_to_date = False
        position = start if recreated else max(start, self._position)
        records: list[Record] = []

        def apply() -> None:
            nonlocal records, recreated
            self._apply(records, start, recreated)
            self._position, self._topic_id = position, topic_id or self._topic_id
            records, recreated = [], False

        while position < end:
            if not self.atomic:
                apply()
            fetched = await self._broker.read(self._partition, position, max_bytes=self.fetch_bytes)
            if fetched.next_position <= position:
                break
            records += fetched.records
            position = fetched.next_position
        apply()
        return position >= end
