"""Draws the lag, rate and skew of a stream over the last hour."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from statistics import median

from geowatch.api.state import SKEWED_CV, History
from geowatch.text import compact, duration
from geowatch.tui.draw.charts import AXIS, Series, spans, sparkline, time_axis, time_chart
from geowatch.tui.draw.figures import figure, hundredths, skew_style
from geowatch.tui.draw.lines import Line, Span, fit, side_by_side

_STEPS = 720
_NAME_WIDTH = 5


@dataclass(frozen=True)
class _Track:
    name: str
    values: Series
    style: Callable[[float | None], str]
    formatter: Callable[[float], str] = compact
    limit: float | None = None

    @property
    def last(self) -> float | None:
        return self.values[-1] if self.values else None


def seconds_covered(history: History) -> float:
    return (history.times[-1] - history.times[0]).total_seconds() if history.times else 0


def index_by_time(times: Sequence[datetime]) -> list[int | None]:
    """Return the index of the latest reading at each of equal time steps, or None during an outage."""
    seconds = [(time - times[0]).total_seconds() for time in times]
    usual = median(later - earlier for earlier, later in pairwise(seconds))
    moments = [seconds[-1] * step / _STEPS for step in range(_STEPS)] + [seconds[-1]]
    readings = [bisect_right(seconds, moment) - 1 for moment in moments]
    return [
        n if moment - seconds[n] <= 3 * usual else None for n, moment in zip(readings, moments, strict=True)
    ]


def draw_history(history: History, group: str, width: int, height: int) -> list[Line]:
    readings = index_by_time(history.times)

    def timed(values: Series) -> Series:
        return [None if n is None or n >= len(values) else values[n] for n in readings]

    lag = next((series.lag for series in history.groups if series.group == group), [])
    tracks = [
        _Track("Lag", timed(lag), lambda _: "accent"),
        _Track("Rate", timed(history.rate), lambda _: "calm"),
        _Track("Skew", timed(history.skew_cv), skew_style, hundredths, SKEWED_CV),
    ]
    if height < 6:
        strips = [_strip(track, width) for track in tracks]
        # There is no line to spare, so the marks replace parts of the last strip.
        return [*strips[:-1], _marked(strips[-1], history, _NAME_WIDTH, max(width - 11, 1))]
    each, ago = (width - 6) // 3, f"−{duration(seconds_covered(history))}"
    marks = [_marked([Span(" " * each)], history, AXIS, each - AXIS)] if history.changes else []
    charts = [_chart(track, each, height - 1 - len(marks)) for track in tracks]
    return side_by_side([[*chart, *marks, time_axis(ago, "now", each)] for chart in charts], each)


def _marked(line: Line, history: History, start: int, width: int) -> Line:
    """Mark each change of the salted set on the line. The chart takes `width` columns from `start`."""
    covered = seconds_covered(history)
    parts = ((change.at - history.times[0]).total_seconds() / covered for change in history.changes)
    marked = {start + min(int(part * width), width - 1) for part in parts if part >= 0}
    dots = ((character, span.style) for span in line for character in span.text)
    return spans(("▴", "accent bold") if x in marked else dot for x, dot in enumerate(dots))


def _strip(track: _Track, width: int) -> Line:
    line = sparkline(track.values, max(width - 11, 1), track.style(track.last) or "calm")
    return [
        Span(f"{track.name:{_NAME_WIDTH}}", "muted"),
        *line,
        *fit([figure(track.last, track.formatter)], 6, right=True),
    ]


def _chart(track: _Track, width: int, height: int) -> list[Line]:
    title = [Span(f"{track.name} ", "bold"), figure(track.last, track.formatter, track.style(track.last))]
    if track.limit:
        title.append(Span(f"  ┄ {track.limit}", "warn"))
    return [title, *time_chart(track.values, width, height - 1, track.style, track.formatter, track.limit)]
