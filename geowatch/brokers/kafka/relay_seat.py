"""A seat in a consumer group: aiokafka's group protocol, without its fetcher.

aiokafka's whole consumer would create the topics that it names, bounds a batch by count alone,
and does not stop while the broker is down.
"""

import asyncio
import contextlib
import random
import re
import time
from collections.abc import Collection, Mapping
from typing import Any

from aiokafka import ConsumerRebalanceListener, TopicPartition
from aiokafka.client import AIOKafkaClient
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.consumer.subscription_state import SubscriptionState
from aiokafka.errors import KafkaError
from aiokafka.protocol.group import LeaveGroupRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.structs import OffsetAndMetadata

from geowatch.brokers.kafka.auth.login import client_options
from geowatch.config.kafka import KafkaSettings

SESSION_SECONDS = 10
"""How long a dead member's partitions wait, unless one of the same name takes its place sooner."""
HEARTBEAT_SECONDS = 0.5
LEAVE_SECONDS = 2
_FOREVER_MS = 2**50
_FAREWELL_CONNECTION = "farewell"


class _Client(AIOKafkaClient):  # type: ignore[misc]
    async def _metadata_update(self, cluster: Any, topics: Collection[str]) -> bool:
        """As aiokafka's, but naming a topic does not create it."""
        request = MetadataRequest(list(topics), allow_auto_topic_creation=False)
        nodes = [broker.nodeId for broker in self.cluster.brokers()]
        for node in random.sample(nodes, len(nodes)):
            with contextlib.suppress(KafkaError):
                if (metadata := await self.send(node, request)).brokers:
                    cluster.update_metadata(metadata)
                    return True
        return False


class _Coordinator(GroupCoordinator):  # type: ignore[misc]
    async def _do_commit_offsets(self, assignment: Any, offsets: Any) -> None:
        """Runs as a shielded task, whose failure would be logged as a traceback once nobody waits for it."""
        if (task := asyncio.current_task()) is not None:
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        await super()._do_commit_offsets(assignment, offsets)


class Seat(ConsumerRebalanceListener):  # type: ignore[misc]
    """Raises aiokafka's errors, and TimeoutError. After one, leave this seat and take another."""

    def __init__(self, settings: KafkaSettings, topic: str, group: str, member: str) -> None:
        self.partitions: frozenset[int] | None = None
        """None while the group forms."""
        self.round = 0
        """Rises whenever `partitions` is set, even to what it was."""
        self.changed: asyncio.Future[None] = asyncio.Future()
        self.hands_free = asyncio.Event()
        """Clear while records are in hand, which holds a rebalance back."""
        self.hands_free.set()
        self._topic, self._group = topic, group
        self._member = re.sub(r"[^\w.-]", "_", member, flags=re.ASCII)[-200:]
        # The broker holds a join until every member has written and committed, or has timed out.
        self._rebalance_seconds = 2 * settings.timeout + SESSION_SECONDS
        self._client = _Client(
            **client_options(settings) | {"client_id": f"{settings.client_id}-{self._member}"},
            request_timeout_ms=round((self._rebalance_seconds + 5) * 1000),
        )
        self._coordinator: Any = None
        self._sound_at = time.monotonic()

    async def keep(self) -> None:
        """Begin to join at the first call. Later ones raise whatever has stopped the protocol."""
        if self._coordinator is None:
            await self._join()
        self._coordinator.check_errors()
        now = time.monotonic()
        if self.partitions is not None and self._coordinator.coordinator_id is not None:
            self._sound_at = now
        elif now - self._sound_at > 2 * self._rebalance_seconds:
            raise TimeoutError  # aiokafka can hang silently, and never returns to the bootstrap list.

    async def commit(self, positions: Mapping[int, int]) -> None:
        offsets = {TopicPartition(self._topic, n): OffsetAndMetadata(at, "") for n, at in positions.items()}
        await self._coordinator.commit_offsets(None, offsets)

    async def leave(self, *, for_good: bool) -> None:
        """Unless `for_good`, the group keeps the partitions for the next seat of this name."""
        try:
            if (coordinator := self._coordinator) is not None:
                # aiokafka's own `close` would first sit out a join, or a broker that is down.
                await _end(coordinator._coordination_task)
                await _end(coordinator._heartbeat_task)
                await _end(coordinator._commit_refresh_task)
                if for_good:
                    await self._say_farewell()
        finally:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(LEAVE_SECONDS):
                    await self._client.close()

    async def on_partitions_revoked(self, _: object) -> None:
        self._assign(None)
        await self.hands_free.wait()

    async def on_partitions_assigned(self, assigned: Collection[Any]) -> None:
        self._assign(frozenset(each.partition for each in assigned if each.topic == self._topic))

    def _assign(self, partitions: frozenset[int] | None) -> None:
        self.partitions, self.round, self._sound_at = partitions, self.round + 1, time.monotonic()
        self.changed.set_result(None)
        self.changed = asyncio.Future()

    async def _join(self) -> None:
        await self._client.bootstrap()
        if not await self._client.set_topics([self._topic]):
            raise TimeoutError
        subscription = SubscriptionState()
        subscription.register_fetch_waiters(set())
        subscription.subscribe({self._topic}, self)
        self._coordinator = _Coordinator(
            self._client,
            subscription,
            group_id=self._group,
            group_instance_id=self._member,
            session_timeout_ms=SESSION_SECONDS * 1000,
            heartbeat_interval_ms=HEARTBEAT_SECONDS * 1000,
            rebalance_timeout_ms=round(self._rebalance_seconds * 1000),
            max_poll_interval_ms=_FOREVER_MS,
            enable_auto_commit=False,
        )

    async def _say_farewell(self) -> None:
        """On a connection of its own, since an unanswered join may be blocking the coordinator's."""
        node, member = self._coordinator.coordinator_id, self._coordinator.member_id
        if node is not None and member:
            with contextlib.suppress(KafkaError, OSError):
                async with asyncio.timeout(LEAVE_SECONDS):
                    request = LeaveGroupRequest(self._group, member)
                    await self._client.send(node, request, group=_FAREWELL_CONNECTION)


async def _end(task: asyncio.Task[None] | None) -> None:
    """aiokafka can swallow a cancellation, so it is repeated."""
    while task is not None and not task.done():
        task.cancel()
        await asyncio.wait([task], timeout=0.1)
    if task is not None and not task.cancelled():
        task.exception()
