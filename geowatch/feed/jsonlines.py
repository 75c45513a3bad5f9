"""Reads JSON Lines. Complete events keep their bytes, and flat objects are converted like CSV rows."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from geowatch.config.rules import LIMIT
from geowatch.errors import BadInput
from geowatch.feed.events import DateOrder, Event, Hints, Problem
from geowatch.feed.lines import as_bytes
from geowatch.feed.rows import RowConverter, entity_name, recognise, with_offset
from geowatch.feed.spellings import ambiguous_date, order_shown_by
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


class JsonEvents:
    def __init__(self, file: str, hints: Hints) -> None:
        self._file = file
        self._hints = hints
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
            if position := position_of(event, self._hints.rules):
                yield self._complete_event(line, event, position, value)
            elif self._is_flat(event) and (converter := self._converter_for(tuple(event))):
                yield converter.event(line, list(event.values()), f"{id_prefix}-{count}")
            else:
                failure = self._geometry_checker.check(value).failure
                yield Problem(line, failure.reason if failure else "the event has no position", value)

    def _complete_event(
        self, line: int, event: dict[str, Any], position: tuple[float, float], value: bytes
    ) -> Event:
        rules = self._hints.rules
        entity_field = self._hints.entity_field or self._entity_name(tuple(event))
        entity = id_text(find(event, entity_field)) if entity_field else None
        time = with_offset(read_time(find(event, self._hints.time_column or rules.ts_field)))
        lon, lat = position
        return Event(line, lat, lon, time, id_text(find(event, rules.id_field)), entity, entity_field, value)

    def _is_flat(self, event: object) -> bool:
        paths = self._hints.rules.place_fields
        return isinstance(event, dict) and all(find(event, path, ...) is ... for path in paths)

    def _recognise(self, names: tuple[str, ...]) -> RowConverter | None:
        try:
            columns = recognise(names, self._hints)
        except BadInput as error:
            raise BadInput(f"{self._file}: {error}") from None
        return None if columns is None else RowConverter(names, columns, self._date_order)

    def _date_order(self, date: str) -> DateOrder:
        self._order = self._order or order_shown_by(date)
        if self._order is None:
            raise ambiguous_date(self._file, date)
        return self._order
