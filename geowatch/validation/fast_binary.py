"""The fast path for Avro and Protobuf: checks point events by the columns that their codec reads.

Like the fast path for JSON, it never rejects an event. One that it cannot accept gets NaN as its position.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import repeat
from math import nan
from typing import Any

import numpy as np

from geowatch.config.rules import RuleSettings
from geowatch.validation.areas.index import Floats
from geowatch.validation.codecs.codec import Codec, Columns, Placeholder, WantedPaths, bytes_text
from geowatch.validation.fast import Points, split_pairs
from geowatch.validation.fields import MAX_EPOCH, as_degrees, is_number, is_wgs84, read_time
from geowatch.validation.geometry.wellknown import NO_POSITION, binary_point, plain_point, wkb_point

_MEMBERS = ("type", "coordinates", "bbox", "crs", "wkb", "srid")
"""The members of a geometry that is an object: GeoJSON's and Debezium's."""


class BinaryPointReader:
    def __init__(self, settings: RuleSettings, *, entities: bool, entity_field: str | None) -> None:
        self._settings = settings
        self._id_paths = [path for path in (entity_field, settings.id_field) if path] if entities else []
        needed = {settings.crs_field, settings.ts_field, *settings.place_fields, *self._id_paths}
        if not settings.lon_field:
            needed |= {f"{settings.geometry_field}.{member}" for member in _MEMBERS}
        required = frozenset(settings.required_fields)
        self._paths = WantedPaths(required | needed, required - needed)

    def read(self, codec: Codec, values: Sequence[bytes], start: int) -> Points:
        columns = codec.columns(values, start, self._paths, self._settings)
        count = len(values)
        lons, lats = self._positions(columns, count)
        lons[list(self._invalid_rows(columns, count))] = nan
        entities: list[Any] = [None] * count
        for path in reversed(self._id_paths):
            if path in columns:
                ids = _id_texts(columns[path])
                lons[_rows_of(ids, Placeholder.OTHER)] = nan
                entities = (
                    ids if all(ids) else [own or other for own, other in zip(ids, entities, strict=True)]
                )
        return Points(lons, lats, entities)

    def _positions(self, columns: Columns, count: int) -> tuple[Floats, Floats]:
        settings = self._settings
        if not all(path in columns for path in settings.place_fields):
            return np.full(count, nan), np.full(count, nan)
        if settings.lon_field and settings.lat_field:
            return self._degrees(columns[settings.lon_field]), self._degrees(columns[settings.lat_field])
        geometries = columns[settings.geometry_field]
        members = [columns.get(f"{settings.geometry_field}.{member}") for member in _MEMBERS]
        kinds, pairs, *others = members
        if kinds and pairs and not any(others) and kinds.count("Point") + kinds.count(None) == count:
            # Every geometry is a GeoJSON point, or has no type.
            points = np.array([pair if type(pair) is complex else nan for pair in pairs], np.complex128)
            points[_rows_of(kinds, None)] = nan
            return points.real.copy(), points.imag.copy()
        return split_pairs(map(_point, geometries, *(member or repeat(None) for member in members)), count)

    def _degrees(self, column: list[Any]) -> Floats:
        if self._settings.quoted_degrees:
            column = list(map(as_degrees, column))
        # Integers go to the reference path only if they are too large to be degrees.
        numbers = [
            value if type(value) is float or (type(value) is int and abs(value) <= 360) else nan
            for value in column
        ]
        return np.array(numbers, np.float64)

    def _invalid_rows(self, columns: Columns, count: int) -> Iterable[int]:
        settings = self._settings
        for path in settings.required_fields:
            column = columns.get(path)
            if column is None:
                yield from range(count)
                return
            if path == settings.id_field:
                yield from _invalid_ids(column)
            if path == settings.ts_field:
                yield from _invalid_times(column)
            elif path != settings.id_field and path not in settings.place_fields:
                yield from _rows_of(column, None)
        column = columns.get(settings.crs_field, [])
        invalid = {crs for crs in set(column) if crs is not None and not is_wgs84(crs)}
        if invalid:
            yield from [row for row, crs in enumerate(column) if crs in invalid]


def _rows_of(column: list[Any], wanted: object) -> list[int]:
    return [row for row, value in enumerate(column) if value is wanted]


def _point(
    geometry: Any, kind: Any, coordinates: Any, bbox: Any, crs: Any, wkb: Any, srid: Any
) -> tuple[float, float]:
    """Return the position of a geometry that is a simple point, else `NO_POSITION`."""
    if kind == "Point":
        is_simple = type(coordinates) is complex and bbox is None and crs is None
        return (coordinates.real, coordinates.imag) if is_simple else NO_POSITION
    if type(geometry) is bytes:
        return wkb_point(geometry)
    if type(geometry) is str:
        return plain_point(geometry)
    if kind is None and srid in (None, 0, 4326):
        if type(wkb) is bytes:
            return wkb_point(wkb)
        if type(wkb) is str:
            return binary_point(wkb)
    return NO_POSITION


def _id_texts(column: list[Any]) -> list[Any]:
    """Return each id as text. It is empty or None if absent, and `OTHER` if only the reference path knows."""
    return [value if type(value) is str else _id_text(value) for value in column]


def _id_text(value: Any) -> Any:
    if type(value) is int:
        return str(value)
    if type(value) is bytes:
        return bytes_text(value)
    return None if value is None else Placeholder.OTHER


def _invalid_ids(column: list[Any]) -> list[int]:
    valid = Placeholder.TEXT
    return [
        row
        for row, value in enumerate(column)
        if value is not valid and not (type(value) is int or (type(value) in (str, bytes) and value))
    ]


def _invalid_times(column: list[Any]) -> list[int]:
    valid = Placeholder.TIME
    return [
        row
        for row, value in enumerate(column)
        if value is not valid and not (type(value) is int and 0 <= value < MAX_EPOCH) and not _is_time(value)
    ]


def _is_time(value: Any) -> bool:
    if type(value) is str:
        try:
            return bool(datetime.fromisoformat(value))
        except ValueError:
            pass
    return (type(value) is str or is_number(value)) and read_time(value) is not None
