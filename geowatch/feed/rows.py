"""Recognises columns by their names, and converts flat rows to events."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec

from geowatch.config.rules import RuleSettings
from geowatch.errors import BadInput
from geowatch.feed.events import DateOrder, Event, Hints, Problem, Unreadable
from geowatch.feed.spellings import read_date, read_degrees
from geowatch.text import printable
from geowatch.validation.fields import id_text, is_wgs84, other_crs
from geowatch.validation.position import position_of
from geowatch.validation.rules import in_range, out_of_range, quoted

_LON = ("lon", "lng", "long", "longitude")
_LAT = ("lat", "latitude")
_TIME = ("ts", "timestamp", "datetime", "eventtime", "time", "date", "recordedat", "createdat", "at")
_GEOMETRY = ("geometry", "geom", "thegeom", "wkt", "wkb")
_EVENT_ID = ("eventid", "id", "uuid")
_ENTITIES = ("entity", "vehicle", "device", "driver", "asset", "courier", "bus", "taxi")
_ENTITY = (*(f"{entity}id" for entity in _ENTITIES), "entity", "vehicle", "device", "mmsi")

_QUALIFIERS = {"deg", "degrees", "decimal", "dd", "wgs84", "utc", "gmt", "local", "iso", "unix", "ms"}

_UNIT = re.compile(r"\(.*\)|\[.*\]")
_WORD = re.compile(r"[^\W_]+")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")


_OWN_FIELDS = ("event_id", "ts", "crs", "geometry")
_DEFAULTS = RuleSettings()
_encode = msgspec.json.Encoder().encode


@dataclass(frozen=True, slots=True)
class Columns:
    """The indexes of the columns that make up an event."""

    place: tuple[int, ...]
    """Longitude and latitude, or one geometry."""
    time: tuple[int, ...]
    """No column, one column, or a date column and a time column."""
    event_id: int | None
    entity: int | None
    crs: int | None


def recognise(names: Sequence[str], hints: Hints) -> Columns | None:
    """Find the columns by name; None if there is no position. Raise `BadInput` for a missing or bad hint."""
    header = _ColumnNames(names)
    lon = header.named(hints.lon_column) if hints.lon_column else header.similar(_LON) or header.exact(("x",))
    lat = header.named(hints.lat_column) if hints.lat_column else header.similar(_LAT) or header.exact(("y",))
    if lon and lat and lon != lat:
        place: tuple[int, ...] = (header.only(lon, "--lon-column"), header.only(lat, "--lat-column"))
    elif (geometry := header.exact(_GEOMETRY)) and not (hints.lon_column or hints.lat_column):
        place = (geometry[0],)
    else:
        return None
    entity = header.required(hints.entity_field) if hints.entity_field else _first(header.exact(_ENTITY))
    return Columns(
        place, _time(header, hints), _first(header.exact(_EVENT_ID)), entity, _first(header.exact(("crs",)))
    )


def entity_name(names: Sequence[str]) -> str | None:
    """Return the name of the field that looks like a vehicle id or a device id."""
    found = _first(_ColumnNames(names).exact(_ENTITY))
    return None if found is None else names[found]


def _first(indexes: Sequence[int]) -> int | None:
    return indexes[0] if indexes else None


def _time(header: "_ColumnNames", hints: Hints) -> tuple[int, ...]:
    if hints.time_column:
        return (header.required(hints.time_column),)
    date, clock = header.exact(("date",)), header.exact(("time",))
    if date and clock and not header.exact(_TIME[:4]):
        return date[0], clock[0]
    found = header.similar(_TIME)
    return (header.only(found, "--time-column"),) if found else ()


class _ColumnNames:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._words = [_words(name) for name in names]
        self._joined = ["".join(words) for words in self._words]

    def exact(self, spellings: Sequence[str]) -> list[int]:
        """Return the columns that have the first matching spelling."""
        spelling = next((spelling for spelling in spellings if spelling in self._joined), None)
        return [index for index, joined in enumerate(self._joined) if joined == spelling]

    def similar(self, spellings: Sequence[str]) -> list[int]:
        """Find an exact name, else one such as `pickup_longitude` or `lat_gps`, else `time_utc`."""
        return (
            self.exact(spellings)
            or [
                index
                for index, words in enumerate(self._words)
                if 1 < len(words) <= 3 and (words[-1] in spellings or words[0] in spellings[:2])
            ]
            or [
                index
                for index, words in enumerate(self._words)
                if len(words) > 1 and words[-1] in _QUALIFIERS and words[-2] in spellings
            ]
        )

    def named(self, name: str) -> list[int]:
        same = [index for index, title in enumerate(self._names) if title == name]
        return same or self.exact(("".join(_words(name)),))

    def required(self, name: str) -> int:
        if found := self.named(name):
            return found[0]
        raise BadInput(
            f"there is no column {printable(name)}. It has: {printable(', '.join(self._names), 300)}."
        )

    def only(self, indexes: Sequence[int], option: str) -> int:
        if len(indexes) > 1:
            candidates = printable(" and ".join(self._names[index] for index in indexes), 200)
            raise BadInput(f"it has both {candidates}. Choose one with {option}.")
        return indexes[0]


def _words(name: str) -> list[str]:
    return _WORD.findall(_CAMEL_CASE.sub(" ", _UNIT.sub("", name[:200])).lower())


def with_offset(time: datetime | None) -> datetime | None:
    return time.replace(tzinfo=UTC) if time and time.tzinfo is None else time


class RowConverter:
    """Converts flat rows to events of the default shape. Other columns are kept under their own names."""

    def __init__(self, names: Sequence[str], columns: Columns, order: Callable[[str], DateOrder]) -> None:
        self._columns = columns
        self._order = order
        used = {*columns.place, *columns.time, columns.event_id, columns.crs} - {columns.entity}
        self._extras: dict[int, str] = {}
        taken = set(_OWN_FIELDS)
        for index, name in enumerate(names):
            if index not in used:
                clashes = not name or name in taken
                self._extras[index] = f"{name or 'column'}_{index + 1}" if clashes else name
                taken.add(self._extras[index])
        self._entity_field = None if columns.entity is None else self._extras[columns.entity]

    def event(self, line: int, cells: Sequence[Any], default_id: str) -> Event | Problem:
        try:
            return self._event(line, cells, default_id)
        except Unreadable as error:
            return Problem(line, str(error))
        except UnicodeEncodeError:
            return Problem(line, "the text is not UTF-8; save the file as UTF-8")

    def _event(self, line: int, cells: Sequence[Any], default_id: str) -> Event | Problem:
        columns = self._columns
        event_id = (columns.event_id is not None and id_text(cells[columns.event_id])) or default_id
        geometry, position = self._place(cells)
        time = self._time(cells)
        crs = (columns.crs is not None and cells[columns.crs]) or "EPSG:4326"
        ts = (time or datetime.now(UTC)).isoformat()
        fields = {"event_id": event_id, "ts": ts, "crs": crs, "geometry": geometry}
        for index, name in self._extras.items():
            if cells[index] != "":
                fields[name] = cells[index]
        value = _encode(fields)
        if columns.crs is not None and not is_wgs84(crs):
            return Problem(line, other_crs("the CRS", crs), value)
        if position is None:
            return Problem(line, f"the geometry {quoted(geometry)} gives no position", value)
        if not in_range(*position):
            return Problem(line, out_of_range(*position), value)
        entity = None if columns.entity is None else id_text(cells[columns.entity])
        lon, lat = position
        return Event(
            line, lat, lon, with_offset(time), event_id, entity, self._entity_field, value, time is None
        )

    def _place(self, cells: Sequence[Any]) -> tuple[Any, tuple[float, float] | None]:
        place = self._columns.place
        if len(place) == 1:
            return cells[place[0]], position_of({"geometry": cells[place[0]]}, _DEFAULTS)
        lon = read_degrees(_text(cells[place[0]]), "longitude", "EW")
        lat = read_degrees(_text(cells[place[1]]), "latitude", "NS")
        return {"type": "Point", "coordinates": (lon, lat)}, (lon, lat)

    def _time(self, cells: Sequence[Any]) -> datetime | None:
        if not self._columns.time:
            return None
        return read_date(" ".join([_text(cells[index]) for index in self._columns.time]), self._order)


def _text(cell: object) -> str:
    return "" if cell is None else str(cell)
