"""Finds the members of a consumer group, and the shards that each one reads."""

from collections.abc import Mapping

from geowatch.brokers.errors import BrokerError, Denied
from geowatch.brokers.redis.connection import Command, RedisConnection, pairs
from geowatch.brokers.redis.groups import GroupInfo, StreamInfo
from geowatch.brokers.redis.topics import FORMAT, TopicKeys, key_of
from geowatch.brokers.types import Membership, Partition
from geowatch.text import printable


def roster_key(topic: str, group: str) -> bytes:
    return key_of(topic, f"owners:{group}")


async def membership(
    redis: RedisConnection, group: str, layouts: list[TopicKeys], member_timeout: float
) -> Membership | None:
    members: set[bytes] = set()
    owners: dict[Partition, str] = {}
    subscribers = {}
    for layout in layouts:
        found = await _from_roster(redis, group, layout) or await _from_consumers(
            redis, group, layout, member_timeout
        )
        if found is None:
            return None
        members |= found[0]
        if found[0]:
            subscribers[layout.name] = len(found[0])
        owners |= {Partition(layout.name, number): printable(name) for number, name in found[1].items()}
    return Membership(len(members), owners, complete=False, subscribers=subscribers)


async def _from_roster(
    redis: RedisConnection, group: str, layout: TopicKeys
) -> tuple[set[bytes], Mapping[int, bytes]] | None:
    """Read the members from the roster. geowatch's own workers hold leases there, so it is exact."""
    reply, clock = await redis.pipeline([("HGETALL", roster_key(layout.name, group)), ("TIME",)])
    if isinstance(reply, BrokerError) or isinstance(clock, BrokerError):
        return None
    roster = pairs(reply)
    if roster.get(b"geowatch") != FORMAT:
        return None
    now = int(clock[0]) * 1000 + int(clock[1]) // 1000
    alive = {
        field.removeprefix(b"member:")
        for field, expiry in roster.items()
        if field.startswith(b"member:") and int(expiry) >= now
    }
    holders = {number: roster.get(b"shard:%d" % number) for number in layout.streams}
    return (alive, {number: name for number, name in holders.items() if name in alive}) if alive else None


async def _from_consumers(
    redis: RedisConnection, group: str, layout: TopicKeys, member_timeout: float
) -> tuple[set[bytes], Mapping[int, bytes]] | None:
    """List the recently active consumers. An idle one counts as gone only if there is something to read."""
    name = key_of(group)
    replies = await redis.pipeline([("XINFO", "CONSUMERS", key, name) for key in layout.streams.values()])
    active: dict[int, list[bytes]] = {}
    for number, reply in zip(layout.streams, replies, strict=True):
        if isinstance(reply, list) and reply:
            active[number] = [
                info[b"name"] for info in map(pairs, reply) if info[b"idle"] < member_timeout * 1000
            ]
    if any(isinstance(reply, Denied) for reply in replies):
        return None
    alive = {consumer for consumers in active.values() for consumer in consumers}
    if (
        active
        and not alive
        and not await _has_lag(redis, name, [layout.streams[number] for number in active])
    ):
        return None
    return alive, {number: consumers[0] for number, consumers in active.items() if len(consumers) == 1}


async def _has_lag(redis: RedisConnection, name: bytes, keys: list[bytes]) -> bool:
    commands: list[Command] = [("XINFO", what, key) for key in keys for what in ("STREAM", "GROUPS")]
    replies = await redis.pipeline(commands)
    for info, groups in zip(replies[::2], replies[1::2], strict=True):
        group = GroupInfo.named(name, groups) if isinstance(info, list) and isinstance(groups, list) else None
        if group and (group.pending or group.delivered < StreamInfo.of(info).last):
            return True
    return False
