"""Defines the requests that name the open transactions of partitions (KIP-664)."""

import struct
from collections.abc import Collection, Mapping
from typing import NamedTuple

from geowatch.brokers.kafka.protocol.wire import Encoder, KafkaRequest, WireDecoder
from geowatch.brokers.types import Partition

_PRODUCER = struct.Struct(">q8xq4xq")
_PRODUCER_ID = struct.Struct(">q")


class ActiveProducer(NamedTuple):
    id: int
    last_write_ms: int
    transaction_start: int
    """The first offset of the producer's open transaction, or -1."""


class DescribeProducersCall(KafkaRequest[dict[Partition, list[ActiveProducer]]]):
    """Lists the producers of partitions. A partition that is denied or has moved lists none."""

    KEY, VERSIONS, FLEXIBLE_FROM = 61, (0,), 0

    def __init__(self, partitions: Mapping[str, Collection[int]]) -> None:
        self._partitions = partitions

    def encode(self, out: Encoder, version: int) -> None:
        out.count(len(self._partitions))
        for topic, numbers in self._partitions.items():
            out.text(topic).count(len(numbers)).row(f"{len(numbers)}i", *numbers).end_struct()

    def decode(self, reply: WireDecoder, version: int) -> dict[Partition, list[ActiveProducer]]:
        reply.int32()  # throttle time
        found: dict[Partition, list[ActiveProducer]] = {}
        for _ in range(reply.count()):
            topic = reply.text()
            for _ in range(reply.count()):
                number, _error, _message = reply.int32(), reply.int16(), reply.text()
                producers = found[Partition(topic, number)] = []
                for _ in range(reply.count()):
                    producers.append(ActiveProducer._make(reply.row(_PRODUCER)))
                    reply.end_struct()
                reply.end_struct()
            reply.end_struct()
        return found


class ListTransactionsCall(KafkaRequest[dict[int, str]]):
    """Finds the transactional id of each producer that this broker coordinates and that we may describe."""

    KEY, VERSIONS, FLEXIBLE_FROM = 66, (0,), 0

    def __init__(self, producers: Collection[int]) -> None:
        self._producers = producers

    def encode(self, out: Encoder, version: int) -> None:
        out.count(0)  # in any state
        out.count(len(self._producers)).row(f"{len(self._producers)}q", *self._producers)

    def decode(self, reply: WireDecoder, version: int) -> dict[int, str]:
        _throttle, _error, _unknown_states = reply.int32(), reply.int16(), reply.texts()
        found = {}
        for _ in range(reply.count()):
            name, (producer,) = reply.text(), reply.row(_PRODUCER_ID)
            found[producer] = name
            reply.skip("text")  # state
        return found
