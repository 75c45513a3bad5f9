"""Bars, columns and sparklines. A gap in the data is a dot, so that it cannot be taken for zero."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from geowatch.text import compact
from geowatch.tui.draw.lines import Line, Span, apart, fit
from geowatch.tui.theme import FADE_STEPS

Series = Sequence[float | None]
Dot = tuple[str, str]
"""A character and its ink."""

EIGHTHS = " ▁▂▃▄▅▆▇█"
AXIS = 6


def spans(dots: Iterable[Dot]) -> Line:
    return [Span("".join(char for char, _ in run), ink) for ink, run in groupby(dots, lambda dot: dot[1])]


def highest(values: Iterable[float | None]) -> float:
    return max((value for value in values if value is not None), default=0)


def bar(value: float | None, top: float, width: int, ink: str = "calm", limit: float | None = None) -> Line:
    """A bar out of `top`, crossed by a line at `limit`."""
    halves = math.ceil(min(value / top, 1) * width * 2) if value and top > 0 else 0
    dots = [(char, ink) for char in ("■" * (halves // 2) + "▪" * (halves % 2)).ljust(width)]
    if limit and top > 0 and width > 0:
        dots[min(int(limit / top * width), width - 1)] = ("┊", "warn")
    return spans(dots)


def resample(values: Series, width: int) -> list[float | None]:
    """`width` values. Where several share a column the highest stands for them, so no peak is lost."""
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
    inks: Sequence[str],
    limit: float | None = None,
    *,
    area: bool = False,
) -> list[Line]:
    """A column for each value. An empty ink leaves its column blank. An `area` fades toward its foot."""
    levels = [
        None if v is None else math.ceil(min(v / top, 1) * height * 8) if top > 0 else 0 for v in values
    ]
    limit_row = min(int(limit / top * height), height - 1) if limit and top > 0 and height > 1 else None

    def dot(level: int | None, ink: str, row: int) -> Dot:
        if ink and level and level > row * 8:
            eighths = min(level - row * 8, 8)
            shade = f"{ink}{(height - 1 - row) * FADE_STEPS // height}" if area else ink
            crossed = area and row == limit_row and eighths == 8
            return ("┄", f"text on_{shade}") if crossed else (EIGHTHS[eighths], shade)
        if ink and row == 0:
            return ("·", "muted") if level is None else ("_", "muted")
        return ("┄", "warn") if row == limit_row else (" ", "")

    return [
        spans(dot(level, ink, row) for level, ink in zip(levels, inks, strict=True))
        for row in reversed(range(height))
    ]


def sparkline(values: Series, width: int, ink: str = "calm") -> Line:
    """It leaves the top of its line free, so that two of them do not run together."""
    return columns(resample(values, width), highest(values) * 4 / 3, 1, [ink] * width)[0]


def with_axis(rows: list[Line], top: float, spell: Callable[[float], str] = compact) -> list[Line]:
    labels = {len(rows) - 1: "0", 0: spell(top)} if top else {}
    return [
        [*fit([Span(labels.get(n, ""), "muted")], AXIS - 1, right=True), Span(" "), *row]
        for n, row in enumerate(rows)
    ]


def time_chart(
    values: Series,
    width: int,
    height: int,
    ink: Callable[[float | None], str],
    spell: Callable[[float], str] = compact,
    limit: float | None = None,
) -> list[Line]:
    shown = resample(values, max(width - AXIS, 1))
    top = max(highest(shown), limit or 0)
    return with_axis(
        columns(shown, top, height, [ink(v) or "calm" for v in shown], limit, area=True), top, spell
    )


def ends(first: str, last: str, width: int) -> Line:
    """The labels under a chart."""
    return [Span(" " * AXIS), *apart([Span(first, "muted")], [Span(last, "muted")], width - AXIS)]


def partition_chart(
    values: Series,
    top: float,
    width: int,
    height: int,
    ink: Callable[[int], str],
    limit: float | None = None,
    names: Sequence[int] | None = None,
) -> list[Line]:
    """A column for each partition, above their numbers. Short of room, the highest stands for several."""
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
    rows = columns(shown, top, height - 1, ["" if n is None else ink(n) for n in slots], limit)
    starts = [(x, n) for x, n in enumerate(slots) if n is not None and x % (step or 1) == 0]
    tallest = sorted(starts, key=lambda start: -(values[start[1]] or 0))[:1]
    ticks = starts if step else [(x, x * count // room) for x in range(room)]
    numbers = _numbers([(x, str(names[n])) for x, n in tallest + ticks], room, gap=1 if step else 4)
    return [*with_axis(rows, top), [Span(" " * AXIS + numbers, "muted")]]


def _numbers(labels: list[tuple[int, str]], room: int, gap: int) -> str:
    """Each label at its column, unless an earlier one is in the way. The first always shows."""
    line = " " * room
    for rank, (x, label) in enumerate(labels):
        start = x if rank else max(min(x, room - len(label)), 0)
        end = start + len(label)
        if end <= room and line[max(start - gap, 0) : end + gap].isspace():
            line = line[:start] + label + line[end:]
    return line.rstrip()
