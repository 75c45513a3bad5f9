"""Draws a plan: the time to recover, the predicted partition rates, the changed cells and the costs."""

from geowatch.api.plan import Plan
from geowatch.keys.salted import Entry
from geowatch.text import counted, duration
from geowatch.tui.draw.charts import partition_chart
from geowatch.tui.draw.figures import figure, labelled, percent, skew, times
from geowatch.tui.draw.lines import Line, Span, fit, joined, side_by_side, wrap
from geowatch.tui.draw.partitions import skew_limit

LISTED = 200


def kind_label(entry: Entry) -> str:
    keys = len(set(entry.salts))
    return "move" if entry.kind == "move" else f"{entry.kind}, {keys} keys"


def order_kept(entry: Entry, entities_in_order: bool) -> str:
    by_entity = "per entity" if entities_in_order else "none"
    return {"move": "per cell", "split": "per sub-area", "entity": by_entity}[entry.kind]


def _handovers(plan: Plan, width: int) -> list[Line]:
    """Put the two kinds of handover side by side. The chosen one is marked, also without colour."""
    if not plan.handovers:
        return []
    rows = [[Span(f"{name:21}", "muted")] for name in ("handover", "time to recover", "events out of order")]
    for mode, prediction in plan.handovers.items():
        chosen = mode == plan.handover
        cells = [
            (f"({'x' if chosen else ' '}) {mode}", "accent"),
            (prediction.recovery_text, "bad" if prediction.recovers is False else ""),
            (prediction.overtaking_text, "good" if prediction.overtaking_events == 0 else "warn"),
        ]
        for row, (text, style) in zip(rows, cells, strict=True):
            row.append(Span(f"{text:>15}", f"{style} bold".strip() if chosen else "muted"))
    if len(plan.handovers) > 1:
        rows[0] += [Span("    o", "accent bold"), Span(" Switch", "muted")]
    notes = " ".join(filter(None, [plan.recovery_note, plan.only_immediate]))
    return [*rows, *wrap(notes, width, "muted")]


def _before_and_after(plan: Plan, width: int, height: int) -> list[Line]:
    if plan.balance == "bytes":
        unit, before = ", in bytes", (plan.byte_rates_before, plan.byte_cv_before, plan.byte_peak_before)
        after = plan.byte_rates_after, plan.byte_cv_after, plan.byte_peak_after
    else:
        unit, before = "", (plan.rates_before, plan.cv_before, plan.peak_before)
        after = plan.rates_after, plan.cv_after, plan.peak_after
    each, limit = (width - 3) // 2, skew_limit(list(before[0]))
    top = max([*before[0], *after[0], limit or 0])

    def side(name: str, rates: list[float], cv: float | None, peak: float | None, style: str) -> list[Line]:
        title = [[Span(name, "bold")], labelled("skew", skew(cv)), labelled("peak", figure(peak, times))]
        chart = partition_chart(
            rates, top, each, height, lambda n: "bad" if limit and rates[n] > limit else style, limit
        )
        return [joined(title, each), *(chart if rates else [])]

    return side_by_side([side(f"Now{unit}", *before, "calm"), side("Predicted", *after, "good")], each)


def _changes(plan: Plan, width: int) -> list[Line]:
    def row(sign: Span, cell: str, what: str) -> Line:
        place = fit([Span(plan.places.get(cell, ""))], min(max(width - 61, 10), 30))
        return [sign, *place, Span(f" {cell:15}  ", "muted"), Span(what)]

    added, removed = Span("+ ", "good bold"), Span("− ", "warn bold")
    rows = [
        row(added, new.cell, f"{kind_label(new):15} order kept: {order_kept(new, plan.entities_in_order)}")
        for new in plan.changes[:LISTED]
    ]
    rows += [row(removed, cell, "back to its unsalted key") for cell in plan.removals[:LISTED]]
    more = len(plan.changes) + len(plan.removals) - len(rows)
    return rows + wrap(f"and {more:,} more: `geowatch plan` lists them" if more else "", width, "muted")


def draw_plan(plan: Plan, width: int, *, tall: bool) -> list[Line]:
    def section(title: str, lines: list[Line], note: str = "") -> list[Line]:
        heading = [Span(title, "accent bold"), Span(f"  {note}", "muted")]
        return [*gap, heading, *lines] if lines else []

    def points(texts: list[str]) -> list[Line]:
        return [line for text in texts for line in wrap(text, width, lead="• ")]

    gap: list[Line] = [[]] if tall else []
    divided = (
        f"{percent(plan.spread_share)} of traffic is split or salted by entity" if plan.spread_share else ""
    )
    others = [
        [Span(f"{topic.topic}: skew "), skew(topic.cv_before), Span(" → "), skew(topic.cv_after)]
        for topic in plan.downstream
    ]
    finer = [
        [Span(f"resolution {other.resolution}: skew "), skew(other.cv), Span(f", peak {times(other.peak)}")]
        for other in plan.resolutions
    ]
    handovers = _handovers(plan, width)
    sample = f"From {counted(plan.sampled_records, 'record')} sampled in {duration(plan.window_seconds)}."
    groups = f"Groups affected: {', '.join(plan.groups)}." if plan.groups else ""
    changes = section("Changes", _changes(plan, width), divided)
    costs = section("What it costs", points(plan.costs))
    return [
        *handovers,
        *(gap if handovers else []),
        *wrap(plan.summary, width, "bold"),
        *gap,
        *_before_and_after(plan, width, 9 if tall else 5),
        *section("Advice", points(plan.advice)),
        # A long list of changes must not push the costs out of sight.
        *(changes + costs if len(changes) <= 6 else costs + changes),
        *section("Downstream topics", others),
        *section("Other keys", finer, "with validator.key_resolution, and no salts"),
        *gap,
        *wrap(f"{groups} {sample if plan.sampled_records else ''}", width, "muted"),
    ]
