"""Validates a file of binary events: an Avro container file, or one record of a known schema."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from geowatch.config.rules import RuleSettings, schema_format
from geowatch.errors import BadInput
from geowatch.validation.areas.index import Areas
from geowatch.validation.checker import Checker
from geowatch.validation.codecs.codec import load_format
from geowatch.validation.codecs.decoder import codec_from_file
from geowatch.validation.outcomes import Outcome

MAX_CONTAINER_BYTES = 64 << 20
"""The largest Protobuf message with events in it. It must be read whole."""
_AVRO_MAGIC = b"Obj\x01"
_BATCH_EVENTS, _BATCH_BYTES = 2000, 4 << 20


def is_avro_container(path: Path) -> bool:
    """Look only at a regular file, because the start of a pipe cannot be read twice."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_AVRO_MAGIC)) == _AVRO_MAGIC
    return False


def check_binary_file(
    path: Path, settings: RuleSettings, areas: Areas | None, container: str | None = None
) -> Iterator[tuple[int, Outcome]]:
    """Yield each record's number and outcome. `container` is a Protobuf type that holds the events."""
    schema_file = settings.schema_file
    if container is not None and (schema_file is None or schema_format(schema_file) != "protobuf"):
        raise BadInput(
            "--container needs --config, with a Protobuf schema_file and message under [validator]."
        )
    checker = None if is_avro_container(path) and container is None else Checker(settings, areas)
    try:
        with open(0 if path == Path("-") else path, "rb") as file:
            if checker is None:
                schema, records = load_format("avro").read_container(file, settings)
                checker = _checker_for(schema, settings, areas)
            else:
                records = _records(file, settings, container)
            yield from enumerate(_outcomes(records, checker), 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def _records(file: BinaryIO, settings: RuleSettings, container: str | None) -> Iterable[bytes]:
    if container is None or settings.schema_file is None:
        record = file.read(settings.max_bytes + 1)
        return [record] if record else []
    data = file.read(MAX_CONTAINER_BYTES + 1)
    if len(data) > MAX_CONTAINER_BYTES:
        raise BadInput(f"It is larger than the limit of {MAX_CONTAINER_BYTES >> 20} MiB.")
    codec = codec_from_file(settings.schema_file, settings.message)
    records: Iterable[bytes] = load_format("protobuf").read_container(data, container, codec)
    return records


def _checker_for(avro_schema: str, settings: RuleSettings, areas: Areas | None) -> Checker:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "events.avsc")
        file.write_text(avro_schema, "utf-8")
        return Checker(settings.model_copy(update={"schema_file": file, "message": None}), areas)


def _outcomes(records: Iterable[bytes], checker: Checker) -> Iterator[Outcome]:
    batch: list[bytes] = []
    size = 0
    for record in records:
        batch.append(record)
        size += len(record)
        if len(batch) == _BATCH_EVENTS or size >= _BATCH_BYTES:
            yield from checker.check(batch)
            batch, size = [], 0
    yield from checker.check(batch)
