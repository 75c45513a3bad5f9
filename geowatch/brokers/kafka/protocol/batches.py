"""Decodes fetched record batches into committed records, with limits on decompression and headers."""

import contextlib
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import cramjam
from aiokafka.errors import CorruptRecordException

from geowatch.brokers.errors import BrokerError, Refused, TooLarge, Unsupported
from geowatch.brokers.interface import MAX_EXPANDED_BYTES
from geowatch.brokers.kafka.protocol.internals import DefaultRecordBatch
from geowatch.brokers.kafka.protocol.wire import INT16, WireDecoder
from geowatch.brokers.types import FetchResult, Partition, Record, unread

GZIP, SNAPPY, LZ4, ZSTD = 1, 2, 3, 4

_XERIAL_MAGIC, _XERIAL_HEADER_BYTES = b"\x82SNAPPY\0", 16
_STREAM_CODECS: dict[int, Callable[[Any, Any], int]] = {
    GZIP: cramjam.gzip.decompress_into,
    LZ4: cramjam.lz4.decompress_into,
    ZSTD: cramjam.zstd.decompress_into,
}

MAX_RECORDS = 100_000
MAX_READ_BYTES = 16 << 20
MAX_HEADERS = 200_000
"""The limit for one record, and roughly for one read. An empty header grows from 2 bytes to 64 in memory."""
_SMALL_BYTES = 2 * MAX_HEADERS
"""A batch or a record up to this size cannot exceed MAX_HEADERS."""

HEADER = struct.Struct(">qi4xb4xhiqqq6xi")
ATTRIBUTES_AT = 21
_LENGTH = struct.Struct(">8xi4xb")
_UNCOUNTED_BYTES = 12
_CODEC, _APPEND_TIME, _TRANSACTIONAL, _CONTROL = 0x07, 0x08, 0x10, 0x20


class Overflow(Exception):
    """The data expands beyond the limit."""


def expand(codec: int, data: bytes, limit: int = MAX_EXPANDED_BYTES) -> memoryview:
    """Decompress data. Raise Overflow beyond `limit` bytes, or ValueError if the data is damaged."""
    try:
        if codec == SNAPPY:
            return _expand_snappy(data, limit)
        if codec in _STREAM_CODECS:
            return _expand_stream(_STREAM_CODECS[codec], data, limit)
    except (cramjam.DecompressionError, struct.error) as error:
        raise ValueError(str(error)) from None
    raise ValueError(f"unknown codec {codec}")


def _expand_stream(into: Callable[[Any, Any], int], data: bytes, limit: int) -> memoryview:
    """Decompress into a growing buffer. These formats may declare no size, or a false one."""
    size = min(limit, 16 * len(data) + 4096)
    while True:
        buffer = bytearray(size)
        try:
            return memoryview(buffer)[: into(data, buffer)]
        except cramjam.DecompressionError as error:
            if "write whole buffer" not in str(error):
                raise
        if size == limit:
            raise Overflow
        size = min(limit, 4 * size)


def _expand_snappy(data: bytes, limit: int) -> memoryview:
    """Decompress Snappy. Java writes a framed series of blocks, and librdkafka one bare block."""
    blocks = [data]
    if data.startswith(_XERIAL_MAGIC):
        framed, blocks = WireDecoder(data[_XERIAL_HEADER_BYTES:]), []
        while framed.at < len(framed.data):
            blocks.append(framed.blob())
    if sum(map(cramjam.snappy.decompress_raw_len, blocks)) > limit:
        raise Overflow
    return memoryview(b"".join(bytes(cramjam.snappy.decompress_raw(block)) for block in blocks))


class BatchHeader(NamedTuple):
    offset: int
    length: int
    magic: int
    attributes: int
    last_delta: int
    first_timestamp: int
    max_timestamp: int
    producer: int
    records: int

    @property
    def end(self) -> int:
        return self.offset + self.last_delta + 1


def decode_batches(
    partition: Partition,
    data: bytes,
    aborted: Sequence[tuple[int, int]],
    position: int,
    count: int = MAX_RECORDS,
    enough_bytes: int = MAX_READ_BYTES,
) -> FetchResult:
    """Return up to `count` committed records from `position` on.

    `aborted` holds the producer and first offset of each aborted transaction in `data`. Once `enough_bytes`
    have been expanded, the remaining batches are left for the next read.
    """
    records: list[Record] = []
    start, expanded, headers = position, 0, 0
    try:
        for header, batch, visible in _batches(data, aborted):
            if visible and header.end > position:
                plain = _uncompressed(header, batch)
                found = _records(header, plain, position, count - len(records))
                records += found
                expanded += len(plain)
                headers += sum([len(record.headers) for record in found if record.headers])
                if len(records) >= count or headers > MAX_HEADERS:
                    return FetchResult(records, records[-1].position + 1, len(data), expanded)
            position = max(position, header.end)
            if expanded >= enough_bytes:
                break
    except (Overflow, ValueError, IndexError, NotImplementedError) as error:
        if position == start:  # Otherwise return the earlier records first.
            raise _unreadable(error, partition, position) from None
    return FetchResult(records, position, len(data), expanded)


def rest_of_batch(data: bytes, position: int) -> range:
    """Return the offsets from `position` to the end of the first batch that reaches past it."""
    header = next(header for header, _, _ in _batches(data, ()) if header.end > position)
    return range(max(position, header.offset), header.end)


def _unreadable(error: Exception, partition: Partition, position: int) -> BrokerError:
    batch = f"The batch at offset {position} of topic {partition.topic}, partition {partition.number},"
    if isinstance(error, Overflow):
        limit = f"{MAX_EXPANDED_BYTES >> 20} MiB"
        return TooLarge(f"{batch} expands beyond the limit of {limit}: find its producer, and move past it.")
    if isinstance(error, NotImplementedError):
        return Unsupported(f"{batch} is in the format of Kafka 0.10 or older: move past it.")
    return Refused(f"{batch} is damaged: check the broker's disk, and move past it.")


def _batches(data: bytes, aborted: Sequence[tuple[int, int]]) -> Iterator[tuple[BatchHeader, bytes, bool]]:
    """Yield each whole batch, and whether a reader may see it. The broker may truncate the last one."""
    upcoming = sorted(aborted, key=lambda transaction: -transaction[1])
    aborting: set[int] = set()
    at = 0
    while at + _LENGTH.size <= len(data):
        length, magic = _LENGTH.unpack_from(data, at)
        if (end := at + _UNCOUNTED_BYTES + length) > len(data):
            return
        if magic < 2:
            raise NotImplementedError
        if end - at < HEADER.size:
            raise ValueError("a batch is shorter than its header")
        header = BatchHeader._make(HEADER.unpack_from(data, at))
        while upcoming and upcoming[-1][1] < header.end:
            aborting.add(upcoming.pop()[0])
        if header.attributes & _CONTROL:
            aborting.discard(header.producer)
            visible = False
        else:
            visible = not (header.attributes & _TRANSACTIONAL and header.producer in aborting)
        yield header, data[at:end], visible and header.records > 0
        at = end


def _uncompressed(header: BatchHeader, batch: bytes) -> bytes:
    """Rebuild the batch without compression, because aiokafka would decompress it without a limit."""
    if not DefaultRecordBatch(batch).validate_crc():
        raise ValueError("wrong checksum")
    if not (codec := header.attributes & _CODEC):
        return batch
    attributes = INT16.pack(header.attributes & ~_CODEC)
    body = expand(codec, batch[HEADER.size :])
    return b"".join((batch[:ATTRIBUTES_AT], attributes, batch[ATTRIBUTES_AT + 2 : HEADER.size], body))


def _records(header: BatchHeader, plain: bytes, position: int, count: int) -> list[Record]:
    large = len(plain) > _SMALL_BYTES
    # Kafka accepts header names that are not UTF-8, and aiokafka gives up on the whole batch.
    with contextlib.suppress(UnicodeDecodeError, CorruptRecordException):
        if not (large and _has_large_record(header, plain)):
            wanted = DefaultRecordBatch(plain)
            if position > header.offset:
                wanted = (record for record in wanted if record.offset >= position)
            wanted = islice(_limit_headers(wanted) if large else wanted, count)
            return [
                Record(r.offset, None if r.timestamp == -1 else r.timestamp, r.key, r.value, r.headers)
                for r in wanted
            ]
    return list(islice(_limit_headers(plain_records(plain, position)), count))


def _limit_headers(records: Iterable[Any]) -> Iterator[Any]:
    """Yield records, and stop after the one that takes the total of headers over the limit."""
    headers = 0
    for record in records:
        yield record
        if (headers := headers + len(record.headers)) > MAX_HEADERS:
            return


def _has_large_record(header: BatchHeader, plain: bytes) -> bool:
    body = WireDecoder(plain)
    body.at = HEADER.size
    for _ in range(header.records):
        if (length := body.varint() >> 1) > _SMALL_BYTES:
            return True
        body.at += length
        if len(plain) - body.at <= _SMALL_BYTES:
            break
    return False


def plain_records(plain: bytes, position: int = 0) -> Iterator[Record]:
    """Decode an uncompressed batch in Python. This is slow, but accepts what aiokafka rejects."""
    body = WireDecoder(plain)
    header = BatchHeader._make(body.row(HEADER))

    def number() -> int:
        zigzag = body.varint()
        return (zigzag >> 1) ^ -(zigzag & 1)

    def field() -> bytes | None:
        return None if (size := number()) < 0 else body.take(size)

    for _ in range(header.records):
        end = number() + body.at
        body.take(1)
        timestamp, offset = header.first_timestamp + number(), header.offset + number()
        timestamp = (timestamp + 2**63) % 2**64 - 2**63  # Keep the sum within 64 bits, as Java does.
        if header.attributes & _APPEND_TIME:
            timestamp = header.max_timestamp
        if offset >= position:
            key, value, count = field(), field(), number()
            if count > MAX_HEADERS:
                yield unread(offset, f"the record has over {MAX_HEADERS:,} headers, so it was not read")
            else:
                headers = [((field() or b"").decode(errors="replace"), field()) for _ in range(count)]
                yield Record(offset, None if timestamp == -1 else timestamp, key, value, headers)
        body.at = end
