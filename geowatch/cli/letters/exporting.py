"""`dlq export`: JSON Lines that keep every byte, or CSV that a spreadsheet will not run."""

import codecs
import contextlib
import csv
import io
import re
import sys
from base64 import b64decode
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from geowatch.api.client import Client
from geowatch.api.deadletters import ExportedLetter, Filter, Position, Source
from geowatch.api.export import dead_letter_lines, new_file
from geowatch.cli.letters.choosing import choose_topic
from geowatch.cli.output import print_json, say
from geowatch.text import counted, printable

COLUMNS = (
    *("partition", "offset", "time", "rule", "reason", "replayed", "retry_count"),
    *("source_topic", "source_partition", "source_offset", "size", "key", "value"),
)
_CELL_CHARS = 16_000
"""Well within the 32,767 that Excel holds, also after quoting."""
# Where the locale parts cells at semicolons, a new cell can begin inside a quoted one.
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[-=+@\uff1d\uff0b\uff0d\uff20])")


class Target(NamedTuple):
    path: Path | None
    as_csv: bool
    overwrite: bool


async def run(
    client: Client, topic: str | None, which: Filter | Sequence[Position], target: Target, as_json: bool
) -> None:
    topic, path, count = await choose_topic(client, topic), target.path, 0
    opened = new_file(path, private=True, overwrite=target.overwrite) if path else None
    with opened or contextlib.nullcontext(sys.stdout.buffer) as file:
        # Excel reads a file as UTF-8 only if it starts with the mark.
        head = (codecs.BOM_UTF8 if path else b"") + csv_line(COLUMNS) if target.as_csv else b""
        async for line in dead_letter_lines(client, topic, which):
            row = csv_line(_cells(ExportedLetter.model_validate_json(line))) if target.as_csv else line
            file.write(head + row)
            head, count = b"", count + 1
        file.write(head)
    if path and as_json:
        print_json({"path": str(path), "records": count})
    elif path:
        say(f"Wrote {counted(count, 'dead letter')} to {printable(str(path))}.")


def csv_line(cells: Iterable[object]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(map(_inert, cells))
    return line.getvalue().encode()


def _inert(cell: object) -> str:
    text = "" if cell is None else printable(cell if isinstance(cell, bytes) else str(cell), _CELL_CHARS)
    return _FORMULA.sub(r"\1'", text)


def _cells(letter: ExportedLetter) -> tuple[object, ...]:
    source = letter.source or Source(topic=None, partition=None, offset=None)
    key, value = (coded and b64decode(coded) for coded in (letter.key_base64, letter.value_base64))
    time = letter.time and letter.time.isoformat(timespec="milliseconds")
    return (
        *(
            letter.partition,
            letter.offset,
            time,
            letter.rule,
            letter.reason,
            letter.replayed,
            letter.retry_count,
        ),
        *(source.topic, source.partition, source.offset, letter.size, key, value),
    )
