"""Choosing each record's shard, and appending."""

import itertools
from collections.abc import Sequence

from geowatch.brokers.errors import NoSuchTopic
from geowatch.brokers.redis.catalog import Catalog, no_such_topic
from geowatch.brokers.redis.entries import Fields, position_of
from geowatch.brokers.redis.layout import Layout, key_of
from geowatch.brokers.redis.link import Command, Link, script
from geowatch.brokers.redis.settings import RedisSettings
from geowatch.brokers.types import Outgoing, Written
from geowatch.routing.partitioners import murmur2_partition

_TOMBSTONE_MS = 24 * 3600 * 1000
"""A follower that was away for less than this still learns of a deletion."""
_COMPACT = script("compact")


class Writer:
    def __init__(self, link: Link, catalog: Catalog, fields: Fields, settings: RedisSettings) -> None:
        self._link, self._catalog, self._fields, self._settings = link, catalog, fields, settings
        self._turns = itertools.count()

    async def place(self, topic: str, records: Sequence[Outgoing]) -> tuple[Layout, list[int]]:
        """Each record's shard. Records without a key take turns."""
        layout = await self._catalog.layout(topic)
        layout.require_shards()
        named = {record.partition for record in records} - {None}
        if not named <= layout.streams.keys():
            layout = await self._catalog.layout(topic, fresh=True)
        count = len(layout.streams)
        if strays := named - layout.streams.keys():
            raise NoSuchTopic(f"{topic} has no shard {strays.pop()}: it has {count}.")
        keys = {record.key for record in records if record.partition is None}
        hashed = {key: murmur2_partition(key, count) for key in keys if key is not None}
        return layout, [
            record.partition
            if record.partition is not None
            else (next(self._turns) % count if record.key is None else hashed[record.key])
            for record in records
        ]

    def max_entries(self, layout: Layout) -> int | None:
        return None if layout.compacted else self._settings.of_topic(layout.name).max_entries

    async def write(self, topic: str, records: Sequence[Outgoing]) -> list[Written]:
        layout, shards = await self.place(topic, records)
        commands = [self._append(layout, *placed) for placed in zip(shards, records, strict=True)]
        if most := self.max_entries(layout):
            commands += [("XTRIM", layout.streams[shard], "MAXLEN", "~", most) for shard in set(shards)]
        ids = (await self._link.all(commands))[: len(records)]
        if None in ids:
            self._catalog.forget(topic)
            raise no_such_topic(topic)
        return [Written(shard, position_of(entry_id)) for shard, entry_id in zip(shards, ids, strict=True)]

    def _append(self, layout: Layout, shard: int, record: Outgoing) -> Command:
        stream, fields = layout.streams[shard], self._fields.fields(layout.name, record)
        if layout.compacted and record.key is not None:
            keys = (stream, key_of(layout.name, "latest"), key_of(layout.name, "obsolete"))
            delay = int(self._settings.compaction_delay * 1000)
            lifetime = "" if record.value is not None else _TOMBSTONE_MS
            must_exist = int(shard not in layout.unwritten)
            return ("EVAL", _COMPACT, 3, *keys, shard, record.key, delay, lifetime, must_exist, *fields)
        if shard in layout.unwritten:
            return ("XADD", stream, "*", *fields)
        return ("XADD", stream, "NOMKSTREAM", "*", *fields)
