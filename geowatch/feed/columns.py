"""Which column holds what, from the names that people give them."""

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

_QUALIFIERS = {"deg", "degrees", "decimal", "dd", "wgs84", "utc", "gmt", "local", "iso", "unix", "ms"}

_UNIT = re.compile(r"\(.*\)|\[.*\]")
_WORD = re.compile(r"[^\W_]+")
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")


@dataclass(frozen=True, slots=True)
class Columns:
    """Indexes into a row."""

    place: tuple[int, ...]
    """Longitude and latitude, or one geometry."""
    time: tuple[int, ...]
    """None, one, or a date and a time of day."""
    event_id: int | None
    entity: int | None
    crs: int | None


def recognise(names: Sequence[str], hints: Hints) -> Columns | None:
    """None unless the names include a position. Raises `BadInput` where a hint is needed, or is wrong."""
    titles = _Titles(names)
    lon = titles.named(hints.lon_column) if hints.lon_column else titles.like(_LON) or titles.exact(("x",))
    lat = titles.named(hints.lat_column) if hints.lat_column else titles.like(_LAT) or titles.exact(("y",))
    if lon and lat and lon != lat:
        place: tuple[int, ...] = (titles.only(lon, "--lon-column"), titles.only(lat, "--lat-column"))
    elif (geometry := titles.exact(_GEOMETRY)) and not (hints.lon_column or hints.lat_column):
        place = (geometry[0],)
    else:
        return None
    entity = titles.given(hints.entity_field) if hints.entity_field else first(titles.exact(_ENTITY))
    return Columns(
        place, _time(titles, hints), first(titles.exact(_EVENT_ID)), entity, first(titles.exact(("crs",)))
    )


def entity_name(names: Sequence[str]) -> str | None:
    """The field that looks like a vehicle's or a device's id."""
    found = first(_Titles(names).exact(_ENTITY))
    return None if found is None else names[found]


def first(indexes: Sequence[int]) -> int | None:
    return indexes[0] if indexes else None


def _time(titles: "_Titles", hints: Hints) -> tuple[int, ...]:
    if hints.time_column:
        return (titles.given(hints.time_column),)
    date, clock = titles.exact(("date",)), titles.exact(("time",))
    if date and clock and not titles.exact(_TIME[:4]):
        return date[0], clock[0]
    found = titles.like(_TIME)
    return (titles.only(found, "--time-column"),) if found else ()


class _Titles:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._words = [_words(name) for name in names]
        self._joined = ["".join(words) for words in self._words]

    def exact(self, spellings: Sequence[str]) -> list[int]:
        """The columns with the first spelling that any has."""
        spelling = next((spelling for spelling in spellings if spelling in self._joined), None)
        return [index for index, joined in enumerate(self._joined) if joined == spelling]

    def like(self, spellings: Sequence[str]) -> list[int]:
        """Failing an exact name, those such as `pickup_longitude` or `lat_gps`; then as `time_utc`."""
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

    def given(self, name: str) -> int:
        if found := self.named(name):
            return found[0]
        raise BadInput(
            f"there is no column {printable(name)}. It has: {printable(', '.join(self._names), 300)}."
        )

    def only(self, indexes: Sequence[int], option: str) -> int:
        if len(indexes) > 1:
            rivals = printable(" and ".join(self._names[index] for index in indexes), 200)
            raise BadInput(f"it has both {rivals}. Choose one with {option}.")
        return indexes[0]


def _words(name: str) -> list[str]:
    return _WORD.findall(_CAMEL_HUMP.sub(" ", _UNIT.sub("", name[:200])).lower())
