"""`geowatch status`, which prints the verdicts and exits with the code of a monitoring plugin."""

import asyncio
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperCommand

from geowatch.analysis import overview
from geowatch.analysis.overview import OverallStatus
from geowatch.api.contexts import configured_names, read_context
from geowatch.api.state import (
    LEVELS,
    GroupState,
    Level,
    PartitionLag,
    PartitionState,
    Pipeline,
    State,
    TopicState,
)
from geowatch.cli import options
from geowatch.cli.output import print_json, print_table, say
from geowatch.commandline import command_line
from geowatch.errors import BadInput, GeowatchError, NotFound
from geowatch.text import compact, counted, duration, printable

app = command_line()

EXIT_CODES: dict[Level, int] = {"ok": 0, "warning": 1, "critical": 2, "unknown": 3}


class ContextResult(NamedTuple):
    context: str
    cluster: str | None
    finding: OverallStatus


class _PluginCommand(TyperCommand):
    """Exits 3 (unknown) for a mistyped flag, because the usual 2 would mean critical."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if getattr(error, "exit_code", None) == EXIT_CODES["critical"]:
                vars(error)["exit_code"] = EXIT_CODES["unknown"]
            raise


@app.command(
    cls=_PluginCommand,
    epilog="Example: geowatch status --topic spatial.validated --group dispatch --partitions",
)
def status(
    topic: Annotated[str | None, typer.Option("--topic", "-t", help="Only this topic.")] = None,
    group: Annotated[str | None, typer.Option("--group", "-g", help="Only this group.")] = None,
    partitions: Annotated[bool, typer.Option("--partitions", "-p", help="List every partition.")] = False,
    all_contexts: Annotated[
        bool, typer.Option("--all-contexts", help="One line for each context in client.toml, worst first.")
    ] = False,
    as_json: options.Json = False,
    url: options.Url = None,
    token_file: options.TokenFile = None,
) -> None:
    """Show each group's lag and verdict. Exits 0 (OK), 1 (warning), 2 (critical) or 3 (unknown)."""
    try:
        if not all_contexts:
            # A large cluster's partitions are most of its state, so they are fetched only to be printed.
            limit = None if group is None and (partitions or as_json) else 0
            state = options.with_client(url, token_file, lambda client: client.state(limit, topic, group))
            state = _filter_state(state, topic, group)
            level = _report(state, partitions=partitions, all_evidence=group is not None, as_json=as_json)
        elif partitions or url or token_file or options.global_flags:
            raise BadInput(
                "--all-contexts cannot be used with --partitions, --url, --token-file or --context."
            )
        else:
            level = _report_contexts(asyncio.run(_check_contexts(topic, group)), as_json=as_json)
    except GeowatchError as error:
        level = "unknown"
        if as_json:
            print_json({"error": str(error)})
        else:
            say(f"UNKNOWN: {_plain(str(error))}")
    raise typer.Exit(EXIT_CODES[level])


def _report(state: State, *, partitions: bool, all_evidence: bool, as_json: bool) -> Level:
    level, headline = overview.worst_finding(state)
    if as_json:
        print_json(state)
    else:
        say(f"{level.upper()}: {_plain(headline)}")
        _print_state(state, partitions=partitions, all_evidence=all_evidence)
    return level


async def _check_contexts(topic: str | None, group: str | None) -> list[ContextResult]:
    """Ask all exporters at once, and return their results, worst first."""

    async def check(name: str) -> ContextResult:
        try:
            cluster, state = await read_context(name)
            return ContextResult(name, cluster, overview.worst_finding(_filter_state(state, topic, group)))
        except GeowatchError as error:
            return ContextResult(name, None, OverallStatus("unknown", str(error)))

    results = await asyncio.gather(*map(check, configured_names()))
    return sorted(results, key=lambda result: (LEVELS.index(result.finding.level), result.context))


def _report_contexts(results: list[ContextResult], *, as_json: bool) -> Level:
    if as_json:
        rows = [
            {"context": name, "cluster": cluster, **finding._asdict()} for name, cluster, finding in results
        ]
        print_json({"contexts": rows})
    else:
        for name, cluster, (level, headline) in results:
            where = name if cluster in (None, name) else f"{name} ({cluster})"
            say(_plain(f"{level.upper()}: {where}: {headline}"))
    return results[0].finding.level


def _filter_state(state: State, topic: str | None, group: str | None) -> State:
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


def _is_selected(pipeline: Pipeline, topic: str | None, group: str | None) -> bool:
    return topic in (None, pipeline.input_topic, pipeline.output_topic) and group in (None, pipeline.group)


def _print_state(state: State, *, partitions: bool, all_evidence: bool) -> None:
    if state.cluster:
        say(f"Cluster: {_plain(state.cluster)}")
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


def _print_pipeline(pipeline: Pipeline) -> None:
    cause = f", cause {pipeline.cause}" if pipeline.cause else ""
    say(
        "\n" + _plain(f"Validator, {pipeline.input_topic} → {pipeline.output_topic}: {pipeline.level}{cause}")
    )
    say(f"  {_plain(pipeline.summary)}")
    if pipeline.cause and pipeline.level != "ok":
        say(f"  Runbook: {_plain(overview.runbook_section(pipeline.cause))}")


def _print_topic(topic: TopicState) -> None:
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


def _print_group(group: GroupState, *, evidence: bool) -> None:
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


def _print_partitions(topic: TopicState, group: GroupState) -> None:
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


def _label(partition: PartitionState) -> str | int:
    return _plain(partition.label) if partition.label else partition.partition


def _age(lag: PartitionLag) -> str | None:
    return f">{_time(lag.lag_seconds)}" if lag.lag_seconds_at_least else _time(lag.lag_seconds)


def _time(seconds: float | None) -> str | None:
    return None if seconds is None else duration(seconds)


def _figure(number: float | None) -> str | None:
    return None if number is None else compact(number)
