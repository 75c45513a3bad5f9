"""Draws the salted set: whether it is followed, what the last change did, and who changed it."""

from collections.abc import Callable
from datetime import datetime

from geowatch.api.handover import Handover
from geowatch.api.salting import Adoption, AdoptionState, AutoDecision, Change, EntryAdoption
from geowatch.api.state import SKEWED_CV
from geowatch.text import duration
from geowatch.tui.draw.charts import bar
from geowatch.tui.draw.figures import badge, figure, percent, skew, skew_style, timestamp, words
from geowatch.tui.draw.lines import Line, Span, fit, wrap
from geowatch.tui.draw.plan import order_kept
from geowatch.tui.draw.rows import Column

_STATES: dict[AdoptionState, tuple[str, str]] = {
    "unknown": ("unknown", "muted"),
    "idle": ("no traffic", "muted"),
    "none": ("not followed", "bad"),
    "partial": ("partly followed", "warn"),
    "full": ("followed", "good"),
}
_AUTO_STYLES = {"on": "good", "stopped": "bad"}
_HELD_SHOWN = 4


def outcome(adoption: Adoption, width: int, *, tall: bool) -> list[Line]:
    word, style = _STATES[adoption.state] if adoption.entries else ("empty", "muted")
    if (handover := adoption.handover) and handover.pending:
        word, style = ("abandoned", "bad") if handover.in_phase("abandoned") else ("handing over", "warn")
    top = max(adoption.predicted_cv or 0, adoption.measured_cv or 0, 2 * SKEWED_CV)

    def gauge(name: str, cv: float | None) -> Line:
        scale = bar(cv, top, min(width - 22, 60), skew_style(cv), SKEWED_CV)
        return [Span(f"{name:15}", "muted"), *fit([skew(cv)], 5, right=True), Span(" "), *scale]

    auto, compared = adoption.auto, adoption.result.comparison if adoption.result else []
    gap: list[Line] = [[]] if tall else []
    return [
        [
            badge(word.upper(), style),
            Span(f" {adoption.topic}", "bold"),
            Span(f"   version {adoption.version}", "muted"),
            *_auto_state(adoption),
        ],
        *wrap(adoption.summary, width, max_lines=3),
        *(_held(handover) if handover and tall else []),
        *(
            wrap(auto.summary, width, "bad", max_lines=2, lead="! ")
            if auto and auto.state == "stopped"
            else []
        ),
        *wrap(" ".join(adoption.notes), width, "warn", max_lines=2, lead="! "),
        *gap,
        *(
            [
                Span(f"{name:21}", "muted"),
                Span(f"{measured:15}", "bold"),
                Span(f"predicted {predicted}", "muted"),
            ]
            for name, predicted, measured in compared
        ),
        *([gauge("predicted skew", adoption.predicted_cv)] if adoption.entries else []),
        gauge("measured skew", adoption.measured_cv),
    ]


def _auto_state(adoption: Adoption) -> Line:
    if adoption.auto is None:
        return []
    state = adoption.auto.state
    return [Span("   auto_salt ", "muted"), Span(state.replace("_", " "), _AUTO_STYLES.get(state, "warn"))]


def _held(handover: Handover) -> list[Line]:
    """List the input partitions that hold the most records."""
    lines = []
    for state in sorted(handover.partitions, key=lambda state: -(state.held_records or 0))[:_HELD_SHOWN]:
        parts = [f"{state.phase} for {duration(state.seconds)}"]
        if state.held_records is not None:
            parts.append(f"{state.held_records:,} held")
        if state.awaited_group is not None:
            parts.append(f"waits for {state.awaited_group} on partition {state.awaited_partition}")
        lines.append([Span(f"  input partition {state.partition:<4}", "muted"), Span(", ".join(parts))])
    return lines


def _place(row: EntryAdoption) -> Span:
    name = row.place or row.entry.cell
    return Span(f"! {name}", "warn") if row.flag else Span(name)


def footnote(row: EntryAdoption, now: datetime) -> str:
    pinned = f"pinned until {timestamp(row.entry.pinned_until, now).text}" if row.entry.pinned(now) else ""
    distinct = sorted(set(row.entry.salts))
    salts = f"salts {', '.join(map(str, distinct[:12]))}" + ", …" * (len(distinct) > 12)
    return " · ".join(filter(None, [pinned, salts]))


def entry_columns(adoption: Callable[[], Adoption | None]) -> list[Column[EntryAdoption]]:
    def kept(row: EntryAdoption) -> str:
        return order_kept(row.entry, (known := adoption()) is None or known.entities_in_order)

    def state(row: EntryAdoption) -> tuple[str, str]:
        return ("held", "warn") if (known := adoption()) and known.holds(row) else _STATES[row.state]

    return [
        Column("PLACE", 12, lambda r: r.place, _place, grow=1, max_width=36),
        Column("CELL", 15, lambda r: r.entry.cell, lambda r: Span(r.entry.cell, "muted")),
        Column("KIND", 6, lambda r: r.entry.kind),
        Column("ORDER KEPT", 12, kept, optional=1),
        Column("RATE/S", 7, lambda r: r.rate, lambda r: figure(r.rate), right=True),
        Column("SALTED", 7, lambda r: r.salted_share, lambda r: figure(r.salted_share, percent), right=True),
        Column("STATE", 15, lambda r: state(r)[0], lambda r: Span(*state(r))),
        Column("WHY", 12, lambda r: r.entry.why or "", grow=1, optional=2),
    ]


def _what(change: Change | AutoDecision) -> str:
    if isinstance(change, AutoDecision):
        return f"({change.label})"
    counts = zip("+~−", (change.added, change.changed, change.removed), strict=True)
    undo = "" if change.restores is None else f"undo to v{change.restores}"
    return " ".join([*(f"{sign}{len(cells)}" for sign, cells in counts if cells), undo]).strip() or "nothing"


def history_columns(now: Callable[[], datetime]) -> list[Column[Change | AutoDecision]]:
    return [
        Column("VERSION", 8, lambda c: c.version, right=True),
        Column("WHEN (UTC)", 11, lambda c: c.when, lambda c: timestamp(c.when, now())),
        Column("WHO", 10, lambda c: c.who, lambda c: words(c.who), grow=1, max_width=24),
        Column("CELLS", 15, _what),
        Column("WHY", 12, lambda c: c.why or "", grow=3),
    ]
