"""Which topics exist, found by asking for their keys by name."""

import asyncio
import re
import time
import uuid
from collections.abc import Collection
from typing import Any

from geowatch.brokers.errors import BrokerError, NoSuchTopic, Refused, Unsupported
from geowatch.brokers.redis.discovery import Discovery
from geowatch.brokers.redis.failures import KeyDenied, Missing
from geowatch.brokers.redis.layout import FORMAT, Layout, is_pattern, key_of
from geowatch.brokers.redis.link import Command, Link, checked, pairs, script
from geowatch.brokers.redis.settings import MAX_SHARDS, RedisSettings
from geowatch.brokers.types import Partition

_FRESH_SECONDS = 2
_LOOK_AHEAD = 256
"""How far past the last known shard to look for another."""
_TOPICS_AT_ONCE = 16
_SHARD = re.compile(r"(.+):(0|[1-9][0-9]{0,3})", re.DOTALL)
_CREATE = script("create")


class Catalog:
    def __init__(self, link: Link, settings: RedisSettings) -> None:
        self._link, self._settings = link, settings
        self._known: dict[str, tuple[float, Layout]] = {}
        self._discoveries: dict[str, Discovery] = {}

    async def layout(self, name: str, *, fresh: bool = False) -> Layout:
        when, layout = self._known.get(name, (0, None))
        if fresh or layout is None or time.monotonic() - when > _FRESH_SECONDS:
            layout = await (self._matching(name) if is_pattern(name) else self._named(name, layout))
            if layout is None:
                self.forget(name)
                raise no_such_topic(name)
            self._known[name] = (time.monotonic(), layout)
        return layout

    async def stream(self, partition: Partition) -> bytes:
        layout = await self.layout(partition.topic)
        if partition.number not in layout.streams:
            layout = await self.layout(partition.topic, fresh=True)
        return layout.stream(partition.number)

    async def layouts(self, names: Collection[str], *, fresh: bool = False) -> list[Layout]:
        """Of the topics that exist and that the user may see."""
        ordered, found = list(dict.fromkeys(names)), []
        for start in range(0, len(ordered), _TOPICS_AT_ONCE):
            lookups = [self.layout(name, fresh=fresh) for name in ordered[start : start + _TOPICS_AT_ONCE]]
            for result in await asyncio.gather(*lookups, return_exceptions=True):
                if isinstance(result, Layout):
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

    async def everything(self) -> list[Layout]:
        """Numbered streams as their topics, and every other stream as a topic of its own."""
        keys = (await self._discovery("*").streams()).values()
        names = {name for key in keys if (name := key.decode(errors="replace")).encode() == key}
        names = {name for name in names if not is_pattern(name)}
        stems = {match[1] for name in names if (match := _SHARD.fullmatch(name))}
        layouts = await self.layouts(sorted(stems | self._settings.topics.keys()), fresh=True)
        names -= {key.decode(errors="replace") for layout in layouts for key in layout.streams.values()}
        layouts += await self.layouts(sorted(names), fresh=True)
        # Other applications' streams come and go, and nobody asks again for one that went.
        self._known = {
            layout.name: self._known[layout.name] for layout in layouts if layout.name in self._known
        }
        return layouts

    def forget(self, name: str) -> None:
        self._known.pop(name, None)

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
            await self._link.call("EVAL", _CREATE, len(keys), *keys, FORMAT, uuid.uuid4().hex, int(compacted))
        except BrokerError as error:
            raise type(error)(
                f"{error} To create {name} by hand: {creation(name, shards, compacted)}"
            ) from None
        self._changed(name)

    async def delete(self, name: str) -> None:
        for layout in await self.layouts([name], fresh=True):
            layout.require_shards()
            own = [key_of(name, suffix) for suffix in ("meta", "latest", "obsolete")]
            replies = await self._link.each([("XINFO", "GROUPS", key) for key in layout.streams.values()])
            groups = {
                pairs(group)[b"name"] for reply in replies if isinstance(reply, list) for group in reply
            }
            rosters = [key_of(name, "owners:") + group for group in groups]
            await self._link.call("UNLINK", *layout.streams.values(), *own, *rosters)
        self._changed(name)

    def _changed(self, name: str) -> None:
        self.forget(name)
        for discovery in self._discoveries.values():
            discovery.hurry()

    def _discovery(self, pattern: str) -> Discovery:
        if pattern not in self._discoveries:
            interval = self._settings.discovery_interval
            self._discoveries[pattern] = Discovery(self._link, key_of(pattern), interval)
        return self._discoveries[pattern]

    async def _matching(self, pattern: str) -> Layout | None:
        streams = await self._discovery(pattern).streams()
        return Layout(pattern, "pattern", streams) if streams else None

    async def _named(self, name: str, earlier: Layout | None) -> Layout | None:
        opening: list[Command] = [("HGETALL", key_of(name, "meta")), ("TYPE", key_of(name))]
        reply, bare = await self._link.each(opening)
        meta = _meta(name, reply)
        declared = self._settings.of_topic(name).shards
        if bare == b"stream" and not declared and not meta:
            return Layout(name, "single", {0: key_of(name)})
        expected = declared or (len(earlier.streams) if earlier else 0)
        written = await self._written(name, expected, look_ahead=not declared)
        if not written and not declared:
            return None
        created = meta.get(b"shards", b"")
        count = declared or max(max(written) + 1, min(int(created), MAX_SHARDS) if created.isdigit() else 0)
        return Layout(
            name,
            "numbered",
            {number: key_of(name, number) for number in range(count)},
            frozenset(range(count)) - written,
            meta.get(b"identity", b"").decode(errors="replace") or None,
            meta.get(b"compacted") == b"1",
            inferred=not declared and not meta,
        )

    async def _written(self, name: str, expected: int, *, look_ahead: bool) -> set[int]:
        """The shards that exist. Keys of other types under the same names are not shards."""
        written: set[int] = set()
        numbers = range(expected or 16)
        while numbers:
            beyond = range(numbers.stop, min(numbers.stop + _LOOK_AHEAD, MAX_SHARDS) if look_ahead else 0)
            commands: list[Command] = [("TYPE", key_of(name, number)) for number in numbers]
            if beyond:
                commands.append(("EXISTS", *(key_of(name, number) for number in beyond)))
            replies = await self._link.each(commands)
            more = beyond and replies.pop() != 0
            checked(replies[0] if numbers.start == 0 else None)
            found = {number for number, kind in zip(numbers, replies, strict=True) if kind == b"stream"}
            written |= found
            numbers = beyond if more and (found or numbers.start == 0) else range(0)
        return written


def _meta(name: str, reply: Any) -> dict[bytes, bytes]:
    meta = {} if isinstance(reply, Missing | KeyDenied) else pairs(checked(reply))
    if b"geowatch" not in meta:
        return {}
    if meta[b"geowatch"] != FORMAT:
        raise Unsupported(f"{name}:meta was written by a newer geowatch. Upgrade this one.")
    return meta


def creation(name: str, shards: int, compacted: bool = False) -> str:
    """The commands that make a topic, for redis-cli."""
    meta = f"HSET {name}:meta geowatch 1 shards {shards} compacted {int(compacted)}"
    return f"XADD {name}:0 MAXLEN 0 * created 1, then {meta}"


def no_such_topic(name: str) -> NoSuchTopic:
    where = f"no stream matches {name}" if is_pattern(name) else f"neither {name}:0 nor {name} is a stream"
    return NoSuchTopic(f"Redis has no topic {name}: {where}. Check the name and the database number.")
