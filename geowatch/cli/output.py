"""Prints text, tables and JSON. Control characters are escaped, so that no output can harm a terminal."""

import json
from collections.abc import Iterable, Sequence

from pydantic import BaseModel
from rich.cells import cell_len

from geowatch.text import printable

UNKNOWN = "-"


def say(text: str = "") -> None:
    print(printable(text, newlines=True))


def figure(value: float | None, form: str = ".2f") -> str:
    return UNKNOWN if value is None else format(value, form)


def print_json(value: object) -> None:
    """Print the value as one line of ASCII JSON."""
    print(json.dumps(value.model_dump(mode="json") if isinstance(value, BaseModel) else value))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table without wrapping, so that `grep` works. A title that starts with `>` aligns right."""
    lines = [[title.removeprefix(">") for title in columns]]
    lines += [[UNKNOWN if value is None else printable(str(value), 200) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = []
        for title, text, width in zip(columns, line, widths, strict=True):
            padding = " " * (width - cell_len(text))
            cells.append(padding + text if title.startswith(">") else text + padding)
        print("  ".join(cells).rstrip())
