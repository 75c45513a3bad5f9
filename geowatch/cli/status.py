"""`geowatch status`, which prints the verdicts and exits with the code of a monitoring plugin."""

from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer
from typer.core import TyperCommand

from geowatch.cli import options
from geowatch.cli.output import print_json, print_table, say
from geowatch.commandline import command_line
from geowatch.errors import GeowatchError, NotFound
from geowatch.text import compact, counted, duration, printable

if TYPE_CHECKING:
    from geowatch.api.state import GroupState, PartitionLag, PartitionState, State, TopicState

app = command_line()


class Level(IntEnum):
    OK = 0
    WARNING = 1
    CRITICAL = 2
    UNKNOWN = 3


LEVELS = {
    "healthy": Level.OK,
    "draining": Level.WARNING,
    "behind": Level.WARNING,
    "slow_consumer": Level.WARNING,
    "under_scaled": Level.CRITICAL,
    "skewed": Level.CRITICAL,
    "stalled": Level.CRITICAL,
    "stopped": Level.CRITICAL,
    "unknown": Level.UNKNOWN,
}
WORST_FIRST = (Level.CRITICAL, Level.WARNING, Level.UNKNOWN, Level.OK)


class StatusResult(NamedTuple):
    level: Level
    headline: str


class _PluginCommand(TyperCommand):
    """Exits 3 (unknown) for a mistyped flag, because the usual 2 would mean critical."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if getattr(error, "exit_code", None) == Level.CRITICAL:
                vars(error)["exit_code"] = Level.UNKNOWN
            raise


@app.command(
    cls=_PluginCommand,
    epilog="Example: geowatch status --topic spatial.validated --group dispatch --partitions",
)
def status(
    topic: Annotated[str | None, typer.Option("--topic", "-t", help="Only this topic.")] = None,
    group: Annotated[str | None, typer.Option("--group", "-g", help="Only this group.")] = None,
    partitions: Annotated[bool, typer.Option("--partitions", "-p", help="List every partition.")] = False,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """Show each group's lag and verdict. Exits 0 (OK), 1 (warning), 2 (critical) or 3 (unknown)."""
    try:
        state = _filter_state(
            options.with_client(url, token_file, lambda client: client.state()), topic, group
        )
    except GeowatchError as error:
        if as_json:
            print_json({"error": str(error)})
        else:
            say(f"UNKNOWN: {_plain(str(error))}")
        raise typer.Exit(Level.UNKNOWN) from None
    level, headline = _worst_result(state)
    if as_json:
        print_json(state)
    else:
        say(f"{level.name}: {_plain(headline)}")
        _print_state(state, partitions)
    raise typer.Exit(level)


def _filter_state(state: "State", topic: str | None, group: str | None) -> "State":
    if topic is None and group is None:
        return state
    topics = [found for found in state.topics if topic in (None, found.topic)]
    if group is not None:
        kept = [(found, [reader for reader in found.groups if reader.group == group]) for found in topics]
        topics = [found.model_copy(update={"groups": groups}) for found, groups in kept if groups]
    if not topics and state.broker.up:
        named = " on ".join(f"{kind} {name}" for kind, name in (("group", group), ("topic", topic)) if name)
        raise NotFound(
            f"The exporter does not see {printable(named, 500)}: `geowatch status` lists what it sees."
        )
    return state.model_copy(update={"topics": topics, "notes": []})


def _worst_result(state: "State") -> StatusResult:
    """Return the worst result. A known problem ranks above unknown. Groups that left a topic are ignored."""
    from geowatch.api.state import SEVERITY

    if not state.broker.up:
        return StatusResult(
            Level.UNKNOWN, f"The broker at {state.broker.address} cannot be read. {state.broker.error}"
        )
    groups = [(topic, group) for topic in state.topics for group in topic.groups if not group.left]
    groups.sort(key=lambda pair: SEVERITY.index(pair[1].verdict))
    found = [
        StatusResult(
            LEVELS[group.verdict], f"{group.group} on {topic.topic} is {group.verdict}. {group.summary}"
        )
        for topic, group in groups
        if group.verdict != "healthy"
    ]
    found += [StatusResult(Level.UNKNOWN, note) for note in state.notes]
    if not groups:
        found.append(StatusResult(Level.UNKNOWN, "No consumer group is seen, so the lag is unknown."))
    found.append(StatusResult(Level.OK, f"{counted(len(groups), 'group')} keeping up."))
    return min(found, key=lambda result: WORST_FIRST.index(result.level))


def _print_state(state: "State", partitions: bool) -> None:
    from geowatch.api.state import SEVERITY

    if not state.broker.up and state.topics:
        say(f"The figures below are {duration(state.age_seconds)} old.")
    for note in state.notes:
        say(f"Note: {_plain(note)}")
    for topic in state.topics:
        say(f"\n{_plain(topic.topic)}: {_traffic(topic)}")
        for note in topic.notes:
            say(f"  Note: {_plain(note)}")
        for group in sorted(topic.groups, key=lambda group: SEVERITY.index(group.verdict)):
            say(f"  {_plain(group.group)}: {group.verdict}, {_lag(group)}")
            say(f"    {_plain(group.summary)}")
            if partitions:
                _print_partitions(topic, group)
        if partitions and not topic.groups:
            rows = [
                (_label(partition), _figure(partition.rate), partition.end_offset)
                for partition in topic.partitions
            ]
            print_table((">PARTITION", ">IN/S", ">END"), rows)


def _traffic(topic: "TopicState") -> str:
    parts = [counted(len(topic.partitions), "partition")]
    if topic.rate is not None:
        parts.append(f"{compact(topic.rate)} records/s")
    if topic.skew_cv is None:
        return ", ".join([*parts, "skew unknown"])
    skew = f"skew {topic.skew_cv:.2f}, peak {topic.peak_ratio:.1f}× the mean"
    return ", ".join([*parts, skew + (" (skewed)" if topic.skewed else "")])


def _lag(group: "GroupState") -> str:
    words = "lag unknown" if group.lag is None else f"lag {group.lag:,}"
    if group.partitions and group.lag_seconds:
        words += f" ({_age(max(group.partitions, key=lambda lag: lag.lag_seconds or 0))})"
    return words if group.members is None else f"{words}, {counted(group.members, 'member')}"


def _print_partitions(topic: "TopicState", group: "GroupState") -> None:
    columns = "PARTITION IN/S OUT/S COMMITTED END LAG AGE TREND CATCH-UP RETENTION LOST REWINDS"
    rows = [
        (
            _label(partition),
            _figure(partition.rate),
            _figure(lag.consume_rate),
            lag.committed,
            partition.end_offset,
            lag.lag,
            _age(lag),
            lag.trend,
            _time(lag.catch_up_seconds),
            _time(lag.retention_seconds),
            lag.lost,
            lag.rewinds,
            lag.owner and _plain(lag.owner),
        )
        for partition, lag in zip(topic.partitions, group.partitions, strict=True)
    ]
    print_table([*(f">{title}" for title in columns.split()), "OWNER"], rows)


def _plain(text: str) -> str:
    """Make text printable, and replace `|`, after which Nagios expects performance data."""
    return printable(text).replace("|", "¦")


def _label(partition: "PartitionState") -> str | int:
    return _plain(partition.label) if partition.label else partition.partition


def _age(lag: "PartitionLag") -> str | None:
    return f">{_time(lag.lag_seconds)}" if lag.lag_seconds_at_least else _time(lag.lag_seconds)


def _time(seconds: float | None) -> str | None:
    return None if seconds is None else duration(seconds)


def _figure(number: float | None) -> str | None:
    return None if number is None else compact(number)
