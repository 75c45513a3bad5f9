"""The table widget. It draws only the visible rows, so its speed does not depend on the number of rows."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic

from geowatch.tui.commands import Pressed
from geowatch.tui.draw.figures import UNKNOWN
from geowatch.tui.draw.lines import (
    MAX_SPAN_CHARS,
    Line,
    Span,
    centred_text,
    elide_middle,
    fit,
    plain,
    styled,
    with_scrollbar,
)
from geowatch.tui.draw.rows import NO_MATCH, Column, Row, Rows, lay_out
from geowatch.tui.session import Session
from geowatch.tui.widgets.canvas import Scrolling

GUTTER = 2


def _cell(column: Column[Row], row: Row, width: int) -> Line:
    if column.chart:
        return column.chart(row, width)
    if column.draw:
        return [column.draw(row)]
    if (value := column.value(row)) is None:
        return [UNKNOWN]
    return [elide_middle(Span(str(value)), width) if column.names else Span(str(value))]


class Table(Scrolling, Generic[Row]):
    def __init__(
        self,
        session: Session,
        columns: Sequence[Column[Row]],
        key: Callable[[Row], Hashable],
        id: str,
        classes: str = "panel",
    ) -> None:
        super().__init__(session, self._window, id, classes)
        self.rows = Rows(columns, key)
        self.marked: set[Hashable] = set()
        self.empty = ""
        """Shown when there are no rows."""
        self.heading_from = 0
        """Below this height the heading is hidden, to show one more row."""
        self._top = 0
        self._gap = 1
        self._layout_inputs: tuple[int, list[Column[Row]]] | None = None
        self._drawn_rows: dict[int, tuple[Row, Line]] = {}
        """Caches the lines of the visible rows, by `id(row)`."""
        self._laid_out: list[tuple[Column[Row], int]] = []

    @property
    def count(self) -> str:
        total, shown = len(self.rows.all), len(self.rows.shown) - self.rows.gone
        return f"{shown:,} of {total:,} /{self.rows.filter}" if self.rows.filter else f"{total:,}"

    def as_text(self) -> str | None:
        """Return the selected row, with a tab between columns."""
        if (row := self.rows.selected) is None:
            return None
        return "\t".join(
            plain(_cell(column, row, MAX_SPAN_CHARS)) for column in self.rows.columns if not column.chart
        )

    def wanted_height(self, width: int, max_lines: int) -> int:
        return 1 + max(min(len(self.rows.shown), max_lines // 4 - 3), 1)

    def _window(self, width: int, height: int) -> list[Line]:
        rows, headed = self.rows, height >= self.heading_from
        room = height - headed
        if (wanted := (width, rows.visible_columns)) != self._layout_inputs:
            self._lay_out_columns(*wanted)
        if not rows.shown:
            return centred_text(NO_MATCH if rows.all else self.empty, width, height)
        self._top = max(min(self._top, rows.index, len(rows.shown) - room), rows.index - room + 1, 0)
        visible = range(self._top, min(self._top + room, len(rows.shown)))
        self._drawn_rows = {
            id(row): (row, self._cells(row)) for row in rows.shown[visible.start : visible.stop]
        }
        lines = [self._line(n, width - 1) for n in visible]
        return [self._heading()] * headed + with_scrollbar(lines, width, self._top, len(rows.shown))

    def _lay_out_columns(self, width: int, columns: list[Column[Row]]) -> None:
        """Choose the column widths. The gap is two spaces, or one if two would hide a column."""
        tight, loose = (lay_out(columns, width - GUTTER - 2, gap) for gap in (1, 2))
        fits = len(loose) == len(tight) and sum(size + 2 for _, size in loose) <= width - GUTTER
        self._gap, self._laid_out = (2, loose) if fits else (1, tight)
        self._layout_inputs, self._drawn_rows = (width, columns), {}

    def _cells(self, row: Row) -> Line:
        if id(row) in self._drawn_rows:
            return self._drawn_rows[id(row)][1]
        gap = Span(" " * self._gap)
        cells = (fit(_cell(column, row, size), size, right=column.right) for column, size in self._laid_out)
        return [span for cell in cells for span in (*cell, gap)][:-1]

    def _heading(self) -> Line:
        line = [Span(" " * GUTTER)]
        for column, width in self._laid_out:
            title = Span(column.title, "muted")
            if column is self.rows.sorted_by:
                title = Span(column.title[: width - 1] + "↑↓"[self.rows.descending], "accent bold")
            line += [*fit([title], width, right=column.right), Span(" " * self._gap)]
        return line[:-1]

    def _line(self, n: int, width: int) -> Line:
        row, selected = self.rows.shown[n], n == self.rows.index
        gone = selected and self.rows.gone
        mark = "✕" if gone else "✓" if self.rows.key(row) in self.marked else " "
        line = [Span("▌" if selected else " ", "accent"), Span(mark, "warn bold")]
        line = fit(line + self._cells(row), width)
        if gone:
            line = styled(line, "muted strike")
        return (
            styled(line, "cursor" if self.has_focus or not self.can_focus else "resting")
            if selected
            else line
        )

    def watch_has_focus(self, _has_focus: bool) -> None:
        super().watch_has_focus(_has_focus)
        self.session.requests.notify()

    def action_move(self, lines: int) -> None:
        self.rows.move(lines)
        self.session.requests.notify()

    def sort_by_next(self) -> None:
        """Sort by the next visible column. After the last column, restore the original order."""
        turns = [None, *(column for column, _ in self._laid_out if column.title)]
        now = turns.index(self.rows.sorted_by) if self.rows.sorted_by in turns else 0
        column = turns[(now + 1) % len(turns)]
        self.rows.sort(column, bool(column and (column.right or column.chart)))

    def reverse(self) -> None:
        self.rows.sort(self.rows.sorted_by, not self.rows.descending)

    def clicked(self, x: int, y: int, *, twice: bool) -> None:
        y -= self.size.height >= self.heading_from
        if y < 0:
            self._sort_at(x - GUTTER)
        elif (n := self._top + y) < len(self.rows.shown):
            self.action_move(n - self.rows.index)
            if twice:
                self.post_message(Pressed("enter"))

    def _sort_at(self, x: int) -> None:
        for column, width in self._laid_out:
            if (x := x - width - self._gap) < 0:
                again = column is self.rows.sorted_by
                self.rows.sort(
                    column, not self.rows.descending if again else bool(column.right or column.chart)
                )
                self.session.requests.notify()
                return
