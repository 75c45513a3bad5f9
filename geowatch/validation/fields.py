"""An event's fields: finding them by path, and the kinds they must have."""

from collections.abc import Callable
from typing import Any

from geowatch.validation.rules import quoted
from geowatch.validation.settings import RuleSettings
from geowatch.validation.times import read_time

Kind = tuple[Callable[[object], object], str]


def find(event: Any, path: str, missing: object = None) -> Any:
    """The value at a dotted path."""
    for name in path.split("."):
        if type(event) is not dict or name not in event:
            return missing
        event = event[name]
    return event


def is_number(value: object) -> bool:
    """JSON's `true` is not one, though Python counts it as an int."""
    return type(value) is float or type(value) is int


def id_text(value: object) -> str | None:
    """An id as the text that is hashed; None for what cannot be an id."""
    if type(value) is int:
        return str(value)
    return value if isinstance(value, str) and value else None


def entity_of(event: Any, settings: RuleSettings, entity_field: str | None) -> str | None:
    """The entity's id, else the event's."""
    entity = id_text(find(event, entity_field)) if entity_field else None
    return entity or id_text(find(event, settings.id_field))


_ID: Kind = (id_text, "a non-empty string or an integer")
_TIME: Kind = (read_time, "a time (ISO 8601, or epoch seconds or milliseconds)")
_CRS: Kind = (lambda value: type(value) in (str, int, float, dict), "the name or code of a CRS")
_GEOMETRY: Kind = (lambda value: type(value) in (str, dict), "a GeoJSON object, or WKT or WKB as text")
_NUMBER: Kind = (is_number, "a number")
_ANYTHING: Kind = (lambda _: True, "")


class Schema:
    """The required fields."""

    def __init__(self, settings: RuleSettings) -> None:
        kinds = {settings.id_field: _ID, settings.ts_field: _TIME, settings.crs_field: _CRS}
        kinds |= dict.fromkeys(settings.place_fields, _NUMBER if settings.lon_field else _GEOMETRY)
        self._required = [(path, *kinds.get(path, _ANYTHING)) for path in settings.required_fields]

    def fault(self, event: dict[str, Any]) -> str | None:
        """What is wrong with the first field that does not fit."""
        for path, fits, kind in self._required:
            value = find(event, path, ...)
            if value is ... or value is None:
                return f"the required field {quoted(path)} is {'null' if value is None else 'missing'}"
            if not fits(value):
                return f"the field {quoted(path)} is {quoted(value)}, not {kind}"
        return None
