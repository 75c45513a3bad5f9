"""The columns, rows, sort order, filter and selection of a table, without any widget."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from geowatch.tui.draw.lines import Line, Span

Row = TypeVar("Row")
NO_MATCH = "Nothing matches the filter. Press esc to clear it."


@dataclass(frozen=True)
class Column(Generic[Row]):
    title: str
    width: int
    """The minimum width."""
    value: Callable[[Row], Any]
    """The sort key; None is unknown. The filter searches it, except in numeric and chart columns."""
    draw: Callable[[Row], Span] | None = None
    """Formats the cell. Without it, the cell shows the value."""
    chart: Callable[[Row, int], Line] | None = None
    """Replaces `draw` for content that needs the column's width."""
    right: bool = False
    """Whether it is numeric: aligned right, and sorted largest first."""
    names: bool = False
    """Whether a long value is shortened in the middle instead of at the end."""
    grow: int = 0
    """Its share of the spare width."""
    max_width: int = 1000
    optional: int = 0
    """If space is short, the column with the highest number is hidden first. 0 is never hidden."""
    if_known: bool = False
    """Whether to hide the column if no row has a value. Some brokers do not report owners, for example."""


def lay_out(columns: Sequence[Column[Row]], width: int, gap: int) -> list[tuple[Column[Row], int]]:
    """Return the columns that fit, each with its width."""
    kept = list(columns)
    while (spare := width - sum(c.width + gap for c in kept) + gap) < 0 and any(c.optional for c in kept):
        kept.remove(max(kept, key=lambda column: column.optional))
    widths = [column.width for column in kept]
    while spare > 0 and (growing := [n for n, c in enumerate(kept) if c.grow and widths[n] < c.max_width]):
        for n in growing:
            more = min(kept[n].grow, spare, kept[n].max_width - widths[n])
            widths[n] += more
            spare -= more
    return list(zip(kept, widths, strict=True))


def _mentions(values: list[object], words: list[str]) -> bool:
    text = " ".join([str(value) for value in values if value is not None]).casefold()
    return all(word in text for word in words)


class Rows(Generic[Row]):
    """Tracks the selection by key, not by position. A selected row that disappears stays, marked `gone`."""

    def __init__(self, columns: Sequence[Column[Row]], key: Callable[[Row], Hashable]) -> None:
        self.columns = columns
        self.key = key
        self.all: Sequence[Row] = ()
        self.shown: list[Row] = []
        self.index = 0
        self.gone = False
        self.user_moved = False
        """Whether the user has moved the selection."""
        self.filter = ""
        self.sorted_by: Column[Row] | None = None
        self.descending = False
        self._subject: object = None

    @property
    def selected(self) -> Row | None:
        return self.shown[self.index] if self.shown else None

    @property
    def current(self) -> Row | None:
        """The selected row, if it still exists."""
        return None if self.gone else self.selected

    @property
    def visible_columns(self) -> list[Column[Row]]:
        """The columns to show: all except `if_known` columns that have no value."""
        return [c for c in self.columns if not c.if_known or any(c.value(r) is not None for r in self.all)]

    def update(self, rows: Sequence[Row], subject: object = None) -> None:
        """Replace the rows. The same `subject` keeps the selection; a new one selects the first row."""
        if subject != self._subject:
            self._subject, self.shown, self.index, self.user_moved = subject, [], 0, False
        elif rows is self.all:
            return
        self.all = rows
        held, place = self.selected, self.index
        self._arrange()
        if held is not None and not self._find(self.key(held)):
            key = self.key(held)
            fresh = next((row for row in rows if self.key(row) == key), None)
            self.index, self.gone = min(place, len(self.shown)), fresh is None
            self.shown.insert(self.index, held if fresh is None else fresh)

    def set_columns(self, columns: Sequence[Column[Row]]) -> None:
        """Show other columns. If the sort column is not among them, the original order returns."""
        self.columns = columns
        if self.sorted_by is not None and self.sorted_by not in columns:
            self.sorted_by, self.descending = None, False
            self.set_filter(self.filter)

    def move(self, by: int) -> None:
        target = max(min(self.index + by, len(self.shown) - 1), 0)
        if self.gone and target != self.index:
            del self.shown[self.index]
            target, self.gone = target - (target > self.index), False
        self.index, self.user_moved = target, True

    def select_first(self) -> None:
        """Select the first row, and drop a row that is `gone`."""
        self._arrange()

    def select(self, wanted: Callable[[Row], bool]) -> bool:
        found = next((n for n, row in enumerate(self.shown) if wanted(row)), None)
        if found is not None:
            self.move(found - self.index)
        return found is not None

    def set_filter(self, text: str) -> None:
        held, self.filter = self.current, text
        self._arrange()
        if held is not None:
            self._find(self.key(held))

    def sort(self, column: Column[Row] | None, descending: bool) -> None:
        """Sort by a column. `None` restores the original order."""
        self.sorted_by, self.descending = column, descending
        self._arrange()

    def _find(self, key: Hashable) -> bool:
        found = next((n for n, row in enumerate(self.shown) if self.key(row) == key), None)
        self.index = found or 0
        return found is not None

    def _arrange(self) -> None:
        rows = list(self.all)
        if wanted := self.filter.casefold().split():
            searched = [column.value for column in self.columns if not (column.right or column.chart)]
            rows = [row for row in rows if _mentions([value(row) for value in searched], wanted)]
        if self.sorted_by is not None:
            value = self.sorted_by.value
            known = sorted(
                (row for row in rows if value(row) is not None), key=value, reverse=self.descending
            )
            rows = known + [row for row in rows if value(row) is None]
        elif self.descending:
            rows.reverse()
        self.shown, self.index, self.gone = rows, 0, False
