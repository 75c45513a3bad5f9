"""Reads and writes Avro with fastavro, after checking a payload's structure. It needs the `avro` extra."""

import contextlib
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import fastavro
from fastavro.schema import SchemaParseException, UnknownType

from geowatch.config.rules import RuleSettings
from geowatch.errors import BadInput
from geowatch.text import printable
from geowatch.textfile import read_text
from geowatch.validation.codecs import avro_types
from geowatch.validation.codecs.avro_columns import AvroColumnReader
from geowatch.validation.codecs.avro_types import FIXED_SIZES, NamedTypes, kind_of
from geowatch.validation.codecs.codec import (
    MAX_VALUES,
    Codec,
    Columns,
    Schema,
    WantedPaths,
    too_many_values,
)
from geowatch.validation.codecs.columns import MAX_STEPS
from geowatch.validation.codecs.json import too_deep

MAX_SCHEMA_BYTES = 8 << 20
_FREE_VALUES, _VALUES_PER_BYTE = MAX_STEPS, 4
"""A null or a record takes no bytes, so the number of values needs a limit that follows the size."""
_WRAPPER = "geowatch_event"
_SCHEMA_ERRORS = (SchemaParseException, ValueError, LookupError, TypeError, AttributeError, RecursionError)

for _kind in avro_types.CONVERTED_KINDS:
    fastavro.read.LOGICAL_READERS[f"{_kind}-{avro_types.CONVERTED}"] = avro_types.to_plain
    fastavro.write.LOGICAL_WRITERS[f"{_kind}-{avro_types.CONVERTED}"] = avro_types.from_plain


def from_registry(text: str, references: dict[str, str]) -> Schema:
    return AvroCodec(text, references.values())


def from_file(path: Path, message: str | None) -> Codec:
    text = read_text(path, MAX_SCHEMA_BYTES)
    try:
        return AvroCodec(text, message=message)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def read_container(file: BinaryIO, settings: RuleSettings) -> tuple[str, Iterator[bytes]]:
    """Return the schema of an Avro container file, and its records. A damaged file raises `BadInput`."""
    with _as_damaged():
        blocks: Any = fastavro.block_reader(file)
        text = blocks.metadata["avro.schema"]
    codec = AvroCodec(text)

    def records() -> Iterator[bytes]:
        with _as_damaged():
            for block in blocks:
                data, start = block.bytes_.getvalue(), 0
                for _ in range(block.num_records):
                    end = codec.measure(data, start, settings)
                    if end == start:
                        raise ValueError("its records have no fields")
                    yield data[start:end]
                    start = end
                if start != len(data):
                    raise ValueError("a block has more records than it says")

    return text, records()


@contextlib.contextmanager
def _as_damaged() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each library that fastavro decompresses with has its own errors.
        reason = printable(str(error), 200) or "it ends too soon"
        raise BadInput(f"The Avro file is damaged, or cannot be read: {reason}.") from None


class AvroCodec(Codec, Schema):
    """Reads each record with the schema that wrote it, so versions of a schema need no resolution."""

    def __init__(self, text: str, references: Iterable[str] = (), message: str | None = None) -> None:
        self._named: NamedTypes = {}
        try:
            for reference in references:
                self._parse(json.loads(reference))
            self._parsed = self._parse(json.loads(text))
        except UnknownType as error:
            raise BadInput(f"The Avro schema uses the undefined type {printable(str(error), 100)}.") from None
        except _SCHEMA_ERRORS as error:
            raise BadInput(f"This is not an Avro schema: {printable(str(error), 200)}.") from None
        if message is not None:
            if message not in self._named:
                known = printable(", ".join(name for name in self._named if name != _WRAPPER), 300)
                raise BadInput(f"The schema has no type {printable(message, 100)}. It has: {known}.")
            self._parsed = self._parse(message)
        self._root = self._parsed["fields"][0]["type"]
        root = self._root.get("name") if isinstance(self._root, dict) else self._root
        self.name = f"Avro {printable(root, 100)}" if isinstance(root, str) else "Avro"

    def _parse(self, schema: Any) -> Any:
        """Parse a schema as the one field of a record. fastavro keeps named types only with a record."""
        wrapper = {"type": "record", "name": _WRAPPER, "fields": [{"name": "event", "type": schema}]}
        return fastavro.parse_schema(avro_types.marked(wrapper), self._named)

    def codec_at(self, data: bytes, start: int) -> tuple[Codec, int]:
        return self, start

    def decode(self, payload: bytes, settings: RuleSettings) -> Any:
        try:
            if extra := len(payload) - self.measure(payload, 0, settings):
                raise ValueError(f"{extra:,} bytes follow the record")
            wrapper: Any = fastavro.schemaless_reader(io.BytesIO(payload), self._parsed, None)
        except UnicodeDecodeError:
            raise self.unreadable("a string is not UTF-8") from None
        except ValueError as error:
            raise self.unreadable(str(error)) from None
        return wrapper["event"]

    def measure(self, data: bytes, start: int, settings: RuleSettings) -> int:
        """Return where the record at `start` ends. Raise ValueError, or `InvalidEvent` for a limit."""
        scanner = _Scanner(data, start, self._named, settings)
        scanner.skip(self._root, 1)
        return scanner.offset

    def encode(self, event: Any, original: bytes, settings: RuleSettings) -> bytes:
        # Plain data does not say which branch of a union it came from, and rounds a long decimal.
        if self._encode(self.decode(original, settings)) != original:
            raise self.cannot_hold("writing the record again would change other fields too")
        return self._encode(event)

    def _encode(self, event: Any) -> bytes:
        output = io.BytesIO()
        try:
            fastavro.schemaless_writer(output, self._parsed, {"event": event}, strict_allow_default=True)
        except (ValueError, TypeError, AttributeError, LookupError, ArithmeticError) as error:
            raise self.cannot_hold(error) from None
        return output.getvalue()

    def columns(
        self, values: Sequence[bytes], start: int, paths: WantedPaths, settings: RuleSettings
    ) -> Columns:
        return AvroColumnReader(values, start, paths, self._named, settings).read(self._root)


class _Scanner:
    """Checks the structure, size and depth of a record before fastavro reads it.

    fastavro trusts every count and index, and recurses in C: six bytes could fill the memory.
    """

    def __init__(self, data: bytes, start: int, named: NamedTypes, settings: RuleSettings) -> None:
        self._data, self.offset = data, start
        self._named, self._settings = named, settings
        self._max_values = min(MAX_VALUES, _FREE_VALUES + _VALUES_PER_BYTE * (len(data) - start))
        self._values = 0

    def skip(self, schema: Any, depth: int) -> None:
        self._values += 1
        if self._values > self._max_values:
            raise too_many_values(self._max_values)
        kind, schema = kind_of(schema, self._named)
        while kind == "union":
            kind, schema = kind_of(schema[self._index(len(schema), "a union")], self._named)
        if kind in ("string", "bytes"):
            self._advance(self._long())
        elif kind in ("int", "long"):
            self._long()
        elif kind in FIXED_SIZES:
            self._advance(FIXED_SIZES[kind])
        elif kind == "fixed":
            self._advance(schema["size"])
        elif kind == "enum":
            self._index(len(schema["symbols"]), "an enum")
        elif depth > self._settings.max_depth:
            raise too_deep("the event", self._settings)
        elif kind in ("array", "map"):
            self._skip_blocks(kind, schema, depth)
        else:
            for field in schema["fields"]:
                self.skip(field["type"], depth + 1)

    def _skip_blocks(self, kind: str, schema: Any, depth: int) -> None:
        while count := self._long():
            if count < 0:
                self._long()  # The size of the block.
            for _ in range(abs(count)):
                if kind == "map":
                    self._advance(self._long())
                self.skip(schema["values" if kind == "map" else "items"], depth + 1)

    def _index(self, choices: int, what: str) -> int:
        index = self._long()
        if not 0 <= index < choices:
            raise ValueError(f"{what} has the index {index}, but only {choices} choices")
        return index

    def _long(self) -> int:
        number = 0
        for size, byte in enumerate(self._data[self.offset : self.offset + 10]):
            number |= (byte & 0x7F) << 7 * size
            if byte < 0x80 and number < 1 << 64:
                self.offset += size + 1
                return (number >> 1) ^ -(number & 1)
        self._advance(10)
        raise ValueError("a number is longer than 64 bits")

    def _advance(self, size: int) -> None:
        if size < 0:
            raise ValueError("a length is negative")
        self.offset += size
        if self.offset > len(self._data):
            raise ValueError("it ends too soon")
