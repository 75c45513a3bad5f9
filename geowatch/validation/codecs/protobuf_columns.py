"""The fast path for Protobuf: reads only the wanted fields of parsed messages, one field at a time."""

from collections.abc import Collection
from operator import attrgetter, methodcaller
from typing import Any

from geowatch.config.rules import RuleSettings
from geowatch.validation.codecs.codec import Columns, Placeholder
from geowatch.validation.codecs.protobuf_types import (
    TIMESTAMP,
    WRAPPERS,
    has_implicit_zero,
    is_converted,
    is_map,
    is_time,
    never_zero,
    to_plain,
)


class _NoFastPath(Exception):
    """A path leads into a map or a Struct, whose keys the schema does not give."""


def read_columns(messages: list[Any], paths: Collection[str], settings: RuleSettings) -> Columns:
    """Read messages of one type. The result has the same paths for all messages of that type."""
    reader = _ColumnReader(messages, {path for group in never_zero(settings) for path in group})
    try:
        return {path: column for path in paths if (column := reader.column(path)) is not None}
    except _NoFastPath:
        return {}


class _ColumnReader:
    def __init__(self, messages: list[Any], never_zero: set[str]) -> None:
        self._descriptor = messages[0].DESCRIPTOR
        self._never_zero = never_zero
        self._nested: dict[tuple[str, ...], list[Any]] = {(): messages}
        """The nested messages at each path. An unset one reads as an empty message."""

    def column(self, path: str) -> list[Any] | None:
        """Return None if the type has no such field."""
        names = tuple(path.split("."))
        field = self._field(names)
        if field is None:
            return None
        if field.is_repeated:
            return _repeated(field, self._values(names))
        if field.message_type:
            return self._messages(field, names)
        values = self._values(names)
        default = field.default_value
        rows = [row for row, value in enumerate(values) if value == default] if default in values else []
        if field.enum_type:
            symbols = {number: value.name for number, value in field.enum_type.values_by_number.items()}
            values = [symbols.get(value, value) for value in values]
        else:
            values = values.copy()
        for row in rows:
            if not self._is_present(field, names, row):
                values[row] = None
            elif path in self._never_zero and has_implicit_zero(field):
                values[row] = Placeholder.OTHER
        return values

    def _field(self, names: tuple[str, ...]) -> Any:
        descriptor, field = self._descriptor, None
        for name in names:
            if (field and is_map(field)) or (descriptor and is_converted(descriptor)):
                if descriptor.full_name in WRAPPERS:
                    return None
                raise _NoFastPath
            if descriptor is None or (field and field.is_repeated) or name not in descriptor.fields_by_name:
                return None
            field = descriptor.fields_by_name[name]
            descriptor = field.message_type
        return field

    def _values(self, names: tuple[str, ...]) -> list[Any]:
        if names not in self._nested:
            self._nested[names] = list(map(attrgetter(names[-1]), self._values(names[:-1])))
        return self._nested[names]

    def _is_present(self, field: Any, names: tuple[str, ...], row: int) -> bool:
        """Return whether a field that has its default value is in the plain data."""
        if field.has_presence:
            return bool(self._values(names[:-1])[row].HasField(names[-1]))
        parent_is_set = len(names) == 1 or self._values(names[:-2])[row].HasField(names[-2])
        return bool(parent_is_set and has_implicit_zero(field))

    def _messages(self, field: Any, names: tuple[str, ...]) -> list[Any]:
        holders = self._values(names[:-1])
        present = map(methodcaller("HasField", field.name), holders)
        if not is_converted(field.message_type):
            return [Placeholder.OTHER if is_set else None for is_set in present]
        if field.message_type.full_name == TIMESTAMP:
            return _timestamps(holders, field.name)
        pairs = zip(present, self._values(names), strict=True)
        if field.message_type.full_name in WRAPPERS:
            return [wrapper.value if is_set else None for is_set, wrapper in pairs]
        plain = [to_plain(message) if is_set else None for is_set, message in pairs]
        return [Placeholder.OTHER if type(value) in (dict, list) else value for value in plain]


def _timestamps(holders: list[Any], name: str) -> list[Any]:
    messages = list(map(attrgetter(name), holders))
    seconds, nanos = list(map(attrgetter("seconds"), messages)), list(map(attrgetter("nanos"), messages))
    all_valid = is_time(min(seconds), min(nanos)) and is_time(max(seconds), max(nanos))
    column: list[Any] = [Placeholder.TIME] * len(holders)
    if not all_valid:
        column = [Placeholder.TIME if valid else Placeholder.OTHER for valid in map(is_time, seconds, nanos)]
    if 0 in seconds:
        for row in [row for row, second in enumerate(seconds) if not second]:
            if not holders[row].HasField(name):
                column[row] = None
    return column


def _repeated(field: Any, containers: list[Any]) -> list[Any]:
    has_pairs = field.type in (field.TYPE_DOUBLE, field.TYPE_FLOAT)
    return [
        (items[0], items[1]) if has_pairs and size == 2 else Placeholder.OTHER if size else None
        for items, size in zip(containers, map(len, containers), strict=True)
    ]
