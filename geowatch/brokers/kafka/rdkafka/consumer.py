"""Implements the group consumer for Kafka: it commits only what the broker has acknowledged."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace

from confluent_kafka import KafkaError, KafkaException

from geowatch.brokers.columns import PolledColumns, ProducerColumns
from geowatch.brokers.consumer import ConsumerEvents, GroupConsumer
from geowatch.brokers.errors import BrokerDown, BrokerError, LoginFailed, Refused
from geowatch.brokers.kafka.client.cluster import Cluster
from geowatch.brokers.kafka.rdkafka.client import NativeClient, QuotaDelays, wait_until_closed
from geowatch.brokers.kafka.rdkafka.member import Cursor, GroupMember, PositionLost
from geowatch.brokers.kafka.rdkafka.producer import KafkaProducer
from geowatch.brokers.types import Batch, ProducerRecord
from geowatch.tasks import cancel_and_wait

log = logging.getLogger(__name__)

POLL_RECORDS = 30_000
FIRST_POLL_RECORDS = 5000
BATCH_SECONDS = 3
"""After a slower batch, polls get smaller. A long batch delays rebalances, and a transaction times out."""
IDLE_SECONDS = 0.02
LAYOUT_SECONDS = 1

_LOST_PARTITIONS = {
    KafkaError._ASSIGNMENT_LOST,
    KafkaError.ILLEGAL_GENERATION,
    KafkaError.REBALANCE_IN_PROGRESS,
    KafkaError.STALE_MEMBER_EPOCH,
    KafkaError.UNKNOWN_MEMBER_ID,
}


class KafkaGroupConsumer(GroupConsumer):
    """No two running consumers of a group may have the same `member` name.

    A consumer with the name of one that died takes over its partitions at once, without a rebalance.
    """

    def __init__(self, cluster: Cluster, topic: str, group: str, member: str) -> None:
        self._cluster, self._topic, self._group = cluster, topic, group
        self._name = re.sub(r"[^\w.-]", "_", member, flags=re.ASCII)[-200:]
        self._member: GroupMember | None = None
        self._producer = KafkaProducer(cluster)
        self._topic_id: str | None = None
        self._throttle = QuotaDelays("consumer_byte_rate")
        self._events = ConsumerEvents()
        self._limit = FIRST_POLL_RECORDS
        self._polled, self._polled_at = 0, 0.0
        self._idle_tasks: list[asyncio.Task[None]] = []

    async def poll(self, wait: float) -> list[Batch]:
        return (await self.poll_columns(wait)).batches()

    async def poll_columns(self, wait: float) -> PolledColumns:
        if self._polled:
            await self.rewind()
        await cancel_and_wait(self._idle_tasks)
        deadline = time.monotonic() + wait
        async with self._rewind_on_error():
            while True:
                polled = PolledColumns()
                await self._check_topic(LAYOUT_SECONDS)
                try:
                    polled = await (await self._joined()).poll(self._limit)
                except PositionLost:
                    self._drop_member()
                # librdkafka reads a recreated topic at the old offsets. Such records must not be returned.
                if polled and await self._check_topic(0):
                    self._polled, self._polled_at = len(polled), time.monotonic()
                    return polled
                if time.monotonic() >= deadline:
                    return PolledColumns()
                await asyncio.sleep(IDLE_SECONDS)

    async def heartbeat(self) -> None:
        await asyncio.sleep(0.001)  # librdkafka sends heartbeats itself. This lets the other tasks run.

    async def produce(self, topic: str, records: Sequence[ProducerRecord]) -> None:
        if records:
            async with self._rewind_on_error(unless=Refused):
                await self._producer.write(topic, ProducerColumns.of(records), skip_refused=False)

    async def produce_accepted(self, topic: str, records: Sequence[ProducerRecord]) -> dict[int, Refused]:
        return await self.produce_columns(topic, ProducerColumns.of(records))

    async def produce_columns(self, topic: str, columns: ProducerColumns) -> dict[int, Refused]:
        if len(columns) == len(columns.skipped):
            return {}
        async with self._rewind_on_error():
            return (await self._producer.write(topic, columns, skip_refused=True)).refused

    async def produce_and_commit(self, outcomes: Mapping[str, Sequence[ProducerRecord]]) -> None:
        async with self._rewind_on_error():
            for topic, records in outcomes.items():
                if records:
                    await self._producer.write(topic, ProducerColumns.of(records), skip_refused=False)
            if (member := self._member) is None:
                return
            offsets = member.uncommitted()
            if self.options.exactly_once:
                await self._producer.commit(offsets, member.client.native.consumer_group_metadata())
            elif offsets:
                await member.commit(offsets)
            member.mark_committed()
        self._size_next_poll()

    async def rewind(self) -> None:
        self._size_next_poll()
        await cancel_and_wait(self._idle_tasks)
        if (member := self._member) is not None and (member.client.busy or member.client.login_error):
            self._drop_member()
        elif member is not None:
            member.rewind()
            self._idle_tasks = [asyncio.create_task(self._serve_rebalances(member))]
        await self._producer.abort()

    async def close(self) -> None:
        await cancel_and_wait(self._idle_tasks)
        await wait_until_closed(self._producer.discard(), self._drop_member(leave=True))

    def take_events(self) -> ConsumerEvents:
        events, throttles = self._events, (self._throttle, self._producer.throttle)
        taken = ConsumerEvents(+events.lost, +events.resets, sum(throttle.seconds for throttle in throttles))
        events.lost.clear()
        events.resets.clear()
        for throttle in throttles:
            throttle.seconds = 0
        return taken

    @property
    def notice(self) -> str | None:
        return self._producer.throttle.notice or self._throttle.notice

    def assignment(self) -> Mapping[int, int]:
        return {number: cursor.epoch for number, cursor in self._cursors.items()}

    def pause(self, partition: int, position: int | None = None) -> None:
        cursor = self._set_paused(partition, True)
        position = cursor.next.offset if position is None else position
        if cursor.first_polled is None or position <= cursor.first_polled:
            cursor.next = cursor.committed
        elif position < cursor.next.offset:
            cursor.next = cursor.next._replace(offset=position)

    def resume(self, partition: int) -> None:
        if partition in self._cursors:
            self._set_paused(partition, False)

    async def committed_metadata(self, partitions: Collection[int]) -> dict[int, str]:
        if not partitions:
            return {}
        async with self._rewind_on_error():
            await self._check_topic(LAYOUT_SECONDS)
            commits = await (await self._joined()).commits(partitions)
        return {number: commits[number].text if number in commits else "" for number in partitions}

    def set_metadata(self, partition: int, metadata: str) -> None:
        cursor = self._cursor(partition)
        cursor.metadata, cursor.metadata_changed = metadata, True

    @property
    def _cursors(self) -> dict[int, Cursor]:
        return self._member.cursors if self._member else {}

    def _cursor(self, partition: int) -> Cursor:
        if partition not in self._cursors:
            raise BrokerDown(f"Partition {partition} of {self._topic} is no longer assigned to this member.")
        return self._cursors[partition]

    def _set_paused(self, partition: int, paused: bool) -> Cursor:
        cursor = self._cursor(partition)
        if cursor.paused != paused and self._member is not None:
            cursor.paused = paused
            self._member.to_seek.add(partition)
        return cursor

    async def _joined(self) -> GroupMember:
        if self.options.exactly_once:
            self._producer.transaction = self._group, self._name
            await self._producer.start()  # A predecessor's open transaction would hide the group's commits.
        if self._member is None:
            client = NativeClient(self._cluster.settings, self._throttle)
            self._member = GroupMember(self._cluster, client, self._topic, self.options, self._events)
            try:
                await self._member.join(self._group, self._name, self._topic_id)
            except BaseException as error:
                self._drop_member()
                if isinstance(error, KafkaException):
                    raise client.error(error.args[0], "Read", topic=self._topic) from None
                raise
        return self._member

    async def _check_topic(self, max_age: float) -> bool:
        """Return whether the topic is still the same one. If not, leave the group, to start anew."""
        known = self._topic_id
        self._topic_id = (await self._cluster.layout(self._topic, "Read", max_age)).identity or known
        if known in (None, self._topic_id):
            return True
        log.warning("Topic %s was deleted and created again. Reading goes on at its start.", self._topic)
        self._events.resets["recreated"] += 1
        self.options = replace(self.options, start="earliest")
        await wait_until_closed(self._drop_member(leave=True))
        return False

    def _drop_member(self, *, leave: bool = False) -> Future[None] | None:
        member, self._member = self._member, None
        return member.close(leave=leave) if member else None

    def _size_next_poll(self) -> None:
        polled, self._polled, seconds = self._polled, 0, time.monotonic() - self._polled_at
        if polled and seconds > BATCH_SECONDS:
            self._limit = max(1, int(polled * BATCH_SECONDS / seconds))
        elif 2 * polled > self._limit and 2 * seconds < BATCH_SECONDS:
            self._limit = min(POLL_RECORDS, 2 * self._limit)

    async def _serve_rebalances(self, member: GroupMember) -> None:
        """Answer the group until the next poll. A paused worker would otherwise block every rebalance."""
        try:
            while self._member is member:
                if not member.client.busy:
                    member.consume(POLL_RECORDS)
                await asyncio.sleep(0.2)
        except (KafkaException, LoginFailed):
            self._drop_member()

    @contextlib.asynccontextmanager
    async def _rewind_on_error(self, unless: type[BrokerError] | tuple[()] = ()) -> AsyncIterator[None]:
        try:
            yield
        except unless:
            raise
        except KafkaException as error:
            failure = self._recover(error.args[0])
            await self.rewind()
            raise failure from None
        except BrokerError:
            await self.rewind()
            raise
        except BaseException:
            # A cancelled call must not wait. Nothing can be committed now, and the next poll rewinds.
            self._cursors.clear()
            self._producer.discard()
            self._polled = self._polled or 1
            raise

    def _recover(self, error: KafkaError) -> BrokerError:
        """Translate an error of the member, and drop the member unless it can go on."""
        if error.code() in _LOST_PARTITIONS or self._member is None:
            return BrokerDown(f"Group {self._group} went on without this member, so the batch is read again.")
        failure = self._member.client.error(error, "Read", topic=self._topic, group=self._group)
        self._drop_member()
        return failure
