"""Looks up Avro types, and converts bytes and logical types to plain data and back."""

import base64
import math
from datetime import date, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from geowatch.validation.codecs.codec import (
    END_SECOND,
    FIRST_SECOND,
    bytes_text,
    epoch_nanoseconds,
    time_text,
)

NamedTypes = dict[str, Any]

FIXED_SIZES = {"null": 0, "boolean": 1, "float": 4, "double": 8}

CONVERTED = "geowatch"
"""The logical type that makes fastavro call `to_plain` and `from_plain`. Its own readers give objects that
JSON does not have, and fail on a time after the year 9999."""
CONVERTED_KINDS = ("int", "long", "bytes", "fixed")

_PER_SECOND = {"millis": 10**3, "micros": 10**6, "nanos": 10**9}
TIMESTAMPS = {
    f"{local}timestamp-{unit}": count for unit, count in _PER_SECOND.items() for local in ("", "local-")
}
"""The number of units in a second, for each logical type of timestamp."""
_TIMES_OF_DAY = {f"time-{unit}": count for unit, count in _PER_SECOND.items()}
_DAY_SECONDS = 86_400
_MAX_DECIMAL_BYTES, _MAX_SCALE = 64, 300


def kind_of(schema: Any, named: NamedTypes) -> tuple[str, Any]:
    """Return the kind of a parsed type, such as `long`, `record` or `union`, and its definition."""
    if type(schema) is str:
        if schema not in named:
            return schema, schema
        schema = named[schema]
    return ("union" if type(schema) is list else schema["type"]), schema


def marked(schema: Any) -> Any:
    """Return a schema whose bytes and logical types are marked as `CONVERTED`. `meaning` keeps the type.

    Defaults are replaced: reading does not use them, and registries accept some that fastavro refuses.
    """
    if isinstance(schema, list):
        return [marked(branch) for branch in schema]
    if not isinstance(schema, dict):
        return marked({"type": schema}) if schema == "bytes" else schema
    kind, meaning = schema["type"], schema.get("logicalType")
    if not isinstance(kind, str):
        return marked(kind)
    result = {key: value for key, value in schema.items() if key not in ("logicalType", "default")}
    result |= {key: marked(schema[key]) for key in ("items", "values") if key in schema}
    if "fields" in schema:
        result["fields"] = [_marked_field(field) for field in schema["fields"]]
    if kind == "fixed" and (type(schema["size"]) is not int or not 0 <= schema["size"] < 2**31):
        raise ValueError("the size of a fixed type is not a number of bytes")
    if kind in ("bytes", "fixed") or (kind in CONVERTED_KINDS and meaning):
        result |= {"logicalType": CONVERTED, "meaning": str(meaning or "")}
    return result


def _marked_field(field: dict[str, Any]) -> dict[str, Any]:
    nullable = isinstance(field["type"], list) and "null" in field["type"]
    return {"name": field["name"], "type": marked(field["type"])} | ({"default": None} if nullable else {})


def to_plain(value: int | bytes, schema: Any, _reader_schema: Any = None) -> Any:
    """Convert a value of a `CONVERTED` type. A time that is out of range becomes `{type: number}`."""
    meaning = schema["meaning"]
    if isinstance(value, bytes):
        if meaning == "decimal" and len(value) <= _MAX_DECIMAL_BYTES:
            unscaled, scale = int.from_bytes(value, signed=True), _scale(schema)
            return unscaled / 10**scale if scale else unscaled
        return str(UUID(bytes=value)) if meaning == "uuid" and len(value) == 16 else bytes_text(value)
    if per_second := TIMESTAMPS.get(meaning):
        zone = "" if meaning.startswith("local") else "Z"
        return _time_text(value, per_second) + zone if is_time(value, per_second) else {meaning: value}
    if per_second := _TIMES_OF_DAY.get(meaning):
        in_range = 0 <= value < _DAY_SECONDS * per_second
        return _time_text(value, per_second).partition("T")[2] if in_range else {meaning: value}
    if meaning == "date":
        seconds = value * _DAY_SECONDS
        return _time_text(seconds, 1).partition("T")[0] if is_time(seconds, 1) else {meaning: value}
    return value


def is_time(value: Any, per_second: int) -> Any:
    """Return whether a number, or each in an array, is a time in the years 1 to 9999."""
    seconds = value // per_second
    return (seconds >= FIRST_SECOND) & (seconds < END_SECOND)


def _time_text(value: int, per_second: int) -> str:
    seconds, rest = divmod(value, per_second)
    return time_text(seconds, rest * (10**9 // per_second))


def _scale(schema: Any) -> int:
    scale = schema.get("scale", 0)
    return scale if type(scale) is int and 0 <= scale <= _MAX_SCALE else 0


def from_plain(value: Any, schema: Any) -> Any:
    """Undo `to_plain`. A value of another kind is unchanged, so fastavro tries a union's next branch."""
    meaning = schema["meaning"]
    try:
        if schema["type"] in ("bytes", "fixed"):
            return _to_bytes(value, schema)
        if isinstance(value, dict):
            return value.get(meaning, value)
        if isinstance(value, str):
            if per_second := TIMESTAMPS.get(meaning):
                return epoch_nanoseconds(value) * per_second // 10**9
            if per_second := _TIMES_OF_DAY.get(meaning):
                return epoch_nanoseconds(f"1970-01-01T{time.fromisoformat(value)}") * per_second // 10**9
            if meaning == "date":
                return (date.fromisoformat(value) - date(1970, 1, 1)).days
    except (ValueError, OverflowError):
        pass
    return value


def _to_bytes(value: Any, schema: Any) -> Any:
    if schema["meaning"] == "decimal":
        if type(value) not in (int, float) or not math.isfinite(value):
            return value
        unscaled = round(Decimal(repr(value)).scaleb(_scale(schema)))
        size = schema.get("size") or (max(unscaled, ~unscaled).bit_length() + 8) // 8
        return unscaled.to_bytes(size, signed=True)
    if not isinstance(value, str):
        return value
    return UUID(value).bytes if schema["meaning"] == "uuid" else base64.b64decode(value, validate=True)
