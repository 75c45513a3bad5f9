"""Take the manual's pictures from the running demo: `python -m tests.tui.screenshots`.

It needs tmux, rsvg-convert and pngquant, and takes two minutes, most of them for the lag to build up.
"""

import contextlib
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.sax.saxutils import escape

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

CHAR_WIDTH, CHAR_HEIGHT, MARGIN = 9, 18, 10
BACKGROUND, FOREGROUND = "#11131c", "#d5daf0"

# Each as x, y, width and height, in pixels within its character.
_SHAPES = {
    **{
        glyph: (0, CHAR_HEIGHT - CHAR_HEIGHT * n / 8, CHAR_WIDTH, CHAR_HEIGHT * n / 8)
        for n, glyph in enumerate("▁▂▃▄▅▆▇█", 1)
    },
    "▀": (0, 0, CHAR_WIDTH, CHAR_HEIGHT / 2),
    "▌": (0, 0, CHAR_WIDTH / 2, CHAR_HEIGHT),
    "─": (0, 9, CHAR_WIDTH, 1),
    "│": (4, 0, 1, CHAR_HEIGHT),
    "┃": (3, 0, 3, CHAR_HEIGHT),
}
_CORNERS = {
    "╭": "M9 9.5q-4.5 0-4.5 4.5V18",
    "╮": "M0 9.5q4.5 0 4.5 4.5V18",
    "╰": "M9 9.5q-4.5 0-4.5-4.5V0",
    "╯": "M0 9.5q4.5 0 4.5-4.5V0",
}
PICTURES = Path(__file__).parents[2] / "assets" / "screenshots"
SIZE = (130, 38)
HISTORY_SECONDS = 40
HOLD_SECONDS = 15


def _box(x, y, width, height, colour):
    return f'<path d="M{x} {y}h{width}v{height}h{-width}z" fill="{colour}" shape-rendering="crispEdges"/>'


def _character(glyph, x, y, colour, style):
    if glyph in _SHAPES:
        left, top, width, height = _SHAPES[glyph]
        return _box(x + left, y + top, width, height, colour)
    if glyph in _CORNERS:
        return f'<path transform="translate({x} {y})" d="{_CORNERS[glyph]}" fill="none" stroke="{colour}"/>'
    looks = ' font-weight="bold"' * bool(style.bold) + ' opacity=".6"' * bool(style.dim)
    lines = [
        _box(x, y + at, CHAR_WIDTH, 1, colour) for at, on in ((9, style.strike), (16, style.underline)) if on
    ]
    letter = f'<text x="{x}" y="{y + 14}" fill="{colour}"{looks}>{escape(glyph)}</text>'
    return letter * (glyph != " ") + "".join(lines)


def _colours(style):
    foreground = style.color.get_truecolor().hex if style.color and not style.color.is_default else FOREGROUND
    background = (
        style.bgcolor.get_truecolor().hex if style.bgcolor and not style.bgcolor.is_default else BACKGROUND
    )
    return (background, foreground) if style.reverse else (foreground, background)


def save_picture(screen, size, path):
    """Save the output of `tmux capture-pane -e` as a PNG.

    Blocks and borders are drawn as shapes, so that they join without gaps.
    """
    console, backgrounds, glyphs = Console(), [], []
    for row, line in enumerate(Text.from_ansi(screen).split("\n")):
        x, y = MARGIN, MARGIN + row * CHAR_HEIGHT
        for offset, glyph in enumerate(line.plain):
            style, width = line.get_style_at_offset(console, offset), cell_len(glyph) * CHAR_WIDTH
            foreground, background = _colours(style)
            backgrounds.append(_box(x, y, width, CHAR_HEIGHT, background))
            glyphs.append(_character(glyph, x, y, foreground, style))
            x += width
    width, height = size[0] * CHAR_WIDTH + 2 * MARGIN, size[1] * CHAR_HEIGHT + 2 * MARGIN
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-size="15" '
        f'font-family="DejaVu Sans Mono"><rect width="{width}" height="{height}" rx="8" fill="{BACKGROUND}"/>'
        f"{''.join(backgrounds + glyphs)}</svg>"
    )
    subprocess.run(["rsvg-convert", "--output", path], input=svg.encode(), check=True)


class Window:
    """A terminal in a tmux server of its own."""

    def __init__(self, socket):
        self._socket = socket

    def tmux(self, *arguments):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", self._socket, *map(str, arguments)]
        return subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout

    def wait_for(self, text):
        deadline = time.monotonic() + 120
        while text not in (screen := self.tmux("capture-pane", "-p")):
            assert time.monotonic() < deadline, f"{text!r} never showed:\n{screen}"
            time.sleep(0.2)

    def take(self, name, keys, ready):
        self.tmux("send-keys", *keys)
        self.wait_for(ready)
        time.sleep(1)  # the other panels' answers
        path = PICTURES / f"{name}.png"
        save_picture(self.tmux("capture-pane", "-p", "-e", "-N"), SIZE, path)
        subprocess.run(["pngquant", "--nofs", "--speed", "1", "--force", "--output", path, path], check=True)


@contextlib.contextmanager
def demo():
    settings = ["env", "-u", "NO_COLOR", "COLORTERM=truecolor", "GEOWATCH_THEME=dark"]
    command = shlex.join([*settings, sys.executable, "-m", "geowatch", "demo"])
    with tempfile.TemporaryDirectory() as directory:
        window = Window(f"{directory}/tmux")
        window.tmux("new-session", "-d", "-x", SIZE[0], "-y", SIZE[1], command)
        try:
            yield window
        finally:
            window.tmux("kill-server")


def main():
    PICTURES.mkdir(exist_ok=True)
    with demo() as window:
        window.wait_for("SKEWED")
        time.sleep(HISTORY_SECONDS)
        window.take("streams", "w", "Top cells on partition")
        window.take("cells", "2", "records sampled")
        window.take("plan", "a", "Predicted")
        window.tmux("send-keys", "Tab", "Enter")
        window.wait_for("Cells · ")
        time.sleep(HOLD_SECONDS)
        window.take("handover", "3", "HANDING OVER")
        window.take("dead-letters", "4", "Payload")


if __name__ == "__main__":
    main()
