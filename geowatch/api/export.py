"""Writes API results to files. It overwrites a file only on request, and leaves no partial file."""

import contextlib
import itertools
import json
import os
import re
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from geowatch.api.client import Client
from geowatch.api.deadletters import ExportedLetter, Filter, PageQuery, Position
from geowatch.errors import BadInput

PAGE = 500


def unused_path(directory: Path, topic: str, kind: str, suffix: str, now: datetime) -> Path:
    """Return a free path such as `spatial.dlq-letters-20260301-031500.jsonl`, with a shell-safe name."""
    name = re.sub(r"[^A-Za-z0-9._-]+", "_", topic).lstrip(".-")[:100]
    stem = f"{name}-{kind}-{now.astimezone(UTC):%Y%m%d-%H%M%S}"
    paths = (directory / f"{stem}{f'-{n}' if n > 1 else ''}{suffix}" for n in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


@contextlib.contextmanager
def new_file(path: Path, *, private: bool = False, overwrite: bool = False) -> Iterator[BinaryIO]:
    """Open a file to write.

    If the block fails, `path` is unchanged. Only the owner can read a `private` file.
    """
    if overwrite and os.path.exists(path) and not os.path.isfile(path):
        raise BadInput(f"Cannot replace {path}: it is not an ordinary file.")
    draft = path.parent / f".geowatch-{secrets.token_hex(6)}" if overwrite else path
    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666)
        try:
            with open(descriptor, "wb") as file:
                yield file
            if overwrite:
                draft.replace(path)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
    except FileExistsError:
        raise BadInput(f"{path} exists already: choose another name.") from None
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from None


async def exported_letters(
    client: Client, topic: str, which: Filter | Sequence[Position]
) -> AsyncIterator[ExportedLetter]:
    """Yield the letters at the given positions, or all matches, newest first."""
    if not isinstance(which, Filter):
        for position in which:
            yield await client.export_dead_letter(topic, position.partition, position.offset)
        return
    query = PageQuery(**which.model_dump(include=set(Filter.model_fields)), limit=PAGE)
    while True:
        page = await client.export_dead_letters(topic, query)
        for record in page.records:
            yield record
        if page.next is None:
            return
        query = query.model_copy(update={"cursor": page.next})


async def dead_letter_lines(
    client: Client, topic: str, which: Filter | Sequence[Position]
) -> AsyncIterator[bytes]:
    """Yield each of `exported_letters` as a line of JSON."""
    async for letter in exported_letters(client, topic, which):
        # ASCII, so that `cat` of the file cannot send control characters above 127 to a terminal.
        yield json.dumps(letter.model_dump(mode="json")).encode() + b"\n"
