"""A value as a person would read it: pretty JSON, else text, else hex, and never very long."""

import codecs
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

import msgspec

from geowatch.text import printable

MAX_CHARS = 32_000
MAX_HEX_BYTES = 4096

_NUMBER = r"[-+.\deE]+"
_TOKEN = re.compile(
    rf'"(?:[^"\\]+|\\.?)*+"?|\[\s*\]|\{{\s*\}}|\[\s*{_NUMBER}(?:\s*,\s*{_NUMBER}){{0,3}}\s*\]|[\[\]{{}},:]|[^\s\[\]{{}},:"]+'
)
"""A position's few numbers make one token, so that they stay on one line."""
_CONTROLS = re.compile("[\x00-\x08\x0e-\x1a\x1c-\x1f]")


class Shown(NamedTuple):
    text: str
    format: Literal["json", "text", "hex"]
    truncated: bool


def show(value: bytes) -> Shown:
    head = value[: 4 * MAX_CHARS]
    whole = len(head) == len(value)
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(head, final=whole)
    except UnicodeDecodeError:
        text = None
    if text is None or _CONTROLS.search(text):
        return Shown(_hex(value[:MAX_HEX_BYTES]), "hex", len(value) > MAX_HEX_BYTES)
    is_json = _is_json(value)
    pieces, length = [], 0
    for piece in _indented(text) if is_json else [text]:
        pieces.append(piece)
        if (length := length + len(piece)) > MAX_CHARS:
            break
    safe = printable("".join(pieces), newlines=True)
    return Shown(safe[:MAX_CHARS], "json" if is_json else "text", len(safe) > MAX_CHARS or not whole)


def _is_json(value: bytes) -> bool:
    try:
        msgspec.json.decode(value.removeprefix(codecs.BOM_UTF8), type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _indented(text: str) -> Iterator[str]:
    """Token by token, so that numbers and repeated names stay as written, and the caller can stop."""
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
