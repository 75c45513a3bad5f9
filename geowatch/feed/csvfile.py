"""Reads CSV with any usual separator, and skips the lines above its header."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING, NamedTuple

from geowatch.errors import BadInput
from geowatch.feed.columns import Columns, recognise
from geowatch.feed.events import DateOrder, Event, Hints, Problem
from geowatch.feed.lines import TextLines
from geowatch.feed.rows import IdWatch, RowConverter
from geowatch.feed.spellings import ambiguous_date, order_shown_by
from geowatch.text import printable

if TYPE_CHECKING:
    from _csv import Reader

HEADER_LINES = 100
"""The header must be within this many lines of the top."""

_SEPARATORS = ",;\t|"


class CsvHeader(NamedTuple):
    line: int
    separator: str
    names: list[str]
    columns: Columns


class CsvFile:
    def __init__(self, source: TextLines, lines: Iterator[str], hints: Hints) -> None:
        self._source = source
        self._hints = hints
        self._order = hints.date_order
        # This limit is global to the process. A geometry as text can be longer than the default.
        csv.field_size_limit(max(csv.field_size_limit(), source.limit))
        self._header, self._lines = self._find_header(lines)

    def events(self, id_prefix: str, ids: IdWatch) -> Iterator[Event | Problem]:
        rows = RowConverter(self._header.names, self._header.columns, self._date_order, ids)
        for number, row in enumerate(self._rows(self._lines), 1):
            yield row if isinstance(row, Problem) else rows.event(*row, f"{id_prefix}-{number}")

    def _find_header(self, lines: Iterator[str]) -> tuple[CsvHeader, Iterator[str]]:
        """Return the header, and the lines after it.

        Some tools write the header as a comment. A comment is the header only if a row of its width follows.
        """
        first = ""
        comment: CsvHeader | None = None
        comment_error: BadInput | None = None
        for number, line in enumerate(islice(lines, HEADER_LINES), 1):
            first = first or line.strip()
            if len(line) > self._source.limit:
                break
            if line.startswith("#") and " " in line[1:].strip():
                try:
                    comment = self._as_header(number, line) or comment
                except BadInput as error:
                    comment_error = error
            elif header := self._as_header(number, line):
                return header, lines
            elif comment and _is_row_of(comment, line):
                return comment._replace(line=number - 1), chain([line], lines)
        raise comment_error or BadInput(
            f"{self._source.name}: found no header with columns for longitude and latitude, or for a "
            f"geometry; it starts with {printable(first, 80)!r}. Add a header such as ts,lon,lat, or name "
            "the columns with --lon-column and --lat-column, or with --geometry-column."
        )

    def _as_header(self, number: int, line: str) -> CsvHeader | None:
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True):
            try:
                names = [name.strip() for name in next(_reader([line], separator), [])]
                columns = recognise(names, self._hints)
            except csv.Error:
                continue
            except BadInput as error:
                raise BadInput(f"{self._source.name}, line {number}: {error}") from None
            if columns is not None:
                return CsvHeader(number, separator, names, columns)
        return None

    def _rows(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str]] | Problem]:
        names = self._header.names
        too_long = False

        def within_limit(text: str) -> str:
            """Blank a line that was cut. Without its closing quote, it would join the next row."""
            nonlocal too_long
            too_long = too_long or len(text) > self._source.limit
            return "\n" if len(text) > self._source.limit else text

        reader = _reader(map(within_limit, lines), self._header.separator)
        while True:
            line, too_long = self._header.line + reader.line_num + 1, False
            try:
                cells = [cell.strip() for cell in next(reader)]
            except StopIteration:
                return
            except csv.Error:
                last = self._header.line + reader.line_num
                lost = "" if last == line else f", which hides the rows up to line {last}"
                yield Problem(line, f"a quote is not closed properly, or a field is too long{lost}")
                continue
            if too_long or sum(map(len, cells)) + len(cells) > self._source.limit:
                yield Problem(line, f"the row is past the limit of {self._source.limit:,} characters")
                continue
            if not any(cells) or (cells[0].lstrip("\ufeff") == names[0] and cells[1:] == names[1:]):
                continue
            if any(cells[len(names) :]):
                advice = f"put quotes around values that contain {self._header.separator!r}"
                yield Problem(line, f"the row has {len(cells)} fields and the header {len(names)}; {advice}")
                continue
            yield line, cells + [""] * (len(names) - len(cells))

    def _date_order(self, date: str) -> DateOrder:
        """Return the date order of the whole file: the first order that any of its dates shows."""
        self._order = self._order or order_shown_by(date) or self._order_from_later_rows()
        if self._order is None:
            raise ambiguous_date(self._source.name, date)
        return self._order

    def _order_from_later_rows(self) -> DateOrder | None:
        if self._source.size is None:
            return None
        column = self._header.columns.time[0]
        with TextLines(self._source.path, self._source.limit) as source:
            rows = self._rows(islice(source, self._header.line, None))
            orders = (order_shown_by(row[1][column]) for row in rows if not isinstance(row, Problem))
            return next(filter(None, orders), None)


def _is_row_of(header: CsvHeader, line: str) -> bool:
    try:
        cells = next(_reader([line], header.separator), [])
    except csv.Error:
        return False
    return len(cells) == len(header.names) and any(character.isdigit() for character in line)


def _reader(lines: Iterable[str], separator: str) -> "Reader":
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
