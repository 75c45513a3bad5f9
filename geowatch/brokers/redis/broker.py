"""Implements the broker interface for Redis. A topic is a set of streams, and each is a partition."""

from collections.abc import Collection, Mapping, Sequence

from geowatch.brokers.arrays import CommitArrays, to_arrays
from geowatch.brokers.consumer import GroupConsumer
from geowatch.brokers.errors import BrokerError, Unsupported
from geowatch.brokers.interface import READ_BYTES, Broker, each_answer
from geowatch.brokers.redis.connection import RedisConnection, checked, pairs
from geowatch.brokers.redis.consumer import BatchCommit, RedisGroupConsumer, read_metadata
from geowatch.brokers.redis.diagnosis import diagnose
from geowatch.brokers.redis.entries import EntryCodec, StreamWriter, id_of, parse_id
from geowatch.brokers.redis.errors import KeyDenied, StreamMissing
from geowatch.brokers.redis.groups import UNWRITTEN, CommitReader, StreamInfo
from geowatch.brokers.redis.members import membership
from geowatch.brokers.redis.reading import RangeSampler, StreamReader
from geowatch.brokers.redis.topics import Catalog, key_of
from geowatch.brokers.types import (
    Commit,
    FetchResult,
    Finding,
    HeadRecord,
    Membership,
    Partition,
    ProducerRecord,
    RequiredAccess,
    Topic,
    TopicLimits,
    Watermarks,
    Written,
)
from geowatch.config.redis import RedisSettings

_REMEMBERED_GROUPS = 10_000


class RedisBroker(Broker):
    kind = "redis"

    def __init__(self, settings: RedisSettings) -> None:
        self._settings = settings
        self._redis = redis = RedisConnection(settings)
        self.address = redis.address
        self._codec = codec = EntryCodec(settings)
        self._catalog = catalog = Catalog(redis, settings)
        self._commits = CommitReader(redis)
        self._reader = StreamReader(redis, catalog, codec)
        self._sampler = RangeSampler(redis, codec)
        self._writer = StreamWriter(redis, catalog, codec, settings)
        # A group belongs to a stream, so its members are found through the topics it was seen on.
        self._topics_of: dict[str, set[str]] = {}

    async def topics(self, names: Collection[str] | None = None) -> dict[str, Topic]:
        catalog = self._catalog
        layouts = await (catalog.all_layouts() if names is None else catalog.layouts(names, fresh=True))
        if not layouts:
            # The catalog may have sent no command, and an outage must not look like an empty server.
            await self._redis.pipeline([("PING",)])
        return {layout.name: layout.topic() for layout in layouts}

    async def limits(self, topics: Collection[str]) -> dict[str, TopicLimits]:
        return {
            layout.name: TopicLimits(
                compacted=layout.compacted,
                deletes=False if layout.compacted else (True if self._writer.max_entries(layout) else None),
                max_record_bytes=self._settings.max_record_bytes,
            )
            for layout in await self._catalog.layouts(topics)
        }

    async def watermarks(self, topics: Collection[str]) -> dict[Partition, Watermarks]:
        streams = await self._catalog.streams(topics)
        replies = await self._redis.pipeline([("XINFO", "STREAM", key) for key in streams.values()])
        watermarks, absent = {}, []
        for partition, reply in zip(streams, replies, strict=True):
            if isinstance(reply, StreamMissing):
                absent.append(partition)
            elif not isinstance(reply, KeyDenied):
                if b"entries-added" not in checked(reply):
                    raise Unsupported(f"Redis at {self.address} is too old. geowatch needs 7.0 or later.")
                watermarks[partition] = StreamInfo.of(reply).watermarks
        layouts = await self._catalog.layouts({partition.topic for partition in absent}, fresh=True)
        unwritten = {Partition(layout.name, number) for layout in layouts for number in layout.unwritten}
        return watermarks | {
            partition: UNWRITTEN.watermarks for partition in absent if partition in unwritten
        }

    async def groups(self, topics: Collection[str]) -> list[str]:
        streams = await self._catalog.streams(topics)
        replies = await self._redis.pipeline([("XINFO", "GROUPS", key) for key in streams.values()])
        found = {
            (pairs(group)[b"name"], partition.topic)
            for partition, reply in zip(streams, replies, strict=True)
            if not isinstance(reply, StreamMissing | KeyDenied)
            for group in checked(reply)
        }
        # A name that is not UTF-8 could be neither a label nor part of a reply.
        named = {
            (group, topic)
            for name, topic in found
            if (group := name.decode(errors="replace")).encode() == name
        }
        for group, topic in named:
            self._remember(group, [topic])
        return sorted({group for group, _ in named})

    async def commits(self, group: str, topics: Collection[str]) -> dict[Partition, Commit]:
        commits = await self._commits.of(key_of(group), await self._catalog.streams(topics))
        self._topics_of.get(group, set()).difference_update(topics)
        self._remember(group, {partition.topic for partition in commits})
        return commits

    async def group_commits(
        self, wanted: Mapping[str, Collection[str]]
    ) -> dict[str, dict[str, CommitArrays] | BrokerError]:
        return await each_answer({group: self._arrays(group, topics) for group, topics in wanted.items()})

    async def _arrays(self, group: str, topics: Collection[str]) -> dict[str, CommitArrays]:
        streams = await self._catalog.streams(topics)
        commits = await self.commits(group, topics)
        keys = {partition: streams.get(partition, b"") for partition in commits}
        return to_arrays(commits, {p: self._commits.lost(key_of(group), key) for p, key in keys.items()})

    async def commit_metadata(self, group: str, topic: str) -> dict[int, str]:
        return await read_metadata(self._redis, await self._catalog.layout(topic), group)

    async def members(self, group: str) -> Membership | None:
        if group not in self._topics_of:
            await self.groups(await self.topics())
        layouts = await self._catalog.layouts(self._topics_of.get(group, ()))
        return await membership(self._redis, group, layouts, self._settings.member_timeout)

    async def head_records(
        self, positions: Mapping[Partition, int], max_bytes: int
    ) -> dict[Partition, HeadRecord]:
        return await self._reader.head_records(positions, max_bytes)

    async def read(
        self, partition: Partition, position: int, *, max_bytes: int = READ_BYTES, wait: float = 0
    ) -> FetchResult:
        return await self._reader.read(partition, position, max_bytes, wait)

    async def read_back(self, partition: Partition, floor: int, before: int, count: int) -> FetchResult:
        return await self._reader.read_back(partition, floor, before, count)

    async def sample(
        self, partition: Partition, earlier: Watermarks, later: Watermarks, at: float, count: int
    ) -> FetchResult:
        return await self._sampler.sample(await self._catalog.stream(partition), earlier, later, at, count)

    async def position_at(self, partition: Partition, timestamp_ms: int) -> int:
        return await self._reader.position_at(partition, timestamp_ms)

    async def write(self, topic: str, records: Sequence[ProducerRecord]) -> list[Written]:
        return await self._writer.write(topic, records)

    async def create_topic(self, name: str, partitions: int, *, compacted: bool = False) -> None:
        await self._catalog.create(name, partitions, compacted)

    async def delete_topic(self, name: str) -> None:
        await self._catalog.delete(name)

    def group_consumer(self, topic: str, group: str, member: str) -> GroupConsumer:
        self._remember(group, [topic])
        parts = (self._redis, self._catalog, self._codec)
        batch_commit = BatchCommit(self._redis, self._catalog, self._writer)
        return RedisGroupConsumer(
            *parts, batch_commit, topic=topic, group=group, member=member, lease=self._settings.lease
        )

    async def diagnose(self, needs: Sequence[RequiredAccess]) -> list[Finding]:
        return await diagnose(self._redis, self._catalog, needs, self._settings.data_field)

    async def close(self) -> None:
        await self._redis.close()

    def spell_position(self, position: int) -> str:
        return id_of(position)

    def parse_position(self, spelled: int | str) -> int:
        return parse_id(str(spelled))

    def _remember(self, group: str, topics: Collection[str]) -> None:
        self._topics_of[group] = self._topics_of.pop(group, set()).union(topics)
        if len(self._topics_of) > _REMEMBERED_GROUPS:
            del self._topics_of[next(iter(self._topics_of))]
