"""Draws bars, column charts and sparklines. Missing data shows as a dot, so it cannot be read as zero."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from geowatch.text import compact
from geowatch.tui.draw.lines import Line, Span, fit, justify
from geowatch.tui.theme import FADE_STEPS

Series = Sequence[float | None]
Dot = tuple[str, str]
"""A character and its style."""

EIGHTHS = " ▁▂▃▄▅▆▇█"
AXIS = 6


def spans(dots: Iterable[Dot]) -> Line:
    return [Span("".join(char for char, _ in run), style) for style, run in groupby(dots, lambda dot: dot[1])]


def highest(values: Iterable[float | None]) -> float:
    return max((value for value in values if value is not None), default=0)


def bar(value: float | None, top: float, width: int, style: str = "calm", limit: float | None = None) -> Line:
    """Draw a horizontal bar that is full at `top`, with a marker at `limit`."""
    halves = math.ceil(min(value / top, 1) * width * 2) if value and top > 0 else 0
    dots = [(char, style) for char in ("■" * (halves // 2) + "▪" * (halves % 2)).ljust(width)]
    if limit and top > 0 and width > 0:
        dots[min(int(limit / top * width), width - 1)] = ("┊", "warn")
    return spans(dots)


def resample(values: Series, width: int) -> list[float | None]:
    """Resample to `width` values. Each is the maximum of its interval, so no peak is lost."""
    count = len(values)
    columns = (
        values[n * count // width : max((n + 1) * count // width, n * count // width + 1)]
        for n in range(width)
    )
    return [max((value for value in column if value is not None), default=None) for column in columns]


def columns(
    values: Series,
    top: float,
    height: int,
    styles: Sequence[str],
    limit: float | None = None,
    *,
    area: bool = False,
) -> list[Line]:
    """Draw a column for each value. An empty style leaves its column blank. An `area` fades downwards."""
    levels = [
        None if v is None else math.ceil(min(v / top, 1) * height * 8) if top > 0 else 0 for v in values
    ]
    limit_row = min(int(limit / top * height), height - 1) if limit and top > 0 and height > 1 else None

    def dot(level: int | None, style: str, row: int) -> Dot:
        if style and level and level > row * 8:
            eighths = min(level - row * 8, 8)
            shade = f"{style}{(height - 1 - row) * FADE_STEPS // height}" if area else style
            crossed = area and row == limit_row and eighths == 8
            return ("┄", f"text on_{shade}") if crossed else (EIGHTHS[eighths], shade)
        if style and row == 0:
            return ("·", "muted") if level is None else ("_", "muted")
        return ("┄", "warn") if row == limit_row else (" ", "")

    return [
        spans(dot(level, style, row) for level, style in zip(levels, styles, strict=True))
        for row in reversed(range(height))
    ]


def sparkline(values: Series, width: int, style: str = "calm") -> Line:
    """Draw a one-line chart. It leaves its top free, so that stacked sparklines do not touch."""
    return columns(resample(values, width), highest(values) * 4 / 3, 1, [style] * width)[0]


def with_axis(rows: list[Line], top: float, formatter: Callable[[float], str] = compact) -> list[Line]:
    labels = {len(rows) - 1: "0", 0: formatter(top)} if top else {}
    return [
        [*fit([Span(labels.get(n, ""), "muted")], AXIS - 1, right=True), Span(" "), *row]
        for n, row in enumerate(rows)
    ]


def time_chart(
    values: Series,
    width: int,
    height: int,
    style: Callable[[float | None], str],
    formatter: Callable[[float], str] = compact,
    limit: float | None = None,
) -> list[Line]:
    shown = resample(values, max(width - AXIS, 1))
    top = max(highest(shown), limit or 0)
    return with_axis(
        columns(shown, top, height, [style(v) or "calm" for v in shown], limit, area=True), top, formatter
    )


def time_axis(first: str, last: str, width: int) -> Line:
    """Draw the first and last labels of a chart's time axis."""
    return [Span(" " * AXIS), *justify([Span(first, "muted")], [Span(last, "muted")], width - AXIS)]


def partition_chart(
    values: Series,
    top: float,
    width: int,
    height: int,
    style: Callable[[int], str],
    limit: float | None = None,
    names: Sequence[int] | None = None,
) -> list[Line]:
    """Draw a numbered column for each partition. If space is short, a column shows the highest of several."""
    room, count = max(width - AXIS, 1), len(values)
    names = names or range(count)
    step = min(room // max(count, 1), 8)
    slots: list[int | None]
    if step:
        slots = [n if x < max(step - 1, 1) else None for n in range(count) for x in range(step)]
    else:
        groups = (range(x * count // room, (x + 1) * count // room) for x in range(room))
        slots = [max(group, key=lambda n: -1 if values[n] is None else values[n] or 0) for group in groups]
    shown = [None if n is None else values[n] for n in slots]
    rows = columns(shown, top, height - 1, ["" if n is None else style(n) for n in slots], limit)
    starts = [(x, n) for x, n in enumerate(slots) if n is not None and x % (step or 1) == 0]
    tallest = sorted(starts, key=lambda start: -(values[start[1]] or 0))[:1]
    ticks = starts if step else [(x, x * count // room) for x in range(room)]
    numbers = _numbers([(x, str(names[n])) for x, n in tallest + ticks], room, gap=1 if step else 4)
    return [*with_axis(rows, top), [Span(" " * AXIS + numbers, "muted")]]


def _numbers(labels: list[tuple[int, str]], room: int, gap: int) -> str:
    """Put each label at its column, unless it would overlap an earlier one. The first always shows."""
    line = " " * room
    for rank, (x, label) in enumerate(labels):
        start = x if rank else max(min(x, room - len(label)), 0)
        end = start + len(label)
        if end <= room and line[max(start - gap, 0) : end + gap].isspace():
            line = line[:start] + label + line[end:]
    return line.rstrip()
