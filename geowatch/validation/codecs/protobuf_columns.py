"""The fast path for Protobuf: reads the wire format of a whole batch, one field at a time.

Parsing each record into a message, and reading its attributes, takes several times as long.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field

from geowatch.config.rules import RuleSettings
from geowatch.validation.codecs.codec import (
    END_SECOND,
    FIRST_SECOND,
    MAX_VALUES,
    Columns,
    Placeholder,
    WantedPaths,
)
from geowatch.validation.codecs.columns import MAX_ITEMS, MAX_STEPS, ColumnReader, Ints, unzigzag
from geowatch.validation.codecs.protobuf_types import (
    FIXED32,
    FIXED64,
    SIZED,
    TIMESTAMP,
    VARINT,
    WRAPPERS,
    has_implicit_zero,
    is_converted,
    is_map,
    never_zero,
    plain_value,
)

_FIXED_TYPES = {
    Field.TYPE_DOUBLE: "<f8",
    Field.TYPE_FIXED64: "<u8",
    Field.TYPE_SFIXED64: "<i8",
    Field.TYPE_FLOAT: "<f4",
    Field.TYPE_FIXED32: "<u4",
    Field.TYPE_SFIXED32: "<i4",
}
_FIXED_SIZES = {FIXED64: 8, FIXED32: 4}
_SIZED_TYPES = (Field.TYPE_STRING, Field.TYPE_BYTES, Field.TYPE_MESSAGE)
_TIMESTAMP_RANGES = {"seconds": (FIRST_SECOND, END_SECOND), "nanos": (0, 10**9)}
_MAX_DEPTH = 30
_MAX_PREFIX_BYTES = 4
"""The longest tag or length. The parser has limits of its own for longer ones."""
_END = 1 << 40
"""Stands for the tag of a message that has no more fields. It is larger than any real tag."""


class ProtobufColumnReader(ColumnReader):
    def __init__(self, values: Sequence[bytes], start: int, paths: WantedPaths, limits: RuleSettings) -> None:
        super().__init__(values, start, paths)
        self._max_depth = min(limits.max_depth, _MAX_DEPTH)
        self._never_zero = {path for group in never_zero(limits) for path in group}
        self._values = 0

    def read(self, descriptor: Any) -> Columns:
        if is_converted(descriptor):
            return {}
        rows = np.flatnonzero(~self._skipped)
        self._message(descriptor, rows, self._starts[rows], self._ends[rows], "", 1)
        return self._result()

    def _message(
        self, descriptor: Any, rows: Ints, at: Ints, ends: Ints, path: str | None, depth: int
    ) -> None:
        """Read one message of each record. The lowest tag goes first, so that records stay in step."""
        self._values += len(descriptor.fields) + 1
        if depth > self._max_depth or self._values > MAX_VALUES:
            self._skip(rows)
            return
        paths = self._start_message(descriptor, rows, path)
        is_set: defaultdict[Any, Any] = defaultdict(lambda: np.zeros(len(rows), bool))
        tags, at = self._tags(rows, at, ends)
        for _ in range(2 * len(descriptor.fields) + MAX_ITEMS):
            self._steps += 1
            tag = int(tags.min(initial=_END))
            if tag == _END or self._steps > MAX_STEPS:
                break
            chosen = np.flatnonzero(tags == tag)
            own, field = rows[chosen], descriptor.fields_by_number.get(tag >> 3)
            if field is None:
                end = self._unknown_field(descriptor, tag, own, at[chosen])
            else:
                inner = paths.get(field.name)
                if not field.is_repeated or (inner in self._paths and field.type == Field.TYPE_DOUBLE):
                    # A second value replaces the first, or is merged with it.
                    earlier = is_set[field.containing_oneof or field]
                    self._skip(own[earlier[chosen]])
                    earlier[chosen] = True
                end = self._field(field, tag & 7, own, at[chosen], inner, depth)
            tags[chosen], at[chosen] = self._tags(own, end, ends[chosen])
        self._skip(rows[tags != _END])

    def _start_message(self, descriptor: Any, rows: Ints, path: str | None) -> dict[str, str]:
        """Store what the messages are if they have no fields, and return the path of each field."""
        if path is None or not (path in self._paths or self._leads_inside(path)):
            return {}
        if descriptor.full_name in WRAPPERS:
            self._store(path, rows, np.array([descriptor.fields[0].default_value], object))
            return {"value": path}
        if descriptor.full_name == TIMESTAMP:
            self._store(path, rows, Placeholder.TIME)
            return {}
        if is_converted(descriptor):
            self._skip(rows)
        if path in self._paths:
            self._store(path, rows, Placeholder.OTHER)
        paths = {field.name: f"{path}.{field.name}" if path else field.name for field in descriptor.fields}
        for name, inner in paths.items():
            field = descriptor.fields_by_name[name]
            if inner in self._paths and inner not in self._never_zero and has_implicit_zero(field):
                self._store(inner, rows, np.array([plain_value(field, field.default_value)], object))
        return paths

    def _tags(self, rows: Ints, at: Ints, ends: Ints) -> tuple[Ints, Ints]:
        self._skip(rows[at > ends])
        tags, at = np.full(len(rows), _END), at.copy()
        left = np.flatnonzero((at < ends) & ~self._skipped[rows])
        tags[left], at[left] = self._prefixes(rows[left], at[left])
        return tags, at

    def _prefixes(self, rows: Ints, at: Ints) -> tuple[Ints, Ints]:
        """Read tags or lengths."""
        numbers, end = self._varints(rows, at)
        too_long = end - at > _MAX_PREFIX_BYTES
        self._skip(rows[too_long])
        numbers[self._skipped[rows]] = 0
        return numbers, end

    def _span(self, wire_type: int, rows: Ints, at: Ints) -> tuple[Ints, Ints]:
        """Return the start and the end of values that are not varints."""
        if wire_type == SIZED:
            sizes, at = self._prefixes(rows, at)
            return at, self._advance(rows, at, sizes)
        if wire_type not in _FIXED_SIZES:
            self._skip(rows)
        return at, self._advance(rows, at, _FIXED_SIZES.get(wire_type, 0))

    def _unknown_field(self, descriptor: Any, tag: int, rows: Ints, at: Ints) -> Ints:
        extensions = descriptor.file.pool.FindAllExtensions(descriptor)
        if tag >> 3 in (0, *(extension.number for extension in extensions)):
            self._skip(rows)
        return self._varints(rows, at)[1] if tag & 7 == VARINT else self._span(tag & 7, rows, at)[1]

    def _field(self, field: Any, wire_type: int, rows: Ints, at: Ints, path: str | None, depth: int) -> Ints:
        wanted, own_type = path if path in self._paths else None, _wire_type(field)
        if field.is_repeated:
            if (wanted and (field.enum_type or is_map(field))) or (
                is_map(field) and self._leads_inside(path)
            ):
                self._skip(rows)
            if wanted:
                self._store(wanted, rows, Placeholder.OTHER)
            if wire_type == SIZED != own_type:
                return self._packed(field, rows, at, wanted)
            path = wanted = None
        if wire_type != own_type or field.type == Field.TYPE_GROUP:
            self._skip(rows)
            return at
        if wire_type == VARINT:
            return self._varint_field(field, rows, at, wanted)
        start, end = self._span(wire_type, rows, at)
        if field.type == Field.TYPE_MESSAGE:
            self._message(field.message_type, rows, start, end, path, depth + 1)
            return end
        if field.type == Field.TYPE_STRING:
            self._check_utf8(rows, start, end)
        if wanted and wire_type == SIZED:
            is_text = field.type == Field.TYPE_STRING
            values = self._texts(wanted, start, end) if is_text else self._blobs(start, end)
            self._store_field(field, wanted, rows, values, end == start)
        elif wanted:
            numbers = self._fixed(_FIXED_TYPES[field.type], start)
            self._store_field(field, wanted, rows, numbers, numbers == 0)
        return end

    def _varint_field(self, field: Any, rows: Ints, at: Ints, path: str | None) -> Ints:
        bits, end = self._varints(rows, at)
        if field.containing_type.full_name == TIMESTAMP:
            least, beyond = _TIMESTAMP_RANGES[field.name]
            self._skip(rows[(bits < least) | (bits >= beyond)])
        if path:
            numbers = values = _numbers(field, bits)
            if field.enum_type:
                distinct, indexes = np.unique(numbers, return_inverse=True)
                known = field.enum_type.values_by_number
                self._skip(rows[~np.isin(numbers, list(known))])
                values = np.array([plain_value(field, number) for number in distinct.tolist()], object)[
                    indexes
                ]
            self._store_field(field, path, rows, values, numbers == 0)
        return end

    def _store_field(self, field: Any, path: str, rows: Ints, values: Any, is_zero: Any) -> None:
        if not field.has_presence:
            # Serializers leave out such a zero, because it is the same as no value.
            self._skip(rows[is_zero])
        self._store(path, rows, values)

    def _packed(self, field: Any, rows: Ints, at: Ints, path: str | None) -> Ints:
        start, end = self._span(SIZED, rows, at)
        self._skip(rows[end == start])
        if size := _FIXED_SIZES.get(_wire_type(field)):
            self._skip(rows[(end - start) % size != 0])
            if path and field.type == Field.TYPE_DOUBLE:
                self._store_pairs(path, rows[end - start == 16], start[end - start == 16])
            return end
        for _ in range(MAX_ITEMS):
            left = np.flatnonzero(start < end)
            if not len(left):
                break
            self._steps += 1
            _, start[left] = self._varints(rows[left], start[left])
        self._skip(rows[start != end])
        return end


def _wire_type(field: Any) -> int:
    if field.type in _FIXED_TYPES:
        return FIXED64 if _FIXED_TYPES[field.type].endswith("8") else FIXED32
    return SIZED if field.type in _SIZED_TYPES else VARINT


def _numbers(field: Any, bits: Ints) -> Any:
    """Return the values of varints. A type of 32 bits ignores the others."""
    match field.type:
        case Field.TYPE_INT64:
            return bits
        case Field.TYPE_UINT64:
            return bits.view(np.uint64)
        case Field.TYPE_SINT64:
            return unzigzag(bits)
        case Field.TYPE_UINT32:
            return bits.astype(np.uint32)
        case Field.TYPE_SINT32:
            return unzigzag(bits & 0xFFFFFFFF)
        case Field.TYPE_BOOL:
            return bits != 0
        case _:
            return bits.astype(np.int32)
