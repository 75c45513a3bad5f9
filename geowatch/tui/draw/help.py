"""The help page."""

from collections.abc import Sequence

from geowatch.tui.commands import Command
from geowatch.tui.draw.lines import Line, Span, wrap

_MOVING = [
    ("1 to 5", "Streams, Cells, Salted set, Dead letters, Validator"),
    ("j k ↓ ↑", "Move; g and G go to the ends, page keys a page"),
    ("tab", "The next panel or button"),
    ("mouse", "Click a tab, row, heading or key; shift+drag selects text"),
]
_SIGNS = [
    ("? ·", "Not known, in a table and in a chart; never the same as zero"),
    ("┊ ┄", "The skew threshold: twice the mean rate, or a skew of 0.5"),
    ("skew", "Deviation of the partitions' rates over their mean; under 0.3 is healthy"),
    ("peak fair", "The busiest partition's rate, and a cell's, over the mean partition's"),
    ("≥ ◇ ✕", "At least; in the salted set; gone since it was selected"),
    ("times", "All in UTC"),
]


def draw_help(title: str, own: Sequence[Command], general: Sequence[Command], width: int) -> list[Line]:
    sections = {
        title: [(command.cap, command.help) for command in own],
        "Everywhere": [*_MOVING, *((c.cap, c.help) for c in general if not c.key.isdigit())],
        "Reading the screens": _SIGNS,
    }
    lines: list[Line] = []
    for heading, rows in sections.items():
        lines += [[], [Span(heading, "bold")]]
        for keys, text in rows:
            for n, line in enumerate(wrap(text, width - 11)):
                lines.append([Span(f"{'' if n else keys:>9}  ", "accent bold"), *line])
    return lines[1:]
