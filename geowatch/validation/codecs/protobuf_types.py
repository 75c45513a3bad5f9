"""Converts Protobuf messages to plain data. Field names are those of the `.proto` file."""

from functools import lru_cache
from typing import Any

from geowatch.config.rules import RuleSettings
from geowatch.validation.codecs.codec import END_SECOND, FIRST_SECOND, bytes_text, time_text

VARINT, FIXED64, SIZED, START_GROUP, END_GROUP, FIXED32 = range(6)
"""The wire types."""

TIMESTAMP = "google.protobuf.Timestamp"
WRAPPERS = frozenset(
    f"google.protobuf.{kind}Value"
    for kind in ("Double", "Float", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String", "Bytes")
)
_DECIMAL = "confluent.type.Decimal"
_STRUCT, _LIST, _VALUE = (f"google.protobuf.{name}" for name in ("Struct", "ListValue", "Value"))
_CONVERTED = WRAPPERS | {TIMESTAMP, _DECIMAL, _STRUCT, _LIST, _VALUE}
_MAX_DECIMAL_BYTES, _MAX_SCALE = 64, 300


def is_converted(descriptor: Any) -> bool:
    """Return whether messages of this type become something other than an object of their fields."""
    return descriptor.full_name in _CONVERTED


def is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def has_implicit_zero(field: Any) -> bool:
    """Return whether this is a number, boolean or enum of which 0 and unset are the same, as in proto3."""
    is_text = field.type in (field.TYPE_STRING, field.TYPE_BYTES)
    return not (field.has_presence or field.is_repeated or is_text)


def to_plain(message: Any) -> Any:
    """An unset field is left out, unless it cannot be told from a zero."""
    descriptor = message.DESCRIPTOR
    fields = dict(_zeros(descriptor))
    for field, value in message.ListFields():
        if not field.is_extension:
            fields[field.name] = _plain_field(field, value)
    return _converted(descriptor.full_name, message, fields) if is_converted(descriptor) else fields


@lru_cache(maxsize=4096)
def _zeros(descriptor: Any) -> dict[str, Any]:
    fields = filter(has_implicit_zero, descriptor.fields)
    return {field.name: plain_value(field, field.default_value) for field in fields}


def _plain_field(field: Any, value: Any) -> Any:
    if not field.is_repeated:
        return plain_value(field, value)
    if is_map(field):
        items = field.message_type.fields_by_name["value"]
        return {_key_text(key): plain_value(items, value[key]) for key in sorted(value, key=repr)}
    return [plain_value(field, item) for item in value]


def _key_text(key: Any) -> str:
    return str(key).lower() if type(key) is bool else bytes_text(key) if type(key) is bytes else str(key)


def plain_value(field: Any, value: Any) -> Any:
    if field.message_type:
        return to_plain(value)
    if field.enum_type:
        known = field.enum_type.values_by_number.get(value)
        return known.name if known else value
    return bytes_text(value) if type(value) is bytes else value


def _converted(name: str, message: Any, fields: dict[str, Any]) -> Any:
    """Convert a well-known type. An invalid value stays an object of its fields."""
    if name == TIMESTAMP:
        valid = FIRST_SECOND <= message.seconds < END_SECOND and 0 <= message.nanos < 10**9
        return time_text(message.seconds, message.nanos) + "Z" if valid else fields
    if name == _DECIMAL:
        if len(message.value) > _MAX_DECIMAL_BYTES or not 0 <= message.scale <= _MAX_SCALE:
            return fields
        unscaled = int.from_bytes(message.value, signed=True)
        return unscaled / 10**message.scale if message.scale else unscaled
    if name == _STRUCT:
        return fields.get("fields", {})
    if name == _LIST:
        return fields.get("values", [])
    if name == _VALUE:
        return next((value for kind, value in fields.items() if kind != "null_value"), None)
    return fields.get("value", "")


def never_zero(settings: RuleSettings) -> tuple[tuple[str, ...], ...]:
    """Return the groups of paths that count as unset if all in the group are an implicit zero."""
    return (settings.ts_field,), (settings.crs_field,), settings.place_fields


def unset_paths(message: Any, settings: RuleSettings) -> list[str]:
    """Return the paths of the time, the CRS and the position, where they are only an implicit zero.

    A producer that sets no position sends the same bytes as one that sets (0, 0). One ordinate of 0 is real.
    """
    groups = never_zero(settings)
    return [
        path for group in groups if all(_is_implicit_zero(message, path) for path in group) for path in group
    ]


def _is_implicit_zero(message: Any, path: str) -> bool:
    name, _, rest = path.partition(".")
    field = message.DESCRIPTOR.fields_by_name.get(name)
    if field is None or is_converted(message.DESCRIPTOR):
        return False
    if not rest:
        return has_implicit_zero(field) and getattr(message, name) == 0
    is_message = field.message_type and not field.is_repeated
    return bool(is_message and message.HasField(name) and _is_implicit_zero(getattr(message, name), rest))
