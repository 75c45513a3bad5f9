"""Lines of styled text. Nothing here is read as markup, and no span can hold a control character."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

from rich.cells import cell_len, chop_cells, set_cell_size

from geowatch.text import printable

LONGEST = 4000
WIDEST = 1000
"""Characters in a span: more than any terminal is wide."""
_LETTERS_IN_A_COLUMN = 2
"""Room for combining marks. Measuring text is slow, so what cannot show is cut before it is measured."""


def _harmless(text: str, limit: int) -> str:
    return printable(text[: limit + 1], limit)


class Span:
    """`ink` names styles of the palette, such as `bad bold`. A click on the span presses `key`."""

    __slots__ = ("ink", "key", "text", "width")

    def __init__(self, text: str, ink: str = "", key: str | None = None) -> None:
        simple = text.isascii() and len(text) <= WIDEST and text.isprintable()
        self.text = text if simple else _harmless(text, WIDEST)
        self.width = len(text) if simple else cell_len(self.text)
        self.ink = ink
        self.key = key


Line = list[Span]


def width_of(line: Line) -> int:
    return sum([span.width for span in line])


def plain(line: Line) -> str:
    return "".join(span.text for span in line)


def same(one: Line, other: Line) -> bool:
    return one is other or [(s.text, s.ink) for s in one] == [(s.text, s.ink) for s in other]


def inked(line: Line, ink: str) -> Line:
    return [Span(span.text, f"{span.ink} {ink}", span.key) for span in line]


def fit(line: Line, width: int, *, right: bool = False) -> Line:
    """Exactly `width` columns: padded, or cut with an ellipsis."""
    spare = width - width_of(line)
    if spare == 0:
        return line
    if spare > 0:
        return [Span(" " * spare), *line] if right else [*line, Span(" " * spare)]
    kept: Line = []
    for span in line:
        if span.width >= width:
            start = span.text[: _LETTERS_IN_A_COLUMN * width]
            return [*kept, Span(set_cell_size(start, width - 1) + "…", span.ink)] if width > 0 else []
        kept.append(span)
        width -= span.width
    return kept


def abridged(span: Span, width: int) -> Span:
    """Cut in the middle: topics and groups often differ only at their ends."""
    if span.width <= width or width < 4:
        return span
    head = (width - 1) // 3
    tail = set_cell_size(span.text[::-1][: _LETTERS_IN_A_COLUMN * width], width - 1 - head)[::-1]
    return Span(f"{set_cell_size(span.text[:width], head)}…{tail}", span.ink)


def apart(left: Line, right: Line, width: int) -> Line:
    """One at each edge; the left gives way."""
    return fit([*fit(left, width - width_of(right) - 1), Span(" "), *right], width)


def joined(parts: Iterable[Line], width: int, gap: str = "  ") -> Line:
    """As many whole parts as fit."""
    line: Line = []
    for part in filter(None, parts):
        longer = [*line, Span(gap, "faint"), *part] if line else part
        if width_of(longer) > width:
            break
        line = longer
    return line


def wrap(text: str, width: int, ink: str = "", *, most: int | None = None, lead: str = "") -> list[Line]:
    """Broken between words where it can be, and hanging from `lead`."""
    room = max(width - len(lead), 2)
    rows = [""]
    for word in _harmless(text, _LETTERS_IN_A_COLUMN * room * most if most else LONGEST).split():
        if cell_len(rows[-1]) + 1 + cell_len(word) <= room and rows[-1]:
            rows[-1] += f" {word}"
        else:
            rows += chop_cells(word, room)
    rows = rows[1:]
    if most is not None and len(rows) > most:
        rows[most - 1 :] = [plain(fit([Span(" ".join(rows[most - 1 :]))], room))]
    return [[Span(" " * len(lead) if n else lead, "muted"), Span(row, ink)] for n, row in enumerate(rows)]


def chop(text: str, width: int, ink: str = "") -> list[Line]:
    """Broken at the edge, with every space kept."""
    return [[Span(row, ink)] for row in chop_cells(printable(text), max(width, 2)) or [""]]


def beside(blocks: Sequence[list[Line]], width: int, gap: int = 3) -> list[Line]:
    """Blocks side by side, each `width` wide."""
    rows: Iterable[tuple[Line | None, ...]] = zip_longest(*blocks)
    return [[s for line in row for s in (Span(" " * gap), *fit(line or [], width))][1:] for row in rows]


def notice(text: str, width: int, height: int, ink: str = "muted") -> list[Line]:
    """A sentence in the middle of an empty panel."""
    lines = wrap(text, min(width, 70), ink, most=max(height, 1))
    centred = [[Span(" " * ((width - width_of(line)) // 2)), *line] for line in lines]
    return [[] for _ in range((height - len(lines)) // 2)] + centred


def with_scrollbar(lines: list[Line], width: int, top: int, total: int) -> list[Line]:
    """The visible lines of `total`, with a thumb in their last column if there are more."""
    shown = len(lines)
    if total <= shown or not shown:
        return lines
    size = max(shown * shown // total, 1)
    start = round(top * (shown - size) / (total - shown))
    thumb, track = Span("┃", "muted"), Span("│", "faint")
    return [
        [*fit(line, width - 1), thumb if start <= n < start + size else track] for n, line in enumerate(lines)
    ]
