"""Reads the lines of a text file, gzipped or not, in bounded memory."""

import contextlib
import gzip
import io
import os
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from geowatch.errors import BadInput
from geowatch.textfile import encoding_of

STANDARD_INPUT = Path("-")

_OTHER_FORMATS = (
    (b"PK\x03\x04", "a zip archive or an Excel workbook"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook"),
    (b"PAR1", "a Parquet file"),
    (b"SQLite format", "a database or a GeoPackage"),
    (b"Obj\x01", "an Avro file"),
    (b"BZh91AY", "compressed with bzip2"),
    (b"\xfd7zXZ", "compressed with xz"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
)


class TextLines:
    """Iterates once over lines, with their endings. A line over `limit` is cut just past the limit.

    Bytes that are not UTF-8 become surrogate escapes, which `as_bytes` turns back into the same bytes.
    """

    def __init__(self, path: Path, limit: int) -> None:
        self.path = path
        self.name = name_of(path)
        self.limit = limit
        with self._as_bad_input():
            self._file = open(0 if path == STANDARD_INPUT else path, "rb")  # noqa: SIM115
        status = os.fstat(self._file.fileno())
        self.size = status.st_size if stat.S_ISREG(status.st_mode) and path != STANDARD_INPUT else None
        """The size in bytes. It is None for a pipe, which cannot be read twice."""

    @property
    def fraction_read(self) -> float | None:
        return self._file.tell() / self.size if self.size else None

    def __iter__(self) -> Iterator[str]:
        with self._as_bad_input():
            text = self._open_text()
            # Room for the line ending, so that a line within the limit is never cut.
            max_length = self.limit + 3
            while line := text.readline(max_length):
                yield line
                rest = line
                while len(rest) == max_length and not rest.endswith("\n"):
                    rest = text.readline(max_length)

    def _open_text(self) -> io.TextIOWrapper:
        source: Any = self._file
        if source.peek(2).startswith(b"\x1f\x8b"):
            source = gzip.GzipFile(fileobj=source)
        head = source.peek(16)
        for signature, what in _OTHER_FORMATS:
            if head.startswith(signature):
                raise BadInput(
                    f"{self.name} is {what}. Save the events as CSV or JSON Lines, gzipped if large."
                )
        encoding = encoding_of(head, also="utf-16-le")
        errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
        self._text = io.TextIOWrapper(source, encoding, errors, newline=None)
        return self._text

    @contextlib.contextmanager
    def _as_bad_input(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise BadInput(f"{self.name} is a damaged or cut-off gzip file. Copy it again.") from None
        except OSError as error:
            raise BadInput(f"Cannot read {self.name}: {error.strerror}.") from None
        except UnicodeError:
            raise BadInput(f"{self.name} has damaged UTF-16 or UTF-32 text. Save it as UTF-8.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def as_bytes(line: str) -> bytes:
    """Return a line of JSON Lines as the bytes that a producer would send."""
    return line.removesuffix("\n").encode(errors="surrogateescape")
