"""Draws the table of cells. If a topic's keys are not cells, the table lists the keys."""

from collections.abc import Container
from dataclasses import dataclass

from geowatch.analysis.overview import describe_fields
from geowatch.api.cells import Cell, Cells, PartitionShare, TopKey
from geowatch.api.incidents import PastRate, Usual
from geowatch.text import counted, duration
from geowatch.tui.draw.charts import bar
from geowatch.tui.draw.figures import UNKNOWN, figure, labelled, per_second, percent, times, words
from geowatch.tui.draw.lines import Line, Span, fit, joined, wrap
from geowatch.tui.draw.rows import Column
from geowatch.tui.units import BYTES, RECORDS, Unit

_TRENDS = {"rising": Span("↑", "warn"), "steady": Span("→", "muted"), "falling": Span("↓", "good")}


@dataclass(slots=True)
class TrafficRow:
    """The traffic of one cell or one key."""

    seen: Cell | TopKey
    name: str
    place: str
    share: float | None
    """Its share of the topic's traffic, or of the selected partition's."""
    top: float
    salted: bool

    @property
    def cell(self) -> Cell | None:
        return self.seen if isinstance(self.seen, Cell) else None


def traffic_rows(cells: Cells | None, partition: int | None, salted: Container[str] = ()) -> list[TrafficRow]:
    if cells is None:
        return []

    def share(item: Cell | TopKey) -> float | None:
        if partition is None:
            return item.share
        return next((on.of_partition for on in item.partitions if on.partition == partition), None)

    top = max((share(item) or 0 for item in cells.cells or cells.keys), default=0)
    rows = [
        TrafficRow(cell, cell.cell, cell.place, share(cell), top, cell.cell in salted) for cell in cells.cells
    ]
    return rows or [
        TrafficRow(key, key.key or "(no key)", "(not a cell)", share(key), top, False) for key in cells.keys
    ]


def _share(row: TrafficRow, width: int) -> Line:
    hot = row.cell is not None and (row.cell.fair_shares or 0) > 1
    gauge = bar(row.share, row.top, width - 6, "bad" if hot else "calm")
    return [*fit([figure(row.share, percent)], 5, right=True), Span(" "), *gauge]


def _partitions(shares: list[PartitionShare]) -> Span:
    numbers = [str(on.partition) for on in sorted(shares, key=lambda on: -on.share)]
    return Span(",".join(numbers) if len(",".join(numbers)) <= 6 else f"{numbers[0]} +{len(numbers) - 1}")


def _busiest(row: TrafficRow) -> int | None:
    return max(row.seen.partitions, key=lambda on: on.share).partition if row.seen.partitions else None


def _place(row: TrafficRow) -> Span:
    return Span(f"◇ {row.place}", "good") if row.salted else Span(row.place)


def _fair(row: TrafficRow) -> float | None:
    return row.cell.fair_shares if row.cell else None


def _trend(row: TrafficRow) -> str | None:
    return row.cell.trend if row.cell else None


PLACE: Column[TrafficRow] = Column("PLACE", 14, lambda s: s.place, _place, grow=3, max_width=40)
NAME: Column[TrafficRow] = Column("CELL", 15, lambda s: s.name, lambda s: Span(s.name, "muted"), optional=2)
SHARE: Column[TrafficRow] = Column("SHARE", 10, lambda s: s.share, chart=_share, grow=1)
_PARTITIONS: Column[TrafficRow] = Column(
    "PART", 6, _busiest, lambda s: _partitions(s.seen.partitions), optional=1
)
BRIEF = [PLACE, NAME, SHARE]


def _rate_column(unit: Unit) -> Column[TrafficRow]:
    return Column(unit.heading, 7, lambda s: s.seen.rate, lambda s: figure(s.seen.rate), right=True)


COLUMNS: dict[Unit, list[Column[TrafficRow]]] = {
    RECORDS: [
        PLACE,
        NAME,
        _rate_column(RECORDS),
        SHARE,
        Column("FAIR", 5, _fair, lambda s: figure(_fair(s), times), right=True, optional=3),
        Column(
            BYTES.heading,
            7,
            lambda s: s.seen.byte_rate,
            lambda s: figure(s.seen.byte_rate),
            right=True,
            optional=5,
            if_known=True,
        ),
        Column("TREND", 6, _trend, lambda s: _TRENDS.get(_trend(s) or "", UNKNOWN), optional=4),
        _PARTITIONS,
    ],
    BYTES: [PLACE, NAME, _rate_column(BYTES), SHARE, _PARTITIONS],
}


def sample_note(cells: Cells) -> str:
    return f"{counted(cells.sampled_records, 'record')} sampled in {duration(cells.window_seconds)}"


def nothing_seen(cells: Cells | None) -> str:
    return " ".join(cells.notes) if cells and cells.notes else "No traffic has been sampled here yet."


def heading(
    topic: str, cells: Cells | None, selected: TrafficRow | None, unit: Unit, width: int
) -> list[Line]:
    """Draw how the topic is keyed, which fields are read, and the details of the selected cell."""
    facts: list[Line] = [[Span(topic, "bold")]]
    if cells and cells.scheme:
        mix = ", ".join(f"{name} {percent(share)}" for name, share in (cells.partitioners or {}).items())
        grid = f"{cells.scheme} {'' if cells.resolution is None else f'res {cells.resolution}'}".strip()
        facts += [
            labelled(f"cells from {cells.source or 'key'}:", Span(grid)),
            labelled("partitioner", words(mix or None)),
        ]
    notes = wrap(" ".join(cells.notes), width, "warn", max_lines=2, lead="! ") if cells and selected else []
    fields = wrap(describe_fields(cells.fields if cells else None), width, "muted", max_lines=1)
    return [joined(facts, width), *fields, joined(_facts(selected, unit), width) if selected else [], *notes]


def earlier_days(usual: Usual | None, selected: TrafficRow | None, width: int) -> list[Line]:
    """Draw the selected cell's rate at this hour on earlier days. No line shows until a day is recorded."""
    if usual is None or not any(cell.yesterday or cell.last_week for cell in usual.cells):
        return []
    cell = next((cell for cell in usual.cells if selected and cell.cell == selected.name), None)
    if cell is None:
        return [[Span("Earlier days are compared only for the busiest cells.", "muted")]]

    def past(rate: PastRate | None) -> Span:
        return UNKNOWN if rate is None else Span("at most " * rate.at_most + per_second(rate.rate))

    days = [
        labelled("at this hour yesterday", past(cell.yesterday)),
        labelled("last week", past(cell.last_week)),
    ]
    return [joined(days, width)]


def _facts(row: TrafficRow, unit: Unit) -> list[Line]:
    place, fair = Span(row.place), _fair(row)
    margin = row.cell.margin if row.cell else None
    on = ", ".join(f"{on.partition} ({percent(on.share)})" for on in row.seen.partitions[:8])
    return [
        fit([place], min(place.width, 32)),
        [Span(row.name, "accent")],
        [figure(row.seen.rate), Span(unit.suffix if margin is None else f" ± {unit.per_second(margin)}")],
        []
        if fair is None
        else [Span(times(fair), "bad" if fair > 1 else ""), Span(" a fair share", "muted")],
        labelled("salted", figure(row.cell.salted_share, percent)) if row.salted and row.cell else [],
        labelled("on partition", Span(on + ", …" * (len(row.seen.partitions) > 8))),
    ]
