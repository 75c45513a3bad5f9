"""Checks the connection, the server's settings and each permission. It changes nothing."""

import contextlib
import secrets
from collections.abc import Sequence
from typing import Literal

from geowatch.brokers.errors import BrokerDown, BrokerError, Denied, NoSuchTopic, Unsupported
from geowatch.brokers.redis.connection import Command, RedisConnection
from geowatch.brokers.redis.errors import KeyDenied
from geowatch.brokers.redis.topics import Catalog, TopicKeys, create_commands, is_pattern, key_of
from geowatch.brokers.types import Finding, RequiredAccess
from geowatch.text import printable

_EMPTY_SCRIPT = "return 0"
_SHARDS_CHECKED = 16
_VERBS = {
    "describe": "describe",
    "configs": "describe",
    "read": "read",
    "write": "write to",
    "create": "create",
}


async def diagnose(
    redis: RedisConnection, catalog: Catalog, needs: Sequence[RequiredAccess], data_field: str
) -> list[Finding]:
    try:
        (reply,) = await redis.pipeline([("INFO",)])
        findings = [Finding("ok", "connection", f"Connected to {redis.address} as {redis.user}.")]
        findings += _check_server(reply)
        creatable = {need.name for need in needs if need.access == "create"}
        topics = [need.name for need in needs if need.kind == "topic"]
        for need in needs:
            findings.append(await _check_access(redis, catalog, need, topics, need.name in creatable))
        with contextlib.suppress(Denied, Unsupported):
            for layout in await catalog.layouts([name for name in topics if name not in creatable]):
                findings += _check_gaps(layout) + await _check_fields(redis, layout, data_field)
    except BrokerDown as error:
        return [Finding("failure", "connection", error.problem or str(error), error.fix)]
    return findings


def _check_gaps(layout: TopicKeys) -> list[Finding]:
    """Warn if a stream in the middle does not exist yet, because the last ones may be missing too."""
    if not layout.inferred or not layout.unwritten:
        return []
    count = len(layout.streams)
    message = (
        f"Only {count - len(layout.unwritten)} of the streams 0 to {count - 1} exist, so there may be more."
    )
    fix = f"Give the count that producers use: {_shards_setting(layout.name)}."
    return [Finding("warning", f"shards of {layout.name}", message, fix)]


async def _check_fields(redis: RedisConnection, layout: TopicKeys, data_field: str) -> list[Finding]:
    written = [key for number, key in layout.streams.items() if number not in layout.unwritten]
    replies = await redis.pipeline(
        [("XREVRANGE", key, "+", "-", "COUNT", 1) for key in written[:_SHARDS_CHECKED]]
    )
    names = {
        name for reply in replies if isinstance(reply, list) for entry in reply for name in entry[1][::2]
    }
    if not names or key_of(data_field) in names:
        return []
    seen = printable(b", ".join(sorted(names)), 200)
    message = f"The newest entries have no field {data_field}, so they look empty. Their fields are: {seen}."
    return [Finding("warning", f"entries of {layout.name}", message, "Set data_field under [redis].")]


def _shards_setting(name: str) -> str:
    return f'shards = N under [redis.topics."{name}"]'


def _check_server(reply: bytes | BrokerError) -> list[Finding]:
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
        message = "The append-only file is off: a crash loses all writes since the last snapshot."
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


async def _check_access(
    redis: RedisConnection, catalog: Catalog, need: RequiredAccess, topics: list[str], creatable: bool
) -> Finding:
    subject, verb = f"{need.kind} {need.name}", _VERBS[need.access]
    level: Literal["warning", "failure"] = "warning" if need.optional else "failure"
    try:
        if need.kind == "group":
            probes = _group_probes(need, await catalog.layouts(topics))
        else:
            probes = _topic_probes(need, await _first_stream(catalog, need, creatable))
        refusals = [
            reply for reply in await redis.pipeline(probes) if isinstance(reply, Denied | Unsupported)
        ]
        if need.kind == "group":
            refusals = [refusal for refusal in refusals if not isinstance(refusal, KeyDenied)]
    except NoSuchTopic as error:
        fix = (
            f"Set {_shards_setting(need.name)}, or create it with one shard: {create_commands(need.name, 1)}"
        )
        return Finding(level, subject, f"{need.feature}: {error}", None if is_pattern(need.name) else fix)
    except (Denied, Unsupported) as error:
        refusals = [error]
    if not refusals:
        return Finding("ok", subject, f"{need.feature}: may {verb} it.")
    fix = "; ".join(dict.fromkeys(refusal.fix or str(refusal) for refusal in refusals))
    return Finding(level, subject, f"{need.feature}: user {redis.user} cannot {verb} it.", fix)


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
    """Return commands that test a permission. Redis checks ACLs first, so an invalid write is enough."""
    unused = f"geowatch-check-{secrets.token_hex(8)}"
    probes: dict[str, list[Command]] = {
        "describe": [("XINFO", "STREAM", key)],
        "configs": [("TYPE", key)],
        "read": [
            ("XRANGE", key, "0-0", "0-0"),
            ("XREVRANGE", key, "0-0", "0-0"),
            ("EVAL_RO", _EMPTY_SCRIPT, 0),
        ],
        "write": [("XADD", key, "NOMKSTREAM", "0-0", "never", "added")],
        "create": [("EVAL", _EMPTY_SCRIPT, 1, key), ("XGROUP", "DESTROY", key, unused)],
    }
    return probes[need.access]


def _group_probes(need: RequiredAccess, layouts: list[TopicKeys]) -> list[Command]:
    """Return the commands that a group needs. Groups have no ACLs; the topic probes test the keys."""
    if not layouts:
        return []
    key, unused = next(iter(layouts[0].streams.values())), f"geowatch-check-{secrets.token_hex(8)}"
    if need.access != "read":
        return [("XINFO", "GROUPS", key), ("XINFO", "CONSUMERS", key, unused), ("XPENDING", key, unused)]
    return [
        ("XREADGROUP", "GROUP", unused, unused, "STREAMS", key, "0"),
        ("XAUTOCLAIM", key, unused, unused, 0, "0-0"),
        ("XACK", key, unused, "0-1"),
        ("XGROUP", "CREATE", key, unused, "not-an-id"),
        ("XGROUP", "DELCONSUMER", key, unused, unused),
        ("EVAL", _EMPTY_SCRIPT, 0),
        ("TIME",),
    ]
