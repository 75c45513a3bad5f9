"""Checks that the configured topics and groups exist on the broker."""

import asyncio
import contextlib
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence

from exporter.monitor.watchlist import Watchlist
from geowatch.brokers import Broker, Denied, Finding, RequiredAccess, Topic, TopicLimits, Unsupported
from geowatch.config.daemon import Config
from geowatch.text import counted, duration

MAX_GROUPS = 5000
GROUPS_AT_ONCE = 50
NAMES_SHOWN = 5

_CANNOT_LIST_GROUPS = "This broker cannot list groups: name them under [[streams]] groups."


def _list_names(names: Collection[str]) -> str:
    more = len(names) - NAMES_SHOWN
    return ", ".join(sorted(names)[:NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def required_access(
    config: Config, declared: Sequence[RequiredAccess], visible: Mapping[str, Topic]
) -> list[RequiredAccess]:
    """Add to the services' permissions those for topics that match a pattern, and those for this check."""
    named = {need.name for need in declared if need.kind == "topic"}
    matched = [
        RequiredAccess("naming hot cells", "topic", name, "read", optional=True)
        for name in sorted(visible.keys() - named)
        if any(stream.sample and stream.covers(name) for stream in config.streams)
    ]
    internal = [
        RequiredAccess("checking compaction", "topic", name, "configs", optional=True)
        for name in _internal_topics(config, visible)
    ]
    return [*declared, *matched, *internal]


def _internal_topics(config: Config, visible: Collection[str]) -> dict[str, str]:
    """Return geowatch's own topics that exist, each with a description of its contents."""
    holding = {config.salting.topic: "the salted set", config.dead_letters.ledger_topic: "the replay ledger"}
    return {name: holds for name, holds in holding.items() if name in visible}


async def check_internal_topics(config: Config, broker: Broker, visible: Collection[str]) -> list[Finding]:
    """Check that geowatch's own topics are compacted. Otherwise retention deletes their contents."""
    internal = _internal_topics(config, visible)
    limits = await broker.limits(internal)
    return [_compaction(broker, name, internal[name], limits[name]) for name in internal if name in limits]


def _compaction(broker: Broker, name: str, holds: str, limits: TopicLimits) -> Finding:
    subject = f"topic {name}"
    if limits.deletes and limits.retention_seconds is not None:
        alter = ["--alter", "--topic", name, "--add-config", "cleanup.policy=compact"]
        command = shlex.join(["kafka-configs", "--bootstrap-server", broker.address, *alter])
        message = f"Retention deletes {holds} after {duration(limits.retention_seconds)}."
        return Finding("failure", subject, message, command)
    if not limits.compacted:
        return Finding("warning", subject, f"It holds {holds}, and is not compacted.", "Make it compacted.")
    return Finding("ok", subject, f"It is compacted, so {holds} is kept.")


def check_patterns(config: Config, watched: Collection[str]) -> Iterator[Finding]:
    for stream in config.streams:
        if stream.topic_pattern is None:
            continue
        subject = f"pattern {stream.topic_pattern}"
        if matched := [name for name in watched if stream.covers(name)]:
            yield Finding("ok", subject, f"{counted(len(matched), 'topic')}: {_list_names(matched)}.")
        else:
            fix = "The regular expression must match the whole name. Fix it, or grant Describe on the topics."
            yield Finding("warning", subject, "It matches no visible topic.", fix)


async def check_groups(broker: Broker, watchlist: Watchlist, watched: Collection[str]) -> list[Finding]:
    """Check which groups commit on each topic. A misspelt or hidden group gives no error, only no lag."""
    named = {
        topic: {group for stream in watchlist.streams(topic) for group in stream.groups or ()}
        for topic in watched
    }
    listed: list[str] | None = None
    with contextlib.suppress(Unsupported):
        listed = (await broker.groups(watched))[:MAX_GROUPS] if watched else []
    reading = await _topics_read(broker, sorted(set(listed or ()).union(*named.values())), watched)
    findings = []
    for topic in watched:
        subject, streams = f"topic {topic}", watchlist.streams(topic)
        readers = {group for group, topics in reading.items() if topic in topics}
        for group in sorted(named[topic] & reading.keys() - readers):
            fix = "Check the name, unless the group has not started yet." + (
                f" Committing: {_list_names(readers)}." if readers else ""
            )
            findings.append(Finding("warning", f"group {group}", f"It has no commits on {topic}.", fix))
        if admitted := {group for group in readers if any(stream.admits(group) for stream in streams)}:
            findings.append(Finding("ok", subject, f"Lag is watched for {_list_names(admitted)}."))
        elif (
            any(stream.discovers for stream in streams)
            and not named[topic]
            and not watchlist.named.get(topic)
        ):
            fix = await _fix_for_no_groups(broker) if listed is not None else _CANNOT_LIST_GROUPS
            findings.append(
                Finding("warning", subject, "No visible group commits on it, so no lag is shown.", fix)
            )
    return findings


async def _fix_for_no_groups(broker: Broker) -> str:
    every_group = RequiredAccess("finding groups", "group", "*", "describe", optional=True)
    fixes = (finding.fix for finding in await broker.diagnose([every_group]) if finding.subject == "group *")
    return next(filter(None, fixes), "Start its consumers: they appear with their first commit.")


async def _topics_read(broker: Broker, names: Sequence[str], topics: Collection[str]) -> dict[str, set[str]]:
    """Return the topics of each group. A denied group is left out, because another finding reports it."""
    reading: dict[str, set[str]] = {}
    limit = asyncio.Semaphore(GROUPS_AT_ONCE)

    async def read_commits(group: str) -> None:
        async with limit:
            with contextlib.suppress(Denied, Unsupported):
                reading[group] = {partition.topic for partition in await broker.commits(group, topics)}

    for outcome in await asyncio.gather(*map(read_commits, names), return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
    return reading
