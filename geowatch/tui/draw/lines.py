"""Builds lines of styled text. Nothing is read as markup, and no span can hold a control character."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

from rich.cells import cell_len, chop_cells, set_cell_size

from geowatch.text import printable

_MAX_WRAPPED_CHARS = 4000
MAX_SPAN_CHARS = 1000
"""The most characters in a span. No terminal is wider."""
_CHARS_PER_COLUMN = 2
"""Leaves room for combining marks. Measuring is slow, so text is first cut to this many per column."""


def _printable(text: str, limit: int) -> str:
    return printable(text[: limit + 1], limit)


class Span:
    """A piece of text. `style` names palette styles, such as `bad bold`. A click on it presses `key`."""

    __slots__ = ("key", "style", "text", "width")

    def __init__(self, text: str, style: str = "", key: str | None = None) -> None:
        simple = text.isascii() and len(text) <= MAX_SPAN_CHARS and text.isprintable()
        self.text = text if simple else _printable(text, MAX_SPAN_CHARS)
        self.width = len(text) if simple else cell_len(self.text)
        self.style = style
        self.key = key


Line = list[Span]


def width_of(line: Line) -> int:
    return sum([span.width for span in line])


def plain(line: Line) -> str:
    return "".join(span.text for span in line)


def same(line: Line, other: Line) -> bool:
    return line is other or [(s.text, s.style) for s in line] == [(s.text, s.style) for s in other]


def styled(line: Line, style: str) -> Line:
    return [Span(span.text, f"{span.style} {style}", span.key) for span in line]


def fit(line: Line, width: int, *, right: bool = False) -> Line:
    """Pad the line, or cut it with an ellipsis, to exactly `width` columns."""
    spare = width - width_of(line)
    if spare == 0:
        return line
    if spare > 0:
        return [Span(" " * spare), *line] if right else [*line, Span(" " * spare)]
    kept: Line = []
    for span in line:
        if span.width >= width:
            start = span.text[: _CHARS_PER_COLUMN * width]
            return [*kept, Span(set_cell_size(start, width - 1) + "…", span.style)] if width > 0 else []
        kept.append(span)
        width -= span.width
    return kept


def elide_middle(span: Span, width: int) -> Span:
    """Shorten a name in the middle. Topics and groups often differ only at their ends."""
    if span.width <= width or width < 4:
        return span
    head = (width - 1) // 3
    tail = set_cell_size(span.text[::-1][: _CHARS_PER_COLUMN * width], width - 1 - head)[::-1]
    return Span(f"{set_cell_size(span.text[:width], head)}…{tail}", span.style)


def justify(left: Line, right: Line, width: int) -> Line:
    """Put one line at each edge. If space is short, the left one is cut."""
    return fit([*fit(left, width - width_of(right) - 1), Span(" "), *right], width)


def joined(parts: Iterable[Line], width: int, gap: str = "  ") -> Line:
    """Join as many whole parts as fit in `width`."""
    line: Line = []
    for part in filter(None, parts):
        longer = [*line, Span(gap, "faint"), *part] if line else part
        if width_of(longer) > width:
            break
        line = longer
    return line


def wrap(
    text: str, width: int, style: str = "", *, max_lines: int | None = None, lead: str = ""
) -> list[Line]:
    """Wrap text between words where possible. `lead` starts the first line, and indents the others."""
    room = max(width - len(lead), 2)
    rows = [""]
    limit = _CHARS_PER_COLUMN * room * max_lines if max_lines else _MAX_WRAPPED_CHARS
    for word in _printable(text, limit).split():
        if cell_len(rows[-1]) + 1 + cell_len(word) <= room and rows[-1]:
            rows[-1] += f" {word}"
        else:
            rows += chop_cells(word, room)
    rows = rows[1:]
    if max_lines is not None and len(rows) > max_lines:
        rows[max_lines - 1 :] = [plain(fit([Span(" ".join(rows[max_lines - 1 :]))], room))]
    return [[Span(" " * len(lead) if n else lead, "muted"), Span(row, style)] for n, row in enumerate(rows)]


def chop(text: str, width: int, style: str = "") -> list[Line]:
    """Wrap text at exactly `width`, and keep every space."""
    return [[Span(row, style)] for row in chop_cells(printable(text), max(width, 2)) or [""]]


def side_by_side(blocks: Sequence[list[Line]], width: int, gap: int = 3) -> list[Line]:
    """Put blocks side by side, each `width` wide."""
    rows: Iterable[tuple[Line | None, ...]] = zip_longest(*blocks)
    return [[s for line in row for s in (Span(" " * gap), *fit(line or [], width))][1:] for row in rows]


def centred_text(text: str, width: int, height: int, style: str = "muted") -> list[Line]:
    """Centre a sentence in an empty panel."""
    lines = wrap(text, min(width, 70), style, max_lines=max(height, 1))
    centred = [[Span(" " * ((width - width_of(line)) // 2)), *line] for line in lines]
    return [[] for _ in range((height - len(lines)) // 2)] + centred


def with_scrollbar(lines: list[Line], width: int, top: int, total: int) -> list[Line]:
    """Add a scrollbar in the last column, if `lines` are only a part of `total`."""
    shown = len(lines)
    if total <= shown or not shown:
        return lines
    size = max(shown * shown // total, 1)
    start = round(top * (shown - size) / (total - shown))
    thumb, track = Span("┃", "muted"), Span("│", "faint")
    return [
        [*fit(line, width - 1), thumb if start <= n < start + size else track] for n, line in enumerate(lines)
    ]
