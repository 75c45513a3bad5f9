"""Converts flat rows to events."""

from collections.abc import Callable, Collection, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from geowatch.config.rules import RuleSettings
from geowatch.feed.columns import Columns
from geowatch.feed.events import DateOrder, Event, Problem, Unreadable
from geowatch.feed.spellings import hemisphere_letters, in_hemisphere, read_date, read_degrees
from geowatch.validation.fields import id_text, is_wgs84, other_crs
from geowatch.validation.position import position_of
from geowatch.validation.rules import in_range, out_of_range, quoted

MAX_WATCHED_IDS = 200_000

_OWN_FIELDS = ("event_id", "ts", "crs", "geometry")
_DEFAULTS = RuleSettings()
_encode = msgspec.json.Encoder().encode


class IdWatch:
    """Notices that a column `id` repeats a value. From then on, the column is not the event's id."""

    def __init__(self, *, repeats: bool = False) -> None:
        self.repeats = repeats
        self.in_use = False
        self._seen: set[int] = set()

    def is_distinct(self, event_id: str) -> bool:
        self.in_use = True
        self.repeats = self.repeats or hash(event_id) in self._seen
        if not self.repeats and len(self._seen) < MAX_WATCHED_IDS:
            self._seen.add(hash(event_id))
        return not self.repeats


def with_offset(time: datetime | None) -> datetime | None:
    return time.replace(tzinfo=UTC) if time and time.tzinfo is None else time


class RowConverter:
    """Converts flat rows to events of the default shape. Other columns are kept under their own names."""

    def __init__(
        self,
        names: Sequence[str],
        columns: Columns,
        order: Callable[[str], DateOrder],
        ids: IdWatch,
        nested: Collection[str] = (),
    ) -> None:
        """`nested` are the names that are paths into another column, and so need no copy of their own."""
        self.columns = columns
        self._order, self._ids = order, ids
        used = {*columns.place, *columns.time, columns.crs} - {columns.entity}
        self._extras: dict[int, str] = {}
        taken = set(_OWN_FIELDS)
        for index, name in enumerate(names):
            if index not in used and name not in nested:
                clashes = not name or name in taken
                self._extras[index] = f"{name or 'column'}_{index + 1}" if clashes else name
                taken.add(self._extras[index])
        entity = columns.entity
        self._entity_field = None if entity is None else self._extras.get(entity, names[entity])

    def event(self, line: int, cells: Sequence[Any], default_id: str) -> Event | Problem:
        try:
            return self._event(line, cells, default_id)
        except Unreadable as error:
            return Problem(line, str(error))
        except UnicodeEncodeError:
            return Problem(line, "the text is not UTF-8; save the file as UTF-8")

    def _event(self, line: int, cells: Sequence[Any], default_id: str) -> Event | Problem:
        columns = self.columns
        own_id = None if columns.event_id is None else id_text(cells[columns.event_id])
        numbered = own_id is not None and columns.id_may_repeat and not self._ids.is_distinct(own_id)
        event_id = default_id if numbered or own_id is None else own_id
        id_column = None if numbered or columns.event_id == columns.entity else columns.event_id
        geometry, position = self._place(cells)
        time = self._time(cells)
        crs = (columns.crs is not None and cells[columns.crs]) or "EPSG:4326"
        ts = (time or datetime.now(UTC)).isoformat()
        fields = {"event_id": event_id, "ts": ts, "crs": crs, "geometry": geometry}
        for index, name in self._extras.items():
            if cells[index] != "" and index != id_column:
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
            line,
            lat,
            lon,
            with_offset(time),
            event_id,
            entity,
            self._entity_field,
            value,
            time is None,
            numbered,
        )

    def _place(self, cells: Sequence[Any]) -> tuple[Any, tuple[float, float] | None]:
        place = self.columns.place
        if len(place) == 1:
            return cells[place[0]], position_of({"geometry": cells[place[0]]}, _DEFAULTS)
        lon = read_degrees(_text(cells[place[0]]), "longitude", "EW")
        lat = read_degrees(_text(cells[place[1]]), "latitude", "NS")
        if letters := self._hemispheres(cells):
            lon, lat = (
                in_hemisphere(lon, letters, "longitude", "EW"),
                in_hemisphere(lat, letters, "latitude", "NS"),
            )
        return {"type": "Point", "coordinates": (lon, lat)}, (lon, lat)

    def _hemispheres(self, cells: Sequence[Any]) -> str:
        """Return the hemispheres: from named columns, or else from the cell after each coordinate."""
        if self.columns.hemispheres:
            return "".join(hemisphere_letters(_text(cells[index])) for index in self.columns.hemispheres)
        lon, lat = self.columns.place
        if max(lon, lat) + 1 < len(cells) and cells[lon + 1] in ("E", "W") and cells[lat + 1] in ("N", "S"):
            return f"{cells[lon + 1]}{cells[lat + 1]}"
        return ""

    def _time(self, cells: Sequence[Any]) -> datetime | None:
        if not self.columns.time:
            return None
        return read_date(" ".join([_text(cells[index]) for index in self.columns.time]), self._order)


def _text(cell: object) -> str:
    return "" if cell is None else str(cell)
