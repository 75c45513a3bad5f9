"""Loads the demo's events and areas: the user's files, or the simulated city."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from geowatch.brokers import ProducerRecord
from geowatch.demo import city
from geowatch.demo.launcher import DemoOptions
from geowatch.errors import BadInput
from geowatch.feed.events import Event, Hints, Problem
from geowatch.feed.publisher import FileFeed
from geowatch.feed.reader import read_events
from geowatch.routing import Router
from geowatch.validation.layers import load_areas

CROWD_SECONDS = 180
"""With `--auto`, the crowd stays this long in one place."""
_PREVIEW_EVENTS = 2000
_SHOWN_PROBLEMS = 3


@dataclass(frozen=True)
class Dataset:
    records: Iterator[ProducerRecord]
    """An endless stream. The router keys each record when it is read."""
    entity_field: str | None
    areas: Path | None
    area_id: str | None
    notes: tuple[str, ...] = ()


def load_dataset(options: DemoOptions, router: Router, directory: Path) -> Dataset:
    """Load the data. Raise `BadInput` for a bad file, before anything is created on a broker."""
    areas, area_id = Path(options.areas) if options.areas else None, options.area_id
    layer = load_areas(areas, area_id) if areas and area_id else None
    notes = layer.warnings if layer else ()
    if options.events is None:
        if areas is None:
            areas, area_id = directory / "districts.geojson", city.AREA_ID
            areas.write_text(json.dumps(city.districts_layer()))
        districts = city.districts_in(layer) if layer else city.DISTRICTS
        crowd_moves_after = round(CROWD_SECONDS * options.rate) if options.auto else None
        events = city.traffic(districts, crowd_moves_after=crowd_moves_after)
        records = (
            ProducerRecord(router.key(event.lat, event.lon, event.entity), event.value) for event in events
        )
        return Dataset(records, city.ENTITY_FIELD, areas, area_id, notes)

    path = Path(options.events)
    if path.exists() and not path.is_file():
        raise BadInput(f"{path} is not a file. The demo repeats its events, so it cannot use a pipe.")
    first, problems = _preview(path)
    notes += tuple(f"{path}, line {problem.line}: {problem.reason}." for problem in problems)
    if first is None:
        raise BadInput(" ".join((f"{path} holds no event with a position.", *notes[-1:])))
    file_feed = FileFeed(path, Hints(), router, lambda _: None, loop=True)
    if problems:
        notes += (f"`geowatch feed {path.name} --dry-run` counts all such rows.",)
    return Dataset(file_feed.records(), first.entity_field, areas, area_id, notes)


def _preview(path: Path) -> tuple[Event | None, list[Problem]]:
    problems: list[Problem] = []

    def note(problem: Problem) -> None:
        if len(problems) < _SHOWN_PROBLEMS:
            problems.append(problem)

    events = list(islice(read_events(path, on_problem=note), _PREVIEW_EVENTS))
    return events[0] if events else None, problems
