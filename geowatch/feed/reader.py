"""The one way in for files of events: CSV or JSON Lines, gzipped or not, told apart by content."""

from collections.abc import Callable, Iterator
from itertools import chain, repeat
from pathlib import Path

from geowatch.errors import BadInput
from geowatch.feed.events import Event, Hints, Problem
from geowatch.feed.jsonlines import JsonEvents
from geowatch.feed.lines import STANDARD_INPUT, TextLines
from geowatch.feed.table import CsvFile
from geowatch.text import printable

_JSON_SUFFIXES = {".jsonl", ".ndjson"}


def read_events(
    path: Path, hints: Hints | None = None, on_problem: Callable[[Problem], None] | None = None
) -> Iterator[Event]:
    """The events that have a position, in the file's order and in constant memory.

    Any other row goes to `on_problem`; without one it raises `BadInput`, as a file that cannot be
    read at all always does.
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
    """One item for every row that is not blank."""
    lines = iter(source)
    for blank, first in enumerate(lines):  # noqa: B007
        if not first.isspace():
            break
    else:
        raise BadInput(f"{source.name} is empty.")
    lines = chain(repeat("\n", blank), [first], lines)
    id_prefix = "stdin" if source.path == STANDARD_INPUT else printable(source.path.name.split(".")[0], 40)
    if first.lstrip().startswith(("{", "[")) or _JSON_SUFFIXES & set(source.path.suffixes):
        return JsonEvents(source.name, hints).events(lines, id_prefix)
    return CsvFile(source, lines, hints).events(id_prefix)
