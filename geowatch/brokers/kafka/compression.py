"""Kafka's four codecs, with a limit on what a batch may expand to."""

import struct
from collections.abc import Callable
from typing import Any

import cramjam

from geowatch.brokers.kafka.wire import Decoder

GZIP, SNAPPY, LZ4, ZSTD = 1, 2, 3, 4
MAX_EXPANDED_BYTES = 64 << 20

_XERIAL_MAGIC, _XERIAL_HEADER_BYTES = b"\x82SNAPPY\0", 16
_STREAMS: dict[int, Callable[[Any, Any], int]] = {
    GZIP: cramjam.gzip.decompress_into,
    LZ4: cramjam.lz4.decompress_into,
    ZSTD: cramjam.zstd.decompress_into,
}


class Overflow(Exception):
    """The data expands beyond the limit."""


def expand(codec: int, data: bytes, limit: int = MAX_EXPANDED_BYTES) -> memoryview:
    """Raises Overflow, or ValueError for damaged data."""
    try:
        if codec == SNAPPY:
            return _expand_snappy(data, limit)
        if codec in _STREAMS:
            return _expand_stream(_STREAMS[codec], data, limit)
    except (cramjam.DecompressionError, struct.error) as error:
        raise ValueError(str(error)) from None
    raise ValueError(f"unknown codec {codec}")


def _expand_stream(into: Callable[[Any, Any], int], data: bytes, limit: int) -> memoryview:
    """These formats need not declare their size, and could lie: only a full buffer is proof."""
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
    """Java writes a framed series of blocks, and librdkafka one bare block."""
    blocks = [data]
    if data.startswith(_XERIAL_MAGIC):
        framed, blocks = Decoder(data[_XERIAL_HEADER_BYTES:]), []
        while framed.at < len(framed.data):
            blocks.append(framed.blob())
    if sum(map(cramjam.snappy.decompress_raw_len, blocks)) > limit:
        raise Overflow
    return memoryview(b"".join(bytes(cramjam.snappy.decompress_raw(block)) for block in blocks))
