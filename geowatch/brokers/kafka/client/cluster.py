"""Caches the cluster's metadata, and sends each request to the right broker."""

import time
from collections.abc import Collection
from typing import Any

from aiokafka import errors as kafka

from geowatch.brokers.errors import BrokerDown, BrokerError, LoginFailed
from geowatch.brokers.kafka.client.connections import Connections, Lane
from geowatch.brokers.kafka.client.retry import RetriableError, first_answer
from geowatch.brokers.kafka.errors import Operation, missing, translate
from geowatch.brokers.kafka.protocol.metadata import (
    TOPIC_NAME,
    Address,
    Metadata,
    MetadataCall,
    TopicMetadata,
)
from geowatch.brokers.types import Partition
from geowatch.config.kafka import KafkaSettings

METADATA_MAX_AGE = 60.0
"""Seconds. A former leader answers with an error, so this only limits the size of the cache."""

_OFFSET_NOT_AVAILABLE = 78
_RETRIABLE = {_OFFSET_NOT_AVAILABLE} | {
    error.errno
    for error in (
        kafka.UnknownTopicOrPartitionError,
        kafka.LeaderNotAvailableError,
        kafka.NotLeaderForPartitionError,
        kafka.RequestTimedOutError,
        kafka.ReplicaNotAvailableError,
        kafka.GroupLoadInProgressError,
        kafka.GroupCoordinatorNotAvailableError,
        kafka.NotCoordinatorForGroupError,
        kafka.NotEnoughReplicasError,
        kafka.NotEnoughReplicasAfterAppendError,
        kafka.NotControllerError,
        kafka.KafkaStorageError,
    )
}


class Cluster:
    def __init__(self, settings: KafkaSettings) -> None:
        self.settings = settings
        self.connections = Connections(settings)
        self.nodes: dict[int, Address] = {}
        self._bootstrap = [Address(*address) for address in settings.addresses]
        self._last_working: list[Address] = []
        self._metadata_cache: dict[str, tuple[float, TopicMetadata]] = {}

    async def ask_any(self, request: Any) -> Any:
        """Send a request to any broker. The bootstrap list is included, to find a cluster that moved."""
        addresses = dict.fromkeys([*self._last_working, *self._bootstrap, *self.nodes.values()])
        address, answer = await first_answer(addresses, lambda to: self.connections.ask(to, request))
        self._last_working = [address]
        return answer

    async def ask(self, node: int, request: Any, lane: Lane = "control", wait: float = 0) -> Any:
        if node not in self.nodes:
            raise RetriableError(f"Kafka at {self.settings.bootstrap} has lost broker {node}.")
        return await self.connections.ask(self.nodes[node], request, lane, wait)

    async def describe(self, topics: Collection[str] | None, *, operations: bool = False) -> Metadata:
        """Fetch metadata and update the cache. Invalid topic names are left out."""
        names = None if topics is None else [name for name in set(topics) if TOPIC_NAME.fullmatch(name)]
        metadata: Metadata = await self.ask_any(MetadataCall(names, operations=operations))
        now = time.monotonic()
        self.nodes = metadata.nodes or self.nodes
        for name, (cached_at, _) in list(self._metadata_cache.items()):
            if names is None or now - cached_at > METADATA_MAX_AGE:
                del self._metadata_cache[name]
        for name, layout in metadata.topics.items():
            if layout.error:
                self.forget(name)
            else:
                self._metadata_cache[name] = (now, layout)
        return metadata

    async def layouts(
        self, topics: Collection[str], max_age: float = METADATA_MAX_AGE
    ) -> dict[str, TopicMetadata]:
        """Return cached or new metadata. An absent or hidden topic has an error and no partitions."""
        oldest = time.monotonic() - max_age
        known = {
            name: cached[1]
            for name in topics
            if (cached := self._metadata_cache.get(name)) and cached[0] > oldest
        }
        if unknown := [name for name in topics if name not in known]:
            described = (await self.describe(unknown)).topics
            known |= {name: described[name] for name in unknown if name in described}
        return known

    async def layout(
        self, topic: str, operation: Operation, max_age: float = METADATA_MAX_AGE
    ) -> TopicMetadata:
        layout = (await self.layouts([topic], max_age)).get(topic)
        if layout is None or layout.error == kafka.UnknownTopicOrPartitionError.errno:
            raise missing(topic)
        if layout.error:
            raise self.failure(layout.error, operation, topic=topic)
        return layout

    async def leader(self, partition: Partition, operation: Operation) -> int:
        topic, number = partition
        layout = await self.layout(topic, operation)
        if layout.leaders.get(number, -1) < 0:
            layout = await self.layout(topic, operation, max_age=0)
        if number not in layout.leaders:
            raise missing(topic, number)
        if layout.leaders[number] < 0:
            raise RetriableError(
                f"Partition {number} of topic {topic} has no leader: a broker that holds it is down."
            )
        return layout.leaders[number]

    async def ask_leader(
        self,
        partition: Partition,
        operation: Operation,
        request: Any,
        lane: Lane = "control",
        wait: float = 0,
    ) -> Any:
        node = await self.leader(partition, operation)
        try:
            return await self.ask(node, request, lane, wait)
        except BaseException as error:
            self.forget(partition.topic)
            lost = isinstance(error, BrokerDown) and not isinstance(error, LoginFailed)
            if lost and await self.leader(partition, operation) != node:
                raise RetriableError(str(error)) from None
            raise

    def forget(self, topic: str) -> None:
        self._metadata_cache.pop(topic, None)

    def failure(
        self, code: int, operation: Operation, *, topic: str | None = None, group: str | None = None
    ) -> BrokerError:
        """Translate an error code. A retriable one also drops the topic's cached leaders."""
        if code not in _RETRIABLE:
            return translate(code, self.settings, topic=topic, group=group, operation=operation)
        if topic is not None:
            self.forget(topic)
        subject = f"topic {topic}" if topic else f"group {group}" if group else "this client"
        why = kafka.for_code(code).message
        return RetriableError(f"Kafka at {self.settings.bootstrap} cannot serve {subject} now: {why}.")
