"""Renders an incident's report. The HTML file has no script and loads nothing."""

import math
import re
import statistics
from collections.abc import Sequence
from datetime import datetime
from importlib.resources import files
from itertools import pairwise
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from geowatch.maps.features import area_features, cell_collection
from geowatch.maps.layout import lay_out
from geowatch.maps.svg import map_svg
from geowatch.reports.model import IncidentReport, ReportPoint
from geowatch.text import compact, duration, printable
from geowatch.validation.areas import Areas

CHART_WIDTH, CHART_HEIGHT = 820, 130
_GAP_FACTOR = 5
"""A line breaks where two points are this many times further apart than usual, as after a restart."""
_TABLE_ROWS = 20
_MARKDOWN_SIGNS = re.compile(r"([\\`*\[\]<>|&~$#@]|:(?=//)|(?<![^\W_])_|_(?![^\W_]))")


class Chart(NamedTuple):
    title: str
    top: str
    """The value at the top of the axis."""
    lines: list[str]
    """The points of each unbroken part."""


def render_html(report: IncidentReport, areas: Areas | None) -> str:
    outlines = area_features(areas.names, areas.geometries) if areas is not None else []
    maps = [
        (
            title,
            Markup(
                map_svg(
                    lay_out(
                        stored.cells,
                        cell_collection(stored.cells, stored.salted)["features"],
                        outlines,
                        stored.at,
                    )
                )
            ),
        )
        for title, stored in _maps(report)
    ]
    charts = [
        _chart("Lag, in records", report.points, [point.lag for point in report.points]),
        _chart("Lag, in seconds", report.points, [point.lag_seconds for point in report.points]),
        _chart("Skew of the topic (CV)", report.points, [point.skew_cv for point in report.points]),
    ]
    marks = [
        (_x(report.points, event.at), event) for event in report.incident.events if event.kind == "change"
    ]
    return _render(
        "report.html",
        report,
        maps=maps,
        charts=[chart for chart in charts if chart.lines],
        marks=[(x, event) for x, event in marks if 0 <= x <= CHART_WIDTH],
        bars=_partition_bars(report),
        size=(CHART_WIDTH, CHART_HEIGHT),
    )


def render_markdown(report: IncidentReport) -> str:
    """Tables take the place of charts and maps, since most viewers of Markdown show no inline picture."""
    rows = report.points[:: math.ceil(len(report.points) / _TABLE_ROWS) or 1]
    return _render("report.md", report, rows=rows, maps=_maps(report))


def _render(name: str, report: IncidentReport, **values: Any) -> str:
    def text(value: object) -> object:
        if not isinstance(value, str) or isinstance(value, Markup):
            return value
        return printable(value) if name.endswith(".html") else _MARKDOWN_SIGNS.sub(r"\\\1", printable(value))

    environment = jinja2.Environment(
        autoescape=name.endswith(".html"),
        finalize=text,
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(
        time=lambda at: Markup(f"{at:%Y-%m-%d %H:%M:%S}"),
        duration=lambda seconds: "unknown" if seconds is None else duration(seconds),
        number=_number,
    )
    incident = report.incident
    seconds = ((incident.ended_at or report.written_at) - incident.started_at).total_seconds()
    changes = [event for event in incident.events if event.kind == "change"]
    template = environment.from_string((files("geowatch.reports") / name).read_text(encoding="utf-8"))
    return template.render(**report._asdict(), seconds=seconds, changes=changes, **values)


def _number(value: float | None, form: str = ",") -> str:
    return "unknown" if value is None else format(value, form)


def _maps(report: IncidentReport) -> list[tuple[str, Any]]:
    titled = {
        "At its worst, before any change": report.before,
        "After the end" if report.incident.ended_at else "Now": report.after,
    }
    return [(title, stored) for title, stored in titled.items() if stored is not None]


def _x(points: Sequence[ReportPoint], at: datetime) -> float:
    if len(points) < 2:
        return -1
    return round(CHART_WIDTH * (at - points[0].at) / (points[-1].at - points[0].at), 1)


def _chart(title: str, points: Sequence[ReportPoint], values: Sequence[float | None]) -> Chart:
    top = max(filter(None, values), default=1)
    steps = [(later.at - earlier.at).total_seconds() for earlier, later in pairwise(points)]
    lines: list[list[str]] = [[]]
    for index, (point, value) in enumerate(zip(points, values, strict=True) if steps else ()):
        usual = statistics.median(steps[max(index - 4, 0) : index + 3])
        if value is None or (index and steps[index - 1] > _GAP_FACTOR * usual):
            lines.append([])
        if value is not None:
            lines[-1].append(f"{_x(points, point.at)},{CHART_HEIGHT * (1 - value / top):.1f}")
    return Chart(
        title, f"{top:.2f}" if top < 10 else compact(top), [" ".join(line) for line in lines if line]
    )


def _partition_bars(report: IncidentReport) -> list[tuple[str, str, list[float]]]:
    """Return a title, the scale and each partition's share of it, at the start and at the end."""
    known = [point for point in report.points if any(rate > 0 for rate in point.rates)]
    first = next((point for point in known if point.at >= report.incident.started_at), None)
    if first is None or first is known[-1]:
        return []
    rates = [[0 if math.isnan(rate) else rate for rate in point.rates] for point in (first, known[-1])]
    top = max(*rates[0], *rates[1]) or 1
    return [
        (f"{point.at:%H:%M:%S}", compact(top), [rate / top for rate in row])
        for point, row in zip((first, known[-1]), rates, strict=True)
    ]
