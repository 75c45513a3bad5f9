"""Options and helpers for the commands that read a file of events."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from geowatch.commandline import CANNOT_RUN, complain
from geowatch.errors import BadInput
from geowatch.feed.lines import name_of
from geowatch.text import printable

if TYPE_CHECKING:
    from geowatch.feed.events import Problem
    from geowatch.validation.areas.index import Areas

LonColumn = Annotated[str | None, typer.Option(metavar="NAME", help="Default: lon, lng, longitude, x.")]
LatColumn = Annotated[str | None, typer.Option(metavar="NAME", help="Default: lat, latitude, y.")]
TimeColumn = Annotated[str | None, typer.Option(metavar="NAME", help="Default: ts, timestamp, time, date.")]
GeometryColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="WKT, WKB or GeoJSON. Default: geometry, geom, wkt, wkb.")
]
IdColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="The event's id. Default: event_id, id, uuid.")
]
NoTime = Annotated[bool, typer.Option("--no-time", help="No column is the event's time.")]
DateOrder = Annotated[
    Literal["dmy", "mdy"] | None,
    typer.Option(help="How to read 01/02/2024, where the file does not show it."),
]
EntityField = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Salting keeps each entity in order. Default: entity_id, vehicle_id, device_id."
    ),
]

SHOWN_PROBLEMS = 10


class ProblemReport:
    """Prints the first few problems on standard error, and counts them all."""

    def __init__(self, file: Path) -> None:
        self._file = name_of(file)
        self.count = 0

    def __call__(self, problem: "Problem") -> None:
        self.count += 1
        if self.count <= SHOWN_PROBLEMS:
            print(printable(f"{self._file}, line {problem.line}: {problem.reason}."), file=sys.stderr)
        elif self.count == SHOWN_PROBLEMS + 1:
            print("More rows have problems. They are counted, but not shown.", file=sys.stderr)


@contextlib.contextmanager
def printing() -> Iterator[None]:
    """Exit with status 2 if the output cannot be written. Status 1 would mean that some events are bad."""
    if sys.stdout is None:
        raise BadInput("Standard output is closed. To discard it, send it to /dev/null.")
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except OSError as error:
        # Otherwise Python flushes again at exit, and prints a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise typer.Exit(CANNOT_RUN) from None
        raise BadInput(f"Cannot write the output: {error.strerror}.") from None


def load_areas_and_warn(path: Path, area_id: str) -> "Areas":
    from geowatch.validation.layers import load_areas

    areas = load_areas(path, area_id)
    for warning in areas.warnings:
        complain(warning)
    return areas
