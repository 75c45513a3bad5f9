"""`geowatch validate`."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from geowatch.cli.eventfile import load_areas_and_warn, printing
from geowatch.cli.output import print_table, say
from geowatch.commandline import command_line, complain
from geowatch.config.rules import RULES
from geowatch.errors import BadInput
from geowatch.text import counted

if TYPE_CHECKING:
    from geowatch.validation.areas.index import Areas
    from geowatch.validation.outcomes import Outcome

SHOWN_PER_RULE = 3

app = command_line()


@app.command(epilog="Example: geowatch validate events.jsonl --areas zones.geojson --area-id OBJECTID")
def validate(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            help="JSON Lines (- for standard input), an Avro file, or a record of the config's schema_file.",
        ),
    ],
    areas: Annotated[Path | None, typer.Option(metavar="FILE", help="The operating areas.")] = None,
    area_id: Annotated[
        str | None, typer.Option(metavar="PROP", help="The property with an area's id; # numbers the areas.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take rules and areas from an exporter's config file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each event.")] = False,
    container: Annotated[
        str | None,
        typer.Option(
            metavar="MESSAGE", help="The file is one Protobuf message of this type, with events in it."
        ),
    ] = None,
) -> None:
    """Run the validator's rules on a file, without a broker.

    Exit status: 0 if every event is valid, 1 if some are not, 2 if the check cannot run.
    """
    from geowatch.config.loader import PartialConfig, Sources
    from geowatch.feed.reader import check_file
    from geowatch.validation.checker import Checker
    from geowatch.validation.files import check_binary_file, is_avro_container

    settings = PartialConfig(Sources(config))
    if config is not None and not settings.has("validator"):
        complain(f"{config} has no settings under [validator], so the default rules apply.")
    rules = settings.rules()
    layer = _areas(areas or settings.areas_file(), area_id or settings.area_id())
    if rules.schema_file or container or is_avro_container(file):
        outcomes, summary = check_binary_file(file, rules, layer, container), ValidationSummary("record")
    else:
        # The rules of a topic in another format also apply to its events as JSON.
        checker = Checker(rules.model_copy(update={"format": "auto"}), layer)
        outcomes, summary = check_file(file, checker), ValidationSummary("line")
    with printing():
        summary.add_all(_printed(outcomes) if as_json else outcomes)
        if not as_json:
            summary.show()
        if not summary.events:
            complain("There is no event to check.")
    raise typer.Exit(1 if summary.rejected else 0)


def _areas(path: Path | None, area_id: str | None) -> "Areas | None":
    if path is None:
        if area_id:
            raise BadInput("--area-id needs --areas, the file of operating areas.")
        return None
    if not area_id:
        raise BadInput("--areas needs --area-id, the property that holds each area's id.")
    return load_areas_and_warn(path, area_id)


def _printed(outcomes: "Iterable[tuple[int, Outcome]]") -> "Iterator[tuple[int, Outcome]]":
    for line, outcome in outcomes:
        rule, reason = outcome.failure or (None, None)
        row = {"line": line, "ok": rule is None, "rule": rule, "reason": reason, "area_id": outcome.area_id}
        warnings = [warning._asdict() for warning in outcome.warnings]
        print(json.dumps({**row, "warnings": warnings} if warnings else row))
        yield line, outcome


class ValidationSummary:
    def __init__(self, unit: str) -> None:
        self._unit = unit
        self.events = 0
        self.rejected: Counter[str] = Counter()
        self.warned: Counter[str] = Counter()
        self._examples: list[str] = []

    def add_all(self, outcomes: "Iterable[tuple[int, Outcome]]") -> None:
        for line, outcome in outcomes:
            self.events += 1
            for warning in outcome.warnings:
                self._count(self.warned, f"{self._unit} {line}: warning:", *warning)
            if outcome.failure:
                self._count(self.rejected, f"{self._unit} {line}:", *outcome.failure)

    def _count(self, counts: Counter[str], where: str, rule: str, reason: str) -> None:
        counts[rule] += 1
        if counts[rule] <= SHOWN_PER_RULE:
            self._examples.append(f"{where} {rule} {reason}")

    def show(self) -> None:
        if self._examples:
            say("\n".join(self._examples) + "\n")
            rules = [rule for rule in RULES if self.rejected[rule] or self.warned[rule]]
            rows = [
                (rule, f"{self.rejected[rule]:,}", f"{self.warned[rule]:,}", RULES[rule]) for rule in rules
            ]
            print_table(("RULE", ">REJECTED", ">WARNED", "MEANING"), rows)
            say()
        rejected = self.rejected.total()
        more = " (--json lists them all)" if max(self.rejected.values(), default=0) > SHOWN_PER_RULE else ""
        say(
            f"{counted(self.events, 'event')}: {self.events - rejected:,} valid, {rejected:,} rejected{more}."
        )
