"""Turns letters into API replies, with short, printable text. Content needs the `payloads` scope."""

import codecs
import re
from base64 import b64encode
from collections.abc import Iterator
from typing import Literal, NamedTuple

import msgspec

from exporter.deadletters.letter import DeadLetter, key_text, to_datetime
from geowatch.api.deadletters import Dismissal, ExportedLetter, Letter, LetterDetail, Offset, Source
from geowatch.brokers import Record
from geowatch.config.rules import RULES
from geowatch.deadletters.reading import decode_number, without_content
from geowatch.deadletters.writing import retry_count
from geowatch.text import printable

MAX_CHARS = 32_000
MAX_HEX_BYTES = 4096
MAX_HEADERS = 100
_LINE_CHARS = 500
_HEADER_CHARS = 2000

_NUMBER = r"[-+.\deE]+"
_TOKEN = re.compile(
    rf'"(?:[^"\\]+|\\.?)*+"?|\[\s*\]|\{{\s*\}}|\[\s*{_NUMBER}(?:\s*,\s*{_NUMBER}){{0,3}}\s*\]|[\[\]{{}},:]|[^\s\[\]{{}},:"]+'
)
"""The numbers of a coordinate are one token, so that they stay on one line."""
_CONTROLS = re.compile("[\x00-\x08\x0e-\x1a\x1c-\x1f]")


class PayloadText(NamedTuple):
    text: str
    format: Literal["json", "text", "hex"]
    truncated: bool


class Decoding(NamedTuple):
    """The result of decoding a value with its schema. It is empty for a value that has no schema."""

    encoding: str | None = None
    json: bytes | None = None
    error: str | None = None


_NO_SCHEMA = Decoding()


def format_payload(value: bytes) -> PayloadText:
    head = value[: 4 * MAX_CHARS]
    whole = len(head) == len(value)
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(head, final=whole)
    except UnicodeDecodeError:
        text = None
    if text is None or _CONTROLS.search(text):
        return PayloadText(_hex(value[:MAX_HEX_BYTES]), "hex", len(value) > MAX_HEX_BYTES)
    is_json = _is_json(value)
    pieces, length = [], 0
    for piece in _indented(text) if is_json else [text]:
        pieces.append(piece)
        if (length := length + len(piece)) > MAX_CHARS:
            break
    safe = printable("".join(pieces), newlines=True)
    return PayloadText(safe[:MAX_CHARS], "json" if is_json else "text", len(safe) > MAX_CHARS or not whole)


def _is_json(value: bytes) -> bool:
    try:
        msgspec.json.decode(value.removeprefix(codecs.BOM_UTF8), type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _indented(text: str) -> Iterator[str]:
    """Indent JSON token by token. Numbers and repeated names stay as written, and the caller can stop."""
    depth = 0
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token in ("{", "["):
            depth += 1
            yield token + "\n" + "  " * depth
        elif token in ("}", "]"):
            depth -= 1
            yield "\n" + "  " * depth + token
        elif token == ",":
            yield ",\n" + "  " * depth
        elif token == ":":
            yield ": "
        else:
            yield token if token[0] == '"' else "".join(token.split()).replace(",", ", ")


def _hex(data: bytes) -> str:
    lines = []
    for start in range(0, len(data), 16):
        row = data[start : start + 16]
        text = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in row)
        lines.append(f"{start:04x}  {row.hex(' '):<47}  {text}")
    return "\n".join(lines)


def listed(
    letter: DeadLetter,
    offset: Offset,
    replayed: bool | None,
    dismissal: Dismissal | None = None,
    *,
    content: bool,
) -> Letter:
    record, why = letter.record, letter.why
    reason = why.reason if content else RULES.get(letter.rule)
    source = Source(
        topic=why.topic and printable(why.topic, _LINE_CHARS),
        partition=why.partition,
        offset=printable(why.offset) if isinstance(why.offset, str) else why.offset,
    )
    return Letter(
        partition=letter.partition.number,
        offset=offset,
        time=to_datetime(letter.timestamp_ms),
        rule=letter.rule if why.rule else None,
        reason=reason and printable(reason, _LINE_CHARS),
        replayed=replayed,
        dismissed=dismissal,
        key=key_text(record.key, _LINE_CHARS) if content and record.key is not None else None,
        size=len(record.value or b""),
        retry_count=retry_count(record.headers),
        source=source if why.topic else None,
        pointer=letter.pointer,
    )


def detailed(
    letter: DeadLetter, list_item: Letter, decoding: Decoding = _NO_SCHEMA, *, content: bool
) -> LetterDetail:
    headers, value = letter.record.headers, decoding.json or letter.record.value
    if not content:
        headers = without_content(headers)
    payload = format_payload(value) if content and value is not None and not letter.pointer else None
    return LetterDetail(
        **dict(list_item),
        # The last headers explain the latest failure.
        headers=[
            (printable(name, _LINE_CHARS), _header(name, data)) for name, data in headers[-MAX_HEADERS:]
        ],
        payload=payload.text if payload else None,
        payload_format=payload.format if payload else None,
        truncated=len(headers) > MAX_HEADERS or (payload is not None and payload.truncated),
        withheld=not content,
        encoding=decoding.encoding and printable(decoding.encoding, _LINE_CHARS),
        decode_error=decoding.error,
    )


def exported(record: Record, list_item: Letter, decoding: Decoding = _NO_SCHEMA) -> ExportedLetter:
    headers = [
        (name.encode(errors="backslashreplace").decode(), _base64(value)) for name, value in record.headers
    ]
    return ExportedLetter(
        **dict(list_item),
        key_base64=_base64(record.key),
        value_base64=_base64(record.value),
        headers_base64=headers,
        decoded=decoding.json.decode() if decoding.json else None,
        decode_error=decoding.error,
    )


def _header(name: str, value: bytes | None) -> str | None:
    return None if value is None else printable(decode_number(name, value), _HEADER_CHARS)


def _base64(data: bytes | None) -> str | None:
    return None if data is None else b64encode(data).decode()
