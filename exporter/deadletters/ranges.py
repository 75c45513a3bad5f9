"""Finds the part of each partition that a request covers, and encodes it as the cursor of the next page."""

import base64
import contextlib
import zlib
from collections.abc import Mapping

import msgspec

from exporter.deadletters.letter import LetterFilter
from geowatch.brokers import Broker, Partition, Record, Unsupported, Watermarks
from geowatch.deadletters.reading import explain
from geowatch.errors import BadInput, NotFound, Unavailable

_CLOCK_SKEW_MS = 5 * 60 * 1000
_MAX_CURSOR_BYTES = 1 << 20
_Cursor = tuple[int, list[tuple[int, int | str]]]


def positions(watermarks: Watermarks) -> range:
    """Return a partition's positions. There can be gaps, so the range's length is not a record count."""
    return range(watermarks.start_position, watermarks.end_position)


def record_count(watermarks: Mapping[Partition, Watermarks]) -> int:
    return sum(marks.end - marks.start for marks in watermarks.values())


async def read_watermarks(broker: Broker, topic: str) -> dict[Partition, Watermarks]:
    """Return every partition's watermarks, or raise an error. A partial result would look complete."""
    found = (await broker.topics([topic])).get(topic)
    if found is None:
        raise NotFound(f"The dead-letter topic {topic} does not exist, or the exporter may not see it.")
    watermarks = await broker.watermarks([topic])
    if missing := [number for number in found.partitions if Partition(topic, number) not in watermarks]:
        raise Unavailable(f"Partition {missing[0]} of {topic} does not answer: try again shortly.")
    return dict(sorted(watermarks.items()))


async def filtered_range(
    broker: Broker, partition: Partition, watermarks: Watermarks, letter_filter: LetterFilter
) -> range:
    """Return the partition's range without the records that are known to be outside the time filter."""
    start, end = watermarks.start_position, watermarks.end_position
    with contextlib.suppress(Unsupported):
        if start < end and letter_filter.since_ms is not None and letter_filter.since_ms > 0:
            start = max(start, await broker.position_at(partition, letter_filter.since_ms))
        if start < end and letter_filter.until_ms is not None and letter_filter.until_ms > 0:
            later = await broker.position_at(partition, letter_filter.until_ms + _CLOCK_SKEW_MS)
            if later < end and _stays_after(
                await record_at(broker, partition, later), letter_filter.until_ms
            ):
                end = later
    return range(start, end)


def _stays_after(record: Record | None, time_ms: int) -> bool:
    """Whether later records are all after `time_ms`. Only geowatch's letters have rising timestamps."""
    if record is None or explain(record.headers).writer != "geowatch":
        return False
    return (record.timestamp_ms or 0) >= time_ms


async def record_at(broker: Broker, partition: Partition, position: int) -> Record | None:
    records = (await broker.read(partition, position, max_bytes=1)).records
    return records[0] if records and records[0].position == position else None


def parse_offset(broker: Broker, offset: int | str) -> int:
    try:
        position = broker.parse_position(offset)
    except ValueError:
        position = -1
    if position < 0:
        raise BadInput("That is not an offset of this broker: give it as `geowatch dlq list` shows it.")
    return position


def write_cursor(broker: Broker, topic: str, ends: Mapping[Partition, int]) -> str:
    content = (
        _topic_checksum(topic),
        [(partition.number, broker.spell_position(end)) for partition, end in ends.items()],
    )
    return base64.urlsafe_b64encode(zlib.compress(msgspec.json.encode(content), 9)).decode().rstrip("=")


def read_cursor(broker: Broker, topic: str, cursor: str) -> dict[Partition, int]:
    with contextlib.suppress(ValueError, zlib.error, msgspec.DecodeError):
        packed = base64.urlsafe_b64decode(cursor + "==")
        checksum, ends = msgspec.json.decode(
            zlib.decompressobj().decompress(packed, _MAX_CURSOR_BYTES), type=_Cursor
        )
        if checksum == _topic_checksum(topic):
            return {Partition(topic, number): broker.parse_position(end) for number, end in ends}
    raise BadInput(f"The cursor is not valid for {topic}: pass `next` unchanged, or omit it to start again.")


def _topic_checksum(topic: str) -> int:
    return zlib.crc32(topic.encode())
