"""Reads JSON Lines. Complete events keep their bytes, and other objects are converted like CSV rows."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple

from geowatch.config.rules import LIMIT
from geowatch.errors import BadInput
from geowatch.feed.columns import entity_name, recognise
from geowatch.feed.events import DateOrder, Event, Hints, Problem
from geowatch.feed.lines import as_bytes
from geowatch.feed.rows import IdWatch, RowConverter, with_offset
from geowatch.feed.spellings import ambiguous_date, order_shown_by
from geowatch.text import printable
from geowatch.validation.codecs.json import parse
from geowatch.validation.fields import find, id_text, read_time
from geowatch.validation.position import position_of
from geowatch.validation.reference import ReferenceChecker
from geowatch.validation.rules import InvalidEvent


def json_lines(file: str, lines: Iterable[str]) -> Iterator[tuple[int, bytes]]:
    """Yield the lines that are not blank, with their numbers. Refuse a file that is one JSON document."""
    numbered = ((number, line) for number, line in enumerate(lines, 1) if not line.isspace())
    head = list(islice(numbered, 1))
    if head and _opens_a_document(head[0][1]):
        # A bad first event can look the same, but then a whole object follows on a line of its own.
        head += islice(numbered, 1 if head[0][1].endswith("\n") else 0)
        if len(head) == 1 or not _is_one_object(head[1][1]):
            raise BadInput(
                f"{file} is one JSON document, not JSON Lines. Put each event on a line of its own: "
                "jq -c '.[]' does that for an array, jq -c '.features[]' for GeoJSON, jq -c . for objects."
            )
    for number, line in chain(head, numbered):
        yield number, as_bytes(line)


def _opens_a_document(line: str) -> bool:
    start = "".join(line[:200].split())
    return start in ("{", "[") or start.startswith(("[{", '{"type":"FeatureCollection"', '{"features":[{'))


def _is_one_object(line: str) -> bool:
    return line.startswith("{") and line.rstrip().endswith("}")


class _PlaceNames(NamedTuple):
    names: tuple[str, ...]
    is_certain: bool


class JsonEvents:
    def __init__(self, file: str, hints: Hints, ids: IdWatch) -> None:
        self._file = file
        self._hints = hints
        self._ids = ids
        named = (
            hints.lon_column,
            hints.lat_column,
            hints.geometry_column,
            hints.time_column,
            hints.id_column,
        )
        self._paths = [name for name in (*named, hints.entity_field) if name and "." in name]
        self._place: _PlaceNames | None = None
        self._order = hints.date_order
        self._geometry_checker = ReferenceChecker(
            hints.rules.model_copy(update={"required": (), "rules": {}})
        )
        self._converter_for = lru_cache(64)(self._recognise)
        self._entity_name = lru_cache(64)(entity_name)

    def events(self, lines: Iterable[str], id_prefix: str) -> Iterator[Event | Problem]:
        for count, (line, value) in enumerate(json_lines(self._file, lines), 1):
            try:
                event = parse(value, self._hints.rules)
            except InvalidEvent as error:
                yield Problem(line, error.failure.reason, None if error.failure.rule == LIMIT else value)
                continue
            yield self._event(line, event, value, f"{id_prefix}-{count}")

    def _event(self, line: int, event: Any, value: bytes, default_id: str) -> Event | Problem:
        hints, rules = self._hints, self._hints.rules
        if not isinstance(event, dict):
            return self._without_position(line, value)
        if hints.names_place and (row := self._as_row(line, event, default_id)):
            return row
        if position := position_of(event, rules):
            # The validator would reject a Feature that has none of its fields.
            is_bare_feature = event.get("type") == "Feature" and _lacks(event, rules.id_field, rules.ts_field)
            if is_bare_feature and (
                row := self._as_row(line, _feature_row(event), default_id, is_feature=True)
            ):
                return row
            return self._complete_event(line, event, position, value)
        if not _lacks(event, *rules.place_fields):
            return self._without_position(line, value)
        if hints.names_place:
            named = filter(None, (hints.lon_column, hints.lat_column, hints.geometry_column))
            return Problem(line, f"the event has no position in {printable(' and '.join(named), 200)}", value)
        return self._as_row(line, event, default_id) or self._without_position(line, value)

    def _without_position(self, line: int, value: bytes) -> Problem:
        failure = self._geometry_checker.check(value).failure
        return Problem(line, failure.reason if failure else "the event has no position", value)

    def _as_row(
        self, line: int, fields: dict[str, Any], default_id: str, *, is_feature: bool = False
    ) -> Event | Problem | None:
        """Convert an object as a table's row. Each dotted path in the options is one more column."""
        outer = "properties." if is_feature else ""
        nested = {path: find(fields, path.removeprefix(outer)) for path in self._paths if path not in fields}
        row = fields | nested
        names, cells = tuple(row), list(row.values())
        converter = self._converter_for(names, tuple(nested), is_feature)
        if converter is None:
            return None
        place = converter.columns.place
        if any(names[index] in nested and cells[index] is None for index in place):
            return None
        if not self._agrees(
            line, _PlaceNames(tuple(names[index] for index in place), converter.columns.place_is_certain)
        ):
            return None
        return converter.event(line, cells, default_id)

    def _agrees(self, line: int, place: _PlaceNames) -> bool:
        """Keep to one reading of the file. A line that lacks the position must not give another pair."""
        self._place = earlier = self._place or place
        if place.is_certain and not earlier.is_certain:
            new, old = (printable(" and ".join(names), 200) for names in (place.names, earlier.names))
            raise BadInput(
                f"{self._file}, line {line}: it has {new}, but the position of earlier lines was read from "
                f"{old}. Choose with --lon-column and --lat-column."
            )
        return place.is_certain or place.names == earlier.names

    def _complete_event(
        self, line: int, event: dict[str, Any], position: tuple[float, float], value: bytes
    ) -> Event:
        rules = self._hints.rules
        entity_field = self._hints.entity_field or self._entity_name(tuple(event))
        entity = id_text(find(event, entity_field)) if entity_field else None
        time = (
            None if self._hints.no_time else read_time(find(event, self._hints.time_column or rules.ts_field))
        )
        event_id = id_text(find(event, self._hints.id_column or rules.id_field))
        lon, lat = position
        return Event(line, lat, lon, with_offset(time), event_id, entity, entity_field, value)

    def _recognise(
        self, names: tuple[str, ...], nested: tuple[str, ...], is_feature: bool
    ) -> RowConverter | None:
        hints = self._hints
        if is_feature:
            hints = replace(hints, lon_column=None, lat_column=None, geometry_column="geometry")
        try:
            columns = recognise(names, hints)
        except BadInput as error:
            raise BadInput(f"{self._file}: {error}") from None
        return None if columns is None else RowConverter(names, columns, self._date_order, self._ids, nested)

    def _date_order(self, date: str) -> DateOrder:
        self._order = self._order or order_shown_by(date)
        if self._order is None:
            raise ambiguous_date(self._file, date)
        return self._order


def _lacks(event: dict[str, Any], *paths: str) -> bool:
    return all(find(event, path, ...) is ... for path in paths)


def _feature_row(feature: dict[str, Any]) -> dict[str, Any]:
    """Put a GeoJSON Feature's properties beside its other members. The Feature's own members win."""
    properties = feature.get("properties")
    members = {name: value for name, value in feature.items() if name not in ("type", "properties")}
    row = dict(properties) if isinstance(properties, dict) else {}
    clashing = {
        f"properties_{name}": row[name] for name in members if name in row and row[name] != members[name]
    }
    return row | clashing | members
