"""Who reads for a group. Redis keeps a consumer's name for good, so being listed is not being alive."""

from collections.abc import Mapping

from geowatch.brokers.errors import BrokerError, Denied
from geowatch.brokers.redis.layout import FORMAT, Layout, key_of
from geowatch.brokers.redis.link import Command, Link, pairs
from geowatch.brokers.redis.progress import Group, Stream
from geowatch.brokers.types import Membership, Partition
from geowatch.text import printable


def roster_key(topic: str, group: str) -> bytes:
    return key_of(topic, f"owners:{group}")


async def membership(link: Link, group: str, layouts: list[Layout], silence: float) -> Membership | None:
    members: set[bytes] = set()
    owners: dict[Partition, str] = {}
    for layout in layouts:
        found = await _from_roster(link, group, layout) or await _from_consumers(link, group, layout, silence)
        if found is None:
            return None
        members |= found[0]
        owners |= {Partition(layout.name, number): printable(name) for number, name in found[1].items()}
    return Membership(len(members), owners, complete=False)


async def _from_roster(
    link: Link, group: str, layout: Layout
) -> tuple[set[bytes], Mapping[int, bytes]] | None:
    """geowatch's own workers hold leases, which tell exactly."""
    reply, clock = await link.each([("HGETALL", roster_key(layout.name, group)), ("TIME",)])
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
    link: Link, group: str, layout: Layout, silence: float
) -> tuple[set[bytes], Mapping[int, bytes]] | None:
    """Those heard from lately. Silence proves nothing while there is nothing to read."""
    name = key_of(group)
    replies = await link.each([("XINFO", "CONSUMERS", key, name) for key in layout.streams.values()])
    heard: dict[int, list[bytes]] = {}
    for number, reply in zip(layout.streams, replies, strict=True):
        if isinstance(reply, list) and reply:
            heard[number] = [each[b"name"] for each in map(pairs, reply) if each[b"idle"] < silence * 1000]
    if any(isinstance(reply, Denied) for reply in replies):
        return None
    alive = {consumer for consumers in heard.values() for consumer in consumers}
    if (
        heard
        and not alive
        and not await _work_waits(link, name, [layout.streams[number] for number in heard])
    ):
        return None
    return alive, {number: consumers[0] for number, consumers in heard.items() if len(consumers) == 1}


async def _work_waits(link: Link, name: bytes, keys: list[bytes]) -> bool:
    commands: list[Command] = [("XINFO", what, key) for key in keys for what in ("STREAM", "GROUPS")]
    replies = await link.each(commands)
    for info, groups in zip(replies[::2], replies[1::2], strict=True):
        group = Group.named(name, groups) if isinstance(info, list) and isinstance(groups, list) else None
        if group and (group.pending or group.delivered < Stream.of(info).last):
            return True
    return False
