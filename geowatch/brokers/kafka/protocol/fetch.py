"""Defines the Fetch request, with read_committed isolation and without a group or a fetch session."""

import struct
from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple

from geowatch.brokers.kafka.protocol.wire import Encoder, KafkaRequest, WireDecoder
from geowatch.brokers.types import Partition

MAX_FETCH_BYTES = 32 << 20

_PARTITION = struct.Struct(">ihqqq")
_TRANSACTION = struct.Struct(">qq")
_READ_COMMITTED = 1


class FetchPosition(NamedTuple):
    position: int
    max_bytes: int


class FetchedPartition(NamedTuple):
    error: int
    end: int
    stable_end: int
    """Where the first open transaction starts; committed readers stop there."""
    aborted: list[tuple[int, int]]
    data: bytes


class FetchReply(NamedTuple):
    throttle_seconds: float
    partitions: dict[Partition, FetchedPartition]
    """Empty when a quota throttles the client."""


class FetchCall(KafkaRequest[FetchReply]):
    """Fetches records. The first batch is returned whatever its size, and later ones only if they fit."""

    KEY, VERSIONS, FLEXIBLE_FROM = 1, range(10, 11), 12

    def __init__(self, wanted: Mapping[Partition, FetchPosition], wait: float = 0) -> None:
        self._wanted = wanted
        self._wait = wait

    def encode(self, out: Encoder, version: int) -> None:
        total = min(MAX_FETCH_BYTES, sum(wanted.max_bytes for wanted in self._wanted.values()))
        out.row("iiiibii", -1, round(self._wait * 1000), 1, total, _READ_COMMITTED, 0, -1)
        topics = [
            (topic, list(same_topic))
            for topic, same_topic in groupby(self._wanted, lambda partition: partition.topic)
        ]
        out.count(len(topics))
        for topic, partitions in topics:
            out.text(topic).count(len(partitions))
            for partition in partitions:
                position, max_bytes = self._wanted[partition]
                out.row("iiqqi", partition.number, -1, position, -1, min(max_bytes, total))
        out.count(0)  # forgotten topics

    def decode(self, reply: WireDecoder, version: int) -> FetchReply:
        throttle_ms, _error, _session = reply.int32(), reply.int16(), reply.int32()
        partitions = {}
        for _ in range(reply.count()):
            topic = reply.text()
            for _ in range(reply.count()):
                number, error, end, stable_end, _start = reply.row(_PARTITION)
                aborted = list(reply.rows(_TRANSACTION))
                partitions[Partition(topic, number)] = FetchedPartition(
                    error, end, stable_end, aborted, reply.blob()
                )
        return FetchReply(throttle_ms / 1000, partitions)
