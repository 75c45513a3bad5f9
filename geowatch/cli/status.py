"""`geowatch status`, which prints the verdicts and exits with the code of a monitoring plugin."""

from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer
from typer.core import TyperCommand

from geowatch.analysis import overview
from geowatch.cli import options
from geowatch.cli.output import print_json, print_table, say
from geowatch.commandline import command_line
from geowatch.errors import GeowatchError, NotFound
from geowatch.text import compact, counted, duration, printable

if TYPE_CHECKING:
    from geowatch.api.state import GroupState, PartitionLag, PartitionState, Pipeline, State, TopicState

app = command_line()


class Level(IntEnum):
    OK = 0
    WARNING = 1
    CRITICAL = 2
    UNKNOWN = 3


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
    # A large cluster's partitions are most of its state, so they are fetched only to be printed.
    limit = None if group is None and (partitions or as_json) else 0
    try:
        state = options.with_client(url, token_file, lambda client: client.state(limit, topic, group))
        state = _filter_state(state, topic, group)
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
        _print_state(state, partitions=partitions, all_evidence=group is not None)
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
    pipeline = state.pipeline if state.pipeline and _is_selected(state.pipeline, topic, group) else None
    return state.model_copy(update={"topics": topics, "notes": [], "pipeline": pipeline})


def _is_selected(pipeline: "Pipeline", topic: str | None, group: str | None) -> bool:
    return topic in (None, pipeline.input_topic, pipeline.output_topic) and group in (None, pipeline.group)


def _worst_result(state: "State") -> StatusResult:
    """Return the worst result. A known problem ranks above unknown. Groups that left a topic are ignored.

    The pipeline comes before a group of the same level, because it affects every group after the validator.
    """
    if not state.broker.up:
        return StatusResult(
            Level.UNKNOWN, f"The broker at {state.broker.address} cannot be read. {state.broker.error}"
        )
    groups = [(topic, group) for topic in state.topics for group in topic.groups if not group.left]
    groups.sort(key=lambda pair: overview.rank(pair[1]))
    found = []
    if state.pipeline and state.pipeline.level != "ok":
        found.append(StatusResult(Level[state.pipeline.level.upper()], state.pipeline.summary))
    found += [_group_result(topic, group) for topic, group in groups if group.level != "ok"]
    found += [StatusResult(Level.UNKNOWN, note) for note in state.notes]
    if not groups:
        found.append(StatusResult(Level.UNKNOWN, "No consumer group is seen, so the lag is unknown."))
    headline = f"{counted(sum(group.verdict == 'healthy' for _, group in groups), 'group')} keeping up."
    if state.pipeline and state.pipeline.cause:
        headline += f" {state.pipeline.summary}"
    found.append(StatusResult(Level.OK, headline))
    return min(found, key=lambda result: WORST_FIRST.index(result.level))


def _group_result(topic: "TopicState", group: "GroupState") -> StatusResult:
    condition = "has lost records" if group.cause == "records_lost" else f"is {group.verdict}"
    headline = f"{group.group} on {topic.topic} {condition}. {group.summary}"
    return StatusResult(Level[group.level.upper()], headline)


def _print_state(state: "State", *, partitions: bool, all_evidence: bool) -> None:
    if not state.broker.up and state.topics:
        say(f"The figures below are {duration(state.age_seconds)} old.")
    for note in state.notes:
        say(f"Note: {_plain(note)}")
    if state.pipeline:
        _print_pipeline(state.pipeline)
    ranked = [(topic, sorted(topic.groups, key=overview.rank)) for topic in state.topics]
    ranked.sort(key=lambda pair: (not pair[1], [overview.rank(worst) for worst in pair[1][:1]]))
    for topic, groups in ranked:
        _print_topic(topic)
        for group in groups:
            _print_group(group, evidence=all_evidence or group.level != "ok")
            if partitions:
                _print_partitions(topic, group)
        if partitions and not groups:
            rows = [
                (
                    _label(partition),
                    _figure(partition.rate),
                    _figure(partition.byte_rate),
                    partition.end_offset,
                )
                for partition in topic.partitions
            ]
            print_table((">PARTITION", ">IN/S", ">BYTES/S", ">END"), rows)


def _print_pipeline(pipeline: "Pipeline") -> None:
    cause = f", cause {pipeline.cause}" if pipeline.cause else ""
    say(
        "\n" + _plain(f"Validator, {pipeline.input_topic} → {pipeline.output_topic}: {pipeline.level}{cause}")
    )
    say(f"  {_plain(pipeline.summary)}")
    if pipeline.cause and pipeline.level != "ok":
        say(f"  Runbook: {_plain(overview.runbook_section(pipeline.cause))}")


def _print_topic(topic: "TopicState") -> None:
    parts = [counted(len(topic.partitions), "partition")]
    if topic.rate is not None:
        parts.append(f"{compact(topic.rate)} records/s")
    parts.append(_skew(topic.skew_cv, topic.peak_ratio, topic.skewed))
    say(f"\n{_plain(topic.topic)}: {', '.join(parts)}")
    if topic.byte_rate is not None:
        skew = _skew(topic.byte_skew_cv, topic.byte_peak_ratio, topic.byte_skewed)
        say(f"  In bytes: {compact(topic.byte_rate)} bytes/s, {skew}")
    for note in topic.notes:
        say(f"  Note: {_plain(note)}")


def _skew(cv: float | None, peak: float | None, skewed: bool | None) -> str:
    if cv is None:
        return "skew unknown"
    return f"skew {cv:.2f}, peak {peak:.1f}× the mean" + (" (skewed)" if skewed else "")


def _print_group(group: "GroupState", *, evidence: bool) -> None:
    lag = "lag unknown" if group.lag is None else f"lag {group.lag:,}"
    if group.lag_seconds:
        lag += f" ({'>' * overview.lag_is_lower_bound(group)}{duration(group.lag_seconds)})"
    facts = [
        group.verdict,
        lag,
        overview.describe_members(group),
        "share group" if group.share_group else None,
        group.cause and f"cause {group.cause}",
    ]
    say(_plain(f"  {group.group}: {', '.join(filter(None, facts))}"))
    say(f"    {_plain(group.summary)}")
    for line in group.evidence.lines if evidence and group.evidence else ():
        say(f"    - {_plain(line)}")
    if group.cause and group.level in ("critical", "warning"):
        say(f"    Runbook: {_plain(overview.runbook_section(group.cause))}")


def _print_partitions(topic: "TopicState", group: "GroupState") -> None:
    columns = "PARTITION IN/S OUT/S COMMITTED END LAG AGE TREND CATCH-UP RETENTION LOST REWINDS BYTES/S"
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
            _figure(partition.byte_rate),
            lag.owner and _plain(lag.owner),
            lag.ignored and _plain(lag.ignored),
        )
        for partition, lag in zip(topic.partitions, group.partitions, strict=True)
    ]
    print_table([*(f">{title}" for title in columns.split()), "OWNER", "IGNORED"], rows)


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
