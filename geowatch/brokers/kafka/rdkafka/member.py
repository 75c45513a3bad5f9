"""Reads the partitions that a group assigns to one librdkafka consumer.

The member keeps its own position for each partition, and tells librdkafka where to fetch. librdkafka never
resets or stores an offset, so no record is passed over without this module knowing.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from array import array
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from geowatch.brokers.columns import NO_TIMESTAMP, PolledColumns
from geowatch.brokers.consumer import ConsumerEvents, ConsumerOptions
from geowatch.brokers.errors import BrokerDown, TooLarge
from geowatch.brokers.interface import MAX_EXPANDED_BYTES
from geowatch.brokers.kafka.client.cluster import Cluster
from geowatch.brokers.kafka.client.offsets import watermarks
from geowatch.brokers.kafka.protocol.batches import decode_batches, rest_of_batch
from geowatch.brokers.kafka.protocol.fetch import FetchCall, FetchPosition, FetchReply
from geowatch.brokers.kafka.rdkafka.client import NativeClient, kafka_exception
from geowatch.brokers.kafka.rdkafka.resume import (
    NO_EPOCH,
    LogPosition,
    StoredCommit,
    find_epoch_end,
    resumption,
)
from geowatch.brokers.types import Partition, Watermarks, unread

log = logging.getLogger(__name__)

POLL_BYTES = 5 << 20
FETCH_BYTES = 1 << 20
SESSION_SECONDS = 10
"""How long a dead member's partitions wait, unless a member with the same name replaces it sooner."""
LEAVE_SECONDS = 2
RETRY_SECONDS = 0.5

_COMMITS_WITHHELD = KafkaError._TIMED_OUT, KafkaError.UNSTABLE_OFFSET_COMMIT
"""The errors for commits that are in an open transaction. librdkafka retries until it times out."""
_FIRST_CHUNK, _CHUNK_GROWTH = 32, 8
_LARGEST_CHUNK = 1000
"""Messages are converted in chunks of up to this size, which fit in the processor's cache."""
_HEADER_BYTES = 128
"""What even an empty header takes in memory."""
_UNDECODED = {KafkaError._BAD_COMPRESSION, KafkaError._BAD_MSG, KafkaError._NOT_IMPLEMENTED}
_REBALANCING = {
    KafkaError.REBALANCE_IN_PROGRESS,
    KafkaError.ILLEGAL_GENERATION,
    KafkaError.STALE_MEMBER_EPOCH,
}
_COMMIT_TRIES = 30
_epochs = itertools.count()


class PositionLost(Exception):
    """A position is no longer in the log, and librdkafka has stopped fetching there. Join again."""


@dataclass(eq=False, slots=True)
class Cursor:
    """A partition's state, from the moment that it starts at its last commit."""

    number: int
    committed: LogPosition
    next: LogPosition
    bounded_until: int = 0
    """Offsets below this are read without librdkafka: with bounded memory, and any bytes in header names."""
    first_polled: int | None = None
    """The offset of the first record that is polled and not yet committed."""
    paused: bool = False
    metadata: str = ""
    metadata_changed: bool = False
    epoch: int = field(default_factory=_epochs.__next__)

    @property
    def is_bounded(self) -> bool:
        return self.next.offset < self.bounded_until


class GroupMember:
    """Its methods raise BrokerError, KafkaException or PositionLost."""

    def __init__(
        self,
        cluster: Cluster,
        client: NativeClient,
        topic: str,
        options: ConsumerOptions,
        events: ConsumerEvents,
    ) -> None:
        self.client, self.options = client, options
        self.cursors: dict[int, Cursor] = {}
        self.to_seek: set[int] = set()
        """The partitions where librdkafka must pause, or fetch from the cursor's position."""
        self._cluster, self._topic, self._events = cluster, topic, events
        self._assigned: set[int] = set()
        self._rebalanced = False
        self._retry_at = 0.0
        self._source = ""

    async def join(self, group: str, name: str, topic_id: str | None) -> None:
        client = self.client
        await client.open(Consumer, self._config(group, name))
        metadata = await client.call(lambda: client.native.list_topics(self._topic, client.timeout))
        self._source = f"{metadata.cluster_id}/{topic_id or ''}"
        client.native.subscribe([self._topic], on_assign=self._on_assign, on_revoke=self._on_revoke)

    def close(self, *, leave: bool) -> Future[None]:
        """Without `leave`, the group keeps the partitions for the next member of this name."""

        def finish(native: Consumer) -> None:
            with contextlib.closing(native):
                if leave and self.options.rebalance != "consumer":
                    # A static member leaves only if it unsubscribes before it closes.
                    native.unsubscribe()
                    deadline = time.monotonic() + LEAVE_SECONDS
                    while native.memberid() and time.monotonic() < deadline:
                        native.poll(0.01)

        return self.client.close(finish)

    def rewind(self) -> None:
        """Stop fetching. The next poll starts each partition at its last commit."""
        self.cursors, self.to_seek, self._retry_at = {}, set(), 0
        self.client.native.pause(self._partitions(self._assigned))

    async def poll(self, limit: int) -> PolledColumns:
        """Return the records that have arrived, up to `limit` and about `POLL_BYTES`."""
        if len(self.cursors) < len(self._assigned) and time.monotonic() >= self._retry_at:
            await self._start(self._assigned - self.cursors.keys())
            self._retry_at = time.monotonic() + RETRY_SECONDS
        found, cursors = PolledColumns(timestamps=array("q")), dict(self.cursors)
        await self._read_bounded(found, limit)
        # Only a count limits `consume`, so small chunks come first and show how large the records are.
        count, size, chunk = 0, 0, min(_FIRST_CHUNK, limit)
        while chunk > 0:
            self._seek()
            messages, has_errors = self.consume(chunk)
            for number, run in itertools.groupby(messages, Message.partition):
                size += self._take(number, list(run), found, has_errors)
            count += len(messages)
            if len(messages) < chunk:
                break
            chunk = min(
                _CHUNK_GROWTH * chunk,
                _LARGEST_CHUNK,
                limit - count,
                (POLL_BYTES - size) * count // max(1, size),
            )
        kept = {number for number, cursor in cursors.items() if self.cursors.get(number) is cursor}
        found = found.head({number: count for number, count in found.counts().items() if number in kept})
        for number, positions in found.position_ranges().items():
            cursors[number].first_polled = positions.start
        return found

    def consume(self, count: int) -> tuple[list[Message], bool]:
        """Serve librdkafka's queue, without waiting. Rebalances happen only here.

        Return the messages, and whether any of them is an error.
        """
        try:
            messages: list[Message] = self.client.native.consume(count, 0)
        except SystemError as error:
            raise kafka_exception(error) from None
        if self.client.login_error is not None:
            raise self.client.login_error
        problems = list(filter(None, map(Message.error, messages)))
        for problem in problems:
            if problem.code() == KafkaError._FATAL:  # librdkafka reports it only once.
                raise KafkaException(problem)
        if self._rebalanced:
            # The messages may be older than the rebalance, so they are fetched again.
            self._rebalanced, self._retry_at, self.to_seek = False, 0, set(self.cursors)
            return [], False
        return messages, bool(problems)

    def uncommitted(self) -> list[TopicPartition]:
        changed = [own for own in self.cursors.values() if own.metadata_changed or own.next != own.committed]
        return [self._offset(own.number, own.next, own.metadata) for own in changed]

    def mark_committed(self) -> None:
        for cursor in self.cursors.values():
            cursor.committed, cursor.first_polled, cursor.metadata_changed = cursor.next, None, False

    async def commit(self, offsets: list[TopicPartition]) -> None:
        """Commit outside a transaction. In an incremental rebalance, a commit can fail for a moment."""
        client = self.client
        for tries_left in reversed(range(_COMMIT_TRIES)):
            try:
                _raise_errors(
                    await client.call(lambda: client.native.commit(offsets=offsets, asynchronous=False))
                )
                return
            except KafkaException as error:
                if error.args[0].code() not in _REBALANCING or not tries_left:
                    raise
            await asyncio.sleep(0.1)

    async def commits(self, numbers: Collection[int]) -> dict[int, StoredCommit]:
        """Read the group's commits. The broker answers once no transaction on them is open."""
        client, partitions = self.client, self._partitions(numbers)
        try:
            stored = _raise_errors(
                await client.call(lambda: client.native.committed(partitions, client.timeout))
            )
        except KafkaException as error:
            if error.args[0].code() not in _COMMITS_WITHHELD or client.login_error:
                raise
            raise BrokerDown(
                "Kafka did not return the group's commits in time. Its coordinator is down, or an open "
                'transaction holds them. If this lasts, see "Commits held by a transaction" in the runbook.'
            ) from None
        found = {}
        for commit in stored:
            if commit.offset >= 0:
                text, _, source = (commit.metadata or "").partition("\n")
                epoch = NO_EPOCH if commit.leader_epoch is None else commit.leader_epoch
                found[commit.partition] = StoredCommit(LogPosition(commit.offset, epoch), text, source)
        return found

    async def _start(self, numbers: set[int]) -> None:
        """Make a cursor for each partition. One without a leader is left for the next try."""
        commits = await self.commits(numbers)
        # The watermarks are read after the commits, so a commit is never past the end by a race.
        logs = {key.number: marks for key, marks in (await watermarks(self._cluster, [self._topic])).items()}
        if self.options.start == "latest" and len(commits) < len(numbers):
            if not await self._start_new_group(logs):
                return
            commits = await self.commits(numbers)
        for number in numbers & logs.keys():
            marks, commit = logs[number], commits.get(number)
            position = await self._resume(number, commit, marks) if commit else LogPosition(marks.start)
            self.cursors[number] = Cursor(number, position, position, marks.end * self.options.bounded_reads)
            self.to_seek.add(number)

    async def _start_new_group(self, logs: dict[int, Watermarks]) -> bool:
        """Commit the end of every partition, if the group has no commit. Return False to try again later.

        So a partition that is added later, and has no commit, is read from its start.
        """
        numbers = (await self._cluster.layout(self._topic, "Read")).leaders.keys()
        if await self.commits(numbers):
            return True
        if logs.keys() == numbers:
            await self.commit([self._offset(number, LogPosition(logs[number].end), "") for number in numbers])
        return logs.keys() == numbers

    async def _resume(self, number: int, commit: StoredCommit, marks: Watermarks) -> LogPosition:
        epoch_end = await find_epoch_end(self._cluster, Partition(self._topic, number), commit.position.epoch)
        position, reason, explanation, lost = resumption(commit, self._source, marks, epoch_end)
        if reason is not None:
            # It is committed first, so that only one member counts it, and only once.
            await self.commit([self._offset(number, position, commit.text)])
            self._events.resets[reason] += 1
            self._events.lost[number] += lost
            message = "Offset %d of %s, partition %d, %s. Reading goes on at offset %d."
            log.warning(message, commit.position.offset, self._topic, number, explanation, position.offset)
        return position

    def _seek(self) -> None:
        if cursors := [self.cursors[number] for number in self.to_seek if number in self.cursors]:
            native = self.client.native
            native.pause(self._partitions([cursor.number for cursor in cursors]))
            cursors = [cursor for cursor in cursors if not cursor.paused and not cursor.is_bounded]
            for cursor in cursors:
                native.seek(self._offset(cursor.number, cursor.next, ""))
            native.resume(self._partitions([cursor.number for cursor in cursors]))
        self.to_seek = set()

    def _take(
        self, number: int | None, messages: list[Message], found: PolledColumns, has_errors: bool
    ) -> int:
        """Add one partition's consecutive messages to `found`, and return their size."""
        cursor = self.cursors.get(-1 if number is None else number)
        end, undecoded = 0, None
        if has_errors and any(map(Message.error, messages)):
            for message in messages:
                if (error := message.error()) is None:
                    continue
                if error.code() == KafkaError._PARTITION_EOF:
                    end = message.offset() or 0
                elif error.code() in _UNDECODED:
                    undecoded = message.offset() or 0
                else:
                    raise (
                        PositionLost
                        if error.code() == KafkaError._AUTO_OFFSET_RESET
                        else KafkaException(error)
                    )
            messages = [message for message in messages if message.error() is None]
        if cursor is None or cursor.number in self.to_seek or cursor.paused or cursor.is_bounded:
            return 0
        if messages and (messages[0].offset() or 0) < cursor.next.offset:
            self.to_seek.add(cursor.number)  # librdkafka is not at the cursor, and nothing may come twice.
            return 0
        size = 0
        if messages and undecoded is None:
            last = messages[-1].offset() or 0
            try:
                size = _add_messages(found, cursor.number, messages)
            except (SystemError, UnicodeDecodeError):  # A header's name is not UTF-8.
                undecoded = last
            else:
                epoch = messages[-1].leader_epoch()
                cursor.next = LogPosition(last + 1, NO_EPOCH if epoch is None else epoch)
        if undecoded is not None:
            cursor.bounded_until = max(undecoded, cursor.next.offset) + 1
            self.to_seek.add(cursor.number)
        elif end > cursor.next.offset:  # Only markers and aborted records were left.
            [reached] = self.client.native.position(self._partitions([cursor.number]))
            cursor.next = LogPosition(end, max(cursor.next.epoch, reached.leader_epoch or NO_EPOCH))
        return size

    async def _read_bounded(self, found: PolledColumns, limit: int) -> None:
        """Read from one of the partitions that librdkafka must not read now. They take turns."""
        cursor = next((own for own in self.cursors.values() if own.is_bounded and not own.paused), None)
        if cursor is None:
            return
        self.cursors[cursor.number] = self.cursors.pop(cursor.number)
        partition, offset = Partition(self._topic, cursor.number), cursor.next.offset
        call = FetchCall({partition: FetchPosition(offset, FETCH_BYTES)})
        reply: FetchReply = await self._cluster.ask_leader(partition, "Read", call, "records")
        if (fetched := reply.partitions.get(partition)) is None:
            return  # A quota throttles this client.
        if fetched.error == KafkaError.OFFSET_OUT_OF_RANGE:
            raise PositionLost
        if fetched.error:
            raise self._cluster.failure(fetched.error, "Read", topic=self._topic)
        try:
            read = decode_batches(partition, fetched.data, fetched.aborted, offset, limit)
            records, end = read.records, read.next_position
        except TooLarge:
            offsets = rest_of_batch(fetched.data, offset)[:limit]
            why = f"the producer's batch expands beyond {MAX_EXPANDED_BYTES >> 20} MiB, so it was not read"
            records, end = [unread(position, why) for position in offsets], offsets.stop
        found.add_records(cursor.number, records)
        if end > offset:
            cursor.next = LogPosition(end)
            self.to_seek.add(cursor.number)

    def _on_assign(self, native: Consumer, partitions: list[TopicPartition]) -> None:
        """Take the partitions, paused until `_start` has found their positions."""
        numbers = [partition.partition for partition in partitions]
        # The offset must be a number. librdkafka would look up "beginning" later, and undo a seek.
        paused = [TopicPartition(self._topic, number, 0) for number in numbers]
        native.assign(paused) if self.options.rebalance == "eager" else native.incremental_assign(paused)
        native.pause(paused)
        self._assigned.update(numbers)
        self._rebalanced = True

    def _on_revoke(self, _: Consumer, partitions: list[TopicPartition]) -> None:
        for partition in partitions:
            self._assigned.discard(partition.partition)
            self.cursors.pop(partition.partition, None)
        self._rebalanced = True

    def _partitions(self, numbers: Collection[int]) -> list[TopicPartition]:
        return [TopicPartition(self._topic, number) for number in numbers]

    def _offset(self, number: int, position: LogPosition, text: str) -> TopicPartition:
        metadata = StoredCommit(position, text, self._source).metadata
        return TopicPartition(self._topic, number, position.offset, metadata, position.epoch)

    def _config(self, group: str, name: str) -> dict[str, Any]:
        config = {
            "group.id": group,
            "client.id": f"{self._cluster.settings.client_id}-{name}",
            "enable.auto.commit": False,
            "enable.auto.offset.store": False,
            "auto.offset.reset": "error",
            "enable.partition.eof": True,
            "isolation.level": "read_committed",
            "check.crcs": True,
            "topic.metadata.refresh.interval.ms": 5000,  # Added partitions are noticed within this time.
            "max.poll.interval.ms": 900_000,
            "fetch.wait.max.ms": 100,
            "fetch.queue.backoff.ms": 20,
            "fetch.max.bytes": FETCH_BYTES,
            "queued.min.messages": 40_000,
            "queued.max.messages.kbytes": 8192,
            "receive.message.max.bytes": MAX_EXPANDED_BYTES,  # It also limits how far zstd expands.
        }
        if self.options.rebalance == "consumer":
            # No static membership: this protocol would refuse a dead member's successor for a whole session.
            return config | {"group.protocol": "consumer"}
        return config | {
            "group.instance.id": name,
            # Workers on aiokafka offer only roundrobin.
            "partition.assignment.strategy": "roundrobin"
            if self.options.rebalance == "eager"
            else "cooperative-sticky",
            "session.timeout.ms": round(SESSION_SECONDS * 1000),
            "heartbeat.interval.ms": 500,
        }


def _add_messages(found: PolledColumns, partition: int, messages: list[Any]) -> int:
    """Add messages, and return their size. Each column is one loop in C, for speed."""
    headers: list[Any] = list(map(Message.headers, messages))  # It can fail, so it comes before any change.
    keys = list(map(Message.key, messages))
    offsets: Any = range(messages[0].offset(), messages[-1].offset() + 1)
    if len(offsets) != len(messages):
        offsets = list(map(Message.offset, messages))
    times = list(map(itemgetter(1), map(Message.timestamp, messages)))
    if -1 in times:
        times = [NO_TIMESTAMP if time_ms == -1 else time_ms for time_ms in times]
    found.add(partition, offsets, array("q", times), keys, map(Message.value, messages), headers)
    size = sum(map(len, messages)) + sum(map(len, filter(None, keys)))
    if any(headers):
        values = list(map(itemgetter(1), itertools.chain.from_iterable(filter(None, headers))))
        size += _HEADER_BYTES * len(values) + sum(map(len, filter(None, values)))
    return size


def _raise_errors(partitions: list[TopicPartition]) -> list[TopicPartition]:
    for partition in partitions:
        if partition.error is not None:
            raise KafkaException(partition.error)
    return partitions
