"""Draws one group's partitions, as a table with bars and as a chart of all partitions."""

from dataclasses import dataclass
from statistics import fmean

from geowatch.api.state import SKEWED_PEAK, PartitionLag, PartitionState
from geowatch.text import duration
from geowatch.tui.draw.charts import bar, highest, partition_chart
from geowatch.tui.draw.figures import UNKNOWN, figure, per_second, words
from geowatch.tui.draw.lines import Line, Span, fit
from geowatch.tui.draw.rows import Column
from geowatch.tui.draw.streams import StreamRow
from geowatch.tui.units import BYTES, RECORDS, Unit

_TRENDS = {"growing": ("↑", "bad"), "steady": ("→", "muted"), "shrinking": ("↓", "good")}
_IGNORED = {
    "not_assigned": "not one of the group's partitions",
    "no_commit": "no commit, and no new record",
    "handover": "held by the handover",
}
_BEHIND_SECONDS = 15
_FULL_BAR_SECONDS = 5


@dataclass(frozen=True)
class Scale:
    """The rate and the lag at which a bar is full."""

    unit: Unit
    rate: float
    lag: float
    limit: float | None
    """The rate above which a partition makes its topic skewed."""


@dataclass(frozen=True, slots=True)
class PartitionRow:
    state: PartitionState
    group: PartitionLag
    scale: Scale

    @property
    def number(self) -> int:
        return self.state.partition

    @property
    def rate(self) -> float | None:
        return _rate_in(self.scale.unit, self.state)

    @property
    def is_behind(self) -> bool:
        late = self.group.falling_behind or (self.group.lag_seconds or 0) >= _BEHIND_SECONDS
        return late and not self.group.ignored

    @property
    def rate_style(self) -> str:
        return "bad" if self.scale.limit and (self.rate or 0) > self.scale.limit else "calm"

    @property
    def lag_style(self) -> str:
        if self.group.ignored:
            return "muted"
        return "bad" if self.group.falling_behind else "warn" if self.is_behind else "calm"


def _rate_in(unit: Unit, partition: PartitionState) -> float | None:
    return partition.byte_rate if unit is BYTES else partition.rate


def skew_limit(rates: list[float | None]) -> float | None:
    known = [rate for rate in rates if rate is not None]
    return SKEWED_PEAK * fmean(known) or None if known and len(known) == len(rates) else None


def partitions_of(stream: StreamRow, unit: Unit) -> list[PartitionRow]:
    """List the partitions that are behind first, by lag, and then the others, by rate."""
    lags = {lag.partition: lag for lag in stream.group.partitions}
    rates = [_rate_in(unit, partition) for partition in stream.topic.partitions]
    limit = skew_limit(rates)
    # A few records in flight must not fill the bar.
    in_flight = highest(partition.rate for partition in stream.topic.partitions) * _FULL_BAR_SECONDS
    longest = max(highest(lag.lag for lag in lags.values()), round(in_flight))
    scale = Scale(unit, max(highest(rates), limit or 0), longest, limit)
    unread = PartitionLag(partition=0, committed=None, lag=None, lag_seconds=None)
    rows = [
        PartitionRow(state, lags.get(state.partition, unread), scale) for state in stream.topic.partitions
    ]
    return sorted(rows, key=lambda p: (-(p.group.lag or 0) * p.is_behind, -(p.rate or 0), p.number))


def _gauge(value: float | None, top: float, width: int, style: str, limit: float | None = None) -> Line:
    return [*fit([figure(value)], 5, right=True), Span(" "), *bar(value, top, width - 6, style, limit)]


def _rate(p: PartitionRow, width: int) -> Line:
    return _gauge(p.rate, p.scale.rate, width, p.rate_style, p.scale.limit)


def _lag(p: PartitionRow, width: int) -> Line:
    return _gauge(p.group.lag, p.scale.lag, width, p.lag_style)


def _behind(p: PartitionRow) -> Span:
    style = p.lag_style if p.is_behind else ""
    return figure(p.group.lag_seconds, lambda s: "≥" * p.group.lag_seconds_at_least + duration(s), style)


def _owner(p: PartitionRow) -> Span:
    return words(p.group.owner, "muted")


def _trend(p: PartitionRow) -> Span:
    if p.group.trend is None:
        return UNKNOWN
    sign, style = _TRENDS[p.group.trend]
    return Span(f"{sign} {p.group.trend}", style)


def _columns(unit: Unit, other: Unit) -> list[Column[PartitionRow]]:
    def other_rate(p: PartitionRow) -> float | None:
        return _rate_in(other, p.state)

    return [
        Column("#", 4, lambda p: p.number, lambda p: Span(str(p.number), "bold")),
        Column(unit.heading, 18, lambda p: p.rate, chart=_rate, grow=3),
        Column("  LAG", 14, lambda p: p.group.lag, chart=_lag, grow=2),
        Column("BEHIND", 7, lambda p: p.group.lag_seconds, _behind, right=True),
        Column("TREND", 11, lambda p: p.group.trend, _trend, optional=1),
        Column(
            other.heading,
            7,
            other_rate,
            lambda p: figure(other_rate(p)),
            right=True,
            optional=3,
            if_known=True,
        ),
        Column("OWNER", 14, lambda p: p.group.owner, _owner, grow=1, optional=2, if_known=True),
    ]


COLUMNS = {RECORDS: _columns(RECORDS, BYTES), BYTES: _columns(BYTES, RECORDS)}


def footnote(p: PartitionRow) -> str:
    """Return the details of a partition that have no column, the most serious first."""
    group = p.group
    facts = [
        p.state.label,
        group.ignored and _IGNORED.get(group.ignored, group.ignored),
        p.state.stable_offset is not None and f"open transaction from offset {p.state.stable_offset}",
        group.lost and f"{group.lost:,} lost to retention",
        group.retention_seconds is not None
        and f"records expire unread in {duration(group.retention_seconds)}",
        group.committed is None and group.lag is not None and not group.ignored and "never committed",
        group.consume_rate is not None and f"consumed at {per_second(group.consume_rate)}",
        group.catch_up_seconds and f"catches up in {duration(group.catch_up_seconds)}",
        group.rewinds and f"rewound {group.rewinds}×",
    ]
    return " · ".join(fact for fact in facts if isinstance(fact, str))


def legend(rows: list[PartitionRow]) -> str:
    limit = rows[0].scale.limit if rows else None
    return f" · ┊ skew threshold {rows[0].scale.unit.per_second(limit)}" if limit else ""


def overview(rows: list[PartitionRow], width: int, height: int) -> list[Line]:
    """Draw a chart of rates above a chart of lags, in partition order."""
    if not rows or height < 6:
        return []
    rows = sorted(rows, key=lambda p: p.number)
    scale, names, half = rows[0].scale, [p.number for p in rows], height // 2 - 1
    rates, lags = [p.rate for p in rows], [p.group.lag for p in rows]
    title = "Bytes per second" if scale.unit is BYTES else "Rate"
    return [
        [Span(title, "bold"), Span(f"  ┄ {SKEWED_PEAK:.0f}× the mean" if scale.limit else "", "warn")],
        *partition_chart(rates, scale.rate, width, half, lambda n: rows[n].rate_style, scale.limit, names),
        *[[] for _ in range(height % 2)],
        [Span("Lag", "bold")],
        *partition_chart(lags, scale.lag, width, half, lambda n: rows[n].lag_style, None, names),
    ]
