"""Draws a plan: the predicted partition rates, the changed cells and the costs."""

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


def order_kept(entry: Entry) -> str:
    return {"move": "per cell", "split": "per sub-area", "entity": "per entity"}[entry.kind]


def _before_and_after(plan: Plan, width: int, height: int) -> list[Line]:
    each, limit = (width - 3) // 2, skew_limit(list(plan.rates_before))
    top = max([*plan.rates_before, *plan.rates_after, limit or 0])

    def side(name: str, rates: list[float], cv: float | None, peak: float | None, style: str) -> list[Line]:
        title = [[Span(name, "bold")], labelled("skew", skew(cv)), labelled("peak", figure(peak, times))]
        chart = partition_chart(
            rates, top, each, height, lambda n: "bad" if limit and rates[n] > limit else style, limit
        )
        return [joined(title, each), *(chart if rates else [])]

    before = side("Now", plan.rates_before, plan.cv_before, plan.peak_before, "calm")
    return side_by_side(
        [before, side("Predicted", plan.rates_after, plan.cv_after, plan.peak_after, "good")], each
    )


def _changes(plan: Plan, width: int) -> list[Line]:
    def row(sign: Span, cell: str, what: str) -> Line:
        place = fit([Span(plan.places.get(cell, ""))], min(max(width - 59, 10), 30))
        return [sign, *place, Span(f" {cell:15}  ", "muted"), Span(what)]

    added, removed = Span("+ ", "good bold"), Span("− ", "warn bold")
    rows = [
        row(added, e.cell, f"{kind_label(e):15} order kept {order_kept(e)}") for e in plan.changes[:LISTED]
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
    sample = f"From {counted(plan.sampled_records, 'record')} sampled in {duration(plan.window_seconds)}."
    groups = f"Groups affected: {', '.join(plan.groups)}." if plan.groups else ""
    changes = section("Changes", _changes(plan, width), divided)
    costs = section("What it costs", points(plan.costs))
    return [
        *wrap(plan.summary, width, "bold"),
        *gap,
        *_before_and_after(plan, width, 9 if tall else 5),
        *section("Advice", points(plan.advice)),
        # A long list of changes must not push the costs out of sight.
        *(changes + costs if len(changes) <= 6 else costs + changes),
        *section("Downstream topics", others),
        *gap,
        *wrap(f"{groups} {sample if plan.sampled_records else ''}", width, "muted"),
    ]
