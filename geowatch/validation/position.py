"""Reads an event's position without validating it, for code that only counts events."""

from typing import NamedTuple

import numpy as np
import shapely

from geowatch.config.rules import RuleSettings
from geowatch.validation.codecs.json import parse
from geowatch.validation.fields import entity_of, find, is_wgs84
from geowatch.validation.geometry.encodings import place_of
from geowatch.validation.geometry.reading import ParsedGeometry, Position
from geowatch.validation.geometry.shapes import are_small_and_simple, point_on
from geowatch.validation.geometry.wellknown import NO_POSITION, plain_point
from geowatch.validation.rules import InvalidEvent, in_range


class Sighting(NamedTuple):
    """An event's position and entity."""

    lat: float
    lon: float
    entity: str | None
    """The entity's id, else the event's."""


def read_position(
    value: bytes | None, settings: RuleSettings, entity_field: str | None = None
) -> Sighting | None:
    """Return the position, or None if there is no readable one in WGS 84. Other fields may be missing."""
    try:
        event = parse(value, settings)
    except InvalidEvent:
        return None
    position = position_of(event, settings)
    return position and Sighting(position[1], position[0], entity_of(event, settings, entity_field))


def position_of(event: object, settings: RuleSettings) -> Position | None:
    """Return a decoded event's longitude and latitude. A large or invalid shape gives its first vertex."""
    if not isinstance(event, dict):
        return None
    crs = find(event, settings.crs_field)
    if crs is not None and not is_wgs84(crs):
        return None
    text = None if settings.lon_field else find(event, settings.geometry_field)
    place = plain_point(text) if isinstance(text, str) else NO_POSITION
    if place is NO_POSITION:
        place = _read_place(event, settings)
    return place if in_range(*place) else None


def _read_place(event: dict[str, object], settings: RuleSettings) -> Position:
    parsed = ParsedGeometry(settings)
    try:
        place = place_of(event, parsed)
    except InvalidEvent:
        return NO_POSITION
    if parsed.crs_errors or not parsed.finite:
        return NO_POSITION
    if isinstance(place, tuple):
        return place
    if are_small_and_simple(np.array([place]))[0] and shapely.is_valid(place):
        return point_on(place, valid=True)
    vertices = shapely.get_coordinates(place)[:1].tolist()
    return (vertices[0][0], vertices[0][1]) if vertices else NO_POSITION
