"""Where an event is, for those who count events and do not judge them."""

from typing import NamedTuple

import numpy as np
import shapely

from geowatch.config.rules import RuleSettings
from geowatch.validation.codecs.json import parse
from geowatch.validation.fields import entity_of, find, is_wgs84
from geowatch.validation.geometry.encodings import place_of
from geowatch.validation.geometry.reading import ParsedGeometry, Position
from geowatch.validation.geometry.shapes import are_ordinary, point_on
from geowatch.validation.geometry.wellknown import NOWHERE, plain_point
from geowatch.validation.rules import InvalidEvent, in_range


class Sighting(NamedTuple):
    lat: float
    lon: float
    entity: str | None
    """The entity's id, else the event's."""


def read_position(
    value: bytes | None, settings: RuleSettings, entity_field: str | None = None
) -> Sighting | None:
    """None where the event has no readable position in WGS 84. Its other fields may be missing."""
    try:
        event = parse(value, settings)
    except InvalidEvent:
        return None
    position = position_of(event, settings)
    return position and Sighting(position[1], position[0], entity_of(event, settings, entity_field))


def position_of(event: object, settings: RuleSettings) -> Position | None:
    """Longitude and latitude of a decoded event. A large or invalid shape counts at its first vertex."""
    if not isinstance(event, dict):
        return None
    crs = find(event, settings.crs_field)
    if crs is not None and not is_wgs84(crs):
        return None
    text = None if settings.lon_field else find(event, settings.geometry_field)
    place = plain_point(text) if isinstance(text, str) else NOWHERE
    if place is NOWHERE:
        place = _read_place(event, settings)
    return place if in_range(*place) else None


def _read_place(event: dict[str, object], settings: RuleSettings) -> Position:
    reading = ParsedGeometry(settings)
    try:
        place = place_of(event, reading)
    except InvalidEvent:
        return NOWHERE
    if reading.crs_faults or not reading.finite:
        return NOWHERE
    if isinstance(place, tuple):
        return place
    if are_ordinary(np.array([place]))[0] and shapely.is_valid(place):
        return point_on(place, valid=True)
    vertices = shapely.get_coordinates(place)[:1].tolist()
    return (vertices[0][0], vertices[0][1]) if vertices else NOWHERE
