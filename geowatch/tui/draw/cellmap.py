"""Draws the map: cells in their true shapes, shaded by rate, with the names of the busiest places."""

import math
from collections import Counter
from collections.abc import Sequence

from rich.cells import cell_len

from geowatch.api.cells import Cell
from geowatch.text import printable
from geowatch.tui.draw.charts import Dot, spans
from geowatch.tui.draw.lines import Line, Span, justify, width_of
from geowatch.tui.draw.viewport import KM_PER_DEGREE, Viewport, cells_under
from geowatch.tui.theme import HEAT_STEPS
from geowatch.tui.units import RECORDS, Unit

Shade = tuple[int, str]
"""A pixel's level on the colour scale, and its colour."""

_SHADES = "·░░▒▒▓▓█"
_MIN_PIXELS_FOR_BORDERS = 60
"""Cell borders are drawn only if some cell covers this many pixels."""


class CellMap:
    """The shaded map for one set of cells and one viewport. A new selection redraws only the labels."""

    def __init__(
        self,
        cells: Sequence[Cell],
        scheme: str | None,
        view: Viewport,
        *,
        coloured: bool,
        unit: Unit = RECORDS,
    ) -> None:
        self.cells = cells
        self.unit = unit
        self.view = view
        self.coloured = coloured
        self._top = max(cell.rate for cell in cells) or 1
        self._by_name = {cell.cell: cell for cell in cells}
        self._names = [list(row) for row in cells_under(view, scheme, cells[0].cell)]
        areas = Counter(name for row in self._names for name in row if name)
        self._edged = max(areas.values(), default=0) >= _MIN_PIXELS_FOR_BORDERS
        for cell in sorted(cells, key=lambda cell: cell.rate):  # a cell smaller than a pixel still gets one
            if at := view.pixel(cell.lat, cell.lon):
                self._names[at[1]][at[0]] = cell.cell
        self._dots = [
            [self._dot(self._heat(x, y), self._heat(x, y + 1)) for x in range(view.width)]
            for y in range(0, view.height, 2)
        ]
        self._lines = [spans(row) for row in self._dots]

    def cell_at(self, x: int, row: int) -> str | None:
        names = (line[x] for line in self._names[2 * row : 2 * row + 2] if x < len(line))
        return next((name for name in names if name in self._by_name), None)

    def _heat(self, x: int, y: int) -> Shade | None:
        name = self._names[y][x]
        if name not in self._by_name:
            return None
        right, below = min(x + 1, self.view.width - 1), min(y + 1, self.view.height - 1)
        edge = self._edged and (name != self._names[y][right] or name != self._names[below][x])
        step = round(math.sqrt(self._by_name[name].rate / self._top) * (HEAT_STEPS - 1))
        return step, f"edge{step}" if edge else f"heat{step}"

    def _dot(self, upper: Shade | None, lower: Shade | None) -> Dot:
        if not self.coloured:
            steps = [shade[0] for shade in (upper, lower) if shade]
            return _SHADES[max(steps)] if steps else " ", ""
        if upper is None:
            return ("▄", lower[1]) if lower else (" ", "")
        if upper == lower:
            return " ", f"on_{upper[1]}"
        return "▀", f"{upper[1]} on_{lower[1]}" if lower else upper[1]

    def draw(self, selected: Cell | None, salted: frozenset[str]) -> list[Line]:
        dots = [list(row) for row in self._dots]
        taken: set[tuple[int, int]] = set()
        named = {selected.place} if selected else set()
        if selected:
            self._label(dots, taken, selected, "◆", selected.place, "accent bold reverse")
        for cell in self.cells[:40]:
            wanted = cell.place not in named and len(named) < self.view.width * self.view.height // 350
            sign = "◇" if cell.cell in salted else "•"
            if wanted and self._label(dots, taken, cell, sign, cell.place, "text on_ground"):
                named.add(cell.place)
        for name in sorted(salted & self._by_name.keys()):
            self._label(dots, taken, self._by_name[name], "◇", "", "good on_ground")
        labelled = {row for row, _ in taken}
        lines = [spans(dots[row]) if row in labelled else line for row, line in enumerate(self._lines)]
        return [*lines, self._legend()]

    def _label(
        self, dots: list[list[Dot]], taken: set[tuple[int, int]], cell: Cell, sign: str, text: str, style: str
    ) -> bool:
        """Put the symbol on the cell's centre and the text beside it. Return False if there is no room."""
        if (at := self.view.pixel(cell.lat, cell.lon)) is None:
            return False
        x, row, width = at[0], at[1] // 2, self.view.width
        letters = _columns(printable(text, 24), max(x, width - x - 1))
        if x + len(letters) < width:
            start, letters = x, [*sign, *letters]
        else:
            start, letters = x - len(letters), [*letters, *sign]
        spots = {(row, start + n) for n in range(len(letters))}
        if spots & taken:
            return False
        taken |= spots | ({(row, start - 1), (row, start + len(letters))} if text else set())
        dots[row][start : start + len(letters)] = [(letter, style) for letter in letters]
        return True

    def _legend(self) -> Line:
        ramp = spans(self._dot((step, f"heat{step}"), (step, f"heat{step}")) for step in range(HEAT_STEPS))
        key = [Span("0 ", "muted"), *ramp, Span(f" {self.unit.per_second(self._top)}", "muted")]
        km = self.view.step * KM_PER_DEGREE
        most = km * max(min(self.view.width - width_of(key) - 9, 14), 3)
        decade = 10 ** math.floor(math.log10(most))
        length = max(n * decade for n in (1, 2, 5) if n == 1 or n * decade <= most)
        label = f"{length:g} km" if length >= 1 else f"{length * 1000:g} m"
        ruler = Span(f"├{'─' * max(round(length / km) - 2, 0)}┤ {label}", "muted")
        return justify(key, [ruler], self.view.width)


def _columns(text: str, room: int) -> list[str]:
    """Split text into terminal columns, so that wide and combining characters do not shift the map."""
    columns: list[str] = []
    for letter in text:
        size = cell_len(letter)
        if len(columns) + size > room:
            break
        if size:
            columns += [letter, ""][:size]
        elif columns:
            columns[-1] += letter
    return columns
