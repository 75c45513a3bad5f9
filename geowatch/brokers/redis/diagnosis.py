"""Trying the connection and each right, changing nothing."""

import contextlib
import secrets
from collections.abc import Sequence
from typing import Literal

from geowatch.brokers.errors import BrokerDown, BrokerError, Denied, NoSuchTopic, Unsupported
from geowatch.brokers.redis.connection import Command, RedisConnection
from geowatch.brokers.redis.errors import KeyDenied
from geowatch.brokers.redis.topics import Catalog, TopicKeys, creation, is_pattern, key_of
from geowatch.brokers.types import Finding, RequiredAccess
from geowatch.text import printable

_NOTHING = "return 0"
_SHARDS_SEEN = 16
_DOING = {
    "describe": "describe",
    "configs": "describe",
    "read": "read",
    "write": "write to",
    "create": "create",
}


async def diagnose(
    link: RedisConnection, catalog: Catalog, needs: Sequence[RequiredAccess], data_field: str
) -> list[Finding]:
    try:
        (reply,) = await link.each([("INFO",)])
        findings = [Finding("ok", "connection", f"Connected to {link.address} as {link.user}.")]
        findings += _of_server(reply)
        creatable = {need.name for need in needs if need.access == "create"}
        topics = [need.name for need in needs if need.kind == "topic"]
        for need in needs:
            findings.append(await _of_need(link, catalog, need, topics, need.name in creatable))
        with contextlib.suppress(Denied, Unsupported):
            for layout in await catalog.layouts([name for name in topics if name not in creatable]):
                findings += _of_gaps(layout) + await _of_fields(link, layout, data_field)
    except BrokerDown as error:
        return [Finding("failure", "connection", error.problem or str(error), error.fix)]
    return findings


def _of_gaps(layout: TopicKeys) -> list[Finding]:
    """Where a stream in the middle is yet to be made, the last ones may be too."""
    if not layout.inferred or not layout.unwritten:
        return []
    count = len(layout.streams)
    message = (
        f"Only {count - len(layout.unwritten)} of the streams 0 to {count - 1} exist, so there may be more."
    )
    fix = f"Give the count that producers use: {_declaration(layout.name)}."
    return [Finding("warning", f"shards of {layout.name}", message, fix)]


async def _of_fields(link: RedisConnection, layout: TopicKeys, data_field: str) -> list[Finding]:
    written = [key for number, key in layout.streams.items() if number not in layout.unwritten]
    replies = await link.each([("XREVRANGE", key, "+", "-", "COUNT", 1) for key in written[:_SHARDS_SEEN]])
    names = {
        name for reply in replies if isinstance(reply, list) for entry in reply for name in entry[1][::2]
    }
    if not names or key_of(data_field) in names:
        return []
    seen = printable(b", ".join(sorted(names)), 200)
    message = f"The newest entries have no field {data_field}, so they look empty. Their fields are: {seen}."
    return [Finding("warning", f"entries of {layout.name}", message, "Set data_field under [redis].")]


def _declaration(name: str) -> str:
    return f'shards = N under [redis.topics."{name}"]'


def _of_server(reply: bytes | BrokerError) -> list[Finding]:
    if isinstance(reply, BrokerError):
        message = "The server's version, persistence and eviction policy could not be checked."
        return [Finding("warning", "server", message, str(reply))]
    info = dict(line.partition(":")[::2] for line in reply.decode(errors="replace").splitlines())
    findings = []
    version = info.get("redis_version", "")
    if (major := version.partition(".")[0]).isdigit() and int(major) < 7:
        message = f"Redis {version} does not count a stream's entries, so it has no rates or lag."
        findings.append(Finding("failure", "server", message, "Upgrade to Redis 7.0 or later."))
    if info.get("aof_enabled") == "0":
        message = "The append-only file is off: a crash loses all since the last snapshot."
        findings.append(Finding("warning", "durability", message, "Set appendonly yes in redis.conf."))
    if info.get("maxmemory_policy", "").startswith("allkeys"):
        message = f"With {info['maxmemory_policy']}, Redis deletes whole streams when memory is full."
        findings.append(Finding("warning", "eviction", message, "Set maxmemory-policy noeviction."))
    if info.get("role") == "slave":
        message = "This is a replica: it can be watched, but takes no writes."
        findings.append(Finding("warning", "server", message, "Point the url at the primary."))
    if info.get("cluster_enabled") == "1":
        message = "This is one node of a Redis Cluster: only the slots that it holds can be used."
        findings.append(
            Finding("warning", "server", message, "Give all topics one hash tag, as in {geo}.raw.")
        )
    return findings


async def _of_need(
    link: RedisConnection, catalog: Catalog, need: RequiredAccess, topics: list[str], creatable: bool
) -> Finding:
    subject, doing = f"{need.kind} {need.name}", _DOING[need.access]
    level: Literal["warning", "failure"] = "warning" if need.optional else "failure"
    try:
        if need.kind == "group":
            probes = _group_probes(need, await catalog.layouts(topics))
        else:
            probes = _topic_probes(need, await _first_stream(catalog, need, creatable))
        refusals = [reply for reply in await link.each(probes) if isinstance(reply, Denied | Unsupported)]
        if need.kind == "group":
            refusals = [refusal for refusal in refusals if not isinstance(refusal, KeyDenied)]
    except NoSuchTopic as error:
        fix = f"Set {_declaration(need.name)}, or create it with one shard: {creation(need.name, 1)}"
        return Finding(level, subject, f"{need.feature}: {error}", None if is_pattern(need.name) else fix)
    except (Denied, Unsupported) as error:
        refusals = [error]
    if not refusals:
        return Finding("ok", subject, f"{need.feature}: may {doing} it.")
    fix = "; ".join(dict.fromkeys(refusal.fix or str(refusal) for refusal in refusals))
    return Finding(level, subject, f"{need.feature}: user {link.user} cannot {doing} it.", fix)


async def _first_stream(catalog: Catalog, need: RequiredAccess, creatable: bool) -> bytes:
    try:
        layout = await catalog.layout(need.name, fresh=True)
    except NoSuchTopic:
        if creatable:
            return key_of(need.name, 0)
        raise
    if need.access == "write":
        layout.require_shards()
    return next(iter(layout.streams.values()))


def _topic_probes(need: RequiredAccess, key: bytes) -> list[Command]:
    """Rights are checked before arguments, so a write that cannot succeed still tells."""
    nobody = f"geowatch-check-{secrets.token_hex(8)}"
    probes: dict[str, list[Command]] = {
        "describe": [("XINFO", "STREAM", key)],
        "configs": [("TYPE", key)],
        "read": [("XRANGE", key, "0-0", "0-0"), ("XREVRANGE", key, "0-0", "0-0"), ("EVAL_RO", _NOTHING, 0)],
        "write": [("XADD", key, "NOMKSTREAM", "0-0", "never", "added")],
        "create": [("EVAL", _NOTHING, 1, key), ("XGROUP", "DESTROY", key, nobody)],
    }
    return probes[need.access]


def _group_probes(need: RequiredAccess, layouts: list[TopicKeys]) -> list[Command]:
    """Groups have no rights of their own, so these try the commands; the topics' needs try the keys."""
    if not layouts:
        return []
    key, nobody = next(iter(layouts[0].streams.values())), f"geowatch-check-{secrets.token_hex(8)}"
    if need.access != "read":
        return [("XINFO", "GROUPS", key), ("XINFO", "CONSUMERS", key, nobody), ("XPENDING", key, nobody)]
    return [
        ("XREADGROUP", "GROUP", nobody, nobody, "STREAMS", key, "0"),
        ("XAUTOCLAIM", key, nobody, nobody, 0, "0-0"),
        ("XACK", key, nobody, "0-1"),
        ("XGROUP", "CREATE", key, nobody, "not-an-id"),
        ("XGROUP", "DELCONSUMER", key, nobody, nobody),
        ("EVAL", _NOTHING, 0),
        ("TIME",),
    ]
