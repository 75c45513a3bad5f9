"""The part of each partition that a request covers, and the cursor that carries it between pages."""

import base64
import contextlib
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from exporter.deadletters.letter import LetterFilter
from geowatch.brokers import Broker, Partition, Record, Unsupported, Watermarks
from geowatch.deadletters.reading import explain
from geowatch.errors import BadInput, NotFound, Unavailable

_CLOCK_SLACK_MS = 5 * 60 * 1000
_MAX_CURSOR_BYTES = 1 << 20
_Cursor = tuple[int, list[tuple[int, int | str]]]


class PartitionRange(NamedTuple):
    start: int
    end: int


async def logs_of(broker: Broker, topic: str) -> dict[Partition, Watermarks]:
    """All of them or an error: a page or a replay with a hole in it would look whole."""
    found = (await broker.topics([topic])).get(topic)
    if found is None:
        raise NotFound(f"The dead-letter topic {topic} does not exist, or the exporter may not see it.")
    logs = await broker.watermarks([topic])
    if silent := [number for number in found.partitions if Partition(topic, number) not in logs]:
        raise Unavailable(f"Partition {silent[0]} of {topic} does not answer: try again shortly.")
    return dict(sorted(logs.items()))


async def narrowed(
    broker: Broker, partition: Partition, log: Watermarks, sieve: LetterFilter
) -> PartitionRange:
    """Without what the time range rules out, as far as the broker can tell."""
    start, end = log.start_position, log.end_position
    with contextlib.suppress(Unsupported):
        if start < end and sieve.since_ms is not None and sieve.since_ms > 0:
            start = max(start, await broker.position_at(partition, sieve.since_ms))
        if start < end and sieve.until_ms is not None and sieve.until_ms > 0:
            later = await broker.position_at(partition, sieve.until_ms + _CLOCK_SLACK_MS)
            if later < end and _rises_from(await record_at(broker, partition, later), sieve.until_ms):
                end = later
    return PartitionRange(start, end)


def _rises_from(record: Record | None, time_ms: int) -> bool:
    """geowatch stamps a letter as it writes it. Other tools keep the event's time, which can go back."""
    if record is None or explain(record.headers).writer != "geowatch":
        return False
    return (record.timestamp_ms or 0) >= time_ms


async def record_at(broker: Broker, partition: Partition, position: int) -> Record | None:
    records = (await broker.read(partition, position, max_bytes=1)).records
    return records[0] if records and records[0].position == position else None


def position_of(broker: Broker, offset: int | str) -> int:
    try:
        position = broker.parse_position(offset)
    except ValueError:
        position = -1
    if position < 0:
        raise BadInput("That is not an offset of this broker: give it as `geowatch dlq list` shows it.")
    return position


def write_cursor(broker: Broker, topic: str, ends: Mapping[Partition, int]) -> str:
    content = (
        _tag(topic),
        [(partition.number, broker.spell_position(end)) for partition, end in ends.items()],
    )
    return base64.urlsafe_b64encode(zlib.compress(msgspec.json.encode(content), 9)).decode().rstrip("=")


def read_cursor(broker: Broker, topic: str, cursor: str) -> dict[Partition, int]:
    with contextlib.suppress(ValueError, zlib.error, msgspec.DecodeError):
        packed = base64.urlsafe_b64decode(cursor + "==")
        tag, ends = msgspec.json.decode(
            zlib.decompressobj().decompress(packed, _MAX_CURSOR_BYTES), type=_Cursor
        )
        if tag == _tag(topic):
            return {Partition(topic, number): broker.parse_position(end) for number, end in ends}
    raise BadInput(
        f"The cursor is not one of {topic}: pass `next` as it came, or leave it out to start again."
    )


def _tag(topic: str) -> int:
    return zlib.crc32(topic.encode())
