"""Ordinary point events decoded straight into columns.

This only ever vouches for an event. Whatever it has a doubt about gets NaN for a position, and is
left to the plain rules, which find the reason.
"""

from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import chain
from operator import attrgetter
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import UNSET, Meta, UnsetType

from geowatch.validation.crs import is_wgs84
from geowatch.validation.document import nests_deeper
from geowatch.validation.fields import id_text
from geowatch.validation.geometry.points import NOWHERE, plain_point
from geowatch.validation.grid import Floats
from geowatch.validation.settings import RuleSettings
from geowatch.validation.stamp import ADDED_FIELDS
from geowatch.validation.structs import Wanted, build_struct
from geowatch.validation.times import MAX_EPOCH, MIN_EPOCH, read_time


class _Position(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    lon: float
    lat: float
    height: float = 0
    measure: float = 0


class _Point(msgspec.Struct, gc=False):
    type: Literal["Point"]
    coordinates: _Position
    bbox: None = None
    crs: None = None


_ID = Annotated[str, Meta(min_length=1)] | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
_TIME = str | Annotated[float, Meta(gt=MIN_EPOCH, lt=MAX_EPOCH)]
_PRESENT = str | float | bool | list[Any] | dict[str, Any]
_NO_POINT = _Point("Point", _Position(*NOWHERE))
_lon, _lat = attrgetter("coordinates.lon"), attrgetter("coordinates.lat")


class PointReader:
    """Raises ValueError for field paths that no struct can hold, such as one inside another."""

    def __init__(self, settings: RuleSettings, *, entities: bool, entity_field: str | None) -> None:
        self._settings = settings
        required = settings.required_fields
        wanted = {"crs": Wanted(settings.crs_field, str | int, settings.crs_field in required, 4326)}
        if settings.lon_field and settings.lat_field:
            wanted["lon"] = Wanted(settings.lon_field, float, True, NOWHERE[0])
            wanted["lat"] = Wanted(settings.lat_field, float, True, NOWHERE[1])
        else:
            wanted["geometry"] = Wanted(settings.geometry_field, _Point | str, True, _NO_POINT)
        if settings.ts_field in required:
            wanted["ts"] = Wanted(settings.ts_field, _TIME, True, 0.0)
        if settings.id_field in required or entities:
            wanted["id"] = Wanted(settings.id_field, _ID, settings.id_field in required, None)
        taken = [field.path for field in wanted.values()]
        if entity_field is not None and entity_field != settings.id_field:
            kind = _ID if entity_field in required else _ID | None
            wanted["entity"] = Wanted(entity_field, kind, entity_field in required, None)
            taken.append(entity_field)
        for path in dict.fromkeys(required):
            if path not in taken:
                wanted[f"required {path}"] = Wanted(path, _PRESENT, True, None)
                taken.append(path)
        for name in ADDED_FIELDS:
            wanted[name] = Wanted(name, UnsetType, False, UNSET)
        kind, self._blank, self._get = build_struct(wanted)
        self._decode: Callable[[Any], Any] = msgspec.json.Decoder(kind).decode

    def read(self, values: Sequence[bytes]) -> tuple[list[Any], Floats, Floats]:
        """The decoded events, their longitudes and their latitudes."""
        events = self._decode_all(self._screened(values))
        lons, lats = self._positions(events)
        lons[self._odd_crs(events) + self._odd_times(events)] = np.nan
        return events, lons, lats

    def entities(self, events: list[Any]) -> list[str | None]:
        ids = map(self._get["id"], events)
        if "entity" in self._get:
            own = map(self._get["entity"], events)
            ids = (event if entity is None else entity for entity, event in zip(own, ids, strict=True))  # type: ignore[assignment]
        return [found if type(found) is str else id_text(found) for found in ids]

    def _screened(self, values: Sequence[bytes]) -> Sequence[bytes]:
        """The decoder skips unknown fields without looking at their depth or their encoding."""
        limits = self._settings
        harmless = min(2 * limits.max_depth, limits.max_bytes)
        if max(map(len, values)) <= harmless and all(map(bytes.isascii, values)):
            return values
        return [
            value if (len(value) <= harmless and value.isascii()) or self._is_sound(value) else b""
            for value in values
        ]

    def _is_sound(self, value: bytes) -> bool:
        if len(value) > self._settings.max_bytes or nests_deeper(value, self._settings.max_depth):
            return False
        try:
            value.decode()
        except UnicodeDecodeError:
            return False
        return True

    def _decode_all(self, values: Sequence[bytes]) -> list[Any]:
        events: list[Any] = []
        decoded = map(self._decode, values)
        while True:
            try:
                # `extend` keeps what it got before an error, and `map` goes on after one.
                events.extend(decoded)
            except (ValueError, RecursionError):
                events.append(self._blank)
            else:
                return events

    def _positions(self, events: list[Any]) -> tuple[Floats, Floats]:
        count = len(events)
        if "lon" in self._get:
            lons, lats = map(self._get["lon"], events), map(self._get["lat"], events)
            return np.fromiter(lons, np.float64, count), np.fromiter(lats, np.float64, count)
        places = list(map(self._get["geometry"], events))
        try:
            lons, lats = map(_lon, places), map(_lat, places)
            return np.fromiter(lons, np.float64, count), np.fromiter(lats, np.float64, count)
        except AttributeError:
            pairs = [
                plain_point(place) if type(place) is str else (_lon(place), _lat(place)) for place in places
            ]
            flat = np.fromiter(chain.from_iterable(pairs), np.float64, 2 * count)
            return flat[::2].copy(), flat[1::2].copy()

    def _odd_crs(self, events: list[Any]) -> list[int]:
        column = list(map(self._get["crs"], events))
        odd = {crs for crs in set(column) if not is_wgs84(crs)}
        return [index for index, crs in enumerate(column) if crs in odd] if odd else []

    def _odd_times(self, events: list[Any]) -> list[int]:
        if "ts" not in self._get:
            return []
        odd = []
        parse = datetime.fromisoformat
        for index, time in enumerate(map(self._get["ts"], events)):
            if type(time) is str:
                try:
                    parse(time)
                except ValueError:
                    if read_time(time) is None:
                        odd.append(index)
        return odd
