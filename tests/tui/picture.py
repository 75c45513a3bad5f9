"""A terminal's screen as a PNG. Blocks and borders are drawn as shapes, so that they join."""

import subprocess
from xml.sax.saxutils import escape

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

WIDE, HIGH, MARGIN = 9, 18, 10
GROUND, INK = "#11131c", "#d5daf0"

# Each as x, y, width and height, in pixels within its character.
_SHAPES = {
    **{sign: (0, HIGH - HIGH * n / 8, WIDE, HIGH * n / 8) for n, sign in enumerate("▁▂▃▄▅▆▇█", 1)},
    "▀": (0, 0, WIDE, HIGH / 2),
    "▌": (0, 0, WIDE / 2, HIGH),
    "─": (0, 9, WIDE, 1),
    "│": (4, 0, 1, HIGH),
    "┃": (3, 0, 3, HIGH),
}
_CORNERS = {
    "╭": "M9 9.5q-4.5 0-4.5 4.5V18",
    "╮": "M0 9.5q4.5 0 4.5 4.5V18",
    "╰": "M9 9.5q-4.5 0-4.5-4.5V0",
    "╯": "M0 9.5q4.5 0 4.5-4.5V0",
}


def _box(x, y, width, height, colour):
    return f'<path d="M{x} {y}h{width}v{height}h{-width}z" fill="{colour}" shape-rendering="crispEdges"/>'


def _character(sign, x, y, colour, style):
    if sign in _SHAPES:
        left, top, width, height = _SHAPES[sign]
        return _box(x + left, y + top, width, height, colour)
    if sign in _CORNERS:
        return f'<path transform="translate({x} {y})" d="{_CORNERS[sign]}" fill="none" stroke="{colour}"/>'
    looks = ' font-weight="bold"' * bool(style.bold) + ' opacity=".6"' * bool(style.dim)
    lines = [_box(x, y + at, WIDE, 1, colour) for at, on in ((9, style.strike), (16, style.underline)) if on]
    letter = f'<text x="{x}" y="{y + 14}" fill="{colour}"{looks}>{escape(sign)}</text>'
    return letter * (sign != " ") + "".join(lines)


def _colours(style):
    ink = style.color.get_truecolor().hex if style.color and not style.color.is_default else INK
    ground = style.bgcolor.get_truecolor().hex if style.bgcolor and not style.bgcolor.is_default else GROUND
    return (ground, ink) if style.reverse else (ink, ground)


def save_picture(screen, size, path):
    """`screen` is text with colour codes, as `tmux capture-pane -e` prints it."""
    console, grounds, signs = Console(), [], []
    for row, line in enumerate(Text.from_ansi(screen).split("\n")):
        x, y = MARGIN, MARGIN + row * HIGH
        for offset, sign in enumerate(line.plain):
            style, width = line.get_style_at_offset(console, offset), cell_len(sign) * WIDE
            ink, ground = _colours(style)
            grounds.append(_box(x, y, width, HIGH, ground))
            signs.append(_character(sign, x, y, ink, style))
            x += width
    width, height = size[0] * WIDE + 2 * MARGIN, size[1] * HIGH + 2 * MARGIN
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-size="15" '
        f'font-family="DejaVu Sans Mono"><rect width="{width}" height="{height}" rx="8" fill="{GROUND}"/>'
        f"{''.join(grounds + signs)}</svg>"
    )
    subprocess.run(["rsvg-convert", "--output", path], input=svg.encode(), check=True)
