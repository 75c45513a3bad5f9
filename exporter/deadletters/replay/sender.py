"""Writing a batch of events back, so that one that is refused costs no other its turn or a repeat."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from exporter.deadletters.letter import weight
from exporter.deadletters.replay.selection import ReplayRecord
from geowatch.brokers import Broker, BrokerError, NoSuchTopic, ProducerRecord, Refused, TopicLimits
from geowatch.deadletters.reading import REPLAYED_AT
from geowatch.deadletters.writing import RETRY_COUNT, retry_count
from geowatch.keys.partitioners import murmur2_partition

MAX_BATCH = 100
"""The most that a crash can make a later replay send again."""
_SLOWEST = 1 / 64


@dataclass
class Throttle:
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
    def batch(self) -> int:
        return max(1, min(MAX_BATCH, int(self.rate / 4)))

    def observe(self, lags: dict[str, int]) -> None:
        """Take one poll's lag of each group that reads a destination."""
        growing = any(
            lag > self._last[group] and lag > self._lowest[group] + self.tolerance
            for group, lag in lags.items()
            if group in self._last
        )
        if lags:
            self.share = max(self.share / 2, _SLOWEST) if growing else min(self.share * 1.5, 1)
        self._last |= lags
        self._lowest |= {group: min(lag, self._lowest.get(group, lag)) for group, lag in lags.items()}


_WRITE_BYTES = 256 << 10
_RECORD_OVERHEAD = 150


class _Destination(NamedTuple):
    partitions: tuple[int, ...]
    max_record_bytes: int | None


@dataclass
class SendResult:
    sent: list[ReplayRecord] = field(default_factory=list)
    refused: list[ReplayRecord] = field(default_factory=list)
    error: BrokerError | None = None
    """Why the others have neither fate."""


class Sender:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._destinations: dict[str, _Destination] = {}

    async def send(self, parcels: Sequence[ReplayRecord], *, dry_run: bool) -> SendResult:
        delivery = SendResult()
        lanes: defaultdict[tuple[str, int], list[ReplayRecord]] = defaultdict(list)
        for parcel in parcels:
            destination = await self._destination(parcel.destination)
            if destination.max_record_bytes and weight(parcel.event) > destination.max_record_bytes:
                delivery.refused.append(parcel)
            elif dry_run:
                delivery.sent.append(parcel)
            else:
                lanes[parcel.destination, _partition(parcel, destination.partitions)].append(parcel)
        await asyncio.gather(*(self._send_lane(*lane, own, delivery) for lane, own in lanes.items()))
        return delivery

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

    async def _send_lane(
        self, topic: str, partition: int, parcels: list[ReplayRecord], delivery: SendResult
    ) -> None:
        limit = self._destinations[topic].max_record_bytes
        try:
            for run in _runs(parcels, min(_WRITE_BYTES, limit // 2) if limit else _WRITE_BYTES):
                await self._write(topic, partition, run, delivery)
        except BrokerError as error:
            delivery.error = error

    async def _write(self, topic: str, partition: int, run: list[ReplayRecord], delivery: SendResult) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z").encode()
        try:
            await self._broker.write(topic, [_outgoing(parcel, partition, now) for parcel in run])
        except Refused:
            if len(run) == 1:
                delivery.refused += run
                return
            for parcel in run:
                await self._write(topic, partition, [parcel], delivery)
        else:
            delivery.sent += run


def _runs(parcels: list[ReplayRecord], max_bytes: int) -> Iterator[list[ReplayRecord]]:
    """Each is small enough to be one request, which a broker takes or refuses whole."""
    run: list[ReplayRecord] = []
    size = 0
    for parcel in parcels:
        own = weight(parcel.event) + _RECORD_OVERHEAD
        if run and size + own > max_bytes:
            yield run
            run, size = [], 0
        run.append(parcel)
        size += own
    yield run


def _partition(parcel: ReplayRecord, partitions: Sequence[int]) -> int:
    """The one it came from, whatever partitioner chose that; else by its key."""
    why, key = parcel.letter.why, parcel.event.key
    if why.topic == parcel.destination and why.partition is not None and why.partition in partitions:
        return why.partition
    spread = parcel.identity.digest.encode() if key is None else key
    return partitions[murmur2_partition(spread, len(partitions))]


def _outgoing(parcel: ReplayRecord, partition: int, now: bytes) -> ProducerRecord:
    """It gets a new timestamp: with the old one, retention could delete it before it is read."""
    retries = b"%d" % (retry_count(parcel.letter.record.headers) + 1)
    headers = [*parcel.event.headers, (RETRY_COUNT, retries), (REPLAYED_AT, now)]
    return ProducerRecord(parcel.event.key, parcel.event.value, headers, partition=partition)
