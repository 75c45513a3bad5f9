"""Draws the validator's status, totals, rates, rules, workers and input partitions."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from geowatch.api.handover import PartitionHandover
from geowatch.api.validator import InputPartition, RuleCount, ValidatorState, Worker
from geowatch.text import compact, counted, duration
from geowatch.tui.draw.charts import time_chart
from geowatch.tui.draw.figures import badge, figure, labelled, latency, per_second, percent
from geowatch.tui.draw.lines import Line, Span, elide_middle, joined, side_by_side, wrap
from geowatch.tui.draw.rows import Column

MEANINGS = {
    "STR_LIMIT_001": "too large",
    "STR_PARSE_001": "cannot be decoded",
    "STR_SCHEMA_001": "invalid field",
    "STR_CRS_001": "not WGS 84",
    "STR_RANGE_001": "out of range",
    "STR_RANGE_002": "at (0, 0)",
    "STR_GEOM_001": "unreadable geometry",
    "STR_GEOM_002": "empty geometry",
    "STR_GEOM_003": "invalid geometry",
    "STR_AOI_001": "outside the areas",
    "STR_OUTPUT_001": "refused by output",
    "STR_WORKER_001": "ends its worker",
}
_RESETS = {
    "truncated": "The input lost its newest records",
    "past_end": "The commit was past the end of the input",
    "recreated": "The input topic was deleted and made again",
}
_PHASE_STYLES = {"abandoned": "warn", "waiting": "muted"}
_MAX_NOTICE_LINES = 4
_AWAITED_WIDTH = 20


def _condition(state: ValidatorState) -> Span:
    if state.paused:
        return badge("PAUSED", "bad")
    if not state.workers:
        return badge("NO WORKERS", "muted")
    if with_error := [worker for worker in state.workers if worker.error]:
        slowed = all(worker.state == "running" for worker in with_error)
        return badge("SLOWED", "warn") if slowed else badge("FAILING", "bad")
    return badge("SHADOW", "warn") if state.shadow else badge("VALIDATING", "good")


def notices(state: ValidatorState) -> list[str]:
    """List what needs attention. What is happening now comes before what has happened since the start."""
    lost = f"Lost: {counted(state.lost_records, 'record')}, deleted from the input before validation."
    texts = [
        state.pause_reason,
        *(f"Worker {worker.number}: {worker.error}" for worker in state.workers if worker.error),
        state.handover and state.handover.summary,
        state.layer and state.layer.error and f"Areas: {state.layer.error}",
        state.shadow and "Shadow mode: events are checked and counted, but none is rejected.",
        state.lost_records and lost,
        *(
            f"{text} ({times}×)."
            for reason, text in _RESETS.items()
            if (times := state.input_resets.get(reason))
        ),
        state.delivery_errors and f"{counted(state.delivery_errors, 'delivery error')} so far.",
        state.throttled_seconds >= 1
        and f"A Kafka quota has delayed the workers by {duration(state.throttled_seconds)} so far.",
    ]
    return [text for text in texts if isinstance(text, str) and text]


def heading(state: ValidatorState, width: int, *, tall: bool) -> list[Line]:
    route = [_condition(state), Span(f" {state.input_topic} → {state.output_topic}", "bold")]
    facts = [
        [Span("exactly once", "accent")] * state.exactly_once,
        [Span("rekeying", "accent")] * state.rekey,
        [] if state.key_resolution is None else labelled("keyed by H3 res", Span(str(state.key_resolution))),
        labelled("rejects to", Span(state.dlq_topic)),
        labelled("group", Span(state.group)),
    ]
    lines = [line for text in notices(state) for line in wrap(text, width, "warn", max_lines=2, lead="! ")]
    if len(lines) > (room := _MAX_NOTICE_LINES * (2 if tall else 1)):
        lines[room - 1 :] = [[Span("i", "accent bold", "i"), Span(" shows all notices", "warn", "i")]]
    return [joined([route, *facts], width) or route, *lines, *_measured_order(state, width)]


def _measured_order(state: ValidatorState, width: int) -> list[Line]:
    """Draw how many events the last change put out of order, for the group with the most."""
    measured = state.handover.overtaken if state.handover else []
    if not measured:
        return []
    worst = max((m for m in measured if m.version == measured[0].version), key=lambda m: m.events)
    events = "at least " * (not worst.complete) + counted(worst.events, "event")
    until = "" if worst.final else ", so far"
    text = f"Version {worst.version}: {worst.group} read {events} out of order{until}."
    return wrap(text, width, "warn" if worst.events else "good", max_lines=1)


def tiles(state: ValidatorState, width: int) -> list[Line]:
    def tile(name: str, value: Span, *detail: Span) -> list[Line]:
        return [[Span(name, "muted")], [Span(value.text, f"{value.style} bold")], list(detail)]

    layer, alarming = state.layer, (state.rejected_share or 0) > 0.1
    blocks = [
        tile("THROUGHPUT", figure(state.rate, per_second, "calm"), Span(f"{compact(state.valid)} valid")),
        tile(
            "REJECTED",
            figure(state.rejected_share, percent, "bad" if alarming else "calm"),
            Span(f"{compact(state.rejected)} in total"),
        ),
        tile(
            "LATENCY",
            figure(state.latency_p50, latency, "calm"),
            Span("p99 "),
            figure(state.latency_p99, latency),
        ),
        tile(
            "AREAS",
            Span(f"{duration(layer.age_seconds)} old", "warn" if layer.error else "calm"),
            Span(counted(layer.areas, "area")),
        )
        if layer
        else tile("AREAS", Span("none", "muted")),
    ]
    return side_by_side(blocks, (width - 6) // 4, gap=2)


def flow(state: ValidatorState, width: int, height: int) -> list[Line]:
    each = (width - 3) // 2

    def chart(name: str, values: list[float], style: str) -> list[Line]:
        return [[Span(name, "bold")], *time_chart(values, each, height - 1, lambda _: style)]

    events = chart("Events per second", state.rate_history, "calm")
    return side_by_side([events, chart("Rejected per second", state.rejected_rate_history, "warn")], each)


def _rule(rule: RuleCount) -> Span:
    return Span(rule.rule, "" if rule.total else "muted")


RULES: list[Column[RuleCount]] = [
    Column("RULE", 14, lambda r: r.rule, _rule, grow=1, max_width=18),
    Column("MEANING", 19, lambda r: MEANINGS.get(r.rule, ""), grow=1, optional=1),
    Column("MODE", 6, lambda r: r.mode, lambda r: Span(r.mode, "muted" if r.mode == "reject" else "warn")),
    Column(
        "RATE/S",
        7,
        lambda r: r.rate,
        lambda r: figure(r.rate, compact, "warn" if r.rate else "muted"),
        right=True,
    ),
    Column("TOTAL", 6, lambda r: r.total, lambda r: figure(r.total), right=True),
]
WORKERS: list[Column[Worker]] = [
    Column("#", 2, lambda w: w.number),
    Column("STATE", 9, lambda w: w.state, lambda w: Span(w.state, "bad" if w.error else ""), grow=1),
    Column("PID", 7, lambda w: w.pid, right=True, optional=1),
    Column("RATE/S", 7, lambda w: w.rate, lambda w: figure(w.rate), right=True),
    Column("RESTARTS", 9, lambda w: w.restarts, right=True),
]


@dataclass(frozen=True)
class InputRow:
    """A partition of the input: the work on it, and its handover if one is not finished."""

    work: InputPartition
    handover: PartitionHandover | None

    @property
    def errors(self) -> int:
        """The writes that failed, and the events that the output refused."""
        return self.work.delivery_errors + self.work.refused


def input_rows(state: ValidatorState) -> list[InputRow]:
    """List the partitions in a handover first, then those with lost records or errors, each by number."""
    handovers = {held.partition: held for held in state.handover.partitions} if state.handover else {}
    idle = handovers.keys() - {work.partition for work in state.partitions}
    rows = [
        InputRow(work, None if work.partition is None else handovers.get(work.partition))
        for work in (*state.partitions, *(InputPartition(partition=number) for number in idle))
    ]
    return sorted(rows, key=lambda r: (not r.handover, not r.work.lost, not r.errors, _number(r)))


def _number(row: InputRow) -> float:
    return math.inf if row.work.partition is None else row.work.partition


def _count_column(
    title: str, count: Callable[[InputRow], int], style: str, optional: int = 0
) -> Column[InputRow]:
    def draw(row: InputRow) -> Span:
        return figure(count(row), compact, style if count(row) else "muted")

    return Column(title, max(len(title) + 1, 5), count, draw, right=True, optional=optional)


def _latency_column(
    title: str, seconds: Callable[[InputRow], float | None], optional: int
) -> Column[InputRow]:
    return Column(title, 7, seconds, lambda r: figure(seconds(r), latency), right=True, optional=optional)


def _handover_column(
    title: str,
    width: int,
    value: Callable[[PartitionHandover], object],
    draw: Callable[[PartitionHandover], Span],
    *,
    right: bool = False,
) -> Column[InputRow]:
    """A column that shows only during a handover, and is empty for a partition that has finished it."""
    return Column(
        title,
        width,
        lambda r: r.handover and value(r.handover),
        lambda r: draw(r.handover) if r.handover else Span(""),
        right=right,
        if_known=True,
    )


def _awaited(held: PartitionHandover) -> Span:
    where = "" if held.awaited_partition is None else f" on {held.awaited_partition}"
    return elide_middle(Span(held.awaited_group + where if held.awaited_group else ""), _AWAITED_WIDTH)


INPUTS: list[Column[InputRow]] = [
    Column(
        "#",
        5,
        _number,
        lambda r: Span("other" if r.work.partition is None else str(r.work.partition), "bold"),
    ),
    _handover_column(
        "HANDOVER", 9, lambda h: h.phase, lambda h: Span(h.phase, _PHASE_STYLES.get(h.phase, "calm"))
    ),
    _handover_column("TIME", 6, lambda h: h.seconds, lambda h: figure(h.seconds, duration), right=True),
    _handover_column("HELD", 5, lambda h: h.held_records, lambda h: figure(h.held_records or 0), right=True),
    _handover_column("WAITS FOR", _AWAITED_WIDTH, lambda h: h.awaited_group, _awaited),
    _latency_column("P50", lambda r: r.work.latency_p50, optional=3),
    _latency_column("P99", lambda r: r.work.latency_p99, optional=1),
    _count_column("REJECTED", lambda r: r.work.rejected, "", optional=2),
    _count_column("ERRORS", lambda r: r.errors, "warn"),
    _count_column("LOST", lambda r: r.work.lost, "bad"),
]
