"""Reads and writes Protobuf with message classes built at run time. It needs the `protobuf` extra."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from google.protobuf import json_format, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import DecodeError

from geowatch.config.rules import PARSE, RuleSettings
from geowatch.errors import BadInput
from geowatch.validation.codecs.codec import MAX_VALUES, Codec, Columns, Schema, WantedPaths, too_many_values
from geowatch.validation.codecs.descriptors import SchemaFiles, find_message
from geowatch.validation.codecs.json import too_deep
from geowatch.validation.codecs.protobuf_columns import ProtobufColumnReader
from geowatch.validation.codecs.protobuf_types import (
    END_GROUP,
    FIXED64,
    SIZED,
    START_GROUP,
    VARINT,
    is_converted,
    is_map,
    to_plain,
    unset_paths,
)
from geowatch.validation.rules import InvalidEvent

_MAX_INDEXES = 100
_MAX_PARSER_DEPTH = 100


def from_registry(text: str, references: dict[str, str]) -> Schema:
    files = SchemaFiles()
    for name, referenced in references.items():
        files.add_registered(referenced, name)
    return ProtobufSchema(files.add_registered(text))


def from_file(path: Path, message: str | None) -> Codec:
    try:
        return ProtobufCodec(find_message(SchemaFiles().add_from_disk(path), message))
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def read_container(data: bytes, container: str, codec: "ProtobufCodec") -> Iterator[bytes]:
    """Yield each message of the codec's type within one of the type `container`, or raise `BadInput`."""
    wanted = codec.descriptor

    def within(message: Any) -> Iterator[bytes]:
        if wanted == message.DESCRIPTOR:
            yield message.SerializePartialToString()
            return
        for field, value in message.ListFields():
            if field.message_type and not is_map(field):
                for nested in value if field.is_repeated else [value]:
                    yield from within(nested)

    outer = find_message([wanted.file], container, setting="--container")
    try:
        return within(message_factory.GetMessageClass(outer).FromString(data))
    except DecodeError:
        raise BadInput(f"It is cut off, or is not a message of the type {outer.full_name}.") from None


class ProtobufSchema(Schema):
    def __init__(self, file: Any) -> None:
        self._file = file
        self._definition = FileDescriptorProto.FromString(file.serialized_pb)
        self._codecs: dict[tuple[int, ...], Codec] = {}

    def codec_at(self, data: bytes, start: int) -> tuple[Codec, int]:
        """Read a count and that many indexes into nested message types. A count of 0 means the first type."""
        try:
            count, end = _read_index(data, start)
            indexes = []
            for _ in range(min(count, _MAX_INDEXES)):
                index, end = _read_index(data, end)
                indexes.append(index)
            key = tuple(indexes) or (0,)
            if key not in self._codecs:
                self._codecs[key] = ProtobufCodec(self._message_at(key))
        except (ValueError, IndexError):
            raise InvalidEvent(
                PARSE, "not Protobuf: the framing names no message type of the schema"
            ) from None
        return self._codecs[key], end

    def _message_at(self, indexes: tuple[int, ...]) -> Any:
        definitions, descriptors = self._definition.message_type, self._file.message_types_by_name
        for index in indexes:
            found = descriptors[definitions[index].name]
            definitions, descriptors = definitions[index].nested_type, found.nested_types_by_name
        return found


class ProtobufCodec(Codec):
    def __init__(self, descriptor: Any) -> None:
        self.name = f"Protobuf {descriptor.full_name}"
        self.descriptor = descriptor
        self._message_class: Any = message_factory.GetMessageClass(descriptor)
        self._widest, self._depth = _measure_type(descriptor)

    def decode(self, payload: bytes, settings: RuleSettings) -> Any:
        return self._plain(self._parse(payload, settings), settings)

    def _parse(self, payload: bytes, settings: RuleSettings) -> Any:
        try:
            if len(payload) > self._safe_length(settings):
                _check_limits(payload, self.descriptor, settings)
            return self._message_class.FromString(payload)
        except (DecodeError, ValueError):
            raise self.unreadable("it is cut off, or was not written with this schema") from None

    def _plain(self, message: Any, settings: RuleSettings) -> Any:
        try:
            event = to_plain(message)
        except UnicodeDecodeError:
            raise self.unreadable("a key of a map is not UTF-8") from None
        for path in unset_paths(message, settings):
            *parents, name = path.split(".")
            holder = event
            for parent in parents:
                holder = holder[parent]
            holder.pop(name, None)
        return event

    def _safe_length(self, settings: RuleSettings) -> int:
        """Return a length up to which no payload can pass a limit. A nested message takes two bytes."""
        length = 2 * (MAX_VALUES // (self._widest + 1) - 1)
        return length if self._depth <= settings.max_depth else min(length, 2 * (settings.max_depth - 1))

    def encode(self, event: Any, original: bytes, settings: RuleSettings) -> bytes:
        """Change only the fields that differ, so that the others and unknown fields stay as they are."""
        message = self._parse(original, settings)
        try:
            _apply_changes(message, self._plain(message, settings), event)
        except (json_format.Error, ValueError, TypeError, AttributeError) as error:
            raise self.cannot_hold(str(error).partition("\n")[0]) from None
        return bytes(message.SerializePartialToString())

    def columns(
        self, values: Sequence[bytes], start: int, paths: WantedPaths, settings: RuleSettings
    ) -> Columns:
        return ProtobufColumnReader(values, start, paths, settings).read(self.descriptor)


def _apply_changes(message: Any, old: dict[str, Any], new: dict[str, Any]) -> None:
    fields = message.DESCRIPTOR.fields_by_name
    # Clear before setting, so that a change can move a value to another member of a oneof.
    for name in sorted(old.keys() | new.keys(), key=lambda name: new.get(name) is not None):
        before, after = old.get(name), new.get(name)
        if repr(before) == repr(after):
            continue
        if name not in fields:
            raise ValueError(f"it has no field {name}")
        field = fields[name]
        is_plain_message = (
            field.message_type and not field.is_repeated and not is_converted(field.message_type)
        )
        if is_plain_message and isinstance(before, dict) and isinstance(after, dict):
            _apply_changes(getattr(message, name), before, after)
        else:
            message.ClearField(name)
            if after is not None:
                json_format.ParseDict({name: after}, message)


def _measure_type(root: Any) -> tuple[int, float]:
    """Return the most fields in any message of this type, and how deeply its messages can nest."""
    level, seen, depth = {root}, set(), 0
    while level:
        seen |= level
        depth += 1
        if depth > len(seen):
            return max(len(message.fields) for message in seen), float("inf")
        level = {field.message_type for message in level for field in message.fields if field.message_type}
    return max(len(message.fields) for message in seen), depth


def _check_limits(payload: bytes, root: Any, settings: RuleSettings) -> None:
    """Count nested messages before they are parsed. Each takes memory for all of its fields, set or not."""
    open_messages, offset, values = [(root, len(payload))], 0, len(root.fields) + 1
    while open_messages:
        descriptor, end = open_messages[-1]
        if offset >= end:
            open_messages.pop()
            continue
        tag, offset = _read_varint(payload, offset)
        field = descriptor and descriptor.fields_by_number.get(tag >> 3 & 0x1FFFFFFF)
        nested, wire_type = field and field.message_type, tag & 7
        if wire_type == VARINT:
            _, offset = _read_varint(payload, offset)
        elif wire_type == SIZED:
            size, offset = _read_varint(payload, offset)
            if nested:
                open_messages.append((nested, offset + size))
            else:
                offset += size
        elif wire_type == START_GROUP:
            open_messages.append((nested, end))
            if len(open_messages) > settings.max_depth + _MAX_PARSER_DEPTH:
                raise ValueError("unknown groups nest too deeply")
        elif wire_type == END_GROUP:
            open_messages.pop()
        else:
            offset += 8 if wire_type == FIXED64 else 4
        if nested and wire_type in (SIZED, START_GROUP):
            values += len(nested.fields) + 1
            if values > MAX_VALUES:
                raise too_many_values(MAX_VALUES)
            if len(open_messages) > settings.max_depth:
                raise too_deep("the event", settings)


def _read_varint(data: bytes, start: int) -> tuple[int, int]:
    number = 0
    for size, byte in enumerate(data[start : start + 10]):
        number |= (byte & 0x7F) << 7 * size
        if byte < 0x80:
            return number, start + size + 1
    raise ValueError("a varint does not end")


def _read_index(data: bytes, start: int) -> tuple[int, int]:
    """Read a zigzag varint that must not be negative."""
    number, end = _read_varint(data, start)
    if number & 1:
        raise ValueError("an index is negative")
    return number >> 1, end
