"""What the commands that read a file of events share."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from geowatch.commandline import CANNOT_RUN
from geowatch.errors import BadInput
from geowatch.feed.lines import name_of
from geowatch.text import printable

if TYPE_CHECKING:
    from geowatch.config.rules import RuleSettings
    from geowatch.feed.events import Problem

LonColumn = Annotated[str | None, typer.Option(metavar="NAME", help="Default: lon, lng, longitude, x.")]
LatColumn = Annotated[str | None, typer.Option(metavar="NAME", help="Default: lat, latitude, y.")]
TimeColumn = Annotated[str | None, typer.Option(metavar="NAME", help="Default: ts, timestamp, time, date.")]
DateOrder = Annotated[
    Literal["dmy", "mdy"] | None,
    typer.Option(help="How to read 01/02/2024, where the file does not show it."),
]
EntityField = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="Whose order salting keeps. Default: entity_id, vehicle_id, device_id."
    ),
]

SHOWN_PROBLEMS = 10


class ProblemReport:
    """Tells of the first few problems on standard error, and counts them all."""

    def __init__(self, file: Path) -> None:
        self._file = name_of(file)
        self.count = 0

    def __call__(self, problem: "Problem") -> None:
        self.count += 1
        if self.count <= SHOWN_PROBLEMS:
            print(printable(f"{self._file}, line {problem.line}: {problem.reason}."), file=sys.stderr)
        elif self.count == SHOWN_PROBLEMS + 1:
            print("Further such rows are only counted.", file=sys.stderr)


@contextlib.contextmanager
def printing() -> Iterator[None]:
    """Output that could not be written means status 2: a script takes 1 for a verdict on the events."""
    if sys.stdout is None:
        raise BadInput("Standard output is closed. To discard it, send it to /dev/null.")
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except OSError as error:
        # Python would try the unwritten rest again as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise typer.Exit(CANNOT_RUN) from None
        raise BadInput(f"Cannot write the output: {error.strerror}.") from None


def section_of(config: dict[str, Any], name: str) -> dict[str, Any]:
    section = config.get(name, {})
    if not isinstance(section, dict):
        raise BadInput(f"{name} in the config file must be a section: write [{name}].")
    return section


def rules_of(config: dict[str, Any], file: Path | None) -> "RuleSettings":
    """The rules in an exporter's `[validator]` section. Its other keys are the exporter's to check."""
    from geowatch.config.rules import RuleSettings
    from geowatch.config.section import check

    section = section_of(config, "validator")
    return check(
        RuleSettings, {key: section[key] for key in RuleSettings.model_fields if key in section}, file
    )
