"""Records into compressed batches, each known to fit its topic before any is sent."""

import struct
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.util import calc_crc32c

from geowatch.brokers.errors import TooLarge
from geowatch.brokers.kafka.protocol.batches import ATTRIBUTES_AT, MAX_EXPANDED_BYTES, ZSTD
from geowatch.brokers.types import ProducerRecord

BATCH_BYTES = 512 << 10
"""Before compression. It is half of Kafka's default limit, which holds where the topic's is unknown."""

_CHECKSUM, _CHECKSUM_AT = struct.Struct(">I"), 17
_STAMP, _STAMP_AT = struct.Struct(">qhi"), 43


class Stamp(NamedTuple):
    """What lets a broker recognise a batch that it already has."""

    producer: int
    epoch: int
    sequence: int

    def after(self, records: int) -> "Stamp":
        return self._replace(sequence=(self.sequence + records) % 2**31)


class Packed(NamedTuple):
    records: Sequence[ProducerRecord]
    data: bytearray

    def stamped(self, stamp: Stamp) -> bytes:
        _STAMP.pack_into(self.data, _STAMP_AT, *stamp)
        _CHECKSUM.pack_into(self.data, _CHECKSUM_AT, calc_crc32c(bytes(self.data[ATTRIBUTES_AT:])))
        return bytes(self.data)


def pack(topic: str, records: Sequence[ProducerRecord], limit: int | None) -> Iterator[Packed]:
    """`limit` is the topic's max.message.bytes, which Kafka applies to a compressed batch."""
    now = time.time_ns() // 1_000_000
    room = min(BATCH_BYTES, limit or BATCH_BYTES)
    start = 0
    while start < len(records):
        builder = DefaultRecordBatchBuilder(2, ZSTD, 0, -1, -1, -1, room)
        append, count = builder.append, 0
        for index in range(start, len(records)):
            record = records[index]
            timestamp = now if record.timestamp_ms is None else record.timestamp_ms
            if append(count, timestamp, record.key, record.value, list(record.headers)) is None:
                break
            count += 1
        size = builder.size()
        packed = Packed(records[start : start + count], builder.build())
        start += count
        if size <= MAX_EXPANDED_BYTES and (limit is None or len(packed.data) <= limit):
            yield packed
        elif count > 1:
            yield from halves(topic, packed, limit)
        else:
            most = MAX_EXPANDED_BYTES if size > MAX_EXPANDED_BYTES else limit
            raise TooLarge(
                f"A record of {size:,} bytes is too large for topic {topic}, which takes {most:,}: "
                "raise the topic's max.message.bytes."
            )


def halves(topic: str, packed: Packed, limit: int | None) -> list[Packed]:
    middle = len(packed.records) // 2
    return [*pack(topic, packed.records[:middle], limit), *pack(topic, packed.records[middle:], limit)]
