"""Writes records with librdkafka: acknowledged by all replicas, in order, and optionally in transactions.

Each partition has one batch in flight. After a refused batch librdkafka would go on with the next one, and
the accepted records of the first would then arrive out of order.
"""

import asyncio
import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from itertools import repeat, starmap
from operator import itemgetter
from typing import Any

import numpy as np
from confluent_kafka import KafkaError, KafkaException, Message, Producer, TopicPartition

from geowatch.brokers.columns import NO_TIMESTAMP, ProducerColumns
from geowatch.brokers.errors import BrokerDown, BrokerError, Refused
from geowatch.brokers.interface import MAX_EXPANDED_BYTES
from geowatch.brokers.kafka.client.cluster import Cluster
from geowatch.brokers.kafka.client.retry import RetriableError, retry
from geowatch.brokers.kafka.errors import Right, denied, transactional_prefix
from geowatch.brokers.kafka.rdkafka.client import NativeClient, QuotaDelays, wait_until_closed
from geowatch.brokers.kafka.rdkafka.destination import (
    BATCH_BYTES,
    DestinationTopic,
    Ints,
    Round,
    record_sizes,
)
from geowatch.brokers.types import ProducerRecord, Written

FLUSH_SECONDS = 0.15
TRANSACTION_TIMEOUTS = 2
"""The broker aborts a transaction that is open for this many times the request timeout, or for 10 s."""

_CHUNK_ROWS = 500
"""Records go to librdkafka in chunks of this size, which fit in the processor's cache."""
_REFUSES_BATCH = {
    KafkaError.INVALID_MSG,
    KafkaError.INVALID_TIMESTAMP,
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.UNSUPPORTED_FOR_MESSAGE_FORMAT,
}
_NAMES_RECORDS = {KafkaError.INVALID_RECORD, KafkaError._INVALID_DIFFERENT_RECORD}


class PendingWrite:
    """The records of one write, and what has become of them."""

    def __init__(self, destination: DestinationTopic, records: ProducerColumns) -> None:
        self.destination, self.records = destination, records
        self.partitions, self.sizes = destination.partitions(records), record_sizes(records)
        self.timestamps = np.array(records.timestamps, np.int64)
        self.timestamps[self.timestamps == NO_TIMESTAMP] = 0  # librdkafka then takes the current time.
        self.refused = destination.refusals(records, self.timestamps, self.sizes)
        self.offsets: dict[int, int] = {}
        self.rounds: deque[Round] = deque()
        self.plan()

    def plan(self, indexes: Sequence[int] | None = None) -> None:
        """Make the rounds for these records, or for all. Skipped and refused records are left out."""
        wanted = np.full(len(self.records), indexes is None)
        wanted[list(indexes or ())] = True
        wanted[[*self.refused, *self.records.skipped]] = False
        self.rounds = deque(self.destination.rounds(np.flatnonzero(wanted), self.partitions, self.sizes))

    def enqueue(self, native: Producer, partition: int, rows: Ints) -> None:
        """Give a batch to librdkafka. The loop runs in C, and positional arguments are parsed fastest."""
        records, topic = self.records, self.destination.topic
        for start in range(0, len(rows), _CHUNK_ROWS):
            chunk = rows[start : start + _CHUNK_ROWS]
            # `itemgetter` returns a tuple only for two or more items, so one is added. `zip` drops it.
            take = itemgetter(*chunk.tolist(), chunk[0])
            arguments = [repeat(topic), take(records.values), take(records.keys), repeat(partition)]
            arguments += repeat(None), repeat(None), self.timestamps[chunk].tolist(), take(records.headers)
            deque(starmap(native.produce, zip(*arguments, strict=False)), 0)


class KafkaProducer:
    """Serves one call at a time. After any error but a refusal, the next call starts a new client.

    With `offsets`, each write learns its records' offsets, which costs a callback for each record.
    """

    def __init__(self, cluster: Cluster, *, offsets: bool = False) -> None:
        self.transaction: tuple[str, str] | None = None
        """A group and a member. If it is set before the first call, writes are invisible until `commit`."""
        self.throttle = QuotaDelays("producer_byte_rate")
        self._cluster, self._wants_offsets = cluster, offsets
        self._client: NativeClient | None = None
        self._destinations: dict[str, DestinationTopic] = {}
        self._writes: list[PendingWrite] = []
        """The finished writes of the open transaction. They are sent again if a refusal aborts it."""
        self._in_transaction = False
        self._reports: defaultdict[int | None, list[Message]] = defaultdict(list)

    async def start(self) -> NativeClient:
        """Start the client. This fences an earlier one with the same transactional id."""
        if self._client is None:
            self._client = client = NativeClient(self._cluster.settings, self.throttle)
            with self._discard_on_error(client):
                await client.open(Producer, self._config())
                if self.transaction:
                    await client.call(lambda: client.native.init_transactions(client.timeout))
        return self._client

    async def write(
        self, topic: str, records: ProducerColumns, *, skip_refused: bool, max_age: float = 1
    ) -> PendingWrite:
        """Write the records. Without `skip_refused`, raise Refused at the first refused batch."""
        destination = self._destinations.setdefault(topic, DestinationTopic(self._cluster, topic))
        if await destination.refresh(max_age):
            self._restart()  # librdkafka would need minutes to notice the change.
        write = PendingWrite(destination, records)
        while write.rounds and (skip_refused or not write.refused):
            if self.transaction:
                await self._send_again()
                await self._send_round(write)
            else:
                await retry(lambda: self._send_round(write), self._cluster.settings.timeout)
        if self.transaction and not write.rounds:
            self._writes.append(write)
        if write.refused:
            destination.expire_rules()
            if not skip_refused:
                raise write.refused[min(write.refused)]
        return write

    async def commit(self, offsets: list[TopicPartition], group_metadata: object) -> None:
        """Commit the writes and the offsets. The broker refuses a member that has lost its partitions."""
        await self._send_again()
        if not offsets and not self._in_transaction:
            return
        client = await self.start()

        def finish() -> None:
            if offsets:
                client.native.send_offsets_to_transaction(offsets, group_metadata, client.timeout)
            client.native.commit_transaction(client.timeout)

        with self._discard_on_error(client):
            self._begin(client)
            await client.call(finish)
        self._writes, self._in_transaction = [], False

    async def abort(self) -> None:
        """Abort the open transaction, if there is one."""
        self._writes = []
        with contextlib.suppress(BrokerError):
            await self._abort()

    def discard(self) -> Future[None] | None:
        """Drop the client and its unsent records. An open transaction is aborted, if the broker answers."""
        client, is_open = self._client, self._in_transaction
        self._client, self._in_transaction, self._writes = None, False, []

        def finish(native: Producer) -> None:
            native.purge(blocking=False)
            native.abort_transaction(2) if is_open else native.poll(0)

        return client.close(finish) if client else None

    def _restart(self) -> None:
        """Send the writes so far again, through a new client."""
        writes = self._writes
        self.discard()
        self._writes = writes
        for write in writes:
            write.plan()

    async def _abort(self) -> None:
        if self._in_transaction and (client := self._client):
            with self._discard_on_error(client):
                await client.call(lambda: client.native.abort_transaction(client.timeout))
            self._in_transaction = False

    def _begin(self, client: NativeClient) -> None:
        if self.transaction and not self._in_transaction:
            client.native.begin_transaction()
            self._in_transaction = True

    async def _send_again(self) -> None:
        """Send the earlier writes of a transaction that a refusal has aborted."""
        while write := next((write for write in self._writes if write.rounds), None):
            await self._send_round(write)

    async def _send_round(self, write: PendingWrite) -> None:
        """Send the next round, and plan again if a batch is refused."""
        client, topic, batches = await self.start(), write.destination.topic, write.rounds[0]
        with self._discard_on_error(client, topic):
            self._begin(client)
            self._reports.clear()
            for partition, rows in batches.items():
                write.enqueue(client.native, partition, rows)
            await self._flush(client)
            unsent = self._read_reports(client, write, batches)
        write.rounds.popleft()
        if unsent and self.transaction:
            await self._abort()
            self._restart()  # The refused batch has left a gap in this client's sequence numbers.
            write.plan()
        elif unsent:
            write.plan(
                [*unsent, *(index for later in write.rounds for own in later.values() for index in own)]
            )

    async def _flush(self, client: NativeClient) -> None:
        """Wait for every acknowledgement. Give up after a timeout without progress, not counting quotas."""
        waiting, deadline = None, 0.0
        while left := await client.call(lambda: client.native.flush(FLUSH_SECONDS)):
            if self._client is not client:
                raise BrokerDown(f"The connection to Kafka at {self._cluster.settings.bootstrap} was closed.")
            if left != waiting:
                waiting, deadline = left, time.monotonic() + client.timeout
            elif time.monotonic() > deadline:
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT))

    def _read_reports(self, client: NativeClient, write: PendingWrite, batches: Round) -> list[int]:
        """Note the offsets and the refusals. Return the records of the batches that were not written."""
        unsent: list[int] = []
        failure: KafkaError | None = None
        destination = write.destination
        for partition, rows in batches.items():
            if not (reports := self._reports.get(partition)):
                continue
            indexes = rows.tolist()
            errors = [error for report in reports if (error := report.error())]
            codes = {error.code() for error in errors}
            if not errors:
                write.offsets.update(zip(indexes, map(Message.offset, reports), strict=False))  # type: ignore[arg-type]
            elif len(errors) != len(indexes) or not codes <= _REFUSES_BATCH | _NAMES_RECORDS:
                failure = errors[0] if failure is None or failure.code() < 0 else failure
            elif len(indexes) > 1 and not codes & _NAMES_RECORDS:
                unsent += indexes  # Smaller batches will pass, or will show which record is refused.
                destination.batch_bytes = min(destination.batch_bytes, int(write.sizes[indexes].sum()) // 2)
            else:
                unsent += indexes
                destination.checks_timestamps = True
                for index, error in zip(indexes, errors, strict=True):
                    if error.code() != KafkaError._INVALID_DIFFERENT_RECORD:
                        refusal = client.error(error, "Write", topic=destination.topic)
                        assert isinstance(refusal, Refused)
                        write.refused[index] = refusal
        # In a transaction, a refusal makes the other batches fail too.
        if failure is not None and not (unsent and self.transaction):
            raise KafkaException(failure)
        if unsent:
            write.refused |= destination.refusals(write.records, write.timestamps, write.sizes)
        return unsent

    @contextlib.contextmanager
    def _discard_on_error(self, client: NativeClient, topic: str = "") -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._client is client:
                self.discard()
            if not isinstance(error, KafkaException):
                raise
            raise self._error(client, error.args[0], topic) from None

    def _error(self, client: NativeClient, error: KafkaError, topic: str) -> BrokerError:
        settings, group = self._cluster.settings, self.transaction[0] if self.transaction else ""
        if error.code() == KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED:
            return denied(settings, Right("Write", "transactional_id", transactional_prefix(group)))
        if error.code() == KafkaError.CLUSTER_AUTHORIZATION_FAILED:  # It means that no topic may be written.
            return denied(settings, Right("Write", "topic", topic))
        if error.code() == KafkaError.OUT_OF_ORDER_SEQUENCE_NUMBER:  # A new client starts new sequences.
            return RetriableError(f"Kafka no longer knows this producer on topic {topic}.")
        return client.error(error, "Write" if topic else "Read", topic=topic, group=group)

    def _config(self) -> dict[str, Any]:
        settings = self._cluster.settings
        reports = self._reports = defaultdict(list)  # A discarded client must not report into these.
        config: dict[str, Any] = {
            "enable.idempotence": True,
            "compression.type": settings.compression,
            "compression.level": 1 if settings.compression == "zstd" else -1,
            "on_delivery": lambda _, message: reports[message.partition()].append(message),
            "delivery.report.only.error": not self._wants_offsets,
            "request.timeout.ms": max(1, round(settings.timeout * 1000)),
            # Only `flush` sends and only `_flush` gives up, so each round's batch stays one batch.
            "linger.ms": 900_000,
            "message.timeout.ms": 0,
            "socket.timeout.ms": 300_000,
            "batch.size": 8 * BATCH_BYTES,
            "batch.num.messages": 1_000_000,
            "message.max.bytes": 2 * MAX_EXPANDED_BYTES,
            "queue.buffering.max.messages": 0,
            "queue.buffering.max.kbytes": 2**31 - 1,
        }
        if self.transaction:
            group, member = self.transaction
            limit_ms = round(min(900, max(10, TRANSACTION_TIMEOUTS * settings.timeout)) * 1000)
            config |= {
                "transactional.id": transactional_prefix(group) + member,
                "transaction.timeout.ms": limit_ms,
                "message.timeout.ms": limit_ms,
                "socket.timeout.ms": min(300_000, limit_ms),
                "linger.ms": limit_ms - 1,
            }
        return config


class TopicWriter:
    """Serves `Broker.write` for one topic. Concurrent writes land in the order of their calls."""

    def __init__(self, cluster: Cluster, topic: str) -> None:
        self._producer, self._topic = KafkaProducer(cluster, offsets=True), topic
        self._lock = asyncio.Lock()
        self._outage: BrokerDown | None = None

    async def write(self, records: Sequence[ProducerRecord]) -> list[Written]:
        earlier_outage = self._outage
        async with self._lock:
            # Writes that queued behind a failed one fail too, or each would wait for its own timeout.
            if self._outage is not earlier_outage:
                raise BrokerDown(str(self._outage))
            try:
                columns = ProducerColumns.of(records)
                write = await self._producer.write(self._topic, columns, skip_refused=False, max_age=0)
            except BrokerDown as error:
                self._outage = BrokerDown(str(error))
                raise
        return [
            Written(number, write.offsets[index]) for index, number in enumerate(write.partitions.tolist())
        ]

    async def close(self) -> None:
        await wait_until_closed(self._producer.discard())
