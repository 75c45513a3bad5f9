"""Whether the configured topics and groups are the ones that the broker has."""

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

_NAME_THEM = "This broker cannot list groups: name them under [[streams]] groups."


def some(names: Collection[str]) -> str:
    more = len(names) - NAMES_SHOWN
    return ", ".join(sorted(names)[:NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def all_needs(
    config: Config, declared: Sequence[RequiredAccess], visible: Mapping[str, Topic]
) -> list[RequiredAccess]:
    """The services' own, those for what the patterns match today, and this check's."""
    named = {need.name for need in declared if need.kind == "topic"}
    matched = [
        RequiredAccess("naming hot cells", "topic", name, "read", optional=True)
        for name in sorted(visible.keys() - named)
        if any(stream.sample and stream.covers(name) for stream in config.streams)
    ]
    own = [
        RequiredAccess("checking compaction", "topic", name, "configs", optional=True)
        for name in _own(config, visible)
    ]
    return [*declared, *matched, *own]


def _own(config: Config, visible: Collection[str]) -> dict[str, str]:
    """geowatch's own topics, where they exist, and what each holds."""
    holding = {config.salting.topic: "the salted set", config.dead_letters.ledger_topic: "the replay ledger"}
    return {name: holds for name, holds in holding.items() if name in visible}


async def own_topics(config: Config, broker: Broker, visible: Collection[str]) -> list[Finding]:
    """What they hold lasts only if they are compacted."""
    own = _own(config, visible)
    limits = await broker.limits(own)
    return [_compaction(broker, name, own[name], limits[name]) for name in own if name in limits]


def _compaction(broker: Broker, name: str, holds: str, limits: TopicLimits) -> Finding:
    subject = f"topic {name}"
    if limits.deletes and limits.retention_seconds is not None:
        alter = ["--alter", "--topic", name, "--add-config", "cleanup.policy=compact"]
        command = shlex.join(["kafka-configs", "--bootstrap-server", broker.address, *alter])
        message = f"Retention deletes {holds} after {duration(limits.retention_seconds)}."
        return Finding("failure", subject, message, command)
    if not limits.compacted:
        return Finding("warning", subject, f"It holds {holds}, and is not compacted.", "Make it compacted.")
    return Finding("ok", subject, f"It is compacted, so {holds} lasts.")


def patterns(config: Config, watched: Collection[str]) -> Iterator[Finding]:
    for stream in config.streams:
        if stream.topic_pattern is None:
            continue
        subject = f"pattern {stream.topic_pattern}"
        if matched := [name for name in watched if stream.covers(name)]:
            yield Finding("ok", subject, f"{counted(len(matched), 'topic')}: {some(matched)}.")
        else:
            fix = (
                "It is a regular expression for the whole name. Correct it, or grant Describe on the topics."
            )
            yield Finding("warning", subject, "It matches no topic that can be seen.", fix)


async def groups(broker: Broker, watchlist: Watchlist, watched: Collection[str]) -> list[Finding]:
    """A misspelt or hidden group raises no error: it only looks as if it had never started."""
    named = {
        topic: {g for stream in watchlist.streams(topic) for g in stream.groups or ()} for topic in watched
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
            fix = "Check the name, unless it has yet to start." + (
                f" Committing: {some(readers)}." if readers else ""
            )
            findings.append(Finding("warning", f"group {group}", f"It has no commits on {topic}.", fix))
        if admitted := {group for group in readers if any(stream.admits(group) for stream in streams)}:
            findings.append(Finding("ok", subject, f"Lag is watched for {some(admitted)}."))
        elif (
            any(stream.discovers for stream in streams)
            and not named[topic]
            and not watchlist.named.get(topic)
        ):
            fix = await _reveal_groups(broker) if listed is not None else _NAME_THEM
            findings.append(
                Finding("warning", subject, "No group can be seen to commit on it: no lag is shown.", fix)
            )
    return findings


async def _reveal_groups(broker: Broker) -> str:
    every_group = RequiredAccess("finding groups", "group", "*", "describe", optional=True)
    fixes = (finding.fix for finding in await broker.diagnose([every_group]) if finding.subject == "group *")
    return next(filter(None, fixes), "Start its consumers: they appear with their first commit.")


async def _topics_read(broker: Broker, names: Sequence[str], topics: Collection[str]) -> dict[str, set[str]]:
    """A group that cannot be asked is left out: its right is a finding of its own."""
    reading: dict[str, set[str]] = {}
    turns = asyncio.Semaphore(GROUPS_AT_ONCE)

    async def ask(group: str) -> None:
        async with turns:
            with contextlib.suppress(Denied, Unsupported):
                reading[group] = {partition.topic for partition in await broker.commits(group, topics)}

    for outcome in await asyncio.gather(*map(ask, names), return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
    return reading
