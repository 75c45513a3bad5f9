"""Finds, creates and deletes topics. Keys are looked up by name; only patterns and full lists use SCAN."""

import asyncio
import math
import re
import time
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from geowatch.brokers.errors import BrokerError, NoSuchTopic, Refused, Unsupported
from geowatch.brokers.redis.connection import Command, RedisConnection, checked, pairs, script
from geowatch.brokers.redis.errors import KeyDenied, StreamMissing
from geowatch.brokers.types import Partition, Topic
from geowatch.config.redis import MAX_SHARDS, RedisSettings
from geowatch.text import printable

FORMAT = b"1"

MAX_STREAMS = 20_000
_KEYS_PER_PAGE = 1000
_PAGES_PER_CALL = 100

_FRESH_SECONDS = 2
_LOOK_AHEAD = 256
"""How far past the last known shard to look for another."""
_TOPICS_AT_ONCE = 16
_SHARD = re.compile(r"(.+):(0|[1-9][0-9]{0,3})", re.DOTALL)
_CREATE = script("create")


def is_pattern(name: str) -> bool:
    return "*" in name


def key_of(name: str, suffix: int | str | None = None) -> bytes:
    """Return a topic's Redis key. All start with the topic's name, so one ACL pattern covers them."""
    return (name if suffix is None else f"{name}:{suffix}").encode(errors="surrogateescape")


@dataclass(frozen=True, slots=True)
class TopicKeys:
    name: str
    shape: Literal["numbered", "single", "pattern"]
    streams: Mapping[int, bytes]
    unwritten: frozenset[int] = frozenset()
    """Shards whose stream does not exist yet."""
    identity: str | None = None
    compacted: bool = False
    inferred: bool = False
    """True if the shard count comes only from the existing streams, not from settings or metadata."""

    def stream(self, number: int) -> bytes:
        if number not in self.streams:
            raise NoSuchTopic(f"{self.name} has no shard {number}: it has {len(self.streams)}.")
        return self.streams[number]

    def require_shards(self) -> None:
        if self.shape == "pattern":
            raise Unsupported(
                f"{self.name} is a pattern, which can be watched but not validated or written to. "
                "Use numbered streams: NAME:0, NAME:1 and so on."
            )

    def topic(self) -> Topic:
        numbers = tuple(sorted(self.streams))
        if self.shape != "pattern":
            return Topic(self.name, numbers, self.identity, partitioner="murmur2")
        return Topic(
            self.name,
            numbers,
            labels={number: printable(key) for number, key in self.streams.items()},
            unsaltable=(
                f"The streams of {self.name} are named after places, not chosen by a hash of the key, so no "
                "salt can move traffic between them. Split the hot stream by a finer prefix, "
                "or shard into numbered streams."
            ),
        )


class Discovery:
    """Finds the streams that match a pattern. A long SCAN continues over several calls."""

    def __init__(self, redis: RedisConnection, pattern: bytes, interval: float) -> None:
        self._redis, self._pattern, self._interval = redis, pattern, interval
        self._numbers: dict[bytes, int] = {}
        self._next_number = 0
        self._seen: set[bytes] = set()
        self._cursor = b"0"
        self._due = -math.inf
        self._lock = asyncio.Lock()

    def scan_soon(self) -> None:
        self._due = -math.inf

    async def streams(self) -> dict[int, bytes]:
        """Return the streams by number. A stream keeps its number, and no number is used twice."""
        async with self._lock:
            if time.monotonic() >= self._due:
                await self._advance()
        return {number: key for key, number in self._numbers.items()}

    async def _advance(self) -> None:
        options = ("MATCH", self._pattern, "COUNT", _KEYS_PER_PAGE, "TYPE", "stream")
        for _ in range(_PAGES_PER_CALL):
            self._cursor, keys = await self._redis.call("SCAN", self._cursor, *options)
            self._seen.update(keys)
            if len(self._seen) > MAX_STREAMS:
                self._cursor, self._seen = b"0", set()
                raise Unsupported(
                    f"More than {MAX_STREAMS:,} streams match {self._pattern.decode(errors='replace')}. "
                    "Name the topics, or use a narrower pattern."
                )
            if self._cursor == b"0":
                break
        for key in sorted(self._seen - self._numbers.keys()):
            self._numbers[key] = self._next_number
            self._next_number += 1
        if self._cursor == b"0":
            self._numbers = {key: number for key, number in self._numbers.items() if key in self._seen}
            self._seen = set()
            self._due = time.monotonic() + self._interval


class Catalog:
    """Looks up the streams of each topic, and caches them briefly."""

    def __init__(self, redis: RedisConnection, settings: RedisSettings) -> None:
        self._redis, self._settings = redis, settings
        self._cache: dict[str, tuple[float, TopicKeys]] = {}
        self._discoveries: dict[str, Discovery] = {}

    async def layout(self, name: str, *, fresh: bool = False) -> TopicKeys:
        when, layout = self._cache.get(name, (0, None))
        if fresh or layout is None or time.monotonic() - when > _FRESH_SECONDS:
            layout = await (self._load_pattern(name) if is_pattern(name) else self._load_named(name, layout))
            if layout is None:
                self.forget(name)
                raise no_such_topic(name)
            self._cache[name] = (time.monotonic(), layout)
        return layout

    async def stream(self, partition: Partition) -> bytes:
        layout = await self.layout(partition.topic)
        if partition.number not in layout.streams:
            layout = await self.layout(partition.topic, fresh=True)
        return layout.stream(partition.number)

    async def layouts(self, names: Collection[str], *, fresh: bool = False) -> list[TopicKeys]:
        """Return the layouts of the named topics that exist and that the user may see."""
        ordered, found = list(dict.fromkeys(names)), []
        for start in range(0, len(ordered), _TOPICS_AT_ONCE):
            lookups = [self.layout(name, fresh=fresh) for name in ordered[start : start + _TOPICS_AT_ONCE]]
            for result in await asyncio.gather(*lookups, return_exceptions=True):
                if isinstance(result, TopicKeys):
                    found.append(result)
                elif not isinstance(result, NoSuchTopic | KeyDenied):
                    raise result
        return found

    async def streams(self, names: Collection[str]) -> dict[Partition, bytes]:
        return {
            Partition(layout.name, number): key
            for layout in await self.layouts(names)
            for number, key in layout.streams.items()
        }

    async def all_layouts(self) -> list[TopicKeys]:
        """List all topics. Numbered streams form one topic, and any other stream is its own topic."""
        keys = (await self._discovery("*").streams()).values()
        names = {name for key in keys if (name := key.decode(errors="replace")).encode() == key}
        names = {name for name in names if not is_pattern(name)}
        prefixes = {match[1] for name in names if (match := _SHARD.fullmatch(name))}
        layouts = await self.layouts(sorted(prefixes | self._settings.topics.keys()), fresh=True)
        names -= {key.decode(errors="replace") for layout in layouts for key in layout.streams.values()}
        layouts += await self.layouts(sorted(names), fresh=True)
        # Other applications' streams may be temporary, so drop the deleted ones from the cache.
        self._cache = {
            layout.name: self._cache[layout.name] for layout in layouts if layout.name in self._cache
        }
        return layouts

    def forget(self, name: str) -> None:
        self._cache.pop(name, None)

    async def create(self, name: str, shards: int, compacted: bool) -> None:
        if is_pattern(name) or not name or not 1 <= shards <= MAX_SHARDS:
            raise Refused(
                f"Cannot create {name}: a topic needs a name without * and 1 to {MAX_SHARDS} shards."
            )
        existing = await self.layouts([name], fresh=True)
        if existing and len(existing[0].unwritten) < len(existing[0].streams):
            return
        shards = self._settings.of_topic(name).shards or shards
        keys = [key_of(name, "meta"), *(key_of(name, number) for number in range(shards))]
        try:
            await self._redis.call(
                "EVAL", _CREATE, len(keys), *keys, FORMAT, uuid.uuid4().hex, int(compacted)
            )
        except BrokerError as error:
            raise type(error)(
                f"{error} To create {name} by hand: {create_commands(name, shards, compacted)}"
            ) from None
        self._changed(name)

    async def delete(self, name: str) -> None:
        for layout in await self.layouts([name], fresh=True):
            layout.require_shards()
            own = [key_of(name, suffix) for suffix in ("meta", "latest", "obsolete")]
            replies = await self._redis.pipeline(
                [("XINFO", "GROUPS", key) for key in layout.streams.values()]
            )
            groups = {
                pairs(group)[b"name"] for reply in replies if isinstance(reply, list) for group in reply
            }
            rosters = [key_of(name, "owners:") + group for group in groups]
            await self._redis.call("UNLINK", *layout.streams.values(), *own, *rosters)
        self._changed(name)

    def _changed(self, name: str) -> None:
        self.forget(name)
        for discovery in self._discoveries.values():
            discovery.scan_soon()

    def _discovery(self, pattern: str) -> Discovery:
        if pattern not in self._discoveries:
            interval = self._settings.discovery_interval
            self._discoveries[pattern] = Discovery(self._redis, key_of(pattern), interval)
        return self._discoveries[pattern]

    async def _load_pattern(self, pattern: str) -> TopicKeys | None:
        streams = await self._discovery(pattern).streams()
        return TopicKeys(pattern, "pattern", streams) if streams else None

    async def _load_named(self, name: str, earlier: TopicKeys | None) -> TopicKeys | None:
        commands: list[Command] = [("HGETALL", key_of(name, "meta")), ("TYPE", key_of(name))]
        reply, bare = await self._redis.pipeline(commands)
        meta = _meta(name, reply)
        declared = self._settings.of_topic(name).shards
        if bare == b"stream" and not declared and not meta:
            return TopicKeys(name, "single", {0: key_of(name)})
        expected = declared or (len(earlier.streams) if earlier else 0)
        written = await self._existing_shards(name, expected, look_ahead=not declared)
        if not written and not declared:
            return None
        created = meta.get(b"shards", b"")
        count = declared or max(max(written) + 1, min(int(created), MAX_SHARDS) if created.isdigit() else 0)
        return TopicKeys(
            name,
            "numbered",
            {number: key_of(name, number) for number in range(count)},
            frozenset(range(count)) - written,
            meta.get(b"identity", b"").decode(errors="replace") or None,
            meta.get(b"compacted") == b"1",
            inferred=not declared and not meta,
        )

    async def _existing_shards(self, name: str, expected: int, *, look_ahead: bool) -> set[int]:
        """Return the shards that exist. A key of another type is not a shard."""
        written: set[int] = set()
        numbers = range(expected or 16)
        while numbers:
            beyond = range(numbers.stop, min(numbers.stop + _LOOK_AHEAD, MAX_SHARDS) if look_ahead else 0)
            commands: list[Command] = [("TYPE", key_of(name, number)) for number in numbers]
            if beyond:
                commands.append(("EXISTS", *(key_of(name, number) for number in beyond)))
            replies = await self._redis.pipeline(commands)
            more = beyond and replies.pop() != 0
            checked(replies[0] if numbers.start == 0 else None)
            found = {number for number, kind in zip(numbers, replies, strict=True) if kind == b"stream"}
            written |= found
            numbers = beyond if more and (found or numbers.start == 0) else range(0)
        return written


def _meta(name: str, reply: Any) -> dict[bytes, bytes]:
    meta = {} if isinstance(reply, StreamMissing | KeyDenied) else pairs(checked(reply))
    if b"geowatch" not in meta:
        return {}
    if meta[b"geowatch"] != FORMAT:
        raise Unsupported(f"{name}:meta was written by a newer geowatch. Upgrade this one.")
    return meta


def create_commands(name: str, shards: int, compacted: bool = False) -> str:
    """Return the redis-cli commands that create a topic."""
    meta = f"HSET {name}:meta geowatch 1 shards {shards} compacted {int(compacted)}"
    return f"XADD {name}:0 MAXLEN 0 * created 1, then {meta}"


def no_such_topic(name: str) -> NoSuchTopic:
    where = f"no stream matches {name}" if is_pattern(name) else f"neither {name}:0 nor {name} is a stream"
    return NoSuchTopic(f"Redis has no topic {name}: {where}. Check the name and the database number.")
