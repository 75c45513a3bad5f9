"""Implements a group consumer that owns whole shards, and produces and commits in one atomic step.

Redis shares a stream's entries among a group's consumers, which would break each key's order. So members
lease shards in a hash, the roster, and only a shard's owner can commit. An owner processes a shard's pending
entries, whoever read them, before any new ones. The roster also holds each commit's metadata.
"""

import asyncio
import contextlib
import itertools
import logging
import math
import secrets
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from geowatch.brokers.consumer import ConsumerEvents, GroupConsumer
from geowatch.brokers.errors import BrokerError, NoSuchTopic, Refused
from geowatch.brokers.redis.connection import Argument, Command, RedisConnection, script
from geowatch.brokers.redis.entries import Entry, EntryCodec, StreamWriter, position_of, size_of
from geowatch.brokers.redis.errors import GroupExists, StreamMissing, command_denied
from geowatch.brokers.redis.members import roster_key
from geowatch.brokers.redis.topics import Catalog, TopicKeys, key_of
from geowatch.brokers.types import Batch, ProducerRecord
from geowatch.text import printable

_PRODUCE_AND_COMMIT = script("produce_and_commit")
_WIDTHS = [b"%d" % width for width in range(2048)]

POLL_ENTRIES = 2000
POLL_BYTES = 4 << 20
_FIRST_POLL_ENTRIES = 64
_CLEANUP_SECONDS = 30
_LEAVE_SECONDS = 2
_POLL, _HEARTBEAT, _LEAVE = script("poll"), script("heartbeat"), script("leave")
_METADATA = script("metadata")

log = logging.getLogger(__name__)


async def read_metadata(redis: RedisConnection, layout: TopicKeys, group: str) -> dict[int, str]:
    """Return the metadata of a group's last commit on each shard that has any."""
    keys = (roster_key(layout.name, group), *layout.streams.values())
    found = await redis.call("EVAL_RO", _METADATA, len(keys), *keys, key_of(group))
    return {shard: metadata.decode(errors="replace") for shard, metadata in found}


class ShardCommit(NamedTuple):
    shard: int
    stream: bytes
    ids: list[bytes]
    """The entries to acknowledge. There are none if only the metadata changes."""
    metadata: str


class EncodedRecords(NamedTuple):
    records: list[ProducerRecord]
    fields: list[list[bytes]]
    """The stream entry of each record."""


class BatchCommit:
    def __init__(self, redis: RedisConnection, catalog: Catalog, writer: StreamWriter) -> None:
        self._redis, self._catalog, self._writer = redis, catalog, writer

    async def run(
        self,
        roster: bytes,
        group: bytes,
        member: bytes,
        inputs: Sequence[ShardCommit],
        outcomes: Mapping[str, EncodedRecords],
    ) -> None:
        """Write the output and commit the inputs."""
        keys = [roster, *(commit.stream for commit in inputs)]
        arguments: list[Argument] = [group, member, len(inputs)]
        for shard, _, ids, metadata in inputs:
            arguments += (shard, metadata.encode(), len(ids), *ids)
        entries: list[bytes] = []
        for topic, (records, encoded) in outcomes.items():
            if not records:
                continue
            layout, shards = await self._writer.assign_shards(topic, records)
            by_shard: defaultdict[int, list[list[bytes]]] = defaultdict(list)
            for shard, fields in zip(shards, encoded, strict=True):
                by_shard[shard].append(fields)
            max_entries = self._writer.max_entries(layout) or 0
            for shard, own in by_shard.items():
                keys.append(layout.streams[shard])
                arguments += (int(shard not in layout.unwritten), max_entries, len(own))
                for fields in own:
                    entries.append(_WIDTHS[len(fields)])
                    entries += fields
        if len(keys) > 1:
            result, subject = await self._redis.call(
                "EVAL", _PRODUCE_AND_COMMIT, len(keys), *keys, *arguments, *entries
            )
            if result != b"committed":
                for topic in outcomes:
                    self._catalog.forget(topic)
                raise self._error(result, printable(subject))

    def _error(self, result: bytes, subject: str) -> BrokerError:
        if result == b"missing":
            return NoSuchTopic(f"{subject} is no longer a stream, so nothing was written. Create it again.")
        if result == b"denied":
            return command_denied(self._redis.user, subject.upper())
        return BrokerError(
            f"Another worker took over {subject}, so this batch is left to it. "
            "If that keeps happening, raise lease under [redis]."
        )


class RedisGroupConsumer(GroupConsumer):
    def __init__(
        self,
        redis: RedisConnection,
        catalog: Catalog,
        codec: EntryCodec,
        batch_commit: BatchCommit,
        *,
        topic: str,
        group: str,
        member: str,
        lease: float,
    ) -> None:
        self._redis, self._catalog, self._codec, self._batch_commit = redis, catalog, codec, batch_commit
        self._topic, self._group, self._lease = topic, key_of(group), lease
        self._group_name = group
        self._roster = roster_key(topic, group)
        # A restarted worker, or one on another host, may have the same name.
        self._member = key_of(f"{member}-{secrets.token_hex(4)}")
        self._streams: Mapping[int, bytes] = {}
        self._joined = False
        self._polled: dict[int, list[bytes]] = {}
        self._produced: dict[str, EncodedRecords] = {}
        self._events = ConsumerEvents()
        self._epochs: dict[int, int] = {}
        self._next_epoch = itertools.count()
        self._paused: set[int] = set()
        self._metadata: dict[int, str] = {}
        self._unstored: set[int] = set()
        """The shards whose metadata the next commit must store, even without entries."""
        self._busy: set[int] = set()
        self._size = _FIRST_POLL_ENTRIES
        self._cleanup_at = -math.inf

    async def poll(self, wait: float) -> list[Batch]:
        self._polled, self._produced = {}, {}
        deadline = time.monotonic() + wait
        while True:
            pause = min(deadline - time.monotonic(), self._lease / 4, 0.5)
            try:
                entries = self._limit_bytes(await self._next(pause))
            except StreamMissing:
                # The group or the topic is gone; joining again tells which.
                if not self._joined:
                    raise
                self._joined, entries = False, {}
            if entries or time.monotonic() >= deadline:
                self._polled = {shard: [entry[0] for entry in page] for shard, page in entries.items()}
                return [Batch(shard, self._codec.records(page)) for shard, page in entries.items()]

    async def heartbeat(self) -> None:
        await self._redis.call(*self._roster_command(_HEARTBEAT), int(self._lease * 1000))

    async def produce(self, topic: str, records: Sequence[ProducerRecord]) -> None:
        fields_of = self._codec.fields  # It refuses a record that is too large. Nothing else does.
        encoded = [fields_of(topic, record) for record in records]
        produced = self._produced.setdefault(topic, EncodedRecords([], []))
        produced.records.extend(records)
        produced.fields.extend(encoded)

    async def produce_accepted(self, topic: str, records: Sequence[ProducerRecord]) -> dict[int, Refused]:
        try:
            await self.produce(topic, records)
        except Refused:
            return await super().produce_accepted(topic, records)
        return {}

    async def produce_and_commit(self, outcomes: Mapping[str, Sequence[ProducerRecord]]) -> None:
        polled = {shard: ids for shard, ids in self._polled.items() if ids}
        inputs = [
            ShardCommit(shard, self._streams[shard], polled.get(shard, []), self._metadata.get(shard, ""))
            for shard in self._unstored.union(polled)
        ]
        try:
            for topic, records in outcomes.items():
                await self.produce(topic, records)
            await self._batch_commit.run(self._roster, self._group, self._member, inputs, self._produced)
        except BaseException:
            await self.rewind()
            raise
        self._polled, self._produced, self._unstored = {}, {}, set()

    async def rewind(self) -> None:
        self._polled, self._produced = {}, {}
        self._assign(self._epochs, restarted=self._epochs)

    def take_events(self) -> ConsumerEvents:
        events, self._events = self._events, ConsumerEvents()
        return events

    def assignment(self) -> Mapping[int, int]:
        return self._epochs

    def pause(self, partition: int, position: int | None = None) -> None:
        self._paused.add(partition)
        if position is not None and (ids := self._polled.get(partition)):
            # The entries that are given back stay pending, so they are claimed before any new ones.
            del ids[bisect_left(ids, position, key=position_of) :]

    def resume(self, partition: int) -> None:
        self._paused.discard(partition)

    async def committed_metadata(self, partitions: Collection[int]) -> dict[int, str]:
        stored = await read_metadata(self._redis, await self._catalog.layout(self._topic), self._group_name)
        return {shard: stored.get(shard, "") for shard in partitions}

    def set_metadata(self, partition: int, metadata: str) -> None:
        self._metadata[partition] = metadata
        self._unstored.add(partition)

    async def close(self) -> None:
        await self.rewind()
        self._joined = False
        if self._streams:
            with contextlib.suppress(BrokerError, TimeoutError):
                async with asyncio.timeout(_LEAVE_SECONDS):
                    await self._redis.call(*self._roster_command(_LEAVE))

    def _assign(self, shards: Collection[int], restarted: Collection[int]) -> None:
        """Own these shards. A restarted one gets a new epoch, and loses its pause and its metadata."""
        kept = {shard for shard in shards if shard in self._epochs and shard not in restarted}
        self._epochs = {
            shard: self._epochs[shard] if shard in kept else next(self._next_epoch) for shard in shards
        }
        self._paused &= kept
        self._unstored &= kept
        self._metadata = {shard: text for shard, text in self._metadata.items() if shard in kept}

    def _roster_command(self, source: bytes) -> Command:
        keys = (self._roster, *self._streams.values())
        return ("EVAL", source, len(keys), *keys, self._group, self._member)

    async def _next(self, pause: float) -> dict[int, list[Entry]]:
        pending = await self._rebalance()
        if not pending:
            await asyncio.sleep(pause)
            return {}
        if unfinished := [shard for shard, count in pending.items() if count]:
            return await self._claim(unfinished)
        return await self._drop_out_of_order(await self._read(list(pending), pause))

    async def _rebalance(self) -> dict[int, int]:
        """Renew the lease. Return the shards to read, with the number of pending entries on each."""
        layout = await self._catalog.layout(self._topic, fresh=not self._joined)
        if not self._joined or len(layout.streams) != len(self._streams):
            await self._join(layout)
        cleanup = time.monotonic() >= self._cleanup_at
        if cleanup:
            self._cleanup_at = time.monotonic() + _CLEANUP_SECONDS
        owned = await self._redis.call(*self._roster_command(_POLL), int(self._lease * 1000), int(cleanup))
        self._assign([shard for shard, _, _ in owned], [shard for shard, _, taken in owned if taken])
        return {shard: pending for shard, pending, _ in owned if shard not in self._paused}

    async def _join(self, layout: TopicKeys) -> None:
        layout.require_shards()
        present = await self._redis.pipeline(
            [("XPENDING", key, self._group) for key in layout.streams.values()]
        )
        # A shard that was added to an existing group's topic is read from its start.
        is_new = all(isinstance(reply, StreamMissing) for reply in present)
        is_recreated = is_new and bool(self._streams)
        start = "$" if is_new and not is_recreated and self.options.start == "latest" else "0"
        creations: list[Command] = [
            (
                "XGROUP",
                "CREATE",
                key,
                self._group,
                start,
                *(["MKSTREAM"] if shard in layout.unwritten else []),
            )
            for (shard, key), reply in zip(layout.streams.items(), present, strict=True)
            if isinstance(reply, StreamMissing)
        ]
        for reply in await self._redis.pipeline(creations):
            if isinstance(reply, BrokerError) and not isinstance(reply, GroupExists):
                raise reply
        if is_recreated:
            log.warning(
                "%s or its group was deleted and created again. Reading goes on at its start.", self._topic
            )
            self._events.resets["recreated"] += 1
        self._streams, self._joined = layout.streams, True

    async def _claim(self, shards: list[int]) -> dict[int, list[Entry]]:
        options = (self._group, self._member, 0, "0-0", "COUNT", max(1, self._size // len(shards)))
        replies = await self._redis.call_all(
            [("XAUTOCLAIM", self._streams[shard], *options) for shard in shards]
        )
        if lost := {shard: len(reply[2]) for shard, reply in zip(shards, replies, strict=True) if reply[2]}:
            self._events.lost.update(lost)
            message = "%d entries of %s were trimmed or deleted before they were processed."
            log.warning(message, sum(lost.values()), self._topic)
        return {shard: reply[1] for shard, reply in zip(shards, replies, strict=True) if reply[1]}

    async def _read(self, shards: list[int], pause: float) -> dict[int, list[Entry]]:
        """Read new entries. Shards that filled their last read share a whole poll, to get full batches."""
        busy = [shard for shard in shards if shard in self._busy]
        quiet = [shard for shard in shards if shard not in self._busy]
        counts = {
            shard: max(1, self._size // len(busy if shard in self._busy else shards)) for shard in shards
        }
        if busy or pause <= 0:
            replies = await self._redis.call_all(
                [self._read_command(subset, counts[subset[0]]) for subset in (busy, quiet) if subset]
            )
        else:
            block = ("BLOCK", math.ceil(pause * 1000))
            replies = [
                await self._redis.call(*self._read_command(quiet, counts[quiet[0]], block), blocks=pause)
            ]
        numbers = {self._streams[shard]: shard for shard in shards}
        entries = {numbers[key]: page for reply in replies for key, page in reply or () if page}
        self._busy = {shard for shard, page in entries.items() if len(page) >= self._size // len(shards)}
        return entries

    def _read_command(self, shards: list[int], count: int, block: Command = ()) -> Command:
        keys = [self._streams[shard] for shard in shards]
        options = ("GROUP", self._group, self._member, "COUNT", count, *block)
        return ("XREADGROUP", *options, "STREAMS", *keys, *">" * len(keys))

    async def _drop_out_of_order(self, entries: dict[int, list[Entry]]) -> dict[int, list[Entry]]:
        """Drop shards on which a delayed former owner has read earlier entries. Those are claimed first."""
        replies = await self._redis.call_all(
            [("XPENDING", self._streams[shard], self._group) for shard in entries]
        )
        oldest = dict(zip(entries, (reply[1] for reply in replies), strict=True))
        return {shard: page for shard, page in entries.items() if page[0][0] == oldest[shard]}

    def _limit_bytes(self, entries: dict[int, list[Entry]]) -> dict[int, list[Entry]]:
        """Limit this poll's bytes, and size the next read. Entries that are cut off stay pending."""
        if not entries:
            return entries
        count = sum(map(len, entries.values()))
        size = sum(sum(map(size_of, page)) for page in entries.values())
        fitting = max(1, POLL_BYTES * count // size)
        self._size = min(4 * self._size, POLL_ENTRIES, fitting)
        if size <= 2 * POLL_BYTES:
            return entries
        kept: dict[int, list[Entry]] = {}
        room = POLL_BYTES
        for shard, page in entries.items():
            for entry in page:
                if room > 0:
                    kept.setdefault(shard, []).append(entry)
                    room -= size_of(entry)
        return kept
