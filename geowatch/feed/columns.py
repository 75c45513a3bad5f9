"""Recognises the columns of a table by their names. Where two readings are possible, it asks the user."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from geowatch.errors import BadInput
from geowatch.feed.events import Hints
from geowatch.text import printable

_LON = ("lon", "lng", "long", "longitude")
_LAT = ("lat", "latitude")
_TIME = ("ts", "timestamp", "datetime", "eventtime", "time", "date", "recordedat", "createdat", "at")
_GEOMETRY = ("geometry", "geom", "thegeom", "wkt", "wkb")
_EVENT_ID = ("eventid", "id", "uuid")
_ENTITIES = ("entity", "vehicle", "device", "driver", "asset", "courier", "bus", "taxi")
_ENTITY = (*(f"{entity}id" for entity in _ENTITIES), "entity", "vehicle", "device", "mmsi")

_QUALIFIERS = {
    *("deg", "degrees", "decimal", "dec", "dd", "in", "wgs", "wgs84", "84", "4326", "gps", "gnss"),
    *("utc", "gmt", "local", "iso", "unix", "epoch", "ms", "millis"),
    *("start", "end", "pickup", "dropoff", "origin", "destination", "from", "to"),
}
"""Words that may follow a usual name, as in `lat_gps`. Any other word may make it another quantity."""
_OTHER_QUANTITIES = {
    *("err", "error", "accuracy", "acc", "sigma", "std", "stddev", "sd", "variance", "var", "uncertainty"),
    *("delta", "d", "diff", "offset", "min", "max", "cpr", "vel", "velocity", "accel", "acceleration", "g"),
}
"""Words that make a name such as `delta_lat` something other than a position."""
_HEMISPHERE = {"dir", "direction", "hemisphere", "hemi", "hem", "ref", "indicator", "ns", "ew", "cardinal"}
_HEMISPHERE_NAMES = {"ns", "ew", "nsindicator", "ewindicator", "northsouth", "eastwest", "hemisphere"}

_UNIT = re.compile(r"\(.*\)|\[.*\]")
_WORD = re.compile(r"[^\W_]+")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


@dataclass(frozen=True, slots=True)
class Columns:
    """The indexes of the columns that make up an event."""

    place: tuple[int, ...]
    """Longitude and latitude, or one geometry."""
    place_is_certain: bool
    """False for names such as `x` or `start_lat`, which are the position only if no plainer name is."""
    hemispheres: tuple[int, ...]
    """Columns that hold N or S, and E or W."""
    time: tuple[int, ...]
    """No column, one column, or a date column and a time column."""
    event_id: int | None
    id_may_repeat: bool
    """True for a column that is only named `id`: it may identify a vehicle, and not an event."""
    entity: int | None
    crs: int | None


def recognise(names: Sequence[str], hints: Hints) -> Columns | None:
    """Find the columns by name; None if there is no position. Raise `BadInput` for a missing or bad hint."""
    header = _ColumnNames(names)
    place = _place(header, hints)
    if not place:
        return None
    event_id = header.required(hints.id_column) if hints.id_column else _first(header.exact(_EVENT_ID))
    entity = header.required(hints.entity_field) if hints.entity_field else _first(header.exact(_ENTITY))
    return Columns(
        place=place,
        place_is_certain=hints.names_place
        or all(header.is_one_of(i, _LON + _LAT + _GEOMETRY) for i in place),
        hemispheres=header.hemispheres(place) if len(place) == 2 else (),
        time=_time(header, hints),
        event_id=event_id,
        id_may_repeat=event_id is not None and not hints.id_column and header.is_one_of(event_id, ("id",)),
        entity=entity,
        crs=_first(header.exact(("crs",))),
    )


def entity_name(names: Sequence[str]) -> str | None:
    """Return the name of the field that looks like a vehicle id or a device id."""
    found = _first(_ColumnNames(names).exact(_ENTITY))
    return None if found is None else names[found]


def _first(indexes: Sequence[int]) -> int | None:
    return indexes[0] if indexes else None


def _place(header: "_ColumnNames", hints: Hints) -> tuple[int, ...]:
    if hints.geometry_column:
        return tuple(header.named(hints.geometry_column)[:1])
    lon = header.named(hints.lon_column) if hints.lon_column else header.similar(_LON) or header.exact(("x",))
    lat = header.named(hints.lat_column) if hints.lat_column else header.similar(_LAT) or header.exact(("y",))
    if lon and lat and lon != lat:
        pair = header.only(lon, "--lon-column"), header.only(lat, "--lat-column")
        if hints.names_place or header.owner(pair[0]) == header.owner(pair[1]):
            return pair
    return () if hints.names_place else tuple(header.exact(_GEOMETRY)[:1])


def _time(header: "_ColumnNames", hints: Hints) -> tuple[int, ...]:
    if hints.no_time:
        return ()
    if hints.time_column:
        return (header.required(hints.time_column),)
    date, clock = header.exact(("date",)), header.exact(("time",))
    if date and clock and not header.exact(_TIME[:4]):
        return date[0], clock[0]
    found = header.similar(_TIME)
    return (header.only(found, "--time-column, or pass --no-time"),) if found else ()


class _ColumnNames:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._words = [_words(name) for name in names]
        self._joined = ["".join(words) for words in self._words]

    def is_one_of(self, index: int, spellings: Sequence[str]) -> bool:
        return self._joined[index] in spellings

    def exact(self, spellings: Sequence[str]) -> list[int]:
        """Return the columns that have the first matching spelling."""
        spelling = next((spelling for spelling in spellings if spelling in self._joined), None)
        return [index for index, joined in enumerate(self._joined) if joined == spelling]

    def similar(self, spellings: Sequence[str]) -> list[int]:
        """Find an exact name, else names such as `pickup_longitude`, `lat_gps` and `time_utc`."""
        return self.exact(spellings) or [
            index for index, words in enumerate(self._words) if _is_qualified(words, spellings)
        ]

    def owner(self, index: int) -> list[str]:
        """Return what a coordinate's name says besides its axis: `pickup` for `pickup_lon`."""
        return [word for word in self._words[index] if word not in (*_LON, *_LAT, "x", "y")]

    def hemispheres(self, pair: Sequence[int]) -> tuple[int, ...]:
        """Find columns such as `lat_dir`, `GPSLongitudeRef` and `N/S` that belong to these coordinates."""
        owners = [self.owner(index) for index in pair]
        return tuple(
            index
            for index, words in enumerate(self._words)
            if self._joined[index] in _HEMISPHERE_NAMES
            or (
                not {*_LON, *_LAT}.isdisjoint(words)
                and words[-1] in _HEMISPHERE
                and self.owner(index)[:-1] in ([], *owners)
            )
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


def _is_qualified(words: Sequence[str], spellings: Sequence[str]) -> bool:
    """Whether a name is a usual name with at most two words before it, and only qualifiers after it."""
    return _OTHER_QUANTITIES.isdisjoint(words) and any(
        word in spellings and _QUALIFIERS.issuperset(words[number + 1 :])
        for number, word in enumerate(words[:3])
    )


def _words(name: str) -> list[str]:
    return _WORD.findall(_CAMEL_CASE.sub(" ", _UNIT.sub("", name[:200])).lower())
