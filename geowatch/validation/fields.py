"""Finds an event's fields by path, and checks times, CRS names, ids and required fields."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from geowatch.config.rules import RuleSettings
from geowatch.validation.rules import quoted

MAX_EPOCH = 1e19
"""Nanoseconds up to the year 2286, which is more than a 64-bit integer holds."""
MIN_EPOCH = -1e13
_MAX_SECONDS = 1e11
"""The year 5138. A larger number is in the first of the smaller units that gives a time before it."""
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_EPOCH_TEXT = re.compile(r"-?[0-9]{9,19}(\.[0-9]+)?")
_DEGREES = re.compile(r"[-+]?[0-9]{1,20}(\.[0-9]{1,40})?")
_ORDINAL = re.compile(r"([0-9]{4})-([0-9]{3})(?![0-9])")
# Spellings that `datetime.fromisoformat` refuses, each with its replacement and the time to add afterwards.
_RESPELLINGS = (
    (re.compile(r"\[[\w/+-]+\]$"), "", timedelta()),
    # Go writes the zone's name after the offset, and may add the reading of its monotonic clock.
    (re.compile(r"(?<= [+-][0-9]{4}) ([A-Za-z]{1,6}|[+-][0-9]{2,4})( m=[+-][0-9.]+)?$"), "", timedelta()),
    (re.compile(r" ?(z|Z|UTC|GMT)$"), "Z", timedelta()),
    (re.compile(r" (?=[+-][0-9]{2}:?[0-9]{2}$)"), "", timedelta()),
    (re.compile(r"(?<=[Tt ][0-9]{2}:[0-9]{2}:)60"), "59", timedelta(seconds=1)),
    (re.compile(r"(?<=[Tt ])24(?=:00(:00(\.0+)?)?($|[Z+-]))"), "00", timedelta(days=1)),
)

# 4979 and CRS84h are the same with a height.
_WGS84 = re.compile(
    r"""
    ( epsg::? | srid= | urn:(x-)?ogc:def:crs:epsg:([0-9.]*:)?
    | https?://(www\.)?opengis\.net/(def/crs/epsg/[0-9.]+/ | gml/srs/epsg\.xml\#)
    )? \ ?(4326|4979)
    | ( ogc::? | urn:(x-)?ogc:def:crs:ogc:([0-9.]*:)? | https?://(www\.)?opengis\.net/def/crs/ogc/[0-9.]+/ )?
      crs:?84h?
    | wgs[ _-]?(19)?84
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)


def read_time(value: object) -> datetime | None:
    """Parse ISO 8601, or an epoch time in seconds or a smaller unit. A time without an offset gets none."""
    if type(value) is int or type(value) is float:
        return _from_epoch(value)
    if not isinstance(value, str):
        return None
    if _EPOCH_TEXT.fullmatch(value) and (time := _from_epoch(float(value))):
        return time
    try:
        return datetime.fromisoformat(value)
    except ValueError:
        return _from_rare_iso(value.strip()) if len(value) < 100 else None


def _from_epoch(number: float) -> datetime | None:
    if not MIN_EPOCH < number < MAX_EPOCH:
        return None
    while not -_MAX_SECONDS / 10 < number < _MAX_SECONDS:
        number /= 1000
    return _EPOCH + timedelta(seconds=number)


def _from_rare_iso(text: str) -> datetime | None:
    if not text[:4].isdigit():
        return None
    correction = timedelta()
    for spelling, replacement, difference in _RESPELLINGS:
        text, found = spelling.subn(replacement, text, count=1)
        correction += found * difference
    try:
        if ordinal := _ORDINAL.match(text):
            day = datetime.strptime(ordinal[0], "%Y-%j").date()
            if day.year != int(ordinal[1]):
                return None
            text = day.isoformat() + text[ordinal.end() :]
        return datetime.fromisoformat(text) + correction
    except (ValueError, OverflowError):
        return None


def crs_name(crs: object) -> object:
    """Return the name or code in a `crs` object of GeoJSON before RFC 7946. Other values are unchanged."""
    if isinstance(crs, dict) and isinstance(properties := crs.get("properties"), dict):
        return properties.get("name") or properties.get("code") or properties.get("href")
    return crs


def is_wgs84(crs: object) -> bool:
    name = crs_name(crs)
    if isinstance(name, str):
        return _WGS84.fullmatch(name.strip()) is not None
    return name in (4326, 4979)


def other_crs(what: str, crs: object) -> str:
    return f"{what} is {quoted(crs_name(crs))}, not WGS 84 longitude and latitude (EPSG:4326)"


def find(event: Any, path: str, missing: object = None) -> Any:
    """Return the value at a dotted path."""
    for name in path.split("."):
        if type(event) is not dict or name not in event:
            return missing
        event = event[name]
    return event


def is_number(value: object) -> bool:
    """Return whether this is a JSON number. `true` is not, although Python treats it as an int."""
    return type(value) is float or type(value) is int


def as_degrees(value: object) -> object:
    """Return the number in a text such as `"48.85"`. Any other value is unchanged."""
    return float(value) if type(value) is str and _DEGREES.fullmatch(value) else value


def id_text(value: object) -> str | None:
    """Return an id as the text that is hashed, or None if the value cannot be an id."""
    if type(value) is int:
        return str(value)
    return value if isinstance(value, str) and value else None


def entity_of(event: Any, settings: RuleSettings, entity_field: str | None) -> str | None:
    """Return the entity id, else the event id."""
    entity = id_text(find(event, entity_field)) if entity_field else None
    return entity or id_text(find(event, settings.id_field))


Kind = tuple[Callable[[object], object], str]
"""A test of a field's value, and the words for a valid one."""
_ID: Kind = (id_text, "a non-empty string or an integer")
_TIME: Kind = (read_time, "a time (ISO 8601, or an epoch time)")
_NUMBER: Kind = (is_number, "a number")
_QUOTED_NUMBER: Kind = (lambda value: is_number(as_degrees(value)), "a number, or a number in quotes")
_CRS: Kind = (lambda value: type(value) in (str, int, float, dict), "the name or code of a CRS")
_GEOMETRY: Kind = (lambda value: type(value) in (str, dict), "a GeoJSON object, or WKT or WKB as text")
_ANYTHING: Kind = (lambda _: True, "")


class RequiredFields:
    """Checks the required fields."""

    def __init__(self, settings: RuleSettings) -> None:
        kinds = {settings.id_field: _ID, settings.ts_field: _TIME, settings.crs_field: _CRS}
        number = _QUOTED_NUMBER if settings.quoted_degrees else _NUMBER
        kinds |= dict.fromkeys(settings.place_fields, number if settings.lon_field else _GEOMETRY)
        self._required = [(path, *kinds.get(path, _ANYTHING)) for path in settings.required_fields]

    def first_error(self, event: dict[str, Any]) -> str | None:
        """Describe the first required field that is missing or invalid."""
        for path, is_valid, kind in self._required:
            value = find(event, path, ...)
            if value is ... or value is None:
                return f"the required field {quoted(path)} is {'null' if value is None else 'missing'}"
            if not is_valid(value):
                quoted_number = is_valid is is_number and is_number(as_degrees(value))
                hint = "; quoted_degrees = true accepts it" if quoted_number else ""
                return f"the field {quoted(path)} is {quoted(value)}, not {kind}{hint}"
        return None
