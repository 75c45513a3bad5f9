"""Printing for people and for scripts. Whatever passes through here is harmless to a terminal."""

import json
from collections.abc import Iterable, Sequence

from pydantic import BaseModel
from rich.cells import cell_len

from geowatch.text import printable

UNKNOWN = "-"


def say(text: str = "") -> None:
    print(printable(text, newlines=True))


def print_json(value: object) -> None:
    """One line, in ASCII."""
    print(json.dumps(value.model_dump(mode="json") if isinstance(value, BaseModel) else value))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column whose title starts with `>` is aligned right. Lines are never wrapped, so `grep` works."""
    lines = [[title.removeprefix(">") for title in columns]]
    lines += [[UNKNOWN if value is None else printable(str(value), 200) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = []
        for title, text, width in zip(columns, line, widths, strict=True):
            padding = " " * (width - cell_len(text))
            cells.append(padding + text if title.startswith(">") else text + padding)
        print("  ".join(cells).rstrip())
