"""The fast path for GeoJSON lines and polygons: builds the geometries of many events in one call.

Like the fast path for points, it never rejects an event. One that it cannot accept gets no geometry.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Annotated, Any

import msgspec
import numpy as np
import shapely
from msgspec import Meta
from numpy.typing import NDArray

from geowatch.config.rules import RuleSettings
from geowatch.validation.fast import FieldDecoder, split_pairs
from geowatch.validation.geometry.shapes import SMALL

_Path = list[tuple[float, float]]


class _Shape(msgspec.Struct, gc=False, frozen=True, kw_only=True):
    bbox: None = None
    crs: None = None


class _Line(_Shape, tag="LineString", frozen=True):
    coordinates: Annotated[_Path, Meta(min_length=2, max_length=SMALL)]


class _Polygon(_Shape, tag="Polygon", frozen=True):
    coordinates: Annotated[
        list[Annotated[_Path, Meta(min_length=4, max_length=SMALL)]],
        Meta(min_length=1, max_length=SMALL // 4),
    ]


class ShapeReader:
    """Decodes lines and polygons. It raises ValueError for conflicting field paths."""

    def __init__(self, settings: RuleSettings, *, entities: bool, entity_field: str | None) -> None:
        self._max_vertices = settings.max_vertices
        self._decoder = FieldDecoder(settings, entities, entity_field, _Line | _Polygon)

    def read(self, values: Sequence[bytes]) -> tuple[NDArray[Any], list[str | None]]:
        """Return each event's geometry or None, and its entity."""
        decoder = self._decoder
        events = decoder.decode_all(values)
        lines: dict[int, _Path] = {}
        polygons: dict[int, list[_Path]] = {}
        for row, shape in enumerate(map(decoder.get["geometry"], events)):
            if type(shape) is _Line:
                lines[row] = shape.coordinates
            elif type(shape) is _Polygon and all(ring[0] == ring[-1] for ring in shape.coordinates):
                polygons[row] = shape.coordinates
        geometries = np.full(len(values), None)
        if lines:
            vertices, owners = _flatten(list(lines.values()))
            geometries[list(lines)] = shapely.linestrings(vertices, indices=owners)
        if polygons:
            vertices, owners = _flatten(list(chain.from_iterable(polygons.values())))
            rings: Any = shapely.linearrings(vertices, indices=owners)
            geometries[list(polygons)] = shapely.polygons(rings, indices=_owners(list(polygons.values())))
        if lines or polygons:
            geometries[decoder.invalid_rows(events)] = None
            geometries[shapely.get_num_coordinates(geometries) > self._max_vertices] = None
        return geometries, decoder.entities(events)


def _flatten(paths: list[_Path]) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """Return all vertices, and the index of the path of each."""
    owners = _owners(paths)
    return np.column_stack(split_pairs(chain.from_iterable(paths), len(owners))), owners


def _owners(lists: Sequence[Sequence[object]]) -> NDArray[np.intp]:
    return np.repeat(np.arange(len(lists)), list(map(len, lists)))
