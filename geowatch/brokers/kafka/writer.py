"""Writing to one topic: choose partitions, pack, check sizes, then deliver."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, repeat

from geowatch.brokers.errors import BrokerDown, Refused
from geowatch.brokers.kafka.client.admin import limits
from geowatch.brokers.kafka.client.cluster import Cluster
from geowatch.brokers.kafka.client.retry import retry
from geowatch.brokers.kafka.delivery import Delivery, Queues
from geowatch.brokers.kafka.errors import missing
from geowatch.brokers.kafka.packing import pack
from geowatch.brokers.types import ProducerRecord, TopicLimits, Written
from geowatch.keys.partitioners import murmur2_partition

PARTITION_COUNT_SECONDS = 5.0
LIMITS_SECONDS = 30.0
KEYLESS_RUN = 500
"""Records without a key go to one partition for this long, which keeps batches large."""
MAX_CACHED_KEYS = 100_000
MAX_CACHED_KEY_BYTES = 64

_written = partial(tuple.__new__, Written)


class _Placements(dict[bytes, int]):
    """The partition of each key. Spatial keys are few, and hashing is slow in Python."""

    def __init__(self, partitions: int) -> None:
        self.partitions = partitions

    def __missing__(self, key: bytes) -> int:
        number = murmur2_partition(key, self.partitions)
        if len(self) >= MAX_CACHED_KEYS:
            self.clear()
        if len(key) <= MAX_CACHED_KEY_BYTES:
            self[key] = number
        return number


class TopicWriter:
    """Concurrent writes land in the order in which they were called."""

    def __init__(self, cluster: Cluster, topic: str) -> None:
        self._cluster = cluster
        self._topic = topic
        self._delivery = Delivery(cluster, topic)
        self._turn = asyncio.Lock()
        self._outage: BrokerDown | None = None
        self._placements = _Placements(0)
        self._keyless = 0
        self._limits = TopicLimits()
        self._limits_expire = 0.0

    async def write(self, records: Sequence[ProducerRecord]) -> list[Written]:
        earlier_outage = self._outage
        async with self._turn:
            # Those who queued behind a failed write share its fate, or each would wait out a timeout.
            if self._outage is not earlier_outage:
                raise BrokerDown(str(self._outage))
            try:
                return await self._write(records)
            except BrokerDown as error:
                self._outage = BrokerDown(str(error))
                raise
            except Refused:
                self._limits_expire = 0.0  # The user may now raise the limit.
                raise

    async def _write(self, records: Sequence[ProducerRecord]) -> list[Written]:
        numbers = await retry(lambda: self._place(records), self._cluster.settings.timeout)
        receipts = await self._delivery.deliver(await self._pack(records, numbers))
        written: dict[int, Iterator[Written]] = {
            number: map(_written, zip(repeat(number), chain.from_iterable(offsets)))
            for number, offsets in receipts.items()
        }
        return [next(written[number]) for number in numbers]

    async def _place(self, records: Sequence[ProducerRecord]) -> list[int]:
        leaders = (await self._cluster.layout(self._topic, "Write", PARTITION_COUNT_SECONDS)).leaders
        if self._placements.partitions != len(leaders):
            self._placements = _Placements(len(leaders))
        placements = self._placements
        self._keyless += KEYLESS_RUN
        numbers = [
            record.partition
            if record.partition is not None
            else placements[record.key]
            if record.key is not None
            else (self._keyless + index) // KEYLESS_RUN % len(leaders)
            for index, record in enumerate(records)
        ]
        if unknown := set(numbers) - leaders.keys():
            unknown -= (await self._cluster.layout(self._topic, "Write", max_age=0)).leaders.keys()
        if unknown:
            raise missing(self._topic, min(unknown))
        return numbers

    async def _pack(self, records: Sequence[ProducerRecord], numbers: list[int]) -> Queues:
        if time.monotonic() >= self._limits_expire:
            self._limits = (await limits(self._cluster, [self._topic])).get(self._topic, TopicLimits())
            self._limits_expire = time.monotonic() + LIMITS_SECONDS
        if self._limits.compacted and any(record.key is None for record in records):
            raise Refused(f"Topic {self._topic} is compacted, so Kafka refuses a record without a key.")
        shares: dict[int, list[ProducerRecord]] = defaultdict(list)
        for number, record in zip(numbers, records, strict=True):
            shares[number].append(record)
        queues: Queues = defaultdict(deque)
        for number, share in shares.items():
            for packed in pack(self._topic, share, self._limits.max_record_bytes):
                queues[number].append(packed)
                if len(packed.records) < len(share):
                    await asyncio.sleep(0)  # A large write leaves the event loop its turns.
        return dict(queues)
