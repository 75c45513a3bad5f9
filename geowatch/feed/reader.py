"""Reads and validates files of events in constant memory. The content decides between CSV and JSON Lines."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, repeat
from pathlib import Path

from geowatch.errors import BadInput
from geowatch.feed.csvfile import CsvFile
from geowatch.feed.events import Event, Hints, Problem
from geowatch.feed.jsonlines import JsonEvents, json_lines
from geowatch.feed.lines import STANDARD_INPUT, TextLines
from geowatch.feed.rows import IdWatch
from geowatch.text import printable
from geowatch.validation.checker import Checker
from geowatch.validation.outcomes import Outcome

ID_CHECK_ROWS = 10_000

_JSON_SUFFIXES = {".jsonl", ".ndjson"}
_BATCH_EVENTS = 2000
_BATCH_BYTES = 4 << 20


def read_events(
    path: Path, hints: Hints | None = None, on_problem: Callable[[Problem], None] | None = None
) -> Iterator[Event]:
    """Yield the events that have a position, in file order.

    Any other row goes to `on_problem`, or raises `BadInput` if there is no callback. A file that cannot be
    read at all always raises `BadInput`.
    """
    hints = hints or Hints()
    with TextLines(path, hints.rules.max_bytes) as source:
        for row in read_rows(source, hints):
            if isinstance(row, Event):
                yield row
            elif on_problem is not None:
                on_problem(row)
            else:
                raise BadInput(f"{source.name}, line {row.line}: {row.reason}.")


def read_rows(source: TextLines, hints: Hints) -> Iterator[Event | Problem]:
    """Yield one item for every row that is not blank."""
    return _rows(source, hints, IdWatch(repeats=source.size is not None and _ids_repeat(source, hints)))


def _ids_repeat(source: TextLines, hints: Hints) -> bool:
    """Look ahead in a file, so that a column `id` that repeats is not used even for the first rows."""
    ids = IdWatch()
    # The real reading reports any error, after the rows that come before it.
    with contextlib.suppress(BadInput), TextLines(source.path, source.limit) as again:
        for row in islice(_rows(again, hints, ids), ID_CHECK_ROWS):
            if ids.repeats or (isinstance(row, Event) and not ids.in_use):
                break
    return ids.repeats


def _rows(source: TextLines, hints: Hints, ids: IdWatch) -> Iterator[Event | Problem]:
    lines = iter(source)
    for blank, first in enumerate(lines):  # noqa: B007
        if not first.isspace():
            break
    else:
        raise BadInput(f"{source.name} is empty.")
    lines = chain(repeat("\n", blank), [first], lines)
    id_prefix = "stdin" if source.path == STANDARD_INPUT else printable(source.path.name.split(".")[0], 40)
    if first.lstrip().startswith(("{", "[")) or _JSON_SUFFIXES & set(source.path.suffixes):
        return JsonEvents(source.name, hints, ids).events(lines, id_prefix)
    return CsvFile(source, lines, hints).events(id_prefix, ids)


def check_file(path: Path, checker: Checker) -> Iterator[tuple[int, Outcome]]:
    """Validate a file of JSON Lines, and yield each line's number and outcome. Blank lines are skipped."""
    with TextLines(path, checker.settings.max_bytes) as source:
        for count, batch in enumerate(_batches(json_lines(source.name, source))):
            if count == 0 and _is_table(path, batch):
                raise BadInput(
                    f"{source.name} is a table, not JSON Lines. To check the events that it would give: "
                    "geowatch feed FILE --dry-run | geowatch validate -"
                )
            yield from zip(batch, checker.check(list(batch.values())), strict=True)


def _is_table(path: Path, batch: dict[int, bytes]) -> bool:
    table_suffixes = {".csv", ".tsv"} & {suffix.lower() for suffix in path.suffixes}
    return bool(table_suffixes) and not any(value.startswith(b"{") for value in batch.values())


def _batches(lines: Iterable[tuple[int, bytes]]) -> Iterator[dict[int, bytes]]:
    batch: dict[int, bytes] = {}
    size = 0
    for number, value in lines:
        batch[number] = value
        size += len(value)
        if len(batch) == _BATCH_EVENTS or size >= _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch
