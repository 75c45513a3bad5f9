"""Converts between stream entries and records, and writes records to streams."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from geowatch.brokers.errors import NoSuchTopic, TooLarge
from geowatch.brokers.redis.connection import Command, RedisConnection, script
from geowatch.brokers.redis.topics import Catalog, TopicKeys, key_of, no_such_topic
from geowatch.brokers.types import Headers, ProducerRecord, Record, Written
from geowatch.config.redis import RESERVED_PREFIX, RedisSettings
from geowatch.keys.partitioners import murmur2_partition

Entry = list[Any]
"""An entry as Redis sends it: the id, then a flat list of names and values."""

SEQUENCE_BITS = 64
LAST_SEQUENCE = (1 << SEQUENCE_BITS) - 1
LAST_POSITION = (1 << 2 * SEQUENCE_BITS) - 1

_RESERVED = RESERVED_PREFIX.encode()
_TIMESTAMP = _RESERVED + b"ts"
_PACKED = _RESERVED + b"headers"
_MAX_PLAIN_HEADERS = 1000
"""A script can pass only about 8,000 arguments to one command."""
_ENTRY_OVERHEAD = 40
_unpack = msgspec.msgpack.Decoder(list[tuple[bytes, bytes | None]]).decode

_TOMBSTONE_MS = 24 * 3600 * 1000
"""Tombstones stay this long, so that a follower that was offline still sees a deletion."""
_COMPACT = script("compact")


def position_of(entry_id: bytes) -> int:
    milliseconds, _, sequence = entry_id.partition(b"-")
    return int(milliseconds) << SEQUENCE_BITS | int(sequence)


def id_of(position: int) -> str:
    position = min(max(position, 0), LAST_POSITION)
    return f"{position >> SEQUENCE_BITS}-{position & LAST_SEQUENCE}"


def parse_id(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,20})-([0-9]{1,20})", text)
    if match is None or max(int(match[1]), int(match[2])) > LAST_SEQUENCE:
        raise ValueError("not an entry id such as 1700000000000-0")
    return position_of(text.encode())


def size_of(entry: Entry) -> int:
    return _ENTRY_OVERHEAD + sum(map(len, entry[1]))


class EntryCodec:
    """Converts entries and records. Every field but the key, the data and geowatch's own is a header."""

    def __init__(self, settings: RedisSettings) -> None:
        self._key = settings.key_field.encode()
        self._data = settings.data_field.encode()
        self._max_bytes = settings.max_record_bytes

    def records(self, entries: Iterable[Entry]) -> list[Record]:
        key, data = self._key, self._data
        records = []
        for entry_id, fields in entries:
            time, _, sequence = entry_id.partition(b"-")
            milliseconds = int(time)
            position = milliseconds << SEQUENCE_BITS | int(sequence)
            if len(fields) == 4 and fields[0] == key and fields[2] == data:
                records.append(Record(position, milliseconds, fields[1], fields[3]))
            else:
                records.append(self._record(position, milliseconds, fields))
        return records

    def _record(self, position: int, timestamp_ms: int, fields: list[bytes]) -> Record:
        key = data = None
        headers: list[tuple[str, bytes | None]] = []
        for name, value in zip(fields[::2], fields[1::2], strict=True):
            if name == self._key and key is None:
                key = value
            elif name == self._data and data is None:
                data = value
            elif name == _TIMESTAMP and len(value) < 19 and value.isdigit():
                timestamp_ms = int(value)
            elif name == _PACKED and (packed := _packed_headers(value)) is not None:
                headers += packed
            else:
                headers.append((name.decode(errors="surrogateescape"), value))
        return Record(position, timestamp_ms, key, data, headers or ())

    def fields(self, topic: str, record: ProducerRecord) -> list[bytes]:
        key, value = record.key, record.value
        if key is not None and value is not None:
            fields = [self._key, key, self._data, value]
            size = len(key) + len(value)
        else:
            fields = [self._key, key] if key is not None else [] if value is None else [self._data, value]
            size = len(key or value or b"")
        if record.headers or not fields:
            headers = self._header_fields(record.headers) or [_PACKED, msgspec.msgpack.encode([])]
            fields += headers
            size += sum(map(len, headers))
        if size > self._max_bytes:
            raise TooLarge(
                f"A record of {size:,} bytes is too large for {topic}: "
                f"max_record_bytes under [redis] is {self._max_bytes:,}."
            )
        if record.timestamp_ms is not None and record.timestamp_ms >= 0:
            fields += (_TIMESTAMP, b"%d" % record.timestamp_ms)
        return fields

    def _header_fields(self, headers: Headers) -> list[bytes]:
        """Give each header a field. From the first that cannot have one, pack the rest, to keep the order."""
        named = [(name.encode(errors="surrogateescape"), value) for name, value in headers]
        fields: list[bytes] = []
        for index, (name, value) in enumerate(named):
            reserved = name in (self._key, self._data) or name.startswith(_RESERVED)
            if value is None or reserved or index == _MAX_PLAIN_HEADERS:
                return [*fields, _PACKED, msgspec.msgpack.encode(named[index:])]
            fields += (name, value)
        return fields


def _packed_headers(packed: bytes) -> list[tuple[str, bytes | None]] | None:
    try:
        return [(name.decode(errors="surrogateescape"), value) for name, value in _unpack(packed)]
    except msgspec.DecodeError:
        return None


class StreamWriter:
    def __init__(
        self, redis: RedisConnection, catalog: Catalog, codec: EntryCodec, settings: RedisSettings
    ) -> None:
        self._redis, self._catalog, self._codec, self._settings = redis, catalog, codec, settings
        self._round_robin = itertools.count()

    async def assign_shards(
        self, topic: str, records: Sequence[ProducerRecord]
    ) -> tuple[TopicKeys, list[int]]:
        """Return the topic's layout and each record's shard. Records without a key go round robin."""
        layout = await self._catalog.layout(topic)
        layout.require_shards()
        named = {record.partition for record in records} - {None}
        if not named <= layout.streams.keys():
            layout = await self._catalog.layout(topic, fresh=True)
        count = len(layout.streams)
        if unknown := named - layout.streams.keys():
            raise NoSuchTopic(f"{topic} has no shard {unknown.pop()}: it has {count}.")
        keys = {record.key for record in records if record.partition is None}
        hashed = {key: murmur2_partition(key, count) for key in keys if key is not None}
        return layout, [
            record.partition
            if record.partition is not None
            else (next(self._round_robin) % count if record.key is None else hashed[record.key])
            for record in records
        ]

    def max_entries(self, layout: TopicKeys) -> int | None:
        return None if layout.compacted else self._settings.of_topic(layout.name).max_entries

    async def write(self, topic: str, records: Sequence[ProducerRecord]) -> list[Written]:
        layout, shards = await self.assign_shards(topic, records)
        commands = [self._append(layout, *placed) for placed in zip(shards, records, strict=True)]
        if max_entries := self.max_entries(layout):
            commands += [
                ("XTRIM", layout.streams[shard], "MAXLEN", "~", max_entries) for shard in set(shards)
            ]
        ids = (await self._redis.call_all(commands))[: len(records)]
        if None in ids:
            self._catalog.forget(topic)
            raise no_such_topic(topic)
        return [Written(shard, position_of(entry_id)) for shard, entry_id in zip(shards, ids, strict=True)]

    def _append(self, layout: TopicKeys, shard: int, record: ProducerRecord) -> Command:
        stream, fields = layout.streams[shard], self._codec.fields(layout.name, record)
        if layout.compacted and record.key is not None:
            keys = (stream, key_of(layout.name, "latest"), key_of(layout.name, "obsolete"))
            delay = int(self._settings.compaction_delay * 1000)
            lifetime = "" if record.value is not None else _TOMBSTONE_MS
            must_exist = int(shard not in layout.unwritten)
            return ("EVAL", _COMPACT, 3, *keys, shard, record.key, delay, lifetime, must_exist, *fields)
        if shard in layout.unwritten:
            return ("XADD", stream, "*", *fields)
        return ("XADD", stream, "NOMKSTREAM", "*", *fields)
