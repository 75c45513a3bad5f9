"""Finds the codec of each record, from its framing and the settings.

Confluent's framing is a zero byte and a 4-byte schema id before the payload, or a byte of 1 and a GUID in a
header. For Protobuf, the indexes of the message type follow the id.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

from geowatch.config.registry import RegistrySettings
from geowatch.config.rules import PARSE, RuleSettings, schema_format
from geowatch.errors import BadInput
from geowatch.validation.codecs.codec import FORMAT_NAMES, Codec, load_format
from geowatch.validation.codecs.json import PLAIN_JSON, JsonCodec, check_size
from geowatch.validation.codecs.registry import Registry, SchemaId
from geowatch.validation.rules import InvalidEvent

Headers = Sequence[tuple[str, bytes | None]]

SCHEMA_HEADER = "__value_schema_id"
_ID_BYTES, _GUID_BYTES = 5, 17
_MAX_FAST_TYPES = 16
"""In one batch, the fast path reads this many message types of one schema."""


class Frame(NamedTuple):
    codec: Codec
    start: int = 0
    """Where the payload starts in the value."""
    schema_id: SchemaId | None = None


class Group(NamedTuple):
    """Records of a batch that have the same codec."""

    codec: Codec
    rows: Sequence[int]
    values: Sequence[bytes]
    start: int
    """Where the payload starts in each value."""


class Decoder:
    """Decodes records of any format into plain data, and encodes changed ones.

    Its methods raise `InvalidEvent` for a bad record, and `Unavailable` if the registry cannot say what a
    record is. The first use of a schema blocks while it is fetched. Schemas are cached for the whole process,
    so a decoder is cheap to make.
    """

    def __init__(self, settings: RuleSettings, registry: RegistrySettings | None = None) -> None:
        """Raise `BadInput` if the settings give no way to read their format."""
        self.settings = settings
        self._unframed: Frame | None = None
        self._registry: Registry | None = None
        if settings.schema_file is not None:
            self._unframed = Frame(codec_from_file(settings.schema_file, settings.message))
        elif registry is not None:
            self._registry = Registry.of(registry)
        elif settings.needs_registry:
            raise BadInput(f'format = "{settings.format}" needs [registry], or a schema_file.')

    @property
    def reads_binary(self) -> bool:
        """False if every record is read as plain JSON. Headers then make no difference."""
        return self._unframed is not None or self._registry is not None

    def decode(self, value: bytes | None, headers: Headers | None = None) -> Any:
        return self.read(value, headers)[1]

    def read(self, value: bytes | None, headers: Headers | None = None) -> tuple[Codec, Any]:
        """Return the record's codec, and its event."""
        value = check_size(value, self.settings)
        codec, start, _ = self._frame(value, headers)
        return codec, codec.decode(value[start:], self.settings)

    def encode(self, event: Any, value: bytes, headers: Headers | None = None) -> bytes:
        """Encode a changed copy of a record's event, with the schema and the framing of that record."""
        codec, start, _ = self._frame(check_size(value, self.settings), headers)
        return value[:start] + codec.encode(event, value[start:], self.settings)

    def json_start(self, value: bytes, headers: Headers | None = None) -> int | None:
        """Return where a record's JSON starts, after any framing. Return None for a binary format."""
        codec, start, _ = self._frame(check_size(value, self.settings), headers)
        return start if isinstance(codec, JsonCodec) else None

    def describe(self, value: bytes | None, headers: Headers | None = None) -> str | None:
        """Name a record's format and schema, or return None for plain JSON."""
        codec, _, schema_id = self._frame(check_size(value, self.settings), headers)
        if codec is PLAIN_JSON:
            return None
        return codec.name if schema_id is None else f"{codec.name}, schema id {schema_id}"

    def split(self, values: Sequence[bytes], headers: Sequence[Headers | None]) -> list[Sequence[int]]:
        """Group the indexes of records by their schema id. This makes no request."""
        if self._registry is None or not values:
            return [range(len(values))]
        named = {}
        if any(headers):
            named = {
                row: found
                for row, own in enumerate(headers)
                if own and (found := _schema_header(own)) is not None
            }
        if not named and len(values[0]) >= _ID_BYTES and _all_start_with(values, values[0][:_ID_BYTES]):
            return [range(len(values))]
        groups: defaultdict[object, list[int]] = defaultdict(list)
        for row, value in enumerate(values):
            prefix = value[:_ID_BYTES] if value[:1] == b"\0" else None
            groups[(SCHEMA_HEADER, named[row]) if row in named else prefix].append(row)
        return list(groups.values())

    def by_codec(
        self, rows: Sequence[int], values: Sequence[bytes], headers: Sequence[Headers | None]
    ) -> Iterator[Group]:
        """Divide one group of `split` by message type. Records with bad framing are left out."""
        for _ in range(_MAX_FAST_TYPES):
            if not rows:
                return
            frame = None
            with contextlib.suppress(InvalidEvent):
                frame = self._frame(values[rows[0]], headers[rows[0]])
            if frame is None:
                rows = rows[1:]
                continue
            codec, start, _ = frame
            prefix = values[rows[0]][:start]
            group = values if len(rows) == len(values) else [values[row] for row in rows]
            if start <= _ID_BYTES or _all_start_with(group, prefix):
                yield Group(codec, rows, group, start)
                return
            matching = [row for row in rows if values[row].startswith(prefix)]
            yield Group(codec, matching, [values[row] for row in matching], start)
            rows = [row for row in rows if not values[row].startswith(prefix)]

    def _frame(self, value: bytes, headers: Headers | None) -> Frame:
        if self._registry is None:
            return self._unframed or Frame(PLAIN_JSON)
        wanted = self.settings.format
        header = _schema_header(headers) if headers else None
        if header is None and (value[:1] != b"\0" or len(value) < _ID_BYTES):
            if wanted in ("auto", "json"):
                return Frame(PLAIN_JSON)
            raise InvalidEvent(PARSE, f"not {FORMAT_NAMES[wanted]}: the record has no schema id")
        framing = value if header is None else header
        schema_id, end = _read_id(framing)
        schema = self._registry.schema(schema_id)
        if schema is None:
            raise InvalidEvent(PARSE, f"the registry has no schema with the id {schema_id}")
        if wanted not in ("auto", schema.format):
            found = FORMAT_NAMES.get(schema.format, "another format")
            raise InvalidEvent(PARSE, f"not {FORMAT_NAMES[wanted]}: schema id {schema_id} is for {found}")
        codec, end = schema.compiled.codec_at(framing, end)
        return Frame(codec, end if header is None else 0, schema_id)


def _all_start_with(values: Sequence[bytes], prefix: bytes) -> bool:
    return all(map(bytes.startswith, values, repeat(prefix)))


def _schema_header(headers: Headers) -> bytes | None:
    """Return the last header that names a schema. A record that was serialized twice has two."""
    for name, value in reversed(headers):
        if name == SCHEMA_HEADER:
            return value
    return None


def _read_id(framing: bytes) -> tuple[SchemaId, int]:
    if framing[:1] == b"\0" and len(framing) >= _ID_BYTES:
        return int.from_bytes(framing[1:_ID_BYTES]), _ID_BYTES
    if framing[:1] == b"\1" and len(framing) >= _GUID_BYTES:
        return UUID(bytes=framing[1:_GUID_BYTES]), _GUID_BYTES
    raise InvalidEvent(PARSE, f"the header {SCHEMA_HEADER} holds no schema id")


def codec_from_file(path: Path, message: str | None) -> Codec:
    """Return the codec for unframed values, or raise `BadInput`. The file is read again if it has changed."""
    try:
        status = path.stat()
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    return _codec_from_file(path, message, (status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=64)
def _codec_from_file(path: Path, message: str | None, _version: tuple[int, int]) -> Codec:
    codec: Codec = load_format(schema_format(path)).from_file(path, message)
    return codec
