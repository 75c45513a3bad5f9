"""Reads small text files: config files, secrets and plans."""

import json
from pathlib import Path

from geowatch.errors import BadInput


def encoding_of(head: bytes, also: str | None = None) -> str:
    """Return the codec that the byte-order mark names, or UTF-8. The codec drops the mark.

    Nothing is guessed, because the file may hold a secret. `also` allows one encoding without a mark.
    """
    encoding = json.detect_encoding(head)
    return encoding if encoding in ("utf-16", "utf-32", also) else "utf-8-sig"


def read_text(path: Path, max_bytes: int) -> str:
    """Read a whole file, and turn every kind of line ending into a newline."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise BadInput(f"{path} is larger than the limit of {max_bytes:,} bytes.")
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
