"""Parses JSON within limits. For other bytes, the reason says what they look like."""

import codecs
import json
import re
from typing import Any, NoReturn

import msgspec
import numpy as np

from geowatch.config.rules import LIMIT, PARSE, RuleSettings
from geowatch.validation.codecs.codec import Codec, Schema
from geowatch.validation.rules import InvalidEvent

_decode = msgspec.json.Decoder().decode
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_SIGNATURES = (
    (b"Obj\x01", "an Avro container file"),
    (b"\xc3\x01", "Avro's single-object encoding"),
    (b"\x1f\x8b", "gzip data; let the producer compress whole batches instead"),
    (b"\x28\xb5\x2f\xfd", "zstd data; let the producer compress whole batches instead"),
    (codecs.BOM_UTF16_LE, "UTF-16 or UTF-32 text; send UTF-8"),
    (codecs.BOM_UTF16_BE, "UTF-16 text; send UTF-8"),
    (codecs.BOM_UTF32_BE, "UTF-32 text; send UTF-8"),
    (b"{\x00", "UTF-16 or UTF-32 text; send UTF-8"),
    (b"\x00{", "UTF-16 text; send UTF-8"),
)


class JsonCodec(Codec):
    def __init__(self, name: str) -> None:
        self.name = name

    def decode(self, payload: bytes, settings: RuleSettings) -> Any:
        return parse(payload, settings)

    def encode(self, event: Any, original: bytes, settings: RuleSettings) -> bytes:
        try:
            text = json.dumps(event, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        except (ValueError, TypeError) as error:
            raise self.cannot_hold(error) from None
        # Half a surrogate pair can only be written as an escape.
        return text.encode(errors="backslashreplace")


PLAIN_JSON = JsonCodec("JSON")
"""The codec of JSON without framing. Only such an event gets the validator's fields in its own bytes."""
_FRAMED_JSON = JsonCodec("JSON Schema")


class JsonSchema(Schema):
    """A registered JSON Schema. JSON can be read without it, and events are not compared with it."""

    def codec_at(self, data: bytes, start: int) -> tuple[Codec, int]:
        return _FRAMED_JSON, start


def check_size(value: bytes | None, limits: RuleSettings) -> bytes:
    """Return a value of any format, unless it is empty or too large."""
    if not value:
        raise InvalidEvent(PARSE, "the value is empty" + (" (null, a tombstone)" if value is None else ""))
    if len(value) > limits.max_bytes:
        raise InvalidEvent(LIMIT, f"the event is past the limit of {limits.max_bytes:,} bytes (max_bytes)")
    return value


def parse(value: bytes | None, limits: RuleSettings) -> Any:
    """Return the JSON value in these bytes, or raise `InvalidEvent`."""
    value = check_size(value, limits).removeprefix(codecs.BOM_UTF8)
    if nests_deeper(value, limits.max_depth):
        raise too_deep("the JSON", limits)
    try:
        return _decode(value)
    except ValueError:
        return _parse_leniently(value)


def too_deep(what: str, limits: RuleSettings) -> InvalidEvent:
    return InvalidEvent(LIMIT, f"{what} nests deeper than the limit of {limits.max_depth} levels (max_depth)")


def nests_deeper(value: bytes, limit: int) -> bool:
    """Return whether the nesting exceeds the limit. It uses no recursion, and skips brackets in strings."""
    if value.count(b"[") + value.count(b"{") <= limit:
        return False
    marks = np.frombuffer(_ESCAPE.sub(b"", value).translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    opening = (brackets == ord("[")) | (brackets == ord("{"))
    return bool(np.cumsum(opening.astype(np.int8) * 2 - 1, dtype=np.int32).max(initial=0) > limit)


def _whole_number(digits: str) -> int | float:
    # Python refuses to convert thousands of digits; as a float such a number is infinite.
    return int(digits) if len(digits) < 4000 else float(digits)


def _no_constant(word: str) -> NoReturn:
    raise InvalidEvent(PARSE, f"not JSON: {word} is no JSON number")


_lenient = json.JSONDecoder(parse_int=_whole_number, parse_constant=_no_constant)


def _parse_leniently(value: bytes) -> Any:
    """Parse what msgspec refuses but JSON allows: huge numbers, and half a surrogate pair."""
    if not value.strip():
        raise InvalidEvent(PARSE, "the value is empty")
    for signature, what in _SIGNATURES:
        if value.startswith(signature):
            raise InvalidEvent(PARSE, f"not JSON: it looks like {what}")
    if value[0] == 0 and len(value) >= 5:
        schema = int.from_bytes(value[1:5])
        raise InvalidEvent(
            PARSE,
            f"not JSON: it looks like schema-registry framing (Avro or Protobuf, schema id {schema}); "
            "reading that needs [registry]",
        )
    try:
        return _lenient.decode(value.decode())
    except UnicodeDecodeError as error:
        raise InvalidEvent(PARSE, f"not JSON: bad encoding, byte {error.start} is not UTF-8") from None
    except json.JSONDecodeError as error:
        what = error.msg.removesuffix(" at")
        raise InvalidEvent(PARSE, f"not JSON: {what[0].lower()}{what[1:]} at character {error.pos}") from None
    except RecursionError:
        raise InvalidEvent(PARSE, "not JSON: its quotes and brackets do not match") from None
