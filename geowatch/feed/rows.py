"""A flat row made into an event of the default shape."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from geowatch.config.rules import RuleSettings
from geowatch.feed.columns import Columns
from geowatch.feed.events import DateOrder, Event, Problem, Unreadable
from geowatch.feed.spellings import read_date, read_degrees
from geowatch.validation.fields import id_text, is_wgs84, other_crs
from geowatch.validation.position import position_of
from geowatch.validation.rules import in_range, out_of_range, quoted

_OWN_FIELDS = ("event_id", "ts", "crs", "geometry")
_DEFAULTS = RuleSettings()
_encode = msgspec.json.Encoder().encode


def with_offset(time: datetime | None) -> datetime | None:
    return time.replace(tzinfo=UTC) if time and time.tzinfo is None else time


class RowConverter:
    """Columns with no part in the default shape go along under their own names."""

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

    def event(self, line: int, cells: Sequence[Any], made_up_id: str) -> Event | Problem:
        try:
            return self._event(line, cells, made_up_id)
        except Unreadable as unreadable:
            return Problem(line, str(unreadable))
        except UnicodeEncodeError:
            return Problem(line, "the text is not UTF-8; save the file as UTF-8")

    def _event(self, line: int, cells: Sequence[Any], made_up_id: str) -> Event | Problem:
        columns = self._columns
        event_id = (columns.event_id is not None and id_text(cells[columns.event_id])) or made_up_id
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
