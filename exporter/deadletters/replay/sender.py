"""Writes ReplayRecords to their destinations. A refused record neither blocks nor repeats the others."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from exporter.deadletters.letter import record_bytes
from exporter.deadletters.recheck import ReplayRecord
from geowatch.brokers import Broker, BrokerError, NoSuchTopic, ProducerRecord, Refused, TopicLimits
from geowatch.deadletters.writing import marked_as_repaired, replay_headers
from geowatch.keys.partitioners import murmur2_partition

MAX_BATCH = 100
"""After a crash, a later replay sends at most this many events again."""
_WRITE_BYTES = 256 << 10
_RECORD_OVERHEAD = 150
_MIN_SHARE = 1 / 64


@dataclass
class Throttle:
    """Sets a replay's rate, and lowers it while the lag on a destination grows."""

    limit: float
    tolerance: int
    """A group's lag may rise this far above its lowest since the job began."""
    share: float = 1
    _last: dict[str, int] = field(default_factory=dict)
    _lowest: dict[str, int] = field(default_factory=dict)

    @property
    def rate(self) -> float:
        return self.limit * self.share

    @property
    def batch_size(self) -> int:
        return max(1, min(MAX_BATCH, int(self.rate / 4)))

    def observe(self, lags: dict[str, int]) -> None:
        """Adjust the rate to one poll's lag of each group that reads a destination."""
        growing = any(
            lag > self._last[group] and lag > self._lowest[group] + self.tolerance
            for group, lag in lags.items()
            if group in self._last
        )
        if lags:
            self.share = max(self.share / 2, _MIN_SHARE) if growing else min(self.share * 1.5, 1)
        self._last |= lags
        self._lowest |= {group: min(lag, self._lowest.get(group, lag)) for group, lag in lags.items()}


class _Destination(NamedTuple):
    partitions: tuple[int, ...]
    max_record_bytes: int | None


@dataclass
class SendResult:
    sent: list[ReplayRecord] = field(default_factory=list)
    refused: list[ReplayRecord] = field(default_factory=list)
    error: BrokerError | None = None
    """Why the other records were neither sent nor refused."""


class Sender:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._destinations: dict[str, _Destination] = {}

    async def send(self, records: Sequence[ReplayRecord], *, dry_run: bool) -> SendResult:
        result = SendResult()
        by_partition: defaultdict[tuple[str, int], list[ReplayRecord]] = defaultdict(list)
        for record in records:
            destination = await self._destination(record.destination)
            if destination.max_record_bytes and record_bytes(record.event) > destination.max_record_bytes:
                result.refused.append(record)
            elif dry_run:
                result.sent.append(record)
            else:
                by_partition[record.destination, _partition(record, destination.partitions)].append(record)
        await asyncio.gather(
            *(self._send_partition(*target, batch, result) for target, batch in by_partition.items())
        )
        return result

    async def _destination(self, topic: str) -> _Destination:
        if topic not in self._destinations:
            found = (await self._broker.topics([topic])).get(topic)
            if found is None:
                raise NoSuchTopic(
                    f"The destination {topic} does not exist, or may not be seen. Create it first."
                )
            limits = (await self._broker.limits([topic])).get(topic, TopicLimits())
            self._destinations[topic] = _Destination(found.partitions, limits.max_record_bytes)
        return self._destinations[topic]

    async def _send_partition(
        self, topic: str, partition: int, records: list[ReplayRecord], result: SendResult
    ) -> None:
        limit = self._destinations[topic].max_record_bytes
        try:
            for batch in _split_by_size(records, min(_WRITE_BYTES, limit // 2) if limit else _WRITE_BYTES):
                await self._write(topic, partition, batch, result)
        except BrokerError as error:
            result.error = error

    async def _write(self, topic: str, partition: int, batch: list[ReplayRecord], result: SendResult) -> None:
        now = datetime.now(UTC)
        try:
            await self._broker.write(topic, [_producer_record(record, partition, now) for record in batch])
        except Refused:
            if len(batch) == 1:
                result.refused += batch
                return
            for record in batch:
                await self._write(topic, partition, [record], result)
        else:
            result.sent += batch


def _split_by_size(records: list[ReplayRecord], max_bytes: int) -> Iterator[list[ReplayRecord]]:
    """Split the records into batches that fit one request, which a broker accepts or refuses whole."""
    batch: list[ReplayRecord] = []
    size = 0
    for record in records:
        record_size = record_bytes(record.event) + _RECORD_OVERHEAD
        if batch and size + record_size > max_bytes:
            yield batch
            batch, size = [], 0
        batch.append(record)
        size += record_size
    yield batch


def _partition(record: ReplayRecord, partitions: Sequence[int]) -> int:
    """Return the event's original partition if it goes back to its source with its key. Else hash the key."""
    why, key = record.letter.why, record.event.key
    goes_back = why.topic == record.destination and not record.key_changed
    if goes_back and why.partition is not None and why.partition in partitions:
        return why.partition
    hashed = record.identity.digest.encode() if key is None else key
    return partitions[murmur2_partition(hashed, len(partitions))]


def _producer_record(record: ReplayRecord, partition: int, now: datetime) -> ProducerRecord:
    """The record gets a new timestamp. With the old one, retention could delete it before it is read."""
    own = marked_as_repaired(record.event.headers, record.repairs)
    headers = [*own, *replay_headers(record.letter.record.headers, now)]
    return ProducerRecord(record.event.key, record.event.value, headers, partition=partition)
