"""Implements the broker interface for Kafka."""

import asyncio
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from aiokafka.errors import TopicAuthorizationFailedError

from geowatch.brokers.arrays import CommitArrays, from_arrays
from geowatch.brokers.consumer import GroupConsumer
from geowatch.brokers.errors import BrokerError
from geowatch.brokers.interface import READ_BYTES, Broker
from geowatch.brokers.kafka.client import admin, offsets, reading
from geowatch.brokers.kafka.client.cluster import Cluster
from geowatch.brokers.kafka.client.diagnosis import diagnose
from geowatch.brokers.kafka.client.groups import Groups, unwrap
from geowatch.brokers.types import (
    Commit,
    FetchResult,
    Finding,
    HeadRecord,
    Membership,
    OpenTransaction,
    Partition,
    ProducerRecord,
    RequiredAccess,
    Topic,
    TopicLimits,
    Watermarks,
    Written,
)
from geowatch.config.kafka import KafkaSettings

if TYPE_CHECKING:
    from geowatch.brokers.kafka.rdkafka.producer import TopicWriter

log = logging.getLogger(__name__)


class KafkaBroker(Broker):
    kind = "kafka"

    def __init__(self, settings: KafkaSettings) -> None:
        self.settings = settings
        self.address = settings.bootstrap
        self.cluster = Cluster(settings)
        self._groups = Groups(self.cluster)
        self._writers: dict[str, TopicWriter] = {}
        self._hidden: set[str] = set()

    async def topics(self, names: Collection[str] | None = None) -> dict[str, Topic]:
        found = {}
        for name, metadata in (await self.cluster.describe(names)).topics.items():
            if metadata.error == TopicAuthorizationFailedError.errno and name not in self._hidden:
                # The caller sees the topic as absent, so log the reason once.
                self._hidden.add(name)
                log.warning("%s", self.cluster.failure(metadata.error, "Describe", topic=name))
            if not metadata.error and metadata.leaders and (names is not None or not metadata.internal):
                found[name] = Topic(name, tuple(sorted(metadata.leaders)), metadata.identity)
        return found

    async def limits(self, topics: Collection[str]) -> dict[str, TopicLimits]:
        return await admin.limits(self.cluster, topics)

    async def watermarks(self, topics: Collection[str]) -> dict[Partition, Watermarks]:
        return await offsets.watermarks(self.cluster, topics)

    async def groups(self, topics: Collection[str]) -> list[str]:
        return await self._groups.names()

    async def all_groups(self, topics: Collection[str]) -> list[str]:
        return await self._groups.names(complete=True)

    async def commits(self, group: str, topics: Collection[str]) -> dict[Partition, Commit]:
        return from_arrays(unwrap((await self._groups.commits({group: frozenset(topics)}))[group]))

    async def group_commits(
        self, wanted: Mapping[str, Collection[str]]
    ) -> dict[str, dict[str, CommitArrays] | BrokerError]:
        return await self._groups.commits(wanted)

    async def commit_metadata(self, group: str, topic: str) -> dict[int, str]:
        # After the first line comes what the group consumer stores for itself. librdkafka may add a NUL.
        stored = await self._groups.metadata(group, topic)
        lines = {number: text.partition("\n")[0].rstrip("\0") for number, text in stored.items()}
        return {number: line for number, line in lines.items() if line}

    async def members(self, group: str) -> Membership | None:
        return unwrap((await self._groups.members([group]))[group])

    async def group_members(self, groups: Collection[str]) -> dict[str, Membership | BrokerError | None]:
        return await self._groups.members(groups)

    async def stable_ends(self, watermarks: Mapping[Partition, Watermarks]) -> dict[Partition, int]:
        return await offsets.stable_ends(self.cluster, watermarks)

    async def open_transactions(self, partitions: Collection[Partition]) -> dict[Partition, OpenTransaction]:
        return await offsets.open_transactions(self.cluster, partitions)

    async def head_records(
        self, positions: Mapping[Partition, int], max_bytes: int
    ) -> dict[Partition, HeadRecord]:
        return await reading.head_records(self.cluster, positions, max_bytes)

    async def read(
        self, partition: Partition, position: int, *, max_bytes: int = READ_BYTES, wait: float = 0
    ) -> FetchResult:
        return await reading.read(self.cluster, partition, position, max_bytes, wait)

    async def read_back(self, partition: Partition, floor: int, before: int, count: int) -> FetchResult:
        return await reading.read_back(self.cluster, partition, floor, before, count)

    async def sample(
        self, partition: Partition, earlier: Watermarks, later: Watermarks, at: float, count: int
    ) -> FetchResult:
        return await reading.sample(self.cluster, partition, earlier, later, at, count)

    async def position_at(self, partition: Partition, timestamp_ms: int) -> int:
        return await reading.position_at(self.cluster, partition, timestamp_ms)

    async def write(self, topic: str, records: Sequence[ProducerRecord]) -> list[Written]:
        # A program that only reads, such as a producer that follows the salted set, never loads librdkafka.
        from geowatch.brokers.kafka.rdkafka.producer import TopicWriter

        if not records:
            return []
        if topic not in self._writers:
            self._writers[topic] = TopicWriter(self.cluster, topic)
        return await self._writers[topic].write(records)

    async def create_topic(self, name: str, partitions: int, *, compacted: bool = False) -> None:
        await admin.create_topic(self.cluster, name, partitions, compacted)

    async def delete_topic(self, name: str) -> None:
        await admin.delete_topic(self.cluster, name)
        if writer := self._writers.pop(name, None):
            await writer.close()

    def group_consumer(self, topic: str, group: str, member: str) -> GroupConsumer:
        from geowatch.brokers.kafka.rdkafka.consumer import KafkaGroupConsumer

        return KafkaGroupConsumer(self.cluster, topic, group, member)

    async def diagnose(self, needs: Sequence[RequiredAccess]) -> list[Finding]:
        return await diagnose(self.cluster, self._groups, needs)

    async def close(self) -> None:
        await self.cluster.connections.close()
        await asyncio.gather(*(writer.close() for writer in self._writers.values()))
