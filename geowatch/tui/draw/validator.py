"""Draws the validator's status, totals, rates, rules and workers."""

from geowatch.api.validator import RuleCount, ValidatorState, Worker
from geowatch.text import compact, counted, duration
from geowatch.tui.draw.charts import time_chart
from geowatch.tui.draw.figures import badge, figure, labelled, latency, per_second, percent
from geowatch.tui.draw.lines import Line, Span, joined, side_by_side, wrap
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


def _condition(state: ValidatorState) -> Span:
    if state.paused:
        return badge("PAUSED", "bad")
    if not state.workers:
        return badge("NO WORKERS", "muted")
    if any(worker.error for worker in state.workers):
        return badge("FAILING", "bad")
    return badge("SHADOW", "warn") if state.shadow else badge("VALIDATING", "good")


def heading(state: ValidatorState, width: int) -> list[Line]:
    route = [_condition(state), Span(f" {state.input_topic} → {state.output_topic}", "bold")]
    facts = [labelled("rejects to", Span(state.dlq_topic)), labelled("group", Span(state.group))]
    problems = [
        state.pause_reason or "",
        "Shadow mode: events are checked and counted, but none is rejected." * state.shadow,
        f"Areas: {state.layer.error}" if state.layer and state.layer.error else "",
        *(f"Worker {worker.number}: {worker.error}" for worker in state.workers if worker.error),
        f"{counted(state.delivery_errors, 'delivery error')} so far." * bool(state.delivery_errors),
    ]
    lines = [line for text in problems for line in wrap(text, width, "warn", max_lines=2, lead="! ")]
    title = joined([route, *facts, [Span("rekeying", "accent")] * state.rekey], width) or route
    return [title, *lines[:4]]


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
